"""The daemon's main loop: run every job once, or each on its own timer until stopped."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from logging import ERROR, WARNING

lazy from apscheduler.events import EVENT_JOB_ERROR
lazy from apscheduler.executors.pool import ThreadPoolExecutor
lazy from apscheduler.schedulers.background import BackgroundScheduler

from governance.daemon import inbox, inbox_worker
from governance.daemon.job_runner import JobRunner
from governance.daemon.json_logging import describe_error, log_event
from governance.daemon.scheduler import create_jobs
from governance.daemon.settings import Settings
from governance.daemon.submissions import SubmissionResult
from governance.daemon.watchdogs import Watchdogs
lazy from governance.daemon import monitoring
lazy from governance.daemon.notifications import Notifier

POLL_SECONDS = 1
# The number of source and scheduled jobs that run concurrently. Each can hold a batch in memory.
JOB_THREAD_COUNT = 4


class Daemon:
    """The inbox, the configured jobs, the watchdogs and the notifiers of one workspace."""

    def __init__(self, runner: JobRunner, settings: Settings, *, use_worker: bool = False) -> None:
        """Create the jobs in `settings`, to run through `runner`.

        With `use_worker`, a long inbox gets a worker process, which opens the workspace as a command does.
        """
        runner.workspace.require_permission("submit")
        self.runner = runner
        self.settings = settings
        self.notifiers = [
            Notifier(runner.workspace, name, receiver) for name, receiver in settings.receivers.items()
        ]
        self.jobs = create_jobs(runner, settings)
        self._use_worker = use_worker
        watchdogs = Watchdogs(runner, settings)
        self._check_deadlines = partial(runner.attempt_job, "deadlines", watchdogs.check_deadlines)
        self._check_clock = partial(runner.attempt_job, "clock", watchdogs.check_clock, requires_lock=False)
        self._report_failures = partial(
            runner.attempt_job, "failures", watchdogs.report_failures, requires_lock=False
        )

    def run_once(self) -> list[SubmissionResult]:
        """Register new receivers, then run one cycle."""
        self._create_cursors()
        return self.run_cycle()

    def run_cycle(self) -> list[SubmissionResult]:
        """Run everything that is due, sequentially, and return the results of the submissions."""
        results = self._process_inbox()
        for job in self.jobs:
            results += job.run()
        self._check_deadlines()
        self._check_clock()
        self._report_failures()
        for notifier in self.notifiers:
            notifier.deliver_pending(self.runner)
        return results

    def run_forever(self) -> None:
        """Run until the runner's stop event is set."""
        runner = self.runner
        # A slow first submission after each start would be the most likely one to be interrupted by a kill.
        runner.workspace.monitoring.preload_pipeline()
        self._create_cursors()
        timer = self._create_timer()
        with ExitStack() as stack:
            stack.enter_context(monitoring.hold_heartbeat_lock(runner))
            if self.settings.monitoring:
                stack.enter_context(
                    monitoring.serve_endpoints(self.settings.monitoring, runner, self.notifiers)
                )
            timer.start()
            log_event("started", home=str(runner.workspace.home), receivers=len(self.notifiers))
            if not self.notifiers:
                log_event("no receivers are configured, so alarms and failures send no notification", WARNING)
            # A signal handler sets the event, and would deadlock if this thread were waiting on it.
            while not runner.stop_event.is_set():
                time.sleep(0.1)
                _reset_stalled_timers(timer)
            log_event("stopping")
            timer.shutdown(wait=True)
        log_event("stopped")

    def _create_cursors(self) -> None:
        for notifier in self.notifiers:
            notifier.create_cursors()

    def _process_inbox(self) -> list[SubmissionResult]:
        if self._use_worker:
            return inbox_worker.process_inbox(self.runner)
        return list(inbox.process_submissions(self.runner))

    def _create_timer(self) -> BackgroundScheduler:
        """Return a scheduler that only polls the jobs, so a late or missed poll loses no work."""
        # Each of these has its own thread, so that a slow or unavailable source cannot block it.
        dedicated_callbacks: list[tuple[Callable[[], object], int]] = [
            (self._process_inbox, POLL_SECONDS),
            (partial(monitoring.write_heartbeat, self.runner), 5),
            (self._check_deadlines, 60),
            (self._check_clock, 5),
            (self._report_failures, 5),
            *((partial(notifier.deliver_pending, self.runner), POLL_SECONDS) for notifier in self.notifiers),
        ]
        timer = BackgroundScheduler(
            executors={
                "default": ThreadPoolExecutor(len(dedicated_callbacks)),
                "jobs": ThreadPoolExecutor(JOB_THREAD_COUNT),
            },
            job_defaults={"coalesce": True, "max_instances": 1, "misfire_grace_time": None},
            timezone=UTC,
        )
        timer.add_listener(
            lambda event: log_event("failed", ERROR, error=describe_error(event.exception)), EVENT_JOB_ERROR
        )
        add_interval_job = partial(timer.add_job, trigger="interval", next_run_time=datetime.now(UTC))
        for callback, interval_seconds in dedicated_callbacks:
            add_interval_job(callback, seconds=interval_seconds)
        for job in self.jobs:
            add_interval_job(job.run, seconds=POLL_SECONDS, executor="jobs")
        return timer


def _reset_stalled_timers(timer: BackgroundScheduler) -> None:
    """Reschedule the jobs of `timer` after the wall clock steps back, which would suspend them that long."""
    for job in timer.get_jobs():
        now = datetime.now(UTC)
        if job.next_run_time > now + job.trigger.interval + timedelta(seconds=1):
            job.modify(next_run_time=now)
