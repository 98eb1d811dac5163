"""Backups beside a working daemon, and backups and restores that are killed."""

import shutil

import pytest

from governance import Workspace
from governance.audit import mirror
from governance.audit.backup import RESTORE_MARKER, restore_backup
from governance.audit.log import Log
from governance.daemon import inbox
from governance.errors import RefusedError
from tests.crashes import run_until_killed
from tests.daemon.helpers import list_periods, write_submission
from tests.helpers import simulate_cohort

PERIODS = {"jan": "2026-01-01/2026-01-31", "feb": "2026-02-01/2026-02-28"}


def drain_during_first_call(monkeypatch, workspace, owner, attribute, is_trigger):
    original, results = getattr(owner, attribute), []

    def drain_then_call(*arguments):
        if is_trigger(*arguments):
            monkeypatch.setattr(owner, attribute, original)
            results.extend(inbox.drain(workspace))
        return original(*arguments)

    monkeypatch.setattr(owner, attribute, drain_then_call)
    return results


@pytest.mark.parametrize("stage", ["while a submission is copied", "after the snapshot"])
def test_a_submission_processed_during_a_backup_is_restored_once(
    icu_on_each_database, tmp_path, monkeypatch, stage
):
    workspace = icu_on_each_database
    monkeypatch.setattr(inbox, "QUIET_SECONDS", 0)
    for name, period in PERIODS.items():
        write_submission(workspace, name, batch=simulate_cohort(name), period=period)
    if stage == "after the snapshot":
        hook = Log, "create_storage", lambda log: True
    else:
        hook = mirror, "write_atomically", lambda path: path.name == "submission.toml"
    results = drain_during_first_call(monkeypatch, workspace, *hook)
    workspace.audit.backup(tmp_path / "backup")
    assert [result.outcome for result in results] == ["accepted"] * 2

    restore_backup(tmp_path / "backup", tmp_path / "restored")
    with Workspace(tmp_path / "restored") as restored:
        inbox.drain(restored)
        assert list_periods(restored) == list_periods(workspace)
        assert not restored.log.count(kind="refusal")
        assert not list((restored.home / "inbox").iterdir())


def test_a_killed_backup_leaves_no_key_and_the_next_backup_deletes_its_draft(icu, tmp_path):
    (parent := tmp_path / "backups").mkdir()
    run_until_killed(icu.home, "governance.audit.log:Log.publish_checkpoint", "backup", parent / "first")
    (draft,) = parent.iterdir()
    assert draft.name.startswith("incomplete-") and not list(draft.rglob("signing.key*"))
    icu.audit.backup(parent / "second")
    assert [path.name for path in parent.iterdir()] == ["second"]
    assert (parent / "second/signing.key").read_bytes() == icu.log.key_file.read_bytes()


@pytest.mark.parametrize(
    "function_name",
    [
        "shutil.copyfileobj",
        "governance.audit.transaction:Transaction.store",
        "governance.audit.log:Log.publish_checkpoint",
    ],
)
def test_a_killed_restore_can_be_run_again(icu, tmp_path, database_url, function_name):
    backup, home = tmp_path / "backup", tmp_path / "restored"
    expected = icu.audit.backup(backup)
    run_until_killed(home, function_name, "restore", backup, database_url=database_url)
    actual, advice = restore_backup(backup, home, database_url)
    assert (actual.root, actual.evidence_files) == (expected.root, 2)
    assert bool(advice) == bool(database_url)
    assert not (home / RESTORE_MARKER).exists() and not list(home.rglob(".draft-*"))
    with Workspace(home, database_url=database_url) as restored:
        assert restored.evaluate("icu", batch=simulate_cohort("jan")).alarm == "CLEAR"


def test_a_restore_marker_does_not_allow_overwriting_a_workspace_in_use(icu, tmp_path):
    icu.audit.backup(tmp_path / "backup")
    shutil.copytree(tmp_path / "backup", home := tmp_path / "restored")
    (home / RESTORE_MARKER).touch()
    with Workspace(home) as restored:
        restored.evaluate("icu", batch=simulate_cohort("jan"))
        with pytest.raises(RefusedError, match="already exists"):
            restore_backup(tmp_path / "backup", home)
        assert restored.audit.verify().evidence_files == 3
