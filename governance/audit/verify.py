"""Verification of an entire log: hashes, checkpoints, query columns, triggers and evidence files."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

from pydantic_core import from_json
from sqlalchemy import select

from governance.audit.checkpoint import Checkpoint
from governance.audit.database import open_connection
from governance.audit.erasures import ErasureRecord, load_erasure_record
from governance.audit.errors import AlteredEntryError, IntegrityError, UnsignedEntryError
from governance.audit.head import read_head
from governance.audit.log import Log
from governance.audit.merkle import MerkleTree, compute_leaf_hash
from governance.audit.schema import entries, get_value_at
from governance.audit.triggers import find_broken_triggers
from governance.audit.verify_indexes import CHUNK_SIZE, check_columns, check_indexes
lazy from governance.audit.timestamps import Timestamp, verify_timestamps
lazy from governance.evidence.store import EvidenceStore

MAX_SIZE_FOR_DEFAULT_INDEX_CHECK = 20_000


@dataclass(frozen=True)
class Verification:
    """The result of `verify_log`."""

    origin: str
    size: int
    root: str  # hexadecimal
    checkpoint: str  # the workspace's signed checkpoint
    signed_size: int  # the size of `checkpoint`; smaller than `size` if a writer was killed after its commit
    kept_size: int | None  # the size of the trusted checkpoint
    public_key: str
    recoveries: list[int]
    indexes_checked: bool  # to the extent that a database client can
    evidence_files: int | None  # None when they were not checked
    erased_files: int | None
    timestamp_count: int
    first_timestamp: Timestamp | None
    latest_timestamp: Timestamp | None


def verify_log(
    log: Log,
    checkpoint: Path | None = None,
    evidence: bool = True,
    public_key: str | None = None,
    *,
    indexes: bool = False,
    timestamp_certificate: Path | None = None,
) -> Verification:
    """Verify `log` without writing to it. Raise an `IntegrityError` that names the first fault.

    `checkpoint`, `public_key` and `timestamp_certificate` are independently obtained trust anchors.
    `evidence` also hashes the evidence files. Checking SQLite's index pages takes several times as long as
    everything else, so in a large log it is done only with `indexes` or `checkpoint`.
    """
    indexes = (
        indexes
        or checkpoint is not None
        or log.size <= MAX_SIZE_FOR_DEFAULT_INDEX_CHECK
        or log.dialect != "sqlite"
    )
    check_prefix = partial(check_entries, indexes=indexes)
    trusted_checkpoint = None if checkpoint is None else Checkpoint.read(checkpoint)
    try:
        head = read_head(log.stored, log.checkpoint_file, log.key_file)
    except IntegrityError as error:
        # An edited entry is the likelier cause, and `check_entries` names it.
        check_prefix(log, error.seq if isinstance(error, UnsignedEntryError) else log.size)
        raise
    size = head.tree.size
    keys = head.keys
    check_prefix(log, size)

    # The stored hashes have just been recomputed, so any root can be taken from them.
    def get_root(size: int) -> bytes:
        return log.load_tree(size).root

    if trusted_checkpoint:
        keys.check(trusted_checkpoint, str(checkpoint), size, get_root)
    keys.check_rotations(get_root)
    keys.check_trusted(public_key)
    with open_connection(log.engine) as connection:
        if broken_triggers := find_broken_triggers(connection):
            raise IntegrityError(
                f"triggers are missing, disabled, redefined or unknown: {', '.join(broken_triggers)}. The "
                "entries match the checkpoint; `governance audit recover --reason TEXT` reinstalls triggers."
            )
    evidence_count, erased_count = _check_evidence(log, size) if evidence else (None, None)
    timestamp_seqs = [entry["seq"] for entry in log.find(kind="timestamp", before=size, pick=[])]
    # A quick check, as for each report, covers only the first and last timestamps.
    checked_seqs = (
        timestamp_seqs
        if evidence or timestamp_certificate
        else sorted({*timestamp_seqs[:1], *timestamp_seqs[-1:]})
    )
    timestamps = (
        verify_timestamps(log, checked_seqs, timestamp_certificate)
        if timestamp_seqs or timestamp_certificate
        else []
    )
    return Verification(
        origin=head.checkpoint.origin,
        size=size,
        root=get_root(size).hex(),
        checkpoint=head.checkpoint.note,
        signed_size=head.checkpoint.size,
        kept_size=trusted_checkpoint.size if trusted_checkpoint else None,
        public_key=str(keys.current),
        recoveries=[entry["seq"] for entry in log.find(kind="recovery", before=size, pick=[])],
        indexes_checked=indexes,
        timestamp_count=len(timestamp_seqs),
        first_timestamp=timestamps[0] if timestamps else None,
        latest_timestamp=timestamps[-1] if timestamps else None,
        evidence_files=evidence_count,
        erased_files=erased_count,
    )


def check_entries(log: Log, size: int, *, indexes: bool = False) -> None:
    """Check the hashes and query columns of the first `size` entries of `log`, in parallel.

    `indexes` also checks SQLite's index pages.
    """
    stop_event = Event()
    with ThreadPoolExecutor(1) as pool:
        column_check = pool.submit(check_columns, log, size, stop_event)
        try:
            _check_hashes(log, size)
            column_check.result()
        except AlteredEntryError as error:
            column_error = column_check.exception()
            if isinstance(column_error, AlteredEntryError) and column_error.seq < error.seq:
                raise column_error from None
            raise
        finally:
            stop_event.set()
    if indexes and log.dialect == "sqlite":
        check_indexes(log, size)


def _check_hashes(log: Log, size: int) -> None:
    tree = MerkleTree()
    for page in log.iter_bodies(size):
        for seq, leaf, subtree, body in page:
            if seq != tree.size:
                raise AlteredEntryError(min(seq, tree.size), "is missing" if seq > 0 else "was inserted")
            if compute_leaf_hash(body) != leaf:
                raise AlteredEntryError(
                    seq, "does not match its stored hash: it was edited, inserted or moved"
                )
            if tree.add(leaf) != subtree:
                raise AlteredEntryError(
                    seq, "does not match its subtree hash: it was rewritten, inserted or moved"
                )


def _check_evidence(log: Log, size: int) -> tuple[int, int]:
    store = EvidenceStore(log.home)
    seen_digests: set[bytes] = set()
    erasures = ErasureRecord()
    absent_count = 0
    for start in range(0, size, CHUNK_SIZE):
        is_in_chunk = entries.c.seq.between(start, min(size, start + CHUNK_SIZE) - 1)
        query = select(entries.c.seq, entries.c.evidence).where(is_in_chunk, entries.c.evidence.is_not(None))
        for seq, evidence_json in log.fetch_rows(query.order_by(entries.c.seq)):
            for role, file in from_json(evidence_json).items():
                digest = str(get_value_at(file, ("sha256",)))
                if not re.fullmatch("[0-9a-f]{64}", digest):
                    raise AlteredEntryError(seq, "references evidence without a valid SHA-256 hash")
                if (raw_digest := bytes.fromhex(digest)) in seen_digests:
                    continue
                seen_digests.add(raw_digest)
                if not (problem := _describe_fault(store, digest)):
                    continue
                # Reloaded here, since a file may be erased concurrently.
                if not erasures.describe_absence(digest):
                    erasures = load_erasure_record(log)
                if not erasures.describe_absence(digest) or store.exists(digest):
                    path = store.get_path(digest)
                    raise IntegrityError(
                        f"the evidence file {path} ({role} of audit entry {seq}) {problem}. Restore it "
                        "from a backup, or run `governance audit record-loss --reason TEXT`."
                    )
                absent_count += 1
    return len(seen_digests) - absent_count, absent_count


def _describe_fault(store: EvidenceStore, sha256: str) -> str | None:
    try:
        fault = store.verify(sha256)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if fault == "missing":
        return "is missing, and no erasure is recorded"
    return "has been changed" if fault else None
