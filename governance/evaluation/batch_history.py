"""Queries for the batches that precede a new batch."""

from collections.abc import Iterator
from itertools import islice

from governance.evaluation.assessment import MeasuredBatch
from governance.history.records import BatchMetricsRecord, BatchRecord, StateRecord
from governance.history.repository import DeviceHistory
from governance.metrics.results import Figures, strip_merged_suffixes
from governance.periods import format_timestamp
from governance.policy.metric_names import strip_scope
from governance.policy.pooling.window import MAX_WINDOW_BATCHES, YEAR, BatchSummary, EvidenceWindow


def load_window(history: DeviceHistory, batch: MeasuredBatch, golden_figures: Figures) -> EvidenceWindow:
    """Return a window that ends with `batch`, after its version's batches of the past year in `history`.

    `golden_figures` are that version's results on the golden set.
    """
    window = EvidenceWindow(history.policy, golden_figures)
    if history.policy.pooled_rules:
        for summary in reversed(list(_load_earlier_summaries(history, batch))):
            window.append(summary)
    data = batch.data
    window.append(
        BatchSummary(
            period=batch.period,
            figures=strip_merged_suffixes(strip_scope("field", batch.figures)),
            coverage=batch.coverage,
            case_counts=strip_merged_suffixes(data.case_counts) if data else {},
            rows_per_patient=data.summary.rows / (data.summary.patients or data.summary.rows) if data else 1,
        )
    )
    return window


def iter_remaining_batches(
    history: DeviceHistory, superseded: list[int], starts_before: str | None = None
) -> Iterator[BatchRecord]:
    """Yield the batches of `history`, the latest first, except the `superseded` iterations.

    `starts_before` is a formatted timestamp that limits the start of their periods.
    """
    records = history.iter_batch_records(BatchRecord, starts_before=starts_before)
    return (record for record in records if record.iteration not in superseded)


def _load_earlier_summaries(history: DeviceHistory, batch: MeasuredBatch) -> Iterator[BatchSummary]:
    """Yield the latest first. A CAPA closure resets the window, so that a repaired fault stops alarming."""
    closure = history.find_last_record(StateRecord, kind="capa_closure")
    first_iteration = closure.state.iterations if closure and closure.state else 0
    prefixes = tuple({f"field.{rule.name.metric}" for rule in history.policy.pooled_rules})
    records = history.iter_batch_records_before(
        BatchMetricsRecord,
        batch.period,
        batch.iteration,
        version=batch.scored_by,
        ends_after=format_timestamp(batch.period.end - YEAR),
        expected_count=MAX_WINDOW_BATCHES,
    )
    for record in islice(records, MAX_WINDOW_BATCHES):
        if record.iteration >= first_iteration and record.iteration not in batch.corrects:
            yield _create_summary(record, prefixes)


def _create_summary(record: BatchMetricsRecord, prefixes: tuple[str, ...]) -> BatchSummary:
    row_count = record.row_count or 1  # Supplied figures have no row count.
    return BatchSummary(
        period=record.period,
        figures=strip_merged_suffixes(strip_scope("field", record.parse_figures(prefixes))),
        coverage=record.label_coverage,
        case_counts=strip_merged_suffixes(record.case_counts),
        rows_per_patient=row_count / (record.patient_count or row_count),
    )
