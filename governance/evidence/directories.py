"""A directory of part files, as Spark and data warehouses write it, and its archive in the evidence store."""

import os
import re
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from governance.errors import RefusedError
from governance.evidence.limits import MAX_BYTES, MAX_PARTS, check_limit

SUCCESS_MARKER = "_SUCCESS"
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
CHUNK_BYTES = 2**22
# Files that writers add beside the parts, and that hold no rows.
MARKER_FILE = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|\..+\.crc|.*manifest|.*_\$folder\$"
)
UNSUPPORTED_DIRECTORIES = {
    "_temporary": "has a _temporary directory, so the job that writes it has not finished",
    "_delta_log": "is a Delta table, whose files include deleted rows; export it as plain Parquet",
    ".hoodie": "is a Hudi table, whose files include deleted rows; export it as plain Parquet",
    "_spark_metadata": "is a streaming sink, whose files may be uncommitted; export it as plain Parquet",
}


class Part(NamedTuple):
    """A file in a directory of parts."""

    # Relative to the directory.
    path: str
    size: int
    # A modification time or an ETag, which changes with the content.
    version: str = ""


def is_part(path: str, name: str) -> bool:
    """Return whether the relative `path` is a data file of the directory `name`, and not a marker."""
    *directories, file_name = segments = PurePosixPath(path).parts
    for directory in directories:
        if cause := UNSUPPORTED_DIRECTORIES.get(directory):
            raise RefusedError(cause, file=name)
    is_hidden = any(re.match(r"\.|_[^=]*$", segment) for segment in segments)
    if is_hidden or MARKER_FILE.fullmatch(file_name):
        return False
    if not all("=" in directory for directory in directories):
        cause = "has a subdirectory that is not a partition such as site=north"
        raise RefusedError(cause, file=name, found=path)
    return True


def is_disposable(path: str) -> bool:
    """Return whether `path` is a part or a marker, and so can be deleted once its directory is stored."""
    return is_part(path, path) or MARKER_FILE.fullmatch(PurePosixPath(path).name) is not None


def select_parts(files: Iterable[Part], name: str) -> list[Part]:
    """Return the sorted non-empty data files among `files` of the directory `name`. Check the size limits."""
    parts = []
    for file in files:
        if is_part(file.path, name) and file.size:
            parts.append(file)
            check_limit(MAX_PARTS, len(parts), "or more part files", name)
    if not parts:
        raise RefusedError("is a directory without data files", file=name)
    check_limit(MAX_BYTES, sum(part.size for part in parts), "bytes", name)
    return sorted(parts)


def parse_partitions(path: str) -> dict[str, str | None]:
    """Return the Hive partition values in the relative `path` of a part."""
    pairs = (directory.split("=", 1) for directory in PurePosixPath(path).parent.parts)
    return {unquote(key): None if value == NULL_PARTITION else unquote(value) for key, value in pairs}


def list_local_parts(directory: Path, name: str) -> list[Part]:
    """Return the data files under `directory` in path order. Errors name `name`."""

    def list_files(parent: Path) -> Iterator[Part]:
        for path in parent.iterdir():
            status = path.lstat()
            relative_path = path.relative_to(directory).as_posix()
            if stat.S_ISDIR(status.st_mode):
                yield from list_files(path)
            elif stat.S_ISREG(status.st_mode):
                yield Part(relative_path, status.st_size, f"{status.st_ino} {status.st_mtime_ns}")
            elif is_part(relative_path, name):
                # A link would let the sender submit any file that this process can read.
                cause = "contains a symbolic link or a special file; send regular files"
                raise RefusedError(cause, file=name, found=relative_path)

    return select_parts(list_files(directory), name)


def read_local_part(directory: Path, part: Part) -> Iterator[bytes]:
    """Yield the content of `part` in `directory` in chunks, without following symbolic links."""
    with os.fdopen(os.open(directory / part.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def stream_archive(parts: list[Part], read_part: Callable[[Part], Iterable[bytes]]) -> Iterator[bytes]:
    """Yield a tar archive of `parts`, read with `read_part`. It depends only on their paths and contents."""
    for part in parts:
        header = tarfile.TarInfo(part.path)
        header.size = part.size
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
        yield from read_part(part)
        yield bytes(-part.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def hash_directory(directory: Path) -> str:
    """Return the SHA-256 under which `directory` is stored as evidence."""
    digest = sha256()
    parts = list_local_parts(directory, directory.name)
    for chunk in stream_archive(parts, lambda part: read_local_part(directory, part)):
        digest.update(chunk)
    return digest.hexdigest()


def delete_if_archived(directory: Path, is_stored: Callable[[str], bool]) -> None:
    """Delete the parts and markers of `directory` if `is_stored` is true for its hash. Keep other files."""
    with suppress(RefusedError, PermissionError):
        if not is_stored(hash_directory(directory)):
            return
        for parent, _, file_names in directory.walk(top_down=False):
            for path in (parent / name for name in file_names):
                if is_disposable(path.relative_to(directory).as_posix()):
                    path.unlink()
            if not any(parent.iterdir()):
                parent.rmdir()
