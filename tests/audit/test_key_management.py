import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import select

from governance.audit.backup import create_backup, restore_backup
from governance.audit.checkpoint import write_new_key
from governance.audit.errors import AlteredEntryError, CheckpointError, IntegrityError
from governance.audit.key_management import rotate_key
from governance.audit.log import Log
from governance.audit.mutable_tables import Delivery
from governance.audit.recovery import recover
from governance.audit.verify import verify_log
from governance.errors import GovernanceError, RefusedError
from tests.audit.helpers import (
    ACTOR,
    append_entries,
    append_evidence,
    connect_without_triggers,
    read_bodies,
    rewrite_log,
)


def test_old_checkpoints_and_keys_still_verify_after_a_rotation(log, tmp_path):
    trusted_checkpoint, first_key = (
        shutil.copy(log.checkpoint_file, tmp_path / "trusted"),
        log.get(0)["public_key"],
    )
    old_key = log.key_file.read_bytes()
    rotate_key(log, "yearly", ACTOR)
    latest_key = rotate_key(log, "yearly", ACTOR)["public_key"]
    append_entries(log)
    assert verify_log(log, trusted_checkpoint, public_key=first_key).public_key == latest_key != first_key
    log.key_file.write_bytes(old_key)
    with pytest.raises(CheckpointError, match="does not match the log's key"):
        append_entries(log)


def test_a_checkpoint_that_is_lost_right_after_a_rotation_can_be_recovered(log):
    append_entries(log)
    rotation = rotate_key(log, "yearly", ACTOR)
    log.checkpoint_file.unlink()
    recovery = recover(log, "The checkpoint was deleted.", ACTOR)
    assert (recovery["seq"], recovery["quarantine"]) == (rotation["seq"] + 1, None)
    assert verify_log(log).size == recovery["seq"] + 1


def test_a_rotation_stopped_before_or_after_its_commit_loses_no_key(sqlite_log, monkeypatch):
    log = sqlite_log
    write_new_key(log.next_key_file)
    append_entries(log)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(log, "publish_checkpoint", lambda _: 1 / 0)
        rotate_key(log, "yearly", ACTOR)
    assert verify_log(log).signed_size == 2
    append_entries(log)
    assert verify_log(log).public_key == log.get(2)["public_key"]


KILLED_ROTATION_SCRIPT = """
import os, signal, sys
from pathlib import Path
from governance.audit.key_management import rotate_key
from governance.audit.log import Log

home, key_file, target_suffix = sys.argv[1:]

def kill_before_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(target_suffix):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_rename)
rotate_key(Log.open(Path(home), key_file=Path(key_file)), "yearly", {"name": "admin"})
"""


@pytest.mark.parametrize(
    ("key_path", "target_suffix"), [("home/signing.key", ".until-1"), ("secrets/log.key", ".next")]
)
def test_the_next_write_deletes_the_temporary_key_of_a_killed_rotation(tmp_path, key_path, target_suffix):
    key_file = tmp_path / key_path
    with closing(Log.create(tmp_path / "home", key_file=key_file)) as log:
        command = [sys.executable, "-c", KILLED_ROTATION_SCRIPT, log.home, key_file, target_suffix]
        assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
        [temporary_key] = key_file.parent.glob(".draft-*")
        assert "PRIVATE KEY" in temporary_key.read_text()
        concurrent_checkpoint = shutil.copy(log.checkpoint_file, key_file.parent / ".draft-12345678")
        append_entries(log)
        assert list(key_file.parent.glob(".draft-*")) == [concurrent_checkpoint]
        assert verify_log(log).size == 2


def test_the_key_can_be_stored_outside_the_workspace(tmp_path):
    key_file = tmp_path / "secrets/log.key"
    with closing(Log.create(tmp_path / "home", key_file=key_file)) as log:
        rotate_key(log, "yearly", ACTOR)
        create_backup(log, tmp_path / "backup")
    assert {path.parent for path in tmp_path.rglob("*.key*")} == {key_file.parent}
    assert restore_backup(tmp_path / "backup", tmp_path / "new", key_file=key_file)[0].size == 2
    with closing(Log.open(tmp_path / "home")) as log_without_key:
        assert verify_log(log_without_key).size == 2
        with pytest.raises(CheckpointError, match="GOVERNANCE_SIGNING_KEY"):
            append_entries(log_without_key)


def test_a_recovery_reopens_a_truncated_log_and_is_recorded(log, tmp_path):
    append_entries(log, 3)
    with pytest.raises(RefusedError, match="nothing to recover"):
        recover(log, "no need", ACTOR)
    trusted_checkpoint = shutil.copy(log.checkpoint_file, tmp_path / "trusted")
    rewrite_log(log, read_bodies(log)[:2])
    entry = recover(log, "disk lost", ACTOR)
    assert entry["previous_checkpoint"] == trusted_checkpoint.read_text() and "behind" in entry["problem"]
    append_entries(log, 2)
    assert verify_log(log).recoveries == [2]
    with pytest.raises(CheckpointError, match="inconsistent with"):
        verify_log(log, trusted_checkpoint)


def test_a_recovery_reinstalls_triggers_but_accepts_no_edited_entry(log):
    append_entries(log, 2)
    with log.engine.begin() as connection:
        table_clause = "" if log.dialect == "sqlite" else "ON audit_entries"
        connection.exec_driver_sql(f"DROP TRIGGER audit_entries_insert {table_clause}")
    recover(log, "dropped by a migration tool", ACTOR)
    assert verify_log(log).recoveries == [3]
    with connect_without_triggers(log) as connection:
        connection.exec_driver_sql("UPDATE audit_entries SET body = body || ' ' WHERE seq = 1")
    with pytest.raises(AlteredEntryError, match="entry 1"):
        recover(log, "please", ACTOR)


def test_a_lost_key_is_replaced_only_on_request_and_the_old_one_is_not_trusted(sqlite_log):
    log = sqlite_log
    log.key_file.unlink()
    with pytest.raises(CheckpointError, match="--new-key"):
        recover(log, "lost", ACTOR)
    entry = recover(log, "lost", ACTOR, new_key=True)
    append_entries(log)
    assert verify_log(log, public_key=entry["public_key"]).recoveries == [1]
    with pytest.raises(CheckpointError, match="not the trusted key"):
        verify_log(log, public_key=log.get(0)["public_key"])


@pytest.mark.parametrize("into_postgres", [False, True])
def test_a_backup_restores_into_either_database_with_the_same_root(log, tmp_path, request, into_postgres):
    evidence = append_evidence(log, b"id,score").relative_to(log.home)
    rotate_key(log, "yearly", ACTOR)
    with log.transaction() as tx:
        tx.connection.execute(Delivery.__table__.insert(), {"receiver": "mail", "seq": 1})
    for name in ("evidence/derived/cache", "inbox/01/submission.toml"):
        (log.home / name).parent.mkdir(parents=True)
        (log.home / name).touch()
    (log.home / "inbox/01/link").symlink_to(log.key_file)
    target = request.getfixturevalue("postgres_cluster").create_database() if into_postgres else None
    home = tmp_path / "new"
    assert (
        create_backup(log, tmp_path / "backup")
        == restore_backup(tmp_path / "backup", home, target)[0]
        == verify_log(log)
    )
    assert (home / evidence).exists() and not (home / "evidence/derived").exists()
    assert [path.name for path in (home / "inbox/01").iterdir()] == ["submission.toml"]
    with closing(Log.open(home, target)) as restored:
        assert read_bodies(restored) == read_bodies(log)
        assert restored.fetch_rows(select(Delivery.__table__)) == [("mail", 1)]
        assert append_entries(restored)["seq"] == 3 and restored.count(rule="floor") == 2


def test_backup_and_restore_overwrite_nothing_and_copy_no_damaged_file(sqlite_log, tmp_path):
    log = sqlite_log
    evidence = append_evidence(log, b"id,score")
    create_backup(log, tmp_path / "backup")
    for operation in (
        lambda: create_backup(log, tmp_path / "backup"),
        lambda: create_backup(log, log.home / "backup"),
        lambda: restore_backup(tmp_path / "backup", log.home),
        lambda: restore_backup(tmp_path / "typo", tmp_path / "new"),
    ):
        with pytest.raises(RefusedError):
            operation()
    with pytest.raises(GovernanceError, match="No such file"):
        create_backup(log, tmp_path / "unmounted/backup")
    evidence.unlink()
    (tmp_path / "backup" / evidence.relative_to(log.home)).write_text("changed")
    with pytest.raises(IntegrityError, match="missing"):
        create_backup(log, tmp_path / "second")
    with pytest.raises(IntegrityError, match="changed"):
        restore_backup(tmp_path / "backup", tmp_path / "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup", "home"]
