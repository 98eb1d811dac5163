"""Conversion of data frames to Parquet, so that they can be stored as evidence."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from governance.errors import RefusedError


def write_frame(frame: Any, path: Path, name: str) -> None:
    """Write `frame` to `path` as Parquet. Errors refer to it as `name`.

    Equal frames produce equal bytes, regardless of their memory layout.
    """
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        frame = _convert_pandas_frame(frame)
    if not isinstance(frame, pl.DataFrame):
        raise RefusedError(
            f"is a {type(frame).__name__}; expected a path, or a pandas or polars frame", file=name
        )
    # A dictionary's order depends on the categories that the process created earlier.
    frame = frame.with_columns(
        build_text_column(column.to_list()).alias(column.name)
        if column.dtype == pl.Object
        else column.cast(pl.String)
        for column in frame
        if column.dtype in (pl.Categorical, pl.Enum, pl.Object)
    )
    frame.rechunk().write_parquet(path, compression="lz4", statistics=False, row_group_size=2**18)


def _convert_pandas_frame(frame: Any) -> pl.DataFrame:
    """Convert `frame` column by column, since `pl.from_pandas` needs pyarrow and drops the index."""
    columns = [(str(label), column) for label, column in frame.items()]
    columns += [
        (str(level), frame.index.get_level_values(level_index).to_series())
        for level_index, level in enumerate(frame.index.names)
        if level is not None and level not in frame.columns
    ]
    names = deduplicate_names(label for label, _ in columns)
    return pl.DataFrame(
        {label: _convert_pandas_column(column) for label, (_, column) in zip(names, columns, strict=True)}
    )


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append spaces to duplicates in `names`. The header check ignores spaces, so it still finds them."""
    unique_names: dict[str, None] = {}
    for name in names:
        while name in unique_names:
            name += " "
        unique_names[name] = None
    return list(unique_names)


def _convert_pandas_column(column: Any) -> pl.Series:
    if column.dtype.kind == "M":
        is_timezone_aware = getattr(column.dt, "tz", None) is not None
        timestamps = (
            (column.dt.tz_convert(None) if is_timezone_aware else column).astype("datetime64[us]").to_numpy()
        )
        return pl.Series(timestamps).dt.replace_time_zone("UTC" if is_timezone_aware else None)
    if column.dtype.kind in "biuf":
        dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
        values = pl.Series(column.to_numpy(dtype=dtype, na_value=dtype.type(0)))
        return values.clone().scatter(np.flatnonzero(column.isna()), None)
    return build_text_column(column.astype(object).where(column.notna(), None).tolist())


def build_text_column(values: Sequence[Any]) -> pl.Series:
    """Return `values` as a String column, or as a Binary column if all are bytes."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types and value_types <= {bytes, bytearray, memoryview}:
        return pl.Series([None if value is None else bytes(value) for value in values], dtype=pl.Binary)
    return pl.Series([None if value is None else _format_value(value) for value in values], dtype=pl.String)


def _format_value(value: object) -> str:
    if isinstance(value, Decimal):
        digits = f"{value:f}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return value.hex() if isinstance(value, bytes | bytearray | memoryview) else str(value)
