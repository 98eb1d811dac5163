"""Idempotency keys and state file names are stored data. Each literal here was computed by release 0.1.0."""

import json

import polars as pl
import pytest

from governance import Workspace
from governance.daemon import backfill
from governance.daemon.settings import load_settings
from tests.daemon.helpers import (
    WEBHOOK_SETTINGS,
    create_daemon,
    register_device,
    write_settings,
    write_submission,
)
from tests.helpers import simulate_candidate, simulate_cohort

SQL_SETTINGS = """
[devices.icu]
batch_overdue_days = 1
labels_overdue_days = 1
[devices.icu.sql]
url = { env = "SOURCE_URL" }
start = 2026-01-01
every = "day"
batch = '''SELECT id, score, site, heart_rate, lactate, creatinine, scored_at FROM cases
WHERE scored_at >= :start AND scored_at < :end'''
labels = "SELECT id, label FROM cases WHERE outcome_at >= :start AND outcome_at < :end"
labels_after_days = [0]
"""
PSUR_SETTINGS = '[devices.icu.psur]\nstart = 2026-01-01\nevery = "month"\nfolder = "psurs"'


def get_key_prefixes(workspace, kind, field):
    return {entry[field]: entry["key"][:16] for entry in workspace.log.find(kind=kind)}


def list_state_files(workspace, suffix):
    return sorted(path.name for path in workspace.home.glob(f"daemon/*{suffix}"))


def create_cases(name, outcome_at):
    return simulate_cohort(name).with_columns(
        scored_at=pl.lit("2026-01-01 08:00:00"), outcome_at=pl.lit(outcome_at)
    )


def test_keys_of_sql_tasks_and_data_watchdogs_are_unchanged(timed_workspace, clock, insert_cases):
    insert_cases(create_cases("a", outcome_at="2027-01-01 08:00:00"))
    write_settings(timed_workspace, SQL_SETTINGS)
    for _ in range(3):
        clock.advance(days=1, seconds=1)
        create_daemon(timed_workspace).run_once()
    assert get_key_prefixes(timed_workspace, "refusal", "source") == {
        "labels 2026-01-01/2026-01-01 after 0 days (iteration 0)": "998c51e86a158e97",
        "batch 2026-01-02/2026-01-02": "7f9a2ef11a4b713e",
        "batch 2026-01-03/2026-01-03": "08755462692e6489",
    }
    assert get_key_prefixes(timed_workspace, "watchdog", "watch") == {
        "batch": "d81048e18c69b9fc",
        "labels": "f3d31bfbd4a10a08",
    }

    insert_cases(create_cases("a", outcome_at="2026-01-01 09:00:00").with_columns(scored_at=None))
    clock.advance(days=1)
    create_daemon(timed_workspace).run_once()
    assert get_key_prefixes(timed_workspace, "labels_query", "for_iteration") == {0: "4e40d5dc43958134"}

    sql = load_settings(timed_workspace).devices["icu"].sql
    list(backfill.backfill_from_sql(timed_workspace, "icu", sql, None, "2025-01-01/2025-01-01", None))
    assert timed_workspace.log.find_last(kind="refusal")["key"][:16] == "a3dbde4cffd7a3ca"


def test_keys_of_a_psur_are_unchanged(timed_workspace, clock):
    write_settings(timed_workspace, PSUR_SETTINGS)
    (timed_workspace.home / "psurs/icu-psur-2026-01-01_2026-01-31.pdf").mkdir(parents=True)
    clock.advance(days=32)
    create_daemon(timed_workspace).run_once()
    (timed_workspace.home / "psurs/icu-psur-2026-01-01_2026-01-31.pdf").rmdir()
    clock.advance(days=1)
    create_daemon(timed_workspace).run_once()
    assert get_key_prefixes(timed_workspace, ("refusal", "report", "report_filed"), "kind") == {
        "refusal": "0f863fdd8e1b645c",
        "report": "884e66b4bd97af3e",
        "report_filed": "d3d0f33685b3bae5",
    }


def test_keys_of_overdue_actions_are_unchanged(timed_workspace, clock, tmp_path):
    register_device(
        timed_workspace, tmp_path, "ward", extra="[deadlines]\nreview = 2\nconditions = 4\ncapa = 6"
    )
    shifted_cases = simulate_cohort("a", shift=2, sensitivity=0.5)
    timed_workspace.evaluate("ward", candidate=simulate_candidate(seed=1), version="v1", batch=shifted_cases)
    timed_workspace.evaluate("ward", candidate=simulate_candidate(0.7), version="v2")
    clock.advance(days=8)
    create_daemon(timed_workspace).run_once()
    assert get_key_prefixes(timed_workspace, "watchdog", "watch") == {
        "review": "a29f4c9c13d7c22f",
        "capa": "d853337a01217503",
        "conditions": "97e0542dcbc58200",
    }


def test_state_files_of_a_failing_job_are_unchanged(timed_workspace, clock, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    create_daemon(timed_workspace).run_once()
    write_submission(timed_workspace, "1", batch=simulate_cohort("a"))
    (timed_workspace.home / "checkpoint").rename(timed_workspace.home / "elsewhere")
    clock.advance(minutes=1)
    create_daemon(timed_workspace).run_once()
    states = {path.name: path.read_text().strip() for path in timed_workspace.home.glob("daemon/*.job")}
    job_state = json.loads(states["4195f14162dbf1c97f6a01abff76a2e2.job"])
    assert job_state.pop("error")
    assert job_state == {
        "job": "inbox/icu",
        "subject": "1",
        "attempts": 1,
        "since": "2026-01-01T12:01:00.000000Z",
        "tried": "2026-01-01T12:01:00.000000Z",
        "retry": "2026-01-01T12:01:02.000000Z",
        "integrity": True,
        "unfinished": False,
    }
    finding = json.loads((timed_workspace.home / "daemon/verification.unlogged").read_text())
    assert list(finding) == ["key", "device", "event", "watch", "message", "iterations"]
    assert finding["key"][:16] == "46bc762eaaf6616e"
    assert list_state_files(timed_workspace, ".told") == ["d5db9ed472f6c119b935b22f8a96ec06.told"]


def test_the_crash_count_file_is_named_after_the_request_key(
    timed_workspace, clock, insert_cases, monkeypatch
):
    insert_cases(create_cases("a", outcome_at="2027-01-01 08:00:00"))
    write_settings(timed_workspace, SQL_SETTINGS)
    clock.advance(days=1)
    file_names = []

    def list_files_and_exit(*_, **__):
        file_names.extend(list_state_files(timed_workspace, ".tries"))
        raise SystemExit

    monkeypatch.setattr(Workspace, "evaluate", list_files_and_exit)
    with pytest.raises(SystemExit):
        create_daemon(timed_workspace).run_once()
    assert file_names == ["32d3d8aa7678099a6503210c93bb303d7ba80b7aa35c1d301fbe47e16be2a4dc.tries"]
