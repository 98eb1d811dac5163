"""Comparison of one figure with a rule's limit."""

from governance.metrics.registry import UNSCORED_RATE
from governance.metrics.results import Figure
from governance.policy.coverage import TOLERANCE
from governance.policy.formatting import format_limit, format_with_interval
from governance.policy.outcomes import RuleState
from governance.policy.schema import Policy, Rule


def is_beyond(value: float, operator: str, limit: float) -> bool:
    """Return whether `value operator limit` is true. Values within `TOLERANCE` count as equal."""
    if abs(value - limit) <= TOLERANCE:
        return operator.endswith("=")
    return value < limit if operator.startswith("<") else value > limit


def has_small_sample(figure: Figure, policy: Policy) -> bool:
    """Return whether `figure` is based on fewer cases or patients than `policy.evidence.min_cases`."""
    # With several rows per patient, `thin` is based on the patient count.
    return figure.thin or (figure.n is not None and figure.n < policy.evidence.min_cases)


def compare_with_limit(rule: Rule, figure: Figure, policy: Policy) -> tuple[RuleState, str]:
    """Compare `figure` with the limit of `rule`, given the minimum sample size of `policy`.

    Return the rule's state and its explanation without the subject, such as "is undefined: ...".
    """
    _, operator, limit = rule.comparison
    if figure.value is None:
        return RuleState.UNDETERMINED, f"is undefined: {figure.reason}"
    value_text = f"is {format_with_interval(figure, limit)}"
    limit_text = format_limit(operator, limit)
    bounds_beyond = [
        is_beyond(bound, operator, limit) for bound in (figure.low, figure.high) if bound is not None
    ]
    has_interval = len(bounds_beyond) == 2
    # Unscored cases are counted, not sampled, so a small batch without any needs no more evidence.
    is_complete = rule.name.metric == UNSCORED_RATE.name and figure.value == 0
    is_conclusive = is_complete or (has_interval and bounds_beyond[0] == bounds_beyond[1])
    if has_small_sample(figure, policy) and not is_conclusive:
        explanation = f"{value_text}; {figure.n} cases are too few to tell whether it is {limit_text}"
        return RuleState.UNDETERMINED, explanation
    if rule.evidence == "estimate":
        has_fired = is_beyond(figure.value, operator, limit)
        explanation = limit_text if has_fired else f"not {limit_text}"
    elif not has_interval:
        return RuleState.UNDETERMINED, f"{value_text}, without the interval that this rule needs"
    elif rule.evidence == "confident":
        has_fired = all(bounds_beyond)
        extent = "with its whole interval" if has_fired else "and its interval is not wholly"
        explanation = f"{extent} {limit_text}"
    else:
        has_fired = any(bounds_beyond)
        explanation = f"with {'part' if has_fired else 'none'} of its interval {limit_text}"
    return RuleState.FIRED if has_fired else RuleState.PASSED, f"{value_text}, {explanation}"
