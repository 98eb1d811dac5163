"""Pooling of a proportion or mean across batches, from their stored figures alone."""

import math
from collections.abc import Sequence

from governance.metrics.intervals import compute_wilson_interval
from governance.metrics.results import Figure


def pool_figures(figures: Sequence[Figure], *, is_binomial: bool, min_cases: int) -> Figure | None:
    """Return the mean of `figures` weighted by their `n`, or None if one has no `n`.

    Set `is_binomial` for a proportion of independent cases, which gets a Wilson interval.
    The result is `thin` if it has fewer than `min_cases` cases.
    """
    if not all(figure.n for figure in figures):
        return None
    case_count = sum(figure.n or 0 for figure in figures)
    weighted_figures = [((figure.n or 0) / case_count, figure) for figure in figures]
    value = sum(weight * (figure.value or 0.0) for weight, figure in weighted_figures)
    low = high = None
    if is_binomial:
        value = min(value, 1.0)
        low, high = compute_wilson_interval(value, case_count)
    elif all(figure.low is not None for figure in figures):
        # Newcombe's hybrid interval, which preserves each batch's adjustment for clustering by patient.
        low = value - math.hypot(
            *(weight * ((figure.value or 0) - (figure.low or 0)) for weight, figure in weighted_figures)
        )
        high = value + math.hypot(
            *(weight * ((figure.high or 0) - (figure.value or 0)) for weight, figure in weighted_figures)
        )
    is_supplied = any(figure.supplied for figure in figures)
    return Figure(
        value=value, low=low, high=high, n=case_count, supplied=is_supplied, thin=case_count < min_cases
    )
