"""Record rows that arrive after their batch was evaluated as a correction of that batch."""

import shutil
from collections.abc import Callable
from copy import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from governance.errors import RefusedError
from governance.evaluation.periods import attribute_batch
from governance.evaluation.submission import Submission
from governance.evidence.store import File, Source
from governance.hashing import hash_values
from governance.history.entries import Iteration
from governance.history.events import WatchdogEvent
from governance.history.records import BatchFileRecord, BatchRecord, EvidenceRecord
from governance.history.repository import DeviceHistory
from governance.ingest.batch import Batch, read_batch
from governance.ingest.parsers.ids import find_row_indices
from governance.periods import Period, format_period_bounds, format_timestamp
from governance.services.context import WorkspaceContext
from governance.services.evaluate import evaluate_and_record
from governance.services.labels import add_labels

# A file without a period in its name is compared with this many of the latest batches.
RECENT_BATCH_COUNT = 50

# Receives the device and a description of each correction.
type CorrectionCallback = Callable[[str, str], None]


class RowDifference(NamedTuple):
    """How a new export differs from the stored batch."""

    # Cases that are new, or that had no score before.
    added_count: int
    missing_count: int
    rescored_count: int


def evaluate_file(
    context: WorkspaceContext,
    device: str,
    path: Path,
    period: Period | None,
    on_correction: CorrectionCallback,
) -> list[Iteration]:
    """Evaluate `path` for `device` and `period`, as a correction if it is a superset of an earlier batch.

    `on_correction` receives the device and a description of each correction.
    """
    history = DeviceHistory(context.log, device)
    previous = (
        _find_overlapping_batch(history, period) if period else _find_prefix_batch(context, history, path)
    )
    if previous is not None and _is_stored(context, previous):
        with context.store.create_scratch_directory() as directory:
            complete_path = _prepend_stored_rows(context, history, previous, path, directory)
            if entries := _correct_from_file(context, history, previous, complete_path, on_correction):
                return entries
    return [
        evaluate_and_record(
            context, device, batch=path, period=format_period_bounds(period) if period else None
        )
    ]


def find_queried_batch(context: WorkspaceContext, device: str, period: Period) -> Iteration | None:
    """Return the stored batch of `device` that a query may have produced for exactly `period`."""
    previous = _find_overlapping_batch(DeviceHistory(context.log, device), period)
    if previous is None or previous.period != period or not _is_stored(context, previous):
        return None
    return previous if previous.evidence["batch"].format == "parquet" else None


def evaluate_query_result(
    context: WorkspaceContext, previous: Iteration, rows: Source, on_correction: CorrectionCallback
) -> list[Iteration]:
    """Correct `previous` if `rows`, the current result of its query, has additional cases.

    `on_correction` receives the device and a description of the correction.
    """
    history = DeviceHistory(context.log, previous.device)
    with context.store.stage(rows, "batch") as staged:
        if staged.evidence == previous.evidence["batch"]:
            return _complete_correction(context, previous, on_correction) if previous.corrects else []
        if previous.corrects and not context.log.find_by_key(_get_finding_key(previous)):
            return []  # A manual correction takes precedence over the source.
        difference = _compare_rows(context, history, previous, read_batch(staged, history.policy))
    if not difference.added_count:
        return []
    if difference.missing_count:
        raise RefusedError(
            f"the source has {difference.added_count:,} late rows for iteration {previous.iteration}, but no "
            f"longer has {difference.missing_count:,} of its rows; submit the full period with --correction"
        )
    return _submit_correction(context, previous, rows, on_correction)


def _find_overlapping_batch(history: DeviceHistory, period: Period) -> Iteration | None:
    records = history.iter_batch_records(
        BatchRecord, starts_before=format_timestamp(period.end), ends_after=format_timestamp(period.start)
    )
    return next((history.get_iteration(record.iteration) for record in records), None)


def _find_prefix_batch(context: WorkspaceContext, history: DeviceHistory, path: Path) -> Iteration | None:
    records = history.iter_batch_records(BatchFileRecord, expected_count=RECENT_BATCH_COUNT)
    for record in islice(records, RECENT_BATCH_COUNT):
        if record.file and context.store.is_prefix_of(record.file.sha256, path):
            return history.get_iteration(record.iteration)
    return None


def _is_stored(context: WorkspaceContext, entry: Iteration) -> bool:
    """Return whether the batch of `entry` is stored. Correcting an erased one would store it again."""
    return "batch" in entry.evidence and context.store.exists(entry.evidence["batch"].sha256)


def _prepend_stored_rows(
    context: WorkspaceContext, history: DeviceHistory, previous: Iteration, path: Path, directory: Path
) -> Path:
    """Return `path`, or the stored batch joined with it if it has no header.

    A writer that appends by name creates such a file once the first part has been processed.
    """
    evidence = previous.evidence["batch"]
    if evidence.format != "csv" or _is_batch(context, history, path):
        return path
    joined_path = directory / path.name
    with joined_path.open("wb") as joined:
        for part_path in (context.store.open(evidence).path, path):
            with part_path.open("rb") as part:
                shutil.copyfileobj(part, joined)
    return joined_path if _is_batch(context, history, joined_path) else path


def _is_batch(context: WorkspaceContext, history: DeviceHistory, path: Path) -> bool:
    try:
        with context.store.stage(path, "batch") as staged:
            read_batch(staged, history.policy)
    except RefusedError:
        return False
    return True


def _correct_from_file(
    context: WorkspaceContext,
    history: DeviceHistory,
    previous: Iteration,
    path: Path,
    on_correction: CorrectionCallback,
) -> list[Iteration]:
    """Return no entries unless `path` is `previous`, or `previous` with more rows."""
    with context.store.stage(path, "batch") as staged:
        if staged.evidence == previous.evidence["batch"]:
            repeated = replace(previous, repeated=True)
            return [
                repeated,
                *(_complete_correction(context, previous, on_correction) if previous.corrects else []),
            ]
        batch = read_batch(staged, history.policy)
        if not context.store.is_prefix_of(previous.evidence["batch"].sha256, staged.path):
            difference = _compare_rows(context, history, previous, batch)
            if not difference.added_count or difference.missing_count or difference.rescored_count:
                return []
        if _find_replaced_iterations(context, history, previous, staged, batch) != [previous.iteration]:
            return []
    return _submit_correction(context, previous, path, on_correction)


def _find_replaced_iterations(
    context: WorkspaceContext, history: DeviceHistory, previous: Iteration, file: File, batch: Batch
) -> list[int]:
    """Return the iterations that `file` would supersede: all whose periods overlap its period."""
    period = _get_fixed_period(previous)
    submission = Submission({"batch": file}, period=period, scored_by=previous.scored_by, correction=True)
    return attribute_batch(history, submission, batch.time_range, context.log.clock()).corrects


def _get_fixed_period(entry: Iteration) -> Period | None:
    """Return the period of `entry`, or None if it derives from the time column and grows with the rows."""
    return entry.period if entry.period and entry.period.source != "time column" else None


def _compare_rows(
    context: WorkspaceContext, history: DeviceHistory, previous: Iteration, batch: Batch
) -> RowDifference:
    assert previous.batch
    file = context.store.open(previous.evidence["batch"])
    old_batch = read_batch(file, history.get_policy(previous.batch.read_by))
    row_indices = find_row_indices(old_batch.ids, batch.ids)
    matched_mask = row_indices >= 0
    old_scores = old_batch.cases.score.reshape(old_batch.row_count, -1)[matched_mask]
    new_scores = batch.cases.score.reshape(batch.row_count, -1)[row_indices[matched_mask]]
    unscored_mask = np.isnan(old_scores)
    newly_scored_count = (unscored_mask & ~np.isnan(new_scores)).any(axis=1).sum()
    return RowDifference(
        added_count=int(batch.row_count - matched_mask.sum() + newly_scored_count),
        missing_count=int((~matched_mask).sum()),
        rescored_count=int((~unscored_mask & (old_scores != new_scores)).any(axis=1).sum()),
    )


def _submit_correction(
    context: WorkspaceContext, previous: Iteration, rows: Source, on_correction: CorrectionCallback
) -> list[Iteration]:
    period = _get_fixed_period(previous)
    entry = evaluate_and_record(
        context,
        previous.device,
        batch=rows,
        period=format_period_bounds(period) if period else None,
        scored_by=previous.scored_by,
        correction=True,
    )
    return [entry, *_complete_correction(context, entry, on_correction)]


def _complete_correction(
    context: WorkspaceContext, entry: Iteration, on_correction: CorrectionCallback
) -> list[Iteration]:
    """Apply the replaced batch's label files to `entry`, then record the late rows.

    The `watchdog` entry is appended last, so after a crash its absence makes the next attempt resume.
    """
    if not entry.corrects or context.log.find_by_key(key := _get_finding_key(entry)):
        return []
    history = DeviceHistory(context.log, entry.device)
    previous = history.get_iteration(entry.corrects[0])
    label_entries = list[Iteration]()
    erased_count = 0
    for record in history.find_records(EvidenceRecord, kind="labels", iteration=previous.iteration):
        evidence = record.evidence["labels"]
        if context.store.exists(evidence.sha256):
            path = context.store.open(evidence).path
            # Each file has its own request key, or the last of the files A, B, A would count as a retry.
            keyed_context = context.with_submission(
                f"labels of entry {record.seq}", hash_values(key, record.seq)
            )
            label_entries += add_labels(keyed_context, entry.device, path, entry.iteration)
        else:
            erased_count += 1
    assert entry.period
    message = (
        f"Rows for {entry.period.label} arrived after it was evaluated. "
        f"Iteration {entry.iteration} replaces iteration {previous.iteration}."
    )
    if erased_count:
        message += f" Label files that were erased and no longer apply: {erased_count}."
    event = WatchdogEvent(event="late_rows", watch="late_rows", message=message)
    context.append_event(event, device=entry.device, key=key)
    on_correction(entry.device, message)
    return label_entries


def _get_finding_key(entry: Iteration) -> str:
    return hash_values("late rows", entry.device, entry.iteration)
