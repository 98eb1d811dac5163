"""The clinical review of a held candidate."""

from copy import replace
from typing import Any

from governance.base_models import StoredModel
from governance.errors import RefusedError
from governance.history.entries import Iteration, SignedActionEntry
from governance.history.repository import DeviceHistory
from governance.policy import lifecycle
from governance.policy.outcomes import RuleState
from governance.policy.state import HeldCandidate, RuleResult, State
from governance.services.context import WorkspaceContext
from governance.services.signed_actions.device_state import find_alarm_seqs
from governance.services.signed_actions.signing import (
    SignedAction,
    Signing,
    Subject,
    Target,
    create_preview,
)
lazy from governance.evaluation.measurement import Measurer
lazy from governance.evaluation.pipeline import assess_submission
lazy from governance.evaluation.submission import Submission
lazy from governance.evidence.store import ErasedError


class Review(StoredModel):
    """The information shown to a reviewer before a signature."""

    held: HeldCandidate
    # The recorded evaluation, then the decision rules and review reasons under the active policy.
    entry: Iteration
    rules: list[RuleResult]
    holds: list[str]
    # The seqs of the alarms raised with the candidate or later.
    alarms: list[int]

    @property
    def blocking(self) -> list[RuleResult]:
        """The REJECT rules that fired or are undetermined. No signature overrides them."""
        unmet_states = RuleState.FIRED, RuleState.UNDETERMINED
        return [rule for rule in self.rules if rule.then == "REJECT" and rule.state in unmet_states]

    @property
    def conditions(self) -> list[str]:
        """The conditions of an acceptance, from the recorded and the current rule results."""
        return list(dict.fromkeys(lifecycle.list_condition_rule_ids([*self.entry.rules, *self.rules])))


def preview_review(context: WorkspaceContext, device: str, version: str) -> Review:
    """Return the review of `version`. A decision through `context` is refused if `device` then changes."""
    details = create_preview(context, ACCEPT, device, version).details
    if error := details["assessment_error"]:
        raise error
    result: Review = details["review"]
    return result


def _get_held_candidate(history: DeviceHistory, version: Target) -> HeldCandidate:
    for held in history.state.held:
        if held.version == version:
            return held
    held_versions = ", ".join(held.version for held in history.state.held) or "none"
    raise RefusedError(f"the version is not held for review (held: {held_versions})", found=str(version))


def _load_review(history: DeviceHistory, version: Target) -> Review:
    """Return the review of `version` without a new assessment."""
    held = _get_held_candidate(history, version)
    entry = history.get_iteration(held.iteration)
    return Review(held=held, entry=entry, rules=[], holds=[], alarms=find_alarm_seqs(history, held.seq))


def _reassess_candidate(context: WorkspaceContext, history: DeviceHistory, review: Review) -> Review:
    submission = Submission.from_entry(context.store, review.entry, with_batch=False)
    assessment = assess_submission(
        history, Measurer(context.store), submission, context.log.clock(), counts_as_use=False
    )
    rules = [rule for rule in assessment.verdict.rule_results if rule.then != "ALARM"]
    return replace(review, rules=rules, holds=assessment.verdict.review_reasons)


def _get_subject(history: DeviceHistory, version: Target) -> Subject:
    held = _get_held_candidate(history, version)
    return Subject(held.seq, [f"{version} was held in iteration {held.iteration}."], authored_seq=held.seq)


def _get_details(context: WorkspaceContext, history: DeviceHistory, version: Target) -> dict[str, Any]:
    """Return the review and any assessment error: a candidate with erased scores can still be declined."""
    review = _load_review(history, version)
    try:
        review, assessment_error = _reassess_candidate(context, history, review), None
    except (ErasedError, RefusedError) as error:
        assessment_error = error
    return {"review": review, "assessment_error": assessment_error, "cause_seqs": review.alarms}


def _apply_acceptance(signing: Signing) -> SignedActionEntry:
    history = signing.history
    review = _reassess_candidate(signing.context, history, _load_review(history, signing.target))
    version = review.held.version
    iteration = review.held.iteration
    for rule in review.blocking:
        raise RefusedError(f"{version} cannot be accepted: rule {rule.id} is {rule.state}. {rule.why}")
    return signing.sign(
        f"{version} accepted for release after clinical review",
        lifecycle.release_version(
            history.state, history.policy, signing.at, version, iteration, review.conditions, "review"
        ),
        version=version,
        iteration=iteration,
        fingerprint=history.get_version(version).fingerprints[-1],
        rules=review.rules,
        conditions=review.conditions,
        alarms=review.alarms,
    )


def _apply_decline(signing: Signing) -> SignedActionEntry:
    history = signing.history
    held = _get_held_candidate(history, signing.target)
    return signing.sign(
        f"{held.version} declined after clinical review",
        lifecycle.reject_version(history.state, held.version),
        version=held.version,
        iteration=held.iteration,
        fingerprint=history.get_version(held.version).fingerprints[-1],
    )


def _replay_acceptance(history: DeviceHistory, entry: SignedActionEntry) -> State | None:
    for held in history.state.held:
        if held.version == entry.version:
            return lifecycle.release_version(
                history.state,
                history.policy,
                entry.ref,
                held.version,
                held.iteration,
                entry.conditions,
                "review",
            )
    return None


def _replay_decline(history: DeviceHistory, entry: SignedActionEntry) -> State | None:
    is_held = any(held.version == entry.version for held in history.state.held)
    return lifecycle.reject_version(history.state, str(entry.version)) if is_held else None


ACCEPT: SignedAction = SignedAction(
    kind="acceptance",
    page="review",
    title="Accept the candidate",
    get_subject=_get_subject,
    get_details=_get_details,
    apply=_apply_acceptance,
    replay_state=_replay_acceptance,
    has_target=True,
)
DECLINE: SignedAction = SignedAction(
    kind="decline",
    page="review",
    title="Decline the candidate",
    get_subject=_get_subject,
    get_details=_get_details,
    apply=_apply_decline,
    replay_state=_replay_decline,
    has_target=True,
)
