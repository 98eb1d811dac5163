"""Bundles: entries with the proofs to verify them without a database (docs/audit-format.md)."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json
from sqlalchemy import select

from governance.audit.checkpoint import Checkpoint
from governance.audit.errors import AlteredEntryError, CheckpointError, IntegrityError
from governance.audit.key_chain import KeyChain
from governance.audit.merkle import MerkleTree, Prover, compute_leaf_hash, verify_inclusion
from governance.audit.queries import LogReader, parse_body
from governance.audit.schema import Entry, check_format, entries
from governance.errors import RefusedError

BUNDLE_FORMAT = 1
MAX_LINE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class BundleVerification:
    """The result of `verify_bundle`."""

    origin: str
    size: int  # of the log when it was exported
    root: str  # hexadecimal
    checkpoint: str
    kept_size: int | None
    public_key: str
    recoveries: list[int]
    device: str | None
    entries: int  # of the device, if there is one


def write_bundle(log: LogReader, checkpoint: Checkpoint, device: str | None, file: BinaryIO) -> None:
    """Write the entries of `log` up to `checkpoint` to `file`: all, or those of `device` with proofs.

    The last entry that `checkpoint` covers must be the record of this export.
    """

    def write_record(value: object) -> None:
        file.write(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode() + b"\n")

    size = checkpoint.size
    public_key = log.find_key_entries(before=size)[-1]["public_key"]
    write_record(
        {"bundle": BUNDLE_FORMAT, "device": device, "public_key": public_key, "checkpoint": checkpoint.note}
    )
    conditions = []
    prover = None
    if device is not None:
        conditions = [
            (entries.c.device == device) | entries.c.public_key.is_not(None) | (entries.c.kind == "recovery")
        ]
        prover = Prover(b"".join(_iter_leaf_hashes(log, size)))
    for page in log.iter_bodies(size, *conditions):
        for seq, _, _, body in page:
            proof = {"proof": [b64encode(node).decode() for node in prover.get_proof(seq)]} if prover else {}
            write_record({"seq": seq, "body": body.decode(), **proof})


def _iter_leaf_hashes(log: LogReader, size: int) -> Iterator[bytes]:
    for start in range(0, size, 4096):
        query = select(entries.c.leaf).where(entries.c.seq >= start, entries.c.seq < min(size, start + 4096))
        yield b"".join(leaf for (leaf,) in log.fetch_rows(query.order_by(entries.c.seq)))


def verify_bundle(
    path: Path, checkpoint: Path | None = None, public_key: str | None = None
) -> BundleVerification:
    """Verify the bundle at `path`, or raise an `IntegrityError`.

    Only an independently obtained `checkpoint` or `public_key` proves which log the bundle is from.
    """
    trusted_checkpoint = None if checkpoint is None else Checkpoint.read(checkpoint)
    try:
        with path.open("rb") as file:
            return _verify_records(_iter_records(file), trusted_checkpoint, public_key)
    except OSError as error:
        raise RefusedError(f"cannot be read: {error.strerror}", file=str(path)) from error


def _iter_records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
        try:
            record = from_json(line)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise IntegrityError(
                f"line {line_number} is not a JSON object: the file is damaged, or is not a bundle"
            )
        yield record


def _verify_records(
    records: Iterator[dict[str, Any]], trusted_checkpoint: Checkpoint | None, public_key: str | None
) -> BundleVerification:
    header = next(records, {})
    if type(header.get("bundle")) is not int or header["bundle"] < 1:
        raise IntegrityError("the file is not an audit bundle: its first line has no `bundle` version")
    check_format(header["bundle"], BUNDLE_FORMAT)
    checkpoint = Checkpoint.parse(header.get("checkpoint"), "the bundle's checkpoint")
    device = header.get("device")
    if trusted_checkpoint and device is not None:
        raise RefusedError(
            "a single-device bundle cannot be compared with a checkpoint; pass --public-key instead"
        )
    tree = MerkleTree()
    roots = {checkpoint.size: checkpoint.root}
    entry: Entry = {"seq": -1}
    key_entries = []
    recovery_seqs = []
    entry_count = 0
    for line_number, record in enumerate(records, 2):
        seq = record.get("seq")
        body = record.get("body")
        if type(seq) is not int or not isinstance(body, str) or not entry["seq"] < seq < checkpoint.size:
            raise IntegrityError(
                f"line {line_number} of the bundle must have a `body` and a `seq` above {entry['seq']} "
                f"and below {checkpoint.size}"
            )
        entry = parse_body(seq, body)
        leaf = compute_leaf_hash(body.encode())
        if entry.get("public_key") is not None:
            key_entries.append(entry)
            roots[seq] = tree.root
        if device is None:
            if seq != tree.size:
                raise AlteredEntryError(tree.size, "is missing from the bundle")
            tree.add(leaf)
            if tree.size == checkpoint.size or (trusted_checkpoint and tree.size == trusted_checkpoint.size):
                roots[tree.size] = tree.root
        elif not verify_inclusion(leaf, seq, _parse_proof(record), checkpoint.size, checkpoint.root):
            raise AlteredEntryError(seq, "does not match its inclusion proof")
        if entry.get("kind") == "recovery":
            recovery_seqs.append(seq)
        entry_count += device is None or entry.get("device") == device
    if entry["seq"] != checkpoint.size - 1:
        raise IntegrityError(
            f"the bundle is truncated: it ends with entry {entry['seq']}, expected {checkpoint.size - 1}"
        )
    keys = KeyChain(key_entries)
    keys.check(checkpoint, "the bundle's checkpoint", checkpoint.size, roots.__getitem__)
    if header.get("public_key") != str(keys.current):
        raise CheckpointError(
            f"the bundle's `public_key` differs from the key in its entries, {keys.current}"
        )
    keys.check_trusted(public_key)
    if device is None:
        keys.check_rotations(roots.__getitem__)
        if trusted_checkpoint:
            keys.check(trusted_checkpoint, "the trusted checkpoint", checkpoint.size, roots.__getitem__)
    # Inclusion proofs show that each entry is in the log. Only the signed count shows that none is omitted.
    export_summary = entry.get("kind"), entry.get("device"), entry.get("entries"), entry.get("recoveries")
    if export_summary != ("export", device, entry_count, len(recovery_seqs)):
        raise IntegrityError(
            f"the bundle has {entry_count} entries and {len(recovery_seqs)} recoveries, which does not match "
            "its final `export` entry"
        )
    return BundleVerification(
        origin=checkpoint.origin,
        size=checkpoint.size,
        root=checkpoint.root.hex(),
        checkpoint=checkpoint.note,
        kept_size=trusted_checkpoint.size if trusted_checkpoint else None,
        public_key=str(keys.current),
        recoveries=recovery_seqs,
        device=device,
        entries=entry_count,
    )


def _parse_proof(record: dict[str, Any]) -> list[bytes]:
    try:
        proof = [b64decode(node, validate=True) for node in record["proof"]]
    except KeyError, TypeError, ValueError:
        return []
    return proof if all(len(node) == 32 for node in proof) else []
