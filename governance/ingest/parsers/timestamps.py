"""Parsing of dates and times to UTC. An ambiguous order of day and month is rejected."""

import re
from contextlib import suppress
from datetime import date, datetime

import polars as pl

from governance.ingest.parsers.categories import format_category
from governance.ingest.table import Table
from governance.policy.columns import MISSING_MARKERS

UTC_DTYPE = pl.Datetime("us", "UTC")
ISO_FORMATS = (
    "%Y-%m-%d",
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S",
    "%Y-%m-%dT%H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f%#z",
)
TIMESTAMP_PATTERN = (
    r"(?i)^(?<day>.+?)(?:[T\s:,]+(?<hour>[01]?\d|2[0-3]):(?<minute>[0-5]\d)(?::(?<second>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?<meridiem>[ap]m)?\s*(?<zone>Z|UTC|GMT|(?<sign>[+-])(?<hours>[01]\d):?(?<minutes>[0-5]\d)?)?)?$"
)
# Tried on a date whose punctuation has become single spaces.
DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y")
DATE_FORMAT_HINT = 'set `date_format` under [columns], such as "%d/%m/%Y"'
# Days since 1900, from 1954 to 2064.
SERIAL_DATE_PATTERN = r"[2-5]\d{4}(?:[.,]\d+)?"
SERIAL_DATE_CAUSE = (
    "the value looks like a spreadsheet serial date, which no `date_format` reads; "
    "format the column as dates and export it again"
)


def parse_timestamps(table: Table, column: pl.Series, timezone: str) -> pl.Series:
    """Return `column` of `table` in UTC, with null for missing values. Naive times are in `timezone`."""
    if column.dtype.is_temporal():
        timestamps = _convert_to_utc(column, timezone)
    else:
        if column.dtype.is_float():
            column = column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        text = column.cast(pl.String).str.strip_chars()
        missing_markers = [
            *MISSING_MARKERS,
            "nat",
            *(format_category(cell).lower() for cell in table.columns.get_missing_markers(column.name)),
        ]
        is_missing = text.str.to_lowercase().is_in(missing_markers).fill_null(False)
        timestamps = _parse_text(table, text.set(is_missing, None), timezone)
    if (is_implausible := ~timestamps.dt.year().is_between(1900, 2200)).any():
        table.reject_rows(
            is_implausible, f"the year is not plausible; {DATE_FORMAT_HINT}", column.cast(pl.String)
        )
    return timestamps.alias(column.name)


def _convert_to_utc(local_times: pl.Series, timezone: str) -> pl.Series:
    if getattr(local_times.dtype, "time_zone", None):
        return local_times.dt.convert_time_zone("UTC").cast(UTC_DTYPE)
    local_times = local_times.cast(pl.Datetime("us"))
    timestamps = local_times.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null")
    if timestamps.null_count() > local_times.null_count():  # Times in a DST gap.
        shifted = local_times.dt.offset_by("1h").dt.replace_time_zone(
            timezone, ambiguous="earliest", non_existent="null"
        )
        timestamps = timestamps.zip_with(timestamps.is_not_null(), shifted)
    return timestamps.dt.convert_time_zone("UTC")


def _parse_text(table: Table, text: pl.Series, timezone: str) -> pl.Series:
    policy_format = table.columns.date_format
    for date_format in (policy_format.replace(".%f", "%.f"), *ISO_FORMATS) if policy_format else ISO_FORMATS:
        with suppress(pl.exceptions.PolarsError):
            text.head(20).str.to_datetime(date_format)
            timestamps = text.str.to_datetime(date_format, time_unit="us")
            if not (timestamps.dt.year() < 1000).any():
                table.update_metadata(date_format=date_format)
                return _convert_to_utc(timestamps, "UTC" if date_format == "%s" else timezone)
    parts = text.str.extract_groups(TIMESTAMP_PATTERN).struct.unnest()
    dates = _parse_dates(table, parts["day"].alias(text.name), text)
    hour, minute, offset_hours, offset_minutes = (
        pl.col(part).cast(pl.Int64, strict=False).fill_null(0)
        for part in ("hour", "minute", "hours", "minutes")
    )
    meridiem = pl.col("meridiem").str.to_lowercase()
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "pm"))
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)
    offset = (offset_hours * 60 + offset_minutes) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    time_of_day = pl.duration(
        hours=hour, minutes=minute - offset, microseconds=(second * 1e6).round().cast(pl.Int64)
    )
    timestamps = dates.cast(pl.Datetime("us")) + parts.select(time_of_day).to_series()
    return _convert_to_utc(timestamps, "UTC").zip_with(
        parts["zone"].is_not_null(), _convert_to_utc(timestamps, timezone)
    )


def _parse_dates(table: Table, date_strings: pl.Series, text: pl.Series) -> pl.Series:
    policy_format = re.split(r"[T\s:,]*%[HITR]", table.columns.date_format or "")[0]
    if policy_format:
        normalized_format = _normalize_separators(policy_format)
        date_formats = [normalized_format, normalized_format.replace("%y", "%Y")]
    else:
        date_formats = _infer_date_order(table, date_strings, text)
    dates_by_string: dict[str, date] = {}
    used_formats = set()
    cause = f"the value is not a date in a supported format; {DATE_FORMAT_HINT}"
    if policy_format:
        cause = "the value is not a date in the policy's `date_format`"
    for date_string in date_strings.drop_nulls().unique(maintain_order=True):
        normalized_date = _normalize_separators(re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", date_string))
        for date_format in (*date_formats, *DATE_FORMATS):
            with suppress(ValueError, re.error):
                dates_by_string[date_string] = datetime.strptime(normalized_date, date_format).date()  # noqa: DTZ007
                used_formats.add(date_format)
                break
        else:
            table.reject_rows(
                date_strings == date_string,
                SERIAL_DATE_CAUSE if re.fullmatch(SERIAL_DATE_PATTERN, date_string) else cause,
                text,
            )
    table.reject_rows(date_strings.is_null() & text.is_not_null(), cause, text)
    table.update_metadata(date_format=" or ".join(sorted(used_formats)) or None)
    return date_strings.replace_strict(dates_by_string, default=None, return_dtype=pl.Date)


def _normalize_separators(date_string: str) -> str:
    return " ".join(re.findall(r"%.|\d+|[^\W\d]+", date_string))


def _infer_date_order(table: Table, date_strings: pl.Series, text: pl.Series) -> list[str]:
    """Return the formats for dates like 03/04/2026, if some row determines which number is the month."""
    distinct_dates = date_strings.unique()
    parts = distinct_dates.str.extract_groups(
        r"^([0-9]{1,2})([/.-]) ?([0-9]{1,2})[/.-] ?([0-9]{2,4})$"
    ).struct.unnest()
    first = parts["1"].cast(pl.Int8)
    second = parts["3"].cast(pl.Int8)

    def reject_dates(is_invalid: pl.Series, cause: str) -> None:
        invalid_mask = date_strings.is_in(distinct_dates.filter(is_invalid).implode())
        table.reject_rows(invalid_mask, f"{cause}; {DATE_FORMAT_HINT}", text)

    # Dates with points are day-first by convention.
    if (parts["2"] == ".").all() and not (second > 12).any():
        return ["%d %m %Y", "%d %m %y"]
    if (first > 12).any():
        reject_dates(parts["4"].str.len_chars() == 2, "the first or the last number may be the year")
        return ["%d %m %Y"]
    if not (second > 12).any():
        reject_dates(first != second, "no row determines whether the day or the month comes first")
    is_dotted = parts["2"] == "."
    if not (is_dotted & (second > 12)).any():
        reject_dates(is_dotted & (first != second), "the column mixes day-first and month-first date formats")
    return ["%m %d %Y", "%m %d %y"]
