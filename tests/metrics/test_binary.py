import subprocess
import sys

import numpy as np
import pytest
import statsmodels.api as sm
from sklearn import metrics as sk
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from governance.metrics.dataset import Cases, Categories
from governance.metrics.differences import compute_paired_differences, compute_unpaired_difference
from governance.metrics.intervals import Z, compute_t_quantile
from governance.metrics.performance import Performance
from governance.metrics.ranking import sort_rows
from governance.metrics.registry import build_metric_catalog
from governance.metrics.results import Figure
from governance.metrics.settings import Settings
from governance.metrics.utility.costs import UtilitySettings
from tests.metrics.helpers import compute_performance

DEFAULT_SETTINGS = Settings()


def simulate_cases(seed, case_count=400, decimals=17):
    rng = np.random.default_rng(seed)
    label = (rng.random(case_count) < rng.uniform(0.15, 0.6)).astype(float)
    return label, (1 / (1 + np.exp(1 - 1.5 * label - rng.normal(size=case_count)))).round(decimals)


def compute_figures(label, score, threshold=0.4, settings=DEFAULT_SETTINGS, **case_fields):
    return compute_performance(
        Cases(np.array(score, float), np.array(label, float), **case_fields), threshold, settings
    ).figures


def compute_placements(label, score):
    concordance = np.sign(score[label == 1][:, None] - score[label == 0]) / 2 + 0.5
    return concordance.mean(axis=1), concordance.mean(axis=0)


@pytest.mark.parametrize("decimals", [1, 2, 17])
@pytest.mark.parametrize("seed", range(6))
def test_values_match_scikit_learn_with_and_without_ties(seed, decimals):
    label, score = simulate_cases(seed, decimals=decimals)
    is_flagged = score >= 0.4
    tn, fp, fn, tp = sk.confusion_matrix(label, is_flagged).ravel()
    expected = {
        "sensitivity": sk.recall_score(label, is_flagged),
        "specificity": sk.recall_score(label, is_flagged, pos_label=0),
        "ppv": sk.precision_score(label, is_flagged),
        "npv": sk.precision_score(label, is_flagged, pos_label=0),
        "fnr": fn / (fn + tp),
        "fpr": fp / (fp + tn),
        "accuracy": sk.accuracy_score(label, is_flagged),
        "balanced_accuracy": sk.balanced_accuracy_score(label, is_flagged),
        "f1": sk.f1_score(label, is_flagged),
        "mcc": sk.matthews_corrcoef(label, is_flagged),
        "kappa": sk.cohen_kappa_score(label, is_flagged),
        "roc_auc": sk.roc_auc_score(label, score),
        "average_precision": sk.average_precision_score(label, score),
        "brier": sk.brier_score_loss(label, score),
        "observed_expected": label.sum() / score.sum(),
        "net_benefit": (tp - fp * 0.4 / 0.6) / len(label),
        "number_needed_to_evaluate": 1 / sk.precision_score(label, is_flagged),
    }
    actual = compute_figures(label, score)
    assert {name: actual[name].value for name in expected} == pytest.approx(expected, abs=1e-12)
    expected_bounds = proportion_confint(tp, tp + fn, method="wilson")
    assert (actual["sensitivity"].low, actual["sensitivity"].high) == pytest.approx(expected_bounds)
    standard_error = (
        sum(placements.var(ddof=1) / len(placements) for placements in compute_placements(label, score))
        ** 0.5
    )
    assert actual["roc_auc"].high - actual["roc_auc"].value == pytest.approx(Z * standard_error)


@pytest.mark.parametrize(("case_count", "tolerance"), [(300, 1e-9), (30_000, 1e-6)])
def test_calibration_equals_statsmodels(case_count, tolerance):
    label, score = simulate_cases(1, case_count)
    log_odds = np.log(score / (1 - score))
    actual = compute_figures(label, score)
    fits = {
        "calibration_slope": sm.GLM(label, sm.add_constant(log_odds), sm.families.Binomial()),
        "calibration_intercept": sm.GLM(label, np.ones(case_count), sm.families.Binomial(), offset=log_odds),
    }
    for name, model in fits.items():
        fit = model.fit(cov_type="HC0", tol=1e-12)
        assert actual[name].value == pytest.approx(fit.params[-1], abs=tolerance)
        assert actual[name].high - actual[name].value == pytest.approx(Z * fit.bse[-1], rel=0.03)


def test_delta_method_widths_match_jackknife():
    label, score = simulate_cases(3, 300, decimals=2)
    mixture = [{"weight": 0.3, "point": 0.5}, {"uniform": (0, 2)}]
    settings = Settings(
        utility=UtilitySettings(strategy="max_profit", fp_cost=1, tn_benefit=0.2, fn_cost=mixture)
    )
    full_sample = compute_figures(label, score, settings=settings)
    jackknife_samples = [
        compute_figures(np.delete(label, index), np.delete(score, index), settings=settings)
        for index in range(300)
    ]
    for name in ("f1", "mcc", "kappa", "average_precision", "brier", "mlcps", "expected_benefit"):
        error = np.std([figures[name].value for figures in jackknife_samples]) * 299**0.5
        assert full_sample[name].high - full_sample[name].low == pytest.approx(2 * Z * error, rel=0.05), name


@pytest.mark.parametrize("seed", range(5))
def test_scores_that_differ_only_in_their_last_bits_are_still_ranked_exactly(seed):
    rng = np.random.default_rng(seed)
    score = rng.choice([-3.0, -0.0, 0.0, 0.5, 1e300], 3000)
    score += np.spacing(score) * rng.integers(-9000, 9000, 3000) * (rng.random(3000) < 0.8)
    row_indices = np.flatnonzero(rng.random(3000) < 0.7)
    sorted_scores, sorted_indices = sort_rows(score, row_indices)
    assert np.array_equal(sorted_scores, np.sort(score[row_indices]))
    assert np.array_equal(score[sorted_indices], sorted_scores) and np.array_equal(
        np.sort(sorted_indices), row_indices
    )


@pytest.mark.parametrize(
    ("label", "score", "name", "reason"),
    [
        ([0, 0, 0], [0.1, 0.5, 0.9], "sensitivity", "no positive cases"),
        ([0, 0, 0], [0.1, 0.5, 0.9], "mlcps", "no positive cases"),
        ([1, 1, 1], [0.1, 0.5, 0.9], "roc_auc", "no negative cases"),
        ([0, 1, 1], [0.1, 0.2, 0.3], "ppv", "no labelled case is flagged"),
        ([0, 1, 1], [0.5, 0.6, 0.7], "mcc", "every labelled case is flagged"),
        ([0, 1, 1], [0.5, 0.5, 0.5], "msd_score", "all scores are equal"),
        ([0, 1, 1], [0.1, 0.6, 0.7], "calibration_slope", "do not overlap"),
        ([0, 1, 1], [-2, 0.6, 7], "brier", "not all in 0..1"),
        ([np.nan] * 3, [0.1, 0.6, 0.7], "accuracy", "no labelled cases"),
        ([0, 1, 1], [np.nan, np.inf, np.nan], "alert_rate", "no scored cases"),
    ],
)
def test_undefined_figure_has_reason(label, score, name, reason):
    figure = compute_figures(label, score)[name]
    assert figure.value is None and reason in figure.reason


def test_tiny_and_extreme_batches_give_every_figure_a_value_or_a_reason():
    rng = np.random.default_rng(0)
    utility = UtilitySettings(strategy="max_profit", fp_cost=1, tp_benefit=[{"uniform": (0, 3)}])
    settings = Settings(utility=utility, min_group=2, min_cases=3, by_group=frozenset({"mlcps"}))
    metrics = build_metric_catalog(settings)
    for _ in range(300):
        case_count = rng.integers(0, 16)
        values = rng.choice([0, 1, 0.4, 0.5, 1e-300, 0.9, 0.1, np.nan, -1.7e308, 1.7e308], rng.integers(1, 6))
        label = rng.choice(rng.choice([0, 1, 0, 1, np.nan], 3), case_count)
        groups = {"g": Categories(rng.integers(-1, 2, case_count), ("a", "b"))}
        patient = rng.integers(0, 8, case_count) if rng.random() < 0.5 else None
        cases = Cases(rng.choice(values, case_count), label, groups, patient)
        performance = compute_performance(cases, rng.choice([0, 0.4, 1]), settings)
        assert performance.figures.keys() >= metrics.keys()
        for figure in (
            *performance.figures.values(),
            *compute_paired_differences(performance, performance).values(),
        ):
            assert (figure.value is None) == bool(figure.reason)
            assert figure.low is None or figure.low <= figure.value <= figure.high


def test_few_error_free_positives_give_wide_intervals():
    for positive_count in (1, 2, 6):
        actual = compute_figures([1] * positive_count + [0] * 500, [0.9] * positive_count + [0.1] * 500)
        for name in ("sensitivity", "roc_auc", "balanced_accuracy", "f1", "mlcps", "average_precision"):
            assert actual[name].thin and (actual[name].low is None or actual[name].low < 0.9), name


def test_coverage_is_minimum_of_row_flagged_and_unflagged_coverage():
    score = np.array([0.9] * 8 + [0.1] * 4 + [np.nan] * 2)
    label = np.array([1] * 6 + [0] * 3 + [np.nan] * 3 + [1] * 2)
    performance = compute_performance(Cases(score, label), 0.5, DEFAULT_SETTINGS)
    summary = performance.summary
    assert (summary.rows, summary.scored, summary.labelled) == (14, 12, 9)
    assert (summary.row_coverage, summary.flagged_coverage, summary.coverage) == (9 / 14, 1, 1 / 4)
    assert summary.confusion.model_dump() == {"tp": 6, "fp": 2, "fn": 0, "tn": 1}
    assert (performance.figures["alert_rate"].value, performance.figures["alert_rate"].n) == (8 / 12, 12)


def test_curves_are_small_and_agree_with_the_cases():
    label, score = simulate_cases(0, 5000)
    summary = compute_performance(Cases(score, label), 0.4, DEFAULT_SETTINGS).summary
    assert len(summary.model_dump_json()) < 3000
    assert sk.auc(summary.roc.fpr, summary.roc.tpr) == pytest.approx(
        sk.roc_auc_score(label, score), abs=0.002
    )
    decile_indices = np.argsort(score).reshape(10, -1)
    assert summary.calibration.observed == pytest.approx(label[decile_indices].mean(axis=1), abs=1e-4)
    assert summary.calibration.predicted == pytest.approx(score[decile_indices].mean(axis=1), abs=1e-4)
    curve = summary.decision_curve
    net_benefit = compute_figures(label, score, curve.thresholds[10])["net_benefit"].value
    assert curve.model[10] == pytest.approx(net_benefit, abs=1e-4)
    assert curve.flag_all[0] == pytest.approx(label.mean(), abs=1e-4)


def test_paired_difference_of_identical_versions_is_zero():
    label, score = simulate_cases(0)
    current, baseline = (Performance(Cases(score, label), 0.4, DEFAULT_SETTINGS) for _ in range(2))
    differences = compute_paired_differences(current, baseline)
    assert {figure.value for figure in differences.values()} == {0}
    assert differences["roc_auc"].low == differences["roc_auc"].high == 0
    # No disagreement among these positives does not rule out a rare one.
    assert differences["sensitivity"].high == pytest.approx(2 / label.sum(), rel=0.02)


def test_paired_proportion_has_agresti_min_variance():
    label, score = simulate_cases(2)
    baseline_score = np.clip(score + np.random.default_rng(0).normal(0, 0.1, len(score)), 0, 1)
    actual = compute_paired_differences(
        *(
            Performance(Cases(version_score, label), 0.4, DEFAULT_SETTINGS)
            for version_score in (score, baseline_score)
        )
    )["sensitivity"]
    change = (score >= 0.4)[label == 1].astype(int) - (baseline_score >= 0.4)[label == 1]
    case_count = len(change)
    variance = (abs(change).sum() + 1 - change.sum() ** 2 / case_count) / (case_count * (case_count - 1))
    assert actual.value == pytest.approx(change.mean())
    assert actual.high - actual.value == pytest.approx(
        compute_t_quantile(case_count - 1) * variance**0.5, rel=1e-3
    )


def test_unpaired_difference_has_newcombe_interval():
    current, baseline = (
        compute_figures(
            [1] * case_count, [0.9] * true_positive_count + [0.1] * (case_count - true_positive_count)
        )["sensitivity"]
        for true_positive_count, case_count in ((56, 70), (48, 80))
    )
    actual = compute_unpaired_difference(current, baseline)
    assert (actual.low, actual.high) == pytest.approx(confint_proportions_2indep(56, 70, 48, 80, "newcomb"))
    assert actual.n == 70
    assert compute_unpaired_difference(current, Figure(value=0.5, supplied=True)) == Figure(
        value=0.8 - 0.5, n=70, supplied=True
    )
    assert "no cases" in compute_unpaired_difference(current, Figure(reason="no cases")).reason


def test_duplicating_patient_rows_does_not_narrow_intervals():
    label, score = simulate_cases(0, 1000)
    unclustered = compute_figures(label, score)
    repeated = compute_figures(label.repeat(6), score.repeat(6), patient=np.arange(1000).repeat(6) * 2)
    for name, figure in unclustered.items():
        if figure.low is not None and figure.low < figure.high:
            assert repeated[name].high - repeated[name].low == pytest.approx(
                figure.high - figure.low, rel=0.02
            )


@pytest.mark.parametrize("unscored_patient_count", [0, 10])
def test_unscored_rate_interval_counts_patients(unscored_patient_count):
    patient = np.arange(200).repeat(5)
    score = np.where(patient < unscored_patient_count, np.nan, 0.5)
    actual = compute_figures(patient % 2, score, patient=patient)["unscored_rate"]
    expected = proportion_confint(unscored_patient_count, 200, method="wilson")
    assert (actual.low, actual.high) == pytest.approx(expected, abs=1e-3)
    assert (actual.n, actual.patients) == (1000, 200)


def test_many_rows_from_few_patients_are_insufficient_sample():
    label, score = simulate_cases(0, 1000)
    assert compute_figures(label, score, patient=np.arange(1000) % 12)["sensitivity"].thin


def test_metric_modules_do_not_import_scipy():
    modules = (
        "differences",
        "drift.univariate",
        "drift.sequential",
        "drift.correlation",
        "label_free_estimation",
        "samples.binary",
        "utility.api",
    )
    imports = ", ".join(f"governance.metrics.{module}" for module in modules)
    code = f"import sys, {imports}; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
