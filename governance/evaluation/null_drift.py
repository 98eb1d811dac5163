"""Drift under the null hypothesis: the drift figures between random splits of the golden set."""

from collections.abc import Callable, Mapping

import numpy as np

from governance.evaluation.drift import compute_input_drift
from governance.ingest.column_mapping import Feature
from governance.ingest.golden_set import Golden
from governance.metrics.dataset import Cases, Categories, Floats, Ints
from governance.metrics.drift import univariate
from governance.metrics.drift.correlation import sample_rows
from governance.metrics.drift.feed import compute_output_figures
from governance.metrics.results import Figure, Figures
from governance.policy.metric_names import add_scope
from governance.policy.schema import Policy

SPLIT_COUNT = 100
# For each side of a split. With more rows, sampling error is below the smallest effect that counts as drift.
MAX_SPLIT_ROWS = 10_000


def simulate_null_drift(golden: Golden, policy: Policy, cases: Cases, batch_size: int) -> list[Figures]:
    """Return the drift figures of `SPLIT_COUNT` splits of `golden` into a baseline and `batch_size` rows.

    `cases` holds a version's scores on `golden`, and `policy` names the features.
    """
    rng = np.random.default_rng(0)
    return [_compute_split_drift(golden, policy, cases, batch_size, rng) for _ in range(SPLIT_COUNT)]


class _GoldenSubset:
    """Some rows of the golden set, used as a `Baseline` or as a batch."""

    def __init__(self, golden: Golden, policy: Policy, row_indices: Ints) -> None:
        self._golden = golden
        self._columns = policy.columns
        self._row_indices = row_indices
        self.row_count = len(row_indices)
        self.patient: Ints | None = None
        if golden.patient is not None:
            self.patient = np.unique(golden.patient[row_indices], return_inverse=True)[1]

    def get_sorted_values(self, name: str) -> Floats:
        values = np.asarray(self._load_column(name))
        return np.sort(values[~np.isnan(values)])

    def get_category_counts(self, name: str) -> Mapping[str, int]:
        column = self._load_column(name)
        assert isinstance(column, Categories)
        return dict(zip(column.names, np.bincount(column.codes + 1)[1:].tolist(), strict=False))

    def get_design_effect(self, name: str) -> univariate.DesignEffect:
        return univariate.compute_design_effect(self._load_column(name), self.patient)

    def get_sample(self) -> Floats:
        indices = sample_rows(self.row_count, self.patient)
        return np.array([np.asarray(self._load_column(name))[indices] for name in self._columns.numeric]).T

    def map_features[T](self, callback: Callable[[str, Feature], T]) -> dict[str, T]:
        return {name: callback(name, self._load_column(name)) for name in self._columns.features}

    def _load_column(self, name: str) -> Feature:
        column = self._golden.load_column(name)
        if isinstance(column, Categories):
            return Categories(column.codes[self._row_indices], column.names)
        return column[self._row_indices]


def _compute_split_drift(
    golden: Golden, policy: Policy, cases: Cases, batch_size: int, rng: np.random.Generator
) -> Figures:
    """Return the drift between two random subsets of `golden` that share no patient."""
    patient = np.arange(golden.row_count) if golden.patient is None else golden.patient
    shuffled_indices = np.argsort(rng.permutation(patient.max() + 1)[patient])
    split_index = min(batch_size, golden.row_count // 2, MAX_SPLIT_ROWS)
    batch_indices = shuffled_indices[:split_index]
    baseline_indices = shuffled_indices[split_index : split_index + MAX_SPLIT_ROWS]
    baseline_indices = baseline_indices[patient[baseline_indices] != patient[batch_indices[-1]]]
    baseline = _GoldenSubset(golden, policy, baseline_indices)
    batch = _GoldenSubset(golden, policy, batch_indices)

    figures, _ = compute_input_drift(baseline, policy, batch.row_count, batch.patient, batch.map_features)
    baseline_cases = Cases(
        cases.score[baseline_indices], cases.label[baseline_indices], patient=baseline.patient
    )
    batch_cases = Cases(cases.score[batch_indices], cases.label[batch_indices], patient=batch.patient)
    figures |= add_scope("drift", compute_output_figures(baseline_cases, batch_cases, policy.settings))
    figures["drift.volume_drop"] = Figure(applicable=False, reason="simulated batches have one size")
    if cases.score.ndim == 1:
        score_drift = univariate.compute_numeric_drift(
            "score", np.sort(baseline_cases.score), baseline.row_count, batch_cases.score
        )
        figures["drift.model_score"] = univariate.create_score_drift_figure(score_drift)
    return figures
