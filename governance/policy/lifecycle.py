"""State transitions of a device. Each function takes a state and an event, and returns the next state."""

from collections.abc import Iterable
from copy import replace
from datetime import datetime, timedelta
from typing import Literal

from governance.base_models import StoredModel
from governance.periods import Period
from governance.policy.outcomes import Alarm, Decision, RuleState
from governance.policy.schema import Policy
from governance.policy.state import (
    Capa,
    Conditions,
    Deployment,
    EntryRef,
    HeldCandidate,
    OpenAlarm,
    Release,
    RuleResult,
    State,
)


class Gate(StoredModel):
    """The answer to whether `version` may be deployed now. It is true only if the version is released."""

    device: str
    version: str
    answer: Literal["released", "held", "barred"]
    why: str

    @property
    def allowed(self) -> bool:
        """Whether the version may be deployed."""
        return self.answer == "released"

    @property
    def exit_code(self) -> int:
        """The exit code of `governance gate`."""
        return {"released": 0, "held": 3, "barred": 4}[self.answer]

    def __bool__(self) -> bool:
        # Otherwise `if workspace.gate(...)` would always be true.
        return self.allowed


def evaluate_gate(state: State, device: str, version: str) -> Gate:
    """Return whether `version` of `device` may be deployed in `state`, with an explanation."""
    answer: Literal["released", "held", "barred"] = "barred"
    if any(candidate.version == version for candidate in state.held):
        answer = "held"
        explanation = "It is held for clinical review."
    elif state.released is None:
        explanation = "No version has been released."
    elif state.released.version != version:
        explanation = f"The released version is {state.released.version}."
    elif state.released.revoked:
        explanation = "It was judged again after its release, and rejected or declined."
    elif state.suspended:
        explanation = "The device is suspended."
    else:
        answer = "released"
        explanation = "It is the released version."
    return Gate(device=device, version=version, answer=answer, why=explanation)


def list_condition_rule_ids(rule_results: Iterable[RuleResult]) -> list[str]:
    """Return the ids of the CONDITIONAL APPROVAL rules that fired in `rule_results`."""
    return [
        result.id
        for result in rule_results
        if result.then == "CONDITIONAL APPROVAL" and result.state is RuleState.FIRED
    ]


def apply_batch(state: State, now: datetime, alarm: Alarm | None, period: Period, is_labelled: bool) -> State:
    """Return `state` after a batch of `period` was evaluated at `now` with the status `alarm`.

    `is_labelled` is whether the batch has sufficient label coverage.
    """
    # Clamp the period's end to `now`: a batch has no data from after its submission.
    end = min(period.end, now)
    if state.data_through is None or end >= state.data_through:
        state = replace(state, data_through=end, last_alarm=alarm)
    if is_labelled and (state.known_through is None or end > state.known_through):
        state = replace(state, known_through=end)
    return state


def apply_alarm(state: State, policy: Policy, entry_ref: EntryRef) -> State:
    """Return `state` after an alarm in the entry `entry_ref`, which opens or joins a CAPA under `policy`."""
    first_alarm = state.alarm or entry_ref
    alarm_count = state.alarm.count if state.alarm else 0
    open_alarm = OpenAlarm(
        seq=first_alarm.seq, time=first_alarm.time, latest=entry_ref.seq, count=alarm_count + 1
    )
    return _open_or_join_capa(replace(state, alarm=open_alarm), policy, entry_ref)


def apply_decision(
    state: State,
    policy: Policy,
    entry_ref: EntryRef,
    version: str,
    decision: Decision,
    condition_rule_ids: list[str],
    *,
    is_resubmission: bool,
) -> State:
    """Return `state` after `decision` on `version` in iteration `state.iterations`.

    Apply the iteration's batch first. If `is_resubmission`, the version was released before, and does not
    replace a later version that is released or pending review. `policy` sets deadlines from the time of
    `entry_ref`. A release opens `condition_rule_ids`.
    """
    iteration = state.iterations
    state = replace(state, golden_uses=state.golden_uses + 1, last_decision=decision)
    if decision.releases and is_resubmission:
        state = replace(state, held=[candidate for candidate in state.held if candidate.version != version])
        is_released = state.released_version == version
        return _add_conditions(
            state, policy, entry_ref, version, iteration, condition_rule_ids if is_released else []
        )
    if decision.releases:
        return release_version(state, policy, entry_ref, version, iteration, condition_rule_ids, "decision")
    if decision is Decision.REJECT:
        return _open_or_join_capa(
            reject_version(state, version), policy, entry_ref, freeze=state.alarm is not None
        )
    candidate = HeldCandidate(
        **dict(entry_ref),
        version=version,
        iteration=iteration,
        due=_compute_deadline(entry_ref, policy.deadlines.review),
    )
    return replace(state, held=[*(other for other in state.held if other.version != version), candidate])


def release_version(
    state: State,
    policy: Policy,
    entry_ref: EntryRef,
    version: str,
    iteration: int,
    condition_rule_ids: list[str],
    basis: Literal["decision", "review", "rollback", "in use"],
) -> State:
    """Return `state` with `version` released on `basis` at `entry_ref`, and `condition_rule_ids` open.

    Candidates that have been pending review since `iteration` or earlier lapse. `policy` governs deadlines
    and deployment.
    """
    reference = state.reference or version
    state = replace(
        _add_conditions(state, policy, entry_ref, version, iteration, condition_rule_ids),
        reference=reference,
        released=Release(**dict(entry_ref), version=version, basis=basis),
        several_released=state.several_released or version != reference,
        held=[
            candidate
            for candidate in state.held
            if candidate.iteration > iteration and candidate.version != version
        ],
    )
    if basis == "in use":
        return deploy_version(state, entry_ref.seq, version, None)
    return deploy_on_release(state, policy, entry_ref)


def deploy_on_release(state: State, policy: Policy, entry_ref: EntryRef) -> State:
    """Return `state` with the released version deployed at `entry_ref`, if `policy` deploys on release."""
    if policy.device.deployment == "on_release" and state.released and not state.suspended:
        return deploy_version(state, entry_ref.seq, state.released.version, entry_ref.time)
    return state


def reject_version(state: State, version: str) -> State:
    """Return `state` after `version` was rejected or declined."""
    released = state.released
    if released and released.version == version:
        released = replace(released, revoked=True)
    return replace(
        state, released=released, held=[candidate for candidate in state.held if candidate.version != version]
    )


def deploy_version(state: State, seq: int, version: str, time: datetime | None) -> State:
    """Return `state` after the entry `seq` recorded that `version` went live at `time`.

    Deployments may be recorded out of order, so the one with the latest `time` is live.
    """
    if time and state.deployed and state.deployed.time and state.deployed.time > time:
        return state
    return replace(state, deployed=Deployment(seq=seq, version=version, time=time))


def _add_conditions(
    state: State, policy: Policy, entry_ref: EntryRef, version: str, iteration: int, rule_ids: list[str]
) -> State:
    if not rule_ids:
        return state
    # Resubmitting a version neither removes its conditions nor changes their deadline.
    existing = next((conditions for conditions in state.conditions if conditions.version == version), None)
    due = _compute_deadline(entry_ref, policy.deadlines.conditions)
    updated = existing or Conditions(
        **dict(entry_ref), version=version, iteration=iteration, rules=[], due=due
    )
    updated = replace(updated, rules=list(dict.fromkeys(updated.rules + rule_ids)))
    return replace(
        state,
        conditions=[*(conditions for conditions in state.conditions if conditions is not existing), updated],
    )


def _open_or_join_capa(state: State, policy: Policy, entry_ref: EntryRef, *, freeze: bool = False) -> State:
    if state.capa:
        capa = replace(state.capa, latest=entry_ref.seq, frozen=state.capa.frozen or freeze)
        return replace(state, capa=capa)
    number = state.capas + 1
    due = _compute_deadline(entry_ref, policy.deadlines.capa)
    capa = Capa(**dict(entry_ref), id=f"CAPA-{number}", due=due, latest=entry_ref.seq, frozen=freeze)
    return replace(state, capa=capa, capas=number)


def _compute_deadline(entry_ref: EntryRef, days: int) -> datetime:
    return entry_ref.time + timedelta(days=days)
