"""SQL sources, against real SQLite, PostgreSQL and MariaDB databases."""

import secrets
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import NullPool, create_engine

from governance import GovernanceError, RefusedError
from governance.ingest.readers.sql import check_url, fetch_rows, list_parameters
from governance.periods import parse_period
from tests.ingest.helpers import assert_arrays_equal, assert_refused
from tests.mariadb import LOADED_TIMEZONE

STOCKHOLM = "Europe/Stockholm"
MARCH, OCTOBER = "2026-03-01/2026-03-31", "2026-10-01/2026-10-31"
# Local times on both sides of each bound. The cases with ids 1 and 2 are in the period.
LOCAL_TIMES = {
    MARCH: [
        "2026-02-28 23:30",
        "2026-03-01 00:00",
        "2026-03-31 23:30",
        "2026-04-01 00:00",
        "2026-04-01 01:30",
    ],
    OCTOBER: ["2026-09-30 23:30", "2026-10-01 00:30", "2026-10-31 23:30", "2026-11-01 00:30"],
    "2026-07-01/2026-07-31": ["2026-06-30 23:30", "2026-07-01 00:30", "2026-07-31 23:30", "2026-08-01 00:30"],
}


def execute_statements(url, *statements):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def fetch_period(url, query, period=MARCH, timezone=STOCKHOLM, timeout=60):
    return fetch_rows(url, query, parse_period(period, ZoneInfo(timezone)), ZoneInfo(timezone), timeout)


def get_instants(period):
    return [datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(STOCKHOLM)) for text in LOCAL_TIMES[period]]


def create_cases(url, period, column_type, format_time):
    """Return the query for a new table of the period's `LOCAL_TIMES`."""
    table = f"cases_{secrets.token_hex(4)}"
    rows = ", ".join(
        f"({index}, 0.5, '{format_time(time)}')" for index, time in enumerate(get_instants(period))
    )
    execute_statements(
        url,
        f"CREATE TABLE {table} (id INT, score FLOAT, seen {column_type})",
        f"INSERT INTO {table} VALUES {rows}",
    )
    return f"SELECT * FROM {table} WHERE seen >= :start AND seen < :end"


def format_local(instant):
    return f"{instant:%Y-%m-%d %H:%M:%S}"


def format_utc(instant):
    return format_local(instant.astimezone(UTC))


@pytest.fixture
def assert_period_rows(parse_batch):
    def assert_period_rows(rows, period):
        batch = parse_batch(rows, time="seen", timezone=STOCKHOLM)
        assert (batch.ids.to_list(), batch.time_range) == ([1, 2], tuple(get_instants(period)[1:3]))

    return assert_period_rows


@pytest.mark.parametrize("period", LOCAL_TIMES)
@pytest.mark.parametrize("timezone", [STOCKHOLM, LOADED_TIMEZONE])
@pytest.mark.parametrize(
    ("column_type", "format_time"), [("TIMESTAMP", format_utc), ("DATETIME", format_local)]
)
def test_mariadb_bounds_keep_their_time_zone(
    mariadb_url, assert_period_rows, period, timezone, column_type, format_time
):
    query = create_cases(mariadb_url, period, column_type, format_time)
    assert_period_rows(fetch_period(mariadb_url, query, period, timezone), period)


def test_mariadb_without_time_zone_tables_fails_if_no_fixed_offset_is_correct(mariadb_url):
    query = create_cases(mariadb_url, MARCH, "TIMESTAMP", format_utc).replace("*", "id, CAST(seen AS CHAR)")
    with pytest.raises(GovernanceError, match="load its time zone tables"):
        fetch_period(mariadb_url, query)
    assert fetch_period(mariadb_url, query, timezone=LOADED_TIMEZONE)["id"].to_list() == ["1", "2"]


@pytest.mark.parametrize("period", LOCAL_TIMES)
@pytest.mark.parametrize(
    "format_time",
    [
        format_local,
        datetime.isoformat,
        lambda instant: f"{instant.astimezone(UTC):%Y-%m-%dT%H:%M:%S}.000Z",
        lambda instant: str(instant.astimezone(ZoneInfo("America/Los_Angeles"))),
    ],
)
def test_sqlite_text_compares_as_instants(tmp_path, assert_period_rows, period, format_time):
    url = f"sqlite:///{tmp_path}/source #1.db"
    assert_period_rows(fetch_period(url, create_cases(url, period, "DATETIME", format_time), period), period)


@pytest.mark.parametrize(("column_type", "format_time"), [("timestamptz", str), ("timestamp", format_local)])
def test_postgresql_casts_of_the_bounds_are_parameters(
    postgres_url, assert_period_rows, column_type, format_time
):
    query = create_cases(postgres_url, MARCH, column_type, format_time)
    query = query.replace(":start", ":start::date").replace(":end", ":end::timestamptz")
    assert list_parameters(query) == {"start", "end"}
    assert_period_rows(fetch_period(postgres_url, query), MARCH)


def test_postgresql_infinity_matters_only_in_the_time_column(postgres_url, parse_batch):
    columns = "0::numeric(38,10) AS id, 0.5 AS score, 'infinity'::timestamptz AS seen, '-infinity'::date"
    rows = fetch_period(postgres_url, f"SELECT {columns} WHERE :start < :end")
    assert parse_batch(rows).ids.to_list() == [0]
    with assert_refused("not a date", "seen", 1):
        parse_batch(rows, time="seen")


def test_mariadb_bits_binary_uuids_and_repeated_columns_are_read(mariadb_url, parse_batch):
    uuids = ["0b9d3c1e-52a7-4f60-9c3d-7e1f2a4b5c6d", "1b9d3c1e-52a7-4f60-9c3d-7e1f2a4b5c6d"]
    values = ", ".join(f"(x'{uuid.replace('-', '')}', 0.5, {bit})" for bit, uuid in enumerate(uuids))
    execute_statements(
        mariadb_url,
        "CREATE TABLE bits (id BINARY(16), score DECIMAL(9, 4), label BIT(1))",
        f"INSERT INTO bits VALUES {values}",
    )
    batch = parse_batch(fetch_period(mariadb_url, "SELECT bits.*, id FROM bits WHERE :start < :end"))
    assert batch.ids.to_list() == uuids
    assert_arrays_equal(batch.cases.label, [0, 1])


def test_mariadb_queries_are_read_only_and_time_out(mariadb_url):
    query = create_cases(mariadb_url, MARCH, "DATETIME", format_local)
    with pytest.raises(GovernanceError, match=r"the query failed \(OperationalError, 1792\)"):
        fetch_period(mariadb_url, query.replace("SELECT *", "DELETE"))
    with pytest.raises(GovernanceError, match=r"the query failed \(OperationalError, 1969\)"):
        fetch_period(mariadb_url, f"{query} AND SLEEP(30) = 0", timeout=1)


def test_a_sqlite_period_query_can_use_an_index(tmp_path):
    query = create_cases(url := f"sqlite:///{tmp_path}/source.db", MARCH, "TEXT", format_local)
    execute_statements(url, f"CREATE INDEX by_time ON {query.split()[3]} (seen)")
    assert (
        "USING INDEX by_time (seen>? AND seen<?)"
        in fetch_period(url, f"EXPLAIN QUERY PLAN {query}")["detail"][0]
    )


def test_a_sqlite_query_times_out(tmp_path):
    execute_statements(url := f"sqlite:///{tmp_path}/source.db", "CREATE TABLE cases (id)")
    unbounded_query = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i), :start, :end FROM n"
    )
    with pytest.raises(GovernanceError, match="SQLITE_INTERRUPT"):
        fetch_period(url, unbounded_query, timeout=1)


@pytest.mark.parametrize("url", ["sqlite:///{}/typo.db", "sqlite:///file:{}/typo.db?uri=true"])
def test_a_mistyped_sqlite_path_creates_no_database(tmp_path, url):
    with pytest.raises(GovernanceError, match=r"cannot be reached.*SQLITE_CANTOPEN"):
        fetch_period(url.format(tmp_path), "SELECT :start, :end")
    assert list(tmp_path.iterdir()) == []


def test_a_missing_dialect_is_named_without_the_password():
    with pytest.raises(RefusedError, match="no SQLAlchemy dialect named 'snowflake' is installed") as excinfo:
        check_url("snowflake://owner:s3cret@127.0.0.1/source")
    assert "s3cret" not in str(excinfo.value)
