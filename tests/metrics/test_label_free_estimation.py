"""The label-free estimate."""

import numpy as np
import pytest

from governance.metrics.dataset import Cases
from governance.metrics.label_free_estimation import estimate_performance, fit_calibration
from governance.metrics.settings import Settings
from tests.metrics.helpers import compute_performance

DEFAULT_SETTINGS = Settings()
ESTIMATED_METRICS = DEFAULT_SETTINGS.task_spec.estimated_metrics


def simulate_cases(rng, case_count, mean_log_odds):
    """Return cases whose scores are not probabilities but have the same calibration in every cohort."""
    risk = rng.normal(mean_log_odds, 1.3, case_count)
    return Cases(50 + 10 * risk, (rng.random(case_count) < 1 / (1 + np.exp(-risk))).astype(float))


def test_the_estimate_follows_a_change_in_case_mix():
    rng = np.random.default_rng(0)
    golden = simulate_cases(rng, 40_000, -2)
    batch = simulate_cases(rng, 40_000, -1)
    estimated = estimate_performance(fit_calibration(golden), batch.score, 35, DEFAULT_SETTINGS)
    golden_figures, expected = (
        compute_performance(cases, 35, DEFAULT_SETTINGS).figures for cases in (golden, batch)
    )
    assert expected["sensitivity"].value - golden_figures["sensitivity"].value > 0.1
    for name in ESTIMATED_METRICS:
        assert estimated[name].value == pytest.approx(expected[name].value, abs=0.015)
        assert estimated[name].low < estimated[name].value < estimated[name].high


@pytest.mark.parametrize("decimals", [-1, 9])
def test_the_golden_scores_estimate_the_golden_figures(decimals):
    golden = simulate_cases(np.random.default_rng(0), 3000, -2)
    golden = Cases(golden.score.round(decimals), golden.label)
    calibration = fit_calibration(golden, 35)
    estimated = estimate_performance(calibration, golden.score, 35, DEFAULT_SETTINGS)
    expected = compute_performance(golden, 35, DEFAULT_SETTINGS).figures
    for name in ESTIMATED_METRICS:
        assert estimated[name].value == pytest.approx(
            expected[name].value, abs=0.003 if name == "roc_auc" else 1e-12
        )
    assert len(calibration.model_dump_json()) < 2500


def test_estimate_with_zero_denominator_is_undefined():
    golden = simulate_cases(np.random.default_rng(0), 500, -2)
    assert (
        estimate_performance(fit_calibration(golden), np.array([np.nan]), 35, DEFAULT_SETTINGS)["npv"].value
        is None
    )
    assert (
        "flagged"
        in estimate_performance(fit_calibration(golden), np.array([1.0, 2]), 35, DEFAULT_SETTINGS)[
            "ppv"
        ].reason
    )
    assert estimate_performance(
        fit_calibration(Cases(golden.score, golden.label * 0)), golden.score, 35, DEFAULT_SETTINGS
    )["npv"].reason


def test_duplicating_patient_rows_does_not_narrow_estimate_intervals():
    cases = simulate_cases(np.random.default_rng(0), 3000, -2)
    repeated = Cases(cases.score.repeat(4), cases.label.repeat(4), {}, np.arange(3000).repeat(4))
    unclustered, clustered = (
        estimate_performance(fit_calibration(sample, 35), sample.score, 35, DEFAULT_SETTINGS)
        for sample in (cases, repeated)
    )
    for name in ("sensitivity", "ppv", "prevalence"):
        assert clustered[name].high - clustered[name].low == pytest.approx(
            unclustered[name].high - unclustered[name].low, rel=0.15
        )
