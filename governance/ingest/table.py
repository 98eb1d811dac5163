"""A file of any format as named columns, with errors that locate a row and a column."""

import copy
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from governance.errors import RefusedError
from governance.evidence.limits import check_limit
from governance.evidence.store import File
from governance.ingest.metadata import MAX_ROWS
from governance.ingest.readers.dispatch import open_reader
from governance.ingest.readers.dtypes import normalize_column
from governance.ingest.readers.header import ColumnSelection
from governance.policy.columns import Columns

# Parquet is read in blocks of columns that hold about this many cells.
BLOCK_CELLS = 2_000_000


class Table:
    """The columns of `file` that are in `selection`, named as in the policy. Reading is thread-safe."""

    def __init__(self, file: File, selection: ColumnSelection, columns: Columns) -> None:
        self.file = file
        self.selection = selection
        self.columns = columns
        self._reader = reader = open_reader(file.path, file.name, selection, columns)
        self.names = reader.names
        self.row_count = reader.row_count
        self.metadata = reader.metadata
        # The data type in the file of each column that has been read.
        self.stored_dtypes: dict[str, pl.DataType] = {}
        if not self.row_count:
            raise RefusedError("has a header but no rows", file=file.name)
        check_limit(MAX_ROWS, self.row_count, "rows", file.name)
        self.update_metadata(rows=self.row_count)

    def __contains__(self, name: str | None) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> pl.Series:
        return self.read_columns([name])[0]

    def read_columns(self, names: Sequence[str]) -> list[pl.Series]:
        """Return the columns `names`, converted to the data types that the parsers accept."""
        return [self._normalize_column(column) for column in self._reader.read_columns(names)]

    def _normalize_column(self, column: pl.Series) -> pl.Series:
        self.stored_dtypes[column.name] = column.dtype
        if (normalized := normalize_column(column)) is not None:
            return normalized
        if not self.selection.required:
            return pl.Series(column.name, dtype=pl.String).extend_constant(None, self.row_count)
        cause = f"contains {column.dtype.base_type()} values, not numbers, text or times"
        raise RefusedError(cause, file=self.file.name, column=column.name)

    def split_into_blocks(self, names: Sequence[str]) -> list[Sequence[str]]:
        """Split the column `names` into blocks of about `BLOCK_CELLS` cells, each read in one call."""
        block_size = max(BLOCK_CELLS // self.row_count, 1)
        return [names[start : start + block_size] for start in range(0, len(names), block_size)]

    def update_metadata(self, **changes: object) -> None:
        """Set the fields in `changes` on the table's `ParseMetadata`."""
        self.metadata = copy.replace(self.metadata, **changes)

    def describe_row(self, index: int) -> str:
        """Return the row number for `index` as text, with the part's name if the file has parts."""
        file_name, row = self._reader.locate_row(index)
        return f"row {row}" if file_name == self.file.name else f"row {row} of {file_name}"

    def create_row_error(self, cause: str, column: pl.Series, index: int) -> RefusedError:
        """Return a `RefusedError` with `cause` for the cell at `index` in `column`."""
        invalid_value = None if column[index] in (None, "") else str(column[index])
        file_name, row = self._reader.locate_row(index)
        return RefusedError(cause, file=file_name, column=column.name, row=row, found=invalid_value)

    def reject_rows(self, invalid_mask: pl.Series | NDArray[np.bool_], cause: str, column: pl.Series) -> None:
        """Raise `RefusedError` with `cause` for the first cell of `column` where `invalid_mask` is true."""
        if invalid_mask.any():
            raise self.create_row_error(cause, column, pl.Series(invalid_mask).arg_true()[0])
