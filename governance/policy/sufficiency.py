"""Checks that the evidence behind a figure is sufficient for a rule's result."""

from collections.abc import Iterator
from copy import replace

from governance.metrics.results import Figure, strip_merged_suffix
from governance.policy.coverage import ONE_SIDED_METRICS, count_labels_by_side, is_selectively_labelled
from governance.policy.formatting import format_group, format_number
from governance.policy.limits import compare_with_limit, has_small_sample, is_beyond
from governance.policy.outcomes import RuleState
from governance.policy.rule_inputs import RuleInputs
from governance.policy.schema import Policy, Rule


def check_evidence_sufficiency(
    rule: Rule, figure: Figure, inputs: RuleInputs, policy: Policy, state: RuleState
) -> tuple[RuleState, str] | None:
    """Return the state that overrides `state`, with its reason, or None if the evidence is sufficient.

    `state` is the result of comparing `figure`, one of `inputs`, with the limit of `rule`. `policy` sets the
    minimum sample size and label coverage.
    """
    name = rule.name
    min_coverage = policy.evidence.min_label_coverage
    if name.scope == "estimated":
        if inputs.coverage.get("field", 0) >= min_coverage:
            return RuleState.SKIPPED, "the labels have arrived, and replace the estimate"
        if state is RuleState.PASSED:
            return RuleState.UNDETERMINED, "an estimate never clears a batch"
        return None
    # Firing such a rule releases the candidate, so it needs the same evidence as passing.
    releases_candidate = state is RuleState.FIRED and rule.then == "CONDITIONAL APPROVAL"
    if releases_candidate and has_small_sample(figure, policy):
        return RuleState.UNDETERMINED, f"{figure.n} cases are too few to release on"
    if name.scope not in inputs.coverage or figure.supplied:
        return None
    metric = policy.metrics[name.metric]
    group = f"{name.column}={name.group}" if name.column else strip_merged_suffix(figure.group or "")
    counts = inputs.case_counts.get(group) or inputs.case_counts.get("")
    is_biasable = metric.needs_labels and metric.name not in ONE_SIDED_METRICS
    if counts and is_biasable and is_selectively_labelled(counts, min_coverage):
        return RuleState.UNDETERMINED, "flagged and unflagged cases are not labelled alike, which biases it"
    if (releases_candidate or state is RuleState.PASSED) and (
        reason := _find_missing_evidence(rule, figure, inputs, policy)
    ):
        return RuleState.UNDETERMINED, reason
    return None


def _find_missing_evidence(rule: Rule, figure: Figure, inputs: RuleInputs, policy: Policy) -> str | None:
    """Return the reason why missing scores, labels or subgroup values prevent `rule` from passing, if any."""
    name = rule.name
    metric = policy.metrics[name.metric]
    if not metric.needs_scores:
        return None
    min_coverage = policy.evidence.min_label_coverage
    coverage = inputs.coverage[name.scope] if metric.needs_labels else inputs.scored
    side = ONE_SIDED_METRICS.get(metric.name)
    counts = inputs.case_counts.get("")
    if side and counts and name.is_overall and name.scope != "field_vs_previous":
        labelled_count, row_count = count_labels_by_side(counts)[side]
        coverage = min(inputs.scored, labelled_count / max(row_count, 1))
    if is_beyond(coverage, "<", min_coverage):
        subject = "label coverage" if metric.needs_labels else "the share of cases scored"
        return f"{subject} is {coverage:.1%}, and {min_coverage:.0%} is needed"
    for group, reason in inputs.missing.get_unevaluable_groups(metric.needs_labels).items():
        if name.across or group == f"{name.column}={name.group}":
            return f"{format_group(group)} cannot be judged: {reason}"
    for imputed in _iter_imputed_figures(rule, figure, inputs):
        state, _ = compare_with_limit(rule, imputed, policy)
        # As with observed figures, a small subgroup counts only if its entire interval is beyond the limit.
        if state is RuleState.FIRED or (state is RuleState.UNDETERMINED and not name.across):
            value_text = format_number(imputed.value)
            return f"with the missing scores and labels counted unfavourably it would be {value_text}"
    return None


def _iter_imputed_figures(rule: Rule, figure: Figure, inputs: RuleInputs) -> Iterator[Figure]:
    """Yield the figures that `rule` depends on, each shifted as imputation shifts its `field` figure."""
    name = rule.name
    unscoped_name = rule.comparison.figure.partition(".")[2]
    for field_name, value in inputs.missing.imputed.items():
        observed = inputs.figures[f"field.{field_name}"]
        shift = value - (observed.value or 0)
        is_subgroup = name.across and field_name.startswith(f"{name.metric}[")
        if field_name == unscoped_name:
            yield _shift_figure(figure, shift)
        elif is_subgroup and name.across == "worst" and name.scope == "field":
            yield _shift_figure(observed, shift)
        elif is_subgroup and not observed.thin:
            yield _shift_figure(figure, abs(shift) if name.across == "gap" else shift)


def _shift_figure(figure: Figure, shift: float) -> Figure:
    value, low, high = (
        None if number is None else number + shift for number in (figure.value, figure.low, figure.high)
    )
    return replace(figure, value=value, low=low, high=high)
