"""Erasures that are killed or undone, lost evidence, and read-only workspaces."""

import errno
import os
from pathlib import Path

import pytest

from governance import Workspace
from governance.audit.backup import restore_backup
from governance.audit.errors import IntegrityError
from governance.errors import NotFoundError, RefusedError
from tests.crashes import run_until_killed
from tests.helpers import run_command, simulate_candidate, simulate_cohort, write_policy

REASON = "A patient asked."


@pytest.mark.parametrize(
    ("function_name", "is_still_stored"),
    [("EvidenceStore.erase", True), ("EvidenceStore.delete_derived", False)],
)
def test_a_killed_erasure_is_reported_as_incomplete_and_can_be_run_again(
    icu_on_each_database, database_url, function_name, is_still_stored
):
    workspace = icu_on_each_database
    sha256 = workspace.evaluate("icu", batch=simulate_cohort("jan")).evidence["batch"].sha256
    arguments = "audit", "erase", sha256, "--reason", REASON
    function_name = f"governance.evidence.store:{function_name}"
    run_until_killed(workspace.home, function_name, *arguments, database_url=database_url)
    assert workspace.store.exists(sha256) == is_still_stored
    assert not workspace.log.count(kind="erasure")
    (warning,) = workspace.status("icu").evidence_warnings
    assert f"incomplete. Run: governance audit erase {sha256[:12]}" in warning
    workspace.audit.verify()

    assert workspace.erase(sha256[:12], REASON)["erased"] == sha256
    assert not list((workspace.home / "evidence").rglob(f"*{sha256[:32]}*"))
    assert not workspace.status("icu").evidence_warnings


def test_an_erased_file_is_not_stored_again(icu_on_each_database, tmp_path):
    workspace, batch = icu_on_each_database, simulate_cohort("jan")
    labels = simulate_cohort("feb").select("id", "label")
    workspace.evaluate("icu", batch=simulate_cohort("feb").drop("label"))
    hashes = [
        workspace.evaluate("icu", batch=batch).evidence["batch"].sha256,
        workspace.labels("icu", labels)[0].evidence["labels"].sha256,
    ]
    for sha256 in hashes:
        workspace.erase(sha256, REASON)
    expected_hashes = workspace.store.list_hashes()
    for submit in (
        lambda: workspace.evaluate("icu", batch=batch, candidate=simulate_candidate(seed=1), retest="Again."),
        lambda: workspace.evaluate("icu", batch=batch, period="2026-01-01/2026-01-31", correction=True),
        lambda: workspace.labels("icu", labels),
        lambda: workspace.register(write_policy(tmp_path), golden=batch, scores={"v0": batch}, reason="New."),
    ):
        with pytest.raises(RefusedError, match=r"was erased \(audit entry \d+\)"):
            submit()
    assert workspace.store.list_hashes() == expected_hashes
    assert not [
        path for path in (workspace.home / "evidence/derived").iterdir() if hashes[0][:32] in path.name
    ]


def test_status_says_that_an_erasure_blocks_evaluation_until_a_new_golden_set(icu, tmp_path):
    entry = icu.log.find_last(kind="iteration")
    icu.erase(entry["evidence"]["candidate"]["sha256"], REASON)
    status = icu.status("icu")
    assert not status.evaluation_blocked and "scores of v0 were erased" in status.evidence_warnings[0]
    icu.erase(entry["golden_sha256"], REASON)
    assert icu.fleet()[0].evaluation_blocked
    assert "Evaluation is blocked: the golden set was erased" in run_command(icu.home, "status").stdout

    new_files = {"golden": simulate_cohort("golden")[1:], "scores": {"v0": simulate_candidate()[1:]}}
    icu.register(write_policy(tmp_path), **new_files, reason="Without one patient.")
    assert not icu.status("icu").evidence_warnings
    assert icu.evaluate("icu", batch=simulate_cohort("jan")).alarm == "CLEAR"


def test_backups_work_again_once_lost_evidence_is_recorded(icu_on_each_database, tmp_path):
    workspace = icu_on_each_database
    missing, damaged = (
        workspace.evaluate("icu", batch=simulate_cohort(name)).evidence["batch"] for name in "ab"
    )
    with pytest.raises(NotFoundError):
        workspace.record_loss("Nothing is lost.", missing.sha256)
    for file in (missing, damaged):
        workspace.store.get_path(file.sha256).unlink()
    workspace.store.get_path(damaged.sha256).write_bytes(b"damaged")
    with pytest.raises(IntegrityError, match=r"home/evidence.*audit record-loss"):
        workspace.audit.backup(tmp_path / "backup")

    entries = workspace.record_loss("A disk failed.")
    actual = {entry["sha256"]: entry["problem"] for entry in entries}
    assert actual == {missing.sha256: "missing", damaged.sha256: "damaged"}
    assert (workspace.home / "evidence/damaged" / damaged.sha256).read_bytes() == b"damaged"
    workspace.audit.backup(tmp_path / "backup")
    assert restore_backup(tmp_path / "backup", tmp_path / "restored")[0].erased_files == 2
    replay = workspace.replay("icu")
    assert not replay.differences and [item.what[-8:] for item in replay.not_recomputed] == ["was lost"] * 2

    workspace.evaluate("icu", batch=simulate_cohort("a"), retest="The sender still had it.")
    assert workspace.store.exists(missing.sha256)


def test_replay_works_on_a_read_only_workspace(icu, monkeypatch):
    icu.evaluate("icu", batch=simulate_cohort("jan"))
    make_directory = os.mkdir

    # Permission bits do not stop root, so this gives the error of a read-only mount.
    def make_directory_outside_workspace(path, *arguments):
        if Path(path).is_relative_to(icu.home) and not Path(path).exists():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        make_directory(path, *arguments)

    monkeypatch.setattr(os, "mkdir", make_directory_outside_workspace)
    with Workspace(icu.home) as read_only:
        replay = read_only.replay("icu")
    assert (replay.recomputed, replay.differences) == (2, [])
