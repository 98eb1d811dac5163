"""Corrections, retests, resubmitted versions and new golden sets preserve alarms and gate results."""

import json

import polars as pl
import pytest

from governance import RefusedError
from tests.helpers import create_signer, simulate_candidate, simulate_cohort, write_policy

JAN, FEB, MAR = "2026-01-01/2026-01-31", "2026-02-01/2026-02-28", "2026-03-01/2026-03-31"


@pytest.fixture(autouse=True)
def assert_replay_matches(empty):
    yield
    assert empty.replay("icu").differences == []


@pytest.mark.parametrize("resubmission_options", [{"correction": True}, {"retest": "Once more."}])
def test_a_resubmitted_batch_keeps_its_scoring_version(icu, resubmission_options):
    january = simulate_cohort("jan", sensitivity=0.5)
    icu.evaluate("icu", batch=january, period=JAN)
    icu.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1", threshold=0.1)
    resubmitted = icu.evaluate(
        "icu",
        batch=january.reverse() if "correction" in resubmission_options else january,
        period=JAN,
        **resubmission_options,
    )
    assert (resubmitted.scored_by, resubmitted.alarm, resubmitted.corrects) == ("v0", "ALARM", [1])


def test_a_retest_supersedes_only_its_own_batch(icu):
    icu.evaluate("icu", batch=simulate_cohort("jan"), period=JAN)
    with pytest.raises(RefusedError, match="overlaps"):
        icu.evaluate("icu", batch=simulate_cohort("other"), period=JAN, retest="Once more.")


def test_a_mistyped_future_period_hides_no_drift_and_can_be_corrected(icu):
    icu.evaluate("icu", batch=simulate_cohort("jan"), period="2962-01-01/2962-01-31")
    icu.evaluate("icu", batch=simulate_cohort("feb", shift=1).drop("label"), period=FEB)
    assert icu.evaluate("icu", candidate=simulate_candidate(seed=1)).decision == "CONDITIONAL APPROVAL"
    assert icu.evaluate("icu", batch=simulate_cohort("jan"), period=JAN, correction=True).corrects == [1]
    status = icu.status("icu")
    assert (status.alarm, str(status.data_through), str(status.known_through)) == (
        "UNDETERMINED",
        "2026-02-28",
        "2026-01-31",
    )


def test_a_correction_can_be_reverted(icu):
    first, second = ({"batch": simulate_cohort(name), "period": JAN, "correction": True} for name in "ab")
    assert [icu.evaluate("icu", **submission).iteration for submission in (first, second, first, first)] == [
        1,
        2,
        3,
        3,
    ]


def test_outlier_times_do_not_change_the_latest_batch_and_no_exact_time_is_logged(empty, tmp_path):
    empty.register(
        write_policy(tmp_path, columns='time = "at"'), golden=simulate_cohort("golden"), in_use="v0"
    )

    def create_timed_cohort(name, outlier_time, typical_time, **options):
        return simulate_cohort(name, **options).with_columns(
            at=pl.Series([outlier_time] + [typical_time] * 599)
        )

    empty.evaluate("icu", batch=create_timed_cohort("jan", "2026-01-02 07:41", "2026-01-20 07:41"))
    february = empty.evaluate(
        "icu", batch=create_timed_cohort("feb", "2025-12-01 07:41", "2026-02-20 07:41", shift=1)
    )
    assert empty.evaluate("icu", candidate=simulate_candidate(seed=1)).latest_batch == february.iteration
    assert "07:41" not in json.dumps([entry["period"] for entry in empty.log.find(kind="iteration")])
    corrected_batch = create_timed_cohort("feb", "2026-02-01 07:41", "2026-02-20 07:41")
    assert empty.evaluate("icu", batch=corrected_batch, correction=True).corrects == [february.iteration]


def test_deployments_recorded_out_of_order_are_all_stored(empty, tmp_path):
    empty.register(write_policy(tmp_path, deployment="recorded"), golden=simulate_cohort("golden"))
    for seed in (1, 2):
        empty.evaluate("icu", candidate=simulate_candidate(seed=seed), version=f"v{seed}")
    for version, day in (("v1", "2026-01-01"), ("v1", "2026-03-01"), ("v2", "2026-02-01")):
        assert not empty.deployed("icu", version, day).repeated
    assert empty.deployed("icu", "v2", "2026-02-01").repeated and empty.deployed("icu", "v1").repeated
    assert empty.evaluate("icu", batch=simulate_cohort("mar"), period=MAR).scored_by == "v1"


def test_a_version_deployed_on_release_stays_deployed_after_the_deployment_mode_changes(empty, tmp_path):
    empty.register(write_policy(tmp_path), golden=simulate_cohort("golden"), in_use="v0")
    empty.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    empty.register(write_policy(tmp_path, deployment="recorded"), reason="Deployments now lag.")
    assert empty.evaluate("icu", batch=simulate_cohort("now")).scored_by == "v1"


def test_a_release_during_a_suspension_is_deployed_only_on_resumption(reviewed):
    reviewed.suspend("icu", create_signer())
    reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    assert reviewed.evaluate("icu", batch=simulate_cohort("jan")).scored_by == "v0"
    reviewed.resume("icu", create_signer())
    assert reviewed.status("icu").deployed == "v1"


def test_resubmitting_an_earlier_version_with_a_batch_does_not_replace_a_later_one(icu):
    icu.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    icu.evaluate("icu", candidate=simulate_candidate(0.7), version="held")
    for version, seed, period in (("v0", 0, JAN), ("v1", 1, FEB)):
        icu.evaluate(
            "icu",
            candidate=simulate_candidate(seed=seed),
            version=version,
            batch=simulate_cohort(period),
            period=period,
        )
    assert (icu.status("icu").released, icu.status("icu").held) == ("v1", ["held"])


def test_another_threshold_does_not_undo_training_on_golden_cases(icu):
    icu.evaluate("icu", candidate=simulate_candidate(seed=1), training=simulate_cohort("golden").head(1))
    assert icu.evaluate("icu", candidate=simulate_candidate(seed=1), threshold=0.4).fired == [
        "training-overlap"
    ]


def test_a_rollback_persists_after_removing_one_patient_from_the_golden_set(reviewed, tmp_path):
    reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    reviewed.roll_back("icu", "v0", create_signer())
    reduced_files = {"golden": simulate_cohort("golden")[1:], "scores": {"v0": simulate_candidate()[1:]}}
    reviewed.register(write_policy(tmp_path), **reduced_files, reason="A patient withdrew.")
    reviewed.approve_policy("icu", create_signer())
    assert "rolled back as v1" in reviewed.evaluate("icu", candidate=simulate_candidate(seed=1)[1:]).holds[0]
    assert reviewed.evaluate("icu", candidate=simulate_candidate(seed=2)[1:]).decision == "APPROVE"


def test_a_version_rolled_back_after_a_new_golden_set_is_identified_by_its_new_scores(reviewed, tmp_path):
    reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    scores = {"v0": simulate_cohort("new"), "v1": simulate_cohort("new", seed=1)}
    reviewed.register(
        write_policy(tmp_path), golden=simulate_cohort("new"), scores=scores, reason="Recent patients."
    )
    with pytest.raises(RefusedError, match="would drop the new golden set"):
        reviewed.register(write_policy(tmp_path, floor=0.66), reason="Stricter.")
    reviewed.approve_policy("icu", create_signer())
    reviewed.roll_back("icu", "v0", create_signer())
    for name in ("v1", "renamed"):
        assert reviewed.evaluate("icu", candidate=scores["v1"], version=name).decision == "CLINICAL REVIEW"


def test_a_new_golden_set_does_not_reopen_the_gate_for_a_released_version_that_is_held(icu, tmp_path):
    extra = '[[rules]]\nid = "high"\nwhen = "candidate.sensitivity < 0.9"\nthen = "CLINICAL REVIEW"'
    icu.register(policy := write_policy(tmp_path, extra=extra), reason="Stricter.")
    icu.evaluate("icu", candidate=simulate_candidate(), version="v0", retest="Under the new rule.")
    icu.register(
        policy,
        golden=simulate_cohort("new"),
        scores={"v0": simulate_cohort("new")},
        reason="Recent patients.",
    )
    assert not icu.gate("icu", "v0")


def test_rolling_back_to_the_same_scores_under_their_first_name_can_be_deployed(reviewed):
    reviewed.evaluate("icu", candidate=simulate_candidate(), version="v0.1")
    reviewed.roll_back("icu", "v0", create_signer())
    assert reviewed.deployed("icu", "v0").version == "v0"


def test_an_erased_file_of_labels_does_not_stop_later_ones(icu):
    cases = simulate_cohort("jan", sensitivity=0.5)
    icu.evaluate("icu", batch=cases.drop("label"))
    erased_sha256 = icu.labels("icu", cases.head(30))[0].evidence["labels"].sha256
    icu.erase(erased_sha256, "A patient asked.")
    (entry,) = icu.labels("icu", cases[30:])
    assert (entry.alarm, entry.lost, entry.batch.summary.labelled) == ("ALARM", [erased_sha256], 570)


def test_an_invalid_figure_name_is_not_logged(icu):
    with pytest.raises(RefusedError, match="MRN-4471902"):
        icu.evaluate("icu", figures={"MRN-4471902": 0.7})
    assert "4471902" not in json.dumps(icu.log.find_last())
