"""The totals of a binary model."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, override

from governance.metrics.calibration import Recalibration, compute_calibration_error
from governance.metrics.curves import compute_calibration_curve, compute_decision_curve, compute_roc_curve
from governance.metrics.dataset import Cases, Floats, Mask
from governance.metrics.delta_method import PseudoCasePair, Sample, Total
from governance.metrics.msd import compute_msda
from governance.metrics.ranking import Ranking
from governance.metrics.results import NOT_PROBABILITIES, UndefinedError
from governance.metrics.settings import Settings
from governance.metrics.summary import Confusion, Msda
from governance.metrics.utility.costs import UtilitySettings
from governance.metrics.utility.optimization import Optimum, compute_case_benefits

# For each cell of the confusion matrix, the counts that a case in it increments.
COUNTS_BY_CELL = {
    "tp": {"tp", "positives", "flagged", "correct"},
    "fn": {"fn", "positives", "unflagged"},
    "tn": {"tn", "negatives", "unflagged", "correct"},
    "fp": {"fp", "negatives", "flagged"},
}


@dataclass(eq=False, kw_only=True)
class ConfusionSample(Sample):
    """Boolean predictions against boolean labels: a binary model, or one class against the rest."""

    is_positive: Mask
    is_flagged: Mask

    positives = cached_property(lambda self: Total.from_mask(self.is_positive))
    negatives = cached_property(lambda self: Total.from_mask(~self.is_positive))
    flagged = cached_property(lambda self: Total.from_mask(self.is_flagged))
    unflagged = cached_property(lambda self: Total.from_mask(~self.is_flagged))
    correct = cached_property(lambda self: Total.from_mask(self.is_positive == self.is_flagged))
    tp = cached_property(lambda self: Total.from_mask(self.is_positive & self.is_flagged))
    fn = cached_property(lambda self: Total.from_mask(self.is_positive & ~self.is_flagged))
    fp = cached_property(lambda self: Total.from_mask(~self.is_positive & self.is_flagged))
    tn = cached_property(lambda self: Total.from_mask(~(self.is_positive | self.is_flagged)))

    @cached_property
    def ranking(self) -> Ranking:
        """The sorted scores of each class."""
        return Ranking(self.score, self.is_positive, self.requires_row_order or self.patient is not None)

    @cached_property
    def roc_auc(self) -> Total:
        """The area under the ROC curve."""
        return self.ranking.compute_roc_auc()

    @cached_property
    def has_probabilities(self) -> bool:
        """Whether there are scores and all of them are in 0..1."""
        return bool(len(self.score) and self.score.min() >= 0 and self.score.max() <= 1)

    @cached_property
    def calibration_error(self) -> Total:
        """The log ratio of observed and expected counts across score bins."""
        self._require_probabilities()
        return Total(compute_calibration_error(self.ranking))

    @override
    def iter_pseudo_cases(self) -> Iterator[PseudoCasePair]:
        yield COUNTS_BY_CELL["tp"], COUNTS_BY_CELL["fn"]
        yield COUNTS_BY_CELL["tn"], COUNTS_BY_CELL["fp"]

    def _require_probabilities(self) -> Floats:
        if not self.has_probabilities:
            raise UndefinedError(NOT_PROBABILITIES)
        return self.score


@dataclass(eq=False, kw_only=True)
class BinarySample(ConfusionSample):
    """The cases of a binary model whose high scores indicate the positive class."""

    coverage_counts = ("flagged", "unflagged")

    threshold: float
    utility: UtilitySettings | None

    @cached_property
    def average_precision(self) -> Total:
        """The area under the precision-recall step function."""
        return self.ranking.compute_average_precision()

    @cached_property
    def msda(self) -> Msda | None:
        """The MSDA bins, or None if all scores are equal."""
        return compute_msda(self.ranking, self.threshold)

    @property
    def msd_score(self) -> Total:
        """The MSDscore."""
        return Total(self._require_msda().score)

    @property
    def msd_share(self) -> Total:
        """The proportion of cases in the error-free outer MSDA bins."""
        return Total(self._require_msda().clean_share)

    @cached_property
    def squared_error(self) -> Total:
        """The sum of the squared differences between score and label."""
        return Total.from_values((self._require_probabilities() - self.label) ** 2)

    @cached_property
    def expected(self) -> Total:
        """The expected number of positive cases, which is the sum of the scores."""
        return Total.from_shared_values(self._require_probabilities())

    @cached_property
    def calibration_slope(self) -> Total:
        """The slope of the logistic recalibration."""
        return self._recalibration.fit_slope()

    @cached_property
    def calibration_intercept(self) -> Total:
        """The intercept of the logistic recalibration with a slope of 1."""
        return self._recalibration.fit_intercept()

    @property
    def threshold_odds(self) -> Total:
        """The odds of `threshold`, which weight false positives in the net benefit."""
        self._require_probabilities()
        if not 0 <= self.threshold < 1:
            raise UndefinedError("the threshold is not a probability below 1")
        return Total(self.threshold / (1 - self.threshold))

    @cached_property
    def expected_benefit(self) -> Total:
        """The mean benefit per case under `utility`."""
        assert self.utility
        if self.utility.strategy == "max_profit":
            return self._optimum.create_total()
        benefits = compute_case_benefits(self.is_positive, self.is_flagged, self.utility.compute_means())
        return Total.from_values(benefits / len(self.score))

    @property
    def optimal_rate(self) -> Total:
        """The expected alert rate at the threshold that maximises the benefit."""
        return Total(self._optimum.rate)

    @property
    def optimal_threshold(self) -> Total:
        """The threshold whose alert rate is nearest to `optimal_rate`."""
        return Total(self._optimum.find_threshold())

    @override
    def build_chart_data(self, min_group: int) -> dict[str, Any]:
        cell_counts = {cell: int(self.get_total(cell).value) for cell in Confusion.model_fields}
        chart_data: dict[str, Any] = {
            "confusion": Confusion(**cell_counts),
            "roc": compute_roc_curve(self.ranking, self.threshold),
            "msda": self.msda,
        }
        if self.has_probabilities:
            chart_data["calibration"] = compute_calibration_curve(self.ranking, min_group)
            chart_data["decision_curve"] = compute_decision_curve(self.ranking, self.threshold)
        return chart_data

    @cached_property
    def _optimum(self) -> Optimum:
        assert self.utility
        return Optimum(self.ranking, self.utility)

    @cached_property
    def _recalibration(self) -> Recalibration:
        return Recalibration(self._require_probabilities(), self.is_positive, self.ranking)

    def _require_msda(self) -> Msda:
        if self.msda is None:
            raise UndefinedError("all scores are equal")
        return self.msda


@dataclass(eq=False, kw_only=True)
class InvertedBinarySample(BinarySample):
    """The cases of a binary model whose low scores indicate the positive class.

    `score` is `1 - original_score`, so that probabilities stay in 0..1. Results use the original scale.
    """

    original_score: Floats

    @property
    @override
    def optimal_threshold(self) -> Total:
        threshold = self._optimum.find_threshold()
        # Subtracting from 1 twice rounds, which could move the threshold past the corresponding score.
        matches = self.original_score[self.score == threshold]
        return Total(float(matches.max()) if len(matches) else 1 - threshold)

    @cached_property
    @override
    def msda(self) -> Msda | None:
        if (bins := compute_msda(self.ranking, self.threshold)) is None:
            return None
        bin_count = len(bins.tp)
        min_score = self.original_score.min()
        bin_width = self.original_score.max() / bin_count - min_score / bin_count
        edges = [float(f"{min_score + bin_width * index:.6g}") for index in range(bin_count + 1)]
        counts = {cell: getattr(bins, cell)[::-1] for cell in COUNTS_BY_CELL}
        cutoff = None if bins.cutoff is None else bin_count - 1 - bins.cutoff
        return copy.replace(bins, edges=edges, cutoff=cutoff, **counts)


def create_binary_sample(cases: Cases, threshold: float, settings: Settings) -> BinarySample:
    """Return the sample of `cases` at `threshold`, oriented by `settings.score_direction`."""
    common_fields: dict[str, Any] = {
        "label": cases.label,
        "patient": cases.patient,
        "is_positive": cases.label == 1,
        "is_flagged": settings.flag_scores(cases.score, threshold),
        "utility": settings.utility,
    }
    if settings.score_direction == "higher":
        return BinarySample(cases.score, threshold=threshold, **common_fields)
    return InvertedBinarySample(
        1 - cases.score, threshold=1 - threshold, original_score=cases.score, **common_fields
    )
