"""Recorded recovery of a log from damage, forged rows, a lost key or a wrong clock."""

import json
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from hashlib import sha256
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, select

from governance.audit.checkpoint import Checkpoint, PublicKey, create_origin, read_key, write_new_key
from governance.audit.clock import describe_clock_problem
from governance.audit.errors import CheckpointError, IntegrityError, RuleIndexError
from governance.audit.head import list_signed_format_seqs
from governance.audit.key_chain import KeyChain
from governance.audit.log import Log, Transaction
from governance.audit.queries import StoredRows
from governance.audit.schema import CLOCK_CORRECTION, Entry, entries, fired_rules
from governance.audit.triggers import disable_triggers, find_broken_triggers, install_triggers
from governance.audit.upgrade import append_upgrade
from governance.audit.verify import check_entries, verify_log
from governance.audit.verify_indexes import find_orphaned_rules
from governance.errors import RefusedError
from governance.filesystem import write_atomically
from governance.periods import format_timestamp

# Appends the per-device entries that result from its second argument, in the same transaction.
type DeviceUpdate = Callable[[Transaction, Entry], None]


def recover(
    log: Log,
    reason: str,
    actor: Mapping[str, Any],
    *,
    new_key: bool = False,
    on_abandoned_entries: DeviceUpdate = lambda tx, entry: None,
) -> Entry:
    """Accept the authentic entries of `log`, quarantine later rows, and record `reason` and `actor`.

    An edited entry is not accepted. `new_key` allows replacing a lost key. `on_abandoned_entries` is called
    in the same transaction if entries were lost or quarantined.
    """
    checked_size = _get_accepted_size(log, new_key)
    with suppress(RuleIndexError):
        check_entries(log, checked_size)
    try:
        verify_log(log, evidence=False)
        problem = None
    except IntegrityError as error:
        problem = str(error)
    with log.acquire_write_lock() as connection:
        authentic_tree = log.read_authentic_tree()
        quarantine = _remove_forged_rows(log, connection, authentic_tree.size or checked_size)
        tx = Transaction(connection, log.clock, authentic_tree if authentic_tree.size else None)
        keys = KeyChain(tx.find_key_entries())
        keys.check_rotations(tx.get_root)
        tx.signer, key_problem = _load_signing_key(log, keys, new_key)
        if (problem := problem or key_problem) is None:
            raise RefusedError("the log matches its checkpoint and its key, so there is nothing to recover")
        _repair_triggers(connection)
        previous_checkpoint, is_fork = _compare_with_checkpoint(log, tx, keys)
        # Checkpoints of the abandoned entries must not conflict with new ones under the same name.
        tx.origin = create_origin() if is_fork else keys.current.origin
        payload: Entry = {"reason": reason, "problem": problem, "previous_checkpoint": previous_checkpoint}
        payload |= {"abandons_entries": is_fork or quarantine is not None, "quarantine": quarantine}
        if (public_key := PublicKey.from_private_key(tx.origin, tx.signer)) != keys.current:
            payload |= {"public_key": str(public_key), "handover": tx.sign_checkpoint().note}
        needs_upgrade = tx.last_entry["format"] == 1
        entry = tx.append("recovery", payload, actor=actor)
        if needs_upgrade:
            append_upgrade(tx)
        if entry["abandons_entries"]:
            on_abandoned_entries(tx, entry)
    log.publish_checkpoint(tx.sign_checkpoint(), replaced_note=previous_checkpoint)
    return entry


def correct_clock(
    log: Log, reason: str, actor: Mapping[str, Any], *, on_correction: DeviceUpdate = lambda tx, entry: None
) -> Entry:
    """Record, with `reason` and `actor`, that the time of the last entry of `log` is wrong.

    Later entries use the clock's time. `on_correction` is called in the same transaction.
    """
    with log.transaction(is_clock_trusted=True) as tx:
        if describe_clock_problem(tx.clock_time, tx.last_entry_time) is None:
            raise RefusedError("the clock agrees with the log's last entry, so there is nothing to correct")
        tx.now = tx.clock_time
        misdated_entries = tx.find(since=tx.now, limit=1, pick=[])
        payload = {"reason": reason, "previous_time": format_timestamp(tx.last_entry_time)}
        with disable_triggers(tx.connection) if misdated_entries else nullcontext():
            first_seq = misdated_entries[0]["seq"] if misdated_entries else None
            entry = tx.append(CLOCK_CORRECTION, {**payload, "first_misdated_seq": first_seq}, actor=actor)
        on_correction(tx, entry)
    return entry


def _get_accepted_size(log: Log, new_key: bool) -> int:
    if size := log.read_authentic_tree().size:
        return size
    # Without a valid checkpoint, format 1 cannot be authenticated, nor can a log whose key is lost.
    if list_signed_format_seqs(log.stored) and not new_key:
        raise CheckpointError(
            f"no entry is signed by the key in {log.key_file}. Restore the correct key or a backup. "
            "If the log's key is permanently lost, add --new-key."
        )
    return log.size


def _remove_forged_rows(log: Log, connection: Connection, size: int) -> dict[str, Any] | None:
    """Move the rows from seq `size` to a quarantine file and describe it. Delete orphaned rule rows."""
    reader = StoredRows.from_connection(connection)
    orphaned_rules = find_orphaned_rules(reader, size)
    row_count = len(reader.fetch_rows(select(entries.c.seq).where(entries.c.seq >= size)))
    if not row_count and not orphaned_rules:
        return None
    content = b"".join(
        json.dumps({"seq": seq, "body_base64": b64encode(body).decode()}).encode() + b"\n"
        for page in reader.iter_bodies(reader.size, entries.c.seq >= size)
        for seq, _, _, body in page
    )
    with disable_triggers(connection):
        for table in (entries, fired_rules):
            connection.execute(table.delete().where(table.c.seq >= size))
        for seq, rule in orphaned_rules:
            connection.execute(fired_rules.delete().filter_by(seq=seq, rule=rule))
    if not row_count:
        return None
    digest = sha256(content).hexdigest()
    file_name = f"quarantine-{size}-{digest[:12]}.jsonl"
    with write_atomically(log.home / file_name) as file:
        file.write(content)
    return {"file": file_name, "sha256": digest, "row_count": row_count}


def _load_signing_key(log: Log, keys: KeyChain, new_key: bool) -> tuple[Ed25519PrivateKey, str | None]:
    """Return the key to sign with and, if it is not the log's key, the error that required it."""
    try:
        return log.load_signing_key(keys.current), None
    except CheckpointError as error:
        if not new_key:
            raise CheckpointError(f"{error}. If the log's key is permanently lost, add --new-key.") from error
        return read_key(log.key_file) if log.key_file.exists() else write_new_key(log.key_file), str(error)


def _repair_triggers(connection: Connection) -> None:
    if find_broken_triggers(connection):
        install_triggers(connection)
        if unknown_triggers := find_broken_triggers(connection):
            raise IntegrityError(
                "the log's tables have unknown triggers; first drop these triggers: "
                f"{', '.join(unknown_triggers)}"
            )


def _compare_with_checkpoint(log: Log, tx: Transaction, keys: KeyChain) -> tuple[str | None, bool]:
    """Return the checkpoint's text, and whether the log diverges from it. A missing checkpoint diverges."""
    note = None
    try:
        checkpoint = Checkpoint.read(log.checkpoint_file)
        note = checkpoint.note
        keys.check(checkpoint, "the checkpoint", tx.size, tx.get_root)
    except CheckpointError:
        return note, True
    return note, False
