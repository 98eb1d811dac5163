"""The Jinja environment and filters that the reports, the charts and the console share."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo
from functools import cache
from typing import Any

from jinja2 import BaseLoader, Environment, FileSystemLoader, StrictUndefined
from jinja2.bccache import Bucket, BytecodeCache, FileSystemBytecodeCache

from governance import __version__
from governance.filesystem import get_packaged_directory
from governance.metrics.results import Figure
from governance.periods import MICROSECOND
from governance.policy.formatting import format_figure_title, format_number, format_with_interval
from governance.presentation import findings

# XML forbids most control characters, and bidirectional controls in a name would reorder adjacent text.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def format_interval(figure: Figure) -> str:
    """Return the interval of `figure`, such as "0.733 to 0.821", or an empty string if it has none."""
    if figure.low is None or figure.high is None or figure.low == figure.high:
        return ""
    return f"{format_number(figure.low)} to {format_number(figure.high)}"


def format_signed_number(value: float | None) -> str:
    """Format `value`, with a plus sign if it is positive after rounding."""
    return ("+" if value and round(value, 3) > 0 else "") + format_number(value)


def format_count(count: int, noun: str = "", plural: str = "") -> str:
    """Format `count` with `noun` or its `plural`, such as "1,200 cases". The default plural appends "s"."""
    return f"{count:,} {noun if count == 1 else plural or (noun and noun + 's')}".strip()


def format_percentage(proportion: float | None) -> str:
    """Format `proportion` as a percentage with one decimal."""
    return "undefined" if proportion is None else f"{proportion:.1%}"


def format_date(timestamp: date | str, timezone: tzinfo = UTC) -> str:
    """Return the ISO date of `timestamp` in `timezone`."""
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    if isinstance(timestamp, datetime):
        timestamp = timestamp.astimezone(timezone)
    return f"{timestamp:%Y-%m-%d}"


def format_end_date(exclusive_end: datetime, timezone: tzinfo = UTC) -> str:
    """Return the ISO date in `timezone` of the last instant before `exclusive_end`."""
    return format_date(exclusive_end - MICROSECOND, timezone)


def format_utc_time(timestamp: datetime | str) -> str:
    """Format `timestamp` in UTC, to the minute."""
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


# Users' templates depend on the keys of these two mappings.
_FILTERS: dict[str, Callable[..., Any]] = {
    "bounded": format_with_interval,
    "counted": format_count,
    "day": format_date,
    "figure_title": format_figure_title,
    "interval": format_interval,
    "last_day": format_end_date,
    "minute": format_utc_time,
    "number": format_number,
    "percent": format_percentage,
    "signed": format_signed_number,
}
_GLOBALS: dict[str, Callable[..., Any]] = {
    "describe_alarm_budget": findings.describe_alarm_budget,
    "describe_evidence": findings.describe_evidence,
    "describe_missing_inputs": findings.describe_missing_inputs,
    "is_withheld": findings.is_withheld,
    "list_pooled_rows": findings.list_pooled_rows,
}


def _replace_control_characters(value: Any) -> Any:
    if isinstance(value, str) and _CONTROL_CHARACTERS.search(value):
        return type(value)(_CONTROL_CHARACTERS.sub("\ufffd", str(value).replace("\r\n", "\n")))
    return value


@dataclass
class _TemporaryBytecodeCache(BytecodeCache):
    """A cache in a private temporary directory, since compiling a template takes longer than rendering it.

    The directory is recreated on each access: system clean-up may delete it while the process runs.
    """

    pattern: str

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, RuntimeError):
            FileSystemBytecodeCache(pattern=self.pattern).load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, RuntimeError):
            FileSystemBytecodeCache(pattern=self.pattern).dump_bytecode(bucket)


def create_environment(
    loader: BaseLoader | None = None, environment_class: type[Environment] = Environment
) -> Environment:
    """Return an `environment_class` that escapes all output and raises on undefined names.

    The default `loader` reads the packaged templates.
    """
    environment = environment_class(
        loader=loader or FileSystemLoader(get_packaged_directory("templates")),
        bytecode_cache=_TemporaryBytecodeCache(f"governance-{__version__}-{environment_class.__name__}-%s"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_replace_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= _FILTERS
    environment.globals |= _GLOBALS
    return environment


@cache
def get_shared_environment() -> Environment:
    """Return the process-wide environment for the packaged templates."""
    return create_environment()
