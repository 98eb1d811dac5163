"""Named arrays in one file. Each is memory-mapped separately, so it is unmapped when it is released.

The file contains the arrays' bytes, a JSON index, and then the index's offset and checksum in 8 bytes each.
The index has a checksum for each array, which is verified when that array is read.
"""

import json
import math
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Buffer, Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as compute_checksum

from governance.errors import GovernanceError

# Each value is a NumPy array, a polars series, or a JSON-serializable value.
NamedArrays = Iterable[tuple[str, Any]]

_FOOTER = struct.Struct(">QQ")


class CorruptCacheError(GovernanceError):
    """The cache file at `path` fails a checksum."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"the cache file {path} does not match its checksum; check the disk and run again")


def write_arrays(path: Path, items: NamedArrays) -> None:
    """Write `items` to `path`. There is no `fsync`, since the checksums detect an incomplete file."""
    index = {}
    with path.open("wb") as file:
        for name, value in items:
            content: Buffer
            layout = None
            if isinstance(value, np.ndarray):
                content = np.ascontiguousarray(value).reshape(-1).data
                layout = [value.dtype.str, value.shape]
            elif isinstance(value, pl.Series):
                content = value.to_frame().write_ipc(None).getbuffer()
            else:
                content = json.dumps(value).encode()
            offset = file.seek(-file.tell() % 64, os.SEEK_CUR)
            index[name] = (offset, file.write(content), compute_checksum(content), layout)
        content = json.dumps(index).encode()
        file.write(content + _FOOTER.pack(file.tell(), compute_checksum(content)))


class ArrayFile:
    """An open cache file, which stays readable if another process replaces or deletes `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        if (index_end := os.fstat(self._descriptor).st_size - _FOOTER.size) < 0:
            raise CorruptCacheError(path)
        offset, checksum = _FOOTER.unpack(os.pread(self._descriptor, _FOOTER.size, index_end))
        self.index = json.loads(bytes(self.map_range(offset, max(index_end - offset, 0), checksum)))

    def map_range(self, offset: int, size: int, checksum: int) -> memoryview:
        """Memory-map `size` bytes at `offset` and verify them against `checksum`."""
        content = memoryview(b"")
        if size:
            padding = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                self._descriptor, padding + size, offset=offset - padding, access=mmap.ACCESS_READ
            )
            content = memoryview(pages)[padding:]
        if compute_checksum(content) != checksum:
            raise CorruptCacheError(self._path)
        return content


class Arrays:
    """The cache file at `path`. If it is missing or fails a checksum, `rebuild` replaces it, at most once."""

    def __init__(self, path: Path, rebuild: Callable[[], ArrayFile]) -> None:
        self._rebuild: Callable[[], ArrayFile] | None = rebuild
        self._rebuild_lock = threading.Lock()
        try:
            self._file = ArrayFile(path)
        except FileNotFoundError, CorruptCacheError:
            self._file = rebuild()
            self._rebuild = None

    def __contains__(self, name: str) -> bool:
        return name in self._file.index

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return the read-only NumPy array `name`."""
        content = self._read_item(name)
        dtype, shape = self._file.index[name][-1]
        return np.frombuffer(content, dtype, math.prod(shape)).reshape(shape)

    def read_series(self, name: str) -> pl.Series:
        """Return the polars series `name`."""
        return pl.read_ipc(bytes(self._read_item(name))).to_series()

    def read_json(self, name: str) -> Any:
        """Return the JSON value `name`."""
        return json.loads(bytes(self._read_item(name)))

    def _read_item(self, name: str) -> memoryview:
        file = self._file
        try:
            return file.map_range(*file.index[name][:3])
        except CorruptCacheError:
            with self._rebuild_lock:
                rebuild, self._rebuild = self._rebuild, None
                if rebuild:
                    self._file = rebuild()
            if self._file is file:
                raise
        return self._read_item(name)
