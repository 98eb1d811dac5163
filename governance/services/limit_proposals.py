"""Proposed rule limits for a drafted policy, derived from the results in its sample file."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

import numpy as np

from governance.evidence.store import File
from governance.ingest.column_mapping import MappedTable, list_label_columns, list_score_columns
from governance.metrics.dataset import Cases
from governance.metrics.definitions import UNIT, Metric
from governance.metrics.performance import Performance
from governance.metrics.results import Figures
from governance.policy.schema import Policy, Rule

# The metrics whose limits depend on the device, besides its per-case measures.
DEVICE_METRICS = (
    *("sensitivity", "specificity", "accuracy", "balanced_accuracy", "lowest_sensitivity"),
    *("mae", "rmse", "bias"),
)


@dataclass(frozen=True)
class SampleResults:
    """The metric values of a sample file, and the threshold used to compute them."""

    figures: Figures
    threshold: float | None


def measure_sample(file: File, policy: Policy, threshold: float | None) -> SampleResults:
    """Measure the scores in `file` under `policy`. A binary task without `threshold` gets an assumed one."""
    patient_columns = [policy.columns.patient] if policy.columns.patient else []
    table = MappedTable(
        file, policy, [*list_score_columns(policy), *list_label_columns(policy), *patient_columns]
    )
    patient_ids = table.read_patient_ids()
    patient_codes = None if patient_ids is None else patient_ids.rank("dense").to_numpy().astype(np.intp) - 1
    cases = Cases(table.read_scores(), table.read_labels(), {}, patient_codes)
    if policy.task_spec.requires_threshold and threshold is None:
        threshold = _assume_threshold(cases)
    return SampleResults(Performance(cases, threshold, policy.settings).figures, threshold)


def needs_proposal(rule: Rule, policy: Policy) -> bool:
    """Return whether the limit of `rule` in `policy` is device-specific; margins on a 0..1 scale are not."""
    name = rule.name
    if not name.scope.startswith(("candidate", "field")):
        return False
    if name.metric not in (*DEVICE_METRICS, *policy.measures):
        return False
    metric = policy.metrics[name.metric]
    if name.is_difference:
        return metric.range != UNIT
    # A rule in a metric's better direction detects label leakage.
    return metric.better != ("higher" if rule.comparison.op.startswith(">") else "lower")


def propose_limit(rule: Rule, metric: Metric, figures: Figures) -> Decimal | None:
    """Return a limit for `rule` at a margin beyond the 95% interval of `metric` in `figures`, or None.

    A subgroup's limit derives from the overall result, so that a group that performs poorly in the sample
    fires the rule.
    """
    figure = figures[metric.name]
    is_subgroup = rule.name.across is not None
    if figure.value is None or figure.low is None or figure.high is None:
        return None
    is_floor = rule.comparison.op.startswith("<")
    bound, sign = (figure.low, -1) if is_floor else (figure.high, 1)
    if metric.name == "bias":
        limit = bound + sign * 0.5 * (figures["mae"].value or 0)
    elif rule.name.is_difference:
        limit = sign * abs(figure.value) * (0.25 if is_subgroup else 0.10)
    elif metric.range != UNIT:
        limit = bound + sign * abs(bound) * (0.5 if is_subgroup else 0.2)
    else:
        # Specificity has a narrow interval and varies with the case mix, so hard limits get more margin.
        is_hard_limit = metric.name == "specificity" and rule.then != "CLINICAL REVIEW"
        overall_margin = 0.15 if is_hard_limit else 0.05
        limit = bound + sign * (0.20 if is_subgroup else overall_margin)
        if not 0.05 < limit < 0.95:
            return None
    return Context(2, ROUND_FLOOR if is_floor else ROUND_CEILING).create_decimal(repr(limit))


def _assume_threshold(cases: Cases) -> float:
    """Return 0.5 if it classifies most cases of both classes correctly, else the most balanced threshold."""
    is_scored = np.isfinite(cases.score)
    positives, negatives = (np.sort(cases.score[is_scored & (cases.label == value)]) for value in (1, 0))
    if not len(positives) or not len(negatives):
        return 0.5
    thresholds = np.append(0.5, positives)
    sensitivity = 1 - positives.searchsorted(thresholds) / len(positives)
    lower_rate = np.minimum(sensitivity, negatives.searchsorted(thresholds) / len(negatives))
    return 0.5 if lower_rate[0] > 0.5 else float(f"{thresholds[lower_rate.argmax()]:.4g}")
