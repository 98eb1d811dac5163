"""The evidence store: input files addressed by SHA-256, and a cache of arrays derived from them."""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from governance import __version__
from governance.base_models import StoredModel
from governance.errors import GovernanceError, RefusedError
from governance.evidence.formats import detect_format
from governance.evidence.sources import copy_source, get_source_name
from governance.filesystem import lock_path, sync_path
lazy from governance.evidence.array_cache import ArrayFile, Arrays, NamedArrays, write_arrays
lazy from governance.evidence.dataframes import write_frame

# The store's directory in a workspace.
STORE_DIRECTORY = "evidence"
_CACHE_DIRECTORY = "derived"
_STAGING_DIRECTORY = "staging"
_QUARANTINE_DIRECTORY = "damaged"
# A cache file's name lists its sources. With more than `_MAX_NAMED_SOURCES`, it has `_MERGED_PREFIX`
# instead, and is deleted when any file is erased.
_MERGED_PREFIX = "merged"
_MAX_NAMED_SOURCES = 4


class Frame(Protocol):
    """A pandas or polars data frame."""

    @property
    def columns(self) -> Any:
        """The column names."""


Source = str | os.PathLike[str] | Frame


class ErasedError(GovernanceError):
    """The file with hash `sha256` is referenced by the log but is not in the store."""

    def __init__(self, sha256: str) -> None:
        super().__init__(sha256)
        self.sha256 = sha256

    def __str__(self) -> str:
        return f"evidence {self.sha256[:12]} is not in the evidence store: it was erased or lost"


class Evidence(StoredModel):
    """The hash, size and format of a file, as recorded in the log."""

    sha256: str
    bytes: int
    format: str


class File(Protocol):
    """A staged or stored file."""

    @property
    def name(self) -> str:
        """The name to use in messages."""

    @property
    def path(self) -> Path:
        """The path to read the content from."""

    @property
    def evidence(self) -> Evidence:
        """The hash, size and format."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...


class StoredFile:
    """A file in the store whose hash has been verified."""

    def __init__(self, name: str, path: Path, evidence: Evidence) -> None:
        self.name = name
        self.path = path
        self.evidence = evidence

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class StagedFile:
    """A private copy of `source`, deleted on exit unless `persist` is called.

    Parsing, hashing and storing all use the copy, so later changes to `source` have no effect. Copying,
    hashing and `fsync` run in background threads, concurrently with the caller.
    """

    def __init__(self, store: EvidenceStore, source: Source, role: str) -> None:
        self._store = store
        self._is_persisted = False
        with ExitStack() as stack:
            self._path = stack.enter_context(store.create_scratch_directory()) / "file"
            pool = stack.enter_context(ThreadPoolExecutor(2, "evidence"))
            self.name = get_source_name(source, role)
            if isinstance(source, str | os.PathLike):
                self._copy_future = pool.submit(copy_source, source, self._path, self.name)
            else:
                self._copy_future = pool.submit(write_frame, source, self._path, self.name)
                self._copy_future.result()  # The caller may modify the frame afterwards.
            self._hash_future = pool.submit(lambda: _compute_evidence(self.path))
            self._sync_future = pool.submit(lambda: _sync_read_only(self.path))
            self._cleanup = stack.pop_all()
        store._staged_files.add(self)

    @property
    def path(self) -> Path:
        """The path of the copy. Blocks until the copy is complete."""
        self._copy_future.result()
        return self._path

    @property
    def evidence(self) -> Evidence:
        """The hash, size and format. Blocks until the hash is computed."""
        return self._hash_future.result()

    def persist(self) -> Evidence:
        """Move the copy into the store, sync it to disk and return its `Evidence`."""
        if not self._is_persisted:
            self._store.require_storable(self)
            self._sync_future.result()
            stored_path = self._store.get_path(self.evidence.sha256)
            stored_path.parent.mkdir(0o700, exist_ok=True)
            self._path = self._path.replace(stored_path)
            self._is_persisted = True
            sync_path(stored_path.parent)
            sync_path(self._store._root)
        return self.evidence

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        self._store._staged_files.discard(self)
        if not self._hash_future.exception() and not self._store._is_stored_or_staged(self.evidence.sha256):
            self._store._delete_cache_files(self.evidence.sha256)


class EvidenceStore:
    """The evidence files of the workspace directory `home`.

    `cache_directory` replaces the store's own cache of derived arrays. `find_erasure` returns the seq of the
    entry that erased a hash, or None; an erased file is never stored again.
    """

    def __init__(
        self,
        home: Path,
        cache_directory: Path | None = None,
        find_erasure: Callable[[str], int | None] = lambda sha256: None,
    ) -> None:
        self._root = home / STORE_DIRECTORY
        self._cache_directory = cache_directory or self._root / _CACHE_DIRECTORY
        self._find_erasure = find_erasure
        self._staged_files: set[StagedFile] = set()
        self.quarantine_directory = self._root / _QUARANTINE_DIRECTORY

    def get_path(self, sha256: str) -> Path:
        """Return the path of the file `sha256`, which may not exist. To read verified content, use `open`."""
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise RefusedError("sha256 must be 64 hexadecimal digits", found=sha256)
        return self._root / sha256[:2] / sha256

    def exists(self, sha256: str) -> bool:
        """Return whether the file `sha256` is stored."""
        return self.get_path(sha256).exists()

    def list_hashes(self) -> set[str]:
        """Return the hashes of all stored files."""
        names = (name for directory in self._root.glob("[0-9a-f][0-9a-f]/") for name in os.listdir(directory))  # noqa: PTH208
        return {name for name in names if len(name) == 64 and "." not in name}

    def verify(self, sha256: str) -> Literal["missing", "damaged"] | None:
        """Hash the file `sha256` and return its fault, or None if it is intact."""
        try:
            return None if _compute_evidence(self.get_path(sha256)).sha256 == sha256 else "damaged"
        except FileNotFoundError:
            return "missing"

    def is_prefix_of(self, sha256: str, path: Path) -> bool:
        """Return whether the file `sha256` is stored and the file at `path` starts with its content."""
        if not self.exists(sha256):
            return False
        with path.open("rb") as file, self.get_path(sha256).open("rb") as prefix:
            return all(file.read(len(chunk)) == chunk for chunk in iter(lambda: prefix.read(2**16), b""))

    def require_storable(self, file: File) -> None:
        """Raise `RefusedError` if the content of `file` was erased earlier."""
        if (seq := self._find_erasure(file.evidence.sha256)) is not None:
            cause = (
                f"was erased (audit entry {seq}) and cannot be stored again; resubmit it without the "
                "erased data"
            )
            raise RefusedError(cause, file=file.name)

    def stage(self, source: Source, role: str) -> StagedFile:
        """Start copying `source` to the staging directory. `role` names it in messages if it has no name."""
        return StagedFile(self, source, role)

    def open(self, evidence: Evidence) -> StoredFile:
        """Return the stored file for `evidence` after verifying its hash."""
        path = self.get_path(evidence.sha256)
        name = f"evidence {evidence.sha256[:12]}"
        match self.verify(evidence.sha256):
            case "missing":
                raise ErasedError(evidence.sha256)
            case "damaged":
                raise GovernanceError(f"{name} no longer matches its hash; restore {path} from a backup")
        return StoredFile(name, path, evidence)

    @contextmanager
    def open_uncached(self) -> Iterator[EvidenceStore]:
        """Yield a view of this store with an empty, temporary cache, so that all arrays are recomputed."""
        with ExitStack() as stack:
            try:
                cache_directory = stack.enter_context(self.create_scratch_directory())
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise
                cache_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="governance-")))
            yield EvidenceStore(self._root.parent, cache_directory)

    def erase(self, sha256: str) -> None:
        """Delete the file `sha256`, any quarantined copy and all arrays derived from it."""
        path = self.get_path(sha256)
        (self.quarantine_directory / sha256).unlink(missing_ok=True)
        if path.exists():
            path.unlink(missing_ok=True)
            sync_path(path.parent)
        self.delete_derived(sha256)

    def quarantine(self, sha256: str) -> None:
        """Move the damaged file `sha256` to `quarantine_directory`, since part of it may be recoverable."""
        self.quarantine_directory.mkdir(0o700, exist_ok=True)
        self.get_path(sha256).replace(self.quarantine_directory / sha256)

    def delete_derived(self, sha256: str) -> None:
        """Delete the cache files derived from `sha256`, and any staged copies left by killed processes."""
        with self.create_scratch_directory():
            self._delete_cache_files(sha256)
            self._delete_cache_files(_MERGED_PREFIX)

    def delete_orphaned_caches(self) -> None:
        """Delete each cache file unless all the sources in its name are stored."""
        prefixes = {sha256[:32] for sha256 in self.list_hashes()}
        with self.create_scratch_directory():
            for path in self._cache_directory.glob("*-*"):
                if not prefixes.issuperset(path.name.split("-")[:-1]):
                    path.unlink(missing_ok=True)

    def load_derived(self, name: str, sources: Sequence[str], build: Callable[[], NamedArrays]) -> Arrays:
        """Return the arrays cached under `name` and the hashes `sources`. Call `build` on a cache miss."""
        key = hashlib.sha256(" ".join([__version__, name, *sources]).encode()).hexdigest()
        prefixes = sources if len(sources) <= _MAX_NAMED_SOURCES else [_MERGED_PREFIX]
        path = self._cache_directory / "-".join(part[:32] for part in (*prefixes, key))

        def rebuild_file() -> ArrayFile:
            self._cache_directory.mkdir(0o700, parents=True, exist_ok=True)
            parent = self._root if self._cache_directory.parent == self._root else self._cache_directory
            with self._create_locked_directory(parent) as scratch_directory:
                temporary_path = scratch_directory / "arrays"
                write_arrays(temporary_path, build())
                file = ArrayFile(temporary_path)
                temporary_path.chmod(0o400)
                temporary_path.replace(path)
            if not all(map(self._is_stored_or_staged, sources)):  # A source was erased concurrently.
                path.unlink(missing_ok=True)
            return file

        return Arrays(path, rebuild_file)

    def create_scratch_directory(self) -> AbstractContextManager[Path]:
        """Create a private temporary directory on the store's file system, and delete it on exit."""
        return self._create_locked_directory(self._root)

    def _is_stored_or_staged(self, sha256: str) -> bool:
        return self.exists(sha256) or any(
            not file._hash_future.exception() and file.evidence.sha256 == sha256
            for file in list(self._staged_files)
        )

    def _delete_cache_files(self, sha256: str) -> None:
        for path in self._cache_directory.glob(f"*{sha256[:32]}-*"):
            path.unlink(missing_ok=True)

    @contextmanager
    def _create_locked_directory(self, parent: Path) -> Iterator[Path]:
        staging_directory = parent / _STAGING_DIRECTORY
        for directory in (parent, staging_directory):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            with lock_path(staging_directory):
                self._delete_stale_directories(staging_directory)
                scratch_directory = Path(tempfile.mkdtemp(dir=staging_directory))
                stack.enter_context(lock_path(scratch_directory))
            stack.callback(shutil.rmtree, scratch_directory)
            yield scratch_directory

    def _delete_stale_directories(self, staging_directory: Path) -> None:
        """Delete the unlocked children of `staging_directory`, which were left by killed processes."""
        for directory in staging_directory.iterdir():
            with suppress(OSError), lock_path(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if (directory / "file").exists():
                    sha256 = _compute_evidence(directory / "file").sha256
                    if not self.exists(sha256):
                        self._delete_cache_files(sha256)
                shutil.rmtree(directory)


def is_transient_directory(relative_path: str) -> bool:
    """Return whether `relative_path`, in a workspace, is a store directory that a backup omits."""
    return relative_path in (f"{STORE_DIRECTORY}/{name}" for name in (_CACHE_DIRECTORY, _STAGING_DIRECTORY))


def is_stored_or_cached(relative_path: str) -> bool:
    """Return whether `relative_path`, in a workspace, is a stored file or a cache file."""
    return re.match(rf"{STORE_DIRECTORY}/([0-9a-f]{{2}}|{_CACHE_DIRECTORY})/", relative_path) is not None


def _compute_evidence(path: Path) -> Evidence:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return Evidence(sha256=digest.hexdigest(), bytes=file.tell(), format=detect_format(path))


def _sync_read_only(path: Path) -> None:
    path.chmod(0o400)
    sync_path(path)
