import polars as pl
import pytest

from governance import RefusedError, Workspace
from tests.helpers import create_signer, simulate_candidate, simulate_cohort, write_policy


def test_an_edited_policy_counts_only_once_registered_with_a_reason(icu, tmp_path):
    assert icu.register(write_policy(tmp_path), golden=simulate_cohort("golden")).repeated
    stricter = write_policy(tmp_path, floor=0.79)
    assert icu.evaluate("icu", candidate=simulate_candidate(0.78)).decision == "APPROVE"
    with pytest.raises(RefusedError, match="requires a reason"):
        icu.register(stricter)
    change = icu.register(stricter, reason="A new hazard analysis.")
    assert '+when = "candidate.sensitivity < 0.79"' in change.diff.splitlines()
    assert icu.evaluate("icu", candidate=simulate_candidate(0.78, seed=1)).decision == "REJECT"
    assert icu.replay("icu").differences == []


def test_a_pending_change_can_be_withdrawn(reviewed, tmp_path):
    reviewed.register(write_policy(tmp_path, floor=0.1), reason="Looser.")
    assert [item.kind for item in reviewed.status("icu").waiting] == ["policy"]
    reviewed.register(write_policy(tmp_path), reason="On second thoughts.")
    assert reviewed.status("icu").waiting == []
    assert reviewed.evaluate("icu", candidate=simulate_candidate(0.5)).decision == "REJECT"


def test_the_golden_set_is_locked_against_edits_to_its_file(empty, tmp_path):
    simulate_cohort("golden").write_csv(tmp_path / "golden.csv")
    empty.register(write_policy(tmp_path), golden=tmp_path / "golden.csv")
    simulate_cohort("golden").with_columns(label=1 - pl.col("label")).write_csv(tmp_path / "golden.csv")
    assert empty.evaluate("icu", candidate=simulate_candidate()).figures["candidate.sensitivity"].value == 0.8


def test_a_new_golden_set_needs_the_scores_that_regression_rules_use(icu, tmp_path):
    icu.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    policy, new = write_policy(tmp_path), simulate_cohort("new", sensitivity=0.9)
    with pytest.raises(RefusedError, match="--scores v0=FILE --scores v1=FILE"):
        icu.register(policy, golden=new, reason="Recent patients.")
    icu.register(
        policy, golden=new, reason="Recent patients.", scores={"v0": new, "v1": simulate_cohort("new")}
    )
    entry = icu.evaluate("icu", candidate=simulate_cohort("new", seed=2), batch=simulate_cohort("jan"))
    assert (entry.fired, entry.figures["golden.uses"].value) == (["regression"], 1)
    assert entry.figures["candidate_vs_reference.sensitivity"].value == pytest.approx(-0.1)
    assert icu.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1").repeated
    assert icu.replay("icu").differences == []


def test_the_references_scores_cannot_be_swapped_for_worse_ones(icu, tmp_path):
    icu.erase(icu.log.find_last()["evidence"]["candidate"]["sha256"], "Sent by mistake.")
    with pytest.raises(RefusedError, match="already recorded, and the submitted scores differ"):
        icu.register(write_policy(tmp_path), scores={"v0": simulate_candidate(0.5)}, reason="Trying it on.")
    assert icu.evaluate("icu", candidate=simulate_candidate(seed=1)).decision == "CLINICAL REVIEW"
    with pytest.raises(RefusedError, match="was erased"):
        icu.register(write_policy(tmp_path), scores={"v0": simulate_candidate()}, reason="The same file.")
    assert "--scores v0=FILE" in icu.status("icu").evidence_warnings[0]
    new_export = simulate_candidate().reverse()
    icu.register(write_policy(tmp_path), scores={"v0": new_export}, reason="The same scores, exported again.")
    assert not icu.status("icu").evidence_warnings
    assert icu.replay("icu").differences == []
    assert icu.evaluate("icu", candidate=simulate_candidate(0.7)).fired == ["regression"]


def test_a_pending_golden_set_is_not_approved_once_another_version_is_released(reviewed, tmp_path):
    reviewed.register(
        write_policy(tmp_path),
        golden=simulate_cohort("new"),
        scores={"v0": simulate_cohort("new")},
        reason="Recent.",
    )
    reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    with pytest.raises(RefusedError, match="--scores v1=FILE"):
        reviewed.approve_policy("icu", create_signer())


def test_earlier_files_are_still_read_after_a_column_is_renamed(icu, tmp_path):
    icu.evaluate("icu", batch=simulate_cohort("jan").drop("label"))
    icu.register(write_policy(tmp_path, columns='score = "risk"'), reason="The export changed.")
    assert icu.evaluate("icu", candidate=simulate_candidate(0.7).rename({"score": "risk"})).fired == [
        "regression"
    ]
    assert icu.labels("icu", simulate_cohort("jan").select("id", "label"))[0].alarm == "CLEAR"


def test_a_drafted_policy_works_with_its_proposed_limits(tmp_path):
    simulate_cohort("golden").rename({"id": "Encounter ID", "label": "outcome", "score": "risk"}).write_csv(
        file := tmp_path / "a.csv"
    )
    with Workspace.create(tmp_path / "home", sample=file) as workspace:
        policy = workspace.home / "policy.toml"
        workspace.register(policy, golden=file)
        entry = workspace.evaluate("my-model", candidate=file, threshold=0.5)
    assert (entry.decision, entry.figures["candidate.sensitivity"].value) == ("APPROVE", 0.8)
