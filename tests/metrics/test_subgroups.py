import numpy as np
import pytest
from statsmodels.stats.proportion import confint_proportions_2indep

from governance.metrics.dataset import Cases, Categories
from governance.metrics.differences import compute_paired_differences
from governance.metrics.settings import Settings
from tests.metrics.helpers import compute_performance


def compute_site_figures(patient=None, **counts):
    """Return the figures of `counts`, which maps a site to (tp, fn). The site `none` is a missing value."""
    names = tuple(name for name in counts if name != "none")
    codes = np.repeat(
        [names.index(name) if name in names else -1 for name in counts], [*map(sum, counts.values())]
    )
    score = np.concatenate([[0.9] * tp + [0.1] * fn for tp, fn in counts.values()])
    cases = Cases(score, np.ones(len(score)), {"site": Categories(codes, names)}, patient)
    return compute_performance(cases, 0.5, Settings()).figures


def test_worst_and_gap_are_computed_over_sites():
    actual = compute_site_figures(a=(90, 10), b=(50, 50))
    assert (actual["sensitivity.worst"].value, actual["sensitivity.worst"].group) == (0.5, "site=b")
    gap = actual["sensitivity.gap"]
    assert (gap.value, gap.group) == (pytest.approx(0.4), "site")
    assert (gap.low, gap.high) == pytest.approx(confint_proportions_2indep(90, 100, 50, 100, "newcomb"))
    assert "alert_rate.gap" in actual and "alert_rate.worst" not in actual and "cases.gap" not in actual


def test_small_site_is_worst_only_if_significantly_worse():
    inconclusive = compute_site_figures(a=(90, 10), b=(85, 15), c=(9, 3))
    significant = compute_site_figures(a=(90, 10), b=(85, 15), c=(3, 9))
    assert inconclusive["sensitivity[site=c]"].thin
    assert (inconclusive["sensitivity.worst"].group, significant["sensitivity.worst"].group) == (
        "site=b",
        "site=c",
    )


def test_missing_is_a_group_and_small_groups_are_merged_unnamed():
    figures = compute_site_figures(a=(40, 10), none=(10, 30), rare=(2, 5), rarer=(3, 0))
    assert figures["sensitivity[site=(missing)]"].value == 0.25
    assert figures["cases[site=(other)]"].value == 10
    assert "rare" not in str(figures)


def test_a_remainder_under_min_group_is_merged_with_the_smallest_group():
    figures = compute_site_figures(a=(40, 10), b=(20, 10), rare=(1, 0))
    case_counts = {name: figure.value for name, figure in figures.items() if name.startswith("cases")}
    assert case_counts == {"cases": 81, "cases[site=a]": 50, "cases[site=b + (other)]": 31}


def test_one_patient_with_many_rows_is_not_named_by_their_group():
    figures = compute_site_figures(patient=np.r_[np.arange(50), np.full(20, 50)], a=(40, 10), rare=(10, 10))
    assert "rare" not in str(figures) and figures["cases[site=a + (other)]"].value == 70


def test_gap_among_equal_sites_is_rarely_significant():
    rng = np.random.default_rng(0)
    runs = [
        {f"s{index}": (tp, 100 - tp) for index, tp in enumerate(rng.binomial(100, 0.7, 10))}
        for _ in range(400)
    ]
    assert sum(compute_site_figures(**run)["sensitivity.gap"].low > 0 for run in runs) <= 24


@pytest.mark.parametrize("by_group", [set(), {"mlcps", "roc_auc", "fnr"}])
@pytest.mark.parametrize("clustered", [False, True])
def test_a_groups_figures_are_those_of_its_cases_alone(by_group, clustered):
    rng = np.random.default_rng(0)
    settings = Settings(by_group=frozenset(by_group))
    label = rng.integers(0, 2, 900).astype(float)
    codes = rng.integers(297, 300, 900)
    patient = rng.integers(0, 300, 900)
    group_mask = codes == 299
    groups = {"site": Categories(codes, tuple(map(str, range(300))))}
    scores = [rng.normal(label).round(1) for _ in range(2)]
    full_performances = [
        compute_performance(Cases(score, label, groups, patient if clustered else None), 0.5, settings)
        for score in scores
    ]
    group_performances = [
        compute_performance(
            Cases(score[group_mask], label[group_mask], {}, patient[group_mask] if clustered else None),
            0.5,
            settings,
        )
        for score in scores
    ]
    for name in {"roc_auc", "ppv", *by_group}:
        actual = full_performances[0].figures[f"{name}[site=299]"]
        expected = group_performances[0].figures[name]
        assert actual.model_dump() == pytest.approx(expected.model_dump())
    for name in by_group:
        actual = compute_paired_differences(*full_performances)[f"{name}[site=299]"]
        expected = compute_paired_differences(*group_performances)[name]
        assert actual.model_dump() == pytest.approx(expected.model_dump())
