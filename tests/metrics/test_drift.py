import numpy as np
import pytest
from scipy import stats

from governance.metrics.dataset import Categories
from governance.metrics.drift.contingency import compute_homogeneity_p
from governance.metrics.drift.correlation import compute_joint_drift, sample_rows
from governance.metrics.drift.univariate import (
    compute_categorical_drift,
    compute_design_effect,
    compute_ks_distance,
    compute_numeric_drift,
    summarize_drift,
)
from governance.metrics.intervals import (
    compute_chi_square_p_value,
    compute_kolmogorov_p_value,
    compute_t_quantile,
)
from governance.metrics.settings import Settings

DEFAULT_SETTINGS = Settings()


def compute_drift(golden, batch, *arguments):
    golden = np.array(golden, float)
    batch = np.array(batch, float)
    batch.flags.writeable = False
    return compute_numeric_drift("x", np.sort(golden[~np.isnan(golden)]), len(golden), batch, *arguments)


def flag_feature(feature):
    return summarize_drift([feature], DEFAULT_SETTINGS)[1][0]


def test_the_ks_distance_is_exact_for_any_sizes_and_ties():
    rng = np.random.default_rng(0)
    for _ in range(150):
        decimals = rng.choice([0, 1, 2, 17])
        sizes = (10 ** rng.uniform(0.7, 4.3, 2)).astype(int)
        first, second = (
            np.sort(rng.normal(rng.choice([0, 0, 0.1, 9]), 1, case_count).round(decimals))
            for case_count in sizes
        )
        expected = stats.ks_2samp(first, second, method="asymp").statistic
        assert compute_ks_distance(first, second) == pytest.approx(expected, abs=1e-12)


def test_tail_probabilities_match_scipy():
    for df in (1, 2, 3, 10, 51, 3000):
        for p_value in (0.9, 0.05, 1e-8):
            assert compute_chi_square_p_value(stats.chi2.isf(p_value, df), df) == pytest.approx(
                p_value, rel=1e-8
            )
    for case_count in (50, 1000, 100_000):
        for p_value in (0.9, 0.05, 0.001):
            assert compute_kolmogorov_p_value(
                stats.kstwo.isf(p_value, case_count), case_count
            ) == pytest.approx(p_value, rel=0.07)
    for df in (4, 10, 100):
        assert compute_t_quantile(df) == pytest.approx(stats.t.ppf(0.975, df), rel=1e-3)


def test_shift_is_flagged_despite_outlier_and_negligible_shift_is_not():
    rng = np.random.default_rng(0)
    assert flag_feature(compute_drift([*rng.normal(size=500), 999999], rng.normal(0.5, 1, 500))).moved
    negligible_shift = flag_feature(compute_drift(rng.normal(size=400_000), rng.normal(0.02, 1, 400_000)))
    assert negligible_shift.p < 0.001 and not negligible_shift.moved


def test_a_constant_feature_drifts_only_when_it_changes():
    unchanged = flag_feature(compute_drift([3] * 50, [3] * 50))
    changed = flag_feature(compute_drift([3] * 50, [2] * 50))
    assert (unchanged.statistic, unchanged.p, unchanged.psi, unchanged.moved) == (0, 1, 0, False)
    assert changed.moved and changed.psi > 1


def test_psi_compares_the_golden_deciles():
    rng = np.random.default_rng(0)
    golden = rng.normal(size=20_000)
    batch = rng.normal(0.4, 1, 5000)
    proportions = np.bincount(np.digitize(batch, np.quantile(golden, np.arange(1, 10) / 10))) / 5000
    assert compute_drift(golden, batch).psi == pytest.approx(
        ((proportions - 0.1) * np.log(proportions / 0.1)).sum(), rel=0.01
    )


def test_an_emptied_feature_counts_as_missing_and_is_left_untested():
    values = np.arange(100.0)
    full = compute_drift(values, values)
    empty = compute_drift(values, np.full(100, np.nan))
    unmonitored = compute_drift([1, 2, 3, 4, np.nan], values)
    figures, features = summarize_drift([full, empty, unmonitored], DEFAULT_SETTINGS)
    assert (figures["score"].value, figures["missing"].value) == (0, 0.5)
    assert [feature.tested for feature in features] == [True, False]
    assert "only 1 of 3" in summarize_drift([full, empty, empty], DEFAULT_SETTINGS)[0]["score"].reason
    assert summarize_drift([unmonitored], DEFAULT_SETTINGS)[0]["score"].value is None
    partly_missing = compute_drift([*values[:90], *[np.nan] * 10], [*values[:60], *[np.nan] * 20])
    assert partly_missing.missing_p == pytest.approx(
        stats.chi2_contingency([[90, 10], [60, 20]], correction=False).pvalue
    )


def test_new_categories_are_tested_counted_and_named_only_when_large():
    batch = Categories(np.repeat([0, 1, 2, 3, -1], [50, 30, 17, 3, 25]), ("a", "b", "new", "rare", "unused"))
    actual = compute_categorical_drift("x", {"a": 100, "b": 80, "gone": 20}, 200, batch, DEFAULT_SETTINGS)
    assert actual.p < 1e-9
    assert (actual.statistic, actual.batch_missing) == pytest.approx((0.2, 0.2))
    assert (actual.new_categories, actual.new_cases, actual.new_names) == (2, 20, ["new"])


def test_a_dense_table_gets_chi_square_and_a_sparse_one_fishers_test():
    dense = np.array([[100, 80, 20], [50, 30, 20]])
    assert compute_homogeneity_p(dense[0], 1, dense[1], 1) == pytest.approx(
        stats.chi2_contingency(dense).pvalue
    )
    for table, alternative in (([[10, 990], [4, 26]], "less"), ([[30, 970], [0, 30]], "greater")):
        expected = min(1, 2 * stats.fisher_exact(table, alternative=alternative).pvalue)
        assert compute_homogeneity_p(np.array(table[0]), 1, np.array(table[1]), 1) == pytest.approx(expected)


@pytest.mark.parametrize("row_count", [30, 200, 1000])
def test_rare_codes_have_nominal_false_positive_rate(row_count):
    rng = np.random.default_rng(0)
    proportions = 1 / np.arange(1, 2001)
    proportions /= proportions.sum()
    p_values = np.array(
        [
            compute_homogeneity_p(
                rng.multinomial(1000, proportions), 1, rng.multinomial(row_count, proportions), 1
            )
            for _ in range(1000)
        ]
    )
    assert 0.02 < (p_values < 0.05).mean() < 0.065
    assert (p_values < 0.001).mean() < 0.005


def test_a_change_among_rare_codes_is_detected():
    rng = np.random.default_rng(0)
    proportions = 1 / np.arange(1, 2001)
    golden, batch = (rng.multinomial(size, proportions / proportions.sum()) for size in (1000, 60))
    one_new_code = batch + 10 * (np.arange(2000) == golden.argmin())
    all_recoded = rng.multinomial(60, (golden == 0) / (golden == 0).sum())
    assert compute_homogeneity_p(golden, 1, one_new_code, 1) < 1e-6
    assert compute_homogeneity_p(golden, 1, all_recoded, 1) < 1e-6


@pytest.mark.parametrize(
    "convert",
    [np.float32, lambda x: x * 88.4 / 88.4, lambda x: np.float32(x) * np.float32(88.4) / np.float32(88.4)],
)
def test_rounding_error_in_the_last_digits_is_no_drift(convert):
    exact = np.random.default_rng(0).choice([-0.7, 0, 0.6, 0.8, 1.1, 1.2, 3.3], 500)
    noisy = convert(exact).astype(float)
    assert (noisy != exact).any()
    for feature in (compute_drift(exact, noisy), compute_drift(noisy, exact)):
        assert (feature.statistic, feature.psi) == (0, 0)
    assert flag_feature(compute_drift(exact, exact * 1.001)).moved


def test_shift_is_flagged_despite_large_offset():
    rng = np.random.default_rng(0)
    assert flag_feature(compute_drift(rng.normal(1e9, 1, 500), rng.normal(1e9 + 0.5, 1, 500))).moved


def test_clustered_rows_have_nominal_false_positive_rate():
    rng = np.random.default_rng(0)
    patient = np.arange(100).repeat(10)
    naive, numeric, categorical, missing = np.zeros((4, 200))
    for run in range(200):
        golden, batch = rng.normal(size=(2, 100))[:, patient] + rng.normal(0, 0.4, (2, 1000))
        golden_values, batch_values = (
            Categories(np.digitize(values, [-0.5, 0.5]), ("a", "b", "c")) for values in (golden, batch)
        )
        counts = dict(zip("abc", np.bincount(golden_values.codes), strict=True))
        effect = compute_design_effect(golden_values, patient)
        categorical[run] = compute_categorical_drift(
            "x", counts, 1000, batch_values, DEFAULT_SETTINGS, effect, patient
        ).p
        golden[rng.random(100)[patient] < 0.3] = batch[rng.random(100)[patient] < 0.3] = np.nan
        actual = compute_drift(golden, batch, compute_design_effect(golden, patient), patient)
        naive[run] = compute_drift(golden, batch).p
        numeric[run] = actual.p
        missing[run] = actual.missing_p
    assert (naive < 0.05).mean() > 0.5
    assert all(0.005 < (p_value < 0.05).mean() < 0.1 for p_value in (numeric, categorical, missing))


def simulate_correlated_features(rng, row_count=1500, feature_count=12):
    sample = rng.normal(size=(row_count, feature_count))
    sample[:, -1] += sample[:, 0]
    sample[:, 1] = sample[:, 1] > 2
    sample[:, 2] = 7
    sample[:, 3] = sample[:, 3].round()
    sample[rng.random(sample.shape) < 0.2] = np.nan
    return sample


@pytest.mark.parametrize("feature_count", [12, 600])
def test_joint_drift_detects_correlation_change_with_unchanged_marginals(feature_count):
    rng = np.random.default_rng(0)
    golden = simulate_correlated_features(rng, feature_count=feature_count)
    batch = golden.copy()
    rng.shuffle(batch[:, 0])
    assert compute_drift(golden[:, 0], batch[:, 0]).statistic == 0
    assert 0.3 < compute_joint_drift(golden, batch).value < 0.7


def test_joint_drift_is_zero_under_monotone_transforms():
    rng = np.random.default_rng(0)
    assert (
        sum(
            compute_joint_drift(
                simulate_correlated_features(rng, 500), np.exp(simulate_correlated_features(rng, 200))
            ).value
            > 0
            for _ in range(100)
        )
        <= 7
    )


def test_joint_drift_is_undefined_without_two_varying_features_or_enough_rows():
    golden = simulate_correlated_features(np.random.default_rng(0))
    for golden_values, batch_values in ((golden, golden[:10]), (golden[:, :1],) * 2, (golden[:, 2:4],) * 2):
        assert compute_joint_drift(golden_values, batch_values).value is None


def test_sampled_rows_are_bounded_spread_out_and_one_for_each_patient():
    row_indices = sample_rows(1_000_000)
    assert (
        len(set(row_indices)) == 2000 and row_indices.max() > 999_000 and 900 < (row_indices % 2).sum() < 1100
    )
    assert sample_rows(7).tolist() == list(range(7))
    patient = np.arange(9000) % 300
    assert sorted(patient[sample_rows(9000, patient)]) == list(range(300))


def test_one_patients_many_rows_are_no_evidence_of_drift():
    rng = np.random.default_rng(0)
    golden = rng.normal(size=500)
    patient_values = rng.normal(0.5, 0.1, 300)
    assert flag_feature(compute_drift(golden, patient_values)).moved
    assert not flag_feature(
        compute_drift(golden, patient_values, compute_design_effect(golden, None), np.zeros(300, int))
    ).moved
    assert compute_design_effect(np.full(6, np.nan), np.arange(6) // 2) == (1, 2)
