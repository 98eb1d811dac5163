"""The `drift` and `estimated` figures of a batch, from its features and its scores."""

from collections.abc import Callable, Mapping
from copy import replace
from typing import Any, Protocol

import numpy as np

from governance.metrics.dataset import Cases, Categories, Floats, Ints
from governance.metrics.drift import feed, univariate
from governance.metrics.drift.correlation import compute_joint_drift, sample_rows
from governance.metrics.label_free_estimation import estimate_performance, fit_calibration
from governance.metrics.performance import Performance
from governance.metrics.results import Figure, Figures
from governance.metrics.summary import FeatureDrift
from governance.policy.metric_names import add_scope
from governance.policy.schema import Policy


class Baseline(Protocol):
    """The data that drift is measured against: the golden set or, in a simulation, a subset of it."""

    row_count: int
    patient: Ints | None

    def get_design_effect(self, name: str) -> univariate.DesignEffect:
        """Return the design effect of clustering by patient on the feature `name`."""

    def get_sorted_values(self, name: str) -> Floats:
        """Return the non-missing values of the numeric feature `name`, in ascending order."""

    def get_category_counts(self, name: str) -> Mapping[str, int]:
        """Return the row count of each category of the feature `name`."""

    def get_sample(self) -> Floats:
        """Return a sample of rows, with one column for each numeric feature."""


def compute_input_drift(
    baseline: Baseline,
    policy: Policy,
    row_count: int,
    patient: Ints | None,
    map_features: Callable[..., dict[str, Any]],
) -> tuple[Figures, list[FeatureDrift]]:
    """Return the drift under `policy` of `row_count` batch rows from `baseline`, as figures and by feature.

    `patient` holds each row's patient index. `map_features` applies a callback to each feature.
    """
    sample_indices = sample_rows(row_count, patient)
    numeric_names = policy.columns.numeric
    baseline_cluster_size = feed.compute_cluster_size(baseline.patient)
    batch_cluster_size = feed.compute_cluster_size(patient)
    scale_factors = dict.fromkeys(numeric_names, 1.0)
    variation_losses = dict.fromkeys(numeric_names, 0.0)

    def test_feature(name: str, values: Floats | Categories) -> tuple[FeatureDrift, Floats | None]:
        design_effect = baseline.get_design_effect(name)
        if isinstance(values, Categories):
            counts = baseline.get_category_counts(name)
            feature = univariate.compute_categorical_drift(
                name, counts, baseline.row_count, values, policy.settings, design_effect, patient
            )
            return feature, None
        baseline_sorted = baseline.get_sorted_values(name)
        batch_sorted = univariate.sort_present(values)
        feature = univariate.compute_numeric_drift(
            name, baseline_sorted, baseline.row_count, values, design_effect, patient, batch_sorted
        )
        baseline_column = feed.Column.from_sorted(baseline_sorted, baseline_cluster_size)
        batch_column = feed.Column.from_sorted(batch_sorted, batch_cluster_size)
        scale_factors[name] = feed.compute_scale_factor(
            baseline_column, batch_column, feature, len(numeric_names)
        )
        variation_losses[name] = feed.compute_variation_loss(
            baseline_column, batch_column, len(numeric_names)
        )
        return feature, values[sample_indices]

    results = map_features(test_feature)
    figures, features = univariate.summarize_drift(
        [feature for feature, _ in results.values()], policy.settings
    )
    if len(numeric_names) > 1:
        sample = np.array([results[name][1] for name in numeric_names]).T
        figures["joint"] = compute_joint_drift(baseline.get_sample(), sample)
    else:
        figures["joint"] = Figure(reason="it takes two numeric features")
    is_small_sample = row_count < policy.evidence.min_cases
    drift_figures = {
        name: replace(figure, n=row_count, thin=is_small_sample) for name, figure in figures.items()
    }

    losses = {}
    for feature in features:
        missing_value_loss = feed.compute_input_loss(
            feature,
            (baseline.row_count, row_count),
            (baseline_cluster_size, batch_cluster_size),
            baseline.get_design_effect(feature.name).missing,
            len(features),
        )
        losses[feature.name] = max(missing_value_loss, variation_losses.get(feature.name, 0))
    drift_figures["input_loss"] = feed.select_largest(losses, 0) if losses else figures["missing"]
    if numeric_names:
        drift_figures["input_scale"] = feed.select_largest(scale_factors, 1)
    else:
        drift_figures["input_scale"] = Figure(applicable=False, reason="no numeric feature is watched")
    return add_scope("drift", drift_figures), features


def compare_scores(cases: Cases, golden_performance: Performance) -> tuple[Figures, FeatureDrift | None]:
    """Return the `drift` and `estimated` figures of the scores in `cases`, and the details of their drift.

    `golden_performance` holds the same version's scores on the golden set.
    """
    golden = golden_performance.cases
    settings = golden_performance.settings
    threshold = golden_performance.threshold
    figures = add_scope("drift", feed.compute_output_figures(golden, cases, settings, threshold))
    if cases.score.ndim > 1:
        return figures, None
    scores = np.where(np.isfinite(cases.score), cases.score, np.nan)
    design_effect = univariate.compute_design_effect(golden.score, golden.patient)
    score_drift = univariate.compute_numeric_drift(
        "score", np.sort(golden.score), len(golden.score), scores, design_effect, cases.patient
    )
    figures["drift.model_score"] = univariate.create_score_drift_figure(score_drift)
    if settings.task_spec.estimated_metrics and threshold is not None:
        calibration = fit_calibration(golden, threshold, settings.score_sign)
        figures |= add_scope("estimated", estimate_performance(calibration, scores, threshold, settings))
    return figures, univariate.flag_drift(score_drift, settings)
