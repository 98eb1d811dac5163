"""The interface that the reader of each format implements."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from governance.ingest.metadata import ParseMetadata


@dataclass(frozen=True)
class Grid:
    """The selected columns of a file, and each row's number as displayed in an editor."""

    cells: pl.DataFrame
    row_numbers: pl.Series
    metadata: ParseMetadata


class Reader(Protocol):
    """The selected columns of one file, named as in the policy."""

    names: list[str]
    row_count: int
    metadata: ParseMetadata

    def read_columns(self, names: Sequence[str]) -> list[pl.Series]:
        """Return the columns `names`, in that order."""

    def locate_row(self, index: int) -> tuple[str, int]:
        """Return the file name and the row number, as displayed in an editor, of the row at `index`."""


class GridReader:
    """A `Reader` for formats that are parsed into a `Grid` in one pass."""

    def __init__(self, grid: Grid, file_name: str, encoding: str | None = None) -> None:
        self._grid = grid
        self._file_name = file_name
        self.names = grid.cells.columns
        self.row_count = grid.cells.height
        self.metadata = copy.replace(grid.metadata, encoding=encoding)

    def read_columns(self, names: Sequence[str]) -> list[pl.Series]:
        """Return the columns `names`, in that order."""
        return [self._grid.cells.get_column(name) for name in names]

    def locate_row(self, index: int) -> tuple[str, int]:
        """Return the file name and the row number of the row at `index`."""
        return self._file_name, int(self._grid.row_numbers[index])
