"""The totals of a multiclass model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, override

import numpy as np

from governance.metrics.dataset import Ints
from governance.metrics.definitions import Metric
from governance.metrics.delta_method import PseudoCasePair, Sample, Total
from governance.metrics.samples.binary import COUNTS_BY_CELL, ConfusionSample

# The key is (is_positive, is_flagged).
_CELL_NAMES = {(True, True): "tp", (True, False): "fn", (False, True): "fp", (False, False): "tn"}


@dataclass(eq=False, kw_only=True)
class MulticlassSample(Sample):
    """The cases of a multiclass model. The total `tp@2` is `tp` of class 2, one-vs-rest."""

    classes: tuple[str, ...]

    @cached_property
    def prediction(self) -> Ints:
        """The index of each case's highest score."""
        return np.asarray(self.score.argmax(axis=1))

    @cached_property
    def correct(self) -> Total:
        """The number of cases whose prediction equals their label."""
        return Total.from_mask(self.prediction == self.label)

    @override
    def get_total(self, name: str) -> Total:
        name, _, class_index = name.partition("@")
        if class_index:
            return self._one_vs_rest_samples[int(class_index)].get_total(name)
        return super().get_total(name)

    @override
    def build_chart_data(self, min_group: int) -> dict[str, Any]:
        class_count = len(self.classes)
        cell_indices = self.label.astype(np.intp) * class_count + self.prediction
        cell_counts = np.bincount(cell_indices, minlength=class_count**2)
        return {"class_confusion": cell_counts.reshape(class_count, class_count).tolist()}

    @override
    def iter_pseudo_cases(self) -> Iterator[PseudoCasePair]:
        yield from self._pseudo_cases

    @override
    def find_undefined_reason(self, metric: Metric) -> str | None:
        zero_count_names = (name for name in metric.rests_on if not self.get_total(name).value)
        class_index = next(zero_count_names, "").partition("@")[2]
        reason = super().find_undefined_reason(metric)
        return f"for class {self.classes[int(class_index)]}, {reason}" if class_index else reason

    @cached_property
    def _one_vs_rest_samples(self) -> list[ConfusionSample]:
        return [
            ConfusionSample(
                np.ascontiguousarray(score),
                self.label,
                is_positive=self.label == class_index,
                is_flagged=self.prediction == class_index,
            )
            for class_index, score in enumerate(self.score.T)
        ]

    @cached_property
    def _pseudo_cases(self) -> list[PseudoCasePair]:
        class_indices = range(len(self.classes))

        def list_incremented_counts(label: int, prediction: int) -> set[str]:
            return {
                f"{name}@{index}"
                for index in class_indices
                for name in COUNTS_BY_CELL[_CELL_NAMES[label == index, prediction == index]]
            }

        return [
            (
                list_incremented_counts(label, label) | {"correct"},
                list_incremented_counts(label, class_indices[label - 1]),
            )
            for label in class_indices
        ]
