"""The evidence that rules need from a window of batches, in addition to the latest batch's figures."""

from dataclasses import dataclass

import numpy as np

from governance.metrics.results import Figures
from governance.policy.coverage import find_unassigned_groups, find_unlabelled_groups
from governance.policy.pooling.pooled_rules import create_decay_figures, pool_evidence
from governance.policy.pooling.samples import impute_series
from governance.policy.pooling.window import OVERALL, EvidenceWindow, format_figure_name, select_groups
from governance.policy.state import MissingEvidence, PooledEvidence


@dataclass(frozen=True)
class BatchEvidence:
    """The pooled and the missing evidence at one batch."""

    # By rule id.
    pooled: dict[str, PooledEvidence]
    decay_figures: Figures
    missing: MissingEvidence


def assess_window(window: EvidenceWindow) -> BatchEvidence:
    """Return the evidence at the latest batch of `window`."""
    policy = window.policy
    latest = window.latest
    min_coverage = policy.evidence.min_label_coverage
    missing = MissingEvidence(
        unlabelled_groups=find_unlabelled_groups(latest.case_counts, min_coverage, latest.rows_per_patient),
        unassigned_groups=find_unassigned_groups(
            latest.case_counts, window.golden, min_coverage, latest.rows_per_patient
        ),
        imputed=_impute_latest(window),
    )
    pooled = pool_evidence(window, missing)
    return BatchEvidence(pooled, create_decay_figures(pooled, policy.pooled_rules), missing)


def _impute_latest(window: EvidenceWindow) -> dict[str, float]:
    """Return the imputed values that differ from the observed ones, for rules on the latest batch alone."""
    policy = window.policy
    latest = window.latest
    counts = latest.case_counts.get(OVERALL)
    if counts is None or counts.labelled == counts.rows:
        return {}
    imputed: dict[str, float] = {}
    for name in dict.fromkeys(
        rule.name.metric for rule in policy.rules if rule.uses_field_figure and not rule.is_pooled
    ):
        if not (groups := list(select_groups(latest.figures, name))) or policy.metrics[name].count:
            continue
        series = window.get_series(name, groups)
        values = impute_series(window, policy.metrics[name], groups, series)[0][:, -1]
        changed_mask = (
            (series["n"][:, -1] > 0) & np.isfinite(values) & ~np.isclose(values, series["value"][:, -1])
        )
        imputed |= {
            format_figure_name(name, groups[row]): float(values[row]) for row in np.flatnonzero(changed_mask)
        }
    return imputed
