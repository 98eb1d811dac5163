"""Evaluation of a policy's rules, and the decision and alarm status that follow from their results."""

from collections.abc import Iterable
from operator import attrgetter

from governance.metrics.results import Figure
from governance.policy.formatting import (
    describe_pooled,
    format_figure_title,
    format_group,
    format_limit,
    format_with_interval,
)
from governance.policy.limits import compare_with_limit, is_beyond
from governance.policy.outcomes import Alarm, Decision, RuleState
from governance.policy.rule_inputs import RuleInputs
from governance.policy.schema import Policy, Rule
from governance.policy.state import PooledEvidence, RuleResult
from governance.policy.sufficiency import check_evidence_sufficiency

# Stored entries contain this sentence and `compute_decision` matches it, so it must not change.
_NO_RULE_APPLIED_REASON = "No decision rule applied, so nothing speaks for this version."
_SKIP_REASONS_BY_SCOPE = {
    "candidate_vs_reference": "There is no reference version yet.",
    "candidate_vs_released": "No version has been released yet.",
    "field_vs_released": "No version has been released yet.",
    "field_vs_previous": "There is no earlier batch.",
    "decay": "No version has been released yet.",
}


def apply_rules(
    policy: Policy, candidate_inputs: Iterable[RuleInputs], batch_inputs: RuleInputs | None
) -> list[RuleResult]:
    """Return the result of each rule of `policy`.

    An alarm rule is evaluated on `batch_inputs`. A decision rule has its worst result on `candidate_inputs`.
    """
    candidate_inputs = list(candidate_inputs)
    results = []
    for rule in policy.rules:
        if rule.then != "ALARM":
            rule_results = [evaluate_rule(rule, inputs, policy) for inputs in candidate_inputs]
            worst = max(rule_results, key=lambda result: list(RuleState).index(result.state), default=None)
            results.append(worst or create_skipped_result(rule, "No candidate was sent."))
        elif batch_inputs:
            results.append(evaluate_rule(rule, batch_inputs, policy))
        else:
            results.append(create_skipped_result(rule, "No batch was sent."))
    return results


def compute_decision(
    rule_results: Iterable[RuleResult], review_reasons: Iterable[str] = ()
) -> tuple[Decision, list[str]]:
    """Return the decision that follows from `rule_results`, and the complete `review_reasons`.

    A review reason is anything other than a rule that makes the decision at least CLINICAL REVIEW.
    """
    applied_results = [
        result for result in rule_results if result.then != "ALARM" and result.state is not RuleState.SKIPPED
    ]
    review_reasons = [reason for reason in review_reasons if reason != _NO_RULE_APPLIED_REASON]
    if not applied_results:
        review_reasons.append(_NO_RULE_APPLIED_REASON)
    decisions = [Decision(result.then) for result in applied_results if result.state is RuleState.FIRED]
    if review_reasons or any(result.state is RuleState.UNDETERMINED for result in applied_results):
        decisions.append(Decision.CLINICAL_REVIEW)
    return max(decisions, key=attrgetter("severity"), default=Decision.APPROVE), review_reasons


def compute_alarm_status(rule_results: Iterable[RuleResult]) -> Alarm:
    """Return the alarm status for `rule_results`. CLEAR requires at least one alarm rule that passed."""
    states = {result.state for result in rule_results if result.then == "ALARM"}
    if RuleState.FIRED in states:
        return Alarm.ALARM
    return Alarm.CLEAR if states - {RuleState.SKIPPED} == {RuleState.PASSED} else Alarm.UNDETERMINED


def evaluate_rule(rule: Rule, inputs: RuleInputs, policy: Policy) -> RuleResult:
    """Evaluate `rule` of `policy` on `inputs`. Missing evidence never passes."""
    name = rule.comparison.figure
    if rule.name.scope not in inputs.scopes:
        reason = _SKIP_REASONS_BY_SCOPE.get(rule.name.scope, "There has been no batch yet.")
        return create_skipped_result(rule, reason)
    if policy.lacks_subgroups_for(rule):
        return create_skipped_result(rule, "The policy declares no subgroups.")
    if rule.is_pooled:
        return _evaluate_pooled_rule(rule, inputs.pooled.get(rule.id), policy)
    figure = inputs.figures.get(name) or Figure(reason="it was neither measured nor supplied")
    if not figure.applicable:
        title = format_figure_title(name, policy.metrics)
        return create_skipped_result(rule, f"{title} does not apply: {figure.reason}.")
    state, explanation = compare_with_limit(rule, figure, policy)
    # A small worst subgroup must not hide a larger subgroup that is also beyond the limit.
    is_worst_undetermined = state is RuleState.UNDETERMINED and rule.name.across == "worst"
    if is_worst_undetermined and (subgroup_name := _find_fired_subgroup(rule, inputs, policy)):
        name = subgroup_name
        figure = inputs.figures[name]
        state, explanation = compare_with_limit(rule, figure, policy)
    if figure.value is not None and (
        override := check_evidence_sufficiency(rule, figure, inputs, policy, state)
    ):
        state, reason = override
        explanation += f", but {reason}"
    return _create_result(rule, state, f"{_format_subject(name, figure, policy)} {explanation}.", figure)


def _find_fired_subgroup(rule: Rule, inputs: RuleInputs, policy: Policy) -> str | None:
    """Return the name of the first subgroup figure in `inputs` on which the `.worst` rule fires."""
    prefix = rule.comparison.figure.removesuffix(".worst") + "["
    for name, figure in inputs.figures.items():
        if name.startswith(prefix) and compare_with_limit(rule, figure, policy)[0] is RuleState.FIRED:
            return name
    return None


def _evaluate_pooled_rule(rule: Rule, pooled: PooledEvidence | None, policy: Policy) -> RuleResult:
    name, operator, limit = rule.comparison
    if pooled is None or pooled.signal is None:
        reason = pooled.insufficiency if pooled else "the batch was judged under a policy without this rule"
        explanation = f"{format_figure_title(name, policy.metrics)} cannot be judged: {reason}."
        return _create_result(rule, RuleState.UNDETERMINED, explanation, Figure(), pooled)
    figure = pooled.figure
    limit_text = format_limit(operator, limit)
    if rule.name.scope == "decay":
        figure = Figure(value=pooled.signal, group=figure.group)
        has_fired = is_beyond(pooled.signal, operator, limit)
        comparison = limit_text if has_fired else f"not {limit_text}"
        explanation = f"is {format_with_interval(figure, limit)}, {comparison}"
        explanation += f"; the pooled figure is {describe_pooled(pooled)}"
    else:
        has_fired = pooled.signal >= 1
        comparison = f"{limit_text} beyond chance" if has_fired else f"not shown to be {limit_text}"
        if has_fired and figure.value is not None and not is_beyond(figure.value, operator, limit):
            comparison = f"and in the latest of them {comparison}"
        explanation = f"is {describe_pooled(pooled, limit)}, {comparison}"
    state = RuleState.FIRED if has_fired else RuleState.PASSED
    # Firing a CONDITIONAL APPROVAL rule releases the candidate, so that needs sufficient evidence too.
    if pooled.insufficiency and (not has_fired or rule.then == "CONDITIONAL APPROVAL"):
        state = RuleState.UNDETERMINED
        explanation += f", but {pooled.insufficiency}"
    if pooled.not_yet_judged:
        groups = ", ".join(map(format_group, pooled.not_yet_judged))
        explanation += f". Not yet judged, for too few cases: {groups}"
    subject = _format_subject(name, figure, policy)
    return _create_result(rule, state, f"{subject} {explanation}.", figure, pooled)


def _format_subject(name: str, figure: Figure, policy: Policy) -> str:
    title = format_figure_title(name, policy.metrics)
    return f"{title} ({format_group(figure.group)})" if figure.group else title


def create_skipped_result(rule: Rule, explanation: str) -> RuleResult:
    """Return the result of `rule` when it does not apply, for the reason in `explanation`."""
    return _create_result(rule, RuleState.SKIPPED, explanation, Figure())


def _create_result(
    rule: Rule, state: RuleState, explanation: str, figure: Figure, pooled: PooledEvidence | None = None
) -> RuleResult:
    return RuleResult(
        **rule.model_dump(),
        **rule.comparison._asdict(),
        **figure.model_dump(include={"value", "low", "high"}),
        state=state,
        why=explanation,
        pooled=pooled,
    )
