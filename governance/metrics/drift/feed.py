"""Data feed faults, detected without labels: invalid scores, changed units, missing inputs, low volume.

Each figure reports an effect only if an exact test is significant at `ALPHA`, and otherwise its neutral
value. Rules on them therefore pass on healthy batches of any size, and need no false-alarm budget.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from governance.metrics.dataset import Cases, Floats, Ints
from governance.metrics.drift.contingency import compute_min_fisher_p
from governance.metrics.drift.univariate import count_below
from governance.metrics.results import Figure, Figures
from governance.metrics.settings import Settings
from governance.metrics.summary import FeatureDrift

# Per test and batch. Eight tests on 365 batches give a false alarm in less than 0.2% of years.
ALPHA = 5e-7
# Ranges of values are bounded by this many quantiles of the golden set, its extremes included.
QUANTILE_COUNT = 21
# A scale factor counts only if it shifts this proportion of cases; skewed inputs vary between sites.
MIN_SCALE_SHIFT = 0.25
# A test that is ordered this many times more often covers other patients, with other typical values.
MAX_PRESENCE_RATIO = 3
MIN_PROPORTION_OUTSIDE_UNIT_INTERVAL = 0.1
MIN_PROPORTION_OUTSIDE_GOLDEN_RANGE = 0.5
# An input has mixed units if this proportion of its values is far outside the golden range.
MIN_OUTLIER_PROPORTION = 0.1
# An input counts as constant if this proportion of its values are equal.
MIN_CONSTANT_PROPORTION = 0.9
# A smaller decrease below the golden false alert rate can come from another case mix.
MIN_ALERT_LOSS = 0.95
MAX_SKETCH_SIZE = 2000


class Column(NamedTuple):
    """A numeric column without its missing values."""

    sorted_values: Floats
    # The number of independent cases that are equivalent to the values.
    effective_size: float

    @classmethod
    def from_sorted(cls, sorted_values: Floats, cluster_size: float) -> Column:
        """Return the column of `sorted_values`, of which `cluster_size` are equivalent to one case."""
        return cls(sorted_values, len(sorted_values) / cluster_size)

    def compute_proportion_outside(self, low: float, high: float) -> float:
        """Return the proportion of values below `low` or above `high`."""
        below, at_or_below = count_below(self.sorted_values, np.array([low, high]))
        return 1 - int(at_or_below[1] - below[0]) / len(self.sorted_values)


def compute_cluster_size(patient: Ints | None) -> float:
    """Return the design effect of identical rows within each `patient`, which bounds that of any column."""
    return 1.0 if patient is None else float(np.square(np.bincount(patient)).sum() / len(patient))


def compute_output_figures(
    golden: Cases, batch: Cases, settings: Settings, threshold: float | None = None
) -> Figures:
    """Return `output_shift` and `output_scale` of `batch` against `golden`, for the worst score column.

    `settings` gives the task and the score columns. With a `threshold`, a loss of alerts counts as a shift.
    """
    names = [*settings.classes, *settings.measures] or [""]
    alpha = ALPHA / len(names)
    task_spec = settings.task_spec
    shifts = {}
    scales = {}
    for name, golden_column, batch_column in zip(
        names, _sort_scores(golden), _sort_scores(batch), strict=True
    ):
        if len(golden_column.sorted_values) and len(batch_column.sorted_values):
            shifts[name] = compute_shift(golden_column, batch_column, alpha)
            scales[name] = _compute_off_scale_proportion(
                golden_column, batch_column, alpha, task_spec.is_classifier
            )
            if task_spec.has_binary_labels and (negatives := _sort_negative_scores(golden)):
                # A lower prevalence moves the scores towards the negatives'. That distance needs no test.
                if shifts[name]:
                    shifts[name] = min(shifts[name], compute_shift(negatives, batch_column, math.inf))
                if threshold is not None:
                    shifts["loss of alerts"] = _compute_alert_loss(
                        negatives, batch_column, threshold, settings
                    )
    if not shifts:
        return dict.fromkeys(("output_shift", "output_scale"), Figure(reason="no case is scored"))
    return {"output_shift": select_largest(shifts, 0), "output_scale": select_largest(scales, 0)}


def compute_shift(golden: Column, batch: Column, alpha: float) -> float:
    """Return the largest change of a value range's proportion from `golden` to `batch`; 0 if p >= `alpha`."""
    quantiles = golden.sorted_values[
        np.linspace(0, len(golden.sorted_values) - 1, QUANTILE_COUNT).astype(int)
    ]
    starts, ends = np.triu_indices(2 * QUANTILE_COUNT + 1, 1)

    def compute_range_proportions(values: Floats) -> Floats:
        cumulative = np.sort(np.concatenate([[0], *count_below(values, quantiles)])) / len(values)
        proportions: Floats = cumulative[ends] - cumulative[starts]
        return proportions

    golden_proportions = compute_range_proportions(golden.sorted_values)
    batch_proportions = compute_range_proportions(batch.sorted_values)
    p_value = _compute_p_value(golden, golden_proportions, batch, batch_proportions)
    return float(abs(batch_proportions - golden_proportions).max()) if p_value < alpha else 0.0


def compute_scale_factor(golden: Column, batch: Column, feature: FeatureDrift, feature_count: int) -> float:
    """Return the ratio (>= 1) of the typical magnitudes of `golden` and `batch`; 1 if not significant.

    `feature` is the column's drift test. The significance level is Bonferroni-corrected for `feature_count`.
    """
    if 1 - feature.batch_missing > MAX_PRESENCE_RATIO * (1 - feature.golden_missing):
        return 1.0
    # A fast path for wide tables: without zeros to dilute it, a change of unit shows in the drift test too.
    if feature.p is not None and feature.p > 0.05 and golden.sorted_values[0] > 0:
        return 1.0
    golden_magnitudes = _sketch_magnitudes(golden)
    batch_magnitudes = _sketch_magnitudes(batch)
    if not len(golden_magnitudes.sorted_values) or not len(batch_magnitudes.sorted_values):
        return 1.0
    alpha = ALPHA / feature_count
    samples = [_select_outlier_magnitudes(golden, batch, alpha)]
    if compute_shift(golden_magnitudes, batch_magnitudes, alpha) >= MIN_SCALE_SHIFT:
        samples.append(batch_magnitudes.sorted_values)
    baseline = _compute_log_midmean(golden_magnitudes.sorted_values)
    log_ratios = [abs(_compute_log_midmean(sample) - baseline) for sample in samples if len(sample)]
    return math.exp(min(max(log_ratios, default=0), 100))


def compute_variation_loss(golden: Column, batch: Column, feature_count: int) -> float:
    """Return the proportion of values that a constant replaced in `batch`, relative to `golden`.

    Return 0 if it is not significant after Bonferroni correction for `feature_count`.
    """
    if not len(golden.sorted_values) or not len(batch.sorted_values):
        return 0.0
    median = batch.sorted_values[len(batch.sorted_values) // 2]
    golden_proportion, batch_proportion = (
        column.compute_proportion_outside(median, median) for column in (golden, batch)
    )
    if batch_proportion >= golden_proportion or batch_proportion > 1 - MIN_CONSTANT_PROPORTION:
        return 0.0
    p_value = _compute_p_value(golden, golden_proportion, batch, batch_proportion)
    return 1 - batch_proportion / golden_proportion if p_value < ALPHA / feature_count else 0.0


def compute_input_loss(
    feature: FeatureDrift,
    row_counts: tuple[int, int],
    cluster_sizes: tuple[float, float],
    golden_effect: float,
    feature_count: int,
) -> float:
    """Return the proportion of the expected values of `feature` that is missing, or 0 if not significant.

    `row_counts` and `cluster_sizes` are those of the golden set and the batch. `golden_effect` is the design
    effect of the input's absence in the golden set: it cannot be estimated from an empty column. The
    significance level is Bonferroni-corrected for `feature_count`.
    """
    golden_proportion = 1 - feature.golden_missing
    batch_proportion = 1 - feature.batch_missing
    if batch_proportion >= golden_proportion:
        return 0.0
    correlation = (golden_effect - 1) / (cluster_sizes[0] - 1) if cluster_sizes[0] > 1 else 1
    # Doubled, because a design effect describes the variance and understates the far tail.
    golden_size, batch_size = (
        row_count / min(size, 2 * (1 + correlation * (size - 1)))
        for row_count, size in zip(row_counts, cluster_sizes, strict=True)
    )
    p_value = compute_min_fisher_p(
        golden_proportion * golden_size, golden_size, batch_proportion * batch_size, batch_size
    )
    return 1 - batch_proportion / golden_proportion if p_value < ALPHA / feature_count else 0.0


def is_rate_change_significant(baseline_count: int, baseline_days: float, count: int, days: float) -> bool:
    """Return whether the Poisson rate `count`/`days` differs from `baseline_count`/`baseline_days`.

    The test is the limit of Fisher's exact test with many trials per day.
    """
    trials_per_day = 1000 * (baseline_count + count) / min(baseline_days, days)
    p_value = compute_min_fisher_p(
        baseline_count, baseline_days * trials_per_day, count, days * trials_per_day
    )
    return p_value < ALPHA


def select_largest(values_by_column: Mapping[str, float], neutral_value: float) -> Figure:
    """Return the maximum of `values_by_column`, with its column unless it is `neutral_value`."""
    name = max(values_by_column, key=values_by_column.__getitem__)
    value = round(values_by_column[name], 6)
    return Figure(value=value, group=name if value > neutral_value else None)


def _compute_p_value(
    golden: Column, golden_proportion: Floats | float, batch: Column, batch_proportion: Floats | float
) -> float:
    golden_size = golden.effective_size
    batch_size = batch.effective_size
    return compute_min_fisher_p(
        golden_proportion * golden_size, golden_size, batch_proportion * batch_size, batch_size
    )


def _compute_off_scale_proportion(golden: Column, batch: Column, alpha: float, is_classifier: bool) -> float:
    """Return the proportion of scores that indicates different scales in `golden` and `batch`, or 0."""
    ranges = [(golden.sorted_values[0], golden.sorted_values[-1], MIN_PROPORTION_OUTSIDE_GOLDEN_RANGE)]
    if is_classifier:
        ranges.append((0, 1, MIN_PROPORTION_OUTSIDE_UNIT_INTERVAL))
    proportions = [0.0]
    for low, high, min_proportion in ranges:
        golden_proportion = golden.compute_proportion_outside(low, high)
        batch_proportion = batch.compute_proportion_outside(low, high)
        smaller, larger = sorted((golden_proportion, batch_proportion))
        if smaller == 0 and larger >= min_proportion:
            p_value = _compute_p_value(golden, golden_proportion, batch, batch_proportion)
            if p_value < alpha / len(ranges):
                proportions.append(larger)
    return max(proportions)


def _compute_alert_loss(negatives: Column, batch: Column, threshold: float, settings: Settings) -> float:
    """Return the relative decrease of the alert rate of `batch` below that of `negatives`, or 0."""
    golden_rate, batch_rate = (
        float(settings.flag_scores(column.sorted_values, threshold).mean()) for column in (negatives, batch)
    )
    if batch_rate >= golden_rate * (1 - MIN_ALERT_LOSS):
        return 0.0
    p_value = _compute_p_value(negatives, golden_rate, batch, batch_rate)
    return 1 - batch_rate / golden_rate if p_value < ALPHA else 0.0


def _select_outlier_magnitudes(golden: Column, batch: Column, alpha: float) -> Floats:
    """Return the magnitudes of values over one golden range outside that range, if significantly many."""
    minimum, maximum = golden.sorted_values[[0, -1]]
    low = 2 * minimum - maximum
    high = 2 * maximum - minimum
    values = batch.sorted_values
    proportion = batch.compute_proportion_outside(low, high)
    if proportion < MIN_OUTLIER_PROPORTION or _compute_p_value(golden, 0.0, batch, proportion) >= alpha:
        return np.empty(0)
    outliers = values[(values < low) | (values > high)]
    return _sketch_magnitudes(Column.from_sorted(outliers, 1)).sorted_values


def _sort_negative_scores(cases: Cases) -> Column | None:
    scores = cases.score[(cases.label == 0) & np.isfinite(cases.score)]
    return Column.from_sorted(np.sort(scores), compute_cluster_size(cases.patient)) if len(scores) else None


def _sort_scores(cases: Cases) -> list[Column]:
    cluster_size = compute_cluster_size(cases.patient)
    return [
        Column.from_sorted(np.sort(scores[np.isfinite(scores)]), cluster_size)
        for scores in np.atleast_2d(cases.score.T)
    ]


def _sketch_magnitudes(column: Column) -> Column:
    """Return a systematic sample of the absolute values of `column`, except zeros, which have no unit."""
    values = column.sorted_values
    if not len(values):
        return column
    zero_tolerance = 1e-12 * max(-values[0], values[-1])
    parts = (
        values[: values.searchsorted(-zero_tolerance)],
        values[values.searchsorted(zero_tolerance, "right") :],
    )
    count = len(parts[0]) + len(parts[1])
    step = 1 + count // MAX_SKETCH_SIZE
    magnitudes = np.sort(abs(np.concatenate([part[step // 2 :: step] for part in parts])))
    return Column(magnitudes, min(len(magnitudes), column.effective_size * count / len(values)))


def _compute_log_midmean(sorted_magnitudes: Floats) -> float:
    """Return the mean logarithm of the middle half, which ignores outliers and is smooth across ties."""
    quarter = len(sorted_magnitudes) // 4
    return float(np.log(sorted_magnitudes[quarter : len(sorted_magnitudes) - quarter]).mean())
