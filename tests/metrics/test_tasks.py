import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn import metrics as sk

from governance.metrics.dataset import Cases, Categories
from governance.metrics.differences import compute_paired_differences
from governance.metrics.registry import build_metric_catalog
from governance.metrics.settings import DeclaredMetric, Settings
from tests.metrics.helpers import compute_performance

MULTICLASS_SETTINGS = Settings("multiclass", classes=("a", "b", "c"))
REGRESSION_SETTINGS = Settings("regression")
PER_CASE_SETTINGS = Settings(
    "per_case", measures={"dice": DeclaredMetric(range=(0, 1)), "hd95": DeclaredMetric(better="lower")}
)


@pytest.mark.parametrize("seed", range(4))
def test_multiclass_figures_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    label = rng.integers(0, 3, 300)
    score = rng.integers(1, 6, (300, 3)) + 2.0 * np.eye(3)[label]
    score /= score.sum(axis=1, keepdims=True)
    prediction = score.argmax(axis=1)
    ppv, sensitivity, f1, _ = sk.precision_recall_fscore_support(label, prediction, average=None)
    expected = {
        "accuracy": sk.accuracy_score(label, prediction),
        "balanced_accuracy": sk.balanced_accuracy_score(label, prediction),
        "kappa": sk.cohen_kappa_score(label, prediction),
        "roc_auc": sk.roc_auc_score(label, score, multi_class="ovr"),
        "roc_auc[class=b]": sk.roc_auc_score(label == 1, score[:, 1]),
        "specificity[class=a]": sk.recall_score(label != 0, prediction != 0),
    }
    for name, values in {"ppv": ppv, "sensitivity": sensitivity, "f1": f1}.items():
        expected |= {name: values.mean(), f"{name}[class=c]": values[2]}
    actual = compute_performance(Cases(score, label.astype(float)), None, MULTICLASS_SETTINGS)
    assert {name: actual.figures[name].value for name in expected} == pytest.approx(expected)
    assert actual.summary.class_confusion == sk.confusion_matrix(label, prediction).tolist()


def test_a_class_with_no_cases_leaves_the_macro_figure_undefined():
    actual = compute_performance(
        Cases(np.eye(3)[[0, 2, 2]], np.array([0.0, 2, 0])), None, MULTICLASS_SETTINGS
    ).figures
    assert actual["sensitivity"].reason == "for class b, there are no positive cases"
    assert actual["sensitivity[class=a]"].value == 0.5


def test_regression_figures_match_scikit_learn_and_scipy():
    rng = np.random.default_rng(0)
    label = rng.normal(1e6, 20, 200)
    score = label + rng.normal(2, 5, 200)
    error = score - label
    actual = compute_performance(Cases(score, label), None, REGRESSION_SETTINGS).figures
    expected = {
        "mae": sk.mean_absolute_error(label, score),
        "rmse": sk.root_mean_squared_error(label, score),
        "r2": sk.r2_score(label, score),
        "loa_lower": error.mean() - 1.96 * error.std(ddof=1),
        "loa_upper": error.mean() + 1.96 * error.std(ddof=1),
    }
    assert {name: actual[name].value for name in expected} == pytest.approx(expected)
    interval = stats.ttest_1samp(error, 0).confidence_interval()
    assert (actual["bias"].low, actual["bias"].high) == pytest.approx(interval)


def test_a_clustered_mean_has_statsmodels_cluster_robust_interval():
    rng = np.random.default_rng(0)
    patient = rng.integers(0, 40, 400)
    error = rng.normal(size=40)[patient] + rng.normal(size=400)
    bias = compute_performance(Cases(error, np.zeros(400), {}, patient), None, REGRESSION_SETTINGS).figures[
        "bias"
    ]
    fit = sm.OLS(error, np.ones(400)).fit(cov_type="cluster", cov_kwds={"groups": patient}, use_t=True)
    assert (bias.low, bias.high) == pytest.approx(fit.conf_int()[0])


def test_per_case_measures_are_means_compared_by_a_paired_t_interval():
    rng = np.random.default_rng(0)
    scores = rng.beta(5, 2, (2, 60, 2))
    current, baseline = (
        compute_performance(Cases(score, np.zeros(60)), None, PER_CASE_SETTINGS) for score in scores
    )
    actual = compute_paired_differences(current, baseline)["dice"]
    interval = stats.ttest_rel(*scores[:, :, 0]).confidence_interval()
    assert current.figures["hd95"].value == pytest.approx(scores[0, :, 1].mean())
    assert (actual.low, actual.high) == pytest.approx(interval)


def test_a_case_without_one_measure_counts_in_the_others_and_against_coverage():
    actual = compute_performance(
        Cases(np.array([[0.5, 2], [0.7, np.nan]]), np.zeros(2)), None, PER_CASE_SETTINGS
    )
    assert (actual.figures["dice"].value, actual.figures["hd95"].value) == (0.6, 2)
    assert actual.summary.coverage == 0.5


@pytest.mark.parametrize(
    ("settings", "shape"), [(MULTICLASS_SETTINGS, (3,)), (REGRESSION_SETTINGS, ()), (PER_CASE_SETTINGS, (2,))]
)
def test_tiny_and_extreme_batches_of_every_task_give_a_value_or_a_reason(settings, shape):
    rng = np.random.default_rng(0)
    for _ in range(80):
        case_count = rng.integers(0, 30)
        score = rng.choice(rng.choice([0, 1, 0.5, np.nan, 1e200, -1e308], 3), (case_count, *shape))
        label = rng.choice(rng.choice([0, 1, 2, np.nan], 4), case_count)
        groups = {"g": Categories(rng.integers(-1, 1, case_count), ("a",))}
        patient = rng.integers(0, 25, case_count) if rng.random() < 0.5 else None
        actual = compute_performance(Cases(score, label, groups, patient), None, settings)
        assert actual.figures.keys() >= build_metric_catalog(settings).keys()
        for figure in (*actual.figures.values(), *compute_paired_differences(actual, actual).values()):
            assert (figure.value is None) == bool(figure.reason)
