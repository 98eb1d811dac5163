import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select

from governance.audit.checkpoint import Checkpoint, PublicKey, write_new_key
from governance.audit.errors import AlteredEntryError, CheckpointError, IntegrityError
from governance.audit.log import Log
from governance.audit.merkle import compute_leaf_hash
from governance.audit.schema import JSON_COLUMNS, TEXT_COLUMN_PATHS, entries, fired_rules
from governance.audit.verify import check_entries, verify_log
from tests.audit.helpers import (
    ACTOR,
    append_entries,
    append_evidence,
    connect_without_triggers,
    read_bodies,
    rewrite_log,
)

LOG_SIZE = 6


def edit_row(rows, index):
    rows[index]["body"] = rows[index]["body"].replace('"software":"', '"software":"x')


def edit_and_rehash_row(rows, index):
    edit_row(rows, index)
    rows[index]["leaf"] = compute_leaf_hash(rows[index]["body"].encode())


def corrupt_row(rows, index):
    rows[index]["body"] = "not JSON"


def remove_row(rows, index):
    del rows[index]


def remove_and_renumber_row(rows, index):
    del rows[index]
    renumber_rows(rows)


def insert_row(rows, index):
    rows.insert(index, rows[index - 1] | {"key": "forged"})
    renumber_rows(rows)


def swap_rows(rows, index):
    rows[index], rows[index + 1] = rows[index + 1], rows[index]
    renumber_rows(rows)


def renumber_rows(rows):
    for seq, row in enumerate(rows):
        row["seq"] = seq


def replace_rows(log, rows):
    with connect_without_triggers(log) as connection:
        connection.execute(entries.delete())
        connection.execute(entries.insert(), rows)


@pytest.mark.parametrize(
    "alter_rows",
    [edit_row, edit_and_rehash_row, corrupt_row, remove_row, remove_and_renumber_row, insert_row, swap_rows],
)
def test_every_alteration_at_every_position_is_named(log, alter_rows):
    append_entries(log, LOG_SIZE - 1)
    original = log.fetch_rows(select(entries).order_by(entries.c.seq))
    for index in range(LOG_SIZE - (alter_rows is swap_rows)):
        rows = [row._asdict() for row in original]
        alter_rows(rows, index)
        replace_rows(log, rows)
        with pytest.raises(IntegrityError, match=f"audit entry {index} "):
            verify_log(log)
    replace_rows(log, [row._asdict() for row in original])
    assert verify_log(log).size == LOG_SIZE


def test_a_rewrite_with_fresh_hashes_is_detected_at_every_position_and_stops_appends(log):
    append_entries(log, LOG_SIZE - 1)
    original = read_bodies(log)
    for index in range(LOG_SIZE):
        rewrite_log(
            log,
            [
                body.replace('"software":"', '"software":"x') if seq == index else body
                for seq, body in enumerate(original)
            ],
        )
        for operation in (verify_log, append_entries):
            with pytest.raises(CheckpointError, match="inconsistent with"):
                operation(log)


def test_truncation_at_every_position_is_detected_and_stops_appends(log):
    append_entries(log, LOG_SIZE - 1)
    original = read_bodies(log)
    for size in range(LOG_SIZE):
        rewrite_log(log, original[:size])
        for operation in (verify_log, append_entries):
            with pytest.raises(IntegrityError, match=f"audit entry {size} is .*missing"):
                operation(log)


def test_a_log_re_signed_with_a_forgers_key_is_detected(log, tmp_path):
    append_entries(log, 2)
    trusted_checkpoint = shutil.copy(log.checkpoint_file, tmp_path / "trusted")
    first, key = log.get(0), write_new_key(tmp_path / "forger.key")
    forged_bodies = [
        body.replace(first["public_key"], str(PublicKey.from_private_key(first["origin"], key)))
        for body in read_bodies(log)
    ]
    log.checkpoint_file.write_text(
        Checkpoint.sign(first["origin"], 3, rewrite_log(log, forged_bodies), key).note
    )
    for operation in (verify_log, append_entries):
        with pytest.raises(CheckpointError, match=r"signing\.key"):
            operation(log)
    log.key_file.unlink()
    assert verify_log(log).size == 3
    with pytest.raises(CheckpointError, match="not signed by"):
        verify_log(log, trusted_checkpoint)
    with pytest.raises(CheckpointError, match="not the trusted key"):
        verify_log(log, public_key=first["public_key"])


def test_only_a_trusted_checkpoint_detects_a_rollback_of_both_log_and_checkpoint(log, tmp_path):
    append_entries(log)
    old_bodies, old_checkpoint = read_bodies(log), log.checkpoint_file.read_bytes()
    append_entries(log)
    trusted_checkpoint = tmp_path / "trusted"
    trusted_checkpoint.write_bytes(
        b"\xef\xbb\xbf" + log.checkpoint_file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    )
    append_entries(log)
    assert verify_log(log, trusted_checkpoint).kept_size == 3
    rewrite_log(log, old_bodies)
    log.checkpoint_file.write_bytes(old_checkpoint)
    append_entries(log, 2, decision="APPROVE")
    assert verify_log(log).size == 4
    with pytest.raises(CheckpointError, match="inconsistent with"):
        verify_log(log, trusted_checkpoint)


def test_a_log_ahead_of_its_checkpoint_verifies_and_is_signed_by_the_next_write(log):
    old_checkpoint = log.checkpoint_file.read_bytes()
    append_entries(log, 2)
    log.checkpoint_file.write_bytes(old_checkpoint)
    assert (verify_log(log).size, verify_log(log).signed_size) == (3, 1)
    append_entries(log)
    assert verify_log(log).signed_size == 4


def test_a_missing_or_foreign_checkpoint_fails_and_stops_appends(sqlite_log, tmp_path):
    Log.create(tmp_path / "other").close()
    sqlite_log.checkpoint_file.unlink()
    for problem in ("cannot read the checkpoint", "of another log"):
        for operation in (verify_log, append_entries):
            with pytest.raises(CheckpointError, match=problem):
                operation(sqlite_log)
        shutil.copy(tmp_path / "other/checkpoint", sqlite_log.checkpoint_file)


def test_any_query_column_inconsistent_with_its_body_is_named(log):
    append_entries(log, 3)
    original = log.fetch_rows(select(entries).where(entries.c.seq == 2))[0]._asdict()
    wrong_values = (
        dict.fromkeys(TEXT_COLUMN_PATHS, "1") | dict.fromkeys(JSON_COLUMNS, "null") | {"iteration": 99}
    )
    for name, value in [
        *wrong_values.items(),
        *((name, None) for name in wrong_values if original[name]),
        ("fired", "["),
    ]:
        with connect_without_triggers(log) as connection:
            connection.execute(entries.update().where(entries.c.seq == 2).values(original | {name: value}))
        with pytest.raises(AlteredEntryError, match=f"entry 2 .* `{name}`"):
            verify_log(log)


@pytest.mark.parametrize(
    "change",
    [
        fired_rules.delete().where(fired_rules.c.seq == 2),
        fired_rules.update().where(fired_rules.c.seq == 2).values(device="other"),
        fired_rules.insert().values(rule="other", seq=2, device="a"),
    ],
)
def test_a_rule_index_inconsistent_with_the_bodies_is_named(log, change):
    append_entries(log, 3)
    with connect_without_triggers(log) as connection:
        connection.execute(change)
    with pytest.raises(AlteredEntryError, match=r"entry 2 .* fired rules"):
        verify_log(log)


def test_a_back_dated_entry_is_named(log):
    entry = append_entries(log)
    rewrite_log(
        log, [*read_bodies(log), json.dumps(entry | {"seq": 2, "key": None, "state": None, "time": "2001"})]
    )
    with pytest.raises(AlteredEntryError, match="entry 2 is dated before"):
        check_entries(log, 3)


def test_an_edited_sqlite_index_is_detected(sqlite_log, monkeypatch):
    append_entries(sqlite_log, 3)
    sqlite_log.close()
    path = sqlite_log.home / "audit.db"
    with closing(sqlite3.connect(path)) as connection:
        (page,) = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'audit_by_decision'"
        ).fetchone()
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
    data, page_slice = bytearray(path.read_bytes()), slice((page - 1) * page_size, page * page_size)
    data[page_slice] = data[page_slice].replace(b"REJECT", b"REJECX")
    path.write_bytes(data)
    assert sqlite_log.count(decision="REJECT") == 0
    with pytest.raises(IntegrityError, match="audit_by_decision"):
        verify_log(sqlite_log)

    monkeypatch.setattr("governance.audit.verify.MAX_SIZE_FOR_DEFAULT_INDEX_CHECK", 0)
    assert not verify_log(sqlite_log).indexes_checked
    for options in ({"indexes": True}, {"checkpoint": sqlite_log.checkpoint_file}):
        with pytest.raises(IntegrityError, match="audit_by_decision"):
            verify_log(sqlite_log, **options)


@pytest.mark.parametrize(
    "actual_condition", ["state IS NOT NULL AND seq != 2", "state IS NOT NULL OR seq = 0"]
)
def test_an_index_that_lacks_a_row_or_has_an_extra_one_is_detected(sqlite_log, actual_condition):
    append_entries(sqlite_log, 3, state={})
    sqlite_log.close()
    index = "CREATE INDEX audit_by_state ON audit_entries (device, seq) WHERE"
    with closing(sqlite3.connect(sqlite_log.home / "audit.db")) as connection:
        connection.executescript(f"""
            DROP INDEX audit_by_state; {index} {actual_condition};
            PRAGMA writable_schema = ON;
            UPDATE sqlite_master SET sql = '{index} state IS NOT NULL' WHERE name = 'audit_by_state'""")
    with pytest.raises(IntegrityError, match="audit_by_state"):
        verify_log(sqlite_log)


def test_a_missing_disabled_or_redefined_trigger_is_named(log):
    if log.dialect == "sqlite":
        name = "audit_entries_delete"
        no_op_trigger = f"CREATE TRIGGER {name} BEFORE DELETE ON audit_entries BEGIN SELECT 1; END"
        changes = [[f"DROP TRIGGER {name}"], [f"DROP TRIGGER {name}", no_op_trigger]]
    else:
        name = "audit_entries_change"
        changes = [
            [f"DROP TRIGGER {name} ON audit_entries"],
            [f"ALTER TABLE audit_entries DISABLE TRIGGER {name}"],
            [f"ALTER TABLE audit_entries ENABLE TRIGGER {name}"],
            [f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END'"],
        ]
    for statements in changes:
        with log.engine.begin() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)
        with pytest.raises(IntegrityError, match=name):
            verify_log(log)
        with connect_without_triggers(log):
            pass
        assert verify_log(log).size == 1


def test_evidence_must_be_intact_or_recorded_as_erased(log):
    append_evidence(log, b"intact")
    path = append_evidence(log, b"id,score")
    append_evidence(log, b"intact")
    assert verify_log(log).evidence_files == 2
    path.write_bytes(b"id,scorf")
    with pytest.raises(IntegrityError, match=r"batch of audit entry 2\) has been changed"):
        verify_log(log)
    assert verify_log(log, evidence=False).evidence_files is None
    path.unlink()
    with pytest.raises(IntegrityError, match="no erasure is recorded"):
        verify_log(log)
    log.append("erasure", {"erased": path.name}, actor=ACTOR)
    assert (verify_log(log).evidence_files, verify_log(log).erased_files) == (1, 1)
    path.write_bytes(b"planted")
    with pytest.raises(IntegrityError, match="has been changed"):
        verify_log(log)
