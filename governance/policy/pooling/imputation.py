"""Imputation of missing scores and labels under a plausible, unfavourable assumption.

Arrays have the shape (groups, batches), with the latest batch last.
"""

import math
from typing import Any

import numpy as np

from governance.metrics.dataset import Floats
from governance.metrics.definitions import Metric
from governance.metrics.intervals import Z
from governance.policy.pooling.window import Series

# One-sided critical values for a shortfall of positives: in the latest batch, pooled, and in any subgroup.
LATEST_CRITICAL_Z = 1.645
POOLED_CRITICAL_Z = 2.0
SUBGROUP_CRITICAL_Z = 2.8
# The test of whether unflagged cases lack labels more often than flagged ones is this much stricter.
IMBALANCE_EXTRA_Z = 0.7
# Where a metric has no worst value, a missing case is this many standard deviations worse than the mean.
WORST_CASE_DEVIATIONS = 3


@np.errstate(all="ignore")
def estimate_unlabelled_false_negatives(
    series: Series,
    golden_positives: Floats,
    golden_rows: Floats,
    is_subgroup: Any,
    design_effect: float,
    min_cases: int,
) -> Floats:
    """Return how many unlabelled, unflagged rows per group and batch of `series` count as false negatives.

    The baseline prevalence is that of the fully labelled batches if they have `min_cases` positives, else
    `golden_positives` over `golden_rows`. `is_subgroup` selects each group's critical value. `design_effect`
    is the variance factor of a count for having several rows per patient.
    """
    pending = series["pending_unflagged"]
    is_complete = pending + series["pending_flagged"] == 0
    field_positives = (_count_positives(series) * is_complete).sum(-1)
    use_field = field_positives >= min_cases * design_effect
    baseline_rows = np.where(use_field, (series["rows"] * is_complete).sum(-1), golden_rows)
    prevalence = np.where(use_field, field_positives, golden_positives) / baseline_rows

    def estimate_shortfall(counts: Series, critical_z: float) -> Floats:
        z = np.where(is_subgroup, SUBGROUP_CRITICAL_Z, critical_z)
        return _estimate_shortfall(counts, prevalence, baseline_rows, design_effect, z)

    # Complete batches would only dilute the test.
    pooled = {name: (column * (pending > 0)).sum(-1) for name, column in series.items()}
    pooled_rate = estimate_shortfall(pooled, POOLED_CRITICAL_Z) / np.maximum(pooled["pending_unflagged"], 1)
    estimates: Floats = pending * pooled_rate[:, None]
    latest = {name: column[:, -1] for name, column in series.items()}
    estimates[:, -1] = np.maximum(estimates[:, -1], estimate_shortfall(latest, LATEST_CRITICAL_Z))
    return estimates


def _count_positives(counts: Series) -> Floats:
    return counts["tp"] + counts["fn"] + counts["unscored_positives"]


def _estimate_shortfall(
    counts: Series, prevalence: Floats, baseline_rows: Floats, design_effect: float, critical_z: Any
) -> Floats:
    rows = counts["rows"]
    pending_flagged = counts["pending_flagged"]
    pending_unflagged = counts["pending_unflagged"]
    flagged_rows = counts["tp"] + counts["fp"] + pending_flagged
    unflagged_rows = rows - flagged_rows
    # The positives in all rows, if the labels are missing at random on each side of the threshold.
    true_positives = counts["tp"] * flagged_rows / np.maximum(flagged_rows - pending_flagged, 1)
    false_negatives = _count_positives(counts) - counts["tp"]
    false_negatives = false_negatives * unflagged_rows / np.maximum(unflagged_rows - pending_unflagged, 1)
    shortfall = prevalence * rows - true_positives - false_negatives
    shortfall_error = np.sqrt(
        design_effect * prevalence * (1 - prevalence) * rows * (1 + rows / baseline_rows)
    )

    # Unlabelled false negatives would also make unflagged rows lack labels more often than flagged rows.
    pending_rate = (pending_flagged + pending_unflagged) / rows
    excess = pending_unflagged - unflagged_rows * pending_flagged / flagged_rows
    excess_error = np.sqrt(
        design_effect * pending_rate * (1 - pending_rate) * rows * unflagged_rows / flagged_rows
    )

    max_estimate = np.fmin(pending_unflagged, excess + Z * excess_error)
    # A shortfall that the unlabelled rows cannot explain indicates a lower prevalence instead.
    has_shortfall = (shortfall > critical_z * shortfall_error) & (
        shortfall - Z * shortfall_error <= max_estimate
    )
    # Labels that are not missing at random can hide false negatives at any prevalence.
    is_imbalanced = excess > (critical_z + IMBALANCE_EXTRA_Z) * excess_error
    estimates = np.fmax(np.where(has_shortfall, shortfall, 0), np.where(is_imbalanced, excess, 0))
    result: Floats = np.nan_to_num(np.minimum(estimates, max_estimate)).clip(0)
    return result


@np.errstate(all="ignore")
def impute_binary(metric: Metric, series: Series, false_negatives: Floats) -> tuple[Floats, Floats]:
    """Return the values and case counts of `metric` after imputing the rows of `series`.

    Unscored rows count as unflagged, and the estimated `false_negatives` are added.
    """
    added_false_negatives = series["unscored_positives"] + false_negatives
    tp = series["tp"]
    fn = series["fn"] + added_false_negatives
    fp = series["fp"]
    tn = series["tn"] + series["unscored_negatives"]
    totals = {"tp": tp, "fp": fp, "fn": fn, "tn": tn, "correct": tp + tn, "cases": tp + fp + fn + tn}
    totals |= {"positives": tp + fn, "negatives": fp + tn, "flagged": tp + fp, "unflagged": fn + tn}
    if not metric.needs_labels:
        totals = {"flagged": tp + fp + series["pending_flagged"], "cases": series["rows"]}
    assert metric.formula
    try:
        value = metric.formula(totals.__getitem__)
        count = np.minimum.reduce([totals[name] for name in metric.rests_on])
    except KeyError:  # The metric needs more than the confusion counts.
        return _add_worst_cases(metric, series, added_false_negatives)
    # Supplied figures and older entries have no counts.
    is_imputed = (series["rows"] > 0) & np.isfinite(value)
    return np.where(is_imputed, value, series["value"]), np.where(is_imputed, count, series["n"])


@np.errstate(all="ignore")
def impute_worst(metric: Metric, series: Series) -> tuple[Floats, Floats]:
    """Return the values and case counts of `metric` in `series`, with worst-case imputation.

    Each unscored or unlabelled row takes the worst possible value.
    """
    missing_ratio = np.nan_to_num(series["rows"] / series["labelled"] - 1, posinf=0)
    return _add_worst_cases(metric, series, series["n"] * missing_ratio)


def _add_worst_cases(metric: Metric, series: Series, added_count: Floats) -> tuple[Floats, Floats]:
    value = series["value"]
    count = series["n"]
    if metric.better is None:
        return value, count
    worst: Any = metric.range[metric.better == "lower"]
    if not math.isfinite(worst):
        deviation = np.nan_to_num(series["high"] - series["low"]) / (2 * Z) * np.sqrt(count)
        worst = value + math.copysign(WORST_CASE_DEVIATIONS, worst) * deviation
    total_count = count + added_count
    return value + np.nan_to_num(added_count / total_count) * (worst - value), total_count
