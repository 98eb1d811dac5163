"""Exceptions that a user can act on. Any other exception is a bug."""

from collections.abc import Iterable
from difflib import get_close_matches


class GovernanceError(Exception):
    """The operation failed. The message gives the cause and the remedy."""

    exit_code = 1


class RefusedError(GovernanceError):
    """The input or the request failed validation, and no decision was made.

    `cause`, `file`, `column` and `row` may be logged and sent in notifications, so they never contain a cell
    value. The invalid value goes in `found`, which only the submitter sees.
    """

    exit_code = 2

    def __init__(
        self,
        cause: str,
        *,
        file: str | None = None,
        column: str | None = None,
        row: int | None = None,
        found: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.column = column
        self.row = row
        self.found = found

    @property
    def loggable(self) -> str:
        """The message without the invalid value."""
        column = self.column and f"column {self.column!r}"
        row = self.row is not None and f"row {self.row}"
        location = ", ".join(part for part in (self.file, column, row) if part)
        return f"{location}: {self.cause}" if location else self.cause

    def __str__(self) -> str:
        return self.loggable if self.found is None else f"{self.loggable} (found {self.found[:80]!r})"


class NotFoundError(RefusedError):
    """The device, iteration, entry or account does not exist."""


class NotAllowedError(RefusedError):
    """Authentication failed, or the principal lacks the permission."""


def suggest_nearest(name: str, valid_names: Iterable[str]) -> str:
    """Return a message suffix with the match for `name` in `valid_names`, or "" if none is close."""
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1)
    return f"; did you mean {names_by_casefold[matches[0]]!r}?" if matches else ""
