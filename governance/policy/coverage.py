"""Checks that a batch or a subgroup has the labels, scores and subgroup values that a figure needs."""

from collections.abc import Mapping

from governance.metrics.definitions import CASES, Metric
from governance.metrics.intervals import compute_wilson_interval
from governance.metrics.results import MISSING_GROUP, Figure, Figures
from governance.metrics.summary import CaseCounts

# Absorbs floating-point rounding, so that 0.708 − 0.723 is not below −0.015.
TOLERANCE = 1e-12
# Widens a 95% interval to three standard errors, since every subgroup is checked.
SUBGROUP_VARIANCE_FACTOR = 2.35
# If this many false negatives are expected, observing none is statistically implausible.
MIN_EXPECTED_FALSE_NEGATIVES = 10
# These use the labels of flagged or of unflagged cases alone, so selective labelling does not bias them.
ONE_SIDED_METRICS = {"ppv": "flagged", "number_needed_to_evaluate": "flagged", "npv": "unflagged"}


def count_labels_by_side(counts: CaseCounts) -> dict[str, tuple[int, int]]:
    """Return the labelled and the total row count in `counts`, for flagged and for unflagged cases."""
    flagged = counts.tp + counts.fp
    unflagged = counts.fn + counts.tn
    return {
        "flagged": (flagged, flagged + counts.pending_flagged),
        "unflagged": (unflagged, unflagged + counts.pending_unflagged),
    }


def _compute_bounds(count: int, total: int, variance_factor: float) -> tuple[float, float]:
    return compute_wilson_interval(count / total, total / variance_factor) if total else (0.0, 1.0)


def has_enough_coverage(
    counts: CaseCounts, metric: Metric, min_coverage: float, rows_per_patient: float, *, is_subgroup: bool
) -> bool:
    """Return whether `metric` can use at least the proportion `min_coverage` of the rows in `counts`.

    A subgroup (`is_subgroup`) and the flagged and unflagged cases can be small, so their shortfall must be
    statistically significant. `rows_per_patient` inflates its variance.
    """
    if not metric.needs_scores:
        return True
    sides = count_labels_by_side(counts) if metric.needs_labels else {}
    usable_rows = counts.labelled if metric.needs_labels else counts.scored
    if (side := ONE_SIDED_METRICS.get(metric.name)) and sides[side][1]:
        usable_rows = counts.scored
        proportions = [sides[side]]
    else:
        proportions = list(sides.values())
    variance_factor = rows_per_patient
    if is_subgroup:
        proportions.append((usable_rows, counts.rows))
        variance_factor *= SUBGROUP_VARIANCE_FACTOR
    elif usable_rows < (min_coverage - TOLERANCE) * counts.rows:
        return False
    return usable_rows > 0 and all(
        count == total or _compute_bounds(count, total, variance_factor)[1] >= min_coverage
        for count, total in proportions
    )


def is_selectively_labelled(counts: CaseCounts, min_coverage: float) -> bool:
    """Return whether labelling in `counts` depends on the prediction.

    One side of the threshold must have coverage below `min_coverage`, and significantly below the other's.
    """
    sides = count_labels_by_side(counts).values()
    if not all(total for _, total in sides):
        return False
    (count, total), better_labelled_side = sorted(sides, key=lambda side: side[0] / side[1])
    is_significant = _compute_bounds(count, total, 1)[1] < _compute_bounds(*better_labelled_side, 1)[0]
    return count < min_coverage * total and is_significant


def lacks_expected_false_negatives(counts: CaseCounts, golden: Figures, rows_per_patient: float) -> bool:
    """Return whether `counts` has no false negatives although the `golden` figures predict many.

    This happens when unreviewed cases are exported as negative. `rows_per_patient` converts the expected row
    count to patients.
    """
    sensitivity, npv = (golden.get(name, Figure()).high for name in ("sensitivity", "npv"))
    if counts.fn or not (sensitivity and npv):
        return False
    expected_false_negatives = min(counts.tp * (1 - sensitivity) / sensitivity, counts.tn * (1 - npv))
    return expected_false_negatives / rows_per_patient >= MIN_EXPECTED_FALSE_NEGATIVES


def find_unlabelled_groups(
    case_counts: Mapping[str, CaseCounts], min_coverage: float, rows_per_patient: float
) -> dict[str, str]:
    """Return the reason for each subgroup in `case_counts` whose label coverage is under `min_coverage`.

    `rows_per_patient` scales the variance of a count.
    """
    return {
        group: f"only {counts.labelled / counts.rows:.0%} of its cases are scored and labelled"
        if counts.labelled < min_coverage * counts.rows
        else "its flagged or its unflagged cases lack labels"
        for group, counts in case_counts.items()
        if group and not has_enough_coverage(counts, CASES, min_coverage, rows_per_patient, is_subgroup=True)
    }


def find_unassigned_groups(
    case_counts: Mapping[str, CaseCounts], golden: Figures, min_coverage: float, rows_per_patient: float
) -> dict[str, str]:
    """Return the reason for each subgroup in `case_counts` that is affected by missing column values.

    The `golden` figures give the expected counts. `min_coverage` bounds the proportion of unexpected missing
    values, and `rows_per_patient` scales the variance of a count.
    """
    if not case_counts:
        return {}
    reasons = {}
    golden_rows = {
        name.removeprefix("cases[")[:-1]: figure.value or 0
        for name, figure in golden.items()
        if name.startswith("cases[")
    }
    row_count = case_counts[""].rows
    scale = row_count / (golden["cases"].value or 1) if golden_rows else 0

    def count_rows(group: str) -> int:
        return case_counts[group].rows if group in case_counts else 0

    def count_unexpected_missing_values(column: str) -> float:
        missing_group = f"{column}={MISSING_GROUP}"
        return count_rows(missing_group) - scale * golden_rows.get(missing_group, 0)

    for group in case_counts:
        column, _, name = group.partition("=")
        if name == MISSING_GROUP and count_unexpected_missing_values(column) > (1 - min_coverage) * row_count:
            reasons[group] = f"{count_rows(group) / row_count:.0%} of the cases have no value for {column}"
    for group, golden_count in golden_rows.items():
        column = group.partition("=")[0]
        expected = scale * golden_count
        shortfall = expected - count_rows(group)
        # Significantly under half of the expected rows, with enough new missing values to explain it.
        has_shortfall = shortfall > max(expected / 2, 3 * (expected * rows_per_patient) ** 0.5)
        if has_shortfall and count_unexpected_missing_values(column) >= shortfall / 2:
            reasons[group] = f"its cases may be among those with no value for {column}"
    return reasons
