"""Figure names: `scope.metric`, optionally followed by `[column=group]`, `.worst` or `.gap`."""

import re
from functools import lru_cache
from typing import NamedTuple

from governance.metrics.results import Figures

CANDIDATE_SCOPES = ("candidate", "candidate_vs_reference", "candidate_vs_released")
BATCH_SCOPES = ("field", "field_vs_released", "field_vs_previous", "drift", "estimated", "decay")
SCOPES = (*CANDIDATE_SCOPES, *BATCH_SCOPES, "golden")

_NAME_PATTERN = re.compile(r"(\w+)\.(\w+)(?:\[([^=]+)=(.*)\]|\.(worst|gap))?", re.DOTALL)


class FigureName(NamedTuple):
    """The components of a figure name."""

    scope: str
    metric: str
    column: str | None = None
    group: str | None = None
    across: str | None = None  # "worst" or "gap"

    @property
    def is_difference(self) -> bool:
        """Whether the scope is a difference from a baseline."""
        return "_vs_" in self.scope

    @property
    def is_overall(self) -> bool:
        """Whether the figure covers all cases instead of subgroups."""
        return self.column is None and self.across is None


@lru_cache(maxsize=4096)
def parse_figure_name(name: str) -> FigureName:
    """Split `name` into its components. Raise `ValueError` if it is malformed."""
    if not (match := _NAME_PATTERN.fullmatch(name)):
        raise ValueError(f"{name!r} is not a figure name such as candidate.sensitivity")
    return FigureName(*match.groups())


def add_scope(scope: str, figures: Figures) -> Figures:
    """Return `figures` with `scope` prefixed to each name."""
    return {f"{scope}.{name}": figure for name, figure in figures.items()}


def strip_scope(scope: str, figures: Figures) -> Figures:
    """Return the `figures` that are in `scope`, with that prefix removed from their names."""
    prefix = f"{scope}."
    return {name.removeprefix(prefix): figure for name, figure in figures.items() if name.startswith(prefix)}


def select_scopes(scopes: tuple[str, ...], figures: Figures) -> Figures:
    """Return the `figures` that are in any of `scopes`."""
    return {name: figure for name, figure in figures.items() if name.partition(".")[0] in scopes}
