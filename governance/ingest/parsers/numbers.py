"""Parsing of numeric columns with either decimal separator. Ambiguous values are rejected."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from governance.ingest.table import Table
from governance.metrics.dataset import Floats
from governance.policy.columns import MISSING_MARKERS

THOUSANDS_SEPARATORS = {".": ",", ",": "."}
# In 1,234 the comma is a decimal or a thousands separator, depending on the locale.
AMBIGUOUS_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
AMBIGUOUS_CAUSE = "the separator may be a decimal mark or may group thousands; set `decimal` under [columns]"
# SAS has special missing values: .A to .Z and ._
NUMERIC_MISSING_MARKERS = ("none", "._", *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"))


def _build_number_pattern(separator: str) -> str:
    """Return a regex for a number with the decimal `separator` and optional thousands grouping."""
    escaped_separator = re.escape(separator)
    grouped_digits = rf"[1-9]\d{{0,2}}(?:[{THOUSANDS_SEPARATORS[separator]}'’\s]\d{{3}})+"
    return rf"^[+-]?(?:[0-9]*|{grouped_digits})(?:{escaped_separator}\d*)?(?:e[+-]?\d+)?$"


def detect_decimal_separator(table: Table) -> None:
    """Infer the decimal separator of `table` and record it in its metadata.

    Parquet columns are loaded on demand, so the separator is inferred per text column instead.
    """
    if table.metadata.format != "parquet":
        columns = table.read_columns([name for name in table.selection.numeric if name in table])
        table.update_metadata(
            decimal=_infer_separator(table, [column for column in columns if column.dtype == pl.String])
        )


def parse_numbers(table: Table, column: pl.Series, *, finite: bool = True) -> Floats:
    """Return `column` of `table` as doubles, with NaN for missing values. If `finite`, reject infinity."""
    if column.dtype.is_temporal():
        table.reject_rows(column.is_not_null(), "the value is a date, not a number", column)
    parsed = _parse_text(table, column) if column.dtype == pl.String else column.cast(pl.Float64)
    values: Floats = parsed.to_numpy()
    for cell in table.columns.get_missing_markers(column.name):
        with suppress(ValueError):
            values = np.where(values == float(cell), np.nan, values)
    for text, replacement in table.columns.values.items():
        with suppress(ValueError):
            values = np.where(values == float(text), replacement, values)
    if finite and (is_infinite := np.isinf(values)).any():
        table.reject_rows(
            is_infinite, 'the value is infinite; if that means unknown, list "Inf" in `missing`', column
        )
    return values


def _parse_text(table: Table, column: pl.Series) -> pl.Series:
    separator = table.metadata.decimal or _infer_separator(table, [column])
    text = column
    if separator == ",":
        text = (
            column if table.metadata.separator else _convert_points_to_commas(table, _normalize_text(column))
        )
        # Points group thousands here. Make those cells fail the cast, so that they take the slow path.
        parsed = text.str.replace_many([",", "."], [".", "_"]).cast(pl.Float64, strict=False)
    else:
        parsed = text.cast(pl.Float64, strict=False)
    if parsed.null_count() == text.null_count():
        return parsed
    unparsed_indices = (parsed.is_null() & text.is_not_null()).arg_true()
    unparsed_text = _normalize_text(text[unparsed_indices])
    values = _parse_irregular_cells(table, column, unparsed_indices, unparsed_text, separator)
    return parsed.scatter(unparsed_indices, values)


def _parse_irregular_cells(
    table: Table, column: pl.Series, row_indices: pl.Series, text: pl.Series, separator: str
) -> pl.Series:
    """Parse `text`, the cells at `row_indices`: missing markers, grouped thousands and invalid values."""
    replacements: dict[str, float | None] = dict.fromkeys((*MISSING_MARKERS, *NUMERIC_MISSING_MARKERS))
    replacements |= {"true": 1, "false": 0}
    replacements |= {word: float(word) for word in ("inf", "-inf", "infinity", "-infinity")}
    missing_markers = table.columns.get_missing_markers(column.name)
    replacements |= {cell.strip().lower(): None for cell in missing_markers if isinstance(cell, str)}
    replacements |= {cell.strip().lower(): value for cell, value in table.columns.values.items()}
    # The policy's "<0.01" also stands for a file's "<0,01".
    replacements = {
        cell.replace(".", separator): value for cell, value in replacements.items() if re.search(r"\d", cell)
    } | replacements
    replacement_values = pl.Series(list(replacements.values()), dtype=pl.Float64)
    cell = pl.col(pl.String)
    digits = cell.str.replace_all(rf"[{THOUSANDS_SEPARATORS[separator]}'’\s]", "").str.replace(
        ",", ".", literal=True
    )
    results = text.to_frame().select(
        number=pl.when(cell.str.contains(_build_number_pattern(separator))).then(
            digits.cast(pl.Float64, strict=False)
        ),
        replacement=cell.replace_strict(list(replacements), replacement_values, default=None),
        has_replacement=cell.is_in(list(replacements)),
    )
    if (is_invalid := results["number"].is_null() & ~results["has_replacement"]).any():
        cause = "the value is not a number; map it in `values`, or list it in `missing`"
        if _find_majority_separator(text.filter(is_invalid).head(1)) == THOUSANDS_SEPARATORS[separator]:
            cause = f"the number's decimal mark is not the {separator!r} that the file uses elsewhere"
        raise table.create_row_error(cause, column, row_indices.filter(is_invalid)[0])
    return results["replacement"].zip_with(results["has_replacement"].fill_null(True), results["number"])


def _normalize_text(column: pl.Series) -> pl.Series:
    return column.str.strip_chars().str.to_lowercase().str.replace("−", "-", literal=True)


def _convert_points_to_commas(table: Table, text: pl.Series) -> pl.Series:
    """Rewrite numeric cells in `text`, which have decimal points, to match text cells with commas."""
    is_stored_as_number = text.cast(pl.Float64, strict=False).is_not_null()
    is_ambiguous = is_stored_as_number & text.str.contains(AMBIGUOUS_PATTERN)
    if _find_majority_separator(text) != "." or text.str.contains(",", literal=True).any():
        if not table.columns.decimal:
            table.reject_rows(is_ambiguous, AMBIGUOUS_CAUSE, text)
        if table.columns.decimal == ",":
            is_stored_as_number &= ~is_ambiguous
    return text.str.replace(".", ",", literal=True).zip_with(is_stored_as_number, text)


def _find_majority_separator(text: pl.Series) -> str | None:
    """Return the decimal separator of most unambiguous cells in `text`, or None if there are none."""
    matches_point, matches_comma = (
        text.str.contains(_build_number_pattern(separator)) & (text != ".") for separator in ".,"
    )
    point_count = (matches_point & ~matches_comma).sum()
    comma_count = (matches_comma & ~matches_point).sum()
    if comma_count > point_count:
        return ","
    return "." if point_count else None


def _infer_separator(table: Table, columns: Sequence[pl.Series]) -> str:
    """Return the decimal separator that the cells of `columns` determine, else the policy's."""
    ambiguous_pattern = AMBIGUOUS_PATTERN
    if table.metadata.separator in (",", None):
        ambiguous_pattern = AMBIGUOUS_PATTERN.replace("[.,]", ",")
    first_ambiguity = None
    for column in columns:
        cells = column
        if not table.metadata.separator:
            # Cells that are stored as numbers do not indicate the separator of the text cells.
            cells = column.filter(column.cast(pl.Float64, strict=False).is_null()).drop_nulls()
        if cells.is_empty():
            continue
        # The first rows nearly always determine the separator.
        for sample in (cells.head(100), cells):
            if separator := _find_majority_separator(_normalize_text(sample)):
                return separator
        if first_ambiguity is None:
            is_ambiguous = _normalize_text(column).str.contains(ambiguous_pattern)
            first_ambiguity = (is_ambiguous, column) if is_ambiguous.any() else None
    if first_ambiguity and not table.columns.decimal:
        table.reject_rows(first_ambiguity[0], AMBIGUOUS_CAUSE, first_ambiguity[1])
    return (first_ambiguity and table.columns.decimal) or "."
