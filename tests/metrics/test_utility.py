import numpy as np
import pytest
import sympy.stats
from empulse.metrics import CostMatrix, MaxProfit, Metric, empcs_score
from scipy import stats

from governance.errors import RefusedError
from governance.metrics.dataset import Cases
from governance.metrics.settings import Settings
from governance.metrics.utility.api import Utility
from governance.metrics.utility.costs import UtilitySettings
from tests.metrics.helpers import compute_performance

METRIC_NAMES = ("expected_benefit", "optimal_rate", "optimal_threshold")
MIXTURE = [{"weight": 0.55, "point": 0}, {"weight": 0.1, "point": 1}, {"uniform": [0, 1]}]
CREDIT_UTILITY = Utility(
    "max_profit",
    fp_cost="roi",
    tp_benefit=[{"weight": "success_rate", "point": 0}, {"weight": "default_rate", "point": 1}, MIXTURE[2]],
    defaults={"roi": 0.2644, "success_rate": 0.55, "default_rate": 0.1},
)


def simulate_cases(seed, decimals=17):
    rng = np.random.default_rng(seed)
    labels = (rng.random(200) < rng.uniform(0.1, 0.6)).astype(int)
    return labels, (0.9 / (1 + np.exp(1 - 1.5 * labels - rng.normal(size=200)))).round(decimals)


@pytest.mark.parametrize(
    ("labels", "scores", "expected"),
    [
        ([1, 0, 1, 0, 1], [0.9, 0.1, 0.8, 0.2, 0.7], (0.165, 0.27, 0.9)),
        (
            [1, 0, 1, 1, 0, 0, 1, 0, 0, 0],
            [0.95, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1],
            (0.0798112046, 0.245595, 0.85),
        ),
    ],
)
def test_the_worked_examples_hold_from_python_and_from_a_policy(labels, scores, expected):
    settings = Settings(utility=UtilitySettings(strategy="max_profit", fp_cost=0.2644, tp_benefit=MIXTURE))
    figures = compute_performance(Cases(np.array(scores), np.array(labels, float)), 0.5, settings).figures
    assert [figures[name].value for name in METRIC_NAMES] == pytest.approx(expected, abs=1e-9)
    assert [getattr(CREDIT_UTILITY, name)(labels, scores) for name in METRIC_NAMES] == pytest.approx(
        expected, abs=1e-9
    )


@pytest.mark.parametrize("decimals", [1, 17])
@pytest.mark.parametrize("seed", range(8))
def test_mixture_matches_empulse(seed, decimals):
    cases = simulate_cases(seed, decimals)
    parameters = {"roi": 0.1037 * (1 + seed), "success_rate": 0.1 * seed}
    reference_functions = empcs_score, empcs_score.optimal_rate, empcs_score.optimal_threshold
    actual = [getattr(CREDIT_UTILITY, name)(*cases, **parameters) for name in METRIC_NAMES]
    assert actual == pytest.approx(
        [function(*cases, **parameters) for function in reference_functions], abs=1e-9
    )


def test_beta_component_matches_empulse():
    reference_metric = Metric(
        CostMatrix().add_tp_benefit(sympy.stats.Beta("g", 6, 14)).add_fp_cost(0.2), MaxProfit()
    )
    utility = Utility("max_profit", tp_benefit={"beta": (6, 14)}, fp_cost=0.2)
    cases = simulate_cases(0)
    assert utility.expected_benefit(*cases) == pytest.approx(reference_metric(*cases), abs=1e-9)


@pytest.mark.parametrize("term", ["tp_benefit", "tn_benefit", "fp_cost", "fn_cost"])
@pytest.mark.parametrize(
    ("component", "distribution"),
    [
        ({"uniform": (-1, 3)}, stats.uniform(-1, 4)),
        ({"beta": (2, 5)}, stats.beta(2, 5)),
        ({"gamma": (3, 0.5)}, stats.gamma(3, scale=0.5)),
        ({"normal": (0.5, 1)}, stats.norm(0.5, 1)),
    ],
)
def test_every_distribution_in_every_term_matches_exhaustive_search(term, component, distribution):
    labels, scores = simulate_cases(1, decimals=2)
    fixed_terms = {"tp_benefit": 0.7, "tn_benefit": 0.1, "fp_cost": 0.3, "fn_cost": 0.2}
    costs = fixed_terms | {term: distribution.ppf((np.arange(5000) + 0.5) / 5000)[:, None]}
    is_flagged = scores >= np.r_[np.inf, np.unique(scores)[::-1]][:, None]
    tp = (is_flagged & (labels == 1)).mean(axis=1)
    fp = (is_flagged & (labels == 0)).mean(axis=1)
    gains = costs["tp_benefit"] * tp + costs["tn_benefit"] * (1 - labels.mean() - fp)
    benefit = gains - costs["fp_cost"] * fp - costs["fn_cost"] * (labels.mean() - tp)
    utility = Utility("max_profit", **fixed_terms | {term: [component]})
    assert utility.expected_benefit(labels, scores) == pytest.approx(benefit.max(axis=1).mean(), abs=2e-4)
    assert utility.optimal_rate(labels, scores) == pytest.approx(
        (tp + fp)[benefit.argmax(axis=1)].mean(), abs=5e-4
    )


def test_tie_selects_threshold_with_lowest_alert_rate():
    assert Utility("max_profit", tp_benefit=0.1, fp_cost=0.1).optimal_rate([1, 0, 1, 0], [4, 3, 2, 1]) == 0.25
    assert Utility("max_profit", fp_cost=1).optimal_threshold([1, 0], [40, 30]) > 40


def test_at_a_threshold_costs_can_be_uncertain_or_differ_by_case():
    labels = [1, 1, 0, 0]
    scores = [0.9, 0.1, 0.5, 0.2]
    terms = {"tp_benefit": [{"uniform": (2, 6)}], "tn_benefit": 1, "fp_cost": 2, "fn_cost": 8}
    performance = compute_performance(
        Cases(np.array(scores), np.array(labels)), 0.5, Settings(utility=UtilitySettings(**terms))
    )
    assert performance.figures["expected_benefit"].value == (4 - 8 - 2 + 1) / 4
    per_case_utility = Utility(**terms | {"fn_cost": "harm"})
    assert (
        per_case_utility.expected_benefit(labels, scores, 0.5, harm=np.array([5, 20, 5, 5]))
        == (4 - 20 - 2 + 1) / 4
    )


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"tp_benefit": [{"weight": 0.5, "point": 0}, {"weight": 0.4, "point": 1}]}, "sum to 0.9"),
        (
            {"tp_benefit": [{"weight": 0.7, "point": 0}, {"weight": 0.7, "point": 1}, {"point": 2}]},
            "sum to 1.4",
        ),
        ({"tp_benefit": [{"point": 0}, {"point": 1}]}, "only one component"),
        ({"tp_benefit": [{"weight": 1.5, "point": 0}]}, "tp_benefit.0.weight"),
        ({"tp_benefit": MIXTURE, "fp_cost": MIXTURE}, "only one term"),
        ({"tp_benefit": [{"uniform": (1, 0)}]}, "minimum < maximum"),
        ({"tp_benefit": [{"point": 1, "beta": (1, 1)}]}, "exactly one"),
        ({"tp_benefit": [{"cauchy": (0, 1)}]}, "one of point"),
        ({"fp_cost": -1}, "costs as positive"),
        ({"fp_costs": 1}, "did you mean 'fp_cost'"),
        ({"fp_cost": "roi"}, "no value for roi"),
        ({"fp_cost": [1, 2, 3]}, "3 values for 2 cases"),
        ({}, "at least one"),
    ],
)
def test_invalid_costs_are_refused_with_cause(terms, cause):
    with pytest.raises(RefusedError, match=cause):
        Utility(**terms).expected_benefit([0, 1], [0.2, 0.8], 0.5)
