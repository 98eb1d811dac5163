"""The shipped starter's ALARM rules on simulated years of batches, through the product's own rule code.

Every year draws its own golden set, with about 374 positive patients. `starter [SCALE]` multiplies the number
of years.
"""

import sys
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from statistics import NormalDist

import numpy as np

from governance.evaluation.drift import compute_input_drift
from governance.evaluation.feed import BASELINE_BATCH_COUNT, Volume, compute_volume_drop
from governance.evaluation.field_monitor import FieldMonitor, measure_for_rules
from governance.metrics.dataset import Cases, Categories
from governance.metrics.drift import univariate as drift
from governance.metrics.drift.feed import compute_output_figures
from governance.metrics.drift.sequential import Scale, SequentialTest, Totals
from governance.periods import Period
from governance.policy.metric_names import add_scope
from governance.policy.outcomes import Alarm
from governance.policy.pooling.pooled_rules import SUBGROUP_LOSS_FACTOR
from governance.policy.rules import compute_alarm_status
from governance.policy.schema import Policy
from governance.toml_files import parse_toml
from tests.starter.helpers import WARDS, format_starter

POLICY = parse_toml(format_starter(numeric=["input"]), Policy, "the starter")
ALARM_RULES = [rule for rule in POLICY.rules if rule.then == "ALARM"]
GOLDEN_POSITIVES = 374
SPECIFICITY = 0.9
# The first ward has a tenth of the patients.
WARD_SHARES = [0.1, 0.15, 0.2, 0.25, 0.3]
# With clustering: a patient's mean number of rows, and the correlation of their scores.
MEAN_ROWS_PER_PATIENT = 3
PATIENT_CORRELATION = 0.7
CADENCES = {"Monthly": 12, "Weekly": 52, "Daily": 365}


@dataclass(frozen=True)
class Stream:
    cadence: str
    row_count: int
    prevalence: float
    is_clustered: bool = False
    unlabelled_share: float = 0.0
    sensitivity: float = 0.74
    first_ward_sensitivity: float | None = None


def simulate_cases(rng, stream, row_count):
    """Return the cases, and one input feature."""
    patient = np.arange(row_count)
    if stream.is_clustered:
        patient = np.cumsum(rng.random(row_count) < 1 / MEAN_ROWS_PER_PATIENT)
        patient -= patient[0]
    patient_count = patient[-1] + 1

    def draw_normal():
        shared = rng.normal(size=patient_count)[patient] * PATIENT_CORRELATION**0.5
        return shared + rng.normal(size=row_count) * (1 - PATIENT_CORRELATION) ** 0.5

    is_positive = (rng.random(patient_count) < stream.prevalence)[patient]
    ward = rng.choice(len(WARDS), patient_count, p=WARD_SHARES)[patient]
    quantile = NormalDist().inv_cdf
    first_ward_mean = quantile(stream.first_ward_sensitivity or stream.sensitivity)
    positive_mean = np.where(ward == 0, first_ward_mean, quantile(stream.sensitivity))
    score = 1 / (1 + np.exp(-np.where(is_positive, positive_mean, -quantile(SPECIFICITY)) - draw_normal()))
    label = np.where(rng.random(row_count) < stream.unlabelled_share, np.nan, is_positive)
    groups = {"ward": Categories(ward, tuple(WARDS))}
    return Cases(score, label, groups, patient if stream.is_clustered else None), 80 + 10 * draw_normal()


class GoldenInputs:
    """The golden set as `input_drift` reads it."""

    def __init__(self, cases, feature):
        self.row_count, self.patient = len(feature), cases.patient
        sorted_feature, effect = np.sort(feature), drift.compute_design_effect(feature, cases.patient)
        self.get_sorted_values, self.get_design_effect = lambda name: sorted_feature, lambda name: effect


def simulate_alarms(rng, healthy, streams):
    """Yield the alarm status and the positive patients of one batch from each of `streams`."""
    golden_row_count = round(GOLDEN_POSITIVES / healthy.prevalence)
    golden_row_count *= MEAN_ROWS_PER_PATIENT if healthy.is_clustered else 1
    golden, golden_feature = simulate_cases(rng, replace(healthy, unlabelled_share=0), golden_row_count)
    golden_inputs = GoldenInputs(golden, golden_feature)
    monitor = FieldMonitor(POLICY, ALARM_RULES, measure_for_rules(golden, 0.5, POLICY, ALARM_RULES).figures)
    duration = timedelta(days=365) / CADENCES[healthy.cadence]
    start, volumes = datetime(2025, 1, 1, tzinfo=UTC), []
    for index, stream in enumerate(streams):
        cases, feature = simulate_cases(rng, stream, stream.row_count)
        figures, _ = compute_input_drift(
            golden_inputs,
            POLICY,
            stream.row_count,
            cases.patient,
            lambda test, feature=feature: {"input": test("input", feature)},
        )
        figures |= add_scope("drift", compute_output_figures(golden, cases, POLICY.settings))
        period = Period.from_bounds(start + index * duration, start + (index + 1) * duration, UTC)
        volume = Volume(period, stream.row_count, None)
        figures["drift.volume_drop"] = compute_volume_drop(volume, volumes[:BASELINE_BATCH_COUNT], UTC)
        volumes.insert(0, volume)
        batch = measure_for_rules(cases, 0.5, POLICY, ALARM_RULES)
        sensitivity = batch.figures["sensitivity"]
        yield (
            compute_alarm_status(monitor.evaluate_batch(batch, duration, figures)),
            sensitivity.patients or sensitivity.n,
        )


def measure_healthy(stream, run_count, year_count=1):
    """Return the share of years with an ALARM, and of batches that read CLEAR after 60 positive patients."""
    rng, batch_count = np.random.default_rng([*repr(stream).encode()]), CADENCES[stream.cadence]
    alarm_years, clear_batches = [], []
    for _ in range(run_count):
        alarms, positives = zip(
            *simulate_alarms(rng, stream, [stream] * batch_count * year_count), strict=True
        )
        alarms = np.array(alarms)
        alarm_years += list((alarms == Alarm.ALARM).reshape(year_count, -1).any(axis=1))
        clear_batches += list((alarms == Alarm.CLEAR)[np.cumsum(positives) >= 60])
    return np.mean(alarm_years), np.mean(clear_batches) if clear_batches else np.nan


def measure_power(healthy, failing, healthy_count, failing_count, run_count):
    """Return the share of runs with an ALARM in the failing batches, among those with none before."""
    rng, caught = np.random.default_rng([healthy_count, *repr(failing).encode()]), []
    for _ in range(run_count):
        alarms = simulate_alarms(rng, healthy, [healthy] * healthy_count + [failing] * failing_count)
        first_index = next((index for index, (alarm, _) in enumerate(alarms) if alarm is Alarm.ALARM), None)
        if first_index is None or first_index >= healthy_count:
            caught.append(first_index is not None)
    return np.mean(caught)


def print_healthy_table(cadence, scale):
    run_count = round({"Monthly": 100, "Weekly": 50, "Daily": 8}[cadence] * scale)
    # Two years let the smallest batches accumulate 60 positives, and test the sliding window.
    year_count = 2 if cadence == "Monthly" else 1
    for row_count, prevalence in ((200, 0.02), (200, 0.10), (1000, 0.05), (5000, 0.02), (5000, 0.10)):
        stream = Stream(cadence, row_count, prevalence)
        variants = stream, replace(stream, is_clustered=True), replace(stream, unlabelled_share=0.1)
        rates = [measure_healthy(variant, run_count, year_count) for variant in variants]
        cells = [cadence, f"{row_count:,}", f"{prevalence:.0%}", f"{run_count * year_count:,}"]
        print(
            "|",
            " | ".join([*cells, *(f"{alarm:.1%}, {clear:.1%}" for alarm, clear in rates)]),
            "|",
            flush=True,
        )


def print_power_table(scale):
    print("\n| Loss | Caught within | From month 1 | From month 2 | From month 7 |\n" + "|---" * 5 + "|")
    scenarios = []
    for cadence, batch_count in CADENCES.items():
        healthy = Stream(cadence, round(143 * 12 / batch_count / 0.05), 0.05)
        title = f"0.74 to 0.64, 143 positives a month, {cadence.lower()}"
        scenarios.append((title, "A quarter", healthy, replace(healthy, sensitivity=0.64), batch_count // 4))
    small_site = Stream("Monthly", 100, 0.05, sensitivity=0.8)
    scenarios.append(
        ("0.80 to 0.55, 5 positives a month", "A year", small_site, replace(small_site, sensitivity=0.55), 12)
    )
    monthly = Stream("Monthly", 2800, 0.05)
    failing_ward = replace(monthly, first_ward_sensitivity=0.15)
    scenarios.append(("One ward to 0.15, 14 positives a month", "Two batches", monthly, failing_ward, 2))
    for title, deadline, healthy, failing, failing_count in scenarios:
        run_count = round({"Monthly": 300, "Weekly": 150, "Daily": 60}[healthy.cadence] * scale)
        onsets = (CADENCES[healthy.cadence] * month // 12 for month in (0, 1, 6))
        rates = [
            f"{measure_power(healthy, failing, onset, failing_count, run_count):.1%}" for onset in onsets
        ]
        print("|", " | ".join([title, deadline, *rates]), "|", flush=True)


def simulate_count_alarms(rng, batch_count, positive_count, sensitivities, run_count):
    """Return runs by batches: whether a rule on sensitivity fires. Only counts are drawn, so it is fast."""

    def draw_totals(mean_count, probabilities):
        shape = run_count, len(WARDS), len(probabilities)
        counts = rng.poisson(mean_count * np.array(WARD_SHARES)[:, None], shape)
        return Totals(counts * 1.0, rng.binomial(counts, probabilities) * 1.0, counts * 1.0)

    by_ward = draw_totals(GOLDEN_POSITIVES, [0.74]), draw_totals(positive_count, sensitivities)
    overall = [Totals(*(array.sum(1, keepdims=True) for array in totals)) for totals in by_ward]
    alarms = np.zeros((run_count, len(sensitivities)), bool)
    for rule in (rule for rule in POLICY.pooled_rules if rule.name.metric == "sensitivity"):
        golden, batches = by_ward if rule.name.across else overall
        budget = POLICY.get_budget(rule) / golden.case_count.shape[1]
        loss_factor = SUBGROUP_LOSS_FACTOR if rule.name.across else 1
        for index in range(len(sensitivities)):
            window = Totals(*(array[..., : index + 1] for array in batches))
            test = SequentialTest(
                Scale("arcsine", 1), np.full(index + 1, 1 / batch_count), budget, loss_factor
            )
            if rule.name.scope == "decay":
                signals = test.compute_decay_signal(window, golden, POLICY.decay.drop)
            else:
                signals = test.compute_limit_signal(window, rule.comparison.limit)
            alarms[:, index] |= (signals >= 1).any(axis=1)
    return alarms


def print_count_table(scale):
    print("\n| Batches | Years | False alarms at 5, 50, 143, 500 a month | 0.10 drop from month 1, 2, 7 |")
    print("|---" * 4 + "|")
    rng = np.random.default_rng(0)
    for cadence, batch_count in CADENCES.items():
        run_count = round({"Monthly": 20_000, "Weekly": 4000, "Daily": 800}[cadence] * scale)
        false_alarms, power = [], []
        for monthly_positives in (5, 50, 143, 500):
            positive_count = monthly_positives * 12 / batch_count
            alarms = simulate_count_alarms(rng, batch_count, positive_count, [0.74] * batch_count, run_count)
            false_alarms.append(f"{alarms.any(axis=1).mean():.1%}")
        for onset in (batch_count * month // 12 for month in (0, 1, 6)):
            path = [0.74] * onset + [0.64] * (batch_count // 4)
            alarms = simulate_count_alarms(rng, batch_count, 143 * 12 / batch_count, path, 3 * run_count)
            power.append(f"{alarms[~alarms[:, :onset].any(axis=1)].any(axis=1).mean():.1%}")
        print(f"| {cadence} | {run_count:,} | {', '.join(false_alarms)} | {', '.join(power)} |", flush=True)


def main():
    scale = float(sys.argv[1]) if len(sys.argv) > 1 else 1
    print(
        "\n| Batches | Rows | Prevalence | Years | Independent rows | Clustered rows | A tenth unlabelled |"
    )
    print("|---" * 7 + "|")
    for cadence in CADENCES:
        print_healthy_table(cadence, scale)
    print_power_table(scale)
    print_count_table(scale)


if __name__ == "__main__":
    main()
