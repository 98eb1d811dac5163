"""Terminal rendering of an iteration: the decision, then the rule results, then the metric values."""

from collections.abc import Iterable, Iterator

from governance.cli.output import print_line, print_table
from governance.history.entries import Iteration
from governance.metrics.registry import DRIFT
from governance.metrics.results import Figure
from governance.policy.formatting import format_number
from governance.policy.lifecycle import Gate
from governance.policy.outcomes import RuleState
from governance.policy.schema import Policy
from governance.policy.state import RuleResult
from governance.presentation.findings import describe_missing_inputs, is_withheld, list_pooled_rows
from governance.presentation.metric_selection import select_terminal_metrics

MAX_FEATURES_LISTED = 8
_COLUMN_TITLES_BY_SCOPE = {
    "candidate": "Candidate",
    "candidate_vs_released": "Minus released",
    "field": "Field",
    "estimated": "Estimate, no labels",
}


def print_iteration(entry: Iteration, policy: Policy, gate: Gate | None = None) -> None:
    """Print `entry`, which was evaluated under `policy`, and the current `gate` result of its candidate."""
    if entry.decision:
        print_line(f"{entry.decision}: {entry.device} {entry.version}", outcome=entry.decision, bold=True)
        print_rule_results([rule for rule in entry.rules if rule.then != "ALARM"], entry.holds)
    if entry.alarm and entry.period:
        subject = f"{entry.device} {entry.scored_by or ''}".strip()
        heading = f"{entry.alarm}: {subject} in the field, {entry.period.label}"
        print_line(heading, outcome=entry.alarm, bold=True)
        print_rule_results([rule for rule in entry.rules if rule.then == "ALARM"])
    print_line()
    if entry.decision or not is_withheld(entry.batch):
        _print_figures(policy, entry)
    _print_pooled_evidence(policy, entry)
    print_line()
    for line in (*_describe_inputs(entry), *_describe_effects(entry, gate)):
        print_line(line)
    print_line()


def print_rule_results(rule_results: list[RuleResult], review_reasons: Iterable[str] = ()) -> None:
    """Print the fired and undetermined `rule_results`, then `review_reasons`, then the pass count."""
    for rule in rule_results:
        if rule.state is RuleState.FIRED:
            print_line(f"  {rule.id} fired. {rule.why}")
            if explanation := f"{rule.rationale} {rule.condition}".strip():
                print_line(f"    {explanation}")
    for rule in rule_results:
        if rule.state is RuleState.UNDETERMINED:
            print_line(f"  {rule.id} is undetermined. {rule.why}")
    for reason in review_reasons:
        print_line(f"  {reason}")
    if states := [rule.state for rule in rule_results if rule.state is not RuleState.SKIPPED]:
        print_line(f"  {states.count(RuleState.PASSED)} of {len(states)} rules passed.")
    else:
        print_line("  No rule applied.")


def format_figure(figure: Figure | None) -> str:
    """Format the value of `figure`, with its confidence interval if it has one."""
    if figure is None:
        return ""
    if figure.low is None or figure.low == figure.high:
        return format_number(figure.value)
    return f"{format_number(figure.value)} ({format_number(figure.low)} to {format_number(figure.high)})"


def _print_pooled_evidence(policy: Policy, entry: Iteration) -> None:
    if rows := list_pooled_rows(entry.rules, policy):
        print_line()
        print_table(
            ["Rule", "Pooled figure", "Value", "Window", "Signal (alarms at 1)"],
            ((row.rule.id, row.title, row.value, f"{row.batches}, {row.window}", row.signal) for row in rows),
        )


def _print_figures(policy: Policy, entry: Iteration) -> None:
    metrics = select_terminal_metrics(policy)
    # The label-free estimate is shown only while label coverage is insufficient.
    has_enough_labels = entry.coverage >= policy.evidence.min_label_coverage
    columns = {
        title: [format_figure(entry.figures.get(f"{scope}.{metric.name}")) for metric in metrics]
        for scope, title in _COLUMN_TITLES_BY_SCOPE.items()
        if not (scope == "estimated" and has_enough_labels)
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    metric_titles = [metric.title for metric in metrics]
    if rows := [row for row in zip(metric_titles, *columns.values(), strict=True) if any(row[1:])]:
        print_table(["With 95% intervals", *columns], rows)


def _describe_inputs(entry: Iteration) -> Iterator[str]:
    """Yield lines about the thresholds, labels and batch of `entry`."""
    thresholds = {
        "the candidate": entry.threshold,
        "the batch": entry.batch.threshold if entry.batch else None,
    }
    if parts := [f"{value:.10g} for {name}" for name, value in thresholds.items() if value is not None]:
        yield f"Threshold: {', '.join(parts)}."
    if counts := entry.labels:
        yield (
            f"Labels: {counts.matched:,} matched, of which {counts.new:,} are new and {counts.corrected:,} "
            f"corrected; {counts.unmatched:,} rows of the file fit no batch."
        )
    if batch := entry.batch:
        summary = batch.summary
        parts = [f"{summary.rows:,} cases", f"{summary.labelled:,} labelled"]
        if summary.scored < summary.rows:
            parts.append(f"{summary.rows - summary.scored:,} unscored")
        if batch.golden_overlap:
            parts.append(f"{batch.golden_overlap:,} also in the golden set")
        yield f"Batch: {', '.join(parts)}."
        if batch.features:
            yield _describe_drift(
                [feature.name for feature in batch.features if feature.moved], len(batch.features)
            )
        if missing_inputs := describe_missing_inputs(batch.features):
            yield missing_inputs
        if is_withheld(batch):
            yield "It has too few patients for its results to be recorded; send a longer period."
    elif drift := entry.figures.get("drift.score"):
        source = "" if entry.period else f", in the latest batch (iteration {entry.latest_batch})"
        yield f"{DRIFT['score'].title}: {format_number(drift.value)}{source}."


def _describe_drift(drifted_names: list[str], feature_count: int) -> str:
    text = f"Drift: {len(drifted_names)} of {feature_count} features moved"
    if drifted_names:
        text += f": {', '.join(drifted_names[:MAX_FEATURES_LISTED])}"
    if len(drifted_names) > MAX_FEATURES_LISTED:
        text += " and others"
    return f"{text}."


def _describe_effects(entry: Iteration, gate: Gate | None) -> Iterator[str]:
    """Yield lines about what `entry` changed, and about the `gate` result."""
    if entry.corrects:
        superseded = ", ".join(map(str, entry.corrects))
        yield f"It replaces the batch of iteration {superseded}; any late labels must be sent again."
    if entry.period and entry.period.start > entry.time:
        yield "The period lies in the future. If it is mistyped, send the batch again with --correction."
    if entry.capa:
        freeze = " Until it is closed, every candidate needs a clinical review." if entry.state.frozen else ""
        yield f"{entry.capa} is open for this.{freeze}"
    elif entry.state.alarm:
        yield "An earlier alarm is still open."
    prefix = "Already recorded" if entry.repeated else "Recorded"
    yield f"{prefix} as iteration {entry.iteration} (entry {entry.seq})."
    if gate is not None:
        yield f"{gate.version} may {'' if gate.allowed else 'not '}be deployed now. {gate.why}"
