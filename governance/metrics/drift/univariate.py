"""Drift of a batch's inputs from the golden set's, tested one column at a time."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from governance.metrics.dataset import Categories, Floats, Ints, Mask
from governance.metrics.delta_method import compute_variance_inflation
from governance.metrics.drift.contingency import compute_homogeneity_p
from governance.metrics.intervals import compute_kolmogorov_p_value
from governance.metrics.results import Figure, Figures
from governance.metrics.settings import Settings
from governance.metrics.summary import FeatureDrift

MIN_VALUE_COUNT = 5
MIN_MISSING_RATE_CHANGE = 0.10
MAX_NEW_NAME_COUNT = 10
_MAX_BLOCK_SIZE = 64
# Values this close count as equal, because single precision or a unit conversion changes the last digits.
RELATIVE_TOLERANCE = 1e-6


class DesignEffect(NamedTuple):
    """The number of rows equivalent to one independent case, for a column's values and missingness."""

    values: float = 1.0
    missing: float = 1.0


INDEPENDENT = DesignEffect()


def has_enough_values(count: int) -> bool:
    """Return whether a column with `count` non-missing values can be tested."""
    return count >= MIN_VALUE_COUNT


def compute_design_effect(column: Floats | Categories, patient: Ints | None) -> DesignEffect:
    """Return the design effect of `column`, which must be in the row order of `patient`."""
    if patient is None:
        return INDEPENDENT
    # A few thousand patients suffice for the estimate, and aggregating by patient is slow.
    if (step := min(len(patient) // 100_000, int(patient.max()) // 5_000)) > 1:
        row_indices = np.flatnonzero(patient // step * step == patient)
        if isinstance(column, Categories):
            column = Categories(column.codes[row_indices], column.names)
        else:
            column = column[row_indices]
        patient = patient[row_indices] // step
    if isinstance(column, Categories):
        is_present = column.codes >= 0
        codes = column.codes[is_present]
        indicators = [codes == code for code in np.bincount(codes).argsort(kind="stable")[-8:]]
    else:
        is_present = ~np.isnan(column)
        indicators = _build_quartile_indicators(column[is_present])
    return DesignEffect(
        compute_variance_inflation(_centre_indicators(indicators), patient[is_present]),
        compute_variance_inflation(_centre_indicators([is_present]), patient),
    )


def _build_quartile_indicators(values: Floats) -> list[Mask]:
    if not len(values):
        return []
    sample = np.sort(values[:: 1 + len(values) // 10_000])
    quartiles = sample[len(sample) * np.arange(1, 4) // 4]
    return [values <= quartile if quartile < sample[-1] else values < quartile for quartile in quartiles]


def _centre_indicators(indicators: list[Mask]) -> Iterator[Floats]:
    return (indicator - indicator.mean() for indicator in indicators if len(indicator))


def sort_present(column: Floats) -> Floats:
    """Return the values of `column` in ascending order, without NaN."""
    values = np.sort(column)
    return values[: values.searchsorted(np.nan)]


def count_below(
    sorted_values: Floats, points: Floats, tolerance: float = RELATIVE_TOLERANCE
) -> tuple[Ints, Ints]:
    """Count the `sorted_values` below, and at or below, each of `points`, with relative `tolerance`."""
    margin = abs(points) * tolerance
    return sorted_values.searchsorted(points - margin), sorted_values.searchsorted(points + margin, "right")


def _select_tolerance(deciles: Floats) -> float:
    """Return 0 if `deciles` are distinct and have a large offset, because then the last digits matter."""
    is_narrow = deciles[-1] - deciles[0] < 1000 * RELATIVE_TOLERANCE * abs(deciles[0])
    return 0 if is_narrow and np.diff(deciles).all() else RELATIVE_TOLERANCE


def compute_numeric_drift(
    name: str,
    golden_sorted: Floats,
    golden_row_count: int,
    batch: Floats,
    golden_effect: DesignEffect = INDEPENDENT,
    patient: Ints | None = None,
    batch_sorted: Floats | None = None,
) -> FeatureDrift:
    """Return the Kolmogorov-Smirnov and missing-rate tests of the feature `name`.

    `golden_sorted` has the non-missing values of `golden_row_count` rows. `batch` is in the row order of
    `patient`, and `batch_sorted` is `sort_present(batch)` if the caller already has it. `golden_effect` is
    the golden set's design effect.
    """
    golden = np.asarray(golden_sorted)
    values = sort_present(batch) if batch_sorted is None else batch_sorted
    batch_effect = compute_design_effect(batch, patient)
    fields = _compare_missing_rates(
        len(golden), golden_row_count, golden_effect, len(values), len(batch), batch_effect
    )
    if has_enough_values(len(golden)) and has_enough_values(len(values)):
        effective_size = 1 / (golden_effect.values / len(golden) + batch_effect.values / len(values))
        # A bin on each side of every decile and one for the decile itself, where ties can accumulate.
        deciles = golden[len(golden) * np.arange(1, 10) // 10]
        tolerance = _select_tolerance(deciles)
        distance = compute_ks_distance(golden, values, tolerance)
        ranks = [count_below(sample, deciles, tolerance) for sample in (golden, values)]
        is_tied = ranks[0][1] - ranks[0][0] > len(golden) / 10
        bin_counts = [
            np.diff(np.sort([0, *at_or_below, *below[is_tied], len(sample)]))
            for (below, at_or_below), sample in zip(ranks, (golden, values), strict=True)
        ]
        fields |= {
            "statistic": distance,
            "p": compute_kolmogorov_p_value(distance, effective_size),
            "psi": _compute_psi(*bin_counts),
        }
    return FeatureDrift(name=name, kind="numeric", **fields)


def compute_categorical_drift(
    name: str,
    golden_counts: Mapping[str, int],
    golden_row_count: int,
    batch: Categories,
    settings: Settings,
    golden_effect: DesignEffect = INDEPENDENT,
    patient: Ints | None = None,
) -> FeatureDrift:
    """Return the homogeneity and missing-rate tests of the feature `name`.

    `golden_counts` has the count of each category in `golden_row_count` rows. `batch` is in the row order of
    `patient`. A new category is named only if it has at least `settings.min_group` patients. `golden_effect`
    is the golden set's design effect.
    """
    code_counts = np.bincount(np.add(batch.codes, 1, dtype=np.intp), minlength=len(batch.names) + 1)[1:]
    batch_counts = {
        category: count for category, count in zip(batch.names, code_counts.tolist(), strict=True) if count
    }
    new_counts = {
        category: count for category, count in batch_counts.items() if not golden_counts.get(category)
    }
    categories = sorted(
        batch_counts.keys() | {category for category, count in golden_counts.items() if count}
    )
    golden_cells, batch_cells = (
        np.array([counts.get(category, 0) for category in categories])
        for counts in (golden_counts, batch_counts)
    )
    golden_count = int(golden_cells.sum())
    batch_count = int(batch_cells.sum())
    batch_effect = compute_design_effect(batch, patient)
    fields = _compare_missing_rates(
        golden_count, golden_row_count, golden_effect, batch_count, len(batch.codes), batch_effect
    )
    if has_enough_values(golden_count) and has_enough_values(batch_count):
        fields |= {
            "statistic": float(abs(golden_cells / golden_count - batch_cells / batch_count).sum() / 2),
            "p": compute_homogeneity_p(golden_cells, golden_effect.values, batch_cells, batch_effect.values),
            "psi": _compute_psi(golden_cells, batch_cells),
        }
    return FeatureDrift(
        name=name,
        kind="categorical",
        new_categories=len(new_counts),
        new_cases=sum(new_counts.values()),
        new_names=_select_reportable_names(new_counts, batch, patient, settings.min_group),
        **fields,
    )


def _select_reportable_names(
    row_counts: Mapping[str, int], batch: Categories, patient: Ints | None, min_group: int
) -> list[str]:
    """Return the most frequent categories of `row_counts` that have at least `min_group` patients."""

    def count_patients(category: str) -> int:
        if patient is None:
            return row_counts[category]
        return len(set(patient[batch.codes == batch.names.index(category)].tolist()))

    categories = sorted(row_counts, key=lambda category: (-row_counts[category], category))
    return [category for category in categories[:MAX_NEW_NAME_COUNT] if count_patients(category) >= min_group]


def summarize_drift(features: list[FeatureDrift], settings: Settings) -> tuple[Figures, list[FeatureDrift]]:
    """Return the figures `score` and `missing`, and the testable `features` flagged under `settings`."""
    features = [feature for feature in features if has_enough_values(feature.golden_count)]
    if not features:
        return dict.fromkeys(("score", "missing"), Figure(reason="no feature is watched")), []
    feature_count = len(features)
    features = [flag_drift(feature, settings, feature_count) for feature in features]
    tested_count = sum(feature.tested for feature in features)
    if 2 * tested_count < feature_count:
        score = Figure(reason=f"only {tested_count} of {feature_count} features have enough values to test")
    else:
        score = Figure(value=sum(feature.moved for feature in features) / feature_count)
    missing = Figure(value=sum(feature.missing_moved for feature in features) / feature_count)
    return {"score": score, "missing": missing}, features


def flag_drift(feature: FeatureDrift, settings: Settings, test_count: int = 1) -> FeatureDrift:
    """Return `feature` with its drift flags set under `settings`, Bonferroni-corrected for `test_count`."""
    alpha = settings.drift.alpha / test_count
    is_large_effect = (feature.statistic or 0) >= settings.drift.min_effect - 1e-12
    has_drifted = feature.p is not None and feature.p < alpha and is_large_effect
    missing_change = abs(feature.batch_missing - feature.golden_missing)
    has_missing_drifted = missing_change >= MIN_MISSING_RATE_CHANGE - 1e-12 and feature.missing_p < alpha
    return copy.replace(feature, moved=has_drifted, missing_moved=has_missing_drifted)


def create_score_drift_figure(score_drift: FeatureDrift) -> Figure:
    """Return `drift.model_score` from `score_drift`, the numeric drift of the model's scores."""
    if score_drift.statistic is None:
        return Figure(reason="there are too few scores to compare")
    return Figure(value=score_drift.statistic, n=min(score_drift.golden_count, score_drift.batch_count))


def compute_ks_distance(first: Floats, second: Floats, tolerance: float = 0) -> float:
    """Return the exact Kolmogorov-Smirnov distance of the sorted samples `first` and `second`.

    The difference is evaluated at block boundaries of the smaller sample, which bounds it inside each block.
    Only blocks whose bound exceeds the maximum are searched. Ties have the relative `tolerance`.
    """
    if len(first) < len(second):
        return compute_ks_distance(second, first, tolerance)
    first_size = len(first)
    second_size = len(second)

    def compute_differences(indices: Ints) -> tuple[Ints, Ints]:
        """Return the scaled ECDF differences just after and just before each of `second[indices]`."""
        below, at_or_below = count_below(first, second[indices], tolerance)
        upper_differences = (indices + 1) * first_size - at_or_below * second_size
        lower_differences = below * second_size - indices * first_size
        return upper_differences, lower_differences

    block_size = min(_MAX_BLOCK_SIZE, 1 + int(second_size**0.5) // 8)
    boundaries = np.append(np.arange(0, second_size - 1, block_size), second_size - 1)
    upper_differences, lower_differences = compute_differences(boundaries)
    max_difference = max(int(upper_differences.max()), int(lower_differences.max()), 0)
    block_bounds = np.maximum(upper_differences[:-1], lower_differences[1:]) + (block_size - 1) * first_size
    block_starts = boundaries[:-1][block_bounds > max_difference]
    inner_indices = (block_starts[:, None] + np.arange(1, block_size)).ravel().clip(None, second_size - 1)
    for differences in compute_differences(inner_indices):
        max_difference = int(differences.max(initial=max_difference))
    return max_difference / (first_size * second_size)


def _compare_missing_rates(
    golden_count: int,
    golden_row_count: int,
    golden_effect: DesignEffect,
    batch_count: int,
    batch_row_count: int,
    batch_effect: DesignEffect,
) -> dict[str, Any]:
    """Return the `FeatureDrift` fields for the non-missing `golden_count` and `batch_count`."""
    missing_p = 1.0
    if batch_row_count and golden_row_count:
        golden_cells = np.array([golden_count, golden_row_count - golden_count])
        batch_cells = np.array([batch_count, batch_row_count - batch_count])
        missing_p = compute_homogeneity_p(
            golden_cells, golden_effect.missing, batch_cells, batch_effect.missing
        )
    return {
        "golden_count": golden_count,
        "batch_count": batch_count,
        "golden_missing": (golden_row_count - golden_count) / max(golden_row_count, 1),
        "batch_missing": (batch_row_count - batch_count) / max(batch_row_count, 1),
        "missing_p": missing_p,
    }


def _compute_psi(golden_counts: Ints, batch_counts: Ints) -> float:
    """Return the population stability index of the bin counts. An empty bin has proportion 0.0001."""
    golden_proportions, batch_proportions = (
        np.maximum(counts / counts.sum(), 1e-4) for counts in (golden_counts, batch_counts)
    )
    terms = (batch_proportions - golden_proportions) * np.log(batch_proportions / golden_proportions)
    return round(float(terms.sum()), 6)
