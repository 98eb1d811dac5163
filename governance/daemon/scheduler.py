"""Build the daemon's jobs from its settings, and list their upcoming runs."""

from collections.abc import Iterator, Sequence
from functools import partial

from governance.daemon import inbox
from governance.daemon.cron import iter_periods
from governance.daemon.job_runner import JobRunner
from governance.daemon.jobs import Job, PeriodPlanner, PeriodTask, ScheduledJob, Task, UpcomingRun
from governance.daemon.json_logging import log_event
from governance.daemon.maintenance import create_maintenance_jobs
from governance.daemon.settings import PsurSettings, Settings
from governance.daemon.sources.base import Source, create_sources
from governance.hashing import hash_values
from governance.history.entries import Iteration
from governance.history.events import ReportFiledEvent
from governance.periods import Period, format_period_bounds, parse_time
from governance.workspace import Workspace


def create_jobs(runner: JobRunner, settings: Settings) -> list[Job]:
    """Return the source, PSUR and maintenance jobs that `settings` configures, to run through `runner`."""
    jobs: list[Job] = []
    for device, device_settings in settings.devices.items():
        sources = create_sources(runner, device, device_settings)
        jobs += [job for source in sources for job in source.list_jobs()]
        if device_settings.psur:
            jobs.append(_create_psur_job(runner, device, device_settings.psur, sources))
    return [*jobs, *create_maintenance_jobs(runner, settings)]


def list_upcoming_runs(workspace: Workspace, jobs: Sequence[Job]) -> list[UpcomingRun]:
    """Return the next run of the inbox of `workspace` and of each of `jobs`, unscheduled ones first."""
    inbox_run = UpcomingRun("inbox", None, "submissions", len(inbox.list_pending_submissions(workspace.home)))
    runs = [run for job in jobs if (run := job.get_upcoming_run())]
    scheduled_runs = sorted((run for run in runs if run.time), key=lambda run: (run.time, run.what))
    return [inbox_run, *(run for run in runs if not run.time), *scheduled_runs]


def _create_psur_job(
    runner: JobRunner, device: str, settings: PsurSettings, sources: Sequence[Source]
) -> Job:
    workspace = runner.workspace
    planner = PeriodPlanner(workspace, device, settings)

    def iter_period_tasks() -> Iterator[PeriodTask]:
        timezone = workspace.monitoring.get_timezone(device)
        for period in iter_periods(settings.every, parse_time(settings.start, timezone), timezone):
            key = hash_values("psur", device, format_period_bounds(period))
            if not workspace.log.find_by_key(key):
                callback = partial(write_psur, period, key)
                yield PeriodTask(period.end, settings.delay_days, f"PSUR {period.label}", callback)

    def write_psur(period: Period, key: str, _: Workspace) -> list[Iteration]:
        file_name = f"{device}-psur-{period.label.replace('/', '_').replace(':', '')}.pdf"
        output_path = workspace.home / settings.folder / file_name
        report = workspace.report.psur(
            device, format_period_bounds(period), output_path, key=hash_values("issue", key)
        )
        # A report is issued before its file is written, so only this entry marks the task as complete.
        workspace.append_event(ReportFiledEvent(report=report.seq), device=device, key=key)
        log_event("report", device=device, file=file_name)
        return []

    def plan_tasks() -> Iterator[Task]:
        return planner.plan_tasks(iter_period_tasks())

    def is_ready() -> bool:
        """Return whether the device has no pending data, which the report would omit."""
        if any(source.has_pending_data() for source in sources):
            return False
        return device not in map(inbox.read_device_id, inbox.list_pending_submissions(workspace.home))

    return ScheduledJob(runner, f"psur/{device}", plan_tasks, is_ready)
