"""Dispatch from a file's format to its reader."""

import copy
import mmap
from functools import partial
from pathlib import Path

from governance.errors import RefusedError
from governance.evidence.formats import COMPRESSED_FORMATS, STATISTICAL_FORMATS, detect_format
from governance.ingest.readers.base import GridReader, Reader
from governance.ingest.readers.delimited import read_delimited
from governance.ingest.readers.header import ColumnSelection
from governance.ingest.readers.jsonl import read_jsonl
from governance.ingest.readers.parquet import ParquetReader
from governance.ingest.readers.text import convert_to_utf8
from governance.policy.columns import Columns
lazy from governance.evidence.compression import Decompressor
lazy from governance.ingest.readers.excel import read_workbook
lazy from governance.ingest.readers.parts import EmptyPartError, PartsReader
lazy from governance.ingest.readers.statistical import read_statistical_file


def open_reader(path: Path, file_name: str, selection: ColumnSelection, columns: Columns) -> Reader:
    """Return a reader for the columns in `selection` of the file at `path`.

    `columns` supplies the encoding and worksheet, and errors name `file_name`.
    """
    file_format = detect_format(path)
    if file_format == "parquet":
        return ParquetReader(path, file_name, selection)
    if file_format == "xlsx":
        return GridReader(read_workbook(path, file_name, selection, columns.sheet), file_name)
    if file_format in ("csv", "jsonl"):
        return _open_text(path, file_name, selection, columns)
    with path.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return _open_buffer(content, file_name, selection, columns=columns, decompressor=Decompressor())


def _open_buffer(
    content: memoryview,
    file_name: str,
    selection: ColumnSelection,
    *,
    columns: Columns,
    decompressor: Decompressor,
    is_part: bool = False,
) -> Reader:
    compression = None
    if (file_format := detect_format(content)) in COMPRESSED_FORMATS:
        compression = file_format
        content = decompressor.decompress_content(content, file_format, file_name)
        file_format = detect_format(content)
    if is_part and not content:
        raise EmptyPartError
    reader: Reader
    if file_format == "parquet":
        reader = ParquetReader(content, file_name, selection)
    elif file_format in ("csv", "jsonl"):
        reader = _open_text(content, file_name, selection, columns)
    elif file_format == "tar" and not is_part:
        open_part = partial(_open_buffer, columns=columns, decompressor=decompressor, is_part=True)
        reader = PartsReader(content, file_name, selection, open_part)
    elif file_format in STATISTICAL_FORMATS and not is_part:
        grid = read_statistical_file(content, file_format, file_name, selection, columns)
        reader = GridReader(grid, file_name)
    else:
        container = "a directory of parts" if is_part else f"a {compression} file"
        raise RefusedError(
            f"{file_format} cannot be read inside {container}; extract the file and submit it", file=file_name
        )
    if compression:
        reader.metadata = copy.replace(reader.metadata, compression=compression)
    return reader


def _open_text(
    content: Path | memoryview, file_name: str, selection: ColumnSelection, columns: Columns
) -> Reader:
    parse_text = read_jsonl if detect_format(content) == "jsonl" else read_delimited
    # The raw bytes are not bound to a name, so that they are freed after decoding.
    data, encoding = convert_to_utf8(
        content.read_bytes() if isinstance(content, Path) else bytes(content),
        file_name,
        columns.encoding,
        allow_mixed=not selection.is_submission,
    )
    return GridReader(parse_text(data, file_name, selection), file_name, encoding)
