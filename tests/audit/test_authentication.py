"""Only entries written with the log's key are trusted or signed."""

import json
import shutil
from base64 import b64decode, b64encode
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from governance import Workspace
from governance.audit.checkpoint import Checkpoint, PublicKey
from governance.audit.errors import AlteredEntryError, CheckpointError, IntegrityError, UnsignedEntryError
from governance.audit.log import Log
from governance.audit.merkle import compute_leaf_hash
from governance.audit.recovery import recover
from governance.audit.schema import entries, fired_rules
from governance.audit.verify import verify_log
from governance.errors import NotAllowedError
from tests.audit.helpers import (
    ACTOR,
    append_entries,
    connect_without_triggers,
    create_application_url,
    insert_unsigned_row,
    read_bodies,
    rewrite_log,
)
from tests.crashes import run_until_killed
from tests.helpers import PASSWORD, create_signer, simulate_candidate, simulate_cohort


def test_an_inserted_row_opens_no_gate_is_never_signed_and_is_removed_by_a_recovery(
    icu_on_each_database, database_url
):
    owner = icu_on_each_database
    owner.accounts.add("reviewer", PASSWORD, roles=["reviewer"])
    assert (
        owner.evaluate("icu", candidate=simulate_candidate(0.5, seed=1), version="bad").decision == "REJECT"
    )
    state, checkpoint = owner.log.get_state("icu"), owner.log.checkpoint_file.read_text()
    state["released"]["version"] = "bad"
    with Workspace(owner.home, database_url=database_url and create_application_url(database_url)) as app:
        seq = insert_unsigned_row(app.log, device="icu", state=state)
        for operation in (
            lambda: app.gate("icu", "bad"),
            lambda: app.status("icu"),
            lambda: app.evaluate("icu", batch=simulate_cohort("jan"), period="2026-01-01/2026-01-31"),
            lambda: app.suspend("icu", create_signer()),
            lambda: app.replay("icu"),
            lambda: list(app.audit.list()),
            app.fleet,
            app.audit.verify,
            app.audit.checkpoint,
        ):
            with pytest.raises(UnsignedEntryError, match=f"entry {seq} "):
                operation()
        if database_url:
            with pytest.raises(NotAllowedError, match="owner"):
                app.login("reviewer", PASSWORD).audit.recover("A row was inserted.")
        assert owner.log.checkpoint_file.read_text() == checkpoint
        forged_body = read_bodies(owner.log)[seq]

        entry = owner.login("reviewer", PASSWORD).audit.recover("A row was inserted.")
        quarantined = json.loads((owner.home / entry["quarantine"]["file"]).read_text())
        assert b64decode(quarantined["body_base64"]).decode() == forged_body
        assert entry["seq"] == seq and forged_body not in read_bodies(owner.log)
        assert not app.gate("icu", "v0")
        app.resume("icu", create_signer())
        assert app.gate("icu", "v0") and not app.gate("icu", "bad")
        assert app.audit.verify().recoveries == [seq] and not app.replay("icu").differences


@pytest.mark.parametrize("forgery", ["format 1", "format 99", "copied signature", "own key", "future"])
def test_no_variant_of_an_inserted_row_is_accepted_or_blocks_the_recovery(log, url, forgery):
    last_entry, other_key = append_entries(log), Ed25519PrivateKey.generate()
    origin = log.get(0)["origin"]
    fields = {
        "format 1": {"format": 1},
        "format 99": {"format": 99},
        "copied signature": {"entry_signature": last_entry["entry_signature"]},
        "own key": {
            "signer": other_key,
            "kind": "recovery",
            "public_key": str(PublicKey.from_private_key(origin, other_key)),
            "handover": Checkpoint.sign(origin, 2, log.load_tree(2).root, other_key).note,
        },
        "future": {"time": "9999"},
    }[forgery]
    insert_unsigned_row(log, **fields)
    with closing(Log.open(log.home, url)) as reopened:
        for operation in (verify_log, append_entries, lambda log: log.get(2), lambda log: log.find(pick=[])):
            with pytest.raises(UnsignedEntryError):
                operation(reopened)
        assert recover(reopened, "inserted", ACTOR)["quarantine"]["row_count"] == 1
    assert verify_log(log, public_key=log.get(0)["public_key"]).size == 3


def test_a_row_inserted_during_a_transaction_is_not_read_by_it(tmp_path, postgres_url):
    with closing(Log.create(tmp_path, postgres_url)) as log, log.transaction() as tx:
        insert_unsigned_row(log, device="a", state={"forged": True})
        assert tx.get_state("a") is None
        with pytest.raises(UnsignedEntryError):
            tx.find(device="a", pick=["state"])


def test_a_recovery_removes_an_inserted_row_of_the_rule_index(log):
    append_entries(log)
    with log.engine.begin() as connection:
        connection.execute(fired_rules.insert().values(rule="invented", seq=1, device="b"))
    assert not recover(log, "inserted", ACTOR)["abandons_entries"]
    assert verify_log(log).size == 3 and (log.count(rule="invented"), log.count(rule="floor")) == (0, 1)


def test_the_entry_of_a_writer_killed_before_its_checkpoint_is_trusted(icu_on_each_database, database_url):
    workspace = icu_on_each_database
    workspace.accounts.add("reviewer", PASSWORD, roles=["reviewer"])
    simulate_candidate(0.82, seed=1).write_csv(path := workspace.home.parent / "v1.csv")
    arguments = "evaluate", "icu", "--candidate", path, "--version", "v1"
    run_until_killed(
        workspace.home, "governance.audit.log:Log.publish_checkpoint", *arguments, database_url=database_url
    )
    result = workspace.audit.verify()
    assert result.signed_size == result.size - 1 and workspace.gate("icu", "v1")
    assert workspace.audit.checkpoint().size == result.size


def test_an_entry_edited_with_its_stored_hash_is_not_read_at_any_position(log, url):
    append_entries(log, 12)
    original = read_bodies(log)
    for seq in range(1, 13):
        for body in (original[seq].replace("REJECT", "APPROVE"), original[seq]):
            with connect_without_triggers(log) as connection:
                connection.execute(
                    entries.update()
                    .filter_by(seq=seq)
                    .values(body=body, leaf=compute_leaf_hash(body.encode()))
                )
            if body != original[seq]:
                for pick in (None, ["decision"]):
                    with pytest.raises(AlteredEntryError, match=f"entry {seq} "):
                        log.find(after=seq - 1, limit=1, pick=pick)
    with closing(Log.open(log.home, url)) as reopened:
        assert [reopened.get(seq)["decision"] for seq in range(1, 13)] == ["REJECT"] * 12


@pytest.mark.parametrize("change", ["DELETE FROM audit_entries", "UPDATE audit_entries SET state = NULL"])
def test_hiding_the_latest_state_opens_no_gate(icu_on_each_database, change):
    workspace = icu_on_each_database
    workspace.accounts.add("reviewer", PASSWORD, roles=["reviewer"])
    suspension = workspace.suspend("icu", create_signer())
    for _ in range(40):
        workspace.log.append("note", {}, actor=workspace.actor)
    with connect_without_triggers(workspace.log) as connection:
        connection.exec_driver_sql(f"{change} WHERE seq = {suspension.seq}")
    with pytest.raises(IntegrityError, match="latest state"):
        workspace.gate("icu", "v0")


def test_entries_rewritten_behind_an_older_checkpoint_are_detected(log):
    old_checkpoint = log.checkpoint_file.read_text()
    append_entries(log, 2)
    rewrite_log(log, [body.replace("REJECT", "APPROVE") for body in read_bodies(log)])
    log.checkpoint_file.write_text(old_checkpoint)
    with pytest.raises(UnsignedEntryError, match="entry 1 "):
        verify_log(log)


def test_an_entry_signature_follows_the_documented_format(sqlite_log):
    entry, body = append_entries(sqlite_log), read_bodies(sqlite_log)[1]
    key = Ed25519PublicKey.from_public_bytes(b64decode(sqlite_log.get(0)["public_key"].split("+", 2)[2])[1:])
    previous_root = compute_leaf_hash(read_bodies(sqlite_log)[0].encode())
    message = b"governance audit entry\n" + previous_root + body.rpartition(',"entry_signature"')[0].encode()
    assert key.verify(b64decode(entry["entry_signature"]), message) is None


def test_a_checkpoint_may_carry_16_large_signatures(sqlite_log, tmp_path):
    text, own_signature = sqlite_log.checkpoint_file.read_text().split("\n\n")
    cosignatures = [
        f"— witness{index}.example {b64encode(bytes([index]) * 5000).decode()}\n" for index in range(15)
    ]
    (path := tmp_path / "cosigned").write_text(f"{text}\n\n{''.join(cosignatures)}{own_signature}")
    assert verify_log(sqlite_log, path).kept_size == 1


def test_a_recovery_that_forks_the_log_changes_its_origin(log, tmp_path):
    first_entry, before_fork = log.get(0), shutil.copy(log.checkpoint_file, tmp_path / "before")
    append_entries(log, 3)
    abandoned = shutil.copy(log.checkpoint_file, tmp_path / "abandoned")
    rewrite_log(log, read_bodies(log)[:2])
    recover(log, "disk lost", ACTOR)
    append_entries(log, 2)
    result = verify_log(log, before_fork, public_key=first_entry["public_key"])
    assert result.origin == Checkpoint.read(log.checkpoint_file).origin != first_entry["origin"]
    with pytest.raises(CheckpointError, match="a recovery abandoned"):
        verify_log(log, abandoned)
