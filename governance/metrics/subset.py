"""A selection of cases, and the samples on which its metrics are computed."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from governance.metrics.dataset import Cases, Ints, Mask
from governance.metrics.definitions import Metric
from governance.metrics.delta_method import Sample, Total
from governance.metrics.settings import Settings
from governance.metrics.summary import CaseCounts, Confusion


class _AllRowsSample(Sample):
    """All rows, scored or not. `score` is true where a row has no score."""

    unscored = cached_property(lambda self: Total.from_mask(self.score))


class Subset:
    """The rows `row_indices` of `cases`, or all of them. `requires_row_order` is passed to each `Sample`."""

    def __init__(
        self,
        cases: Cases,
        threshold: float | None,
        settings: Settings,
        row_indices: Ints | None = None,
        *,
        requires_row_order: bool = True,
    ) -> None:
        self.threshold = threshold
        self.settings = settings
        self._requires_row_order = requires_row_order
        self.score = np.asarray(cases.score, dtype=np.float64)
        self.label = cases.label
        self.patient = cases.patient
        if row_indices is not None:
            self.score = self.score.take(row_indices, axis=0)
            self.label = self.label.take(row_indices)
            self.patient = None if self.patient is None else self.patient.take(row_indices)
        is_finite = np.isfinite(self.score)
        self.has_all_scores: Mask = is_finite if is_finite.ndim == 1 else np.asarray(is_finite.all(axis=1))
        # A case that lacks one measure still counts in the other measures.
        self.is_scored: Mask = (
            np.asarray(is_finite.any(axis=1)) if settings.task_spec.has_measures else self.has_all_scores
        )
        self.is_labelled: Mask = self.is_scored & np.isfinite(self.label)

    @cached_property
    def labelled_sample(self) -> Sample:
        """The rows that have both a score and a label."""
        return self._create_sample(self.is_labelled)

    @cached_property
    def scored_sample(self) -> Sample:
        """The rows that have a score."""
        if np.array_equal(self.is_scored, self.is_labelled):
            return self.labelled_sample
        return self._create_sample(self.is_scored)

    def get_sample(self, metric: Metric) -> Sample:
        """Return the sample on which `metric` is computed."""
        if not metric.needs_scores:
            return self._all_rows_sample
        return self.labelled_sample if metric.needs_labels else self.scored_sample

    def count_cases(self) -> CaseCounts:
        """Return the row counts by availability of score and label."""
        counts: dict[str, Any] = {
            "rows": len(self.label),
            "scored": np.count_nonzero(self.has_all_scores),
            "labelled": np.count_nonzero(self.is_labelled & self.has_all_scores),
        }
        if self.settings.task_spec.requires_threshold:
            counts |= {
                cell: int(self.labelled_sample.get_total(cell).value) for cell in Confusion.model_fields
            }
            unscored_labels = self.label[~self.is_scored]
            pending_flagged = int(self.scored_sample.get_total("flagged").value) - counts["tp"] - counts["fp"]
            counts |= {
                "pending_flagged": pending_flagged,
                "pending_unflagged": np.count_nonzero(np.isnan(self.label)) - pending_flagged,
                "unscored_positives": np.count_nonzero(unscored_labels == 1),
                "unscored_negatives": np.count_nonzero(unscored_labels == 0),
            }
        return CaseCounts(**{name: int(count) for name, count in counts.items()})

    @cached_property
    def _all_rows_sample(self) -> Sample:
        is_unscored: Any = ~self.is_scored
        return _AllRowsSample(is_unscored, self.label, self._consecutive_patient_codes)

    @cached_property
    def _consecutive_patient_codes(self) -> Ints | None:
        return None if self.patient is None else _renumber_patients(self.patient)

    def _create_sample(self, mask: Mask) -> Sample:
        if mask.all():
            cases = Cases(self.score, self.label, patient=self._consecutive_patient_codes)
        else:
            row_indices = np.flatnonzero(mask)
            patient = None if self.patient is None else _renumber_patients(self.patient[row_indices])
            cases = Cases(self.score[row_indices], self.label[row_indices], patient=patient)
        sample = self.settings.task_spec.create_sample(cases, self.threshold, self.settings)
        return sample if self._requires_row_order else replace(sample, requires_row_order=False)


def _renumber_patients(patient: Ints) -> Ints | None:
    """Return `patient` as consecutive codes from 0, or None if each patient has one row."""
    used_codes = np.flatnonzero(np.bincount(patient))
    if len(used_codes) == len(patient):
        return None
    new_codes = np.empty(used_codes[-1] + 1, dtype=np.intp)
    new_codes[used_codes] = np.arange(len(used_codes))
    return new_codes.take(patient)
