"""Benefit per case at a fixed threshold, and at the optimal threshold under an uncertain cost."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy import special  # Slow to import, and only some distributions need it.

from governance.metrics.dataset import Floats, Ints, Mask
from governance.metrics.delta_method import Total, compute_dot_product
from governance.metrics.ranking import Ranking
from governance.metrics.utility.costs import MixtureComponent, UtilitySettings


def compute_case_benefits(is_positive: Mask, is_flagged: Mask, terms: Mapping[str, float | Floats]) -> Floats:
    """Return each case's benefit, given its label `is_positive` and its prediction `is_flagged`.

    Each of `terms` is a number, or an array with one number per case.
    """
    positive_benefit = np.where(is_flagged, terms["tp_benefit"], -terms["fn_cost"])
    negative_benefit = np.where(is_flagged, -terms["fp_cost"], terms["tn_benefit"])
    return np.where(is_positive, positive_benefit, negative_benefit)


class Optimum:
    """The maximum expected benefit of `ranking` under `utility`.

    The optimal threshold is a vertex of the ROC convex hull. At each vertex the benefit is linear in the
    uncertain term, so each vertex is optimal on one segment of that term's values, and the expectation
    needs only each segment's probability and partial mean.
    """

    def __init__(self, ranking: Ranking, utility: UtilitySettings) -> None:
        self.ranking = ranking
        self.means = utility.compute_means()
        scores, level_sizes, negatives_below = ranking.positive_levels
        positive_count = len(ranking.positive_scores)
        negative_count = len(ranking.negative_scores)
        tp = np.r_[0, level_sizes[::-1].cumsum(), positive_count]
        fp = np.r_[0, negative_count - negatives_below[::-1], negative_count]
        # Without negatives below the lowest positive, the last point is a duplicate.
        stop = -1 if fp[-2] == negative_count and tp[-2] == positive_count else None
        vertex_indices = _find_upper_hull(fp[:stop], tp[:stop])
        tp = tp[vertex_indices]
        fp = fp[vertex_indices]
        self.case_count = positive_count + negative_count
        self.thresholds = np.r_[np.inf, scores[::-1], -np.inf][vertex_indices]

        uncertain_term, components = utility.build_mixture()
        fixed_terms = self.means | {uncertain_term: 0.0}
        gain = fixed_terms["tp_benefit"] + fixed_terms["fn_cost"]
        loss = fixed_terms["tn_benefit"] + fixed_terms["fp_cost"]
        affects_positives = uncertain_term in ("tp_benefit", "fn_cost")
        intercept = gain * tp - loss * fp
        slope = tp if affects_positives else -fp
        weighted_moments = (
            weight * _compute_segment_moments(component, intercept, slope) for weight, component in components
        )
        probability, mean = sum(weighted_moments, np.zeros((2, len(intercept))))
        # By vertex: the gain per true positive and the loss per false positive, where it is optimal.
        self.gain = gain * probability + mean * affects_positives
        self.loss = loss * probability + mean * (not affects_positives)
        no_alert_benefit = self.means["tn_benefit"] * negative_count - self.means["fn_cost"] * positive_count
        total_gain = compute_dot_product(self.gain, tp)
        total_loss = compute_dot_product(self.loss, fp)
        self.benefit = (no_alert_benefit + total_gain - total_loss) / self.case_count
        self.rate = min(1.0, compute_dot_product(probability, tp + fp) / self.case_count)

    def find_threshold(self) -> float:
        """Return the score at which the alert rate is nearest to `rate`."""
        target_count = self.rate * self.case_count
        rank = min(max(math.ceil(target_count), 1), self.case_count)
        top_scores = np.concatenate(
            (self.ranking.positive_scores[-rank:], self.ranking.negative_scores[-rank:])
        )
        lower_threshold = np.partition(top_scores, -rank)[-rank]
        if top_scores.max() > lower_threshold:
            upper_threshold = top_scores[top_scores > lower_threshold].min()
        else:
            # The threshold that flags no case is 1 for probabilities, otherwise just above the maximum score.
            upper_threshold = max(1.0, np.nextafter(lower_threshold, np.inf))
        tp, fp = self.ranking.count_flagged(np.array([upper_threshold, lower_threshold]))
        upper_count, lower_count = tp + fp
        is_upper_nearer = target_count - upper_count <= lower_count - target_count + 1e-9
        return float(upper_threshold if is_upper_nearer else lower_threshold)

    def create_total(self) -> Total:
        """Return `benefit` with its influences. At an optimum, the thresholds have no first-order effect."""
        ascending_thresholds = self.thresholds[::-1]
        cumulative_gain = np.append(0, self.gain[::-1].cumsum())
        cumulative_loss = np.append(0, self.loss[::-1].cumsum())
        threshold_indices = ascending_thresholds.searchsorted(self.ranking.positive_levels[0], "right")
        level_benefits = cumulative_gain[threshold_indices] - self.means["fn_cost"]
        step_benefits = self.means["tn_benefit"] - cumulative_loss
        return self.ranking.create_total(
            self.benefit,
            (level_benefits - self.benefit) / self.case_count,
            (step_benefits - self.benefit) / self.case_count,
            self.ranking.negative_scores.searchsorted(ascending_thresholds),
        )


def _find_upper_hull(x: NDArray[Any], y: NDArray[Any]) -> Ints:
    """Return the indices of the upper convex hull of the distinct points `x`, `y`, sorted by `x`."""
    vertex_indices = np.arange(len(x))
    while len(vertex_indices) > 2:
        dx = np.diff(x)
        dy = np.diff(y)
        is_vertex = np.r_[True, dy[:-1] * dx[1:] > dy[1:] * dx[:-1], True]
        if is_vertex.all():
            break
        vertex_indices = vertex_indices[is_vertex]
        x = x[is_vertex]
        y = y[is_vertex]
    return vertex_indices


def _compute_segment_moments(component: MixtureComponent, intercept: Floats, slope: Ints) -> Floats:
    """Return each line's probability of being the maximum under `component`, and its partial mean."""
    moments = np.zeros((2, len(intercept)))
    if component.point is not None:
        benefit = intercept + slope * component.point
        tolerance = 1e-14 * (abs(intercept).max() + abs(slope * component.point).max())
        # A tie selects the first line, which has the lowest alert rate.
        moments[:, (benefit >= benefit.max() - tolerance).argmax()] = 1, component.point
        return moments
    line_indices = np.lexsort((-intercept, slope))
    line_indices = line_indices[np.r_[True, np.diff(slope[line_indices]) > 0]]
    line_indices = line_indices[_find_upper_hull(slope[line_indices], intercept[line_indices])]
    probability, mean = _compute_partial_moments(
        component, -np.diff(intercept[line_indices]) / np.diff(slope[line_indices])
    )
    moments[:, line_indices] = np.diff(np.r_[0, probability, 1]), np.diff(np.r_[0, mean, component.mean])
    return moments


def _compute_partial_moments(component: MixtureComponent, x: Floats) -> tuple[Floats, Floats]:
    """Return P(X <= `x`) and E[X; X <= `x`], where X is distributed as `component`."""
    if component.uniform:
        minimum, maximum = component.uniform
        x = x.clip(minimum, maximum)
        probability = (x - minimum) / (maximum - minimum)
        return probability, probability * (minimum + x) / 2

    if component.beta:
        alpha, beta = component.beta
        x = x.clip(0, 1)
        return special.betainc(alpha, beta, x), component.mean * special.betainc(alpha + 1, beta, x)
    if component.gamma:
        shape, scale = component.gamma
        x = x.clip(0, None) / scale
        probability = special.gammainc(shape, x).astype(float)
        return probability, component.mean * special.gammainc(shape + 1, x).astype(float)
    assert component.normal
    mean, deviation = component.normal
    z = (x - mean) / deviation
    probability = special.ndtr(z)
    return probability, mean * probability - deviation * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
