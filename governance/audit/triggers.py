"""The triggers that make the database reject every change to the log except an append."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import Connection, text

from governance.errors import NotAllowedError

_ERROR_MESSAGE = "the audit log is append-only: entries are added in order and never changed"
_LAST_VALUE_SQL = "(SELECT {} FROM audit_entries ORDER BY seq DESC LIMIT 1)"


class _PostgresTrigger(NamedTuple):
    table: str
    events: str
    # The value of `pg_trigger.tgtype`.
    type_flags: int
    function_source: str


def _build_invalid_insert_conditions(body: str) -> dict[str, str]:
    """Return, by table, the SQL condition for rejecting a new row. `body` is the SQL for its JSON.

    SQLite's REPLACE deletes without firing a trigger, so key conflicts are rejected too.
    """
    return {
        "audit_entries": f"(NEW.seq = coalesce({_LAST_VALUE_SQL.format('seq')} + 1, 0)"
        f" AND NEW.time >= coalesce({_LAST_VALUE_SQL.format('time')}, '') AND NEW.time = ({body} ->> 'time')"
        " AND NOT EXISTS (SELECT 1 FROM audit_entries WHERE key = NEW.key)) IS NOT TRUE",
        "audit_fired_rules": f"(NEW.seq = {_LAST_VALUE_SQL.format('seq')} AND NOT EXISTS"
        " (SELECT 1 FROM audit_fired_rules WHERE rule = NEW.rule AND seq = NEW.seq)) IS NOT TRUE",
    }


def _build_sqlite_triggers() -> dict[str, str]:
    return {
        f"{table}_{event.lower()}": f"CREATE TRIGGER {table}_{event.lower()} BEFORE {event} ON {table}"
        f" WHEN {condition} BEGIN SELECT RAISE(ABORT, '{_ERROR_MESSAGE}'); END"
        for table, is_invalid_sql in _build_invalid_insert_conditions("NEW.body").items()
        for event, condition in (("INSERT", is_invalid_sql), ("UPDATE", "1"), ("DELETE", "1"))
    }


def _build_postgres_triggers() -> dict[str, _PostgresTrigger]:
    """Return the PostgreSQL triggers by name."""
    raise_statement = f"RAISE EXCEPTION '{_ERROR_MESSAGE}';"
    triggers = {}
    for table, is_invalid_sql in _build_invalid_insert_conditions("NEW.body::json").items():
        function_source = f"BEGIN IF {is_invalid_sql} THEN {raise_statement} END IF; RETURN NEW; END"
        triggers[f"{table}_insert"] = _PostgresTrigger(table, "INSERT", 7, function_source)
        triggers[f"{table}_change"] = _PostgresTrigger(
            table, "UPDATE OR DELETE OR TRUNCATE", 58, f"BEGIN {raise_statement} END"
        )
    return triggers


def find_broken_triggers(connection: Connection) -> list[str]:
    """Return the log's triggers in `connection` that are missing, disabled, redefined or unknown."""
    expected: dict[str, object]
    if connection.dialect.name == "sqlite":
        expected = dict(_build_sqlite_triggers())
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND lower(tbl_name) IN "
        query += "('audit_entries', 'audit_fired_rules')"
        actual = {row.name: row.sql for row in connection.execute(text(query))}
    else:
        expected = {
            name: [trigger.table, trigger.type_flags, trigger.function_source]
            for name, trigger in _build_postgres_triggers().items()
        }
        query = """SELECT tgname, tgenabled = 'A' AND tgqual IS NULL AND tgattr = ''::int2vector
                AND proconfig = ARRAY['search_path=' || relnamespace::regnamespace || ', pg_temp'],
                relname, tgtype, prosrc
            FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid JOIN pg_class c ON c.oid = tgrelid
            WHERE tgrelid IN ('audit_entries'::regclass, 'audit_fired_rules'::regclass)"""
        actual = {
            name: is_always_enabled and definition
            for name, is_always_enabled, *definition in connection.execute(text(query))
        }
    return sorted(name for name in expected | actual if expected.get(name) != actual.get(name))


def install_triggers(connection: Connection) -> None:
    """Create or replace the triggers on `connection`."""
    execute = connection.exec_driver_sql
    if connection.dialect.name == "sqlite":
        for name, statement in _build_sqlite_triggers().items():
            execute(f"DROP TRIGGER IF EXISTS {name}")
            execute(statement)
        return
    namespace = execute("SELECT quote_ident(current_schema())").scalar()
    for name, (table, events, _, source) in _build_postgres_triggers().items():
        # With pg_temp last, a temporary table cannot shadow the log's tables.
        execute(
            f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql"
            f" SET search_path = {namespace}, pg_temp AS $${source}$$"
        )
        execute(f"DROP TRIGGER IF EXISTS {name} ON {table}")
        granularity = "ROW" if events == "INSERT" else "STATEMENT"
        execute(
            f"CREATE TRIGGER {name} BEFORE {events} ON {table}"
            f" FOR EACH {granularity} EXECUTE FUNCTION {name}()"
        )
        execute(f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name}")


@contextmanager
def disable_triggers(connection: Connection) -> Iterator[None]:
    """Drop the triggers on `connection` during the block. Other connections never see them absent."""
    if connection.dialect.name == "sqlite":
        statements = [f"DROP TRIGGER IF EXISTS {name}" for name in _build_sqlite_triggers()]
    else:
        query = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'audit_entries'::regclass"
        if not connection.scalar(text(query)):
            raise NotAllowedError(
                "this operation requires the database owner's URL in GOVERNANCE_DATABASE_URL"
            )
        statements = [
            f"DROP TRIGGER IF EXISTS {name} ON {trigger.table}"
            for name, trigger in _build_postgres_triggers().items()
        ]
    for statement in statements:
        connection.exec_driver_sql(statement)
    yield
    install_triggers(connection)
