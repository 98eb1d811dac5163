"""With score_direction "lower", results equal those of `1 - score`, reported on the original scale."""

import numpy as np
import pytest
from sklearn import metrics

from governance import RefusedError
from governance.metrics.dataset import Cases
from governance.metrics.label_free_estimation import estimate_performance, fit_calibration
from governance.metrics.settings import Settings, UtilitySettings
from tests.helpers import simulate_candidate, simulate_cohort, write_policy
from tests.metrics.helpers import compute_performance

UTILITY = UtilitySettings(fn_cost=3, fp_cost=1)
HIGHER = Settings(utility=UTILITY)
LOWER = Settings(utility=UTILITY, score_direction="lower")


@pytest.fixture
def cases():
    """Simulated probabilities of the negative class. Multiples of 1/64 give exact ties at the threshold."""
    generator = np.random.default_rng(0)
    score = generator.integers(1, 63, 2000) / 64
    return Cases(score, (generator.random(2000) > score).astype(float))


def test_figures_agree_with_scikit_learn(cases):
    figures = compute_performance(cases, 0.25, LOWER).figures
    expected = {
        "sensitivity": metrics.recall_score(cases.label, cases.score <= 0.25),
        "ppv": metrics.precision_score(cases.label, cases.score <= 0.25),
        "roc_auc": metrics.roc_auc_score(cases.label, -cases.score),
        "brier": metrics.brier_score_loss(cases.label, 1 - cases.score),
    }
    assert {name: figures[name].value for name in expected} == pytest.approx(expected)


def test_thresholds_and_bins_are_reported_on_the_original_scale(cases):
    inverted = Cases(1 - cases.score, cases.label)
    actual = compute_performance(cases, 0.25, LOWER)
    expected = compute_performance(inverted, 0.75, HIGHER)
    assert (
        actual.figures.pop("optimal_threshold").value == 1 - expected.figures.pop("optimal_threshold").value
    )
    assert actual.figures == expected.figures
    bins = actual.summary.msda
    assert bins.edges[bins.cutoff] <= 0.25 < bins.edges[bins.cutoff + 1]
    counts = np.histogram(cases.score[(cases.label == 1) & (cases.score <= 0.25)], 10, (1 / 64, 62 / 64))[0]
    assert bins.tp == counts.tolist()
    assert estimate_performance(
        fit_calibration(cases, 0.25, -1), cases.score, 0.25, LOWER
    ) == estimate_performance(fit_calibration(inverted, 0.75), inverted.score, 0.75, HIGHER)


def test_inverted_candidate_is_refused_and_random_candidate_is_rejected(icu):
    scores = simulate_candidate(seed=1)
    with pytest.raises(RefusedError, match='score_direction = "lower"'):
        icu.evaluate("icu", candidate=scores.with_columns(score=1 - scores["score"]))
    shuffled = scores.with_columns(scores["score"].shuffle(0))
    assert icu.evaluate("icu", candidate=shuffled).decision == "REJECT"


def test_a_device_with_low_positive_scores_is_governed_on_its_own_scale(empty, tmp_path):
    def invert_scores(frame):
        return frame.with_columns(score=100 - 100 * frame["score"])

    policy = write_policy(tmp_path, device='score_direction = "lower"')
    empty.register(policy, golden=simulate_cohort("golden"))
    with pytest.raises(RefusedError, match='score_direction = "higher"'):
        empty.evaluate("icu", candidate=simulate_candidate(), threshold=0.5)
    released = empty.evaluate("icu", candidate=invert_scores(simulate_candidate()), threshold=50)
    assert (released.decision, released.threshold) == ("APPROVE", 50)
    entry = empty.evaluate("icu", batch=invert_scores(simulate_cohort("jan")), period="2026-01-01/2026-01-31")
    assert entry.figures["field.sensitivity"].value == 0.8
    assert entry.figures["estimated.sensitivity"].value == pytest.approx(0.8, abs=0.05)
    assert empty.replay("icu").differences == []
