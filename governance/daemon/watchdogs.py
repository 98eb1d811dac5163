"""Detect missed deadlines and failing jobs. Each finding is one `watchdog` entry.

The strings passed to `hash_values` are part of stored idempotency keys, and must not change.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from pydantic import ValidationError

from governance.audit.clock import MAX_LAG
from governance.base_models import StoredModel
from governance.daemon import inbox
from governance.daemon.job_runner import JobFailure, JobRunner
from governance.daemon.json_logging import log_event
from governance.daemon.settings import DeviceSettings, Settings
from governance.errors import GovernanceError
from governance.hashing import hash_values
from governance.history.events import WatchdogEvent
from governance.policy.pending_actions import list_pending_actions
from governance.policy.state import State

# A job that recovers sooner than this is not reported.
MIN_FAILURE_DURATION = timedelta(minutes=4)


class Finding(StoredModel):
    """The content of a `watchdog` entry, and of an `.unlogged` state file. The field names are stored."""

    key: str
    device: str | None = None
    event: Literal["overdue", "failure", "verification"] = "overdue"
    watch: str
    message: str
    iterations: list[int] = []


class Deadline(NamedTuple):
    """A finding to record once `due_time` has passed."""

    due_time: datetime
    finding: Finding


class Watchdogs:
    """The checks for deadlines, the clock and failing jobs."""

    def __init__(self, runner: JobRunner, settings: Settings) -> None:
        """Check the workspace and jobs of `runner` against the limits in `settings`."""
        self._runner = runner
        self._settings = settings
        self._log = runner.workspace.log
        self._monitoring = runner.workspace.monitoring
        # Each device's last seq and next deadline. Skip it until the seq changes or the deadline passes.
        self._checked_devices: dict[str, tuple[int | None, datetime | None]] = {}
        self._devices = self._monitoring.list_device_ids()
        self._reported_keys = set[str]()
        self._log_recovered_at = self._checked_at = datetime.min.replace(tzinfo=UTC)

    def check_deadlines(self) -> None:
        """Record each overdue batch, label set and signed action, and each stale inbox item."""
        now = self._log.clock()
        if now < self._checked_at:
            self._checked_devices.clear()  # The clock was stepped back.
        self._devices = self._monitoring.list_device_ids()
        self._checked_at = now
        for device in self._devices:
            self._check_device(device, now)
        for name, change_time in inbox.iter_stale_items(self._runner.workspace.home):
            message = f"inbox/{name} is a day old, but is not a directory with a {inbox.MANIFEST_NAME}."
            key = hash_values("forgotten", name, change_time)
            self._record_finding(Finding(key=key, watch="inbox", message=message))

    def check_clock(self) -> None:
        """Raise `GovernanceError` while the clock is inconsistent with the log, so that it is reported."""
        if clock_problem := self._log.find_clock_problem():
            raise GovernanceError(clock_problem)

    def report_failures(self) -> None:
        """Record failing jobs. If the log rejects a finding, write it to a state file for the notifiers."""
        failures = [
            failure
            for failure in self._runner.list_failures()
            if failure.integrity or failure.tried - failure.since >= MIN_FAILURE_DURATION
        ]
        self._log_recovered_at = min(self._log_recovered_at, self._log.clock())
        findings = [
            self._create_finding(failure) for failure in failures if failure.tried >= self._log_recovered_at
        ]
        self._reported_keys &= {finding.key for finding in findings}
        findings = [finding for finding in findings if finding.key not in self._reported_keys]
        try:
            for finding in iter_unlogged_findings(self._runner):
                self._record_finding(finding)
                self._runner.write_state_file(f"{finding.event}.unlogged", "")
                # Jobs that failed while the log was unavailable are retried before they are reported.
                self._log_recovered_at = self._log.clock()
                findings = []
            for finding in findings:
                self._record_finding(finding)
                self._reported_keys.add(finding.key)
        except GovernanceError, OSError:
            # One finding per event is enough: without the log, every job fails for the same reason.
            for finding in findings:
                if not self._runner.read_state_file(file_name := f"{finding.event}.unlogged"):
                    log_event(finding.event, logging.ERROR, message=finding.message, logged=False)
                    self._runner.write_state_file(file_name, finding.model_dump_json())

    def _check_device(self, device: str, now: datetime) -> None:
        last_seq = self._monitoring.find_last_seq(device)
        checked_seq, next_due_time = self._checked_devices.get(device, (None, None))
        if last_seq == checked_seq and (next_due_time is None or now <= next_due_time):
            return
        state = self._monitoring.get_state(device)
        limits = self._settings.devices.get(device) or DeviceSettings()
        deadlines = [
            *self._iter_batch_deadlines(device, state, limits.effective_batch_overdue_days, now),
            *self._iter_label_deadlines(device, limits.labels_overdue_days, now),
            *_iter_action_deadlines(device, state, now),
        ]
        for deadline in deadlines:
            if deadline.due_time < now:
                self._record_finding(deadline.finding)
        future_times = (deadline.due_time for deadline in deadlines if deadline.due_time >= now)
        self._checked_devices[device] = last_seq, min(future_times, default=None)

    def _iter_batch_deadlines(
        self, device: str, state: State, overdue_days: int, now: datetime
    ) -> Iterator[Deadline]:
        """Count `overdue_days` from the arrival of the latest period, so older data does not reset them."""
        if not overdue_days or state.suspended:
            return
        if latest_batch := self._find_latest_batch(device, now):
            since, period_label = latest_batch
            detail = f"The latest is for {period_label}."
        elif first_release_time := self._monitoring.find_first_release_time(device):
            since = first_release_time
            detail = "The device has no batches."
        else:
            return
        resumed_at = self._monitoring.find_last_resumption_time(device)
        if resumed_at and resumed_at <= now + MAX_LAG:
            since = max(since, resumed_at)
        finding = Finding(
            key=hash_values("batch overdue", device, since),
            device=device,
            watch="batch",
            message=f"No new batch has arrived for {overdue_days} days. {detail}",
        )
        yield Deadline(since + timedelta(days=overdue_days), finding)

    def _find_latest_batch(self, device: str, now: datetime) -> tuple[datetime, str] | None:
        """Return its arrival time and period label. A future period counts as ending on arrival."""
        candidates: list[tuple[datetime, datetime, str]] = []
        for period, arrival_time in self._monitoring.iter_batch_arrivals(device):
            if arrival_time > now + MAX_LAG:
                arrival_time = period.end  # The entry was written while the clock was wrong.
                if arrival_time > now:
                    continue
            candidates.append((min(period.end, arrival_time), arrival_time, period.label))
            if period.end <= arrival_time:
                break
        return max(candidates)[1:] if candidates else None

    def _iter_label_deadlines(self, device: str, overdue_days: int, now: datetime) -> Iterator[Deadline]:
        """Yield one deadline for the batches that are overdue at `now`, and one for the others."""
        policy = self._monitoring.get_policy(device)
        if not overdue_days or not any(
            rule.name.scope.startswith(("field", "decay")) for rule in policy.rules
        ):
            return
        reported_iterations = self._monitoring.get_reported_iterations(device)
        overdue_batches: list[tuple[datetime, int, str]] = []
        pending_batches: list[tuple[datetime, int, str]] = []
        for batch in reversed(self._monitoring.list_batches(device)):
            if (
                batch.label_coverage >= policy.evidence.min_label_coverage
                or batch.iteration in reported_iterations
            ):
                continue
            entry_time = min(batch.time, batch.period.end) if batch.time > now + MAX_LAG else batch.time
            # A batch submitted after its label deadline gets one more day for its labels.
            due_time = max(
                min(batch.period.end, entry_time) + timedelta(days=overdue_days),
                entry_time + timedelta(days=1),
            )
            group = overdue_batches if due_time < now else pending_batches
            group.append((due_time, batch.iteration, batch.period.label))
        for group in filter(None, (overdue_batches, pending_batches)):
            due_times, iterations, period_labels = zip(*group, strict=True)
            suffix = f" and {len(group) - 1} later batches" if len(group) > 1 else ""
            finding = Finding(
                key=hash_values("labels overdue", device, iterations),
                device=device,
                watch="labels",
                message=f"Labels are still missing after {overdue_days} days for {period_labels[0]}{suffix}.",
                iterations=list(iterations),
            )
            yield Deadline(min(due_times), finding)

    def _create_finding(self, failure: JobFailure) -> Finding:
        job_type, _, device = failure.job.partition("/")
        description = f"{failure.job} ({failure.subject})" if failure.subject else failure.job
        return Finding(
            key=hash_values("failure", failure.job, failure.since, failure.integrity),
            device=device if device in self._devices and not job_type.endswith("notices") else None,
            event="verification" if failure.integrity else "failure",
            watch="job",
            message=f"{description} has failed since {failure.since:%Y-%m-%d %H:%M} UTC: {failure.error}",
        )

    def _record_finding(self, finding: Finding) -> None:
        if not self._log.find_by_key(finding.key):
            event = WatchdogEvent.model_validate(finding, from_attributes=True)
            self._runner.workspace.append_event(event, device=finding.device, key=finding.key)
            log_event(finding.event, logging.WARNING, device=finding.device, message=finding.message)


def iter_unlogged_findings(runner: JobRunner) -> Iterator[Finding]:
    """Yield the findings in the state files of `runner`, which could not be appended to the log."""
    for event in ("verification", "failure"):
        with suppress(ValidationError):  # The file is empty, or is being written.
            yield Finding.model_validate_json(runner.read_state_file(f"{event}.unlogged"))


def _iter_action_deadlines(device: str, state: State, now: datetime) -> Iterator[Deadline]:
    for action in list_pending_actions(state, now):
        if action.due:
            key = hash_values("overdue", device, action.kind, action.version, action.since, action.due)
            message = f"{action.what}. It was due on {action.due.astimezone(state.zone):%Y-%m-%d}."
            yield Deadline(action.due, Finding(key=key, device=device, watch=action.kind, message=message))
