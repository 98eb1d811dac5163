"""Named locks that daemons share: advisory locks on PostgreSQL, and file locks with SQLite."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from threading import Event, Thread

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import SQLAlchemyError

from governance.audit.database import open_connection
from governance.errors import GovernanceError
from governance.workspace import Workspace

# PostgreSQL ends the session of a holder that is idle for this long, whether suspended or disconnected.
LEASE_SECONDS = 30
_IS_HELD = text(
    "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    " AND (classid::bigint << 32) | objid::bigint = :key"
)


class FileLocks:
    """Locks that are `flock` locks on files in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @contextmanager
    def acquire(self, name: str, *, blocking: bool = True, shared: bool = False) -> Iterator[None]:
        """Hold the lock `name`, exclusively unless `shared`.

        If another process holds it, wait if `blocking`, and otherwise raise `BlockingIOError`.
        """
        self.directory.mkdir(0o700, exist_ok=True)
        with (self.directory / name).open("a+b") as file:
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(file, mode | (0 if blocking else fcntl.LOCK_NB))
            yield

    def is_held(self, name: str) -> bool:
        """Return whether any process holds the lock `name`."""
        try:
            with (self.directory / name).open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


class AdvisoryLocks:
    """PostgreSQL advisory locks. Each belongs to an open transaction, so it works through a pooler."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @contextmanager
    def acquire(self, name: str, *, blocking: bool = True, shared: bool = False) -> Iterator[None]:
        """Hold the lock `name`, with `blocking` and `shared` as in `FileLocks`. A thread renews the lease."""
        lease = ExitStack()
        release_event = Event()
        connection = lease.enter_context(self._hold_lock(name, blocking=blocking, shared=shared))

        def renew_lease(connection: Connection) -> None:
            while not release_event.wait(LEASE_SECONDS / 6):
                try:
                    connection.exec_driver_sql("SELECT 1")
                except SQLAlchemyError:
                    # The session has ended. The job continues, which idempotency keys make safe.
                    with suppress(GovernanceError):
                        lease.close()
                    with suppress(GovernanceError, BlockingIOError):
                        connection = lease.enter_context(self._hold_lock(name, blocking=False, shared=shared))

        thread = Thread(target=renew_lease, args=[connection], daemon=True)
        thread.start()
        try:
            yield
        finally:
            release_event.set()
            thread.join()
            with suppress(GovernanceError):  # A lost session holds no lock.
                lease.close()

    def is_held(self, name: str) -> bool:
        """Return whether any session holds the lock `name`, which is False if the database is down."""
        with suppress(GovernanceError), open_connection(self.engine) as connection:
            return bool(connection.scalar(_IS_HELD, {"key": _get_lock_key(name)}))
        return False

    @contextmanager
    def _hold_lock(self, name: str, *, blocking: bool, shared: bool) -> Iterator[Connection]:
        function = f"pg_{'' if blocking else 'try_'}advisory_xact_lock{'_shared' if shared else ''}"
        with open_connection(self.engine) as connection:
            connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{LEASE_SECONDS}s'")
            if connection.scalar(text(f"SELECT {function}(:key)"), {"key": _get_lock_key(name)}) is False:
                raise BlockingIOError(f"another daemon holds the lock {name}")
            yield connection


def create_locks(workspace: Workspace) -> FileLocks | AdvisoryLocks:
    """Return the lock implementation for the database of `workspace`."""
    if workspace.log.dialect == "postgresql":
        return AdvisoryLocks(workspace.log.engine)
    return FileLocks(workspace.home / "daemon")


def _get_lock_key(name: str) -> int:
    """Return a non-negative 64-bit integer."""
    return int.from_bytes(sha256(f"governance daemon {name}".encode()).digest()[:8]) >> 1
