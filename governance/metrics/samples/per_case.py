"""The totals of per-case measures."""

from functools import cached_property
from typing import override

import numpy as np

from governance.metrics.delta_method import Sample, Total


class PerCaseSample(Sample):
    """Per-case measures. The total `measure@2` sums column 2 over the `measured@2` cases that have it."""

    @override
    def get_total(self, name: str) -> Total:
        name, _, measure_index = name.partition("@")
        if measure_index:
            return self._totals_by_measure[int(measure_index)][name]
        return super().get_total(name)

    @cached_property
    def _totals_by_measure(self) -> list[dict[str, Total]]:
        return [
            {
                "measure": Total.from_values(np.where(is_present, values, 0.0)),
                "measured": Total.from_mask(is_present),
            }
            for values, is_present in zip(self.score.T, np.isfinite(self.score.T), strict=True)
        ]
