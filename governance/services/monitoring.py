"""The typed queries and late-row corrections that the daemon needs: `Workspace.monitoring`."""

from collections.abc import Iterator
from datetime import datetime
from importlib import import_module
from pathlib import Path
from zoneinfo import ZoneInfo

from governance.audit.erasures import load_erasure_record
from governance.evidence.store import Source
from governance.history.entries import Iteration
from governance.history.records import (
    BatchRecord,
    BatchSizeRecord,
    Record,
    TimeRecord,
    find_last_record,
    stream_records,
)
from governance.history.repository import DeviceHistory, get_device_state
from governance.periods import Period, Timestamp, format_timestamp
from governance.policy.schema import Policy
from governance.policy.state import State
from governance.services.context import WorkspaceContext
lazy from governance.services import late_rows

# A page size at which one query returns every batch.
_ALL_BATCHES = 2**20


class _RunRecord(TimeRecord):
    # Present if the writer's clock was behind the previous entry.
    clock_time: Timestamp | None = None


class _PeriodRecord(TimeRecord):
    period: Period | None = None


class _WatchdogRecord(Record):
    iterations: list[int] = []


class Monitoring:
    """What the daemon reads to plan its tasks and check its deadlines, and its corrections of batches."""

    def __init__(self, context: WorkspaceContext) -> None:
        """Operate on the log and the evidence store of `context`."""
        self._context = context
        self._log = context.log

    def list_device_ids(self) -> list[str]:
        """Return the ids of the registered devices, sorted."""
        return sorted(self._log.get_states())

    def get_state(self, device: str) -> State:
        """Return the current state of `device`."""
        return get_device_state(self._log, device)

    def get_timezone(self, device: str) -> ZoneInfo:
        """Return the time zone of the active policy of `device`."""
        return self.get_state(device).zone

    def get_policy(self, device: str) -> Policy:
        """Return the active policy of `device`."""
        return DeviceHistory(self._log, device).policy

    def get_erased_hashes(self) -> set[str]:
        """Return the SHA-256 of each erased evidence file."""
        return set(load_erasure_record(self._log).erased)

    def find_last_seq(self, device: str) -> int | None:
        """Return the seq of the last entry of `device`, or None."""
        record = find_last_record(self._log, Record, device=device)
        return record.seq if record else None

    def get_last_run_time(self, kind: str) -> datetime:
        """Return the writer's clock time at the last entry of `kind`, or else at the log's first entry."""
        record = find_last_record(self._log, _RunRecord, kind=kind) or _RunRecord(**self._log.get(0))
        return record.clock_time or record.time

    def find_first_release_time(self, device: str) -> datetime | None:
        """Return the time of the first release of `device`, or None."""
        releases = list(DeviceHistory(self._log, device).iter_releases())
        return releases[-1].time if releases else None

    def find_last_resumption_time(self, device: str) -> datetime | None:
        """Return the time at which a suspension of `device` was last lifted, or None."""
        record = find_last_record(self._log, TimeRecord, device=device, kind="resumption")
        return record.time if record else None

    def get_refusal_times(self, device: str) -> dict[str, datetime]:
        """Return the time of each refusal for `device`, by idempotency key."""
        records = stream_records(self._log, TimeRecord, device=device, kind="refusal")
        return {record.key: record.time for record in records if record.key}

    def get_label_query_keys(self, device: str) -> set[str]:
        """Return the idempotency keys of the completed label queries of `device`."""
        records = stream_records(self._log, TimeRecord, device=device, kind="labels_query")
        return {record.key for record in records if record.key}

    def get_reported_iterations(self, device: str) -> set[int]:
        """Return the iterations of `device` whose labels were already reported as overdue."""
        records = stream_records(self._log, _WatchdogRecord, device=device, kind="watchdog")
        return {iteration for record in records for iteration in record.iterations}

    def list_batches(self, device: str, ends_after: datetime | None = None) -> list[BatchSizeRecord]:
        """Return the batches of `device` that end after `ends_after`, the latest period first."""
        records = DeviceHistory(self._log, device).iter_batch_records(
            BatchSizeRecord,
            expected_count=_ALL_BATCHES,
            ends_after=format_timestamp(ends_after) if ends_after else None,
        )
        return list(records)

    def iter_batch_arrivals(self, device: str) -> Iterator[tuple[Period, datetime]]:
        """Yield the period and first evaluation time of each batch of `device`, the latest period first."""
        history = DeviceHistory(self._log, device)
        for batch in history.iter_batch_records(BatchRecord):
            (first_record,) = history.find_records(
                TimeRecord, kind="iteration", iteration=batch.iteration, limit=1
            )
            yield batch.period, first_record.time

    def list_evaluated_periods(self, device: str, since: datetime) -> list[tuple[Period, datetime]]:
        """Return the period and evaluation time of each batch of `device` evaluated at or after `since`."""
        records = stream_records(self._log, _PeriodRecord, device=device, kind="iteration", since=since)
        return [(record.period, record.time) for record in records if record.period]

    def find_queried_batch(self, device: str, period: Period) -> Iteration | None:
        """Return the stored batch of `device` that a query may have produced for exactly `period`."""
        return late_rows.find_queried_batch(self._context, device, period)

    def evaluate_file(
        self, device: str, path: Path, period: Period | None, on_correction: late_rows.CorrectionCallback
    ) -> list[Iteration]:
        """Evaluate `path` as the batch of `device` for `period`, or as a correction if it extends a batch.

        `on_correction` receives the device and a description of each correction.
        """
        return late_rows.evaluate_file(self._context, device, path, period, on_correction)

    def evaluate_query_result(
        self, previous: Iteration, rows: Source, on_correction: late_rows.CorrectionCallback
    ) -> list[Iteration]:
        """Correct the batch of `previous` if `rows` has additional cases, and call `on_correction`."""
        return late_rows.evaluate_query_result(self._context, previous, rows, on_correction)

    def preload_pipeline(self) -> None:
        """Import the evaluation modules now, which are otherwise imported by the first submission."""
        for module_name in ("governance.services.evaluate", "governance.evaluation.pipeline"):
            import_module(module_name)
