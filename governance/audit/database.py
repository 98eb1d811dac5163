"""SQLite and PostgreSQL connections, the write lock, table creation and role grants."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, ProgrammingError

from governance.audit import schema
from governance.audit.files import DATABASE_FILENAME
from governance.audit.merkle import compute_leaf_hash
from governance.errors import GovernanceError, RefusedError
lazy from governance.audit.mutable_tables import Account

LOCK_TIMEOUT_SECONDS = 60
# PostgreSQL disconnects a lock holder that is idle for this long, before other writers time out.
IDLE_TIMEOUT_SECONDS = 40
WRITE_LOCK = int.from_bytes(b"govaudit")
CHECKPOINT_LOCK = int.from_bytes(b"govcheck")
# Each end drops a connection to an unreachable peer after 40 seconds.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 10, "keepalives_count": 3}


def create_database_engine(home: Path, url: str | None) -> Engine:
    """Return an engine for the PostgreSQL `url`, or for SQLite in `home`. It never creates a database."""
    if url:
        parsed_url = _parse_postgres_url(url)
        keepalives = {name: value for name, value in _KEEPALIVES.items() if name not in parsed_url.query}
        engine = create_engine(
            parsed_url,
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            max_overflow=-1,
            hide_parameters=True,
            # A plan prepared for one filter value can be a thousand times slower for the next.
            connect_args={"client_encoding": "utf8", "prepare_threshold": None, **keepalives},
        )
        event.listen(engine, "connect", _set_server_keepalives)
        return engine
    if sqlite3.sqlite_version_info < (3, 38):
        raise GovernanceError(
            f"SQLite 3.38 or newer is required; this Python links SQLite {sqlite3.sqlite_version}"
        )
    path = home / DATABASE_FILENAME

    def open_sqlite_connection() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"file://{quote(bytes(path))}?mode=rw",  # Path.as_uri would load an HTTP client.
            uri=True,
            timeout=LOCK_TIMEOUT_SECONDS,
            isolation_level="IMMEDIATE",
            check_same_thread=False,
        )
        # The rollback journal stays: SQLite before 3.51.3 can lose WAL commits under several writers.
        connection.execute("PRAGMA synchronous = EXTRA")
        # For a new file. Pages of 4 KB would hold one 2 KB entry each.
        connection.execute("PRAGMA page_size = 16384")
        connection.create_function("leaf_hash", 1, compute_leaf_hash, deterministic=True)
        return connection

    parsed_url = URL.create("sqlite", database=str(path))
    return create_engine(parsed_url, creator=open_sqlite_connection, max_overflow=-1, hide_parameters=True)


def _set_server_keepalives(connection: Any, _: object) -> None:
    settings = {f"tcp_{name}": value for name, value in _KEEPALIVES.items()}
    settings["tcp_user_timeout"] = IDLE_TIMEOUT_SECONDS * 1000
    connection.execute("; ".join(f"SET {name} = {value}" for name, value in settings.items()))
    connection.commit()


def _parse_postgres_url(url: str) -> URL:
    try:
        parsed_url = make_url(url)
    except ArgumentError, ValueError:
        parsed_url = None
    if parsed_url is None or parsed_url.get_backend_name() not in ("postgresql", "postgres"):
        raise RefusedError("the database URL must have the format postgresql://USER@HOST/DATABASE")
    return parsed_url.set(
        drivername="postgresql+psycopg", query={"connect_timeout": "10", **parsed_url.query}
    )


@contextmanager
def open_connection(engine: Engine) -> Iterator[Connection]:
    """Yield a connection from `engine`, converting database errors to `GovernanceError`."""
    try:
        with engine.connect() as connection:
            yield connection
    except DBAPIError as error:
        cause = str(error.orig).strip().partition("\n")[0]
        if error.connection_invalidated:
            cause = f"the connection was lost ({cause}). The transaction was committed fully or not at all"
        raise GovernanceError(f"the audit database failed: {cause}") from error


@contextmanager
def open_write_transaction(
    engine: Engine, lock_id: int = WRITE_LOCK, *, is_bulk_load: bool = False
) -> Iterator[Connection]:
    """Yield a connection from `engine` that holds the lock `lock_id`. Commit unless the block raises.

    The lock is exclusive across processes and machines. SQLite has one lock and ignores `lock_id`.
    `is_bulk_load` removes the limits that protect other clients, for a new log that has none.
    """
    with open_connection(engine) as connection, connection.begin():
        if engine.name == "sqlite":
            # A writer that spills its cache locks readers out until it commits.
            connection.exec_driver_sql(f"PRAGMA cache_spill = {'ON' if is_bulk_load else 'OFF'}")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            timeout = 0 if is_bulk_load else IDLE_TIMEOUT_SECONDS
            # A commit that the server could still lose would leave the log behind its checkpoint.
            connection.exec_driver_sql(
                f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s';"
                f" SET LOCAL idle_in_transaction_session_timeout = '{timeout}s';"
                " SELECT set_config('synchronous_commit', 'on', true)"
                " WHERE current_setting('synchronous_commit') = 'off';"
                f" SELECT pg_advisory_xact_lock({lock_id})"
            )
        yield connection


def has_log(connection: Connection) -> bool:
    """Return whether the database of `connection` has the log's table."""
    return connection.dialect.has_table(connection, "audit_entries")


def list_mutable_tables() -> list[Table]:
    """Return the mutable tables. SQLModel is slow to import, so only initialization and backups call this."""
    return Account.metadata.sorted_tables


def create_tables(connection: Connection) -> None:
    """Create the log's tables and indexes, and the mutable tables, on `connection`."""
    for table in (*schema.metadata.sorted_tables, *list_mutable_tables()):
        table.create(connection)
    for index in schema.INDEXES:
        connection.exec_driver_sql(index.statement)


def grant_application_role(connection: Connection) -> str:
    """Create a role, without a password, that can only read and append to the log on `connection`.

    Return the set-up instructions for the database owner.
    """
    url = connection.engine.url
    quote_identifier = connection.dialect.identifier_preparer.quote
    database, namespace = connection.execute(text("SELECT current_database(), current_schema()")).one()
    role_name = database.encode()[:59].decode(errors="ignore") + "_app"
    quoted_role = quote_identifier(role_name)
    create_statement = f"CREATE ROLE {quoted_role} LOGIN"
    mutable_table_names = ", ".join(quote_identifier(table.name) for table in list_mutable_tables())
    grants = [
        f"GRANT USAGE ON SCHEMA {quote_identifier(namespace)} TO {quoted_role}",
        f"GRANT SELECT, INSERT ON audit_entries, audit_fired_rules TO {quoted_role}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON {mutable_table_names} TO {quoted_role}",
    ]
    administrator_instructions = ""
    try:
        with connection.begin_nested():
            role_exists = connection.scalar(
                text("SELECT 1 FROM pg_roles WHERE rolname = :name"), {"name": role_name}
            )
            for statement in grants if role_exists else (create_statement, *grants):
                connection.exec_driver_sql(statement)
    except ProgrammingError:
        statements = "".join(f"  {statement};\n" for statement in (create_statement, *grants))
        administrator_instructions = (
            f"This database user may not create roles. Have an administrator run:\n{statements}"
        )
    role_url = url.create("postgresql", role_name, None, url.host, url.port, database, url.query)
    role_url = role_url.difference_update_query(["user", "password", "sslpassword", "connect_timeout"])
    return (
        f"{administrator_instructions}The role {role_name} can only read and append to the log. "
        "Give it a password in psql with\n"
        f"  \\password {quoted_role}\nthen keep that password in ~/.pgpass and from now on use\n"
        f"  GOVERNANCE_DATABASE_URL={role_url}"
    )
