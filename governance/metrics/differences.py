"""Differences between figures, on the same cases or on independent samples."""

import copy
import math

import numpy as np

from governance.metrics.definitions import Metric
from governance.metrics.delta_method import compute_pseudo_variance, create_figure
from governance.metrics.intervals import compute_bounds
from governance.metrics.performance import Performance
from governance.metrics.results import NOT_PROBABILITIES, Figure, Figures, UndefinedError
from governance.metrics.subgroups import SubgroupFigures
from governance.metrics.subset import Subset


@np.errstate(all="ignore")
def compute_paired_differences(current: Performance, baseline: Performance) -> Figures:
    """Return each figure of `current` minus that of `baseline`, on the same cases in the same order."""
    if not np.array_equal(current.all_cases.is_labelled, baseline.all_cases.is_labelled):
        raise ValueError("current and baseline must have scores and labels for the same cases")
    figures = {
        name: _compute_paired_difference(metric, current.all_cases, baseline.all_cases)
        for name, metric in current.iter_overall_metrics()
    }
    calibration = figures.get("calibration_error", Figure())
    # Better class separation makes uncalibrated scores underconfident, though they are more accurate.
    if (calibration.value or 0) > 0 and _compute_brier_score(current) < _compute_brier_score(baseline):
        figures["calibration_error"] = copy.replace(
            calibration, applicable=False, reason="the Brier score has improved"
        )
    current.release_cached_arrays()
    baseline.release_cached_arrays()
    subgroup_metrics = [
        metric for name, metric in current.metrics.items() if name in current.settings.by_group
    ]
    if not subgroup_metrics or not current.cases.groups:
        return figures
    subgroup_figures = SubgroupFigures(subgroup_metrics, current.cases.groups)
    subgroup_pairs = zip(current.iter_subgroups(), baseline.iter_subgroups(), strict=True)
    for (column, group, current_subset), (_, _, baseline_subset) in subgroup_pairs:
        for metric in subgroup_metrics:
            difference = _compute_paired_difference(metric, current_subset, baseline_subset)
            subgroup_figures.add_figure(metric, column, group, difference)
    return figures | subgroup_figures.build_figures(figures)


def compute_unpaired_difference(current: Figure, baseline: Figure) -> Figure:
    """Return `current` minus `baseline` for independent samples, with Newcombe's hybrid interval."""
    if baseline.reason == NOT_PROBABILITIES:
        return Figure(reason="the baseline's scores are not probabilities", applicable=False)
    is_supplied = current.supplied or baseline.supplied
    case_count = min((figure.n for figure in (current, baseline) if figure.n is not None), default=None)
    if current.value is None:
        return Figure(reason=current.reason or "no value", n=case_count, supplied=is_supplied)
    if baseline.value is None:
        reason = f"nothing to compare with: {baseline.reason or 'no value'}"
        return Figure(reason=reason, n=case_count, supplied=is_supplied)
    value = current.value - baseline.value
    if not math.isfinite(value):
        return Figure(reason="the values are too large to compute with", n=case_count, supplied=is_supplied)
    low = high = None
    if (
        current.low is not None
        and current.high is not None
        and baseline.low is not None
        and baseline.high is not None
    ):
        low = value - math.hypot(current.value - current.low, baseline.high - baseline.value)
        high = value + math.hypot(current.high - current.value, baseline.value - baseline.low)
    is_small_sample = current.thin or baseline.thin
    return Figure(value=value, low=low, high=high, n=case_count, supplied=is_supplied, thin=is_small_sample)


def _compute_brier_score(performance: Performance) -> float:
    """Return the mean squared error of the binary or multiclass probabilities in `performance`."""
    sample = performance.all_cases.labelled_sample
    outcome = (
        sample.label if sample.score.ndim == 1 else sample.label[:, None] == np.arange(sample.score.shape[1])
    )
    return float(np.mean((sample.score - outcome) ** 2))


def _compute_paired_difference(metric: Metric, current_subset: Subset, baseline_subset: Subset) -> Figure:
    current = current_subset.get_sample(metric)
    baseline = baseline_subset.get_sample(metric)
    min_cases = current_subset.settings.min_cases
    current.release_cached_arrays()
    baseline.release_cached_arrays()
    try:
        current_estimate = current.estimate_metric(metric)
        baseline_estimate = baseline.estimate_metric(metric)
    except UndefinedError:
        return compute_unpaired_difference(
            current.compute_figure(metric, min_cases), baseline.compute_figure(metric, min_cases)
        )
    value = current_estimate.value - baseline_estimate.value
    if metric.count:
        return Figure(value=value, low=value, high=value)
    cluster_count = min(current_estimate.cluster_count, baseline_estimate.cluster_count)
    is_small_sample = cluster_count < min_cases
    bounds = None
    if metric.interval:
        variance = current.compute_variance(
            current.linearize_estimate(current_estimate) + baseline.linearize_estimate(baseline_estimate, -1)
        )
        # Discordant pseudo-cases keep the variance above zero when the versions agree on every case.
        for pair in current.iter_pseudo_cases():
            for current_counts, baseline_counts in (pair, pair[::-1]):
                variance += compute_pseudo_variance(
                    current.compute_influence(current_estimate, current_counts)
                    - baseline.compute_influence(baseline_estimate, baseline_counts)
                )
        half_width = current.compute_half_width(metric, variance, cluster_count, is_small_sample)
        if half_width is not None:
            bounds = compute_bounds(value, half_width, None)
    range_width = metric.range[1] - metric.range[0]
    case_count = min(current_estimate.case_count, baseline_estimate.case_count)
    return create_figure(value, bounds, (-range_width, range_width), case_count, is_small_sample)
