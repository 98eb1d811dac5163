"""Redaction of the batch results that are based on fewer than `min_group` patients."""

from dataclasses import dataclass

import numpy as np

from governance.metrics.performance import Performance
from governance.metrics.results import Figure, Figures
from governance.metrics.summary import CaseCounts, Summary


@dataclass(frozen=True)
class BatchResults:
    """The results of a batch that the log may store."""

    figures: Figures
    summary: Summary
    case_counts: dict[str, CaseCounts]
    # The placeholder for drift figures too, if the batch has too few scored patients.
    withheld: Figure | None = None


def redact_batch(performance: Performance) -> BatchResults:
    """Return the results of `performance`, except those that would disclose individual results."""
    partitioner, summary = performance.create_partitioner(), performance.summary
    if not partitioner.is_disclosive(np.arange(summary.rows)):
        return BatchResults(performance.figures, summary, performance.case_counts)

    has_too_few_rows = partitioner.has_too_few_patients(np.arange(summary.rows))
    has_too_few_scores = has_too_few_rows or partitioner.has_too_few_patients(
        np.flatnonzero(partitioner.is_scored)
    )
    patient_kind = "scored" if has_too_few_scores else "labelled"
    withheld = Figure(
        reason=f"the batch has under {partitioner.min_group} {patient_kind} "
        "patients, whose results are not recorded; a longer period would let it be judged"
    )
    figures = {}
    for name, metric in performance.iter_overall_metrics():
        is_public = name == "cases" or not (
            metric.needs_labels or (metric.needs_scores and has_too_few_scores)
        )
        figures[name] = performance.figures[name] if is_public else withheld
    totals = summary.model_dump(include={"rows", "scored", "labelled", "patients", "row_coverage", "mlcps"})
    return BatchResults(figures, Summary(**totals, coverage=0), {}, withheld if has_too_few_scores else None)
