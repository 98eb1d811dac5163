"""Argument validation for the public metric functions."""

import numpy as np
from numpy.typing import ArrayLike

from governance.metrics.dataset import Floats, Mask
from governance.metrics.results import InvalidParameterError


def validate_numbers(values: ArrayLike, name: str, dimension_count: int = 1) -> Floats:
    """Return the argument `name`, `values`, as a finite float array with `dimension_count` dimensions."""
    expected = "a list of numbers" if dimension_count else "a number"
    try:
        array = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise InvalidParameterError(
            f"{name} must be {expected}, but this {type(values).__name__} is not numeric"
        ) from None
    if array.ndim != dimension_count:
        raise InvalidParameterError(f"{name} must be {expected}, but it has shape {array.shape}")
    if invalid_count := np.count_nonzero(~np.isfinite(array)):
        raise InvalidParameterError(
            f"{name} must not be missing or infinite, but {invalid_count} of its values are"
        )
    return array


def validate_labelled_scores(labels: ArrayLike, scores: ArrayLike) -> tuple[Mask, Floats]:
    """Return the mask of the positive `labels`, which must be 0 or 1, and `scores` as a float array."""
    label = validate_numbers(labels, "labels")
    score = validate_numbers(scores, "scores")
    if len(label) != len(score):
        raise InvalidParameterError(
            f"labels and scores must have equal lengths, not {len(label)} labels and {len(score)} scores"
        )
    if not len(label):
        raise InvalidParameterError("labels and scores are empty: there are no cases")
    is_positive: Mask = label == 1
    if invalid_count := np.count_nonzero(label) - np.count_nonzero(is_positive):
        raise InvalidParameterError(f"labels must be 0 or 1, but {invalid_count} of them are not")
    return is_positive, score
