"""xlsx workbooks, with every cell read as text."""

import zipfile
import zlib
from pathlib import Path
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

import fastexcel
import numpy as np
import polars as pl

from governance.errors import RefusedError
from governance.evidence.limits import MAX_DECOMPRESSED_BYTES, check_limit
from governance.ingest.metadata import MAX_HEADER_ROW, MAX_SHEET_CELLS, ParseMetadata
from governance.ingest.readers.base import Grid
from governance.ingest.readers.header import ColumnSelection
from governance.ingest.readers.non_case_rows import (
    TOTAL_ROW_CAUSE,
    check_last_row_label,
    find_repeated_headers,
)
from governance.ingest.readers.sheet_layout import CellRange, SheetLayout, read_workbook_index, scan_sheet

# fastexcel allocates every cell of the used range, so a larger range must have 1% of its cells filled.
MAX_SPARSE_SHEET_CELLS = 2_000_000
INVALID_WORKBOOK_CAUSE = "is not a valid xlsx workbook; save it as xlsx, or extract it if it is a zip archive"
UNCALCULATED_FORMULA_CAUSE = (
    "the cell's formula was never calculated; recalculate and save the workbook "
    "in a spreadsheet program, or export values instead of formulas"
)


def read_workbook(path: Path, file_name: str, selection: ColumnSelection, sheet: str | None) -> Grid:
    """Parse the columns in `selection` from the workbook at `path`, called `file_name` in errors.

    Use the worksheet named `sheet` if it exists, else the one that has the columns.
    """
    try:
        layouts, needs_calculation = _scan_workbook(path, file_name, sheet, selection.is_submission)
        workbook = fastexcel.read_excel(path.read_bytes())
        sheet, text, header_index = _find_sheet(workbook, file_name, selection, sheet)
        header = text.row(header_index) if text.height else ()
        column_indices = selection.locate_columns(header, file_name)
        float_sheet = workbook.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="float")
        floats = float_sheet.to_polars()
    except (
        fastexcel.FastExcelError,
        zipfile.BadZipFile,
        zlib.error,
        RuntimeError,
        pl.exceptions.PanicException,
    ):
        raise RefusedError(INVALID_WORKBOOK_CAUSE, file=file_name) from None
    # fastexcel omits the empty columns on the left.
    column_offset = float_sheet.available_columns()[0].absolute_index if text.width else 0
    layout = layouts.get(sheet, SheetLayout())
    first_row = header_index + 1
    text = text[first_row:]
    floats = floats[first_row:]
    is_case = text.select(pl.any_horizontal(pl.all().str.strip_chars() != "").fill_null(False)).to_series()
    columns = {}
    for name, index in column_indices.items():
        if selection.is_submission and selection.required:
            _check_formulas(layout, index + column_offset, first_row, needs_calculation, file_name, name)
        values = _restore_precision(text[:, index], floats[:, index])
        columns[name] = _fill_merged_cells(values, layout.merged_ranges, index + column_offset, first_row)
    cells = pl.DataFrame(columns)
    row_numbers = pl.int_range(first_row + 1, first_row + 1 + text.height, eager=True)
    if repeated_headers := find_repeated_headers(cells, row_numbers, header, column_indices, file_name):
        is_case.scatter(repeated_headers, False)
    row_numbers = row_numbers.filter(is_case)
    if selection.is_submission and len(row_numbers):
        check_last_row_label(text[:, 0].filter(is_case), file_name, row_numbers[-1])
    metadata = ParseMetadata(
        format="xlsx", sheet=sheet, header_row=first_row, blank_rows=int((~is_case).sum())
    )
    return Grid(cells.filter(is_case), row_numbers, metadata)


def _restore_precision(text: pl.Series, floats: pl.Series) -> pl.Series:
    """Merge `text`, rounded to nine decimals, with `floats`, which lacks strings and leading zeros."""
    is_rounded = (text.cast(pl.Float64, strict=False) != floats).fill_null(False)
    return floats.cast(pl.String).zip_with(is_rounded, text) if is_rounded.any() else text


def _fill_merged_cells(values: pl.Series, ranges: list[CellRange], column: int, first_row: int) -> pl.Series:
    """Copy the value of each merged range that starts in `column` to the range's other rows."""
    source_indices = np.arange(len(values))
    for top, left, bottom, _ in ranges:
        if left == column and first_row <= top <= bottom:
            source_indices[top - first_row : bottom - first_row + 1] = top - first_row
    return values.gather(source_indices)


def _check_formulas(
    layout: SheetLayout, column: int, first_row: int, needs_calculation: bool, file_name: str, name: str
) -> None:
    if not (formulas := layout.formulas.get(column)):
        return
    has_placeholders = needs_calculation and not formulas.has_other_results
    uncalculated_rows = formulas.empty_rows + (formulas.zero_rows if has_placeholders else [])
    for rows, cause in (
        (formulas.total_rows, TOTAL_ROW_CAUSE),
        (uncalculated_rows, UNCALCULATED_FORMULA_CAUSE),
    ):
        if rows := [row for row in rows if row >= first_row]:
            raise RefusedError(cause, file=file_name, column=name, row=min(rows) + 1)


def _select_sheets(names: list[str], requested_name: str | None) -> list[str]:
    return [name for name in names if name.casefold() == str(requested_name).casefold()] or names


def _find_sheet(
    workbook: fastexcel.ExcelReader, file_name: str, selection: ColumnSelection, requested_name: str | None
) -> tuple[str, pl.DataFrame, int]:
    """Return the name, cells and header index of the worksheet that best matches `selection`."""
    best_match = None
    best_rank = (-1, -1)
    names_by_completeness: dict[int, list[str]] = {0: [], 1: [], 2: []}
    for name in _select_sheets(workbook.sheet_names, requested_name):
        text = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
        score, index = selection.find_header_row(text.head(MAX_HEADER_ROW).iter_rows())
        header = text.row(index) if score else ()
        # A worksheet that names its id column outranks one whose id column has no heading.
        completeness = selection.is_complete(header) + selection.is_complete(header, allow_unnamed_id=True)
        names_by_completeness[completeness].append(name)
        if (completeness, score) > best_rank:
            best_match = (name, text, index)
            best_rank = (completeness, score)
    if best_match is None:
        raise RefusedError("the workbook has no worksheet", file=file_name)
    if len(complete_names := names_by_completeness[2] or names_by_completeness[1]) > 1:
        cause = "several worksheets have the policy's columns; name one as `sheet` under [columns]"
        if requested_name:
            cause = f"there is no worksheet {requested_name!r}, and several others have the policy's columns"
        raise RefusedError(cause, file=file_name, found=", ".join(complete_names))
    return best_match


def _scan_workbook(
    path: Path, file_name: str, requested_name: str | None, is_submission: bool
) -> tuple[dict[str, SheetLayout], bool]:
    """Enforce the size limits before fastexcel allocates. Return the layouts and `needs_calculation`."""
    with zipfile.ZipFile(path) as archive:
        check_limit(
            MAX_DECOMPRESSED_BYTES,
            sum(part.file_size for part in archive.infolist()),
            "bytes when decompressed",
            file_name,
        )
        layouts = {}
        try:
            if (index := read_workbook_index(archive)) is None:
                # fastexcel also opens xlsb and ods, whose size and merged cells cannot be checked here.
                if is_submission:
                    raise RefusedError(INVALID_WORKBOOK_CAUSE, file=file_name)
                return {}, False
            for name in _select_sheets(list(index.sheet_paths), requested_name):
                with archive.open(index.sheet_paths[name]) as stream:
                    layouts[name] = scan_sheet(stream)
        except ExpatError, ParseError, LookupError, ValueError, EOFError, OSError:
            raise RefusedError(INVALID_WORKBOOK_CAUSE, file=file_name) from None
    for layout in layouts.values():
        cell_count = layout.height * layout.width
        limit = max(MAX_SPARSE_SHEET_CELLS, 100 * layout.value_count) if is_submission else MAX_SHEET_CELLS
        if cell_count > (limit := min(limit, MAX_SHEET_CELLS)):
            cause = (
                f"has {cell_count:,} cells in a worksheet's used range, and the limit is {limit:,}; "
                f"look for a stray value in row {layout.height:,} or column {layout.width:,}"
            )
            raise RefusedError(cause, file=file_name)
    return layouts, index.needs_calculation
