"""Monte Carlo simulation of a policy's rules, on batches resampled from the golden set.

Each simulated year draws its own golden set too, so that the golden set's sampling error counts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from governance.base_models import StoredModel
from governance.evaluation.degradation import Drop
from governance.evaluation.field_monitor import FieldMonitor, measure_for_rules, subtract_rule_figures
from governance.metrics.dataset import Cases, Categories, Ints
from governance.metrics.differences import compute_paired_differences
from governance.metrics.label_free_estimation import estimate_performance, fit_calibration
from governance.metrics.performance import Performance
from governance.metrics.results import Figures
from governance.policy.metric_names import BATCH_SCOPES, CANDIDATE_SCOPES, add_scope
from governance.policy.outcomes import Alarm, RuleState
from governance.policy.pooling.window import YEAR
from governance.policy.rule_inputs import RuleInputs
from governance.policy.rules import compute_alarm_status, compute_decision, evaluate_rule
from governance.policy.schema import Policy, Rule
from governance.policy.state import RuleResult

# The proportion of cases whose result a retraining resamples. Two versions then disagree on a tenth of the
# positives at a sensitivity of 0.74, as retrained gradient-boosting models do on real sepsis data.
RETRAINED_PROPORTION = 0.25


class RuleRates(StoredModel):
    """Proportions of a rule's evaluations. A candidate rule runs once a year, so it has no `within_3`."""

    id: str
    when: str
    then: str
    # An unchanged model: how often the rule fires, is undetermined, and fires at least once in a year.
    fires: float
    undetermined: float
    years: float
    # A model with the simulated drop from the start: detected within one batch, three batches and a year.
    at_once: float
    within_3: float | None
    within_year: float


class PolicyRates(StoredModel):
    """The policy's overall behaviour, as proportions of simulated years unless stated."""

    # An unchanged model: years with any ALARM, and the proportion of batches that are UNDETERMINED.
    false_alarm_rate: float
    undetermined_share: float
    # A model with the simulated drop from the start: an ALARM within a quarter, and within a year.
    power_within_quarter: float
    power_within_year: float
    # Candidates that are held or rejected: equally good retrainings, and those with the simulated drop.
    equal_candidates_held: float
    worse_candidates_held: float


class SimulatedYear(NamedTuple):
    """The rule results of one candidate and of one year's batches."""

    candidate: list[RuleResult]
    batches: list[list[RuleResult]]

    def list_states(self, rule: Rule) -> list[RuleState]:
        """Return the state of `rule` at each of its evaluations in the year."""
        all_results = [self.candidate, *self.batches]
        return [result.state for results in all_results for result in results if result.id == rule.id]


class Simulation:
    """Simulates years of candidates and of batches of `batch_size` rows, resampled from `golden`.

    `drifts` are the drift figures of random splits; each simulated batch uses one of them.
    """

    def __init__(
        self,
        policy: Policy,
        golden: Cases,
        threshold: float | None,
        batch_size: int,
        drifts: Sequence[Figures],
    ) -> None:
        self.policy = policy
        self.threshold = threshold
        self.batch_size = batch_size
        self.drifts = drifts
        self.rules = [
            rule
            for rule in policy.rules
            if rule.name.scope != "golden" and not policy.get_metric(rule.comparison.figure).supplied
        ]
        has_subgroup_rules = any(not rule.name.is_overall for rule in self.rules)
        self.golden = golden if has_subgroup_rules else replace(golden, groups={})
        self.rng = np.random.default_rng(0)
        patient = np.arange(len(golden.label)) if golden.patient is None else golden.patient
        self._rows_by_patient = np.argsort(patient, kind="stable")
        self._patient_sizes = np.bincount(patient)
        self._patient_offsets = self._patient_sizes.cumsum() - self._patient_sizes
        self._classes = np.zeros(len(golden.label), np.intp)
        if policy.task_spec.is_classifier:
            self._classes = golden.label.astype(np.intp)
        self._rows_by_class = np.argsort(self._classes, kind="stable")

    def estimate_rates(self, year_count: int, drop: Drop) -> tuple[PolicyRates, list[RuleRates]]:
        """Return the policy's and each rule's rates over `year_count` years without and with `drop`."""
        unchanged = [self._simulate_year(None) for _ in range(year_count)]
        degraded = [self._simulate_year(drop) for _ in range(year_count)]
        unchanged_alarms, degraded_alarms = (
            np.array([[compute_alarm_status(results) for results in year.batches] for year in years])
            for years in (unchanged, degraded)
        )
        equal_hold_rate, worse_hold_rate = (
            np.mean([not compute_decision(year.candidate)[0].releases for year in years])
            for years in (unchanged, degraded)
        )
        quarter_batch_count = max(unchanged_alarms.shape[1] // 4, 1)
        policy_rates = PolicyRates(
            false_alarm_rate=(unchanged_alarms == Alarm.ALARM).any(axis=1).mean(),
            undetermined_share=(unchanged_alarms == Alarm.UNDETERMINED).mean(),
            power_within_quarter=(degraded_alarms[:, :quarter_batch_count] == Alarm.ALARM).any(axis=1).mean(),
            power_within_year=(degraded_alarms == Alarm.ALARM).any(axis=1).mean(),
            equal_candidates_held=equal_hold_rate,
            worse_candidates_held=worse_hold_rate,
        )
        return policy_rates, [_summarize_rule(rule, unchanged, degraded) for rule in self.rules]

    def _simulate_year(self, drop: Drop | None) -> SimulatedYear:
        policy = self.policy
        rows, patient = self._draw_rows(len(self.golden.label))
        golden = self._measure_rows(self.rules, rows, patient, None)
        candidate = self._measure_rows(self.rules, rows, patient, drop, self._simulate_retraining(rows))
        rule_inputs = RuleInputs(self._compare_candidate(golden, candidate), frozenset(CANDIDATE_SCOPES))
        candidate_results = [
            evaluate_rule(rule, rule_inputs, policy)
            for rule in self.rules
            if rule.name.scope in CANDIDATE_SCOPES
        ]

        monitor = FieldMonitor(
            policy, [rule for rule in self.rules if rule.name.scope in BATCH_SCOPES], golden.figures
        )
        has_estimates = any(rule.name.scope == "estimated" for rule in self.rules)
        calibration = fit_calibration(golden.cases, self.threshold) if has_estimates else None
        batch_count = policy.decay.batches_per_year
        batch_results = []
        for _ in range(batch_count):
            batch = self._measure_rows(monitor.rules, *self._draw_rows(self.batch_size), drop)
            figures = self.drifts[int(self.rng.integers(len(self.drifts)))]
            if calibration and self.threshold is not None:
                estimates = estimate_performance(
                    calibration, batch.cases.score, self.threshold, policy.settings
                )
                figures = figures | add_scope("estimated", estimates)
            batch_results.append(monitor.evaluate_batch(batch, YEAR / batch_count, figures))
        return SimulatedYear(candidate_results, batch_results)

    def _simulate_retraining(self, rows: Ints) -> Ints:
        """Return the result rows of an equally good version: some are replaced within their class."""
        class_sizes = np.bincount(self._classes)
        classes = self._classes[rows]
        replacement_positions = (class_sizes.cumsum() - class_sizes)[classes] + self.rng.integers(
            class_sizes[classes]
        )
        return np.where(
            self.rng.random(len(rows)) < RETRAINED_PROPORTION,
            self._rows_by_class[replacement_positions],
            rows,
        )

    def _compare_candidate(self, released: Performance, candidate: Performance) -> Figures:
        differences = compute_paired_differences(candidate, released)
        figures = add_scope("candidate", candidate.figures) | add_scope("candidate_vs_released", differences)
        if reference_figures := self.policy.reference_figures:
            return figures | subtract_rule_figures(
                self.rules, "candidate_vs_reference", candidate.figures, reference_figures
            )
        return figures | add_scope("candidate_vs_reference", differences)

    def _draw_rows(self, row_count: int) -> tuple[Ints, Ints | None]:
        """Return about `row_count` row indices, resampled by patient, and each row's new patient index."""
        patient_count = len(self._patient_sizes)
        draw_count = max(1, round(row_count * patient_count / len(self.golden.label)))
        drawn_patients = self.rng.integers(patient_count, size=draw_count)
        if self.golden.patient is None:
            return drawn_patients, None
        sizes = self._patient_sizes[drawn_patients]
        patient = np.repeat(np.arange(draw_count), sizes)
        index_in_patient = np.arange(len(patient)) - (sizes.cumsum() - sizes)[patient]
        return self._rows_by_patient[
            self._patient_offsets[drawn_patients][patient] + index_in_patient
        ], patient

    def _measure_rows(
        self,
        rules: Sequence[Rule],
        rows: Ints,
        patient: Ints | None,
        drop: Drop | None,
        result_rows: Ints | None = None,
    ) -> Performance:
        """Measure the golden `rows` with the scores and labels of `result_rows`, by default their own."""
        golden = self.golden
        result_rows = rows if result_rows is None else result_rows
        result_rows = drop.replace_rows(result_rows, self.rng) if drop else result_rows
        groups = {name: Categories(group.codes[rows], group.names) for name, group in golden.groups.items()}
        cases = Cases(golden.score[result_rows], golden.label[result_rows], groups, patient)
        return measure_for_rules(cases, self.threshold, self.policy, rules)


def _summarize_rule(rule: Rule, unchanged: list[SimulatedYear], degraded: list[SimulatedYear]) -> RuleRates:
    states = np.array([year.list_states(rule) for year in unchanged])
    false_firings = states == RuleState.FIRED
    true_firings = np.array([year.list_states(rule) for year in degraded]) == RuleState.FIRED
    return RuleRates(
        **rule.model_dump(include={"id", "when", "then"}),
        fires=false_firings.mean(),
        undetermined=(states == RuleState.UNDETERMINED).mean(),
        years=false_firings.any(axis=1).mean(),
        at_once=true_firings[:, 0].mean(),
        within_3=true_firings[:, :3].any(axis=1).mean() if true_firings.shape[1] > 1 else None,
        within_year=true_firings.any(axis=1).mean(),
    )
