"""Signed actions on a device's conditions, alarm, release and suspension."""

from copy import replace
from itertools import islice, takewhile
from typing import Any

from governance.errors import RefusedError
from governance.history.entries import SignedActionEntry, Withdrawal
from governance.history.records import AlarmRecord
from governance.history.repository import DeviceHistory
from governance.policy import lifecycle
from governance.policy.outcomes import Alarm, RuleState
from governance.policy.state import Conditions, State
from governance.services.context import WorkspaceContext
from governance.services.signed_actions.signing import (
    SignedAction,
    Signing,
    Subject,
    Target,
)

MAX_ROLLBACK_CHOICES = 12


def find_alarm_seqs(history: DeviceHistory, first_seq: int) -> list[int]:
    """Return the seqs of the entries in `history`, from `first_seq` on, that raised an alarm."""
    return history.find_seqs(alarm=Alarm.ALARM, after=first_seq - 1)


def _get_conditions(history: DeviceHistory, version: Target) -> Conditions:
    for conditions in history.state.conditions:
        if conditions.version == version:
            return conditions
    raise RefusedError("the version has no open conditions", found=str(version))


def _get_conditions_subject(history: DeviceHistory, version: Target) -> Subject:
    conditions = _get_conditions(history, version)
    summary = [f"The approval of {version} has the conditions of {', '.join(conditions.rules)}."]
    return Subject(conditions.seq, summary, authored_seq=history.get_iteration(conditions.iteration).seq)


def _get_conditions_details(
    context: WorkspaceContext, history: DeviceHistory, version: Target
) -> dict[str, Any]:
    conditions = _get_conditions(history, version)
    return {"conditions": conditions, "entry": history.get_iteration(conditions.iteration)}


def _apply_conditions_closure(signing: Signing) -> SignedActionEntry:
    state = signing.history.state
    closed_conditions = _get_conditions(signing.history, signing.target)
    return signing.sign(
        f"The conditions of {closed_conditions.version}'s approval are met",
        replace(
            state,
            conditions=[conditions for conditions in state.conditions if conditions != closed_conditions],
        ),
        version=closed_conditions.version,
        iteration=closed_conditions.iteration,
        conditions=closed_conditions.rules,
    )


def _replay_conditions_closure(history: DeviceHistory, entry: SignedActionEntry) -> State:
    state = history.state
    open_conditions = [conditions for conditions in state.conditions if conditions.version != entry.version]
    return replace(state, conditions=open_conditions)


CLOSE_CONDITIONS: SignedAction = SignedAction(
    kind="conditions_closed",
    page="conditions",
    title="Close the conditions",
    get_subject=_get_conditions_subject,
    get_details=_get_conditions_details,
    apply=_apply_conditions_closure,
    replay_state=_replay_conditions_closure,
    has_target=True,
)


def _find_open_alarm_seqs(history: DeviceHistory) -> list[int]:
    return find_alarm_seqs(history, history.state.alarm.seq) if history.state.alarm else []


def _get_alarm_subject(history: DeviceHistory, _: Target) -> Subject:
    if not (alarm := history.state.alarm):
        raise RefusedError(f"{history.device} has no open alarm")
    summary = []
    for batch in history.find_records(AlarmRecord, alarm=Alarm.ALARM, after=alarm.seq - 1):
        summary.append(f"ALARM in iteration {batch.iteration}, {batch.period.label}")
        fired_rules = [rule for rule in batch.rules if (rule.then, rule.state) == ("ALARM", RuleState.FIRED)]
        summary += [f"  {rule.id}: {rule.why}" for rule in fired_rules]
    return Subject(alarm.latest, summary)


def _apply_acknowledgement(signing: Signing) -> SignedActionEntry:
    state = signing.history.state
    return signing.sign(
        "Alarm acknowledged",
        replace(state, alarm=None),
        alarms=_find_open_alarm_seqs(signing.history),
        capa=state.capa.id if state.capa else None,
    )


def _replay_acknowledgement(history: DeviceHistory, _: SignedActionEntry) -> State | None:
    return replace(history.state, alarm=None) if history.state.alarm else None


ACKNOWLEDGE: SignedAction = SignedAction(
    kind="acknowledgement",
    page="alarm",
    title="Acknowledge the alarm",
    get_subject=_get_alarm_subject,
    get_details=lambda context, history, _: {"cause_seqs": _find_open_alarm_seqs(history)},
    apply=_apply_acknowledgement,
    replay_state=_replay_acknowledgement,
)


def _get_rollback_subject(history: DeviceHistory, _: Target) -> Subject:
    if not (released := history.state.released):
        raise RefusedError(f"{history.device} has no released version to roll back from")
    return Subject(released.seq, [f"This withdraws {released.version}, the released version."])


def _get_rollback_details(context: WorkspaceContext, history: DeviceHistory, _: Target) -> dict[str, Any]:
    recent_releases = list(islice(history.iter_releases(), MAX_ROLLBACK_CHOICES))
    latest_by_version = {release.version: release for release in reversed(recent_releases)}
    targets = [
        release
        for version, release in latest_by_version.items()
        if version != history.state.released_version and history.is_cleared(history.get_version(version))
    ]
    return {"targets": sorted(targets, key=lambda release: -release.seq)}


def _apply_rollback(signing: Signing) -> SignedActionEntry:
    history = signing.history
    state = history.state
    version = str(signing.target)
    target_version = history.get_version(version)
    if state.released_version == version:
        raise RefusedError(f"{version} is not earlier than the released version")
    if not history.is_cleared(target_version):
        raise RefusedError(f"{version} was never released, or has been rejected or rolled back since")
    later_releases = takewhile(lambda release: release.version != version, history.iter_releases())
    withdrawn_versions = list(dict.fromkeys(release.version for release in later_releases))
    rollback_entry = signing.sign(
        f"Rolled back from {state.released_version} to {version}",
        lifecycle.release_version(state, history.policy, signing.at, version, -1, [], "rollback"),
        version=version,
        withdrawn=withdrawn_versions,
    )
    for name in withdrawn_versions:
        withdrawal = Withdrawal(
            **signing.context.create_header(signing.tx),
            device=history.device,
            version=name,
            fingerprint=history.get_version(name).fingerprints[-1],
            rollback=rollback_entry.seq,
        )
        signing.context.append_entry(signing.tx, withdrawal)
    return rollback_entry


def _replay_rollback(history: DeviceHistory, entry: SignedActionEntry) -> State | None:
    version = history.find_version(str(entry.version))
    if version is None or not history.is_cleared(version):
        return None
    return lifecycle.release_version(
        history.state, history.policy, entry.ref, version.name, -1, [], "rollback"
    )


ROLL_BACK: SignedAction = SignedAction(
    kind="rollback",
    page="rollback",
    title="Roll back",
    get_subject=_get_rollback_subject,
    get_details=_get_rollback_details,
    apply=_apply_rollback,
    replay_state=_replay_rollback,
    has_target=True,
)


def _get_suspension_subject(history: DeviceHistory, _: Target) -> Subject:
    state = history.state
    if state.suspended:
        raise RefusedError(f"{history.device} is already suspended")
    summary = [f"Released version: {state.released_version or 'none'}. No version will pass the gate."]
    return Subject(state.released.seq if state.released else state.policy, summary)


def _apply_suspension(signing: Signing) -> SignedActionEntry:
    state = signing.history.state
    new_state = replace(state, suspended=signing.at)
    return signing.sign("Device suspended", new_state, version=state.released_version)


def _replay_suspension(history: DeviceHistory, entry: SignedActionEntry) -> State | None:
    return None if history.state.suspended else replace(history.state, suspended=entry.ref)


SUSPEND: SignedAction = SignedAction(
    kind="suspension",
    page="suspend",
    title="Suspend the device",
    get_subject=_get_suspension_subject,
    apply=_apply_suspension,
    replay_state=_replay_suspension,
)


def _get_suspension_entry(history: DeviceHistory) -> dict[str, Any]:
    if not history.state.suspended:
        raise RefusedError(f"{history.device} is not suspended")
    return history.reader.get(history.state.suspended.seq)


def _get_resumption_subject(history: DeviceHistory, _: Target) -> Subject:
    entry = _get_suspension_entry(history)
    # The recovery of a log suspends each device without a signature.
    author = entry.get("signature") or {"full_name": "a recovery of the log", "reason": entry["reason"]}
    summary = [
        f"Suspended by {author['full_name']}: {author['reason']}",
        f"Released version: {history.state.released_version or 'none'}.",
    ]
    return Subject(entry["seq"], summary)


def _apply_resumption(signing: Signing) -> SignedActionEntry:
    state = signing.history.state
    new_state = lifecycle.deploy_on_release(
        replace(state, suspended=None), signing.history.policy, signing.at
    )
    return signing.sign("Suspension lifted", new_state, version=state.released_version)


def _replay_resumption(history: DeviceHistory, entry: SignedActionEntry) -> State | None:
    if not history.state.suspended:
        return None
    return lifecycle.deploy_on_release(replace(history.state, suspended=None), history.policy, entry.ref)


RESUME: SignedAction = SignedAction(
    kind="resumption",
    page="suspension",
    title="Lift the suspension",
    get_subject=_get_resumption_subject,
    get_details=lambda context, history, _: {"suspension": _get_suspension_entry(history)},
    apply=_apply_resumption,
    replay_state=_replay_resumption,
)
