"""Path resolution, file locks and fsync."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkstemp
from typing import BinaryIO

from governance.errors import GovernanceError

# Starts the name of a file that `write_atomically` has not yet renamed.
TEMPORARY_FILE_PREFIX = ".draft-"

FilePath = str | os.PathLike[str]

# One slash only: `Path` collapses the two slashes of a URI.
URI_PREFIX = r"[A-Za-z][A-Za-z0-9+.-]+:/"


def expand_user_path(path: FilePath) -> Path:
    """Expand `~` in `path`. Unlike `Path.expanduser`, leave an unknown user name unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_packaged_directory(name: str) -> Path:
    """Return the data directory `name` (`templates` or `config`) of a wheel or a source checkout."""
    package_directory = Path(__file__).parent
    data_directory = package_directory / "_data"
    return (data_directory if data_directory.is_dir() else package_directory.parent) / name


@contextmanager
def lock_path(path: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Hold a `flock` of type `operation` on `path`. The kernel releases it if the process is killed."""
    with _open_descriptor(path) as descriptor:
        fcntl.flock(descriptor, operation)
        yield


def sync_path(path: Path) -> None:
    """Flush the file or directory at `path` to disk."""
    with _open_descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file with mode 0600, which replaces `path` once it is synced to disk."""
    try:
        descriptor, temporary_name = mkstemp(dir=path.parent, prefix=TEMPORARY_FILE_PREFIX)
        temporary_path = Path(temporary_name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        sync_path(path.parent)
    except OSError as error:
        raise GovernanceError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
