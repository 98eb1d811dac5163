"""Reading a tar archive of part files as one table."""

import copy
import tarfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import PurePosixPath

import polars as pl
lazy import pyarrow as pa

from governance.errors import RefusedError
from governance.evidence.directories import Part, parse_partitions, select_parts
from governance.evidence.formats import detect_format
from governance.evidence.limits import MAX_PARTS, MAX_TEXT_BYTES, check_limit
from governance.ingest.metadata import MAX_ROWS
from governance.ingest.readers.base import Reader
from governance.ingest.readers.dtypes import normalize_column
from governance.ingest.readers.header import ColumnSelection
from governance.policy.columns import normalize_column_name

# Each part may come with a checksum file and its own directories.
MAX_ARCHIVE_MEMBERS = 10 * MAX_PARTS


class EmptyPartError(Exception):
    """A part is empty when decompressed, as Spark writes for a task without rows."""


class PartsReader:
    """The rows of all parts in path order, with a column for each Hive partition key."""

    def __init__(
        self,
        archive: memoryview,
        name: str,
        selection: ColumnSelection,
        open_part: Callable[[memoryview, str, ColumnSelection], Reader],
    ) -> None:
        contents = dict(_list_members(archive, name))
        parts = select_parts(contents, name)
        text_bytes = sum(part.size for part in parts if detect_format(contents[part]) != "parquet")
        check_limit(MAX_TEXT_BYTES, text_bytes, "bytes (the limit does not apply to Parquet)", name)
        self._readers: list[Reader] = []
        self._partitions: list[dict[str, str | None]] = []
        self.row_count = 0
        for number, part in enumerate(parts, 1):
            partitions = _select_partitions(part.path, selection)
            # Partition values are cell values, so they stay out of the name, which is logged.
            part_name = f"{name}, part {number} ({PurePosixPath(part.path).name})"
            try:
                reader = open_part(
                    contents[part], part_name, _make_partitions_optional(selection, partitions)
                )
            except EmptyPartError:
                continue
            self._readers.append(reader)
            self._partitions.append(partitions)
            self.row_count += reader.row_count
            check_limit(MAX_ROWS, self.row_count, "or more rows", name)
        if not self._readers:
            raise RefusedError("has only empty parts", file=name)
        part_metadata = [reader.metadata for reader in self._readers]
        if len(formats := sorted({metadata.format for metadata in part_metadata})) > 1:
            raise RefusedError(f"has parts in several formats ({', '.join(formats)})", file=name)
        blank_rows = sum(metadata.blank_rows for metadata in part_metadata)
        self.metadata = copy.replace(part_metadata[0], parts=len(parts), blank_rows=blank_rows)
        self._offsets = [0, *accumulate(reader.row_count for reader in self._readers)]
        column_names = [*(reader.names for reader in self._readers), *self._partitions]
        self.names = list(dict.fromkeys(column for names in column_names for column in names))

    def read_columns(self, names: Sequence[str]) -> list[pl.Series]:
        """Return the columns `names`, concatenated across all parts."""
        chunks: dict[str, list[pl.Series]] = {name: [] for name in names}
        for reader, partitions in zip(self._readers, self._partitions, strict=True):
            stored_names = [name for name in chunks if name in reader.names]
            columns = dict(zip(stored_names, reader.read_columns(stored_names), strict=True))
            for name in chunks:
                if name not in columns:
                    columns[name] = pl.repeat(partitions.get(name), reader.row_count, eager=True)
                chunks[name].append(columns[name])
        return [_concatenate_chunks(chunks[name]).alias(name) for name in names]

    def locate_row(self, index: int) -> tuple[str, int]:
        """Return the part name and the row number of the row at `index`."""
        part_index = bisect_right(self._offsets, index) - 1
        return self._readers[part_index].locate_row(index - self._offsets[part_index])


def _list_members(archive: memoryview, name: str) -> Iterator[tuple[Part, memoryview]]:
    """Yield each file with its content. Nothing is extracted to disk."""
    try:
        with tarfile.open(fileobj=pa.BufferReader(archive), mode="r:", encoding="utf-8") as tar:
            members = []
            for count, member in enumerate(tar, 1):
                check_limit(MAX_ARCHIVE_MEMBERS, count, "or more archive members", name)
                if not member.isdir():
                    members.append(member)
            # tarfile treats a truncated or corrupt header as the end of the archive.
            if archive[tar.offset : tar.offset + tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError
    except tarfile.TarError, OSError, ValueError:
        raise RefusedError("is a corrupt or truncated tar archive", file=name) from None
    paths = [PurePosixPath(member.name) for member in members]
    if len(set(paths)) < len(paths) or not all(path.parts for path in paths):
        raise RefusedError("has archive members with empty or duplicate paths", file=name)
    # `tar cf batch.tar exports/batch` stores the directory's own path in front of each part.
    while paths and _has_common_root(paths):
        paths = [PurePosixPath(*path.parts[1:]) for path in paths]
    for path, member in zip(paths, members, strict=True):
        if not member.isreg() or member.issparse():
            raise RefusedError("contains a link or a special file; send regular files", file=name)
        yield Part(str(path), member.size), archive[member.offset_data : member.offset_data + member.size]


def _has_common_root(paths: list[PurePosixPath]) -> bool:
    root = paths[0].parts[0]
    is_data_root = "=" not in root and not root.startswith("_")
    return is_data_root and all(len(path.parts) > 1 and path.parts[0] == root for path in paths)


def _select_partitions(path: str, selection: ColumnSelection) -> dict[str, str | None]:
    """Return the partition values in `path` that are in `selection`, keyed by its column names."""
    partitions = parse_partitions(path)
    if not selection.required:
        return partitions
    values = {normalize_column_name(key): value for key, value in partitions.items()}
    return {
        name: values[normalize_column_name(name)]
        for name in (*selection.required, *selection.optional)
        if normalize_column_name(name) in values
    }


def _make_partitions_optional(
    selection: ColumnSelection, partitions: dict[str, str | None]
) -> ColumnSelection:
    """Return `selection` with the keys of `partitions` optional, since parts usually omit them."""
    required = [name for name in selection.required if name not in partitions]
    return copy.replace(selection, required=required, optional=[*selection.optional, *partitions])


def _concatenate_chunks(chunks: list[pl.Series]) -> pl.Series:
    """Concatenate one column of all parts, whose data types may differ."""

    def find_dtypes() -> set[pl.DataType]:
        return {chunk.dtype for chunk in chunks if chunk.null_count() < len(chunk)} or {chunks[0].dtype}

    if len(find_dtypes()) > 1:
        normalized_chunks = []
        for chunk in chunks:
            if (normalized := normalize_column(chunk)) is None:
                return pl.Series(dtype=chunk.dtype).extend_constant(None, sum(map(len, chunks)))
            normalized_chunks.append(normalized)
        chunks = normalized_chunks
    dtype, *other_dtypes = dtypes = find_dtypes()
    if other_dtypes:
        # Casting to strings is lossless: each value is then parsed as it would be in a text file.
        is_numeric = all(dtype.is_numeric() for dtype in dtypes)
        dtype = pl.Float64() if is_numeric and pl.Float64() in dtypes else pl.String()
    return pl.concat(
        chunk.cast(dtype)
        if chunk.null_count() < len(chunk)
        else pl.Series(dtype=dtype).extend_constant(None, len(chunk))
        for chunk in chunks
    )
