"""Backup and restore. A backup is a SQLite workspace, so both operations copy a log and its directory."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from sqlalchemy import Connection, Table, select

from governance.audit import files
from governance.audit.checkpoint import Checkpoint
from governance.audit.database import (
    grant_application_role,
    has_log,
    list_mutable_tables,
    open_connection,
    open_write_transaction,
)
from governance.audit.errors import AlteredEntryError, IntegrityError
from governance.audit.log import Log, Transaction
from governance.audit.merkle import compute_leaf_hash
from governance.audit.mirror import Mirror
from governance.audit.queries import parse_body
from governance.audit.verify import Verification, verify_log
from governance.errors import GovernanceError, RefusedError
from governance.evidence.store import STORE_DIRECTORY, is_transient_directory
from governance.filesystem import TEMPORARY_FILE_PREFIX, lock_path, sync_path, write_atomically

STAGING_PREFIX = "incomplete-governance-backup-"
RESTORE_MARKER = "restore.incomplete"
_EXCLUDED_PATHS = {
    files.DATABASE_FILENAME,
    *(f"{files.DATABASE_FILENAME}-{suffix}" for suffix in ("journal", "wal", "shm")),
    files.CHECKPOINT_FILENAME,
    f"{files.CHECKPOINT_FILENAME}.lock",
    RESTORE_MARKER,
}
# Files are only added to these directories, so a copy made after the snapshot is complete.
_ARCHIVE_DIRECTORIES = (STORE_DIRECTORY, "accepted", "refused")


@dataclass(frozen=True)
class _Snapshot:
    checkpoint: Checkpoint
    size: int
    table_rows: dict[Table, list[dict[str, Any]]]


def create_backup(log: Log, directory: Path) -> Verification:
    """Copy the workspace of `log` while it is in use. `directory` is created only after the copy verifies."""
    output_directory = _resolve_target(directory, log)
    _require_empty(output_directory)
    try:
        # An erasure takes the workspace's lock exclusively, so no evidence file disappears during the copy.
        with (
            _create_staging_directory(output_directory.parent) as staging_directory,
            lock_path(log.home, fcntl.LOCK_SH),
        ):
            mirror = Mirror(log.home, staging_directory)
            mirror.sync(_is_mutable)
            with open_write_transaction(log.engine) as connection:
                # A submission is dequeued only after its commit, so this sync or the snapshot contains it.
                mirror.sync(_is_mutable)
                snapshot = _read_snapshot(log, connection)
                keys = {path.name: path.read_bytes() for path in log.home.iterdir() if _is_key(path.name)}
            mirror.sync(_is_archived)
            with closing(Log(staging_directory)) as backup_log:
                _copy_entries(log, backup_log, snapshot)
                backup_log.publish_checkpoint(snapshot.checkpoint)
                backup_log.key_file = log.key_file
                try:
                    verification = verify_log(backup_log)
                except IntegrityError:
                    verify_log(log)  # If the source is damaged too, report its path instead of the copy's.
                    raise
            # Written last, so that a killed backup leaves no private key in the staging directory.
            for name, key in keys.items():
                _write_file(staging_directory / name, key)
            staging_directory.rename(output_directory)
            sync_path(output_directory.parent)
    except OSError as error:
        raise GovernanceError(f"cannot write the backup {output_directory}: {error.strerror}") from error
    return verification


def restore_backup(
    backup_directory: Path, home: Path, url: str | None = None, key_file: Path | None = None
) -> tuple[Verification, str | None]:
    """Create the workspace `home` from `backup_directory`, or resume an interrupted restore.

    `url` and `key_file` are those of the new workspace. Return its verification and, on PostgreSQL, the
    instructions for using the application role.
    """
    if not (backup_directory / files.DATABASE_FILENAME).is_file():
        raise RefusedError(
            f"is not a backup: it has no {files.DATABASE_FILENAME}", file=str(backup_directory)
        )
    with closing(Log.open(backup_directory)) as source:
        if key_file and key_file.exists():
            source.key_file = key_file
        verify_log(source)
        with open_connection(source.engine) as connection:
            snapshot = _read_snapshot(source, connection)
        with closing(Log(_resolve_target(home, source), url, key_file)) as log, _mark_restore(log, snapshot):
            _restore_files(source, log)
            if not _has_entries(log):
                _copy_entries(source, log, snapshot)
            elif (
                log.size != snapshot.size
                or log.load_tree(log.size).root != source.load_tree(snapshot.size).root
            ):
                raise RefusedError("the database already contains an audit log")
            elif log.dialect == "postgresql":
                with open_write_transaction(log.engine) as connection:
                    log.role_instructions = grant_application_role(connection)
            log.publish_checkpoint(snapshot.checkpoint)
            return verify_log(log), log.role_instructions


def _is_excluded(path: str) -> bool:
    return path in _EXCLUDED_PATHS or is_transient_directory(path)


def _is_key(path: str) -> bool:
    return path.startswith(files.SIGNING_KEY_FILENAME)


def _is_archived(path: str) -> bool:
    return path.partition("/")[0] in _ARCHIVE_DIRECTORIES and not _is_excluded(path)


def _is_mutable(path: str) -> bool:
    """Return whether `path` is a configuration file, daemon state, or in the inbox or a source directory."""
    return not (_is_archived(path) or _is_key(path) or _is_excluded(path))


def _resolve_target(directory: Path, source: Log) -> Path:
    directory = directory.resolve()
    if directory.is_relative_to(source.home.resolve()):
        raise RefusedError(f"must be outside the source directory {source.home}", file=str(directory))
    return directory


def _require_empty(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise RefusedError("already exists; specify a new or empty directory", file=str(directory))


@contextmanager
def _create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a locked directory in `parent`. Delete unlocked ones, which killed backups left behind."""
    with ExitStack() as stack:
        with lock_path(parent):
            for stale_directory in parent.glob(f"{STAGING_PREFIX}*"):
                with suppress(OSError), lock_path(stale_directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(stale_directory)
            directory = Path(mkdtemp(dir=parent, prefix=STAGING_PREFIX))
            stack.enter_context(lock_path(directory))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        yield directory


@contextmanager
def _mark_restore(log: Log, snapshot: _Snapshot) -> Iterator[None]:
    """Keep a marker file in `log.home` until the block completes. It allows a rerun in that directory."""
    marker = log.home / RESTORE_MARKER
    # A checkpoint other than the backup's shows that the workspace has been used since.
    is_used = log.checkpoint_file.exists() and Checkpoint.read(log.checkpoint_file) != snapshot.checkpoint
    if is_used or not marker.exists():
        _require_empty(log.home)
        if _has_entries(log):
            raise RefusedError("the database already contains an audit log")
    try:
        for directory in (log.home, log.key_file.parent):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(PermissionError):  # A mount point may belong to another user.
            log.home.chmod(0o700)
        with lock_path(log.home, fcntl.LOCK_EX | fcntl.LOCK_NB):
            marker.touch(0o600)
            for partial_file in log.home.rglob(f"{TEMPORARY_FILE_PREFIX}*"):
                partial_file.unlink()
            yield
            marker.unlink()
    except BlockingIOError:
        raise RefusedError("another restore is writing to this directory", file=str(log.home)) from None
    except OSError as error:
        raise GovernanceError(f"cannot restore to {log.home}: {error.strerror}") from error


def _has_entries(log: Log) -> bool:
    if log.dialect == "sqlite" and not (log.home / files.DATABASE_FILENAME).exists():
        return False
    with open_connection(log.engine) as connection:
        return has_log(connection)


def _restore_files(source: Log, target: Log) -> None:
    if not target.checkpoint_file.exists():  # It is written last.
        Mirror(source.home, target.home).sync(
            lambda path: not _is_excluded(path) and path != files.SIGNING_KEY_FILENAME
        )
    if (backup_key := source.home / files.SIGNING_KEY_FILENAME).exists() and not target.key_file.exists():
        _write_file(target.key_file, backup_key.read_bytes())


def _write_file(path: Path, content: bytes) -> None:
    with write_atomically(path) as file:
        file.write(content)


def _read_snapshot(log: Log, connection: Connection) -> _Snapshot:
    """Read the checkpoint, size and mutable tables of `log` through `connection`.

    Entries are immutable, so the size identifies them.
    """
    table_rows = {
        table: [dict(row) for row in connection.execute(select(table)).mappings()]
        for table in list_mutable_tables()
    }
    return _Snapshot(Checkpoint.read(log.checkpoint_file), log.size, table_rows)


def _copy_entries(source: Log, target: Log, snapshot: _Snapshot) -> None:
    with target.create_storage() as connection:
        tx = Transaction(connection, target.clock)
        for page in source.iter_bodies(snapshot.size):
            for seq, leaf, _, body in page:
                if seq != tx.next_seq or compute_leaf_hash(body) != leaf:
                    raise AlteredEntryError(tx.next_seq, "is missing or does not match its stored hash")
                tx.store(body.decode(), parse_body(seq, body))
        for table, rows in snapshot.table_rows.items():
            if rows:
                connection.execute(table.insert(), rows)
