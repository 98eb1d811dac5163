"""Workspaces in each stored format open whole, and take new entries."""

import json
import shutil

import pytest

from governance import Workspace
from governance.audit.checkpoint import Checkpoint, read_key
from governance.audit.errors import UnsignedEntryError
from governance.audit.mutable_tables import Account
from governance.audit.schema import FORMAT, serialize_entry
from governance.errors import NotAllowedError
from governance.services.audit import restore_workspace
from governance.services.authentication import hasher
from tests.audit.helpers import create_application_url, insert_unsigned_row, read_bodies, rewrite_log
from tests.helpers import PASSWORD, create_signer, simulate_cohort
from tests.stored_formats import open_workspace, unpack_fixture

FORMAT_1_ROOT = "5b04c1b3471d01ad4f2150201bfced38fbbf0ab618f23805297da73306c88246"
FORMAT_2_KEYS = {"states_sha256", "entry_signature", "credential_sha256"}


def replace_missing_key(workspace):
    workspace.login("reviewer", PASSWORD).audit.recover("The key is not in the repository.", new_key=True)


def test_a_format_1_workspace_replays(tmp_path):
    with open_workspace(unpack_fixture(1, tmp_path)) as old:
        replays = [old.replay(device) for device in ("icu", "aegis-sepsis")]
        assert [(replay.recomputed, replay.differences) for replay in replays] == [(8, []), (1, [])]


def test_a_format_1_workspace_opens_verifies_and_carries_on(tmp_path, database_url):
    home = unpack_fixture(1, tmp_path)
    old_checkpoint = shutil.copy(home / "checkpoint", tmp_path / "checkpoint")
    if database_url:
        restore_workspace(home, home := tmp_path / "restored", database_url=database_url)
    with open_workspace(home, database_url and create_application_url(database_url)) as old:
        old_bodies = read_bodies(old.log)
        status = old.status("icu")
        assert (status.iterations, status.released, status.held) == (8, "v4", ["v5"])
        assert old.gate("icu", "v4") and old.audit.checkpoint().root.hex() == FORMAT_1_ROOT
        assert old.audit.verify().root == FORMAT_1_ROOT

        replace_missing_key(old)
        old.accept("icu", "v5", create_signer())
        assert (
            old.evaluate("icu", batch=simulate_cohort("apr"), period="2026-04-01/2026-04-30").scored_by
            == "v5"
        )
        old.report.decision("icu", 3, tmp_path / "decision.html")
        old.report.comparison("icu", tmp_path / "comparison.html")
        old.report.pccp("icu", tmp_path / "pccp.html")
        old.report.psur("icu", "2026-01-01/2026-12-31", tmp_path / "psur.html")
        assert "CAPA-1" in (tmp_path / "psur.html").read_text()
        assert old.audit.verify(old_checkpoint).kept_size == len(old_bodies) < old.log.size
        assert read_bodies(old.log)[: len(old_bodies)] == old_bodies


def test_a_row_after_the_checkpoint_of_a_format_1_log_is_not_trusted(tmp_path):
    with open_workspace(unpack_fixture(1, tmp_path)) as old:
        insert_unsigned_row(old.log, format=1, device="icu", state=old.log.get_state("icu"))
        with pytest.raises(UnsignedEntryError):
            old.gate("icu", "v4")


def test_the_first_write_to_a_format_1_log_commits_to_its_credentials(tmp_path, database_url):
    with Workspace.create(tmp_path / "home", database_url=database_url) as workspace:
        log = workspace.log
        workspace.accounts.add("admin", PASSWORD, roles=["admin"])
        token = workspace.login("admin", PASSWORD).accounts.create_token("admin", "viewer")
        old_entries = [
            {key: value for key, value in json.loads(body).items() if key not in FORMAT_2_KEYS}
            | {"format": 1}
            for body in read_bodies(log)
        ]
        root = rewrite_log(log, map(serialize_entry, old_entries))
        log.checkpoint_file.write_text(
            Checkpoint.sign(old_entries[0]["origin"], 3, root, read_key(log.key_file)).note
        )

    with open_workspace(log.home, database_url and create_application_url(database_url)) as old:
        assert old.with_token(token).roles == {"viewer"} and old.login("admin", PASSWORD).log.size == 3
        old.log.append("note", {}, actor=old.actor)
        assert [entry["kind"] for entry in old.log.find(after=2)] == ["upgrade", "note"]
        assert old.with_token(token).roles == {"viewer"} and old.login("admin", PASSWORD).roles == {"admin"}
        with old.log.engine.begin() as connection:
            connection.execute(Account.__table__.update().values(password_hash=hasher.hash("replaced")))
        with pytest.raises(NotAllowedError):
            old.login("admin", "replaced")


@pytest.mark.parametrize("format_version", range(2, FORMAT + 1))
def test_a_later_format_opens_verifies_replays_and_carries_on(tmp_path, format_version):
    home = unpack_fixture(format_version, tmp_path)
    old_checkpoint = shutil.copy(home / "checkpoint", tmp_path / "checkpoint")
    with open_workspace(home) as old:
        assert {entry["format"] for entry in old.log.find()} == {format_version}
        assert old.gate("icu", "v0") and old.status("icu").held == ["v2"]
        assert not old.replay("icu").differences
        replace_missing_key(old)
        old.accept("icu", "v2", create_signer())
        assert old.gate("icu", "v2") and old.audit.verify(old_checkpoint).kept_size < old.log.size
