"""Health status and Prometheus metrics. Both are read from the workspace, so all daemons agree."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from governance.audit.errors import IntegrityError
from governance.base_models import StoredModel
from governance.daemon.job_runner import JobRunner
from governance.daemon.json_logging import describe_error
from governance.daemon.settings import MonitoringSettings
from governance.errors import GovernanceError
lazy from governance.daemon.notifications import Notifier

HEARTBEAT_NAME = "heartbeat"
HEARTBEAT_TIMEOUT_SECONDS = 120


class Health(StoredModel):
    """The result of `governance health`. `problems` maps job names to errors."""

    healthy: bool
    running: bool
    problems: dict[str, str]


def check_health(runner: JobRunner) -> Health:
    """Return whether a daemon is running for the workspace of `runner`, and which jobs are failing."""
    problems = {failure.job: failure.error for failure in runner.list_failures()}
    try:
        if clock_problem := runner.workspace.log.find_clock_problem():
            problems["clock"] = clock_problem
        runner.workspace.log.check_head()
    except GovernanceError as error:
        problems["log" if isinstance(error, IntegrityError) else "database"] = describe_error(error)
    heartbeat_path = runner.state_directory / HEARTBEAT_NAME
    # A heartbeat with a future time means that no timer has fired since the clock was stepped back.
    is_recent = (
        heartbeat_path.exists()
        and abs(time.time() - heartbeat_path.stat().st_mtime) < HEARTBEAT_TIMEOUT_SECONDS
    )
    # Advisory locks cannot be read while the database is unavailable.
    is_running = is_recent and (runner.locks.is_held(HEARTBEAT_NAME) or "database" in problems)
    return Health(healthy=is_running and not problems, running=is_running, problems=problems)


@contextmanager
def hold_heartbeat_lock(runner: JobRunner) -> Iterator[None]:
    """Mark the daemon of `runner` as running. The lock detects its exit, and the file's mtime a hang."""
    runner.state_directory.mkdir(0o700, exist_ok=True)
    with runner.locks.acquire(HEARTBEAT_NAME, shared=True):
        write_heartbeat(runner)
        yield


def write_heartbeat(runner: JobRunner) -> None:
    """Set the mtime of the heartbeat file of `runner` from the local clock, not a file server's."""
    path = runner.state_directory / HEARTBEAT_NAME
    path.touch()
    os.utime(path, (time.time(),) * 2)


class MetricsCollector:
    """A Prometheus collector for the daemon and its workspace."""

    def __init__(self, runner: JobRunner, notifiers: Sequence[Notifier]) -> None:
        """Report the jobs of `runner` and the backlogs of `notifiers`."""
        self._runner = runner
        self._notifiers = notifiers

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the current value of each gauge."""
        workspace = self._runner.workspace
        yield _create_gauge("healthy", "1 if no job is failing", {"": check_health(self._runner).healthy})
        attempt_counts = {failure.job: failure.attempts for failure in self._runner.list_failures()}
        yield _create_gauge(
            "job_failures", "Consecutive attempts of a failing job", attempt_counts, "job_name"
        )
        with suppress(GovernanceError):  # `healthy` already reports an unavailable database.
            yield _create_gauge("log_entries", "Entries in the audit log", {"": workspace.log.size})
            backlogs = {notifier.name: notifier.get_backlog_size() for notifier in self._notifiers}
            yield _create_gauge("notice_backlog", "Entries pending for a receiver", backlogs, "receiver")
            statuses = {status.device: status for status in workspace.fleet()}
            iteration_counts = {device: status.iterations for device, status in statuses.items()}
            yield _create_gauge("iterations", "Iterations", iteration_counts, "device")
            open_alarms = {device: status.alarm_open for device, status in statuses.items()}
            yield _create_gauge(
                "alarm_open", "1 while an alarm awaits acknowledgement", open_alarms, "device"
            )
            overdue_counts = {
                device: sum(action.overdue for action in status.waiting)
                for device, status in statuses.items()
            }
            yield _create_gauge("overdue", "Overdue reviews, CAPAs and conditions", overdue_counts, "device")
            states = {device: workspace.monitoring.get_state(device) for device in statuses}
            end_times = {
                device: state.data_through.timestamp()
                for device, state in states.items()
                if state.data_through
            }
            yield _create_gauge(
                "data_through_timestamp_seconds", "The end of the latest batch", end_times, "device"
            )


def _create_gauge(
    name: str, help_text: str, values: Mapping[str, float], label: str | None = None
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"governance_{name}", help_text, labels=[label] if label else [])
    for label_value, value in values.items():
        family.add_metric([label_value] if label else [], value)
    return family


@contextmanager
def serve_endpoints(
    settings: MonitoringSettings, runner: JobRunner, notifiers: Sequence[Notifier]
) -> Iterator[None]:
    """Serve /healthz and /metrics for `runner` and `notifiers` at the address in `settings`."""
    registry = CollectorRegistry()
    registry.register(MetricsCollector(runner, notifiers))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._send_body(200, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif path == "/healthz":
                health = check_health(runner)
                body = json.dumps({"healthy": health.healthy, "problems": len(health.problems)}).encode()
                self._send_body(200 if health.healthy else 503, "application/json", body)
            else:
                self._send_body(404, "text/plain", b"Unknown path; expected /healthz or /metrics.\n")

        def _send_body(self, status_code: int, content_type: str, body: bytes) -> None:
            self.send_response(status_code)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: object) -> None:
            """Suppress the traceback of a client's disconnect, since standard error is JSON lines."""

    try:
        server = Server((settings.host, settings.port), Handler)
    except OSError as error:
        raise GovernanceError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
    with server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()
