"""The interface of a job, and scheduled jobs, which plan their remaining tasks from the audit log."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple, Protocol

from governance.daemon.job_runner import JobRunner
from governance.daemon.settings import PeriodicSettings
from governance.daemon.submissions import SubmissionResult, SubmitCallback, submit_input
from governance.errors import GovernanceError
from governance.hashing import hash_values
from governance.workspace import Workspace

# The data of a refused or empty period may only be late, so the task is retried, though logged once.
RETRY_WINDOW = timedelta(days=7)
MIN_RETRY_INTERVAL = timedelta(hours=6)
# Submissions from other interfaces can add tasks to a plan.
REPLAN_INTERVAL = timedelta(hours=1)
MAX_TASKS_PER_ATTEMPT = 100


class UpcomingRun(NamedTuple):
    """One row of `governance schedule`. The field names are its JSON keys."""

    job: str
    # None for a job that runs when data arrives.
    time: datetime | None
    what: str
    # The number of tasks or files that are due now.
    due: int


class Job(Protocol):
    """A unit of work that the daemon polls."""

    def run(self) -> list[SubmissionResult]:
        """Process everything that is due, and return the results of the submissions."""

    def get_upcoming_run(self) -> UpcomingRun | None:
        """Return the next run, or None if nothing is planned."""


class Task(NamedTuple):
    """One step of a scheduled job."""

    due_time: datetime
    description: str
    callback: Callable[[], list[SubmissionResult] | None]


@dataclass
class ScheduledJob:
    """A job whose `plan_tasks` yields its remaining tasks, up to the first that is not yet due."""

    runner: JobRunner
    name: str
    plan_tasks: Callable[[], Iterable[Task]]
    is_ready: Callable[[], bool] = lambda: True
    # A job whose plan depends on the results of this one.
    dependent_job: ScheduledJob | None = None
    _idle_until: datetime | None = None
    _planned_at: datetime | None = None

    def run(self) -> list[SubmissionResult]:
        """Run all due tasks in order."""
        clock = self.runner.workspace.log.clock
        results = list[SubmissionResult]()
        callback = partial(self._run_due_tasks, results, set())
        if self._planned_at and clock() < self._planned_at:
            self._idle_until = None  # The clock was stepped back.
        while not (self._idle_until and clock() < self._idle_until):
            if not self.runner.attempt_job(self.name, callback):
                break
        return results

    def get_upcoming_run(self) -> UpcomingRun | None:
        """Return the earliest planned task and the number of due tasks."""
        now = self.runner.workspace.log.clock()
        tasks = list(self.plan_tasks())
        if not tasks:
            return None
        due_time, description = min((task.due_time, task.description) for task in tasks)
        return UpcomingRun(self.name, due_time, description, sum(task.due_time <= now for task in tasks))

    def _run_due_tasks(
        self, results: list[SubmissionResult], completed_ids: set[tuple[datetime, str]]
    ) -> None:
        now = self._planned_at = self.runner.workspace.log.clock()
        tasks = list(self.plan_tasks())
        due_tasks = [task for task in tasks if task.due_time <= now][:MAX_TASKS_PER_ATTEMPT]
        if not due_tasks:
            self._idle_until = min([now + REPLAN_INTERVAL, *(task.due_time for task in tasks)])
            return
        self._idle_until = None
        if not self.is_ready():
            self._idle_until = now + timedelta(minutes=1)
            return
        for task in due_tasks:
            if self.runner.stop_event.is_set():
                return
            if (task_id := (task.due_time, task.description)) in completed_ids:
                raise GovernanceError(f"the task {task.description!r} completed, but has no audit log entry")
            completed_ids.add(task_id)
            results.extend(task.callback() or [])
            if self.dependent_job:
                self.dependent_job._idle_until = None


class PeriodTask(NamedTuple):
    """A submission that is due at the first scheduled run `delay_days` after `period_end`."""

    period_end: datetime
    delay_days: int
    # Part of the idempotency key of a refusal, so the wording must not change.
    description: str
    callback: SubmitCallback


class PeriodPlanner:
    """Assigns due times to the period tasks of one device, and retries those that were refused."""

    def __init__(self, workspace: Workspace, device: str, schedule: PeriodicSettings) -> None:
        """Plan for `device` in `workspace`, at the run times of `schedule`."""
        self._workspace = workspace
        self._device = device
        self._schedule = schedule
        # The time of this process's last attempt at each refused task, by idempotency key.
        self._attempt_times: dict[str, datetime] = {}

    def plan_tasks(self, period_tasks: Iterable[PeriodTask]) -> Iterator[Task]:
        """Yield `period_tasks` at their first run or next retry, up to the first new one not yet due."""
        monitoring = self._workspace.monitoring
        timezone = monitoring.get_timezone(self._device)
        now = self._workspace.log.clock()
        refusal_times = monitoring.get_refusal_times(self._device)
        for task in period_tasks:
            due_time = self._schedule.get_first_run_time(task.period_end, task.delay_days, timezone)
            key = hash_values("refusal", self._device, task.description, task.period_end)
            if refusal_time := refusal_times.get(key):
                # A future time was recorded before the clock was stepped back, so it is ignored.
                past_times = [
                    time for time in (refusal_time, self._attempt_times.get(key)) if time and time <= now
                ]
                due_time = now
                if past_times:
                    due_time = self._schedule.get_next_run_time(
                        max(past_times) + MIN_RETRY_INTERVAL, timezone
                    )
                if max(due_time, now) > refusal_time + RETRY_WINDOW:
                    continue
            yield Task(due_time, task.description, partial(self._submit_task, task, key))
            if due_time > now and not refusal_time:
                return

    def _submit_task(self, task: PeriodTask, key: str) -> list[SubmissionResult]:
        result, refusal = submit_input(self._workspace, task.description, self._device, task.callback, key)
        if refusal:
            self._attempt_times[key] = self._workspace.log.clock()
        return [result]
