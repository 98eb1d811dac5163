import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import make_url, select
from sqlalchemy.exc import DBAPIError

from governance.audit.checkpoint import Checkpoint, read_key
from governance.audit.database import list_mutable_tables
from governance.audit.errors import AlteredEntryError
from governance.audit.log import Log
from governance.audit.mutable_tables import Delivery
from governance.audit.schema import entries
from governance.audit.verify import verify_log
from governance.errors import GovernanceError, RefusedError
from tests.audit.helpers import ACTOR, append_entries, connect_without_triggers, read_bodies, rewrite_log


def test_an_entry_is_returned_as_it_is_stored_and_signed(log):
    entry = log.append("note", {"text": "é"}, actor=ACTOR, device="a")
    assert entry == log.get(1) == json.loads(read_bodies(log)[1])
    assert list(entry) == [
        *["format", "seq", "time", "kind", "device", "actor", "software", "key"],
        "text",
        "states_sha256",
        "entry_signature",
    ]
    assert Checkpoint.read(log.checkpoint_file).size == 2


def test_a_repeated_key_returns_the_first_entry(log):
    first = log.append("note", {"n": 1}, actor=ACTOR, key="once")
    assert log.append("note", {"n": 2}, actor=ACTOR, key="once") == first == log.find_by_key("once")
    assert log.size == 2


def test_a_failed_transaction_keeps_neither_entries_nor_mutable_rows(log):
    with pytest.raises(ZeroDivisionError), log.transaction() as tx:
        tx.append("note", {"fired": ["floor"]}, actor=ACTOR)
        tx.connection.execute(Delivery.__table__.insert(), {"receiver": "mail", "seq": 1})
        assert tx.count(kind="note") == 1
        raise ZeroDivisionError
    assert verify_log(log).size == 1
    assert log.fetch_rows(select(Delivery.__table__)) == []


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a\0b", r"a\x00b"),
        ("\udc80", r"\udc80"),
        ("\\u0000\\\0", "\\u0000\\\\x00"),
        *((text, text) for text in ["'\"%s :x ?", "\b\t\n\x1f\x7f\u2028", "😀/", ""]),
    ],
)
def test_any_text_can_be_stored_found_and_verified(log, name, stored):
    payload = {"version": name, "fired": [name], "state": {name: name}}
    log.append("note", payload, actor={"name": name}, device=name, key=name)
    actual = log.find(device=name, version=name, rule=name, actor=name, pick=[("state", name)])
    assert actual == [{"seq": 1, "state": {stored: stored}}]
    assert log.find_by_key(name)["device"] == stored
    assert verify_log(log).size == 2


def test_unstorable_values_are_rejected(log):
    with pytest.raises(RefusedError, match="version is longer"):
        append_entries(log, version="v" * 5000)
    with pytest.raises(ValueError, match="JSON compliant"):
        append_entries(log, value=float("nan"))
    with pytest.raises(ValueError, match="sets"):
        append_entries(log, time="yesterday")
    assert log.size == 1


def test_threads_can_share_a_log(log):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: append_entries(log, 5), range(4)))
    assert verify_log(log).signed_size == 21


def test_a_late_writer_does_not_move_the_checkpoint_back(sqlite_log):
    stale_checkpoint = Checkpoint.read(sqlite_log.checkpoint_file)
    append_entries(sqlite_log)
    sqlite_log.publish_checkpoint(stale_checkpoint)
    assert Checkpoint.read(sqlite_log.checkpoint_file).size == 2


def test_opening_never_creates_a_log(tmp_path, url):
    with pytest.raises(GovernanceError, match="governance init"):
        Log.open(tmp_path / "typo", url)
    assert list(tmp_path.iterdir()) == []


def test_a_second_log_is_not_started_over_the_first(log, url):
    with pytest.raises(RefusedError, match="already"):
        Log.create(log.home, url)
    log.checkpoint_file.unlink()
    with pytest.raises(RefusedError, match="already"):
        Log.create(log.home, url)


def test_a_workspace_is_private_and_works_at_any_path(sqlite_log, tmp_path):
    private_paths = (sqlite_log.home, sqlite_log.key_file, sqlite_log.home / "audit.db")
    assert [path.stat().st_mode & 0o077 for path in private_paths] == [0, 0, 0]
    with closing(Log.open(shutil.copytree(sqlite_log.home, tmp_path / "a b?c#d%20é"))) as copy:
        append_entries(copy)
        assert (verify_log(copy).size, sqlite_log.size) == (2, 1)


def test_a_newer_format_is_refused(log, url):
    append_entries(log)
    first, last = read_bodies(log)
    origin = log.get(0)["origin"]
    root = rewrite_log(log, [first, last.replace('"format":2', '"format":3')])
    log.checkpoint_file.write_text(Checkpoint.sign(origin, 2, root, read_key(log.key_file)).note)
    for operation in (lambda: Log.open(log.home, url), lambda: append_entries(log)):
        with pytest.raises(GovernanceError, match=r"format 3.*Upgrade"):
            operation()


def test_nothing_is_decided_from_an_edited_entry(log):
    append_entries(log, 3)
    with connect_without_triggers(log) as connection:
        connection.exec_driver_sql(
            "UPDATE audit_entries SET body = replace(body, 'REJECT', 'APPROVE') WHERE seq = 2"
        )
    with pytest.raises(AlteredEntryError, match="entry 2"), log.transaction() as tx:
        tx.get_state("a")


def test_the_database_refuses_every_change_but_an_append(log):
    append_entries(log, 2)

    def build_insert(seq, time="2999", body_time=None, key="NULL", verb="INSERT"):
        body = json.dumps({"time": body_time or time})
        return f"{verb} INTO audit_entries (seq, time, key, body) VALUES ({seq}, '{time}', {key}, '{body}')"

    statements = [
        "UPDATE audit_entries SET body = '{}' WHERE seq = 1",
        "DELETE FROM audit_entries WHERE seq = 2",
        "DELETE FROM audit_entries",
        "UPDATE audit_fired_rules SET rule = 'other'",
        "DELETE FROM audit_fired_rules",
        "INSERT INTO audit_fired_rules VALUES ('late', 1, 'b')",
        *(build_insert(4), build_insert(-1), build_insert(3, time="2001"), build_insert(3, body_time="2001")),
        build_insert(1) + " ON CONFLICT (seq) DO UPDATE SET body = '{}'",
    ]
    if log.dialect == "sqlite":
        statements += [build_insert(1, verb="REPLACE"), build_insert(3, key="'key-1'", verb="REPLACE")]
    else:
        statements += ["TRUNCATE audit_entries", "TRUNCATE audit_fired_rules"]
        statements += ["SET LOCAL session_replication_role = replica; DELETE FROM audit_entries"]
    for statement in statements:
        with pytest.raises(DBAPIError, match="append-only"), log.engine.begin() as connection:
            connection.exec_driver_sql(statement)
    with log.engine.connect() as connection:
        assert connection.exec_driver_sql(build_insert(3)).rowcount == 1
    assert verify_log(log).size == 3


def test_sqlite_refuses_blob_writes(sqlite_log):
    with closing(sqlite3.connect(sqlite_log.home / "audit.db")) as connection:
        assert connection.blobopen("audit_entries", "body", 0, readonly=True).read(1) == b"{"
        with pytest.raises(sqlite3.OperationalError, match="for writing"):
            connection.blobopen("audit_entries", "body", 0)


def test_the_application_role_can_read_and_append_and_no_more(tmp_path, postgres_url):
    with closing(Log.create(tmp_path, postgres_url)) as owner:
        parsed_url = make_url(owner.role_instructions.rpartition("GOVERNANCE_DATABASE_URL=")[2])
        assert parsed_url.password is None and make_url(postgres_url).password not in owner.role_instructions
    with psycopg.connect(postgres_url) as connection:
        query = "SELECT rolpassword FROM pg_authid WHERE rolname = %s"
        assert connection.execute(query, [parsed_url.username]).fetchall() == [(None,)]
        connection.execute(f"ALTER ROLE {parsed_url.username} PASSWORD 'chosen'")
    with closing(Log.open(tmp_path, parsed_url.set(password="chosen").render_as_string(False))) as log:
        append_entries(log)
        with log.transaction() as tx:
            for table in list_mutable_tables():
                # A sequence would need a grant here, and setting after a restore.
                assert table.autoincrement_column is None
                tx.connection.execute(table.delete())
        assert verify_log(log).size == 2
        for statement in (
            "DELETE FROM audit_entries",
            "TRUNCATE audit_entries",
            "DROP TABLE audit_entries",
            "ALTER TABLE audit_entries DISABLE TRIGGER USER",
            "DROP FUNCTION audit_entries_change CASCADE",
        ):
            with (
                pytest.raises(DBAPIError, match=r"permission denied|must be owner"),
                log.engine.begin() as connection,
            ):
                connection.exec_driver_sql(statement)
        assert len(log.fetch_rows(select(entries.c.seq))) == 2


def test_an_owner_who_may_not_create_roles_gets_the_statements_to_request(tmp_path, postgres_url):
    parsed_url = make_url(postgres_url)
    with psycopg.connect(postgres_url) as connection:
        connection.execute(f"CREATE ROLE {parsed_url.database} LOGIN PASSWORD 'chosen'")
        connection.execute(f"ALTER DATABASE {parsed_url.database} OWNER TO {parsed_url.database}")
    owner_url = parsed_url.set(username=parsed_url.database, password="chosen").render_as_string(False)
    with closing(Log.create(tmp_path, owner_url)) as log:
        assert (
            "CREATE ROLE" in log.role_instructions
            and "GRANT SELECT, INSERT ON audit_entries" in log.role_instructions
        )
        assert verify_log(log).size == 1


def test_a_wrong_url_or_password_is_explained_without_the_password(tmp_path, postgres_url):
    wrong_url = make_url(postgres_url).set(password="hunter2").render_as_string(False)
    for url, cause in (
        (wrong_url, "authentication failed"),
        ("mysql://u:hunter2@/d", "must have the format"),
    ):
        with pytest.raises(GovernanceError, match=cause) as exception_info:
            Log.open(tmp_path, url)
        assert "hunter2" not in str(exception_info.value)
