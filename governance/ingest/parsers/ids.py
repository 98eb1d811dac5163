"""Parsing and matching of ids. Ids are text, so 007 differs from 7; plain integers use Int64 for speed."""

import numpy as np
import polars as pl

from governance.ingest.parsers.categories import reject_long_text
from governance.ingest.table import Table
from governance.metrics.dataset import Ints
from governance.policy.columns import MISSING_MARKERS

# Int64 or String, without nulls.
Ids = pl.Series

PRECISION_LOSS_CAUSE = "the id was stored as a number and has lost digits; export the column as text"


# A number with only zeros after the decimal separator. `7,000` may be seven thousand.
PADDED_INTEGER = r"^(-?[0-9]+)(?:\.0+|,0{1,2}|,0{4,})$"
# Exponent notations that keep every digit: R's 1e+05, NumPy's %.18e, Java's 1.2345678E7, and its 0E-10.
EXACT_EXPONENT = (
    r"^(?:[1-9](?:\.[0-9]{1,4})?e\+(?:0[5-9]|1[0-4])|[0-9]\.[0-9]{15,}e\+(?:0[0-9]|1[0-4])"
    r"|[1-9]\.[0-9]+E(?:[7-9]|1[0-4])|0E-[0-9]+)$"
)
UUID_LENGTH = 32
# A 32-digit integer stays an integer, and so does the rare UUID that has the same digits.
DECIMAL_DIGITS = r"^[1-9][0-9-]*$"
CANONICAL_UUID = r"^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
# A UUID or a hash, with the prefixes that SQL Server and PostgreSQL give to binary values.
HEXADECIMAL_ID = r"(?i-u)^(?:(?:0x|\\x)?[0-9a-f]{32,}|\{?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\}?)$"


def parse_canonical_uuids(column: pl.Series) -> Ids | None:
    """Return `column` as ids if every value is a canonical UUID, which needs no other check; else None."""
    if column.dtype != pl.String or column.has_nulls():
        return None
    # The first row rules out most other columns without a full pass.
    if not all(rows.str.contains(CANONICAL_UUID).all() for rows in (column.head(1), column)):
        return None
    decimal_indices = column.str.contains(DECIMAL_DIGITS).arg_true()
    if decimal_indices.is_empty():
        return column
    return column.clone().scatter(decimal_indices, _normalize_hexadecimal(column[decimal_indices]))


def parse_ids(table: Table, column: pl.Series) -> Ids:
    """Return `column` of `table` as normalized ids. Reject missing ids and ids that have lost digits."""
    if (uuids := parse_canonical_uuids(column)) is not None:
        return uuids
    if column.dtype.is_float():
        column = column.fill_nan(None)
        mantissa_bits = 24 if table.stored_dtypes.get(column.name) == pl.Float32 else 53
        table.reject_rows(column.abs() >= 2**mantissa_bits, PRECISION_LOSS_CAUSE, column)
    if column.dtype.is_integer() and not (integer_ids := column.cast(pl.Int64, strict=False)).has_nulls():
        return integer_ids
    text = column.cast(pl.String)
    if table.metadata.format == "xlsx" and (is_long := text.str.contains(r"^[1-9][0-9]{15,30}$")).any():
        # A workbook stores 15 digits of a number. Long ids that were stored as text would not all be round.
        doubles = text.cast(pl.Float64, strict=False)
        is_exact_double = (doubles >= 2**53) & (doubles.cast(pl.Int128, strict=False).cast(pl.String) == text)
        if (is_exact_double | text.str.ends_with("0")).filter(is_long).all():
            table.reject_rows(is_long, PRECISION_LOSS_CAUSE, column)
    if (parsed_ids := _parse_integers(text)) is not None:
        return parsed_ids
    text = text.str.strip_chars()
    is_missing = text.is_null() | text.is_in(
        [*MISSING_MARKERS, *(word.upper() for word in MISSING_MARKERS), "NaN"]
    )
    table.reject_rows(is_missing, "the id is missing; if the row is a total or a note, remove it", column)
    reject_long_text(table, text)
    if text.str.contains_any([".", ",", "+"]).any() or text.str.starts_with("0E-").any():
        # Excel shortens long numbers to 1.23457E+11.
        table.reject_rows(text.str.contains(r"^\d([.,]\d+)?E\+\d+$"), PRECISION_LOSS_CAUSE, column)
        text = _normalize_numbers(text)
    if (text.str.len_bytes() >= UUID_LENGTH).any():
        text = _normalize_hexadecimal(text)
    return text if (parsed_ids := _parse_integers(text)) is None else parsed_ids


def normalize_id(text: str) -> str:
    """Normalize the user-entered id `text` as `parse_ids` normalizes an id in a file."""
    return str(_normalize_hexadecimal(_normalize_numbers(pl.Series([text.strip()]))).item())


def _normalize_numbers(text: pl.Series) -> pl.Series:
    """Rewrite each integer in `text` without a fraction or an exponent."""
    if (has_exponent := text.str.contains(EXACT_EXPONENT)).any():
        doubles = text.cast(pl.Float64, strict=False)
        integers = doubles.cast(pl.Int64, strict=False)
        text = integers.cast(pl.String).zip_with(has_exponent & integers.eq_missing(doubles), text)
    if (is_padded := text.str.contains(PADDED_INTEGER)).any():
        text = text.str.strip_chars_end("0").str.strip_chars_end(".,").zip_with(is_padded, text)
    return text


def _normalize_hexadecimal(text: pl.Series) -> pl.Series:
    """Rewrite UUIDs in `text` in canonical format, and hashes in lower case without a prefix."""
    digits = pl.col("digits")
    groups = [digits.str.slice(*group_range) for group_range in ((0, 8), (8, 4), (12, 4), (16, 4), (20, 12))]
    if not (is_hexadecimal := text.str.contains(HEXADECIMAL_ID)).any():
        return text
    normalized = (
        text.str.to_lowercase()
        .str.replace_many(["0x", "\\x", "{", "}", "-"], [""])
        .to_frame("digits")
        .select(
            pl.when(digits.str.len_bytes() == UUID_LENGTH, ~digits.str.contains(DECIMAL_DIGITS))
            .then(pl.concat_str(groups, separator="-"))
            .otherwise(digits)
        )
        .to_series()
    )
    return normalized.zip_with(is_hexadecimal, text).alias(text.name)


def _parse_integers(text: pl.Series) -> Ids | None:
    """Return `text` as Int64 if the conversion is lossless, else None."""
    if text.head(1).cast(pl.Int64, strict=False).has_nulls():
        return None
    integer_ids = text.cast(pl.Int64, strict=False)
    return integer_ids if not integer_ids.has_nulls() and integer_ids.cast(pl.String).equals(text) else None


def reject_duplicate_ids(table: Table, ids: Ids) -> None:
    """Raise `RefusedError` for the first row of `table` whose value in `ids` is a duplicate."""
    if ids.dtype == pl.Int64:
        if _is_strictly_increasing(values := ids.to_numpy()) or _is_strictly_increasing(np.sort(values)):
            return
    # Distinct hashes prove distinct ids, and are several times faster to count.
    elif _is_strictly_increasing(np.sort(ids.hash().to_numpy())) or ids.n_unique() == len(ids):
        return
    index = (~ids.is_first_distinct()).arg_true()[0]
    first_row = table.describe_row((ids == ids[index]).arg_true()[0])
    raise table.create_row_error(f"the id is repeated: {first_row} has it too", ids, index)


def _is_strictly_increasing(values: Ints) -> bool:
    return bool((values[1:] > values[:-1]).all())


def cast_to_common_dtype(first: Ids, second: Ids) -> tuple[Ids, Ids]:
    """Return `first` and `second` with the same data type, so that they can be compared."""
    return (first, second) if first.dtype == second.dtype else (first.cast(pl.String), second.cast(pl.String))


def are_ranges_disjoint(first: Ids, second: Ids) -> bool:
    """Return whether the min-max ranges of `first` and `second` are disjoint, so that no id is shared."""
    return bool(first.max() < second.min() or second.max() < first.min())  # type: ignore[operator]


def count_matches(query_ids: Ids, reference_ids: Ids) -> int:
    """Return the number of `query_ids` that are in `reference_ids`."""
    query_ids, reference_ids = cast_to_common_dtype(query_ids, reference_ids)
    return (
        0
        if are_ranges_disjoint(query_ids, reference_ids)
        else int(query_ids.is_in(reference_ids.implode()).sum())
    )


def find_row_indices(query_ids: Ids, reference_ids: Ids) -> Ints:
    """Return the index of each of `query_ids` in `reference_ids` (unique), or -1 if absent."""
    query_ids, reference_ids = cast_to_common_dtype(query_ids, reference_ids)
    if query_ids.equals(reference_ids):
        return np.arange(len(query_ids))
    if are_ranges_disjoint(query_ids, reference_ids):
        return np.full(len(query_ids), -1)
    joined = query_ids.to_frame("id").join(
        reference_ids.to_frame("id").with_row_index(), "id", "left", maintain_order="left"
    )
    return joined["index"].cast(pl.Int64).fill_null(-1).to_numpy()


def encode_ids(ids: Ids) -> Ints:
    """Return a dense, zero-based integer code for each of `ids`."""
    return (ids.rank("dense") - 1).cast(pl.Int32).to_numpy()
