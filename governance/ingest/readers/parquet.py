"""Reading selected columns of a Parquet file on demand.

polars is the default engine. pyarrow, which is slower to import, reads what polars misreads or rejects.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import polars as pl
lazy import pyarrow as pa
lazy from pyarrow.parquet import ParquetFile

from governance.errors import RefusedError
from governance.ingest.metadata import ParseMetadata
from governance.ingest.readers.dtypes import strip_trailing_zeros
from governance.ingest.readers.header import ColumnSelection

ARROW_SCHEMA_KEY = "ARROW:schema"
SPARK_VERSION_KEY = "org.apache.spark.version"
MAX_POLARS_PRECISION = 38
POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
# A length-prefixed string such as +05:30 in a serialized Arrow schema. polars panics on such a time zone.
OFFSET_TIMEZONE_PATTERN = rb"[\x03\x05\x06]\0\0\0[+-]\d\d(?::?\d\d)?\0"


class ParquetReader:
    """A `Reader` that loads each column of a Parquet file or buffer on demand."""

    def __init__(self, content: Path | memoryview, name: str, selection: ColumnSelection) -> None:
        self.name = name
        with self._translate_errors():
            self._file = _open_with_polars(content) or _ArrowFile(content)
            self._indices = selection.locate_columns(self._file.header, name)
            if isinstance(self._file, _PolarsFile) and any(
                map(self._file.needs_arrow, self._indices.values())
            ):
                self._file = _ArrowFile(content)
        self.names = list(self._indices)
        self.row_count = self._file.row_count
        self.metadata = ParseMetadata(format="parquet")

    def read_columns(self, names: Sequence[str]) -> list[pl.Series]:
        """Read the columns `names`, in that order."""
        with self._translate_errors():
            return self._file.read_columns({name: self._indices[name] for name in names})

    def locate_row(self, index: int) -> tuple[str, int]:
        """Return the file name and the one-based row number of the row at `index`."""
        return self.name, index + 1

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (*POLARS_ERRORS, ValueError, pa.ArrowException):
            raise RefusedError("is a corrupt or truncated Parquet file", file=self.name) from None


def _open_with_polars(content: Path | memoryview) -> _PolarsFile | None:
    """Return None for a buffer, which polars would copy, and for a schema that polars cannot load."""
    if isinstance(content, Path):
        with suppress(*POLARS_ERRORS):
            metadata = pl.read_parquet_metadata(content)
            if not re.search(OFFSET_TIMEZONE_PATTERN, base64.b64decode(metadata.get(ARROW_SCHEMA_KEY, ""))):
                return _PolarsFile(content, metadata)
    return None


class _PolarsFile:
    def __init__(self, path: Path, metadata: dict[str, str]) -> None:
        self._path = path
        self._metadata = metadata
        scan = self._scan_file()
        schema = scan.collect_schema()
        self.header = schema.names()
        self._dtypes = schema.dtypes()
        self.row_count: int = scan.select(pl.len()).collect().item()

    def needs_arrow(self, index: int) -> bool:
        """Return whether column `index` is a 256-bit decimal, or may be INT96 (naive in polars)."""
        dtype = self._dtypes[index]
        if isinstance(dtype, pl.Datetime) and dtype.time_zone is None:
            if ARROW_SCHEMA_KEY in self._metadata:
                return SPARK_VERSION_KEY in self._metadata
            return dtype.time_unit == "ns" and SPARK_VERSION_KEY not in self._metadata
        return isinstance(dtype, pl.Decimal) and dtype.precision > MAX_POLARS_PRECISION

    def read_columns(self, indices: dict[str, int]) -> list[pl.Series]:
        selected = (pl.nth(index).alias(name) for name, index in indices.items())
        frame = self._scan_file().select(selected).collect()
        if SPARK_VERSION_KEY in self._metadata:
            # Spark writes nanoseconds only as INT96, so the physical types need no check.
            frame = frame.with_columns(pl.col(pl.Datetime("ns")).cast(pl.Datetime("ns", "UTC")))
        return frame.get_columns()

    def _scan_file(self) -> pl.LazyFrame:
        return pl.scan_parquet(self._path, glob=False, hive_partitioning=False)


class _ArrowFile:
    def __init__(self, content: Path | memoryview) -> None:
        self._source = content if isinstance(content, Path) else pa.py_buffer(content)
        with ParquetFile(self._source) as file:
            self._metadata = file.metadata
            self.header = file.schema_arrow.names
        self.row_count: int = self._metadata.num_rows
        self._utc_names = self._find_utc_int96_columns()

    def _find_utc_int96_columns(self) -> set[str]:
        """Return the INT96 columns in UTC: all but those that the writer's Arrow schema declares naive."""
        names = {column.path for column in self._metadata.schema if column.physical_type == "INT96"}
        metadata = self._metadata.metadata or {}
        serialized_schema = metadata.get(ARROW_SCHEMA_KEY.encode())
        if names and serialized_schema and SPARK_VERSION_KEY.encode() not in metadata:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(serialized_schema)))
            names &= {field.name for field in schema if getattr(field.type, "tz", None)}
        return names

    def read_columns(self, indices: dict[str, int]) -> list[pl.Series]:
        # In nanoseconds, years after 2262 would overflow into plausible dates.
        with ParquetFile(self._source, metadata=self._metadata, coerce_int96_timestamp_unit="us") as file:
            return [
                _convert_column(file.reader.read_column(index), self.header[index] in self._utc_names).alias(
                    name
                )
                for name, index in indices.items()
            ]


def _convert_column(column: pa.ChunkedArray, is_utc: bool) -> pl.Series:
    arrow_type = column.type
    if pa.types.is_nested(arrow_type):
        # Only the data type of a nested column is used, and its children may not convert.
        return pl.Series(dtype=pl.List(pl.Null)).extend_constant(None, len(column))
    if pa.types.is_timestamp(arrow_type) and (is_utc or arrow_type.tz):
        return pl.Series(column.cast(pa.timestamp(arrow_type.unit, "UTC")))
    if pa.types.is_decimal256(arrow_type):
        decimals = [None if value is None else f"{value:f}" for value in column.to_pylist()]
        return strip_trailing_zeros(pl.Series(decimals, dtype=pl.String))
    if isinstance(arrow_type, pa.BaseExtensionType):
        return pl.Series(column.cast(arrow_type.storage_type))
    return pl.Series(column)
