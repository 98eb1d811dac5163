"""A SQL database as a data source: one query per period for batches, late rows and labels."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

from governance.audit.clock import MAX_SKEW
from governance.daemon.cron import iter_periods
from governance.daemon.job_runner import JobRunner
from governance.daemon.jobs import PeriodPlanner, PeriodTask, ScheduledJob, Task
from governance.daemon.json_logging import log_late_rows
from governance.daemon.settings import SqlSettings
from governance.daemon.submissions import SubmissionResult, submit_input
from governance.errors import GovernanceError, RefusedError
from governance.evidence.store import Source
from governance.hashing import hash_values
from governance.history.entries import Iteration
from governance.history.events import LabelsQueryEvent
from governance.ingest.readers.sql import fetch_rows
from governance.periods import Period, format_period_bounds, format_timestamp, parse_time
from governance.workspace import Workspace

NO_ROWS = "has no rows"


class SqlSource:
    """The `Source` for `[devices.ID.sql]`."""

    def __init__(self, runner: JobRunner, device: str, settings: SqlSettings) -> None:
        """Query the database in `settings` for `device`, through `runner`."""
        self._runner = runner
        self._workspace = runner.workspace
        self._device = device
        self._settings = settings
        self._planner = PeriodPlanner(runner.workspace, device, settings)
        # No batch before this time remains to be queried, so the cost of planning does not grow with history.
        self._pending_since: datetime | None = None

        label_job = ScheduledJob(runner, f"labels/{device}", self._plan_labels) if settings.labels else None
        self._jobs = []
        if settings.batch:
            self._jobs.append(
                ScheduledJob(runner, f"sql/{device}", self._plan_batches, dependent_job=label_job)
            )
        if settings.batch and settings.late_rows_days:
            self._jobs.append(
                ScheduledJob(runner, f"late-rows/{device}", self._plan_late_rows, dependent_job=label_job)
            )
        if label_job:
            self._jobs.append(label_job)

    def list_jobs(self) -> list[ScheduledJob]:
        """Return the configured jobs for batches, late rows and labels."""
        return self._jobs

    def has_pending_data(self) -> bool:
        """Return whether any query is due."""
        now = self._workspace.log.clock()
        return any(task.due_time <= now for job in self._jobs for task in job.plan_tasks())

    def submit_batch(
        self, period: Period, workspace: Workspace, scored_by: str | None = None
    ) -> list[Iteration]:
        """Query the batch of `period`, which version `scored_by` scored, and evaluate it in `workspace`."""
        rows = self._fetch_rows(str(self._settings.batch), period)
        return [
            workspace.evaluate(
                self._device, batch=rows, period=format_period_bounds(period), scored_by=scored_by
            )
        ]

    def recheck_period(self, period: Period) -> list[SubmissionResult]:
        """Query the already evaluated `period` again. The result is empty if it has no late rows."""
        if not (previous := self._workspace.monitoring.find_queried_batch(self._device, period)):
            return []

        def correct_batch(workspace: Workspace) -> list[Iteration]:
            try:
                rows = self._fetch_rows(str(self._settings.batch), period)
            except RefusedError as error:
                if error.cause != NO_ROWS:
                    raise
                return []  # The source no longer retains this period.
            return workspace.monitoring.evaluate_query_result(previous, rows, log_late_rows)

        key = hash_values("late rows refusal", self._device, previous.iteration)
        result, _ = submit_input(
            self._workspace, f"late rows {period.label}", self._device, correct_batch, key
        )
        return [result] if result.entries or result.reason else []

    @property
    def _timezone(self) -> ZoneInfo:
        return self._workspace.monitoring.get_timezone(self._device)

    def _plan_batches(self) -> list[Task]:
        timezone = self._timezone
        start = self._pending_since or parse_time(self._settings.start, timezone)
        is_covered = create_coverage_predicate(self._workspace, self._device, start)
        starts_by_description = {}

        def iter_period_tasks() -> Iterator[PeriodTask]:
            for period in iter_periods(str(self._settings.every), start, timezone):
                if not is_covered(period):
                    description = f"batch {period.label}"
                    starts_by_description[description] = period.start
                    callback = partial(self.submit_batch, period)
                    yield PeriodTask(period.end, self._settings.delay_days, description, callback)

        tasks = list(self._planner.plan_tasks(iter_period_tasks()))
        self._pending_since = starts_by_description[tasks[0].description]
        return tasks

    def _plan_labels(self) -> Iterator[Task]:
        monitoring = self._workspace.monitoring
        start = parse_time(self._settings.start, self._timezone)
        completed_keys = monitoring.get_label_query_keys(self._device)
        period_tasks = []
        for batch in monitoring.list_batches(self._device):
            period = batch.period
            if batch.label_coverage >= 1 or period.source == "entry" or period.start < start:
                continue
            for delay_days in self._settings.labels_after_days:
                key = hash_values("labels", self._device, batch.iteration, delay_days)
                if key not in completed_keys:
                    description = (
                        f"labels {period.label} after {delay_days} days (iteration {batch.iteration})"
                    )
                    callback = partial(self._submit_labels, period, batch.iteration, key)
                    period_tasks.append(PeriodTask(period.end, delay_days, description, callback))
        period_tasks.sort(key=lambda task: task.period_end + timedelta(days=task.delay_days))
        return self._planner.plan_tasks(period_tasks)

    def _plan_late_rows(self) -> Iterator[Task]:
        """Yield the next scheduled run. A state file has the last run time, as most runs log no entry."""
        now = self._workspace.log.clock()
        file_name = f"{hash_values(self._device)[:32]}.rechecked"
        try:
            last_run_time = datetime.fromisoformat(self._runner.read_state_file(file_name).decode())
        except ValueError:
            last_run_time = None
        if last_run_time and last_run_time > now + MAX_SKEW:
            last_run_time = None

        def recheck_periods() -> list[SubmissionResult]:
            results = list[SubmissionResult]()
            for period in self._find_periods_to_recheck(last_run_time, now):
                if self._runner.stop_event.is_set():
                    return results
                results += self.recheck_period(period)
            self._runner.write_state_file(file_name, format_timestamp(now))
            return results

        due_time = self._settings.get_next_run_time(last_run_time, self._timezone) if last_run_time else now
        yield Task(due_time, "late rows", recheck_periods)

    def _find_periods_to_recheck(self, last_run_time: datetime | None, now: datetime) -> list[Period]:
        """Return the periods to query at `now`. Intervals grow with age, so a frequent schedule is cheap."""
        window_start = (last_run_time or now) - timedelta(days=self._settings.late_rows_days)
        start = parse_time(self._settings.start, self._timezone)
        due_periods = {}
        for period, evaluated_at in self._workspace.monitoring.list_evaluated_periods(
            self._device, window_start
        ):
            is_due = (
                not last_run_time
                or evaluated_at > now
                or _get_age_bucket(last_run_time - evaluated_at) != _get_age_bucket(now - evaluated_at)
            )
            if is_due and period.source == "stated" and period.start >= start:
                due_periods[period.start, period.end] = period
        return [due_periods[bounds] for bounds in sorted(due_periods)]

    def _submit_labels(
        self, period: Period, iteration: int, key: str, workspace: Workspace
    ) -> list[Iteration]:
        entries = workspace.labels(
            self._device, self._fetch_rows(str(self._settings.labels), period), iteration
        )
        # A result without new labels creates no `labels` entry, so this entry marks the task as complete.
        event = LabelsQueryEvent(for_iteration=iteration, new=not all(entry.repeated for entry in entries))
        self._workspace.append_event(event, device=self._device, key=key)
        return entries

    def _fetch_rows(self, query: str, period: Period) -> Source:
        try:
            url = self._settings.url.read_secret(self._workspace.home)
        except RefusedError as error:  # A missing secret fails the job and does not refuse the period.
            raise GovernanceError(error.loggable) from None
        return fetch_rows(url, query, period, self._timezone, self._settings.timeout_seconds)


def create_coverage_predicate(workspace: Workspace, device: str, since: datetime) -> Callable[[Period], bool]:
    """Return a predicate: whether the batches of `device` in `workspace` cover a period after `since`.

    Only explicit periods count, which never overlap: a time column does not prove that a batch is complete.
    """
    starts = list[datetime]()
    ends = list[datetime]()
    for batch in reversed(workspace.monitoring.list_batches(device, ends_after=since)):
        if batch.period.source != "stated":
            continue
        if ends and batch.period.start <= ends[-1]:
            ends[-1] = max(ends[-1], batch.period.end)
        else:
            starts.append(batch.period.start)
            ends.append(batch.period.end)

    def is_covered(period: Period) -> bool:
        index = bisect_right(starts, period.start) - 1
        return index >= 0 and period.end <= ends[index]

    return is_covered


def _get_age_bucket(age: timedelta) -> int:
    """Return the integer logarithm of `age` in seconds, to base 1.5."""
    return int(math.log(max(age.total_seconds(), 1), 1.5))
