"""Tests on 2xK contingency tables that remain valid for sparse tables."""

import math

import numpy as np

from governance.metrics.dataset import Floats, Ints
from governance.metrics.intervals import compute_chi_square_p_value

# Cochran's rule: the chi-square distribution holds from this expected count per cell.
MIN_EXPECTED_COUNT = 5
# The Bonferroni weight of the exact tests on the rare categories of a sparse table.
EXACT_TEST_WEIGHT = 0.1


def compute_homogeneity_p(
    golden_counts: Ints, golden_effect: float, batch_counts: Ints, batch_effect: float
) -> float:
    """Return the p-value of the homogeneity of `golden_counts` and `batch_counts`.

    `golden_effect` and `batch_effect` are their design effects. A sparse table gets chi-square on merged
    categories and Fisher's test on each rare one, with Bonferroni weights. Merging depends on the column
    totals alone, so it does not bias the test.
    """
    totals = golden_counts + batch_counts
    golden_counts = golden_counts[totals > 0]
    batch_counts = batch_counts[totals > 0]
    totals = totals[totals > 0]
    min_total = MIN_EXPECTED_COUNT * totals.sum() / min(golden_counts.sum(), batch_counts.sum())
    if not (is_rare := totals < min_total).any():
        return _compute_pearson_p(golden_counts, golden_effect, batch_counts, batch_effect)
    exact_p = compute_min_fisher_p(
        golden_counts[is_rare] / golden_effect,
        golden_counts.sum() / golden_effect,
        batch_counts[is_rare] / batch_effect,
        batch_counts.sum() / batch_effect,
    )
    order = totals.argsort(kind="stable")
    starts = _find_merged_cell_starts(totals[order], min_total)
    if len(starts) < 2:
        return exact_p
    golden_counts, batch_counts = (
        np.add.reduceat(counts[order], starts) for counts in (golden_counts, batch_counts)
    )
    pearson_p = _compute_pearson_p(golden_counts, golden_effect, batch_counts, batch_effect)
    return min(1.0, pearson_p / (1 - EXACT_TEST_WEIGHT), exact_p / EXACT_TEST_WEIGHT)


def compute_min_fisher_p(
    first_counts: Floats | float, first_size: float, second_counts: Floats | float, second_size: float
) -> float:
    """Return the Bonferroni-adjusted, two-sided exact p-value of the most extreme of several 2x2 tables.

    Table i has `first_counts[i]` of `first_size` and `second_counts[i]` of `second_size`. Effective counts
    are rounded.
    """
    first_total = round(first_size)
    second_total = round(second_size)
    first_cells = np.atleast_1d(first_counts).round()
    second_cells = np.atleast_1d(second_counts).round()
    if not first_total or not second_total:
        return 1.0
    # The likelihood ratio statistic, up to a constant, selects the table.
    cells = np.array([first_cells, first_total - first_cells, second_cells, second_total - second_cells])
    margins = np.array([first_cells + second_cells, first_total + second_total - first_cells - second_cells])
    statistic = (cells * np.log(cells.clip(1))).sum(axis=0) - (margins * np.log(margins.clip(1))).sum(axis=0)
    index = statistic.argmax()
    tail = _compute_hypergeometric_tail(
        int(first_cells[index]), first_total, int(second_cells[index]), second_total
    )
    return min(1.0, 2 * len(first_cells) * tail)


def _compute_hypergeometric_tail(
    first_count: int, first_size: int, second_count: int, second_size: int
) -> float:
    """Return Fisher's one-sided p-value for `first_count`/`first_size` against the second pair."""
    if second_count * first_size < first_count * second_size:
        return _compute_hypergeometric_tail(second_count, second_size, first_count, first_size)
    term = math.exp(
        _compute_log_comb(first_size, first_count)
        + _compute_log_comb(second_size, second_count)
        - _compute_log_comb(first_size + second_size, first_count + second_count)
    )
    tail = 0.0
    while term > tail * 1e-12:
        tail += term
        term *= (
            first_count * (second_size - second_count) / ((first_size - first_count + 1) * (second_count + 1))
        )
        first_count -= 1
        second_count += 1
    return tail


def _compute_log_comb(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _find_merged_cell_starts(sorted_totals: Ints, min_total: float) -> list[int]:
    """Return the first index of each run of categories that sums to at least `min_total`."""
    cumulative = np.append(0, sorted_totals.cumsum())
    starts = [0]
    while (end := int(cumulative.searchsorted(cumulative[starts[-1]] + min_total))) < len(cumulative):
        starts.append(end)
    return starts[:-1]


def _compute_pearson_p(
    golden_counts: Ints, golden_effect: float, batch_counts: Ints, batch_effect: float
) -> float:
    """Return the p-value of Pearson's chi-square, with Rao and Scott's correction for clustering."""
    golden_size = golden_counts.sum()
    batch_size = batch_counts.sum()
    squared_differences = (golden_counts / golden_size - batch_counts / batch_size) ** 2
    distance = (squared_differences / (golden_counts + batch_counts)).sum() * (golden_size + batch_size)
    statistic = distance / (golden_effect / golden_size + batch_effect / batch_size)
    return compute_chi_square_p_value(float(statistic), len(golden_counts) - 1)
