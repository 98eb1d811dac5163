"""One metric's figures across a window as poolable samples, both observed and imputed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from governance.metrics.dataset import Floats
from governance.metrics.definitions import Metric
from governance.metrics.drift.sequential import Scale, Totals
from governance.metrics.intervals import Z, compute_wilson_interval
from governance.metrics.results import Figure
from governance.policy.pooling.imputation import (
    estimate_unlabelled_false_negatives,
    impute_binary,
    impute_worst,
)
from governance.policy.pooling.window import (
    FIGURE_COLUMNS,
    EvidenceWindow,
    Series,
    format_figure_name,
    tabulate_figure,
)


@dataclass(frozen=True)
class Samples:
    """Arrays of shape (groups, batches). Values are the figure to the power `metric.pooling_power`."""

    metric: Metric
    groups: Sequence[str]
    series: Series
    golden: Totals
    # Batches without enough coverage have zeros.
    observed: Totals
    # None where no score or label is missing.
    imputed: Totals | None

    @np.errstate(all="ignore")
    def compute_estimates(self, totals: Totals) -> tuple[Floats, Floats, Floats]:
        """Return the values of `totals` and their 95% bounds, in the figure's units; NaN without cases."""
        scale = select_scale(self.metric, 1)
        value = totals.value
        size = totals.effective_size
        if scale.kind == "arcsine":
            start = scale.bounds[0]
            range_width = scale.bounds[1] - start
            low, high = (
                start + range_width * bound
                for bound in compute_wilson_interval(((value - start) / range_width).clip(0, 1), size)
            )
        elif scale.kind == "log":
            low = value / np.exp(Z / np.sqrt(size))
            high = value * np.exp(Z / np.sqrt(size))
        else:
            low = value - Z / np.sqrt(size)
            high = value + Z / np.sqrt(size)
        exponent = 1 / self.metric.pooling_power
        return value**exponent, np.minimum(low, value) ** exponent, np.maximum(high, value) ** exponent


def select_scale(metric: Metric, sign: int) -> Scale:
    """Return the variance-stabilising scale for `metric`. `sign` is 1 if lower values are worse, else -1."""
    if math.isfinite(metric.range[1] - metric.range[0]):
        return Scale("arcsine", sign, metric.range)
    return Scale("log" if metric.interval == "log" else "linear", sign)


@np.errstate(all="ignore")
def collect_samples(window: EvidenceWindow, metric: Metric, groups: Sequence[str]) -> Samples:
    """Return the samples of `metric` in `window` for each of `groups`."""
    series = window.get_series(metric.name, groups)
    golden_figures = (window.golden.get(format_figure_name(metric.name, group), Figure()) for group in groups)
    golden_table = np.array([tabulate_figure(figure) for figure in golden_figures]).T
    covered = {name: column * series["is_covered"] for name, column in series.items()}
    # The golden set is one more sample, in the first column.
    value, low, high, count, patient_count = (
        np.column_stack([golden_column, covered[name]])
        for name, golden_column in zip(FIGURE_COLUMNS[:5], golden_table, strict=False)
    )
    power = metric.pooling_power
    size_per_case = _estimate_size_per_case(metric, value**power, low**power, high**power, count)
    size_per_case = _cap_size_per_case(size_per_case, patient_count / count)

    def create_totals(values: Floats, counts: Floats, columns: slice) -> Totals:
        counts = counts * (size_per_case[:, columns] > 0)
        return Totals.from_samples(values**power, counts, counts * size_per_case[:, columns])

    batch_columns = slice(1, None)
    imputed = None
    if metric.needs_scores and (covered["labelled"] < covered["rows"]).any():
        imputed = create_totals(*impute_series(window, metric, groups, covered), batch_columns)
    return Samples(
        metric=metric,
        groups=groups,
        series=series,
        golden=create_totals(value[:, :1], count[:, :1], slice(1)),
        observed=create_totals(value[:, 1:], count[:, 1:], batch_columns),
        imputed=imputed,
    )


def impute_series(
    window: EvidenceWindow, metric: Metric, groups: Sequence[str], series: Series
) -> tuple[Floats, Floats]:
    """Return the values and case counts of `metric` in `series`, with missing scores and labels imputed.

    `groups` names the rows of `series`. `window` supplies the policy and the golden results.
    """
    policy = window.policy
    if metric.supplied or not metric.needs_scores:
        return series["value"], series["n"]
    if not policy.task_spec.requires_threshold:
        return impute_worst(metric, series)

    def get_golden_counts(name: str) -> Floats:
        return np.array(
            [window.golden.get(format_figure_name(name, group), Figure()).value or 0 for group in groups]
        )

    prevalence, _, high, row_count, _ = tabulate_figure(window.golden.get("prevalence", Figure()))
    design_effect = max(1.0, np.nan_to_num(row_count / _compute_wilson_size(prevalence, 0, np.float64(high))))
    false_negatives = estimate_unlabelled_false_negatives(
        series,
        get_golden_counts("positives"),
        get_golden_counts("cases"),
        np.array([bool(group) for group in groups]),
        design_effect,
        policy.evidence.min_cases,
    )
    return impute_binary(metric, series, false_negatives)


def _compute_wilson_size(value: Any, low: Any, high: Any) -> Any:
    """Return the sample size that gives this Wilson interval. Clustering makes it smaller."""
    bound = np.where((value > 0.5) & (low > 0), low, high)
    return Z**2 * bound * (1 - bound) / (value - bound) ** 2


def _estimate_size_per_case(
    metric: Metric, value: Floats, low: Floats, high: Floats, count: Floats
) -> Floats:
    """Return each sample's effective size over its case count, or 0 if it has no interval."""
    if metric.interval == "wilson":
        ratio: Floats = np.fmin(_compute_wilson_size(value, low, high) / count, 1)
        return ratio
    scale = select_scale(metric, 1)
    if scale.kind == "arcsine":
        # A bound may be clipped at the range's end, so the wider side gives the standard error.
        variance = (np.maximum(value - low, high - value) / Z) ** 2
        variance /= (value - scale.bounds[0]) * (scale.bounds[1] - value)
    else:
        variance = ((scale.transform(high) - scale.transform(low)) / (2 * Z)) ** 2
    # One sample's own variance is noisy and is correlated with its value, so each group shares one estimate.
    weights = count * np.isfinite(variance)
    case_variance = (np.nan_to_num(variance, posinf=0) * count * weights).sum(-1) / weights.sum(-1)
    if scale.kind == "arcsine":
        # A perfect result has zero observed variance, so use the upper bound, that of a proportion.
        case_variance = np.where(case_variance > 0, case_variance, 1)
    ratio = np.nan_to_num(1 / np.maximum(case_variance, 1e-24))
    return np.broadcast_to(ratio[:, None], count.shape)


def _cap_size_per_case(size_per_case: Floats, patients_per_case: Floats) -> Floats:
    """Return `size_per_case`, with no patient worth more than one in the golden set, which is column 0.

    A batch of few patients can look independent by chance, and frequent batches give that many tries.
    """
    golden_size_per_patient = size_per_case[:, :1] / patients_per_case[:, :1]
    cap = golden_size_per_patient * patients_per_case
    return np.where(cap > 0, np.minimum(size_per_case, cap), size_per_case)
