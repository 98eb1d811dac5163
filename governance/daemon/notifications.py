"""At-least-once delivery of notifications to each recipient."""

import logging
import random
from functools import partial
from typing import Any, get_args

from governance.daemon.destinations import Destination, parse_destinations
from governance.daemon.job_runner import JobRunner
from governance.daemon.json_logging import describe_error, log_event
from governance.daemon.notification_content import (
    Notification,
    compose_notification,
    get_notification_events,
    sanitize_notification_text,
)
from governance.daemon.outbox import Outbox
from governance.daemon.settings import ReceiverSettings, UrgentEvent
from governance.daemon.watchdogs import Finding, iter_unlogged_findings
from governance.errors import GovernanceError, RefusedError
from governance.hashing import hash_values
from governance.history.registry import NOTIFYING_KINDS
from governance.workspace import Workspace


class Notifier:
    """Delivers notifications to the recipients of one receiver."""

    def __init__(self, workspace: Workspace, name: str, settings: ReceiverSettings) -> None:
        """Deliver the entries of `workspace` to the receiver `name`, as its `settings` specify."""
        self.name = name
        self._home = workspace.home
        self._log = workspace.log
        self._settings = settings
        try:
            self._destinations = self._read_destinations()
        except RefusedError as error:
            raise RefusedError(f"receivers.{name}: {error.loggable}") from None

    def create_cursors(self) -> None:
        """Register new recipients, which receive only later entries."""
        for destination in self._destinations:
            self._get_outbox(destination).create_cursor()

    def get_backlog_size(self) -> int:
        """Return the largest count of unread and queued entries among the recipients."""
        outboxes = map(self._get_outbox, self._destinations)
        return max(
            self._log.size - 1 - outbox.get_cursor() + len(outbox.list_queued_seqs()) for outbox in outboxes
        )

    def send_notification(self, notification: Notification) -> None:
        """Send `notification` to every recipient, without retries."""
        results = [_send_notification(destination, notification) for destination in self._destinations]
        if not all(results):
            raise GovernanceError(
                f"the receiver {self.name} cannot be reached, or did not accept a notification"
            )

    def deliver_pending(self, runner: JobRunner) -> None:
        """Send the unlogged findings, new entries and queued entries, as jobs of `runner`."""
        url_job = f"notices-url/{self.name}"
        try:
            self._destinations = self._read_destinations()
        except RefusedError:
            runner.attempt_job(url_job, self._read_destinations, requires_lock=False)  # Records the failure.
        else:
            if url_job in runner.errors:
                runner.clear_failure(url_job)
        for destination in self._destinations:
            # A separate job, so that a notification about the database does not wait for the database.
            if self._list_unsent_findings(runner, destination):
                callback = partial(self._send_findings, runner, destination)
                runner.attempt_job(f"urgent-notices/{destination.key}", callback, requires_lock=False)
            runner.attempt_job(
                f"new-notices/{destination.key}", partial(self._send_new_entries, runner, destination)
            )

    def _read_destinations(self) -> list[Destination]:
        """Read the URL on each call, so that a secret file can be replaced while the daemon runs."""
        return parse_destinations(self.name, self._settings.url.read_secret(self._home))

    def _get_outbox(self, destination: Destination) -> Outbox:
        return Outbox(self._log, self.name, destination.key)

    def _list_unsent_findings(self, runner: JobRunner, destination: Destination) -> list[Finding]:
        return [
            finding
            for finding in iter_unlogged_findings(runner)
            if not runner.read_state_file(_get_receipt_name(destination, finding.key))
        ]

    def _send_findings(self, runner: JobRunner, destination: Destination) -> None:
        for finding in self._list_unsent_findings(runner, destination):
            if not self._send_entry(destination, {"kind": "watchdog", **finding.model_dump()}):
                raise GovernanceError(
                    f"{destination.description} cannot be reached, or did not accept a notification"
                )
            runner.write_state_file(_get_receipt_name(destination, finding.key), "yes")

    def _send_new_entries(self, runner: JobRunner, destination: Destination) -> None:
        """Attempt each new entry once. A failed one is queued, so that its back-off delays no other."""
        outbox = self._get_outbox(destination)
        retry_queued_entries = partial(
            runner.attempt_job,
            f"notices/{destination.key}",
            partial(self._retry_queued_entries, runner, destination),
        )
        log_size = self._log.size
        cursor = outbox.get_cursor()
        is_first = True
        for entry in self._log.stream(kind=NOTIFYING_KINDS, after=cursor, before=log_size):
            if runner.stop_event.is_set():
                return
            receipt_name = _get_receipt_name(destination, entry["key"])
            if runner.read_state_file(receipt_name) or not self._is_subscribed(entry):
                continue
            if is_first and outbox.list_queued_seqs():
                retry_queued_entries(skip_backoff=True)  # After an outage, this preserves the order.
            is_first = False
            cursor = entry["seq"]
            outbox.advance_cursor(cursor, enqueue=not self._send_entry(destination, entry))
        if cursor < log_size - 1:
            outbox.advance_cursor(log_size - 1)
        if outbox.list_queued_seqs() or f"notices/{destination.key}" in runner.errors:
            retry_queued_entries()

    def _retry_queued_entries(self, runner: JobRunner, destination: Destination) -> None:
        """Send the retry queue in order. Stop after two consecutive failures, which indicate an outage."""
        outbox = self._get_outbox(destination)
        pending_seqs = outbox.list_queued_seqs()
        failure_count = 0
        while pending_seqs and failure_count < 2 and not runner.stop_event.is_set():
            # After a failure the choice is random, so that no set of rejected entries blocks the rest.
            seq = pending_seqs.pop(random.randrange(len(pending_seqs)) if failure_count else 0)
            if self._send_entry(destination, self._log.get(seq)):
                outbox.dequeue_entry(seq)
                failure_count = 0
            else:
                failure_count += 1
        if queued_seqs := outbox.list_queued_seqs():
            raise GovernanceError(
                f"{destination.description} cannot be reached, or did not accept the notification of entry "
                f"{queued_seqs[0]} ({len(queued_seqs)} queued)"
            )

    def _is_subscribed(self, entry: dict[str, Any]) -> bool:
        devices = self._settings.devices
        if devices and entry["device"] and entry["device"] not in devices:
            return False
        return not get_notification_events(entry).isdisjoint(self._settings.events or get_args(UrgentEvent))

    def _send_entry(self, destination: Destination, entry: dict[str, Any]) -> bool:
        """Return False if the entry's notification needs another attempt."""
        if not self._is_subscribed(entry):
            return True
        try:
            is_sent = _send_notification(destination, compose_notification(entry))
        except Exception as error:  # An error in one notification must not block later ones.
            log_event(
                "failed", logging.ERROR, receiver=self.name, seq=entry.get("seq"), error=describe_error(error)
            )
            return False
        if is_sent:
            log_event("notified", receiver=self.name, seq=entry.get("seq"))
        return is_sent


def _send_notification(destination: Destination, notification: Notification) -> bool:
    is_urgent = not notification.events.isdisjoint(get_args(UrgentEvent))
    lines = [*map(sanitize_notification_text, notification.lines)]
    return destination.send_message(f"[governance] {notification.title}", lines, is_urgent=is_urgent)


def _get_receipt_name(destination: Destination, finding_key: str | None) -> str:
    """Return the name of the file that marks a finding as sent before it could be logged."""
    return f"{hash_values(destination.key, finding_key)[:32]}.told"
