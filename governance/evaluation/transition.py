"""The pipeline's last step: the effect of an assessment on the device's state."""

from copy import replace

from governance.evaluation.assessment import Assessment
from governance.evaluation.batch_history import iter_remaining_batches
from governance.history.repository import DeviceHistory
from governance.policy import lifecycle
from governance.policy.limits import is_beyond
from governance.policy.outcomes import Alarm
from governance.policy.schema import Policy
from governance.policy.state import EntryRef, State


def compute_next_state(history: DeviceHistory, assessment: Assessment, entry_ref: EntryRef) -> State:
    """Return the state that follows `history.state` when `assessment` is recorded at `entry_ref`."""
    policy = history.policy
    verdict = assessment.verdict
    batch = assessment.batch.measured if assessment.batch else None
    corrects = batch.corrects if batch else []

    state = _remove_batches(history, corrects) if corrects else history.state
    if batch and verdict.alarm:
        is_labelled = _is_labelled(policy, batch.coverage)
        state = lifecycle.apply_batch(state, entry_ref.time, verdict.alarm, batch.period, is_labelled)
    if verdict.alarm is Alarm.ALARM:
        state = lifecycle.apply_alarm(state, policy, entry_ref)
    if assessment.candidate and verdict.decision:
        version_name = assessment.candidate.measured.version_name
        existing_version = None if assessment.retest_reason else history.find_version(version_name)
        is_resubmission = bool(existing_version and history.is_cleared(existing_version))
        conditions = lifecycle.list_condition_rule_ids(verdict.rule_results)
        state = lifecycle.apply_decision(
            state,
            policy,
            entry_ref,
            version_name,
            verdict.decision,
            conditions,
            is_resubmission=is_resubmission,
        )
    if assessment.kind == "iteration":
        superseded = state.superseded + corrects
        state = replace(state, iterations=state.iterations + 1, superseded=superseded)
    return state


def _remove_batches(history: DeviceHistory, superseded: list[int]) -> State:
    """Return the state without the `superseded` iterations, which may have been the latest."""
    state = replace(history.state, last_alarm=None, data_through=None, known_through=None)
    for entry in map(history.load_iteration, iter_remaining_batches(history, superseded)):
        assert entry.period
        is_labelled = _is_labelled(history.policy, entry.coverage)
        state = lifecycle.apply_batch(state, entry.time, entry.alarm, entry.period, is_labelled)
        if state.known_through:
            break
    return state


def _is_labelled(policy: Policy, coverage: float) -> bool:
    return not is_beyond(coverage, "<", policy.evidence.min_label_coverage)
