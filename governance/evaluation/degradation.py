"""A simulated drop in one metric, made by resampling the golden set's own errors."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from governance.errors import RefusedError
from governance.metrics.dataset import Cases, Floats, Ints
from governance.policy.schema import Policy


@dataclass(frozen=True)
class Drop:
    """Degrades a metric by replacing some correctly predicted cases with incorrectly predicted ones."""

    # 1 for each case whose contribution to the metric is above the mean, else 0.
    correct_mask: Floats
    error_indices: Ints
    replacement_probability: float

    @classmethod
    def from_cases(
        cls, cases: Cases, threshold: float | None, policy: Policy, metric: str, size: float
    ) -> Self:
        """Return the drop that worsens `metric` by `size` on `cases` at `threshold`, under `policy`."""
        all_contributions = policy.task_spec.compute_case_contributions(cases, threshold, policy.settings)
        contributions = all_contributions[list_droppable_metrics(policy).index(metric)]
        mean = np.nanmean(contributions)
        is_correct = contributions > mean
        error_indices = np.flatnonzero(contributions <= mean)
        max_size = 0.0
        if is_correct.any():
            correct_proportion = is_correct.sum() / np.isfinite(contributions).sum()
            max_size = correct_proportion * (
                contributions[is_correct].mean() - contributions[error_indices].mean()
            )
        if not 0 < size <= max_size:
            raise RefusedError(
                f"the golden set's errors allow a drop in {metric} of 0 to {max_size:.3g}, got {size:g}"
            )
        return cls(is_correct.astype(float), error_indices, size / max_size)

    def replace_rows(self, row_indices: Ints, rng: np.random.Generator) -> Ints:
        """Return `row_indices` with some correct cases replaced by errors that `rng` draws."""
        is_replaced = (
            rng.random(len(row_indices)) < self.replacement_probability * self.correct_mask[row_indices]
        )
        replacements = self.error_indices[rng.integers(len(self.error_indices), size=len(row_indices))]
        return np.where(is_replaced, replacements, row_indices)


def list_droppable_metrics(policy: Policy) -> list[str]:
    """Return the metrics that a simulation can degrade under `policy`."""
    return policy.task_spec.list_simulation_metrics(policy.settings)
