"""Rows that arrive after their batch was evaluated."""

import sqlite3
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import polars as pl
import pytest

from governance.daemon import backfill
from governance.daemon.settings import load_settings
from governance.daemon.sources import directory as directory_source
from tests.daemon.helpers import WEBHOOK_SETTINGS, create_daemon, wait_until, write_settings, write_submission
from tests.helpers import simulate_cohort

SQL_SETTINGS = """
[devices.icu.sql]
url = { env = "SOURCE_URL" }
start = 2026-01-01
every = "day"
batch = "SELECT * FROM cases WHERE scored_at >= :start AND scored_at < :end"
"""
FILE_NAME = "scores-2026-01-01.csv"
# The first 120 rows are CLEAR, and all 1,020 are an ALARM.
CASES = pl.concat([simulate_cohort("early", rows=120), simulate_cohort("late", rows=900, sensitivity=0.4)])
TIMED_CASES = CASES.with_columns(scored_at=pl.lit("2026-01-01 08:00:00"))
HEAD = CASES[:120].write_csv()
TAIL = CASES[120:].write_csv(include_header=False)


def get_active_batches(workspace):
    """Return the row count and the latest alarm of each batch that was not replaced."""
    superseded = workspace.log.get_state("icu")["superseded"]
    entries = {entry["iteration"]: entry for entry in workspace.log.find(kind=("iteration", "labels"))}
    return [
        (entry["batch"]["summary"]["rows"], entry["alarm"])
        for iteration, entry in entries.items()
        if entry["batch"] and iteration not in superseded
    ]


@pytest.fixture
def drop_directory(timed_workspace, tmp_path, monkeypatch):
    """A drop directory. `run_cycle` runs a new daemon `idle_seconds` after the last write."""
    directory = tmp_path / "exports"
    directory.mkdir()

    def run_cycle(idle_seconds=61, every='every = "day"'):
        write_settings(
            timed_workspace, f'[devices.icu.folder]\npath = "{directory}"\nlabels = "outcomes*"\n{every}'
        )
        monkeypatch.setattr(
            directory_source, "time", SimpleNamespace(time=lambda: time.time() + idle_seconds)
        )
        daemon = create_daemon(timed_workspace)
        outcomes = [result.outcome for result in daemon.run_once()]
        assert not daemon.runner.errors
        return outcomes

    return SimpleNamespace(directory=directory, path=directory / FILE_NAME, run_cycle=run_cycle)


@pytest.fixture
def remote_writer(monkeypatch):
    """As on a network volume, where the kernel cannot detect a file's writers."""
    monkeypatch.setattr(directory_source, "is_open_for_writing", lambda path: None)


def test_the_daemon_process_waits_for_a_stalled_writer(icu, tmp_path, launch_daemon):
    directory = tmp_path / "exports"
    directory.mkdir()
    write_settings(icu, f'[devices.icu.folder]\npath = "{directory}"\nevery = "day"\nquiet_seconds = 1')
    with (directory / FILE_NAME).open("w") as writer:
        print(HEAD, end="", file=writer, flush=True)
        daemon = launch_daemon(icu.home)
        wait_until(lambda: daemon.read_events("started"))
        time.sleep(2.5)
        writer.write(TAIL)
    wait_until(lambda: not any(directory.iterdir()))
    assert get_active_batches(icu) == [(1020, "ALARM")] and len(daemon.read_events("accepted")) == 1


@pytest.mark.parametrize("every", ['every = "day"', ""])
def test_rows_from_an_undetected_writer_correct_their_batch(
    timed_workspace, drop_directory, remote_writer, every
):
    with drop_directory.path.open("w") as writer:
        print(HEAD, end="", file=writer, flush=True)
        assert drop_directory.run_cycle(every=every) == ["accepted"]
        assert get_active_batches(timed_workspace) == [(120, "CLEAR")]
        writer.write(TAIL)
    assert drop_directory.run_cycle(every=every) == ["accepted"]
    assert get_active_batches(timed_workspace) == [(1020, "ALARM")]
    assert [entry["event"] for entry in timed_workspace.log.find(kind="watchdog")] == ["late_rows"]
    assert drop_directory.run_cycle(8 * 86_400, every) == [] and not any(drop_directory.directory.iterdir())
    timed_workspace.replay("icu")


def test_a_file_that_was_refused_in_mid_row_is_accepted_once_complete(timed_workspace, drop_directory):
    with drop_directory.path.open("w") as writer:
        print(HEAD + TAIL[:10], end="", file=writer, flush=True)
        assert drop_directory.run_cycle() == []
        assert drop_directory.run_cycle(3601) == ["refused"]
        writer.write(TAIL[10:])
    assert drop_directory.run_cycle() == ["accepted"]
    assert get_active_batches(timed_workspace) == [(1020, "ALARM")] and not any(
        drop_directory.directory.iterdir()
    )


@pytest.mark.parametrize("text", [TAIL, CASES.reverse().write_csv()], ids=["appended", "exported again"])
def test_a_second_file_completes_its_period(timed_workspace, drop_directory, text):
    for content in (HEAD, text):
        drop_directory.path.write_text(content)
        assert drop_directory.run_cycle() == ["accepted"]
    assert get_active_batches(timed_workspace) == [(1020, "ALARM")]


@pytest.mark.parametrize(
    "cases", [CASES[1:], simulate_cohort("early", rows=600, seed=1)], ids=["fewer", "rescored"]
)
def test_a_second_file_that_would_discard_rows_is_refused_and_kept(timed_workspace, drop_directory, cases):
    drop_directory.path.write_text(HEAD)
    drop_directory.run_cycle()
    cases.write_csv(drop_directory.path)
    assert drop_directory.run_cycle() == ["refused"]
    assert get_active_batches(timed_workspace) == [(120, "CLEAR")]
    assert (timed_workspace.home / "refused" / FILE_NAME).read_text() == cases.write_csv()


def test_a_correction_keeps_late_labels_even_if_it_is_interrupted(
    timed_workspace, drop_directory, monkeypatch
):
    CASES[:120].drop("label").write_csv(drop_directory.path)
    CASES.select("id", "label").write_csv(drop_directory.directory / "outcomes.csv")
    drop_directory.run_cycle()
    CASES.drop("label").write_csv(drop_directory.path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("governance.services.late_rows.add_labels", lambda *_: sys.exit())
        drop_directory.run_cycle()
    assert get_active_batches(timed_workspace) == [(1020, "UNDETERMINED")]
    drop_directory.run_cycle()
    assert get_active_batches(timed_workspace) == [(1020, "ALARM")]


def test_a_retained_file_is_deleted_when_its_evidence_is_erased(
    timed_workspace, drop_directory, remote_writer
):
    drop_directory.path.write_text(HEAD)
    drop_directory.run_cycle()
    assert len(list(drop_directory.directory.rglob("*.csv"))) == 1
    timed_workspace.erase(
        timed_workspace.log.find_last(kind="iteration")["evidence"]["batch"]["sha256"], "Consent withdrawn."
    )
    assert drop_directory.run_cycle() == [] and not any(drop_directory.directory.iterdir())


def test_an_erased_file_that_is_resubmitted_is_not_archived(timed_workspace, drop_directory):
    drop_directory.path.write_text(HEAD)
    drop_directory.run_cycle()
    timed_workspace.erase(
        timed_workspace.log.find_last(kind="iteration")["evidence"]["batch"]["sha256"], "Consent withdrawn."
    )
    (drop_directory.directory / "scores-2026-01-02.csv").write_text(HEAD)
    write_submission(timed_workspace, "1", batch=CASES[:120], period="2026-01-03/2026-01-03")
    assert drop_directory.run_cycle() == ["refused", "refused"]
    assert list(timed_workspace.home.parent.rglob("*.csv")) == []


def test_an_inbox_submission_waits_for_a_file_that_is_still_open(timed_workspace):
    directory = write_submission(timed_workspace, "1", batch=CASES[:120])
    with (directory / "batch.csv").open("a") as writer:
        assert create_daemon(timed_workspace).run_once() == []
        writer.write(TAIL)
    create_daemon(timed_workspace).run_once()
    assert get_active_batches(timed_workspace) == [(1020, "ALARM")]


def run_days(workspace, clock, day_count):
    for _ in range(day_count):
        clock.advance(days=1)
        daemon = create_daemon(workspace)
        daemon.run_once()
        assert not daemon.runner.errors


def test_a_partly_loaded_sql_day_is_corrected_and_reported(timed_workspace, clock, insert_cases, webhook):
    insert_cases(TIMED_CASES[:120])
    write_settings(timed_workspace, SQL_SETTINGS + WEBHOOK_SETTINGS + 'events = ["alarm", "late_rows"]')
    run_days(timed_workspace, clock, 2)
    assert get_active_batches(timed_workspace) == [(120, "CLEAR")]
    for late_cases in (TIMED_CASES[120:1000], TIMED_CASES[1000:]):
        insert_cases(late_cases)
        run_days(timed_workspace, clock, 2)
    assert get_active_batches(timed_workspace) == [(1020, "ALARM")]
    assert webhook.list_titles() == ["icu: ALARM", "icu: Late rows"] * 2


def test_backfill_finds_rows_that_arrive_after_late_rows_days(timed_workspace, clock, insert_cases):
    insert_cases(TIMED_CASES[:120])
    write_settings(timed_workspace, SQL_SETTINGS + "late_rows_days = 1")
    run_days(timed_workspace, clock, 4)
    insert_cases(TIMED_CASES[120:])
    run_days(timed_workspace, clock, 2)
    assert get_active_batches(timed_workspace) == [(120, "CLEAR")]
    sql = load_settings(timed_workspace).devices["icu"].sql
    assert (
        len(
            list(backfill.backfill_from_sql(timed_workspace, "icu", sql, None, "2026-01-01/2026-01-01", None))
        )
        == 1
    )
    assert get_active_batches(timed_workspace) == [(1020, "ALARM")]


def test_late_sql_rows_are_reported_once_if_the_source_has_lost_others(
    timed_workspace, clock, insert_cases, tmp_path
):
    insert_cases(TIMED_CASES[:120])
    write_settings(timed_workspace, SQL_SETTINGS)
    run_days(timed_workspace, clock, 1)
    with closing(sqlite3.connect(tmp_path / "source.db")) as database, database:
        database.execute("DELETE FROM cases")
    insert_cases(TIMED_CASES[20:])
    run_days(timed_workspace, clock, 3)
    (cause,) = (
        entry["cause"]
        for entry in timed_workspace.log.find(kind="refusal")
        if entry["source"].startswith("late")
    )
    assert "900 late rows" in cause and "no longer has 20" in cause
    assert get_active_batches(timed_workspace) == [(120, "CLEAR")]


def test_the_source_does_not_undo_a_manual_correction(timed_workspace, clock, insert_cases):
    insert_cases(TIMED_CASES)
    write_settings(timed_workspace, SQL_SETTINGS)
    run_days(timed_workspace, clock, 1)
    timed_workspace.evaluate("icu", batch=TIMED_CASES[:120], period="2026-01-01/2026-01-01", correction=True)
    run_days(timed_workspace, clock, 2)
    assert get_active_batches(timed_workspace) == [(120, "CLEAR")]
