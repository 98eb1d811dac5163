"""Text descriptions of a result, shared by the terminal, the console and the reports."""

from collections.abc import Iterable
from typing import NamedTuple

from governance.history.entries import BatchData
from governance.metrics.summary import FeatureDrift
from governance.policy.formatting import (
    format_figure_title,
    format_group,
    format_number,
    format_with_interval,
)
from governance.policy.schema import Policy, Rule
from governance.policy.state import RuleResult

MAX_LISTED_INPUTS = 8
_EVIDENCE_DESCRIPTIONS = {
    "confident": "the whole interval",
    "cautious": "any part of the interval",
    "sequential": "evidence pooled across batches",
}


class PooledRow(NamedTuple):
    """One rule's pooled evidence, formatted for a table."""

    rule: RuleResult
    title: str
    value: str
    batches: str
    window: str
    signal: str


def list_pooled_rows(rules: Iterable[RuleResult], policy: Policy) -> list[PooledRow]:
    """Return a row for each of `rules` that was evaluated on pooled batches, with titles from `policy`."""
    rows = []
    for rule in rules:
        pooled = rule.pooled
        if not pooled or not pooled.window or pooled.signal is None or pooled.figure.value is None:
            continue
        # A decay rule pools the field figure, and for `.worst` the row names the worst subgroup.
        figure_title = format_figure_title(
            f"field.{rule.figure.partition('.')[2].removesuffix('.worst')}", policy.metrics
        )
        if pooled.figure.group:
            figure_title += f" ({format_group(pooled.figure.group)})"
        batches_text = "1 batch" if pooled.batch_count == 1 else f"{pooled.batch_count:,} batches"
        window_text = " to ".join(dict.fromkeys(pooled.window.split("/")))
        rows.append(
            PooledRow(
                rule,
                figure_title,
                format_with_interval(pooled.figure),
                batches_text,
                window_text,
                format_number(pooled.signal),
            )
        )
    return rows


def describe_evidence(rule: Rule, policy: Policy) -> str:
    """Return the evidence that `rule` of `policy` uses, or an empty string for a point estimate."""
    if rule in policy.pooled_rules:
        budget = f"{100 * policy.get_budget(rule):.2g}%"
        return f"{_EVIDENCE_DESCRIPTIONS['sequential']}, with a false-alarm budget of {budget} a year"
    return _EVIDENCE_DESCRIPTIONS.get(rule.evidence, "")


def describe_alarm_budget(policy: Policy) -> list[str]:
    """Return paragraphs on how the ALARM rules of `policy` are evaluated, and their false-alarm budget."""
    paragraphs = []
    if policy.pooled_rules:
        paragraphs.append(
            "Pooled rules use the version's batches of the last year, since the last CAPA closure. They "
            f"share one false-alarm budget of {100 * policy.decay.false_alarms_per_year:g}% a year, over all "
            "subgroups. It is spent by elapsed time, so sending batches more often does not increase it."
        )
    if any(rule.evidence == "sequential" for rule in policy.pooled_rules):
        paragraphs.append(
            "A sequential rule fires when the accumulated evidence that the figure is beyond its limit "
            f"exceeds its share of that budget. It passes when at least {policy.evidence.min_cases} cases "
            "have accumulated, the pooled figure is within the limit, and neither the latest batch nor "
            "missing scores or labels contradict that. Otherwise it is undetermined."
        )
    if rule_ids := [rule.id for rule in policy.rules if rule.then == "ALARM" and not rule.is_pooled]:
        paragraphs.append(
            f"No false-alarm budget covers the rules that are applied to each batch: {', '.join(rule_ids)}."
        )
    return paragraphs


def has_missing_rate_changed(feature: FeatureDrift) -> bool:
    """Return whether the missing rate of `feature` changed significantly, or rose to 100% in any batch."""
    return feature.missing_moved or feature.golden_missing < feature.batch_missing == 1


def describe_missing_inputs(features: Iterable[FeatureDrift]) -> str:
    """Return a sentence that names the `features` whose missing rate changed, or an empty string."""
    changed_features = sorted(
        filter(has_missing_rate_changed, features), key=lambda feature: -feature.batch_missing
    )
    descriptions = [
        f"{feature.name} is wholly missing"
        if feature.batch_missing == 1
        else f"{feature.name} is missing in {feature.batch_missing:.1%} of cases "
        f"(golden set: {feature.golden_missing:.1%})"
        for feature in changed_features[:MAX_LISTED_INPUTS]
    ]
    if unlisted_count := len(changed_features[MAX_LISTED_INPUTS:]):
        descriptions.append(f"and {unlisted_count} more")
    return f"Missing inputs: {'; '.join(descriptions)}." if changed_features else ""


def is_withheld(batch: BatchData | None) -> bool:
    """Return whether the log omits the outcomes of `batch` because it has under `min_group` patients."""
    if batch is None:
        return False
    # Otherwise `coverage` is the minimum of the three coverages.
    summary = batch.summary
    has_no_breakdown = summary.flagged_coverage is None and summary.unflagged_coverage is None
    return has_no_breakdown and summary.coverage < summary.row_coverage
