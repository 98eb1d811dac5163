"""MLcps and MSDscore."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from governance.errors import RefusedError
from governance.metrics.dataset import Cases
from governance.metrics.mlcps import derive_mlcps, mlcps
from governance.metrics.msd import msd_score
from governance.metrics.results import Figure
from governance.metrics.settings import MLcpsSettings, Settings
from tests.metrics.helpers import compute_performance

VALUES = {"sensitivity": 0.723, "specificity": 0.933, "roc_auc": 0.922, "balanced_accuracy": 0.828}
WEIGHTS = {"sensitivity": 1.5, "specificity": 1.0, "roc_auc": 1.3, "balanced_accuracy": 1.1}
SCORES = [0, 4, 8, 13, 17, 24, 28, 33, 46, 52, 55, 58, 64, 67, 73, 86, 88, 92, 97, 100]
LABELS = [0, 0, 0, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("method", "score", "perfect"), [("sector", 0.720359, 1), ("radius", 0.472576, 0.664444)]
)
def test_mlcps_gives_the_worked_examples(method, score, perfect):
    assert mlcps(VALUES, WEIGHTS, method) == pytest.approx(score, abs=1e-6)
    assert mlcps(VALUES, method=method) == mlcps(pd.Series(VALUES)) == pytest.approx(0.719276, abs=1e-6)
    settings = Settings(mlcps=MLcpsSettings(method=method, weights=WEIGHTS))
    performance = compute_performance(Cases(np.array([0.0, 1]), np.array([0.0, 1])), 0.5, settings)
    assert (
        performance.summary.mlcps.maximum
        == performance.figures["mlcps"].value
        == pytest.approx(perfect, abs=1e-6)
    )


def test_one_metric_scores_its_value_and_two_their_product():
    values = {"a": 0.8, "b": 0.5}
    weights = {"a": 2, "b": 1}
    assert mlcps({"a": 0.8}) == 0.8
    assert (mlcps(values, weights, "sector"), mlcps(values, weights, "radius")) == (0.4, 0.2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((VALUES, WEIGHTS), "require `method`"),
        ((VALUES, WEIGHTS, "area"), "not 'area'"),
        ((VALUES, {"sensitivity": 4}), "0.5..3.0"),
        ((VALUES, {"sensitivity": 2, "roc_auc": 1, "specificity": 1}, "sector"), "half the total"),
        ((VALUES, {"sensitivty": 1}), "did you mean 'sensitivity'"),
        (({"a": 72.3},), "0..1"),
        (({"a": float("nan")},), "0..1"),
        (({},), "at least one"),
        (([0.7, 0.8],), "name to a number"),
    ],
)
def test_invalid_mlcps_input_is_refused_with_cause(arguments, cause):
    with pytest.raises(RefusedError, match=cause):
        mlcps(*arguments)


def test_mlcps_from_supplied_figures_names_what_is_missing():
    supplied = {name: Figure(value=value) for name, value in VALUES.items() if name != "roc_auc"}
    assert derive_mlcps(supplied, Settings())["mlcps"].reason == "no value for roc_auc"
    assert derive_mlcps(supplied, Settings("regression")) == {}


@pytest.mark.parametrize("container_type", [list, np.array, pd.Series, pl.Series])
def test_msd_score_gives_the_worked_examples(container_type):
    assert msd_score(container_type(LABELS), container_type(SCORES), 55) == 118
    assert msd_score(container_type([1, *LABELS[1:-1], 0]), container_type(SCORES), 55) == pytest.approx(4)


def compute_reference_msd(labels, scores, threshold):
    """Return the MSDscore of integer `scores` by its definition, so that no rounding affects the bins."""
    min_score = min(scores)
    score_range = max(scores) - min(scores)
    bins = [[] for _ in range(10)]
    for label, score in zip(labels, scores, strict=True):
        bins[min(9, (score - min_score) * 10 // score_range)].append((label, score >= threshold))
    cutoff = (
        min(9, (threshold - min_score) * 10 // score_range)
        if 0 <= threshold - min_score <= score_range
        else None
    )
    errors = [sum(label != prediction for label, prediction in cases) for cases in bins]
    periphery_bins = set()
    for bin_order in (range(10), range(9, -1, -1)):
        for index in bin_order:
            if errors[index] or index == cutoff:
                break
            periphery_bins.add(index)
    outer_bin_bonus = 5 * bins[0].count((0, False)) / len(bins[0]) + 5 * bins[9].count((1, True)) / len(
        bins[9]
    )
    penalty = sum(errors[index] / len(bins[index]) for index in range(10) if bins[index] and index != cutoff)
    return outer_bin_bonus + 10 * sum(len(bins[index]) for index in periphery_bins) - penalty


def test_msd_score_follows_its_definition_on_bin_edges_and_outside_the_range():
    rng = np.random.default_rng(0)
    for _ in range(300):
        scores = np.r_[0, 20, rng.integers(0, 21, rng.integers(0, 25))]
        threshold = rng.integers(-2, 23)
        labels = (scores + rng.normal(0, 3, len(scores)) > threshold).astype(int)
        assert msd_score(labels, scores / 20, threshold / 20) == pytest.approx(
            compute_reference_msd(labels, scores, threshold)
        )


def test_equal_scores_have_no_msd_score():
    assert msd_score([0, 1], [3, 3], 3) is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([0, 1], [1], 0), "2 labels and 1 scores"),
        (([1, 2], [0, 1], 0), "0 or 1"),
        ((["yes", "no"], [0, 1], 0), "list of numbers"),
        (([0, 1], [0, None], 0), "missing"),
        (([0, 1], [0, 1], "high"), "threshold"),
        (([], [], 0), "no cases"),
    ],
)
def test_invalid_msd_input_is_refused_with_cause(arguments, cause):
    with pytest.raises(RefusedError, match=cause):
        msd_score(*arguments)
