"""SAS, SPSS and Stata files, read with pyreadstat."""

import re
from io import BytesIO
from typing import Any

import polars as pl

from governance.errors import RefusedError
from governance.evidence.limits import MAX_DECOMPRESSED_BYTES, check_limit
from governance.extras import import_extra
from governance.ingest.metadata import MAX_ROWS, MAX_SHEET_CELLS, ParseMetadata
from governance.ingest.parsers.categories import BOOLEAN_WORDS
from governance.ingest.readers.base import Grid
from governance.ingest.readers.header import ColumnSelection
from governance.policy.columns import Columns

READ_FUNCTIONS = {"sas7bdat": "read_sas7bdat", "xpt": "read_xport", "sav": "read_sav", "dta": "read_dta"}
XPORT_RECORD_BYTES = 80
STATA_EPOCH = pl.datetime(1960, 1, 1)


def read_statistical_file(
    content: memoryview, file_format: str, file_name: str, selection: ColumnSelection, columns: Columns
) -> Grid:
    """Parse the columns in `selection` from `content`, the bytes of `file_name` in `file_format`.

    Categorical `columns` get their value labels and other columns their codes. Declared missing values are
    null.
    """
    pyreadstat = import_extra("pyreadstat", "stats", f"{file_name}: reading a SAS, SPSS or Stata file")
    # A transport file has no row count, so the library does not detect truncation.
    if file_format == "xpt" and len(content) % XPORT_RECORD_BYTES:
        raise RefusedError("is a truncated SAS transport file", file=file_name)
    encoding = columns.encoding
    # Only transport files and Stata files before version 14 fail to declare their encoding.
    if file_format != "xpt" and not re.match(rb"[h-s]|<stata_dta><header><release>117", content):
        encoding = None
    stream = BytesIO(content)

    def read_file(**options: Any) -> Any:
        stream.seek(0)
        try:
            read_function = getattr(pyreadstat, READ_FUNCTIONS[file_format])
            return read_function(stream, output_format="dict", encoding=encoding, **options)
        except pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError:
            cause = f"is a corrupt or truncated {file_format} file, or its text needs another `encoding`"
            raise RefusedError(cause, file=file_name) from None

    _, metadata = read_file(metadataonly=True)
    if file_format == "xpt" and _has_partial_row(content, sum(metadata.variable_storage_width.values())):
        raise RefusedError("is a truncated SAS transport file", file=file_name)
    header = metadata.column_names
    variables = {
        column: header[index] for column, index in selection.locate_columns(header, file_name).items()
    }
    # These formats can be compressed internally, so the file size does not bound the memory.
    row_bytes = sum(metadata.variable_storage_width[variable] or 8 for variable in variables.values())
    max_rows = min(MAX_ROWS, MAX_SHEET_CELLS // len(variables), MAX_DECOMPRESSED_BYTES // row_bytes)
    check_limit(max_rows, metadata.number_rows or 0, f"rows of {len(variables)} selected columns", file_name)
    values, _ = read_file(usecols=list(set(variables.values())), row_limit=max_rows + 1)
    cells = pl.DataFrame(
        _build_column(column, values[variable], metadata.readstat_variable_types[variable])
        for column, variable in variables.items()
    )
    check_limit(max_rows, cells.height, f"or more rows of {len(variables)} selected columns", file_name)
    category_names = {*columns.categorical, *columns.subgroups} - {
        *columns.numeric,
        *columns.bands,
        columns.label,
    }
    for column, variable in variables.items():
        value_labels = metadata.variable_value_labels.get(variable, {})
        if column == columns.label and columns.positive is None:
            _check_value_labels(value_labels, file_name, column)
        if value_labels and column in category_names:
            cells = cells.with_columns(_apply_value_labels(cells[column], value_labels, columns))
        elif file_format == "dta" and cells[column].dtype.is_numeric():
            display_format = metadata.original_variable_types[variable] or ""
            cells = cells.with_columns(_convert_stata_time(column, display_format))
    return Grid(cells, pl.int_range(1, cells.height + 1, eager=True), ParseMetadata(format=file_format))


def _has_partial_row(content: memoryview, row_bytes: int) -> bool:
    """Return whether a transport file has anything but padding after its last complete row."""
    header = re.search(rb"HEADER RECORD\*{7}OBS(?:V8|  ) {3}HEADER RECORD", content)
    if header is None or not row_bytes:
        return True
    remainder = (len(content) - header.start() - XPORT_RECORD_BYTES) % row_bytes
    return remainder >= XPORT_RECORD_BYTES or bool(bytes(content[len(content) - remainder :]).strip(b" \0"))


def _check_value_labels(value_labels: dict[Any, str], file_name: str, column: str) -> None:
    if any(BOOLEAN_WORDS.get(value_labels.get(code, "").strip().lower()) == str(1 - code) for code in (0, 1)):
        cause = "the value labels contradict the codes (0 is yes, or 1 is no); recode it or set `positive`"
        raise RefusedError(cause, file=file_name, column=column)


def _apply_value_labels(column: pl.Series, value_labels: dict[Any, str], columns: Columns) -> pl.Series:
    """Replace codes, which can differ between files, with labels. Codes listed in `missing` are retained."""
    missing_codes = {str(code).removesuffix(".0") for code in columns.get_missing_markers(column.name)}
    labels = {str(code).removesuffix(".0"): label for code, label in value_labels.items()}
    codes = column.cast(pl.String).str.strip_suffix(".0")
    return codes.replace({code: label for code, label in labels.items() if code not in missing_codes})


def _convert_stata_time(column: str, display_format: str) -> pl.Expr:
    """Convert dates and times with a custom `display_format`, which the library returns as numbers."""
    values = pl.col(column).cast(pl.Int64, strict=False)
    if re.match(r"%-?t?d", display_format):
        return (STATA_EPOCH + pl.duration(days=values)).dt.date().alias(column)
    if re.match(r"%-?tc", display_format):
        return (STATA_EPOCH + pl.duration(milliseconds=values)).alias(column)
    return pl.col(column)


def _build_column(name: str, values: list[Any], variable_type: str) -> pl.Series:
    column = pl.Series(name, values, strict=False)
    # The library widens Stata's single-precision `float`, which turns 0.7 into 0.699999988.
    return column.cast(pl.Float32) if variable_type == "float" and column.dtype.is_float() else column
