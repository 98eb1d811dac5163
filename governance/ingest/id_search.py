"""Searching a file for ids: in its id columns, and anywhere in its content."""

import gzip
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from compression import zstd
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import polars as pl

from governance.errors import RefusedError
from governance.evidence.formats import detect_format
from governance.evidence.limits import MAX_DECOMPRESSED_BYTES
from governance.evidence.store import Evidence, StoredFile
from governance.ingest.parsers.ids import parse_ids
from governance.ingest.readers.header import ColumnSelection
from governance.ingest.table import Table
from governance.policy.columns import Columns

MAX_ARCHIVE_DEPTH = 3
_DECODING_ERRORS = (
    EOFError,
    OSError,
    RuntimeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
)


def read_id_columns(path: Path, columns: Columns) -> pl.DataFrame | None:
    """Return the `case` and `patient` ids at `path` as text, or None if it has neither of `columns`."""
    names = {"case": columns.id} | ({"patient": columns.patient} if columns.patient else {})
    file = StoredFile(path.name, path, Evidence(sha256="", bytes=0, format=""))
    for required_name in names.values():
        with suppress(RefusedError, OSError):
            table = Table(file, ColumnSelection([required_name], list(names.values())), columns)
            return pl.DataFrame(
                {
                    role: parse_ids(table, table[name]).cast(pl.String)
                    for role, name in names.items()
                    if name in table
                }
            )
    return None


def search_content(path: Path, query_ids: Collection[str]) -> bool | None:
    """Return whether one of `query_ids` is a value or word in the file at `path`; None if undecodable."""
    # With NUL bytes removed, UTF-16 text is searched as a single-byte encoding.
    variants = {text.encode() for text in query_ids} | {
        text.encode("cp1252", "replace") for text in query_ids
    }
    pattern = re.compile(rb"(?<![\w.-])(?:%b)(?:\.0)?(?![\w-]|\.\d)" % b"|".join(map(re.escape, variants)))
    try:
        for content in _extract_contents(path, query_ids):
            text = content.replace(b"\0", b"")
            if any(variant in text for variant in variants) and pattern.search(text):
                return True
    except _DECODING_ERRORS:
        return None
    return False


def _extract_contents(source: Path | bytes, query_ids: Collection[str], depth: int = 0) -> Iterator[bytes]:
    """Yield the uncompressed bytes of `source` and its members. Of Parquet, yield cells that may match."""
    file_format = detect_format(source)
    if file_format == "parquet":
        scan = pl.scan_parquet(source, glob=False, hive_partitioning=False)
        for index, dtype in enumerate(scan.collect_schema().dtypes()):
            if not (dtype.is_float() or dtype.is_nested() or dtype.is_temporal()):
                cells = scan.select(pl.nth(index).cast(pl.String)).collect().to_series()
                yield "\n".join(cells.filter(cells.str.contains_any(list(query_ids)))).encode()
        return
    content = source.read_bytes() if isinstance(source, Path) else source
    if file_format not in ("gzip", "zstd", "tar", "xlsx"):
        yield content
        return
    byte_count = 0
    for member in _read_members(BytesIO(content), file_format):
        byte_count += len(member)
        if byte_count > MAX_DECOMPRESSED_BYTES or depth == MAX_ARCHIVE_DEPTH:
            raise RuntimeError("the archive exceeds MAX_DECOMPRESSED_BYTES or MAX_ARCHIVE_DEPTH")
        yield from _extract_contents(member, query_ids, depth + 1)


def _read_members(stream: BytesIO, file_format: str) -> Iterator[bytes]:
    limit = MAX_DECOMPRESSED_BYTES + 1
    if file_format == "tar":
        with tarfile.open(fileobj=stream) as tar_archive:
            files = (tar_archive.extractfile(member) for member in tar_archive if member.isfile())
            yield from (file.read(limit) for file in files if file)
    elif file_format == "xlsx":
        with zipfile.ZipFile(stream) as zip_archive:
            yield from (zip_archive.open(name).read(limit) for name in zip_archive.namelist())
    else:
        with gzip.open(stream) if file_format == "gzip" else zstd.open(stream) as file:
            yield file.read(limit)
