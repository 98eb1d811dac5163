"""Estimates of field performance without labels, from the golden set's positive rate by score."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from governance.base_models import StoredModel
from governance.metrics.calibration import compute_logistic
from governance.metrics.dataset import Cases, Floats
from governance.metrics.delta_method import COMPLEX_STEP, compute_variance_inflation, create_figure
from governance.metrics.intervals import Z, compute_bounds
from governance.metrics.results import Figure, Figures
from governance.metrics.settings import Settings
from governance.metrics.tasks.binary import BINARY_METRICS, BinaryTask

_METRIC_NAMES = BinaryTask.estimated_metrics
MAX_BIN_COUNT = 60
MIN_BIN_SIZE = 20


class Calibration(StoredModel):
    """The golden set's case counts by score bin. Bin i + 1 starts at `edges[i]`."""

    edges: list[float]
    case_counts: list[int]
    positive_counts: list[int]
    # By metric name, if patients have several rows.
    design_effects: dict[str, float] = {}


@np.errstate(all="ignore")
def fit_calibration(golden: Cases, threshold: float | None = None, score_sign: int = 1) -> Calibration:
    """Return the score bins of `golden`, oriented by `score_sign`.

    `threshold` becomes a bin edge, so that a batch equal to the golden set gets the golden set's figures.
    """
    if score_sign < 0:
        golden = replace(golden, score=-golden.score)
        threshold = threshold and -threshold
    is_complete = np.isfinite(golden.score) & np.isfinite(golden.label)
    scores = np.sort(golden.score[is_complete])
    positive_scores = np.sort(golden.score[is_complete & (golden.label == 1)])
    case_count = len(scores)
    # Bins are narrower at both ends, where thresholds lie and the probability changes fastest.
    ranks = (case_count * compute_logistic(np.linspace(-6, 6, MAX_BIN_COUNT))).astype(np.intp)
    threshold_by_index = {} if threshold is None else {int(scores.searchsorted(threshold)): threshold}
    starts = {0, case_count, *threshold_by_index}
    for start in scores.searchsorted(scores[ranks]).tolist() if case_count else ():
        if starts.isdisjoint(range(start - MIN_BIN_SIZE + 1, start + MIN_BIN_SIZE)):
            starts.add(start)
    edges = [threshold_by_index.get(start, float(scores[start])) for start in sorted(starts)[1:-1]]
    case_counts = _count_by_bin(scores, edges)
    positive_counts = _count_by_bin(positive_scores, edges)
    design_effects = {}
    if golden.patient is not None and case_count:
        effective_threshold = scores[case_count // 2] if threshold is None else threshold
        flagged_counts = _count_by_bin(scores[scores >= effective_threshold], edges)
        probabilities = positive_counts / case_counts
        gradients = _compute_gradients(probabilities, case_counts, flagged_counts)
        bin_indices = np.searchsorted(edges, golden.score[is_complete], "right")
        residuals = (golden.label[is_complete] - probabilities[bin_indices]) / case_counts[bin_indices]
        patient = golden.patient[is_complete]
        design_effects = {
            name: compute_variance_inflation([gradients[name][bin_indices] * residuals], patient)
            for name in _METRIC_NAMES
        }
    return Calibration(
        edges=edges,
        case_counts=case_counts.tolist(),
        positive_counts=positive_counts.tolist(),
        design_effects=design_effects,
    )


@np.errstate(all="ignore")
def estimate_performance(
    calibration: Calibration, scores: Floats, threshold: float, settings: Settings
) -> Figures:
    """Return the figures expected for `scores` at `threshold` under `calibration` and `settings`.

    The estimate assumes that the probability of a positive case at each score is the same as in the
    golden set. The intervals include the sampling error of both the golden set and the batch.
    """
    if settings.score_sign < 0:
        scores = -scores
        threshold = -threshold
    scores = np.sort(scores[np.isfinite(scores)])
    case_counts = np.array(calibration.case_counts)
    positive_counts = np.array(calibration.positive_counts)
    if not len(scores):
        return dict.fromkeys(_METRIC_NAMES, Figure(reason="there are no scored cases", n=0))
    if not 0 < positive_counts.sum() < case_counts.sum():
        return dict.fromkeys(_METRIC_NAMES, Figure(reason="the golden set lacks positive or negative cases"))
    bin_sizes = _count_by_bin(scores, calibration.edges)
    flagged_counts = _count_by_bin(scores[scores.searchsorted(threshold) :], calibration.edges)
    probabilities = positive_counts / case_counts
    smoothed = (positive_counts + 0.25) / (case_counts + 0.5)
    bin_variances = smoothed * (1 - smoothed) * (1 / case_counts + 1 / np.maximum(bin_sizes, 1))
    totals = _compute_expected_totals(probabilities, bin_sizes, flagged_counts)
    gradients = _compute_gradients(probabilities, bin_sizes, flagged_counts)

    figures = {}
    for name in _METRIC_NAMES:
        metric = BINARY_METRICS[name]
        assert metric.formula
        value = float(metric.formula(totals.__getitem__))
        case_count = round(min(totals[count] for count in metric.rests_on))
        if not math.isfinite(value):
            zero_count_name = min(metric.rests_on, key=totals.__getitem__).removesuffix("s")
            figures[name] = Figure(reason=f"no case is expected to be {zero_count_name}", n=0)
            continue
        variance = (gradients[name] ** 2 * bin_variances).sum() * calibration.design_effects.get(name, 1)
        bounds = compute_bounds(value, Z * math.sqrt(variance), "logit")
        is_small_sample = case_count < settings.min_cases
        figures[name] = create_figure(
            value, None if bounds[0] == bounds[1] else bounds, metric.range, case_count, is_small_sample
        )
    return figures


def _count_by_bin(sorted_scores: Floats, edges: list[float]) -> Any:
    return np.diff(np.r_[0, sorted_scores.searchsorted(edges), len(sorted_scores)])


def _compute_gradients(probabilities: Any, bin_sizes: Any, flagged_counts: Any) -> dict[str, Floats]:
    """Return the gradient of each metric with respect to the bins' `probabilities`."""
    perturbed_totals = _compute_expected_totals(
        probabilities + COMPLEX_STEP * 1j * np.eye(len(probabilities)), bin_sizes, flagged_counts
    )
    formulas = {name: BINARY_METRICS[name].formula for name in _METRIC_NAMES}
    return {
        name: formula(perturbed_totals.__getitem__).imag / COMPLEX_STEP
        for name, formula in formulas.items()
        if formula
    }


def _compute_expected_totals(probabilities: Any, bin_sizes: Any, flagged_counts: Any) -> dict[str, Any]:
    """Return the expected totals for each row of `probabilities`, whose last axis is the bins."""
    positives = probabilities * bin_sizes
    negatives = (1 - probabilities) * bin_sizes
    tp = (probabilities * flagged_counts).sum(-1)
    tn = ((1 - probabilities) * (bin_sizes - flagged_counts)).sum(-1)
    concordant_pairs = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
    return {
        "tp": tp,
        "tn": tn,
        "correct": tp + tn,
        "cases": bin_sizes.sum(),
        "flagged": flagged_counts.sum(),
        "unflagged": (bin_sizes - flagged_counts).sum(),
        "positives": positives.sum(-1),
        "negatives": negatives.sum(-1),
        "roc_auc": concordant_pairs / (positives.sum(-1) * negatives.sum(-1)),
    }
