"""Formatting of figures as text, shared by the terminal, the reports and the console."""

from collections.abc import Mapping

from governance.metrics.definitions import Metric
from governance.metrics.registry import DRIFT
from governance.metrics.results import Figure
from governance.policy.metric_names import parse_figure_name
from governance.policy.schema import GOLDEN_METRICS
from governance.policy.state import PooledEvidence

_OPERATOR_TITLES = {"<": "below", "<=": "at or below", ">": "above", ">=": "at or above"}
SCOPE_TITLES = {
    "candidate": "of the candidate",
    "candidate_vs_reference": "of the candidate minus the reference",
    "candidate_vs_released": "of the candidate minus the released version",
    "field": "in the field",
    "field_vs_released": "in the field minus that on the golden set",
    "field_vs_previous": "in the field minus the previous batch",
    "estimated": "estimated without labels",
}


def format_figure_title(name: str, metrics: Mapping[str, Metric]) -> str:
    """Return the title of the figure `name`, with metric titles from `metrics`.

    For example, `candidate.sensitivity[sex=F]` is "Sensitivity of the candidate for sex = F".
    """
    parsed_name = parse_figure_name(name)
    metric = {"drift": DRIFT, "golden": GOLDEN_METRICS}.get(parsed_name.scope, metrics).get(
        parsed_name.metric
    )
    text = metric.title if metric else parsed_name.metric
    aggregate_titles = {"worst": "in the worst subgroup", "gap": "as the widest gap between subgroups"}
    subgroup_title = (
        f"for {parsed_name.column} = {parsed_name.group}"
        if parsed_name.column
        else aggregate_titles.get(parsed_name.across or "")
    )
    if parsed_name.scope == "decay":
        text = f"The decay signal for {text if text[1:2].isupper() else text.lower()}"
    return " ".join(
        filter(None, [text[:1].upper() + text[1:], SCOPE_TITLES.get(parsed_name.scope), subgroup_title])
    )


def format_group(group: str) -> str:
    """Format a `group` such as `sex=F` as "sex: F"."""
    return group.replace("=", ": ", 1)


def format_limit(operator: str, limit: float) -> str:
    """Return `operator` and `limit` as, for example, "at or below the limit of 0.65"."""
    return f"{_OPERATOR_TITLES[operator]} the limit of {limit:g}".replace("-", "−")


def describe_pooled(pooled: PooledEvidence, limit: float | None = None) -> str:
    """Format `pooled` as "0.712 (95% CI …) over 3 batches (START/END)", distinguishable from `limit`."""
    batches = "1 batch" if pooled.batch_count == 1 else f"{pooled.batch_count} batches"
    return f"{format_with_interval(pooled.figure, limit)} over {batches} ({pooled.window})"


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` with `digits` decimals, or none for an integer above 1. None is "undefined"."""
    if value is None:
        return "undefined"
    text = f"{value:,.0f}" if abs(value) >= 2 and value == int(value) else f"{value:z,.{digits}f}"
    return text.replace("-", "−")


def format_with_interval(figure: Figure, limit: float | None = None) -> str:
    """Format the value and interval of `figure`, with enough digits to distinguish it from `limit`."""
    digits = 3
    if limit is not None and figure.value is not None and abs(figure.value - limit) > 1e-9:
        digits = next(count for count in range(3, 12) if round(figure.value, count) != round(limit, count))
    text = format_number(figure.value, digits)
    if figure.low is None or figure.high is None or figure.low == figure.high:
        return text
    return f"{text} (95% CI {format_number(figure.low)} to {format_number(figure.high)})"
