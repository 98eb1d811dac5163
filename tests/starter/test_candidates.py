"""The decisions that the shipped starter gives on candidates."""

from statistics import NormalDist

import numpy as np
import polars as pl
import pytest
import tomlkit

from tests.helpers import PASSWORD, create_signer, iter_sepsis_submissions
from tests.starter.helpers import DEVICE, FEATURES, WARDS, evaluate_month, simulate_cases, write_starter

HELD = "CLINICAL REVIEW"


def simulate_golden(positive_count=325, negative_count=3000):
    """Return golden cases without scores: positives first, the wards in rotation."""
    row_count = positive_count + negative_count
    label = (np.arange(row_count) < positive_count).astype(int)
    cases = simulate_cases("golden", row_count).select("id", *FEATURES)
    return cases.with_columns(label=label, ward=np.resize(WARDS, row_count))


def score_cases(golden, sensitivity=0.8, specificity=0.93, seed=0):
    """Return `golden` with binormal scores that have exactly this performance at 0.5.

    Every `seed` is another model that ranks the cases similarly, as a retraining does.
    """
    label = golden["label"].to_numpy()
    normal = NormalDist()
    difficulty = np.random.default_rng(0).normal(size=len(label))
    difficulty += np.random.default_rng([1, seed]).normal(0, 0.2, len(label))
    logit = np.empty(len(label))
    for value, mean in ((1, normal.inv_cdf(sensitivity)), (0, -normal.inv_cdf(specificity))):
        ranks = difficulty[label == value].argsort().argsort()
        logit[label == value] = [mean + normal.inv_cdf((rank + 0.5) / len(ranks)) for rank in ranks]
    return golden.with_columns(score=1 / (1 + np.exp(-logit)))


@pytest.fixture
def register(empty, tmp_path):
    def register_golden(golden, in_use=None, **policy_options):
        empty.register(write_starter(tmp_path, **policy_options), golden=golden, in_use=in_use)
        return golden

    return register_golden


@pytest.fixture
def submit(empty):
    yield lambda candidate, **options: empty.evaluate(DEVICE, candidate=candidate, **options)
    assert empty.replay(DEVICE).differences == []


@pytest.mark.parametrize("subgroups", [(), ("ward",)])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (100, 0), (8, -4)])
def test_good_versions_are_approved_whatever_their_score_scale(register, submit, scale, offset, subgroups):
    golden = register(simulate_golden(), subgroups=subgroups)
    for seed in range(2):
        candidate = score_cases(golden, seed=seed).with_columns(pl.col("score") * scale + offset)
        assert submit(candidate, threshold=0.5 * scale + offset).decision == "APPROVE"


def test_a_year_of_equivalent_retrainings_is_approved(register, submit):
    golden = register(score_cases(simulate_golden()), in_use="v1")
    changes = np.random.default_rng(0).uniform(-0.012, 0.012, (12, 2))
    candidates = [
        score_cases(golden, 0.8 + sensitivity_change, 0.93 + specificity_change, seed)
        for seed, (sensitivity_change, specificity_change) in enumerate(changes, 1)
    ]
    assert {submit(candidate).decision for candidate in candidates} == {"APPROVE"}


def test_a_large_specificity_loss_is_held(register, submit):
    golden = register(score_cases(simulate_golden()), in_use="v1")
    entry = submit(score_cases(golden, specificity=0.63))
    assert entry.decision == HELD
    assert {"specificity-vs-reference", "specificity-vs-released"} <= set(entry.fired)


@pytest.mark.parametrize(("step", "approved_count"), [(0.0375, 0), (0.02, 1)])
def test_specificity_losses_cannot_add_up_in_steps(register, submit, step, approved_count):
    golden = register(score_cases(simulate_golden()), in_use="v1")
    decisions = [
        submit(score_cases(golden, specificity=0.93 - step * step_count)).decision
        for step_count in range(1, 9)
    ]
    assert decisions == ["APPROVE"] * approved_count + [HELD] * (8 - approved_count)


@pytest.mark.parametrize("in_use", [None, "v1"])
def test_missing_all_65_positives_of_one_ward_is_held(register, submit, in_use):
    golden = simulate_golden(650, 3000).with_columns(ward=np.resize(list("abcdefghij"), 3650))
    register(score_cases(golden), in_use)
    score = pl.when(ward="a").then(pl.col("score") / 2).otherwise("score")
    entry = submit(score_cases(golden, 0.9).with_columns(score=score))
    figure = entry.figures["candidate.sensitivity.worst"]
    assert (figure.value, figure.n, entry.decision) == (0, 65, HELD)
    assert "subgroup-sensitivity" in entry.fired


def test_a_loss_against_the_released_version_is_held_though_the_reference_is_matched(register, submit):
    golden = register(score_cases(simulate_golden(), 0.78), in_use="v1")
    assert submit(score_cases(golden, 0.94)).decision == "APPROVE"
    entry = submit(score_cases(golden, 0.78, seed=1))
    assert entry.decision == HELD and "sensitivity-vs-released" in entry.fired
    assert not [rule_id for rule_id in entry.fired if rule_id.endswith("reference")]


def test_a_worse_ranking_with_the_same_predictions_is_held(register, submit):
    golden = register(score_cases(simulate_golden()), in_use="v1")
    is_missed = (pl.col("label") == 1) & (pl.col("score") < 0.5)
    entry = submit(golden.with_columns(score=pl.when(is_missed).then(0.001).otherwise("score")))
    assert entry.decision == HELD and "roc-auc-vs-released" in entry.fired


DISTORTIONS = {
    "cubed": lambda risk, threshold: risk**3,
    "square root": lambda risk, threshold: risk**0.5,
    "halved": lambda risk, threshold: risk / 2,
    "compressed at the threshold": lambda risk, threshold: threshold + (risk - threshold) / 100,
    "compressed at 0.5": lambda risk, threshold: 0.5 + (risk - threshold) / 100,
    "overconfident": lambda risk, threshold: risk**3 / (risk**3 + (1 - risk) ** 3),
    "percent": lambda risk, threshold: 100 * risk,
}


@pytest.mark.parametrize("prevalence", [0.01, 0.1, 0.5])
def test_miscalibrated_scores_are_held(register, submit, prevalence):
    golden = simulate_cases("golden", int(200 / prevalence), prevalence=prevalence).drop("score")
    # With these class means, the likelihood ratio of `evidence` is exp(2 * evidence).
    evidence = np.random.default_rng(0).normal(2 * golden["label"].to_numpy() - 1)
    risk = 1 / (1 + np.exp(-2 * evidence) * (1 - prevalence) / prevalence)
    register(golden, subgroups=())
    assert submit(golden.with_columns(score=risk), threshold=prevalence).decision == "APPROVE"
    for name, distort in DISTORTIONS.items():
        candidate = golden.with_columns(score=distort(risk, prevalence))
        entry = submit(candidate, threshold=distort(prevalence, prevalence))
        unmet_rule_ids = [rule.id for rule in entry.rules if rule.state in ("fired", "undetermined")]
        unmet_rule_ids = [rule_id for rule_id in unmet_rule_ids if not rule_id.startswith("brier")]
        assert (entry.decision, unmet_rule_ids) == (
            HELD,
            ["calibration-vs-reference", "calibration-vs-released"],
        ), name


def test_miscalibrated_scores_are_held_against_an_uncalibrated_reference(register, submit):
    golden = register(score_cases(simulate_golden()), in_use="v1")
    entry = submit(golden.with_columns(score=0.5 + pl.col("score") / 2), threshold=0.75)
    assert (entry.decision, entry.fired) == (HELD, ["brier-vs-reference", "brier-vs-released"])


@pytest.mark.parametrize("cause", ["alarm", "rejection"])
def test_rounded_or_recalibrated_scores_are_no_new_model(empty, register, submit, cause):
    golden = register(score_cases(simulate_golden()), in_use="v1" if cause == "alarm" else None)
    if cause == "alarm":
        evaluate_month(empty, 0, simulate_cases("january", sensitivity=0.3))
    else:
        submit(golden, version="v1", threshold=0.8)
    score = pl.col("score")
    recalibrated = 1 / (1 + (1 / score - 1) ** 1.1)
    for transformed in (score.round(2), recalibrated, recalibrated.round(3)):
        entry = submit(golden.with_columns(score=transformed))
        assert entry.decision == HELD and "v1" in entry.holds[0]
    assert submit(score_cases(golden, seed=1)).decision == "APPROVE"


def test_rejected_constant_scores_hold_no_other_model(register, submit):
    golden = register(simulate_golden())
    assert submit(golden.with_columns(score=1.0)).decision == "REJECT"
    assert submit(score_cases(golden)).decision == "APPROVE"


def test_flagging_all_cases_is_rejected(register, submit):
    golden = register(simulate_golden())
    assert submit(score_cases(golden), threshold=0).decision == "REJECT"
    assert submit(golden.with_columns(score=1.0)).decision == "REJECT"


@pytest.mark.parametrize(("noise", "flipped_fraction"), [(0, 0), (0.2, 0), (0, 0.02)])
def test_scores_that_copy_the_labels_are_held(register, submit, noise, flipped_fraction):
    golden = register(simulate_golden())
    rng = np.random.default_rng(0)
    score = golden["label"].to_numpy() ^ (rng.random(len(golden)) < flipped_fraction)
    entry = submit(golden.with_columns(score=rng.normal(score, noise).clip(0, 1)))
    assert entry.decision == HELD and "leaked-predictions" in entry.fired


def test_20_of_30_positives_do_not_show_that_the_floor_is_met(register, submit):
    entry = submit(score_cases(register(simulate_golden(30, 300), subgroups=()), 20 / 30))
    assert entry.figures["candidate.sensitivity"].value == pytest.approx(20 / 30)
    assert (entry.decision, entry.fired) == (HELD, ["floor-interval"])


def test_the_ninth_candidate_on_40_positives_is_held(register, submit):
    golden = register(simulate_golden(40, 400), subgroups=())
    entries = [submit(score_cases(golden, 0.875, seed=seed)) for seed in range(9)]
    assert entries[0].decision == "APPROVE"
    assert (entries[8].decision, entries[8].fired) == (HELD, ["golden-reuse"])
    assert entries[8].figures["golden.uses_per_case"].value == 9 / 40


def test_golden_set_reuse_counts_patients_and_not_rows(register, submit):
    golden = simulate_golden(400, 2000).with_columns(patient=pl.int_range(2400) // 10)
    entry = submit(score_cases(register(golden, subgroups=(), columns='patient = "patient"')))
    assert entry.figures["golden.uses_per_case"].value == 1 / 40


@pytest.mark.parametrize("decimals", [None, 4])
def test_rejected_scores_at_a_tuned_threshold_are_held(register, submit, decimals):
    candidate = score_cases(register(simulate_golden()))
    assert submit(candidate, version="v1", threshold=0.8).decision == "REJECT"
    if decimals:
        candidate = candidate.with_columns(pl.col("score").round(decimals))
    entry = submit(candidate.reverse(), version="v2", threshold=0.5)
    assert (entry.decision, entry.fired) == (HELD, [])
    assert "rejected as v1" in entry.holds[0]
    assert submit(score_cases(candidate, seed=1), version="v3").decision == "APPROVE"


def test_rejecting_another_threshold_leaves_the_released_version_released(empty, register, submit):
    candidate = score_cases(register(simulate_golden()))
    submit(candidate, version="v1")
    assert submit(candidate, version="v2", threshold=0.8).decision == "REJECT"
    assert submit(candidate, version="v1", retest="Annual check.").decision == "APPROVE"
    assert empty.gate(DEVICE, "v1")


@pytest.mark.parametrize("threshold", [0.5, 0.49])
def test_the_version_under_an_alarm_is_held_under_a_new_name(empty, register, submit, threshold):
    golden = register(score_cases(simulate_golden()), in_use="v1")
    assert evaluate_month(empty, 0, simulate_cases("january", sensitivity=0.3)).alarm == "ALARM"
    entry = submit(golden, version="v2", threshold=threshold)
    assert entry.decision == HELD and "scores of v1" in entry.holds[0]
    empty.accounts.add("reviewer", PASSWORD, roles=["reviewer"])
    empty.acknowledge(DEVICE, create_signer())
    assert submit(golden, version="v3", threshold=threshold).decision == HELD
    assert submit(score_cases(golden, seed=1), version="v4").decision == "APPROVE"


def test_a_renamed_version_is_held_by_the_alarm_that_its_own_submission_raises(register, submit):
    golden = register(score_cases(simulate_golden()), in_use="v1")
    batch = simulate_cases("january", sensitivity=0.3)
    entry = submit(golden, version="v2", batch=batch, period="2024-01-01/2024-01-31")
    assert (entry.alarm, entry.decision) == ("ALARM", HELD)


def register_sepsis_starter(workspace, shared, directory):
    case_directory = shared / "cases/sepsis"
    policy = tomlkit.parse(write_starter(directory).read_text())
    policy["device"]["deployment"] = "on_release"
    policy["columns"] = tomlkit.parse((case_directory / "policy.toml").read_text())["columns"]
    (path := directory / "sepsis.toml").write_text(policy.as_string())
    workspace.register(path, golden=case_directory / "golden.csv")


def test_the_first_two_sepsis_batches_are_clear(shared, empty, tmp_path):
    register_sepsis_starter(empty, shared, tmp_path)
    submissions = list(iter_sepsis_submissions(shared))[:3]
    alarms = [empty.evaluate(**(options | {"device": DEVICE})).alarm for options in submissions]
    assert alarms == [None, "CLEAR", "CLEAR"]


def test_the_sepsis_versions_get_their_expected_decisions(shared, empty, tmp_path):
    register_sepsis_starter(empty, shared, tmp_path)
    decisions = [
        empty.evaluate(DEVICE, **{key: options[key] for key in ("candidate", "threshold")}).decision
        for options in iter_sepsis_submissions(shared)
        if "candidate" in options
    ]
    assert decisions == [*["APPROVE"] * 4, HELD, "REJECT"]
