"""Calibration: the binned error, and logistic regression of the labels on the scores' log-odds."""

import numpy as np

from governance.metrics.dataset import Floats, Mask
from governance.metrics.delta_method import Total, compute_dot_product
from governance.metrics.ranking import Ranking
from governance.metrics.results import UndefinedError

# Scores are clipped to this distance from 0 and 1, where the log-odds are infinite.
PROBABILITY_EPSILON = 1e-6
# With more cases than this, the fit uses this many score bins, which changes it by about 1e-6.
BIN_COUNT = 1 << 13
# Added to both sums of the calibration error, so that a few rare outcomes do not inflate it.
PSEUDO_COUNT = 10


def compute_calibration_error(ranking: Ranking) -> float:
    """Return the log of the factor by which observed and expected counts differ across bins of `ranking`.

    A ratio does not shrink with the prevalence, as the Brier score does. The bins follow ranks, so that
    scores compressed into a narrow range do not share one bin.
    """
    scores_by_class = ranking.positive_scores, ranking.negative_scores
    if not all(map(len, scores_by_class)):
        raise UndefinedError
    quintiles = [scores[len(scores) * np.arange(1, 5) // 5] for scores in scores_by_class]
    edges = np.unique(np.concatenate([*quintiles, [0.5]]))
    positive_bins, negative_bins = (
        np.split(scores, scores.searchsorted(edges)) for scores in scores_by_class
    )
    larger_sum = smaller_sum = float(PSEUDO_COUNT)
    for lower_edge, positives, negatives in zip([0, *edges], positive_bins, negative_bins, strict=True):
        observed = len(positives)
        expected = float(positives.sum() + negatives.sum())
        # Count the outcome with the lower predicted probability, which exposes overconfidence.
        if lower_edge >= 0.5:
            observed = len(negatives)
            expected = len(positives) + len(negatives) - expected
        larger_sum += max(observed, expected)
        smaller_sum += min(observed, expected)
    return float(np.log(larger_sum / smaller_sum))


def compute_log_odds(score: Floats) -> Floats:
    """Return the logit of each probability in `score`."""
    odds = score.clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
    odds /= 1 - odds
    np.log(odds, out=odds)
    return odds


def compute_logistic(log_odds: Floats) -> Floats:
    """Return the probability for each of `log_odds`."""
    probability: Floats = 1 / (1 + np.exp(-log_odds.clip(-80, None)))
    return probability


class Recalibration:
    """The logistic regression of `is_positive` on the log-odds of `score`."""

    def __init__(self, score: Floats, is_positive: Mask, ranking: Ranking) -> None:
        if not len(ranking.positive_scores) or not len(ranking.negative_scores):
            raise UndefinedError
        self.is_positive = is_positive
        self.ranking = ranking
        self.sufficient_statistics = np.array(
            [len(ranking.positive_scores), compute_log_odds(ranking.positive_scores).sum()]
        )
        log_odds = compute_log_odds(score)
        if len(log_odds) <= BIN_COUNT:
            self.bin_indices = np.arange(len(log_odds))
            self.bin_log_odds = log_odds
            self.bin_sizes = np.ones(len(log_odds))
            return
        min_log_odds = log_odds.min()
        bin_width = max(np.ptp(log_odds) / BIN_COUNT, 1e-12)
        self.bin_indices = np.divide(
            log_odds - min_log_odds, bin_width, out=np.empty(len(log_odds), dtype=np.intp), casting="unsafe"
        )
        self.bin_sizes = np.bincount(self.bin_indices).astype(np.float64)
        self.bin_log_odds = np.bincount(self.bin_indices, log_odds) / np.maximum(self.bin_sizes, 1)

    def fit_intercept(self) -> Total:
        """Return the intercept with the slope fixed at 1 (calibration in the large)."""
        coefficients, covariance = self._fit_coefficients(np.array([0.0, 1.0]), free_count=1)
        leverage = np.full(len(self.bin_log_odds), covariance[0, 0])
        return Total(float(coefficients[0]), self._compute_influences(coefficients, leverage))

    def fit_slope(self) -> Total:
        """Return the slope, or raise `UndefinedError` if the classes are perfectly separated."""
        positives, negatives = (
            compute_log_odds(scores[[0, -1]])
            for scores in (self.ranking.positive_scores, self.ranking.negative_scores)
        )
        if positives[0] >= negatives[1] or negatives[0] >= positives[1]:
            raise UndefinedError("the scores of positive and negative cases do not overlap")
        coefficients, covariance = self._fit_coefficients(np.zeros(2), free_count=2)
        leverage = covariance[1, 0] + covariance[1, 1] * self.bin_log_odds
        return Total(float(coefficients[1]), self._compute_influences(coefficients, leverage))

    def _compute_influences(self, coefficients: Floats, leverage: Floats) -> Floats:
        """Return each case's residual under `coefficients` times the `leverage` of its bin."""
        fitted = compute_logistic(coefficients[0] + coefficients[1] * self.bin_log_odds)
        influences = (-leverage * fitted).take(self.bin_indices)
        row_indices = np.flatnonzero(self.is_positive)
        influences[row_indices] += leverage.take(self.bin_indices.take(row_indices))
        return influences

    def _fit_coefficients(self, coefficients: Floats, free_count: int) -> tuple[Floats, Floats]:
        """Fit the first `free_count` of `coefficients` (intercept, slope) by Newton's method.

        Return the coefficients and the inverse of the information matrix.
        """
        log_odds = self.bin_log_odds
        prevalence = self.sufficient_statistics[0] / len(self.bin_indices)
        mean_offset = coefficients[1] * compute_dot_product(log_odds, self.bin_sizes) / len(self.bin_indices)
        coefficients[0] = np.log(prevalence / (1 - prevalence)) - mean_offset
        for _ in range(200):
            fitted = compute_logistic(coefficients[0] + coefficients[1] * log_odds)
            expected = fitted * self.bin_sizes
            weight = expected * (1 - fitted)
            first_moment = compute_dot_product(weight, log_odds)
            second_moment = compute_dot_product(weight * log_odds, log_odds)
            information = np.array([[weight.sum(), first_moment], [first_moment, second_moment]])
            try:
                covariance = np.linalg.inv(information[:free_count, :free_count]).astype(np.float64)
            except np.linalg.LinAlgError:
                break
            gradient = self.sufficient_statistics - [expected.sum(), compute_dot_product(expected, log_odds)]
            step = covariance @ gradient[:free_count]
            # Damping prevents divergence from a poor starting point.
            relative_step = abs(step).max() / (1 + abs(coefficients).max())
            coefficients[:free_count] += step / max(1, relative_step)
            if relative_step < 1e-7:
                return coefficients, covariance
        raise UndefinedError("the calibration line cannot be fitted to these scores")
