"""The pipeline's rule step: from the figures of a candidate and a batch to a decision and an alarm."""

from datetime import datetime
from itertools import islice

from governance.evaluation.assessment import ComparedCandidate, PooledBatch, Verdict
from governance.evaluation.batch_history import iter_remaining_batches
from governance.evaluation.feed import evaluate_builtin_rules
from governance.evaluation.measurement import Measurer
from governance.evaluation.review_holds import TRAINING_OVERLAP_RULE, find_alarm_review_reasons
from governance.history.repository import DeviceHistory
from governance.metrics.results import Figures, strip_merged_suffixes
from governance.periods import format_timestamp
from governance.policy.metric_names import CANDIDATE_SCOPES, select_scopes
from governance.policy.outcomes import Alarm
from governance.policy.rule_inputs import RuleInputs
from governance.policy.rules import apply_rules, compute_alarm_status, compute_decision, evaluate_rule
from governance.policy.schema import Policy


def apply_policy(
    history: DeviceHistory,
    measurer: Measurer,
    figures: Figures,
    candidate: ComparedCandidate | None,
    batch: PooledBatch | None,
    now: datetime,
) -> Verdict:
    """Apply the alarm rules of `history` to `batch`, and its decision rules to `candidate`, at time `now`.

    `figures` are those of both. `measurer` loads the scores of versions with an alarm.
    """
    policy = history.policy
    own_inputs = _build_rule_inputs(figures, candidate, batch)
    alarm_inputs = own_inputs if batch else None
    # Submitting a candidate alone, or with an old batch, does not exempt it from the current drift.
    later_batches = _load_later_batches(history, batch, now) if candidate else []
    decision_inputs = [_build_rule_inputs(figures, candidate, later) for later in later_batches]
    if candidate and (batch or not later_batches):
        decision_inputs.append(own_inputs)

    results = apply_rules(policy, decision_inputs, alarm_inputs)
    results += evaluate_builtin_rules(alarm_inputs, policy)
    if "golden.overlap" in figures:
        results.append(evaluate_rule(TRAINING_OVERLAP_RULE, decision_inputs[0], policy))
    alarm = compute_alarm_status(results) if batch else None

    decision = None
    review_reasons: list[str] = []
    if candidate:
        alarmed_version = batch.measured.scored_by if batch and alarm is Alarm.ALARM else None
        alarm_reasons = find_alarm_review_reasons(history, measurer, candidate.measured, alarmed_version)
        decision, review_reasons = compute_decision(results, candidate.review_reasons + alarm_reasons)
    if later_batches and not batch:
        figures = figures | _select_decision_figures(policy, later_batches[0])
    return Verdict(
        rule_results=results,
        decision=decision,
        review_reasons=review_reasons,
        alarm=alarm,
        latest_batch=later_batches[0].measured.iteration if later_batches else None,
        figures=figures,
    )


def _build_rule_inputs(
    figures: Figures, candidate: ComparedCandidate | None, batch: PooledBatch | None
) -> RuleInputs:
    """Combine the candidate and golden scopes of `figures` with the figures of `batch`."""
    figures = select_scopes((*CANDIDATE_SCOPES, "golden"), figures)
    scopes = {"golden", "candidate"}
    if candidate and candidate.reference:
        scopes.add("candidate_vs_reference")
    if candidate and candidate.predecessor:
        scopes.add("candidate_vs_released")
    if batch is None:
        return RuleInputs(strip_merged_suffixes(figures), frozenset(scopes))

    measured = batch.measured
    scopes |= {"field", "drift", "estimated"}
    if measured.scored_by:
        scopes |= {"field_vs_released", "decay"}
    if batch.previous_batch is not None:
        scopes.add("field_vs_previous")
    data = measured.data
    return RuleInputs(
        figures=strip_merged_suffixes(figures | batch.figures),
        scopes=frozenset(scopes),
        coverage={
            "field": measured.coverage,
            "field_vs_released": measured.coverage,
            "field_vs_previous": min(measured.coverage, batch.previous_coverage),
        },
        scored=data.summary.scored / data.summary.rows if data else 1.0,
        case_counts=strip_merged_suffixes(data.case_counts) if data else {},
        missing=batch.missing,
        pooled=batch.pooled,
    )


def _select_decision_figures(policy: Policy, batch: PooledBatch) -> Figures:
    """Return the `drift` figures of `batch`, and those that a decision rule of `policy` names."""
    names = {rule.comparison.figure for rule in policy.rules if rule.then != "ALARM"}
    return {
        name: figure for name, figure in batch.figures.items() if name in names or name.startswith("drift.")
    }


def _load_later_batches(
    history: DeviceHistory, batch: PooledBatch | None, now: datetime
) -> list[PooledBatch]:
    """Return the device's latest batch if it ends after `batch`.

    A batch dated after `now` may have a mistyped period, so the latest that is not is returned too.
    """
    superseded = batch.measured.corrects if batch else []
    latest = list(islice(iter_remaining_batches(history, superseded), 1))
    if latest and latest[0].period.start > now:
        latest += islice(iter_remaining_batches(history, superseded, starts_before=format_timestamp(now)), 1)
    entries = [
        history.load_iteration(record)
        for record in latest
        if batch is None or record.period.end > batch.measured.period.end
    ]
    return [later for entry in entries if (later := PooledBatch.from_entry(entry))]
