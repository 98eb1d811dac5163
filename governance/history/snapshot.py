"""A device's history in memory, up to a verified log size. It is the only data source of reports.

Report templates receive a `Ledger` as `ledger`, so the names of the members that they call are public.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from operator import attrgetter
from typing import Any

from governance.audit.queries import LogReader
from governance.history.derivations import derive_capa_plan, derive_deployments, derive_releases
from governance.history.dossier import Dossier
from governance.history.dossier_sections import Device
from governance.history.entries import (
    CapaPlan,
    Comparison,
    DossierEntry,
    Entry,
    Iteration,
    Registration,
    Report,
    SignedActionEntry,
    Subject,
)
from governance.history.records import DeploymentRecord, VersionRecord, read_path, stream_records
from governance.history.registry import SIGNED_ACTION_KINDS
from governance.history.repository import parse_policy
from governance.periods import Period
from governance.policy.metric_names import FigureName, parse_figure_name
from governance.policy.outcomes import Alarm, Decision
from governance.policy.pending_actions import PendingAction, list_pending_actions
from governance.policy.schema import Policy
from governance.policy.state import Deployment, Release, State
from governance.toml_files import parse_toml

_EVENT_KINDS = ("policy", "iteration", "labels", "deployment", "comparison", *SIGNED_ACTION_KINDS)
_REVIEW_KINDS = ("acceptance", "decline")


class Event(Entry, VersionRecord, DeploymentRecord):
    """The projection of an entry that reports list."""

    iteration: int | None = None
    alarm: Alarm | None = None
    fired: list[str] = []
    period: Period | None = None
    capa: str | None = None
    batch_sha256: str | None = read_path("evidence", "batch", "sha256")
    # The release that is active after this entry.
    active_release: Release | None = read_path("state", "released")


@dataclass(frozen=True)
class CapaRecord:
    """A CAPA with its latest plan, and its closure if it is closed."""

    id: str
    # The alarms and rejections that opened or joined it.
    raised_by: list[Event]
    plan: CapaPlan
    closure: SignedActionEntry | None

    def summarize(self) -> dict[str, Any]:
        """Return the CAPA as a report's JSON contains it."""
        return {
            "id": self.id,
            "raised_by": [event.seq for event in self.raised_by],
            "plan": self.plan,
            "closed": self.closure and self.closure.time,
        }

    @property
    def missing(self) -> list[str]:
        """The required plan fields that are empty."""
        required_fields = ("cause", "action", "reportability")
        return [f"{self.id}: {name}" for name in required_fields if not getattr(self.plan, name)]


class Ledger:
    """The history of `device` in the first `size` entries of the log, as of the time `now`."""

    def __init__(self, reader: LogReader, device: str, size: int, now: datetime) -> None:
        self._reader = reader
        self._size = size
        self.device = device
        self.now = now
        self.events = list(stream_records(reader, Event, device=device, kind=_EVENT_KINDS, before=size))
        self.state = State.model_validate(reader.get(reader.find_state_seqs(before=size)[device])["state"])
        self.zone = self.state.zone
        self.acts = self._load_entries(SignedActionEntry, SIGNED_ACTION_KINDS)
        self.registrations = {entry.seq: entry for entry in self._load_entries(Registration, "policy")}
        self.policy = self.policy_at(self.state.policy)
        self.dossiers = self._load_entries(DossierEntry, "dossier")
        self.dossier = Dossier(device=Device(id=device))
        if self.dossiers:
            self.dossier = parse_toml(self.dossiers[-1].text, Dossier, "the recorded dossier")

    def _load_entries[E: Entry](self, model: type[E], kind: str | Collection[str]) -> list[E]:
        entries = self._reader.stream(device=self.device, kind=kind, before=self._size)
        return [model.model_validate(entry) for entry in entries]

    def policy_at(self, seq: int) -> Policy:
        """Return the policy registered at `seq`."""
        return parse_policy(self.registrations[seq].text)

    def load_iteration(self, event: Event) -> Iteration:
        """Return the complete `iteration` or `labels` entry of `event`."""
        return Iteration.model_validate(self._reader.get(event.seq))

    def load_partial_iteration(self, event: Event, is_selected: Callable[[FigureName], bool]) -> Iteration:
        """Return the entry of `event` with only drifted features and the figures that pass `is_selected`.

        Validating every figure and feature would make the reports of a long history slow.
        """
        entry = self._reader.get(event.seq)
        entry["figures"] = {
            name: figure for name, figure in entry["figures"].items() if is_selected(parse_figure_name(name))
        }
        if batch := entry["batch"]:
            batch["features"] = [
                feature
                for feature in batch["features"]
                if feature["moved"] or feature["missing_moved"] or feature["batch_missing"] == 1
            ]
        return Iteration.model_validate(entry)

    def load_comparison(self, event: Event) -> Comparison:
        """Return the complete `comparison` entry of `event`."""
        return Comparison.model_validate(self._reader.get(event.seq))

    def find_reports(self, subject: Subject) -> list[Report]:
        """Return the issued reports about `subject`, oldest first."""
        return [
            report
            for report in self._load_entries(Report, "report")
            if all(getattr(report, name) == value for name, value in subject)
        ]

    def find_events(self, *kinds: str) -> list[Event]:
        """Return the events of any of `kinds`, oldest first."""
        return [event for event in self.events if event.kind in kinds]

    def acts_on(self, *seqs: int) -> list[SignedActionEntry]:
        """Return the signed actions that sign, or acknowledge, any of the entries at `seqs`."""
        return [
            action for action in self.acts if {action.signature.signed_seq, *action.alarms}.intersection(seqs)
        ]

    def acknowledgement(self, alarm: Entry) -> SignedActionEntry | None:
        """Return the acknowledgement of the entry `alarm`, or None."""
        return next((action for action in self.acts_on(alarm.seq) if action.kind == "acknowledgement"), None)

    @cached_property
    def waiting(self) -> list[PendingAction]:
        """The actions that are pending at `now`."""
        return list_pending_actions(self.state, self.now)

    @cached_property
    def batches(self) -> list[Event]:
        """The latest evaluation of each batch, ordered by period, without superseded or duplicate batches."""
        duplicate_seqs = {event.seq for event in self.duplicate_batches}
        distinct = [event for event in self._current_batches if event.seq not in duplicate_seqs]
        return sorted(distinct, key=lambda event: (get_effective_time(event), event.iteration))

    @cached_property
    def duplicate_batches(self) -> list[Event]:
        """The batches whose file is that of an earlier iteration or an earlier golden set."""
        current_by_iteration = {event.iteration: event for event in self._current_batches}
        earlier_hashes = set()
        duplicates = []
        for event in self.find_events("policy", "iteration"):
            if event.kind == "policy" and (golden := self.registrations[event.seq].golden):
                earlier_hashes.add(golden.file.sha256)
            elif event.iteration in current_by_iteration and event.batch_sha256:
                if event.batch_sha256 in earlier_hashes:
                    duplicates.append(current_by_iteration[event.iteration])
                earlier_hashes.add(event.batch_sha256)
        return duplicates

    @cached_property
    def _current_batches(self) -> list[Event]:
        latest = {event.iteration: event for event in self.events if event.period}
        return [event for number, event in latest.items() if number not in self.state.superseded]

    @cached_property
    def releases(self) -> list[Release]:
        """The releases, oldest first."""
        return list(derive_releases(self.state, self._find_release_before))[::-1]

    def _find_release_before(self, seq: int) -> Release | None:
        index = bisect_left(self.events, seq, key=attrgetter("seq"))
        return self.events[index - 1].active_release if index else None

    @cached_property
    def deployments(self) -> list[Deployment]:
        """The recorded deployments and those that a release or a registration implied, ordered by seq."""
        return derive_deployments(self.events)

    @cached_property
    def capas(self) -> dict[str, CapaRecord]:
        """The CAPAs by id, oldest first."""
        capas = {}
        for capa_id in dict.fromkeys(event.capa for event in self.events if event.capa):
            actions = [action for action in self.acts if action.capa == capa_id]
            capas[capa_id] = CapaRecord(
                id=capa_id,
                raised_by=[
                    event for event in self.find_events("iteration", "labels") if event.capa == capa_id
                ],
                plan=derive_capa_plan(self.state, reversed(actions)),
                closure=next((action for action in actions if action.kind == "capa_closure"), None),
            )
        return capas

    def fate(self, entry: Iteration) -> str:
        """Describe what happened to the candidate of `entry` after its decision."""
        later_events = [event for event in self._events_by_version[entry.version] if event.seq > entry.seq]
        actions = [event for event in later_events if event.iteration == entry.iteration]
        review = next((action for action in actions if action.kind in _REVIEW_KINDS), None)
        release = self._releases_by_seq.get((review or entry).seq)
        steps = [self._describe_outcome(entry, review, release)]
        if any(conditions.iteration == entry.iteration for conditions in self.state.conditions):
            steps.append("conditions open")
        steps += [
            f"conditions closed {self._format_date(action)}"
            for action in actions
            if action.kind == "conditions_closed"
        ]
        if release:
            steps += [ending] if (ending := self.ending(release)) else []
        elif reevaluation := next((event for event in later_events if event.decision), None):
            steps.append(f"judged again in iteration {reevaluation.iteration}")
        return "; ".join(steps)

    def _describe_outcome(self, entry: Iteration, review: Event | None, release: Release | None) -> str:
        if release:
            return f"Released{' on review' if review else ''} {self._format_date(release)}"
        if review:
            return f"Declined on review {self._format_date(review)}"
        if any(candidate.seq == entry.seq for candidate in self.state.held):
            return "Held for review"
        if entry.decision and entry.decision.releases:
            return "Released before; sending it again changed no release"
        if entry.decision is not Decision.REJECT:
            return "Lapsed without review"
        return "Its release was revoked" if entry.predecessor == entry.version else "Not released"

    def ending(self, release: Release) -> str:
        """Describe the first rejection, decline or rollback of the version after `release`, or return ""."""
        for event in self._events_by_version[release.version]:
            if event.rejection and event.seq > release.seq:
                return f"{event.rejection} {self._format_date(event)}"
        return ""

    def is_modification(self, entry: Iteration) -> bool:
        """Return whether the candidate of `entry` follows a release, and is not the reference version."""
        return entry.predecessor is not None and entry.version != self.state.reference

    @cached_property
    def _releases_by_seq(self) -> dict[int, Release]:
        return {release.seq: release for release in self.releases}

    @cached_property
    def _events_by_version(self) -> dict[str | None, list[Event]]:
        events_by_version = defaultdict(list)
        for event in sorted([*self.events, *self._load_entries(Event, "withdrawal")], key=attrgetter("seq")):
            events_by_version[event.version].append(event)
        return events_by_version

    def _format_date(self, entry: Entry | Release) -> str:
        return f"{entry.time.astimezone(self.zone):%Y-%m-%d}"


def get_effective_time(entry: Event | Iteration) -> datetime:
    """Return the start of the period of `entry` or, if it has no batch, the time of the entry."""
    return entry.period.start if entry.period else entry.time
