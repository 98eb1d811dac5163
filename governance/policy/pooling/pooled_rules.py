"""Evidence pooled across a window of batches, for sequential and `decay` rules."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from governance.metrics.dataset import Floats
from governance.metrics.drift.sequential import SequentialTest, Totals
from governance.metrics.results import Figure, Figures
from governance.policy.coverage import TOLERANCE
from governance.policy.formatting import format_group, format_number
from governance.policy.pooling.samples import Samples, collect_samples, select_scale
from governance.policy.pooling.window import OVERALL, EvidenceWindow, format_figure_name
from governance.policy.schema import Rule
from governance.policy.state import MissingEvidence, PooledEvidence

# Subgroups are small, so their tests look for a loss this many times as large.
SUBGROUP_LOSS_FACTOR = 2.0
# A batch with none of a figure's cases passes on the pooled evidence only if fewer than this were expected.
MAX_EXPECTED_ABSENT_CASES = 4.6  # Above it, observing none has a probability under 1%.
MAX_LISTED_GROUPS = 20
IMPUTED_PREFIX = "with the missing scores and labels counted unfavourably"


def pool_evidence(window: EvidenceWindow, missing: MissingEvidence) -> dict[str, PooledEvidence]:
    """Return the evidence in `window` by rule id, given the latest batch's `missing` evidence."""
    policy = window.policy
    pooled = {}
    samples_by_figure: dict[str, Samples] = {}
    for rule in policy.pooled_rules:
        name = rule.name
        groups = [f"{name.column}={name.group}" if name.column else OVERALL]
        groups += window.list_subgroups(name.metric) if name.across else []
        key = rule.comparison.figure.partition(".")[2]
        if key not in samples_by_figure:
            samples_by_figure[key] = collect_samples(window, policy.metrics[name.metric], groups)
        pooled[rule.id] = _RulePooler(rule, window, samples_by_figure[key], missing).summarize()
    return pooled


def create_decay_figures(pooled: Mapping[str, PooledEvidence], rules: list[Rule]) -> Figures:
    """Return the `decay` figure from `pooled` for each of `rules` that names one."""
    return {
        rule.comparison.figure: Figure(value=evidence.signal, group=evidence.figure.group)
        if (evidence := pooled[rule.id]).signal is not None
        else Figure(reason=evidence.insufficiency)
        for rule in rules
        if rule.name.scope == "decay"
    }


@dataclass
class _RulePooler:
    """Pools one rule's evidence. Row 0 of `samples` is the rule's figure; for `.worst`, the overall one."""

    rule: Rule
    window: EvidenceWindow
    samples: Samples
    missing: MissingEvidence

    def __post_init__(self) -> None:
        self.policy = self.window.policy
        self.golden = self.window.golden
        self.metric = self.samples.metric
        self.unevaluable_groups = self.missing.get_unevaluable_groups(self.metric.needs_labels)
        self.is_decay = self.rule.name.scope == "decay"
        is_lower_worse = self.metric.better == "higher" if self.is_decay else "<" in self.rule.comparison.op
        self.sign = 1 if is_lower_worse else -1
        # The rows that the rule tests.
        self.is_tested = np.arange(len(self.samples.groups)) >= bool(self.rule.name.across)
        has_cases = self.samples.observed.case_count > 0
        self.patient_counts = (self.samples.series["patients"] * has_cases).sum(-1)
        self.is_small_sample = self.patient_counts < self.policy.evidence.min_cases

    def summarize(self) -> PooledEvidence:
        """Return the rule's pooled evidence at the latest batch."""
        samples = self.samples
        blocking_reason = self._find_blocking_reason()
        signals = self._compute_signals(samples.observed)
        value, low, high = (column[:, 0] for column in self._pooled_estimates)
        row, insufficiency = (
            (0, blocking_reason) if blocking_reason else next(self._find_insufficiencies(), (None, None))
        )
        if not blocking_reason and signals.max() >= 1:
            row = int(signals.argmax())
        elif row is None:
            is_evaluable = self.is_tested & ~self.is_small_sample
            row = int(np.where(is_evaluable, self.sign * value, np.inf).argmin())
        count = int(samples.observed.case_count[row].sum())
        figure = Figure(reason=blocking_reason or "the window has no cases for it", n=0)
        if count:
            figure = Figure(
                value=value[row],
                low=low[row],
                high=high[row],
                n=count,
                thin=bool(self.is_small_sample[row]),
                group=samples.groups[row] if row else None,
            )
        batch_indices = _list_indices(samples.series["is_covered"][0])
        small_groups = [
            samples.groups[index] for index in _list_indices(self.is_tested & self.is_small_sample) if index
        ]
        return PooledEvidence(
            figure=figure,
            batch_count=len(batch_indices),
            window=self.window.format_label(batch_indices[0]) if len(batch_indices) else None,
            signal=None if blocking_reason else float(signals.max()),
            false_alarm_budget=self.policy.get_budget(self.rule),
            insufficiency=insufficiency,
            not_yet_judged=small_groups[:MAX_LISTED_GROUPS],
        )

    @cached_property
    def _pooled_estimates(self) -> tuple[Floats, Floats, Floats]:
        return self.samples.compute_estimates(self.samples.observed.sum_batches())

    @cached_property
    def _min_loss(self) -> Any:
        """The loss that `[decay] drop` names, in the figure's units."""
        range_width = self.metric.range[1] - self.metric.range[0]
        return self.policy.decay.drop * (
            range_width if math.isfinite(range_width) else abs(self._golden_values)
        )

    @cached_property
    def _golden_values(self) -> Floats:
        return self.samples.compute_estimates(self.samples.golden)[0]

    def _compute_signals(self, batches: Totals) -> Floats:
        test_count = max(int(self.is_tested.sum()), 1)
        test = SequentialTest(
            select_scale(self.metric, self.sign),
            self.window.durations,
            self.policy.get_budget(self.rule) / test_count,
            SUBGROUP_LOSS_FACTOR if self.rule.name.across else 1.0,
        )
        power = self.metric.pooling_power
        if self.is_decay:
            golden = self._golden_values
            min_loss = abs((golden - self.sign * self._min_loss) ** power - golden**power)
            signals = test.compute_decay_signal(batches, self.samples.golden, min_loss)
        else:
            signals = test.compute_limit_signal(batches, self.rule.comparison.limit**power)
        tested_signals: Floats = np.nan_to_num(signals) * self.is_tested
        return tested_signals

    def _find_blocking_reason(self) -> str | None:
        """Return the reason why the latest batch can neither fire nor pass the rule, if any."""
        samples = self.samples
        latest = self.window.latest
        name = format_figure_name(self.metric.name, samples.groups[0])
        figure = latest.figures.get(name)
        if figure is None:
            return "it was neither measured nor supplied"
        if figure.value is None and figure.n is None:
            return figure.reason
        if self.window.has_implausible_labels(latest, self.metric.name):
            return "no unflagged case is labelled positive, as if unreviewed cases were exported as negative"
        if not samples.series["is_covered"][0, -1]:
            min_coverage = self.policy.evidence.min_label_coverage
            cause = self.unevaluable_groups.get(samples.groups[0], f"label coverage is {latest.coverage:.1%}")
            return f"{cause}, and {min_coverage:.0%} is needed"
        if figure.value is not None and not samples.observed.case_count[0, -1]:
            return "pooling needs the figure's case count, and its interval unless it is a share"
        if self.is_decay and not samples.golden.case_count[0, 0]:
            reason = (
                self.golden.get(name, Figure()).reason or "the golden result has no case count and interval"
            )
            return f"there is nothing to compare with: {reason}"
        return None

    def _find_insufficiencies(self) -> Iterator[tuple[int, str]]:
        """Yield each reason not to pass the rule, with the row that it concerns."""
        samples = self.samples
        if self.is_small_sample[0]:
            min_cases = self.policy.evidence.min_cases
            yield 0, f"{self.patient_counts[0]:.0f} cases have accumulated, and {min_cases} are needed"
        if (
            not samples.observed.case_count[0, -1]
            and self._count_expected_cases() >= MAX_EXPECTED_ABSENT_CASES
        ):
            name = format_figure_name(self.metric.name, samples.groups[0])
            yield 0, f"in the latest batch {self.window.latest.figures[name].reason}"
        for group, reason in self.unevaluable_groups.items():
            if self.rule.name.across or group == samples.groups[0]:
                yield 0, f"{format_group(group)} cannot be judged: {reason}"
        if not self.is_decay:
            yield from self._find_limit_violations(samples.observed, "")
        if samples.imputed is None:
            return
        if self.is_decay:
            yield from self._find_imputed_decay(samples.imputed)
        else:
            yield from self._find_limit_violations(samples.imputed, f"{IMPUTED_PREFIX}, ")

    def _count_expected_cases(self) -> float:
        """Return the figure's expected patient count in the latest batch, at the golden set's rate."""
        figure = self.golden.get(format_figure_name(self.metric.name, self.samples.groups[0]), Figure())
        counts = self.window.latest.case_counts.get(OVERALL)
        golden_rows = self.golden.get("cases", Figure()).value
        if not (counts and golden_rows and figure.n):
            return math.inf
        return (figure.patients or figure.n) * counts.labelled / golden_rows

    def _find_limit_violations(self, batches: Totals, prefix: str) -> Iterator[tuple[int, str]]:
        _, operator, limit = self.rule.comparison
        margin = TOLERANCE if operator.endswith("=") else -TOLERANCE

        def is_beyond(values: Floats) -> Any:
            return self.is_tested & (self.sign * (values - limit)[:, 0] <= margin)

        favourable_index = 2 if self.sign > 0 else 1
        pooled = self.samples.compute_estimates(batches.sum_batches())
        # A small subgroup counts only if its entire interval is beyond the limit.
        for row in _list_indices(
            (is_beyond(pooled[0]) & ~self.is_small_sample) | is_beyond(pooled[favourable_index])
        ):
            yield row, f"{prefix}the pooled figure, {format_number(pooled[0][row, 0])}, is beyond the limit"
        latest = self.samples.compute_estimates(Totals(*(column[:, -1:] for column in batches)))
        for row in _list_indices(is_beyond(latest[favourable_index])):
            value_text = format_number(latest[0][row, 0])
            yield row, f"{prefix}the latest batch, at {value_text}, is wholly beyond the limit"

    def _find_imputed_decay(self, imputed: Totals) -> Iterator[tuple[int, str]]:
        pooled = self.samples.compute_estimates(imputed.sum_batches())[0]
        latest = self.samples.compute_estimates(Totals(*(column[:, -1:] for column in imputed)))[0]
        worst = self.sign * np.fmin(self.sign * pooled, self.sign * latest)
        has_dropped = (self.sign * (self._golden_values - worst) >= self._min_loss)[:, 0] & self.is_tested
        if has_dropped.any():
            for row in _list_indices(has_dropped & (self._compute_signals(imputed) >= 1)):
                yield row, f"{IMPUTED_PREFIX}, the figure falls to {format_number(worst[row, 0])}"


def _list_indices(mask: Any) -> list[int]:
    indices: list[int] = np.flatnonzero(mask).tolist()
    return indices
