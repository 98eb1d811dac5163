"""The `Figure` result type, group names, and the errors of metric computation."""

from collections.abc import Mapping
from operator import not_

from pydantic import Field

from governance.base_models import StoredModel
from governance.errors import RefusedError


class Figure(StoredModel):
    """A metric value with its 95% confidence interval and sample size."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    # The sample size: for sensitivity, the count of positives. A supplied figure may have none.
    n: int | None = Field(default=None, exclude_if=lambda n: n is None)
    # The count of distinct patients in the `n` rows, if some patients have several.
    patients: int | None = Field(default=None, exclude_if=lambda patients: patients is None)
    # The reason that `value` is undefined.
    reason: str | None = Field(default=None, exclude_if=not_)
    # Computed externally and not verified.
    supplied: bool = Field(default=False, exclude_if=not_)
    # The sample is smaller than the policy's `min_cases`.
    thin: bool = Field(default=False, exclude_if=not_)
    # For `.worst` and `.gap`: the group or column that determines the value.
    group: str | None = Field(default=None, exclude_if=not_)
    # False if the figure cannot exist. That is not missing evidence, so a rule on it is skipped.
    applicable: bool = Field(default=True, exclude_if=bool)


Figures = dict[str, Figure]

NOT_PROBABILITIES = "the scores are not all in 0..1"
MISSING_GROUP = "(missing)"
OTHER_GROUP = "(other)"
# The name suffix of a group into which groups too small to report were merged.
MERGED_SUFFIX = f" + {OTHER_GROUP}"


def strip_merged_suffix(name: str) -> str:
    """Return `name` without `MERGED_SUFFIX`, which is the name that rules and other batches use."""
    return name.replace(MERGED_SUFFIX, "")


def strip_merged_suffixes[T](by_name: Mapping[str, T]) -> dict[str, T]:
    """Return `by_name` with `MERGED_SUFFIX` removed from its keys."""
    return {strip_merged_suffix(name): value for name, value in by_name.items()}


class UndefinedError(Exception):
    """A metric is undefined for the cases. The message becomes `Figure.reason`."""


class InvalidParameterError(RefusedError, ValueError):
    """An invalid setting or argument. It is a `ValueError`, so pydantic adds the key to the message."""
