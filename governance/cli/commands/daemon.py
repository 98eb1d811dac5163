"""The `daemon`, `schedule`, `health`, `notify` and `backfill` commands."""

import signal
from collections.abc import Iterable
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from governance.cli.context import Context, open_workspace
from governance.cli.output import print_line, print_result, print_table
from governance.cli.parameters import DeviceArgument, create_group, declare_argument, declare_option
from governance.errors import GovernanceError, RefusedError
lazy from governance.daemon import json_logging, monitoring
lazy from governance.daemon.backfill import backfill_from_sql, backfill_from_table
lazy from governance.daemon.job_runner import JobRunner
lazy from governance.daemon.notification_content import Notification
lazy from governance.daemon.scheduler import list_upcoming_runs
lazy from governance.daemon.service import Daemon
lazy from governance.daemon.settings import load_settings
lazy from governance.daemon.submissions import SubmissionResult
lazy from governance.workers import configure_worker_environment

commands = create_group()

SettingsOption = Annotated[
    Path | None,
    declare_option("--settings FILE", "The daemon's settings, if not the workspace's daemon.toml."),
]


@commands.command("daemon")
def run_daemon(
    context: Context,
    once: Annotated[bool, declare_option("--once", "Run every due job, then exit.")] = False,
    settings_path: SettingsOption = None,
) -> None:
    """Process submissions, run schedules and watchdogs, and send notifications, until SIGTERM.

    With --once, exits 0 whatever was decided or refused, and 1 if a job failed.
    """
    stop_event = Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    json_logging.configure_logging()
    configure_worker_environment()
    daemon = _create_daemon(context, settings_path, once=once, stop_event=stop_event)
    if not once:
        daemon.run_forever()
        print_result(context, {"stopped": True}, lambda: None)
        return
    results = daemon.run_once()
    errors_by_job = daemon.runner.errors

    def print_text() -> None:
        if not _print_submission_results(results) and not errors_by_job:
            print_line("Nothing was waiting.")
        for job, error in errors_by_job.items():
            print_line(f"{job} failed: {error}", outcome="REJECT")

    print_result(context, {"taken": results, "failed": errors_by_job}, print_text)
    raise typer.Exit(1 if errors_by_job else 0)


@commands.command("schedule")
def show_schedule(context: Context, settings_path: SettingsOption = None) -> None:
    """Validate the daemon's settings, and show the next run of each job."""
    daemon = _create_daemon(context, settings_path)
    runs = list_upcoming_runs(daemon.runner.workspace, daemon.jobs)

    def print_text() -> None:
        rows = [
            (run.job, f"{run.time:%a %Y-%m-%d %H:%M}" if run.time else "on arrival", run.what, run.due)
            for run in runs
        ]
        print_table(("Job", "Next (UTC)", "What", "Due now"), rows)

    print_result(context, [run._asdict() for run in runs], print_text)


@commands.command("health")
def check_health(context: Context) -> None:
    """Exit 0 if a daemon is running and none of its jobs is failing, and otherwise 1."""
    health = monitoring.check_health(JobRunner(open_workspace(context)))
    lines = ["A daemon is running." if health.running else "No daemon is running."]
    lines += [f"{job} is failing: {error}" for job, error in health.problems.items()]
    print_result(context, health, "\n".join(lines))
    raise typer.Exit(0 if health.healthy else 1)


@commands.command("notify")
def send_test_notifications(context: Context, settings_path: SettingsOption = None) -> None:
    """Send a test notification to each of the daemon's receivers."""
    delivered_by_receiver = {}
    for notifier in _create_daemon(context, settings_path).notifiers:
        try:
            notifier.send_notification(
                Notification(set(), "Test", [f"This is a test of the receiver {notifier.name}."])
            )
            delivered_by_receiver[notifier.name] = True
        except GovernanceError:
            delivered_by_receiver[notifier.name] = False
    if not delivered_by_receiver:
        raise RefusedError("the daemon's settings have no [receivers]; expected at least one")
    lines = [
        f"{name}: {'sent' if is_delivered else 'NOT sent'}"
        for name, is_delivered in delivered_by_receiver.items()
    ]
    print_result(context, delivered_by_receiver, "\n".join(lines))
    raise typer.Exit(0 if all(delivered_by_receiver.values()) else 1)


@commands.command("backfill")
def run_backfill(
    context: Context,
    device: DeviceArgument,
    cases_file: Annotated[str | None, declare_argument("[FILE]", "Past cases, with their times.")] = None,
    interval: Annotated[
        str | None, declare_option("--every LENGTH", "day, week, month (default), quarter or year.")
    ] = None,
    period: Annotated[
        str | None, declare_option("--period START/END", "Only the cases in this date range.")
    ] = None,
    scored_by: Annotated[
        str | None, declare_option("--scored-by VERSION", "The version that scored the cases.")
    ] = None,
    settings_path: SettingsOption = None,
) -> None:
    """Evaluate past cases period by period, from FILE or else from the SQL source of DEVICE.

    Exits 2 if any period was refused or empty, and otherwise 0.
    """
    workspace = open_workspace(context)
    if cases_file:
        result_stream = backfill_from_table(
            workspace, device, cases_file, interval or "month", period, scored_by
        )
    else:
        device_settings = load_settings(workspace, settings_path).devices.get(device)
        if not (period and device_settings and device_settings.sql and device_settings.sql.batch):
            raise RefusedError(
                "pass a FILE, or --period for a device that has a `batch` query in the settings"
            )
        result_stream = backfill_from_sql(workspace, device, device_settings.sql, interval, period, scored_by)
    results = list(result_stream) if context.obj.as_json else _print_submission_results(result_stream)
    print_result(
        context, results, lambda: None if results else print_line("The log has every period already.")
    )
    raise typer.Exit(2 if any(result.outcome == "refused" for result in results) else 0)


def _create_daemon(
    context: Context, settings_path: Path | None, *, once: bool = False, stop_event: Event | None = None
) -> Daemon:
    workspace = open_workspace(context)
    return Daemon(
        JobRunner(workspace, once=once, stop_event=stop_event),
        load_settings(workspace, settings_path),
        use_worker=True,
    )


def _print_submission_results(results: Iterable[SubmissionResult]) -> list[SubmissionResult]:
    """Print each of `results` as soon as it is produced, and return them as a list."""
    printed_results = []
    for result in results:
        printed_results.append(result)
        name = " ".join(filter(None, (result.device, result.name)))
        if not result.entries:
            print_line(f"{name}: refused: {result.reason}" if result.reason else f"{name}: written")
        for entry in result.entries:
            outcomes = ", ".join(filter(None, (entry.decision, entry.alarm)))
            suffix = ", already recorded" if entry.repeated else ""
            print_line(
                f"{name}: {outcomes} (iteration {entry.iteration}{suffix})",
                outcome=entry.decision or entry.alarm,
            )
    return printed_results
