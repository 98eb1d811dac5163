"""The data type, cardinality and missing markers of a column that no policy describes yet."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from governance.errors import RefusedError
from governance.ingest.parsers.categories import FLAGS, parse_categories
from governance.ingest.parsers.numbers import parse_numbers
from governance.ingest.parsers.timestamps import parse_timestamps
from governance.ingest.table import Table
from governance.metrics.dataset import Floats
from governance.policy.columns import normalize_column_name

MAX_CATEGORY_COUNT = 50
# These mean "missing" in any column.
_MISSING_SYMBOLS = r"^(\?+|-+|–|—|\*+|n\.a\.|n/d|n\.d\.|missing)$"
# These mean "missing" among numbers and flags, but can be a category of their own.
_MISSING_WORDS = r"^(unk|unknown|nd|nr|pending|not (done|available|recorded|measured|applicable|known))$"
_MISSING_CODES = (-9999, -999, -99, -9, 999, 9999)


@dataclass(frozen=True)
class ColumnProfile:
    """Summary statistics of one column, used to infer its role."""

    # The column's name as lower-case words.
    words: str
    kind: Literal["empty", "time", "serial", "number", "category", "text"]
    distinct_count: int = 0
    is_unique: bool = False
    is_fraction: bool = False
    # The distinct values, where there are few.
    categories: tuple[str, ...] = ()
    # Values for `[columns] missing`.
    missing_markers: tuple[str | int, ...] = ()

    @property
    def is_flag(self) -> bool:
        """Whether the categories are exactly one true and one false value."""
        return {FLAGS.get(name.casefold()) for name in self.categories} == {"0", "1"}


def profile_column(table: Table, column: pl.Series) -> ColumnProfile:
    """Profile `column` of `table`, excluding its missing markers."""
    if column.dtype != pl.String:
        return _profile_values(table, column)
    normalized = column.str.strip_chars().str.to_lowercase()

    def profile_without_markers(pattern: str) -> ColumnProfile:
        is_marker = normalized.str.contains(pattern).fill_null(False)
        profile = _profile_values(table, column.set(is_marker, None))
        markers = column.filter(is_marker).str.strip_chars().unique().sort()
        return replace(profile, missing_markers=(*markers, *profile.missing_markers))

    profile = profile_without_markers(_MISSING_SYMBOLS)
    if profile.kind in ("category", "text") and normalized.str.contains(_MISSING_WORDS).any():
        word_free_profile = profile_without_markers(f"{_MISSING_SYMBOLS}|{_MISSING_WORDS}")
        if word_free_profile.kind == "number" or word_free_profile.is_flag:
            return word_free_profile
    return profile


def _profile_values(table: Table, column: pl.Series) -> ColumnProfile:
    words = normalize_column_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name))
    distinct_count = column.drop_nulls().n_unique()
    is_unique = distinct_count == table.row_count
    names: tuple[str, ...] = ()
    if distinct_count <= MAX_CATEGORY_COUNT:
        with suppress(RefusedError):
            if not (names := parse_categories(table, column).names):
                return ColumnProfile(words, "empty")
    if _is_time(table, column, words):
        return ColumnProfile(words, "time")
    with suppress(RefusedError):
        values = parse_numbers(table, _strip_qualifiers(column), finite=False)
        if len(values := values[~np.isnan(values)]) and not set(names) & {"true", "false"}:
            codes = _find_missing_codes(values)
            values = values[~np.isin(values, codes)]
            names = tuple(name for name in names if name not in map(str, codes))
            # Record numbers are integers, and either long or hardly ever repeated.
            is_serial = (values == np.round(values)).all() and (
                (distinct_count > 0.95 * len(values) > 100)
                or (distinct_count > 2 and np.median(values) >= 10**6)
            )
            is_fraction = bool(distinct_count - len(codes) > 2 and values.min() >= 0 and values.max() <= 1)
            kind: Literal["serial", "number"] = "serial" if is_serial else "number"
            return ColumnProfile(words, kind, distinct_count, is_unique, is_fraction, names, codes)
    # A category has few values, each of them short and shared by several cases.
    value_count = table.row_count - column.null_count()
    if names and max(map(len, names)) <= 40 and 5 * len(names) <= max(value_count, 10):
        return ColumnProfile(words, "category", distinct_count, is_unique, categories=names)
    return ColumnProfile(words, "text", distinct_count, is_unique)


def _find_missing_codes(values: Floats) -> tuple[int, ...]:
    """Return the codes such as -999 that occur in `values` and lie far outside the other values."""
    is_code = np.isin(values, _MISSING_CODES)
    if is_code.all() or not is_code.any():
        return ()
    minimum = values[~is_code].min()
    maximum = values[~is_code].max()
    return tuple(
        int(code)
        for code in np.unique(values[is_code])
        if abs(code) > 3 * max(-minimum, maximum) or (code <= -99 and minimum >= 0)
    )


def _strip_qualifiers(column: pl.Series) -> pl.Series:
    """Reduce `<0.01` and `1,234` to plain numbers; the policy can define them later."""
    if column.dtype != pl.String:
        return column
    return column.str.strip_chars_start("<>= ").str.replace(r"^(\d+),(\d{3})$", "${1}${2}")


def _is_time(table: Table, column: pl.Series, words: str) -> bool:
    if column.dtype.is_temporal():
        return True
    first_values = column.drop_nulls().head(200).cast(pl.String)
    if first_values.str.contains(r"^\d{1,4}[/.-]\d{1,2}[/.-]\d{2,4}\b").sum() > len(first_values) / 2:
        return True
    with suppress(RefusedError):
        if re.search("date|time|day", words) or first_values.str.contains("[A-Za-z]").any():
            return bool(parse_timestamps(table, first_values, "UTC").is_not_null().any())
    return False
