"""Conversion of typed columns to the few data types that the parsers accept."""

from contextlib import suppress

import polars as pl


def normalize_column(column: pl.Series) -> pl.Series | None:
    """Return `column` as strings, booleans, integers, doubles or timestamps; None if it is nested."""
    dtype = column.dtype
    if dtype in (pl.String, pl.Boolean, pl.Float64, pl.Date, pl.Datetime) or dtype.is_integer():
        return column
    if dtype.is_float():
        # Convert via the shortest decimal string: cast directly, 0.7 would fall below a threshold of 0.7.
        return column.cast(pl.String).cast(pl.Float64)
    if dtype.is_decimal():
        return strip_trailing_zeros(column.cast(pl.String))
    if dtype == pl.Binary:
        return decode_binary(column)
    if isinstance(dtype, pl.BaseExtension):
        return normalize_column(column.ext.storage())
    with suppress(pl.exceptions.PolarsError):
        return None if dtype.is_nested() else column.cast(pl.String)
    return None


def strip_trailing_zeros(decimals: pl.Series) -> pl.Series:
    """Strip the padding of the fixed-scale strings `decimals`: 7.500 becomes 7.5, and 7.000 becomes 7."""
    stripped = decimals.str.strip_chars_end("0").str.strip_suffix(".")
    return stripped.zip_with(decimals.str.contains(".", literal=True).fill_null(False), decimals)


def decode_binary(column: pl.Series) -> pl.Series:
    """Decode `column`: BIT(1) values as 0 and 1, UTF-8 as text, and other bytes as hexadecimal."""
    if column.is_in([b"\0", b"\1"]).all():
        return column.bin.encode("hex").str.slice(1)
    with suppress(pl.exceptions.PolarsError):
        text = column.cast(pl.String)
        if not text.str.contains(r"[\x00-\x08\x0e-\x1f]").any():
            return text
    return column.bin.encode("hex")
