import json
import os
import shutil
import signal
import subprocess
import sys

import polars as pl
import pytest

from governance import GovernanceError, Workspace
from governance.daemon import inbox, submissions
from governance.daemon.inbox import drain
from tests.daemon.helpers import (
    WEBHOOK_SETTINGS,
    create_daemon,
    create_environment,
    list_periods,
    register_device,
    write_settings,
    write_submission,
)
from tests.helpers import (
    assert_figures,
    assert_iteration,
    run_command,
    run_json_command,
    simulate_candidate,
    simulate_cohort,
)

JANUARY, FEBRUARY = "2026-01-01/2026-01-31", "2026-02-01/2026-02-28"


def list_file_names(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if not path.is_dir())


def test_the_sepsis_case_through_the_inbox_gives_the_expected_record(empty, shared):
    case_directory = shared / "cases/sepsis"
    empty.register(case_directory / "policy.toml", golden=case_directory / "golden.csv")
    for directory in case_directory.glob("0*"):
        shutil.copytree(directory, empty.home / "inbox" / directory.name)
    write_submission(
        empty, "08", "sepsis", labels=pl.read_csv(case_directory / "late-labels-06.csv", infer_schema=False)
    )

    exit_code, result = run_json_command(empty.home, "daemon", "--once")

    assert (exit_code, result["failed"]) == (0, {})
    assert [submission["name"] for submission in result["taken"]] == [f"0{number}" for number in range(9)]
    expected_entries = json.loads((case_directory / "expected.json").read_text())
    for entry, expected_entry in zip(empty.log.find(kind="iteration"), expected_entries, strict=True):
        assert_iteration(entry, expected_entry)
    label_entry = empty.log.find_last(kind="labels")
    assert (label_entry["iteration"], label_entry["alarm"]) == (6, "CLEAR")
    assert_figures(
        label_entry["figures"], json.loads((case_directory / "late-labels-06.expected.json").read_text())
    )
    assert list_file_names(empty.home / "inbox") == []
    assert run_json_command(empty.home, "daemon", "--once") == (0, {"taken": [], "failed": {}})


def test_a_refused_directory_is_archived_intact_and_blocks_no_other(icu):
    invalid_cases = simulate_cohort("a").with_columns(score=pl.lit("Jane Doe"))
    directory = write_submission(icu, "1", batch=invalid_cases, period=JANUARY)
    original_contents = {name: (directory / name).read_bytes() for name in list_file_names(directory)}
    write_submission(icu, "2", batch=simulate_cohort("b"), period=FEBRUARY)

    process = run_command(icu.home, "daemon", "--once")

    assert process.returncode == 0 and list_periods(icu) == [FEBRUARY]
    assert {
        name: (icu.home / "refused/1" / name).read_bytes() for name in original_contents
    } == original_contents
    assert "Jane Doe" in (icu.home / "refused/1.reason.txt").read_text()
    (refusal,) = icu.log.find(kind="refusal")
    assert (refusal["source"], refusal["column"], refusal["row"]) == ("1", "score", 2)
    assert "Jane" not in process.stdout + process.stderr + json.dumps(refusal)


def test_a_name_that_is_refused_twice_keeps_both_directories(icu):
    for _ in range(2):
        write_submission(icu, "x", batch="missing.csv")
        drain(icu)
    assert list_file_names(icu.home / "refused") == [
        "x.2.reason.txt",
        "x.2/submission.toml",
        "x.reason.txt",
        "x/submission.toml",
    ]
    assert icu.log.count(kind="refusal") == 2


@pytest.mark.parametrize(
    "escape_method", ["parent", "absolute", "link", "linked directory", "linked submission"]
)
def test_a_submission_cannot_reference_paths_outside_its_directory(icu, tmp_path, escape_method):
    external_directory = tmp_path / "outside"
    external_directory.mkdir()
    simulate_cohort("a").write_csv(external_directory / "batch.csv")
    paths = {"parent": "../../../outside/batch.csv", "absolute": str(external_directory / "batch.csv")}
    directory = write_submission(
        icu, "1", batch=(paths | {"linked directory": "data/batch.csv"}).get(escape_method, "batch.csv")
    )
    (directory / "batch.csv").symlink_to(external_directory / "batch.csv")
    (directory / "data").symlink_to(external_directory)
    if escape_method == "linked submission":
        (directory / "submission.toml").rename(external_directory / "submission.toml")
        shutil.rmtree(directory)
        directory.symlink_to(external_directory)

    assert [result.outcome for result in drain(icu)] == ["refused"]
    assert list_periods(icu) == [] and (external_directory / "batch.csv").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "device: is missing"),
        ("device = ", "not valid TOML"),
        ('device = "icu"\nbacth = "b.csv"', "did you mean 'batch'"),
        ('device = "icu"', "nothing to evaluate"),
        ('device = "icv"', "did you mean 'icu'"),
        ('device = "icu"\nbatch = "b\\u0000"', "invalid file name"),
        ('device = "icu"\nbatch = "pipe"', "is not a file"),
        ('device = "icu"\niteration = 1', "requires `labels`"),
        ('device = "icu"\nlabels = "a"\nbatch = "b"', "batch in a separate directory"),
    ],
)
def test_an_invalid_manifest_is_refused_with_its_cause(icu, text, cause):
    directory = write_submission(icu, "1")
    (directory / "submission.toml").write_text(text)
    os.mkfifo(directory / "pipe")
    (result,) = drain(icu)
    assert cause in result.reason and icu.log.count(kind="refusal") == 1


def test_only_files_that_were_stored_are_deleted(icu):
    directory = write_submission(
        icu, "1", batch=simulate_cohort("a"), candidate=simulate_candidate(seed=1), version="v1"
    )
    (directory / "notes.txt").write_text("not evidence")
    drain(icu)
    assert list_file_names(icu.home / "accepted") == ["1/notes.txt", "1/submission.toml"]
    assert icu.audit.verify().evidence_files == 4


def test_resubmitting_erased_data_leaves_no_copy(icu):
    write_submission(icu, "1", batch=simulate_cohort("a"))
    drain(icu)
    icu.erase(icu.log.find_last(kind="iteration")["evidence"]["batch"]["sha256"], "On request.")
    write_submission(icu, "2", batch=simulate_cohort("a"))
    assert drain(icu)[0].entries[0].repeated
    assert not list(icu.home.rglob("*.csv"))


def test_directories_that_are_incomplete_or_still_changing_are_skipped(icu, monkeypatch):
    (write_submission(icu, "1", batch=simulate_cohort("a")) / "submission.toml").unlink()
    growing_path = write_submission(icu, "2", batch=simulate_cohort("b")) / "batch.csv"
    write_submission(icu, "3", batch=simulate_cohort("c"))
    original_sleep = inbox.time.sleep
    monkeypatch.setattr(inbox, "INVALID_QUIET_SECONDS", 3600)
    monkeypatch.setattr(inbox.time, "sleep", lambda _: (original_sleep(0.05), growing_path.touch()))
    assert drain(icu) == []
    monkeypatch.setattr(inbox.time, "sleep", original_sleep)
    assert [result.name for result in drain(icu)] == ["2", "3"]


def test_a_log_that_does_not_verify_leaves_every_submission_in_place(icu):
    write_submission(icu, "1", batch=simulate_cohort("a"), period=JANUARY)
    write_submission(icu, "2", batch="missing.csv")
    (icu.home / "checkpoint").rename(icu.home / "elsewhere")
    exit_code, result = run_json_command(icu.home, "daemon", "--once")
    assert exit_code == 1 and list(result["failed"]) == ["inbox/icu"]
    assert [directory.name for directory in inbox.list_pending_submissions(icu.home)] == ["1", "2"]

    (icu.home / "elsewhere").rename(icu.home / "checkpoint")
    assert [result.outcome for result in drain(icu)] == ["accepted", "refused"]


def test_a_submission_that_crashes_backs_off_and_blocks_only_its_own_device(
    timed_workspace, clock, tmp_path, monkeypatch
):
    register_device(timed_workspace, tmp_path, "ward")
    write_submission(timed_workspace, "1", batch=simulate_cohort("a"), period=JANUARY)
    write_submission(timed_workspace, "2", batch=simulate_cohort("b"), period=FEBRUARY)
    write_submission(timed_workspace, "3", "ward", batch=simulate_cohort("c"), period=JANUARY)
    evaluate = Workspace.evaluate
    attempt_times = []

    def evaluate_or_raise(self, device, **arguments):
        if (device, arguments["period"]) == ("icu", JANUARY):
            attempt_times.append(clock.now)
            raise ValueError("Jane Doe")
        return evaluate(self, device, **arguments)

    daemon = create_daemon(timed_workspace)
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "evaluate", evaluate_or_raise)
        for _ in range(60):
            daemon.run_once()
            clock.advance(seconds=5)
    assert (list_periods(timed_workspace), list_periods(timed_workspace, "ward")) == ([], [JANUARY])
    assert 5 < len(attempt_times) < 10
    (finding,) = timed_workspace.log.find(kind="watchdog")
    assert finding["device"] == "icu" and "ValueError" in finding["message"]
    assert "Jane" not in finding["message"]

    clock.advance(minutes=15)
    daemon.run_once()
    assert list_periods(timed_workspace) == [JANUARY, FEBRUARY] and daemon.runner.list_failures() == []


CRASH_SCRIPT = """
import os, signal, sys
from datetime import datetime
from governance import Workspace
from governance.daemon.inbox import drain

evaluate = Workspace.evaluate

def evaluate_or_crash(self, device, **arguments):
    if arguments["batch"].parent.name == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return evaluate(self, device, **arguments)

Workspace.evaluate = evaluate_or_crash
workspace = Workspace()
workspace.log.clock = lambda: datetime.fromisoformat(sys.argv[1])
drain(workspace)
"""


def run_crashing_process(workspace, clock):
    clock.advance(minutes=1)
    command = [sys.executable, "-c", CRASH_SCRIPT, clock.now.isoformat()]
    assert subprocess.run(command, env=create_environment(workspace.home)).returncode == -signal.SIGKILL


def test_a_submission_that_repeatedly_crashes_the_process_is_refused_and_reported(
    timed_workspace, clock, tmp_path, webhook
):
    register_device(timed_workspace, tmp_path, "ward")
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    create_daemon(timed_workspace).run_once()
    write_submission(timed_workspace, "1", batch=simulate_cohort("a"), period=JANUARY)
    write_submission(timed_workspace, "2", batch=simulate_cohort("b"), period=FEBRUARY)
    write_submission(timed_workspace, "3", "ward", batch=simulate_cohort("c"), period=JANUARY)
    for _ in range(submissions.MAX_CRASH_COUNT):
        run_crashing_process(timed_workspace, clock)
    with pytest.raises(GovernanceError, match="terminated while this job"):
        drain(timed_workspace)
    assert (list_periods(timed_workspace), list_periods(timed_workspace, "ward")) == ([], [JANUARY])

    clock.advance(minutes=1)
    assert [result.outcome for result in create_daemon(timed_workspace).run_once()] == ["refused", "accepted"]
    assert (
        webhook.list_titles() == ["icu: Refused"] and "crashed 5 times" in webhook.notifications[0]["message"]
    )

    (timed_workspace.home / "refused/1").rename(timed_workspace.home / "inbox/1")
    run_crashing_process(timed_workspace, clock)
    assert [result.outcome for result in drain(timed_workspace)] == ["accepted"]
    assert not list(timed_workspace.home.glob("daemon/*.tries"))


def test_a_stale_inbox_item_without_a_manifest_is_reported_once(timed_workspace, monkeypatch):
    directory = write_submission(timed_workspace, "1", batch=simulate_cohort("a"))
    (directory / "submission.toml").rename(directory / "submission.toml.txt")
    (timed_workspace.home / "inbox/.hidden").touch()
    create_daemon(timed_workspace).run_once()
    assert timed_workspace.log.count(kind="watchdog") == 0
    monkeypatch.setattr(inbox, "STALE_SECONDS", 0)
    for _ in range(2):
        create_daemon(timed_workspace).run_once()
    (finding,) = timed_workspace.log.find(kind="watchdog")
    assert finding["message"].startswith("inbox/1 ") and directory.exists()


@pytest.mark.parametrize("function_name", ["archive_accepted", "_find_unused_path"])
def test_a_crash_after_recording_records_nothing_twice_and_leaves_no_copy(icu, monkeypatch, function_name):
    def raise_system_exit(*_):
        raise SystemExit

    for name, batch in (("1", simulate_cohort("a")), ("2", simulate_cohort("b").drop("score"))):
        write_submission(icu, name, batch=batch)
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(submissions, function_name, raise_system_exit)
            patch.setattr(submissions, "write_atomically", raise_system_exit)
            drain(icu)
        drain(icu)
    assert (len(list_periods(icu)), icu.log.count(kind="refusal")) == (1, 1)
    assert list_file_names(icu.home / "inbox") == [] and list_file_names(icu.home / "accepted") == [
        "1/submission.toml"
    ]
