"""JSON Lines, with every value read as text."""

import json
from contextlib import suppress

import polars as pl

from governance.errors import RefusedError
from governance.evidence.limits import check_limit
from governance.ingest.metadata import MAX_ROWS, ParseMetadata
from governance.ingest.readers.base import Grid
from governance.ingest.readers.header import ColumnSelection


def read_jsonl(data: bytes, file_name: str, selection: ColumnSelection) -> Grid:
    """Parse the columns in `selection` from `data`, the JSON Lines text of `file_name`.

    `data` is UTF-8 with a line feed after every line.
    """
    check_limit(MAX_ROWS, data.count(b"\n"), "rows", file_name)
    line = pl.col("line").str.strip_chars()
    lines = pl.scan_lines(data).select(blank=line == "", object=line.str.starts_with("{")).collect()
    row_numbers = (~lines["blank"]).arg_true() + 1
    metadata = ParseMetadata(format="jsonl", blank_rows=lines.height - len(row_numbers))
    if lines["object"].sum() == len(row_numbers):
        with suppress(pl.exceptions.PolarsError):
            cells = _read_cells(data, file_name, selection)
            if cells.height == len(row_numbers):
                return Grid(cells, row_numbers, metadata)
    # Python writes NaN and Infinity, which polars rejects. Its errors also lack a line number.
    normalized_lines = (
        _normalize_line(text, file_name, row)
        for row, text in enumerate(data.split(b"\n"), 1)
        if text.decode().strip()
    )
    return Grid(
        _read_cells("\n".join(normalized_lines).encode(), file_name, selection), row_numbers, metadata
    )


def _read_cells(data: bytes, file_name: str, selection: ColumnSelection) -> pl.DataFrame:
    keys = pl.scan_ndjson(data, infer_schema_length=None).collect_schema().names()
    keys_by_name = {name: keys[index] for name, index in selection.locate_columns(keys, file_name).items()}
    cells = pl.read_ndjson(data, schema=dict.fromkeys(keys_by_name.values(), pl.String))
    return pl.DataFrame({name: cells[key] for name, key in keys_by_name.items()})


def _normalize_line(line: bytes, file_name: str, row: int) -> str:
    """Return the JSON object in `line` with every value converted to a string or null."""
    with suppress(ValueError, RecursionError):
        record = json.loads(line, parse_float=str, parse_int=str, parse_constant=str)
        if isinstance(record, dict):
            text_values = {key: None if value is None else str(value) for key, value in record.items()}
            return json.dumps(text_values, ensure_ascii=False).encode(errors="replace").decode()
    cause = "the line is not one complete JSON object; it may be truncated, or continue on the next line"
    if line.lstrip().startswith((b"#", b"//", b"/*")):
        cause = "the line is a comment, which JSON Lines does not allow; remove it"
    raise RefusedError(cause, file=file_name, row=row, found=line[:80].decode(errors="replace"))
