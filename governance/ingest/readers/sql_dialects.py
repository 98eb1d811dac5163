"""Database-specific session settings, and binding of a period's bounds with their time zone."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import URL, Connection, text
from sqlalchemy.exc import DBAPIError
lazy import polars as pl
lazy from psycopg.types.string import TextLoader

from governance.errors import GovernanceError
from governance.evidence.limits import check_limit
from governance.ingest.metadata import MAX_ROWS
from governance.periods import Period
lazy from governance.evidence.dataframes import build_text_column, deduplicate_names

RESULT_NAME = "the query's result"
ROWS_PER_FETCH = 20_000
BOUND_PARAMETER = r"(?<![:\w\\]):(?:start|end)\b"
# A complete predicate such as `cases.seen >= :start` or `seen < :end`.
SIMPLE_COMPARISON = (
    r'(?i)\b(?:WHERE|AND|ON)\s+(?P<column>[\w."]+)\s*(?P<operator>[<>])=?\s*:(?P<bound>start|end)\b'
    r"(?=\s*(?:$|[);]|(?:AND|OR|ORDER|GROUP)\b))"
)
MYSQL_TIMESTAMP_TYPE = 7
MYSQL_UNKNOWN_TIMEZONE = 1298
SQLITE_STEPS_PER_TIMEOUT_CHECK = 100_000


class MissingTimezoneError(GovernanceError):
    """The server cannot convert timestamps to the policy's time zone."""


@dataclass(frozen=True)
class Query:
    """A SQL statement with the period to bind and its timeout."""

    sql: str
    period: Period
    timezone: ZoneInfo
    timeout_seconds: int

    def get_bounds(
        self, target_timezone: tzinfo | None = None, *, naive: bool = False
    ) -> dict[str, datetime]:
        """Return :start and :end in `target_timezone` (default: the policy's); if `naive`, without it."""
        bounds = {
            name: getattr(self.period, name).astimezone(target_timezone or self.timezone)
            for name in ("start", "end")
        }
        return {name: bound.replace(tzinfo=None) if naive else bound for name, bound in bounds.items()}


def configure_url(url: URL, timeout_seconds: int) -> URL:
    """Return `url` with the driver options that a source needs, including `timeout_seconds` for pymssql."""
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        # Without keepalives, a connection lost during a query blocks for hours.
        timeouts = {"connect_timeout": "10", "keepalives_idle": "60"}
        return url.set(drivername="postgresql+psycopg", query={**timeouts, **url.query})
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        # In its default mode, SQLite creates a database at a mistyped path.
        database = url.database if "uri" in url.query else Path(str(url.database)).absolute().as_uri()
        return url.set(database=database, query={"mode": "ro", "uri": "true", **url.query})
    if url.drivername == "mssql+pymssql":
        return url.set(query={"timeout": str(timeout_seconds), **url.query})
    return url


def run_query(connection: Connection, query: Query) -> pl.DataFrame:
    """Run `query` on `connection` with the session settings for its dialect, and return the rows."""
    return QUERY_RUNNERS.get(connection.dialect.name, _run_generic)(connection, query)


def _read_rows(
    connection: Connection, sql: str, bounds: dict[str, Any], mysql_timezone: tzinfo | None = None
) -> pl.DataFrame:
    """Run `sql`. `mysql_timezone` is the offset in which a MySQL session returns TIMESTAMP columns."""
    frames = []
    row_count = 0
    with connection.execute(text(sql), bounds, execution_options={"stream_results": True}) as result:
        names = deduplicate_names(result.keys())
        timezones = [
            mysql_timezone if mysql_timezone and column[1] == MYSQL_TIMESTAMP_TYPE else None
            for column in result.cursor.description or ()
        ]
        for rows in result.partitions(ROWS_PER_FETCH):
            columns = map(_build_column, zip(*rows, strict=True), timezones, strict=True)
            frames.append(pl.DataFrame(dict(zip(names, columns, strict=True))))
            row_count += len(rows)
            check_limit(MAX_ROWS, row_count, "rows", RESULT_NAME)
    return pl.concat(frames, how="vertical_relaxed") if frames else pl.DataFrame()


def _build_column(values: Sequence[Any], target_timezone: tzinfo | None) -> pl.Series:
    """Return `values` as a float, string or boolean column if they share that type, else as text."""
    if target_timezone:
        values = [
            value.replace(tzinfo=target_timezone).astimezone(UTC) if isinstance(value, datetime) else value
            for value in values
        ]
    value_types = set(map(type, values)) - {type(None)}
    if value_types <= {float} or value_types in ({str}, {bool}):
        return pl.Series(values)
    return build_text_column(values)


def _get_driver_connection(connection: Connection) -> Any:
    return connection.connection.driver_connection


def _run_generic(connection: Connection, query: Query) -> pl.DataFrame:
    return _read_rows(connection, query.sql, query.get_bounds())


def _run_postgresql(connection: Connection, query: Query) -> pl.DataFrame:
    connection.exec_driver_sql("SET TRANSACTION READ ONLY")
    # The session's time zone decides how a column without one compares with the bounds.
    settings = {
        "TimeZone": query.timezone.key,
        "statement_timeout": f"{query.timeout_seconds}s",
        "DateStyle": "ISO",
    }
    for name, value in settings.items():
        connection.execute(text("SELECT set_config(:name, :value, true)"), {"name": name, "value": value})
    if connection.dialect.driver == "psycopg":
        # Python's types cannot hold `infinity`, which would fail the query even in an unused column.
        for type_name in ("date", "time", "timestamp", "timestamptz", "interval"):
            _get_driver_connection(connection).adapters.register_loader(type_name, TextLoader)
    return _run_generic(connection, query)


def _run_sqlite(connection: Connection, query: Query) -> pl.DataFrame:
    """Run `query` with a collation that compares the bounds as instants, since SQLite stores text."""
    bounds = query.get_bounds()
    deadline = time.monotonic() + query.timeout_seconds
    adjacent_dates = {
        f"{bound + timedelta(days):%Y-%m-%d}" for bound in bounds.values() for days in range(-2, 3)
    }

    def parse_timestamp(value: str) -> float:
        parsed = datetime.fromisoformat(re.sub(r" ?(UTC|GMT)$", "Z", value))
        return parsed.replace(tzinfo=parsed.tzinfo or query.timezone).timestamp()

    def compare_times(left: str, right: str) -> int:
        # Far from a bound, no offset can change the order of the texts.
        if left[:10] in adjacent_dates and right[:10] in adjacent_dates:
            with suppress(ValueError):
                difference = parse_timestamp(left) - parse_timestamp(right)
                return (difference > 0) - (difference < 0)
        return (left > right) - (left < right)

    database = _get_driver_connection(connection)
    database.create_collation("instant", compare_times)
    database.set_progress_handler(lambda: time.monotonic() > deadline, SQLITE_STEPS_PER_TIMEOUT_CHECK)
    # A bare date sorts before every way of writing a time on that day.
    bound_strings = {name: f"{bound:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for name, bound in bounds.items()}

    def add_index_condition(match: re.Match[str]) -> str:
        """Append a wider range condition that can use an index, which the collation prevents."""
        limit = bounds[match["bound"].lower()] + timedelta(3 if match["operator"] == "<" else -3)
        condition = f"{match['column']} {match['operator']} '{limit:%Y-%m-%d}'"
        return f"{match[0]} AND {condition}"

    sql = re.sub(SIMPLE_COMPARISON, add_index_condition, query.sql)
    return _read_rows(connection, re.sub(BOUND_PARAMETER, r"(\g<0> COLLATE instant)", sql), bound_strings)


def _run_mysql(connection: Connection, query: Query) -> pl.DataFrame:
    """Run `query` with naive bounds: DATETIME compares literally, TIMESTAMP in the session time zone."""
    if getattr(connection.dialect, "is_mariadb", False):
        connection.exec_driver_sql(f"SET SESSION max_statement_time = {query.timeout_seconds}")
    else:
        connection.exec_driver_sql(f"SET SESSION max_execution_time = {query.timeout_seconds * 1000}")
    connection.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
    try:
        connection.execute(text("SET time_zone = :name"), {"name": query.timezone.key})
    except DBAPIError as error:
        if get_error_code(error) != MYSQL_UNKNOWN_TIMEZONE:
            raise
        return _run_mysql_with_offsets(connection, query)
    return _read_rows(connection, query.sql, query.get_bounds(naive=True))


def _run_mysql_with_offsets(connection: Connection, query: Query) -> pl.DataFrame:
    """Run `query` on a server whose time zone tables are empty, as they are by default.

    Its session can only have a fixed offset, and a period with a DST transition has two. If both give the
    same rows, those are right. If not, the query filters on a TIMESTAMP, for which UTC bounds are exact.
    """

    def read_with_offset(offset: timedelta, bounds_timezone: tzinfo | None = None) -> pl.DataFrame:
        session_timezone = timezone(offset)
        offset_text = f"{query.period.start.astimezone(session_timezone):%:z}"
        connection.execute(text("SET time_zone = :offset"), {"offset": offset_text})
        return _read_rows(
            connection, query.sql, query.get_bounds(bounds_timezone, naive=True), session_timezone
        )

    def hash_rows(frame: pl.DataFrame) -> set[int]:
        return set(map(hash, frame.iter_rows()))

    start_offset, end_offset = (bound.utcoffset() or timedelta() for bound in query.get_bounds().values())
    rows = read_with_offset(start_offset)
    if start_offset == end_offset:
        return rows
    start_hashes, end_hashes = hash_rows(rows), hash_rows(read_with_offset(end_offset))
    if start_hashes == end_hashes:
        return rows
    rows = read_with_offset(timedelta(), UTC)
    if start_hashes & end_hashes <= hash_rows(rows) <= start_hashes | end_hashes:
        return rows
    raise MissingTimezoneError(
        f"the query's result depends on the time zone {query.timezone.key}, which the server does not know; "
        "load its time zone tables with mariadb-tzinfo-to-sql or mysql_tzinfo_to_sql"
    )


def _run_mssql(connection: Connection, query: Query) -> pl.DataFrame:
    """Run `query` with naive bounds, since drivers drop an offset or mishandle it on `datetime`."""
    if connection.dialect.driver != "pymssql":
        _get_driver_connection(connection).timeout = query.timeout_seconds
    return _read_rows(connection, query.sql, query.get_bounds(naive=True))


def _run_oracle(connection: Connection, query: Query) -> pl.DataFrame:
    """Run `query` in the policy's session time zone, since the driver binds datetimes without offset."""
    _get_driver_connection(connection).call_timeout = query.timeout_seconds * 1000
    connection.exec_driver_sql(f"ALTER SESSION SET TIME_ZONE = '{query.timezone.key}'")
    return _read_rows(connection, query.sql, query.get_bounds(naive=True))


def get_error_code(error: BaseException) -> int | str | None:
    """Return the driver's code for `error`. Unlike its message, that cannot hold a URL or a cell value."""
    cause = getattr(error, "orig", None) or error
    if cause.args and isinstance(cause.args[0], int):
        return cause.args[0]
    return next(
        filter(None, (getattr(cause, name, None) for name in ("errno", "sqlstate", "sqlite_errorname"))), None
    )


QUERY_RUNNERS: dict[str, Callable[[Connection, Query], pl.DataFrame]] = {
    "postgresql": _run_postgresql,
    "sqlite": _run_sqlite,
    "mysql": _run_mysql,
    "mariadb": _run_mysql,
    "mssql": _run_mssql,
    "oracle": _run_oracle,
}
