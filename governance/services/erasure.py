"""Erasing evidence files, and recording those that were lost."""

from collections.abc import Callable

from governance.audit.erasures import load_erasure_record
from governance.audit.log import Entry
from governance.errors import NotFoundError, RefusedError
from governance.filesystem import lock_path
from governance.history.events import ErasureEvent, ErasureRequestEvent, EvidenceLossEvent
from governance.history.records import EvidenceRecord, stream_records
from governance.services.context import WorkspaceContext, validate_reason


def erase_evidence(context: WorkspaceContext, sha256: str, reason: str) -> Entry:
    """Delete the evidence file `sha256` (at least its first 12 digits) permanently, and log `reason`."""
    context.require_permission("manage")
    reason = validate_reason(reason, "an erasure")
    prefix = _parse_hash_prefix(sha256)
    record = load_erasure_record(context.log)
    known_hashes = {
        *context.store.list_hashes(),
        *record.pending,
        *(record.lost.keys() - record.erased.keys()),
    }
    if not (matches := sorted(file_hash for file_hash in known_hashes if file_hash.startswith(prefix))):
        raise NotFoundError(
            "no evidence file has that hash; `governance audit show SEQ` lists an entry's files"
        )
    _, erasures = erase_files(context, ErasureRequestEvent(files=matches[:1], reason=reason))
    return erasures[matches[0]]


def erase_files(
    context: WorkspaceContext,
    request: ErasureRequestEvent,
    delete_copies: Callable[[], None] = lambda: None,
) -> tuple[Entry, dict[str, Entry]]:
    """Erase the files of `request` and of any interrupted erasure. Return the request and erasure entries.

    `delete_copies` is called once the request is logged, to delete copies outside the evidence store.
    """
    with lock_path(context.home):  # Excludes backups and other erasures.
        request_entry = context.append_event(request)
        delete_copies()
        pending = load_erasure_record(context.log).pending
        for sha256 in pending:
            context.store.erase(sha256)
        with context.log.transaction() as tx:
            return request_entry, {
                sha256: context.append_event(
                    ErasureEvent(erased=sha256, reason=entry["reason"], request_seq=entry["seq"]), tx=tx
                )
                for sha256, entry in pending.items()
            }


def record_loss(context: WorkspaceContext, reason: str, sha256: str | None = None) -> list[Entry]:
    """Log with `reason` that the evidence file `sha256` (default: each such file) is missing or damaged."""
    context.require_permission("manage")
    reason = validate_reason(reason, "a loss")
    prefix = "" if sha256 is None else _parse_hash_prefix(sha256)
    record = load_erasure_record(context.log)
    entries = stream_records(context.log, EvidenceRecord)
    hashes = {file.sha256 for entry in entries for file in entry.evidence.values()}
    problems_by_hash = {}
    for file_hash in sorted(file_hash for file_hash in hashes if file_hash.startswith(prefix)):
        problem = context.store.verify(file_hash)
        if problem == "damaged" or (problem and not record.describe_absence(file_hash)):
            problems_by_hash[file_hash] = problem
    if not problems_by_hash:
        raise NotFoundError(
            "no evidence file that the log references is damaged, or missing without a record"
        )
    with lock_path(context.home):
        with context.log.transaction() as tx:
            losses = [
                context.append_event(
                    EvidenceLossEvent(sha256=file_hash, problem=problem, reason=reason), tx=tx
                )
                for file_hash, problem in problems_by_hash.items()
            ]
        for file_hash, problem in problems_by_hash.items():
            if problem == "damaged":
                context.store.quarantine(file_hash)
            context.store.delete_derived(file_hash)
    return losses


def _parse_hash_prefix(sha256: str) -> str:
    prefix = sha256.strip().lower()
    if len(prefix) < 12 or prefix.strip("0123456789abcdef"):
        raise RefusedError("sha256 must be the file's SHA-256, or at least its first 12 digits", found=sha256)
    return prefix
