"""Scheduled jobs for the audit log itself: verification, checkpoint files and trusted timestamps."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from governance.audit.checkpoint import Checkpoint
from governance.audit.clock import MAX_SKEW
from governance.daemon.job_runner import JobRunner
from governance.daemon.jobs import ScheduledJob, Task
from governance.daemon.json_logging import log_event
from governance.daemon.settings import CheckpointSettings, ScheduleSettings, Settings, TimestampSettings
from governance.filesystem import write_atomically
from governance.history.events import CheckpointEvent, VerificationEvent
from governance.workspace import Workspace


def create_maintenance_jobs(runner: JobRunner, settings: Settings) -> Iterator[ScheduledJob]:
    """Yield the verification job and the optional jobs in `settings`, to run through `runner`."""
    workspace = runner.workspace

    def create_job(
        name: str, schedule: ScheduleSettings, entry_kind: str, callback: Callable[[], None]
    ) -> ScheduledJob:
        return ScheduledJob(runner, name, partial(_plan_next_run, workspace, schedule, entry_kind, callback))

    yield create_job(
        "verify", settings.verify, "verification", partial(_verify_log, workspace, settings.checkpoints)
    )
    if checkpoints := settings.checkpoints:
        yield create_job(
            "checkpoint", checkpoints, "checkpoint", partial(_write_checkpoint, workspace, checkpoints)
        )
    if timestamps := settings.timestamps:
        yield create_job(
            "timestamp", timestamps, "timestamp", partial(_create_timestamp, workspace, timestamps)
        )


def _plan_next_run(
    workspace: Workspace, schedule: ScheduleSettings, entry_kind: str, callback: Callable[[], None]
) -> Iterator[Task]:
    """Yield the first run after the last entry of `entry_kind`. Missed runs coalesce into one."""
    now = workspace.log.clock()
    last_run_time = workspace.monitoring.get_last_run_time(entry_kind)
    # A run with a future time would otherwise postpone the next run until then.
    due_time = now if last_run_time > now + MAX_SKEW else schedule.get_next_run_time(last_run_time, UTC)
    yield Task(due_time, f"{entry_kind} of the log", callback)


def _verify_log(workspace: Workspace, settings: CheckpointSettings | None) -> None:
    checkpoint_path = None
    if settings:
        checkpoint_path = _find_latest_checkpoint(workspace.home / settings.folder, workspace.log.clock())
    result = workspace.audit.verify(checkpoint_path, indexes=True)
    workspace.append_event(
        VerificationEvent(size=result.size, root=result.root, evidence_files=result.evidence_files)
    )
    log_event("verified", size=result.size)


def _create_timestamp(workspace: Workspace, settings: TimestampSettings) -> None:
    timestamp = workspace.audit.create_timestamp(settings.url, workspace.home / settings.certificate)
    log_event("timestamp", size=timestamp.size, existed_by=timestamp.time)


def _write_checkpoint(workspace: Workspace, settings: CheckpointSettings) -> None:
    checkpoint = workspace.audit.checkpoint()
    directory = workspace.home / settings.folder
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / _get_checkpoint_name(workspace.log.clock())
    with write_atomically(path) as file:
        file.write(checkpoint.note.encode())
    path.chmod(0o644)  # Other users archive this file, and it contains only a size, a hash and a signature.
    workspace.append_event(CheckpointEvent(size=checkpoint.size, file=path.name))
    log_event("checkpoint", size=checkpoint.size, file=path.name)


def _find_latest_checkpoint(directory: Path, now: datetime) -> Path | None:
    """Return the last file in `directory` by name. Skip names after `now` unless they cover more entries."""
    paths = sorted(directory.glob("*Z.checkpoint"))
    past_paths = [path for path in paths if path.name <= _get_checkpoint_name(now)]
    return max([*past_paths[-1:], *paths[-1:]], key=lambda path: Checkpoint.read(path).size, default=None)


def _get_checkpoint_name(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y%m%dT%H%M%S}Z.checkpoint"
