import errno
import itertools
import multiprocessing
import os
import random
import time

import psycopg
import pytest
from sqlalchemy import event

from governance.audit.backup import create_backup
from governance.audit.log import Log
from governance.audit.verify import verify_log
from governance.errors import GovernanceError
from tests.audit.helpers import ACTOR, append_entries


def write_until_killed(home, url, receipt_path):
    """Increment a counter in two-entry transactions, and write each committed key to `receipt_path`."""
    log = Log.open(home, url)
    acknowledged_count = len(receipt_path.read_text().splitlines())
    with receipt_path.open("a", buffering=1) as file:
        for index in itertools.count(acknowledged_count):
            # A killed writer may have committed without a receipt, so its successor reuses the same key.
            key = f"{receipt_path.name}-{index}"
            with log.transaction() as tx:
                if not tx.find_by_key(key):
                    count = (tx.get_state("a") or {"count": 0})["count"] + 1
                    tx.append(
                        "first", {"state": {"count": count}, "fired": ["r"]}, actor=ACTOR, device="a", key=key
                    )
                    tx.append("second", {}, actor=ACTOR, device="a")
            file.write(key + "\n")


def test_eight_writers_under_kill_9_leave_no_fork_gap_duplicate_or_loss(log, url, tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(4)
    context.set_forkserver_preload([__name__, "psycopg", "sqlalchemy.dialects.postgresql"])
    receipt_paths = [tmp_path / f"writer{writer_index}" for writer_index in range(8)]

    def start_writer(writer_index):
        receipt_paths[writer_index].touch()
        writer = context.Process(target=write_until_killed, args=(log.home, url, receipt_paths[writer_index]))
        writer.start()
        return writer

    def kill_writer(writer):
        writer.kill()
        writer.join()
        return writer.exitcode

    writers = [start_writer(writer_index) for writer_index in range(8)]
    try:
        for round_index in range(32):
            size = log.size
            while log.size == size and all(writer.is_alive() for writer in writers):
                time.sleep(0.005)
            time.sleep(rng.random() / 50)
            # The most recent writer is the most likely to be inside a transaction.
            writer_index = int(log.find_last(kind="first")["key"][6]) if round_index % 2 else rng.randrange(8)
            assert kill_writer(writers[writer_index]) == -9
            writers[writer_index] = start_writer(writer_index)
        verify_log(log)
        assert create_backup(log, tmp_path / "backup").size % 2 == 1
    finally:
        exit_codes = [kill_writer(writer) for writer in writers]
    assert exit_codes == [-9] * 8
    with log.transaction() as tx:
        entries = tx.find(device="a")
    first_entries = entries[::2]
    assert [entry["kind"] for entry in entries] == ["first", "second"] * len(first_entries)
    assert [entry["state"]["count"] for entry in first_entries] == list(range(1, len(first_entries) + 1))
    keys = {entry["key"] for entry in first_entries}
    acknowledged = {key for path in receipt_paths for key in path.read_text().split()}
    assert acknowledged <= keys and len(acknowledged) + 8 >= len(keys) == len(first_entries) >= 32
    assert verify_log(log).signed_size == len(entries) + 1


def test_a_full_database_disk_gives_a_clear_error_and_no_half_entry(sqlite_log):
    log = sqlite_log

    def limit_page_count(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")

    event.listen(log.engine, "checkout", limit_page_count)
    with pytest.raises(GovernanceError, match="disk is full"), log.transaction() as tx:
        tx.append("small", {}, actor=ACTOR)
        tx.append("large", {"text": "x" * 100_000}, actor=ACTOR)
    event.remove(log.engine, "checkout", limit_page_count)
    log.close()
    assert verify_log(log).size == 1
    assert append_entries(log)["seq"] == 1


def test_a_full_workspace_disk_keeps_the_old_checkpoint_and_reports_the_recorded_entry(log, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(GovernanceError, match=r"entry 1 is recorded.*No space"),
    ):
        patch.setattr(os, "fsync", raise_disk_full)
        append_entries(log)
    assert (verify_log(log).size, verify_log(log).signed_size) == (2, 1)
    append_entries(log)
    assert verify_log(log).signed_size == 3


@pytest.mark.parametrize("appends_after", [0, 1])
def test_a_dropped_connection_gives_a_clear_error_and_no_half_entry(tmp_path, postgres_url, appends_after):
    log = Log.create(tmp_path, postgres_url)
    with pytest.raises(GovernanceError, match="connection was lost"), log.transaction() as tx:
        tx.append("first", {}, actor=ACTOR)
        backend_pid = tx.connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        with psycopg.connect(postgres_url) as other_connection:
            other_connection.execute("SELECT pg_terminate_backend(%s, 10000)", [backend_pid])
        for _ in range(appends_after):
            tx.append("second", {}, actor=ACTOR)
    assert append_entries(log)["seq"] == 1
    assert verify_log(log).size == 2
    log.close()
