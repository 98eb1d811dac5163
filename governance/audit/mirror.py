"""An incremental copy of a directory tree that other processes are changing."""

import shutil
from collections.abc import Callable
from pathlib import Path

from governance.errors import GovernanceError
from governance.filesystem import TEMPORARY_FILE_PREFIX, write_atomically


class Mirror:
    """A one-way copy of the directory `source` to `target`."""

    def __init__(self, source: Path, target: Path) -> None:
        self._source = source
        self._target = target
        self._copied_versions: dict[Path, tuple[int, int, int]] = {}

    def sync(self, is_included: Callable[[str], bool]) -> None:
        """Copy changed files and delete removed ones, among the relative paths that pass `is_included`."""
        self._sync_directory(Path(), is_included)

    def _sync_directory(self, directory: Path, is_included: Callable[[str], bool]) -> None:
        source = self._source / directory
        target = self._target / directory
        target.mkdir(0o700, exist_ok=True)
        for name in sorted({path.name for path in (*source.iterdir(), *target.iterdir())}):
            if name.startswith(TEMPORARY_FILE_PREFIX) or not is_included((directory / name).as_posix()):
                continue
            try:
                self._sync_path(directory / name, is_included)
            except FileNotFoundError, NotADirectoryError:
                _remove_path(target / name)
            except OSError as error:
                raise GovernanceError(f"cannot copy {source / name}: {error.strerror}") from error
        source.stat()  # Raises if the directory was moved concurrently, so that its partial copy is deleted.

    def _sync_path(self, path: Path, is_included: Callable[[str], bool]) -> None:
        source = self._source / path
        target = self._target / path
        # Clients write to the inbox, so symbolic links are followed at the top level only.
        if (source.is_symlink() and len(path.parts) > 1) or not (source.is_dir() or source.is_file()):
            _remove_path(target)
            return
        if source.is_dir() != target.is_dir():
            _remove_path(target)
        if source.is_dir():
            self._sync_directory(path, is_included)
            return
        status = source.stat()
        version = status.st_ino, status.st_size, status.st_ctime_ns
        if self._copied_versions.get(path) != version or not target.exists():
            with source.open("rb") as original, write_atomically(target) as copy:
                shutil.copyfileobj(original, copy)
            self._copied_versions[path] = version


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
