"""Timestamps and periods. A naive timestamp is in the policy's timezone, never the system's."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated, Literal

from pydantic import AwareDatetime, PlainSerializer

from governance.base_models import StoredModel
from governance.errors import RefusedError

MICROSECOND = timedelta(microseconds=1)


def format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` as fixed-width UTC text, which sorts chronologically."""
    return timestamp.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


Timestamp = Annotated[AwareDatetime, PlainSerializer(format_timestamp, when_used="json")]


class Period(StoredModel):
    """A half-open time range."""

    start: Timestamp
    end: Timestamp  # exclusive
    # For display: the first and the last day, in the policy's timezone.
    label: str
    source: Literal["stated", "time column", "entry"] = "stated"

    @classmethod
    def from_bounds(
        cls,
        start: datetime,
        end: datetime,
        timezone: tzinfo,
        source: Literal["stated", "time column", "entry"] = "stated",
    ) -> Period:
        """Return the period from `start` to `end` (exclusive), labelled in `timezone`.

        `source` is the origin of the bounds. Only a "stated" period has times of day in its label.
        """
        local_start, local_end = start.astimezone(timezone), end.astimezone(timezone)
        if source == "stated" and not local_start.time() == local_end.time() == time():
            label = f"{local_start:%Y-%m-%dT%H:%M}/{local_end:%Y-%m-%dT%H:%M}"
        else:
            last_day = (end.astimezone(UTC) - MICROSECOND).astimezone(timezone).date()
            label = f"{local_start.date()}/{last_day}"
        return cls(start=start.astimezone(UTC), end=end.astimezone(UTC), label=label, source=source)


def format_period_bounds(period: Period) -> str:
    """Return `period` as START/END in UTC, which unlike its label is unambiguous when clocks go back."""
    return f"{format_timestamp(period.start)}/{format_timestamp(period.end)}"


def parse_time(text: str | date, timezone: tzinfo = UTC, *, end: bool = False) -> datetime:
    """Parse the ISO date or time `text`, in `timezone` if naive. With `end`, a date includes its day."""
    stripped_text = str(text).strip()
    try:
        timestamp = datetime.fromisoformat(stripped_text)
        if not 1900 <= timestamp.year <= 9000:
            raise ValueError
    except ValueError:
        raise RefusedError(
            "invalid date: expected an ISO 8601 date or time like 2026-01-31 or 2026-01-31T14:00",
            found=stripped_text,
        ) from None
    if end and len(stripped_text) <= len("2026-01-31"):
        timestamp += timedelta(days=1)
    return timestamp.replace(tzinfo=timestamp.tzinfo or timezone).astimezone(UTC)


def parse_period(text: str, timezone: tzinfo = UTC) -> Period:
    """Parse `text` as START/END in `timezone`. An END without a time includes that day."""
    if text.count("/") != 1:
        raise RefusedError("invalid period: expected START/END, like 2026-01-01/2026-01-31", found=text)
    start_text, end_text = text.split("/")
    start, end = parse_time(start_text, timezone), parse_time(end_text, timezone, end=True)
    if end <= start:
        raise RefusedError("invalid period: it ends before it starts", found=text)
    return Period.from_bounds(start, end, timezone)
