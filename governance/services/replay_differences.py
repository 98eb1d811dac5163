"""Differences between a recorded and a recomputed iteration, and those due to a corrected method."""

import math
from collections.abc import Iterator

from governance.evaluation.pipeline import METHOD_REVISION
from governance.history.entries import Iteration
from governance.metrics.results import Figure
from governance.policy.metric_names import parse_figure_name
from governance.policy.outcomes import RuleState
from governance.policy.rules import compute_alarm_status, compute_decision

OUTCOME_FIELDS = ("decision", "alarm", "released", "fired", "capa")
# No method revision has changed an overall figure in these scopes for the same rows.
STABLE_SCOPES = ("candidate", "field")


def has_earlier_methods(entry: Iteration) -> bool:
    """Return whether `entry` was computed with an earlier `METHOD_REVISION`."""
    return entry.method_revision < METHOD_REVISION


def list_differences(recorded: Iteration, recomputed: Iteration) -> tuple[list[str], list[str]]:
    """Return the unexplained differences of `recomputed` from `recorded`, and the method changes."""
    outcome_changes = list(_compare_fields(recorded, recomputed, OUTCOME_FIELDS))
    input_changes = list(_compare_fields(recorded, recomputed, ("fingerprint",)))
    figure_changes = dict(_compare_figures(recorded, recomputed))
    if not has_earlier_methods(recorded):
        return [*outcome_changes, *input_changes, *figure_changes.values()], []

    differences: list[str] = []
    method_changes = input_changes
    if _has_same_rows(recorded, recomputed):
        stable_names = [name for name in figure_changes if _is_stable(name, recorded, recomputed)]
        differences, method_changes = [*input_changes, *map(figure_changes.pop, stable_names)], []
    if _is_consistent_with_rules(recorded):
        method_changes += [*outcome_changes, *_explain_rule_changes(recorded, recomputed)]
    else:
        differences += outcome_changes or [
            "the recorded decision or alarm does not follow from the recorded rules"
        ]
    return differences, [*method_changes, *figure_changes.values()]


def _compare_fields(recorded: Iteration, recomputed: Iteration, names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        if (old := getattr(recorded, name)) != (new := getattr(recomputed, name)):
            yield f"{name} was recorded as {old}, but recomputed as {new}"


def _compare_figures(recorded: Iteration, recomputed: Iteration) -> Iterator[tuple[str, str]]:
    """Yield each changed figure's name and message. Ignore figures that only `recomputed` has."""
    for name, figure in recorded.figures.items():
        recomputed_figure = recomputed.figures.get(name, Figure())
        for attribute in ("value", "low", "high"):
            old, new = getattr(figure, attribute), getattr(recomputed_figure, attribute)
            if old != new and (None in (old, new) or not math.isclose(old, new, rel_tol=1e-7, abs_tol=1e-9)):
                yield name, f"{name} ({attribute}) was recorded as {old}, but recomputed as {new}"
                break


def _has_same_rows(recorded: Iteration, recomputed: Iteration) -> bool:
    """Return whether no reader fix can have changed the rows. For an Excel file, one always can."""
    pairs = (recorded.batch, recomputed.batch), (recorded.candidate, recomputed.candidate)
    return all(
        old.reading.format != "xlsx" and old.reading.rows == new.reading.rows
        for old, new in pairs
        if old and new
    )


def _is_stable(name: str, recorded: Iteration, recomputed: Iteration) -> bool:
    parts, figure = parse_figure_name(name), recomputed.figures.get(name)
    # A figure that is suppressed for a small patient count has neither a value nor a count.
    is_suppressed = figure is not None and figure.value is None and figure.n is None
    # Earlier methods restored the labels that an erased label file had corrected.
    if recorded.kind == "labels" and recorded.lost:
        return False
    is_measured = not recorded.figures[name].supplied
    return parts.scope in STABLE_SCOPES and parts.is_overall and is_measured and not is_suppressed


def _is_consistent_with_rules(entry: Iteration) -> bool:
    decision = compute_decision(entry.rules, entry.holds)[0] if entry.version else None
    return (entry.decision, entry.alarm) == (
        decision,
        compute_alarm_status(entry.rules) if entry.period else None,
    )


def _explain_rule_changes(recorded: Iteration, recomputed: Iteration) -> Iterator[str]:
    old_states = {rule.id: rule.state for rule in recorded.rules}
    for rule in recomputed.rules:
        if (old_state := old_states.get(rule.id, RuleState.SKIPPED)) is not rule.state:
            yield f"rule {rule.id} was {old_state}, and is now {rule.state}: {rule.why}"
    if recomputed.decision != recorded.decision:
        yield from (hold for hold in recomputed.holds if hold not in recorded.holds)
