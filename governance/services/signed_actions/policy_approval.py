"""The signed approval of a pending policy change, or of the active policy."""

from governance.errors import RefusedError
from governance.history.entries import Registration, SignedActionEntry
from governance.history.repository import DeviceHistory
from governance.policy.state import State
from governance.services.policy_activation import activate_policy, changes_golden_set, require_baseline_scores
from governance.services.signed_actions.signing import SignedAction, Signing, Subject, Target


def _get_policy_to_approve(history: DeviceHistory) -> Registration:
    if pending_policy := history.state.pending_policy:
        return history.get_registration(pending_policy.seq)
    if history.has_entry(kind="policy_approval", after=history.state.policy):
        raise RefusedError("the active policy is already approved, and no change is pending")
    return history.registration


def _get_subject(history: DeviceHistory, _: Target) -> Subject:
    change = _get_policy_to_approve(history)
    summary = [f"Registered by {change.actor.name}. {change.reason}".strip(), *change.diff.splitlines()]
    if changes_golden_set(history, change):
        summary.append("The golden set changes too.")
    return Subject(change.seq, summary, authored_seq=change.seq)


def _compute_state(history: DeviceHistory, seq: int) -> State:
    if pending_policy := history.state.pending_policy:
        return activate_policy(history, history.get_registration(pending_policy.seq), seq)
    return history.state


def _apply_approval(signing: Signing) -> SignedActionEntry:
    history = signing.history
    require_baseline_scores(history, history.get_registration(signing.subject.seq))
    return signing.sign("Policy approved", _compute_state(history, signing.at.seq))


APPROVE_POLICY: SignedAction = SignedAction(
    kind="policy_approval",
    page="policy",
    title="Approve the policy",
    get_subject=_get_subject,
    get_details=lambda context, history, _: {
        "change": _get_policy_to_approve(history),
        "current": history.registration,
    },
    apply=_apply_approval,
    replay_state=lambda history, entry: _compute_state(history, entry.seq),
)
