"""Copying a file, a directory or a URI to the private file that is then read, hashed and stored."""

import os
import re
import shutil
import stat
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath

from governance.errors import GovernanceError, RefusedError
from governance.evidence.formats import detect_format
from governance.evidence.limits import MAX_BYTES, MAX_TEXT_BYTES, check_limit
from governance.filesystem import URI_PREFIX
lazy from governance.evidence.directories import (
    list_local_parts,
    read_local_part,
    select_parts,
    stream_archive,
)
lazy from governance.evidence.remote import Location

CHANGED_CAUSE = "changed while it was being read; resubmit it after the write has finished"


def is_uri(source: object) -> bool:
    """Return whether `source` is a URI. A `Path`, as the inbox and the HTTP API pass, is always local."""
    return isinstance(source, str) and re.match(f"{URI_PREFIX}/", source) is not None


def get_source_name(source: object, role: str) -> str:
    """Return the name of `source` for messages and the log, or a name based on `role` if it has none.

    The credentials that a URI may hold are omitted.
    """
    if not isinstance(source, str | os.PathLike):
        return f"the {role} frame"
    location = os.fspath(source)
    if re.match(URI_PREFIX, location):
        location = "" if "@" in location else re.split(r"[?#]", location)[0]
    return PurePosixPath(location).name.encode(errors="replace").decode() or role


def copy_source(source: str | os.PathLike[str], target: Path, name: str) -> None:
    """Copy `source`, called `name` in errors, to `target`. A directory becomes a tar archive of its parts."""
    try:
        if is_uri(source):
            download_location(Location(str(source), name), target)
        elif os.path.isdir(source):  # noqa: PTH112  Unlike Path(""), "" is not the working directory.
            _copy_directory(Path(source), target, name)
        else:
            _copy_file(Path(source), target, name)
    except OSError as error:
        raise GovernanceError(f"{name} could not be copied to the evidence store: {error.strerror}") from None


def _check_size(size: int, file_format: str, name: str) -> None:
    check_limit(MAX_BYTES, size, "bytes", name)
    if file_format not in ("parquet", "tar"):
        check_limit(MAX_TEXT_BYTES, size, "bytes (the limit does not apply to Parquet)", name)


def _copy_file(source: Path, target: Path, name: str) -> None:
    try:
        stat_before = source.stat()
        if not stat.S_ISREG(stat_before.st_mode):
            raise RefusedError("is not a regular file or a directory of parts", file=name)
        file_format = detect_format(source)
    except OSError as error:
        raise RefusedError(f"cannot be read: {error.strerror}", file=name, found=str(source)) from None
    _check_size(stat_before.st_size, file_format, name)
    shutil.copyfile(source, target)
    stat_after = source.stat()
    if (stat_before.st_size, stat_before.st_mtime_ns) != (stat_after.st_size, stat_after.st_mtime_ns):
        raise RefusedError(CHANGED_CAUSE, file=name)


def _copy_directory(directory: Path, target: Path, name: str) -> None:
    try:
        parts = list_local_parts(directory, name)
        _check_size(sum(part.size for part in parts), detect_format(directory / parts[0].path), name)
        _write_chunks(stream_archive(parts, partial(read_local_part, directory)), target)
        if list_local_parts(directory, name) != parts:
            raise RefusedError(CHANGED_CAUSE, file=name)
    except (PermissionError, FileNotFoundError) as error:
        raise RefusedError(f"cannot be read: {error.strerror}", file=name, found=error.filename) from None


def download_location(location: Location, target: Path) -> None:
    """Download `location` to `target`. A prefix becomes a tar archive of its parts."""
    name = location.name
    with location.translate_errors():
        if location.is_directory():
            parts = select_parts(location.list_files(), name)
            _write_chunks(stream_archive(parts, location.read_part), target)
            if select_parts(location.list_files(), name) != parts:
                raise RefusedError(CHANGED_CAUSE, file=name)
            return
        response = location.store.get(location.key)
        size, chunks = response.meta["size"], iter(response.stream())
        first_chunk = bytes(next(chunks, b""))
        _check_size(size, detect_format(first_chunk), name)
        _write_chunks(chain([first_chunk], chunks), target)


def _write_chunks(chunks: Iterable[bytes], target: Path) -> None:
    with target.open("wb") as file:
        file.writelines(chunks)
