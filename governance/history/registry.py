"""One registration for each kind of entry: its model, title, timeline visibility and notification events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from governance.base_models import StoredModel
from governance.history import entries, events
from governance.policy.outcomes import Alarm, Decision

type EventSelector = Callable[[Mapping[str, Any]], set[str]]

_EVENTS_BY_OUTCOME: dict[str, str] = {
    Alarm.ALARM: "alarm",
    Alarm.UNDETERMINED: "undetermined",
    Decision.CLINICAL_REVIEW: "review",
    Decision.REJECT: "reject",
    Decision.APPROVE: "approval",
    Decision.CONDITIONAL_APPROVAL: "approval",
}


@dataclass(frozen=True)
class EntryKind:
    """The registration of the entry kind `name`."""

    name: str
    model: type[StoredModel]
    # The heading in the console.
    title: str
    # Whether a device's page lists these entries.
    in_timeline: bool = True
    # The notification events of each such entry, or a function that selects them from the stored entry.
    notifies: tuple[str, ...] | EventSelector = ()

    def get_notification_events(self, entry: Mapping[str, Any]) -> set[str]:
        """Return the notification events of the stored `entry`, as named in daemon.toml."""
        return set(self.notifies) if isinstance(self.notifies, tuple) else self.notifies(entry)


def _select_outcome_events(entry: Mapping[str, Any]) -> set[str]:
    outcomes = entry["alarm"], entry["decision"]
    return {_EVENTS_BY_OUTCOME[outcome] for outcome in outcomes if outcome in _EVENTS_BY_OUTCOME}


def _define_signed_action(name: str, title: str) -> EntryKind:
    return EntryKind(name, entries.SignedActionEntry, title, notifies=("signature",))


def _define_event(
    model: type[events.EventPayload],
    title: str,
    *,
    in_timeline: bool = True,
    notifies: tuple[str, ...] | EventSelector = (),
) -> EntryKind:
    return EntryKind(model.kind, model, title, in_timeline, notifies)


# In the order of the console's filter.
_REGISTRATIONS = (
    EntryKind("iteration", entries.Iteration, "Iteration", notifies=_select_outcome_events),
    EntryKind("labels", entries.Iteration, "Late labels", notifies=_select_outcome_events),
    EntryKind("comparison", entries.Comparison, "Comparison"),
    EntryKind("deployment", entries.DeploymentEntry, "Deployed"),
    _define_signed_action("acceptance", "Review accepted"),
    _define_signed_action("decline", "Review declined"),
    _define_signed_action("conditions_closed", "Conditions closed"),
    _define_signed_action("acknowledgement", "Alarm acknowledged"),
    _define_signed_action("capa_update", "CAPA updated"),
    _define_signed_action("capa_closure", "CAPA closed"),
    _define_signed_action("rollback", "Rolled back"),
    EntryKind("withdrawal", entries.Withdrawal, "Version withdrawn"),
    _define_signed_action("suspension", "Suspended"),
    _define_signed_action("resumption", "Suspension lifted"),
    EntryKind("policy", entries.Registration, "Policy registered", notifies=("policy",)),
    _define_signed_action("policy_approval", "Policy approved"),
    EntryKind("dossier", entries.DossierEntry, "Dossier recorded"),
    EntryKind("report", entries.Report, "Report issued", in_timeline=False, notifies=("report",)),
    _define_signed_action("report_approval", "Report approved"),
    _define_event(events.ReportFiledEvent, "Report filed", in_timeline=False),
    _define_event(events.RefusalEvent, "Request refused", in_timeline=False, notifies=("refusal",)),
    _define_event(events.WatchdogEvent, "Daemon warning", notifies=lambda entry: {entry["event"]}),
    _define_event(events.LabelsQueryEvent, "Labels fetched", in_timeline=False),
    _define_event(events.VerificationEvent, "Log verified"),
    _define_event(events.CheckpointEvent, "Checkpoint kept"),
    _define_event(events.TimestampEvent, "Log timestamped"),
    _define_event(events.ExportEvent, "Log exported", in_timeline=False),
    _define_event(events.ErasureRequestEvent, "Erasure requested"),
    _define_event(events.ErasureEvent, "Evidence erased"),
    _define_event(events.EvidenceLossEvent, "Evidence lost"),
    _define_event(events.AccountEvent, "Account changed"),
    _define_event(events.TokenEvent, "Token changed"),
    _define_event(events.FailedLoginEvent, "Failed login"),
    _define_event(events.KeyRotationEvent, "Signing key replaced"),
    _define_event(events.RecoveryEvent, "Log recovered"),
    _define_event(
        events.RecoverySuspensionEvent, "Suspended by a recovery", notifies=("signature", "verification")
    ),
    _define_event(events.ClockCorrectionEvent, "Clock corrected"),
    _define_event(events.DeadlineCorrectionEvent, "Deadlines corrected"),
    _define_event(events.UpgradeEvent, "Log format upgraded"),
    _define_event(events.InitEvent, "Log started"),
)

ENTRY_KINDS = {kind.name: kind for kind in _REGISTRATIONS}
TITLES_BY_KIND = {kind.name: kind.title for kind in _REGISTRATIONS}
TIMELINE_KINDS = tuple(kind.name for kind in _REGISTRATIONS if kind.in_timeline)
NOTIFYING_KINDS = tuple(kind.name for kind in _REGISTRATIONS if kind.notifies)
SIGNED_ACTION_KINDS = tuple(kind.name for kind in _REGISTRATIONS if kind.model is entries.SignedActionEntry)
