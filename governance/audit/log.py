"""The audit log: appends under an exclusive lock, each followed by a signed checkpoint."""

import fcntl
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, func, select

from governance.audit import files
from governance.audit.checkpoint import (
    Checkpoint,
    PublicKey,
    create_origin,
    read_key,
    remove_temporary_keys,
    write_new_key,
)
from governance.audit.clock import check_clock, describe_clock_problem
from governance.audit.database import (
    CHECKPOINT_LOCK,
    create_database_engine,
    create_tables,
    grant_application_role,
    has_log,
    open_connection,
    open_write_transaction,
)
from governance.audit.errors import CheckpointError, IntegrityError, UnsignedEntryError
from governance.audit.head import Head, find_authentic_prefix, read_head
from governance.audit.inclusion import check_inclusion
from governance.audit.merkle import MerkleTree
from governance.audit.queries import LogReader, StoredRows
from governance.audit.schema import Entry, check_format, entries
from governance.audit.transaction import Snapshot, Transaction
from governance.audit.triggers import install_triggers
from governance.audit.upgrade import append_upgrade
from governance.errors import GovernanceError, RefusedError
from governance.filesystem import write_atomically

__all__ = ["Entry", "Log", "Transaction"]

RECOVERY_ADVICE = (
    "Investigate the cause, then restore the correct copy, or accept the log as it is with "
    "`governance audit recover --reason TEXT`."
)


class Log(LogReader):
    """One workspace's log. It is thread-safe, and every entry that it returns is authenticated."""

    def __init__(self, home: Path, url: str | None = None, key_file: Path | None = None) -> None:
        self.home = home.absolute()
        self.key_file = (key_file or home / files.SIGNING_KEY_FILENAME).absolute()
        self.checkpoint_file = self.home / files.CHECKPOINT_FILENAME
        self.engine = create_database_engine(self.home, url)
        self.dialect = self.engine.name
        self.clock: Callable[[], datetime] = lambda: datetime.now(UTC)
        # Set by `create` on PostgreSQL: the instructions for connecting as the application role.
        self.role_instructions: str | None = None
        self.stored = StoredRows(self.dialect, self._connect)
        self._writer = threading.local()
        self._authentic_tree = MerkleTree()
        self._leaf_cache: dict[int, bytes] = {}

    @classmethod
    def create(
        cls,
        home: Path,
        url: str | None = None,
        key_file: Path | None = None,
        *,
        actor: Mapping[str, Any] | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> Self:
        """Create a log in `home`, stored at the PostgreSQL `url` or else in SQLite.

        An existing `key_file` is reused. `actor` and `clock` supply the actor and time of the `init` entry.
        """
        log = cls(home, url, key_file)
        log.clock = clock or log.clock
        origin = create_origin()
        with log.create_storage() as connection:
            key = read_key(log.key_file) if log.key_file.exists() else write_new_key(log.key_file)
            tx = Transaction(connection, log.clock)
            tx.signer = key
            payload = {"origin": origin, "public_key": str(PublicKey.from_private_key(origin, key))}
            tx.append(
                "init", payload, actor=actor or {"name": files.get_system_user(), "authenticated": False}
            )
        log.publish_checkpoint(Checkpoint.sign(origin, 1, tx.head.root, key))
        return log

    @classmethod
    def open(cls, home: Path, url: str | None = None, key_file: Path | None = None) -> Self:
        """Open the log of `home`, in SQLite or at the PostgreSQL `url`, with the key `key_file`."""
        log = cls(home, url, key_file)
        if not url and not (log.home / files.DATABASE_FILENAME).exists():
            if log.checkpoint_file.exists():
                raise GovernanceError(
                    f"{home} has a checkpoint but no {files.DATABASE_FILENAME}. If its log is in "
                    "PostgreSQL, set GOVERNANCE_DATABASE_URL; otherwise restore a backup."
                )
            raise GovernanceError(
                f"there is no workspace at {home}. Check the path, or run `governance init`."
            )
        with open_connection(log.engine) as connection:
            if not has_log(connection):
                raise GovernanceError(
                    "the database contains no audit log. Check its name, or run `governance init`."
                )
            query = select(func.substr(entries.c.body, 1, 24)).order_by(entries.c.seq.desc()).limit(1)
            # Rows after the checkpoint may be forged, and must not prevent the recovery that removes them.
            with suppress(CheckpointError):
                query = query.where(entries.c.seq < Checkpoint.read(log.checkpoint_file).size)
            if match := re.match(r'\{"format": ?(\d+)', str(connection.scalar(query))):
                check_format(int(match[1]))
        return log

    def close(self) -> None:
        """Close all database connections."""
        self.engine.dispose()

    @contextmanager
    def create_storage(self) -> Iterator[Connection]:
        """Create the directories and tables of a new log, and yield a connection for inserting its rows."""
        if self.checkpoint_file.exists():
            raise RefusedError(f"{self.home} is already a workspace")
        try:
            for directory in (self.home, self.key_file.parent):
                directory.mkdir(0o700, parents=True, exist_ok=True)
            if self.home.stat().st_uid == os.getuid() and not any(self.home.iterdir()):
                self.home.chmod(0o700)
            if self.dialect == "sqlite":
                (self.home / files.DATABASE_FILENAME).touch(0o600)
        except OSError as error:
            raise GovernanceError(f"cannot create {error.filename}: {error.strerror}") from error
        with open_write_transaction(self.engine, is_bulk_load=True) as connection:
            if has_log(connection):
                raise RefusedError("the database already contains an audit log")
            create_tables(connection)
            yield connection
            install_triggers(connection)
            if self.dialect == "postgresql":
                self.role_instructions = grant_application_role(connection)

    def check_head(self, reader: LogReader | None = None) -> Head:
        """Return the authenticated head of `reader`, which defaults to the stored rows.

        Raise an `IntegrityError` if the log is truncated, rewritten, or ends in an unsigned row.
        """
        try:
            head = read_head(reader or self.stored, self.checkpoint_file, self.key_file)
        except CheckpointError as error:
            raise CheckpointError(f"{error}. {RECOVERY_ADVICE}") from error
        self._authentic_tree = head.tree
        return head

    def read_authentic_tree(self) -> MerkleTree:
        """Return the tree of the longest authenticated prefix, even if the log is damaged."""
        self._authentic_tree = tree = find_authentic_prefix(self.stored, self.checkpoint_file, self.key_file)
        return tree

    def find_clock_problem(self) -> str | None:
        """Return an error message if the clock is inconsistent with the last entry's time, otherwise None."""
        last_entry_time = datetime.fromisoformat(self.get(self.size - 1)["time"])
        return describe_clock_problem(self.clock().astimezone(UTC), last_entry_time)

    @contextmanager
    def open_snapshot(self) -> Iterator[Snapshot]:
        """Authenticate the log and yield a view of its current entries, without taking the write lock."""
        with open_connection(self.engine) as connection:
            head = self.check_head(StoredRows.from_connection(connection))
            yield Snapshot(connection, head.tree, self._leaf_cache)

    @contextmanager
    def transaction(self, *, is_clock_trusted: bool = False) -> Iterator[Transaction]:
        """Take the write lock, authenticate the log and yield a transaction. Then commit and checkpoint.

        `is_clock_trusted` skips the clock check.
        """
        with self.acquire_write_lock() as connection:
            head = self.check_head(StoredRows.from_connection(connection))
            tx = Transaction(connection, self.clock, head.tree, self._leaf_cache)
            try:
                head.keys.check_rotations(tx.get_root)
                tx.origin = head.keys.current.origin
                tx.signer = self.load_signing_key(head.keys.current)
            except CheckpointError as error:
                raise CheckpointError(f"{error}. Nothing was recorded. {RECOVERY_ADVICE}") from error
            if not is_clock_trusted:
                check_clock(tx.clock_time, tx.last_entry_time)
            if tx.last_entry["format"] == 1:
                append_upgrade(tx)
            yield tx
        self._authentic_tree = tx.head
        if tx.next_seq > head.checkpoint.size:
            self.publish_checkpoint(tx.sign_checkpoint())

    @contextmanager
    def acquire_write_lock(self) -> Iterator[Connection]:
        """Yield a connection that holds the write lock, without authenticating the log.

        This is for recovery and for the mutable tables.
        """
        if getattr(self._writer, "active", False):
            raise RuntimeError("this thread already holds the write lock: append through its transaction")
        self._writer.active = True
        try:
            with open_write_transaction(self.engine) as connection:
                # Keys are written only under this lock, so a temporary one was left by a killed process.
                remove_temporary_keys(self.key_file.parent)
                yield connection
        finally:
            self._writer.active = False

    def append(
        self,
        kind: str,
        payload: Mapping[str, Any],
        *,
        actor: Mapping[str, Any],
        device: str | None = None,
        key: str | None = None,
    ) -> Entry:
        """Append `payload` as an entry of `kind` by `actor` for `device`, in its own transaction.

        `key` is an idempotency key; see `Transaction.append`.
        """
        with self.transaction() as tx:
            return tx.append(kind, payload, actor=actor, device=device, key=key)

    @property
    def next_key_file(self) -> Path:
        """The path of a new key until its `key_rotation` entry is committed."""
        return self.key_file.with_name(self.key_file.name + ".next")

    def load_signing_key(self, public_key: PublicKey) -> Ed25519PrivateKey:
        """Return the private key for `public_key`. This completes a rotation, so hold the write lock."""
        with suppress(CheckpointError, OSError):
            if (
                PublicKey.from_private_key(public_key.origin, next_key := read_key(self.next_key_file))
                == public_key
            ):
                self.next_key_file.replace(self.key_file)
                return next_key
        if PublicKey.from_private_key(public_key.origin, key := read_key(self.key_file)) != public_key:
            raise CheckpointError(
                f"the signing key {self.key_file} does not match the log's key {public_key}"
            )
        return key

    def publish_checkpoint(self, checkpoint: Checkpoint, *, replaced_note: str | None = None) -> None:
        """Write `checkpoint`, unless the file already has one of at least its size.

        A recovery passes `replaced_note`, the text of a checkpoint to overwrite regardless of size.
        """
        try:
            with self._lock_checkpoint():
                with suppress(CheckpointError):
                    existing = Checkpoint.read(self.checkpoint_file)
                    if existing.note != replaced_note and existing.size >= checkpoint.size:
                        return
                with write_atomically(self.checkpoint_file) as file:
                    file.write(checkpoint.note.encode())
        except (OSError, GovernanceError) as error:
            raise GovernanceError(
                f"audit entry {checkpoint.size - 1} is recorded, but its checkpoint is not ({error}). "
                "Fix that error; the next write will publish the checkpoint."
            ) from error

    @contextmanager
    def _lock_checkpoint(self) -> Iterator[None]:
        if self.dialect == "postgresql":
            # The workspace may be on a network volume, where a hung machine would never release a file lock.
            with open_write_transaction(self.engine, CHECKPOINT_LOCK):
                yield
        else:
            with (self.home / f"{files.CHECKPOINT_FILENAME}.lock").open("ab") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                yield

    def _authenticate(self, leaves: Mapping[int, bytes], seqs: list[int]) -> None:
        # The cached tree is stale once another process has appended or recovered.
        with suppress(IntegrityError):
            if all(0 <= seq < self._authentic_tree.size for seq in seqs):
                return check_inclusion(self, self._authentic_tree, leaves, self._leaf_cache)
        tree = self.read_authentic_tree()
        if unsigned_seqs := [seq for seq in seqs if not 0 <= seq < tree.size]:
            self.check_head()  # Raises a more specific error, unless the seq is negative.
            raise UnsignedEntryError(min(unsigned_seqs))
        return check_inclusion(self, tree, leaves, self._leaf_cache)

    def _connect(self) -> AbstractContextManager[Connection]:
        return open_connection(self.engine)
