"""Applying rules to simulated batches in memory, without a log."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from governance.metrics.dataset import Cases
from governance.metrics.differences import compute_unpaired_difference
from governance.metrics.performance import Performance
from governance.metrics.results import Figure, Figures, strip_merged_suffixes
from governance.periods import Period
from governance.policy.metric_names import BATCH_SCOPES, add_scope
from governance.policy.pooling.batch_evidence import assess_window
from governance.policy.pooling.window import OVERALL, BatchSummary, EvidenceWindow
from governance.policy.rule_inputs import RuleInputs
from governance.policy.rules import evaluate_rule
from governance.policy.schema import Policy, Rule
from governance.policy.state import RuleResult


def measure_for_rules(
    cases: Cases, threshold: float | None, policy: Policy, rules: Sequence[Rule]
) -> Performance:
    """Measure `cases` at `threshold` under `policy`. For speed, compute only the metrics of `rules`."""
    performance = Performance(cases, threshold, policy.settings)
    names = {"cases", "positives", "prevalence", *(rule.name.metric for rule in rules)}
    # Metrics that a rule names by subgroup are still measured by subgroup, through `settings.by_group`.
    performance.metrics = {
        name: replace(metric, by_group=metric.count)
        for name, metric in performance.metrics.items()
        if name in names
    }
    return performance


class FieldMonitor:
    """Applies `rules` to one version's successive simulated batches, as `evaluate` does."""

    def __init__(self, policy: Policy, rules: Sequence[Rule], golden_figures: Figures) -> None:
        self.policy = policy
        self.rules = rules
        self._golden_figures = strip_merged_suffixes(golden_figures)
        self._window = EvidenceWindow(policy, self._golden_figures)
        self._previous_figures: Figures | None = None
        self._batch_start = datetime(2025, 1, 1, tzinfo=UTC)

    def evaluate_batch(
        self, batch: Performance, duration: timedelta, other_figures: Figures
    ) -> list[RuleResult]:
        """Return the rules' results for `batch`, whose period follows the last one and lasts `duration`.

        `other_figures` holds its `drift` and `estimated` figures.
        """
        period = Period.from_bounds(self._batch_start, self._batch_start + duration, UTC)
        field_figures = strip_merged_suffixes(batch.figures)
        case_counts = strip_merged_suffixes(batch.case_counts)
        overall = case_counts[OVERALL]
        patient = batch.cases.patient
        coverage = overall.labelled / overall.rows
        patient_count = overall.rows if patient is None else len(np.unique(patient))
        self._window.append(
            BatchSummary(period, field_figures, coverage, case_counts, overall.rows / patient_count)
        )
        evidence = assess_window(self._window)

        figures = add_scope("field", field_figures) | other_figures
        scopes = {*BATCH_SCOPES} - ({"field_vs_previous"} if self._previous_figures is None else set())
        for scope, baseline in (
            ("field_vs_released", self._golden_figures),
            ("field_vs_previous", self._previous_figures),
        ):
            figures |= subtract_rule_figures(self.rules, scope, field_figures, baseline or {})
        coverages = dict.fromkeys(("field", "field_vs_released", "field_vs_previous"), coverage)
        scored_proportion = overall.scored / overall.rows
        rule_inputs = RuleInputs(
            figures,
            frozenset(scopes),
            coverages,
            scored_proportion,
            case_counts,
            evidence.missing,
            evidence.pooled,
        )
        self._previous_figures = field_figures
        self._batch_start = period.end
        return [evaluate_rule(rule, rule_inputs, self.policy) for rule in self.rules]


def subtract_rule_figures(
    rules: Sequence[Rule], scope: str, minuend: Figures, subtrahend: Figures
) -> Figures:
    """Return `minuend` minus `subtrahend` for the figures in `scope` that `rules` name."""
    missing_figure = Figure(reason="no such group")
    names = {rule.comparison.figure.partition(".")[2] for rule in rules if rule.name.scope == scope}
    return {
        f"{scope}.{name}": compute_unpaired_difference(
            minuend.get(name, missing_figure), subtrahend.get(name, missing_figure)
        )
        for name in names
    }
