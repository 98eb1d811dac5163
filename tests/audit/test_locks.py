"""Locking when a writer is slow or hung."""

import fcntl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from governance.audit import database
from governance.audit.errors import CheckpointError
from governance.audit.log import Log
from governance.audit.verify import verify_log
from governance.errors import GovernanceError
from tests.audit.helpers import ACTOR, append_entries, read_bodies, rewrite_log


def test_the_gate_answers_during_a_large_write_and_not_from_a_truncated_log(icu_on_each_database):
    workspace = icu_on_each_database
    with ThreadPoolExecutor(1) as pool, workspace.log.transaction() as tx:
        # More than SQLite's page cache holds.
        tx.append("note", {"text": "x" * 5_000_000}, actor=ACTOR)
        assert pool.submit(workspace.gate, "icu", "v0").result(timeout=30)
    rewrite_log(workspace.log, read_bodies(workspace.log)[:-1])
    with pytest.raises(CheckpointError, match="behind"):
        workspace.gate("icu", "v0")


def test_another_writer_acquires_the_lock_of_an_idle_one(tmp_path, postgres_url, monkeypatch):
    assert database.IDLE_TIMEOUT_SECONDS < database.LOCK_TIMEOUT_SECONDS <= 60
    with closing(Log.create(tmp_path, postgres_url)) as log, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(database, "IDLE_TIMEOUT_SECONDS", 2)
        with pytest.raises(GovernanceError, match="connection was lost"), log.transaction() as tx:
            monkeypatch.undo()
            tx.append("abandoned", {}, actor=ACTOR)
            assert pool.submit(append_entries, log).result()["seq"] == 1
        assert verify_log(log).size == 2 and not log.find(kind="abandoned")


def test_both_ends_of_a_connection_send_keepalives(tmp_path, postgres_url):
    with closing(Log.create(tmp_path, postgres_url)) as log, log.engine.connect() as connection:
        client_settings = connection.connection.driver_connection.info.get_parameters()
        for name, expected in (("keepalives_idle", "10"), ("keepalives_count", "3")):
            assert (
                connection.exec_driver_sql(f"SHOW tcp_{name}").scalar() == client_settings[name] == expected
            )


def test_a_writer_on_postgresql_takes_no_file_lock(tmp_path, postgres_url, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: pytest.fail("flock was called"))
    with closing(Log.create(tmp_path, postgres_url)) as log:
        append_entries(log)
        assert verify_log(log).signed_size == 2
