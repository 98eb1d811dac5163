"""The result type of the report builders, and the serialization that they share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from governance.history.entries import Iteration, Subject

_SUMMARY_FIELDS = {
    *("seq", "time", "kind", "actor", "iteration", "version", "threshold", "decision", "alarm", "fired"),
    *("holds", "capa", "reference", "predecessor", "scored_by", "period", "policy", "figures"),
    *("retest", "corrects", "lost", "golden_sha256"),
}


@dataclass(frozen=True)
class Contents:
    """The input from which one report is rendered."""

    subject: Subject
    # Template variables. Users' templates depend on the keys.
    context: dict[str, Any]
    # Attached to the report as data.json.
    data: dict[str, Any]
    # Required items that the manufacturer has not supplied.
    missing: list[str]


def summarize_iterations(entries: Iterable[Iteration]) -> list[dict[str, Any]]:
    """Return the fields of `entries` that data.json includes."""
    return [entry.model_dump(mode="json", include=_SUMMARY_FIELDS, exclude_none=True) for entry in entries]
