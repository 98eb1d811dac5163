import math

import numpy as np
import pytest

from governance.metrics.dataset import Cases
from governance.metrics.performance import Performance
from governance.metrics.settings import Settings


def compute_figures(score, label, **settings):
    cases = Cases(np.asarray(score, dtype=float), np.asarray(label, dtype=float), {}, None)
    return Performance(cases, 0.5, Settings(**settings)).figures


def test_calibration_error_matches_a_worked_example():
    # At 0.1: 30 positives for 10 expected. At 0.8: 40 negatives for 20 expected.
    figures = compute_figures([0.1] * 100 + [0.8] * 100, [1] * 30 + [0] * 70 + [1] * 60 + [0] * 40)
    assert figures["calibration_error"].value == pytest.approx(math.log((10 + 30 + 40) / (10 + 10 + 20)))


@pytest.mark.parametrize("prevalence", [0.005, 0.1])
@pytest.mark.parametrize("factor", [0.5, 1, 2])
def test_calibration_error_is_the_log_of_a_constant_factor_at_any_prevalence(prevalence, factor):
    rng = np.random.default_rng(0)
    risk = rng.uniform(0, 2 * prevalence, 400_000)
    figures = compute_figures(factor * risk, rng.random(len(risk)) < risk)
    assert figures["calibration_error"].value == pytest.approx(abs(math.log(factor)), abs=0.07)


def test_lowest_sensitivity_is_minimum_over_classes():
    label = np.repeat([0, 1, 2], 100)
    predicted = np.where(np.arange(300) >= 240, 0, label)
    figures = compute_figures(np.eye(3)[predicted], label, task="multiclass", classes=("a", "b", "c"))
    actual = figures["lowest_sensitivity"]
    expected = figures["sensitivity[class=c]"]
    assert actual.value == expected.value == 0.4
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high), abs=0.015)
