"""Replay, erasure, backtests, simulations and comparisons."""

import pytest
from scipy.stats import binom

from governance import RefusedError
from governance.errors import NotAllowedError
from governance.metrics.performance import Performance
from tests.helpers import PASSWORD, simulate_candidate, simulate_cohort, write_policy


def test_replay_reports_a_figure_and_a_decision_that_the_evidence_does_not_give(icu, monkeypatch):
    compute_figures = Performance.figures.fget

    def compute_inflated_figures(self):
        return compute_figures(self) | {
            "sensitivity": compute_figures(self)["sensitivity"].model_copy(update={"value": 0.99})
        }

    with monkeypatch.context() as patch:
        patch.setattr(Performance, "figures", property(compute_inflated_figures))
        assert icu.evaluate("icu", batch=simulate_cohort("jan", sensitivity=0.5)).alarm == "CLEAR"
    actual = [finding.what for finding in icu.replay("icu").differences]
    assert "alarm was recorded as CLEAR, but recomputed as ALARM" in actual
    assert "field.sensitivity (value) was recorded as 0.99, but recomputed as 0.5" in actual


def test_erasing_a_batch_leaves_no_trace_of_it_and_a_log_that_verifies(icu):
    entry = icu.evaluate("icu", batch=simulate_cohort("forget-me").drop("label").with_columns(label=None))
    labels_entry = icu.labels("icu", simulate_cohort("forget-me").select("id", "label"))[0]
    for file in labels_entry.evidence.values():
        icu.erase(file.sha256[:12], "A patient asked.")
    assert not [path for path in icu.home.rglob("*") if path.is_file() and b"forget-me" in path.read_bytes()]
    icu.audit.verify()
    replay = icu.replay("icu")
    assert (replay.recomputed, replay.differences) == (1, [])
    assert [finding.seq for finding in replay.not_recomputed] == [entry.seq, labels_entry.seq]


def test_evidence_missing_without_an_erasure_is_a_difference(icu):
    icu.store.get_path(icu.evaluate("icu", batch=simulate_cohort("jan")).evidence["batch"].sha256).unlink()
    assert [finding.iteration for finding in icu.replay("icu").differences] == [1]


def test_erasing_the_references_scores_holds_candidates_instead_of_dropping_the_rule(reviewed):
    scores = reviewed.log.find_last(kind="iteration")["evidence"]["candidate"]["sha256"]
    with pytest.raises(NotAllowedError, match="admin"):
        reviewed.erase(scores, "A patient asked.")
    reviewed.login("reviewer", PASSWORD).erase(scores, "A patient asked.")
    assert reviewed.evaluate("icu", candidate=simulate_candidate(seed=1)).decision == "CLINICAL REVIEW"
    assert reviewed.replay("icu").differences == []


def read_workspace_files(workspace):
    return {path: path.read_bytes() for path in workspace.home.rglob("*") if path.is_file()}


def test_a_backtest_names_what_a_draft_would_have_changed_and_changes_nothing(icu, tmp_path):
    icu.evaluate("icu", candidate=simulate_candidate(0.77), batch=simulate_cohort("jan"))
    expected_files = read_workspace_files(icu)
    extra = '[[rules]]\nid = "f1"\nwhen = "field.f1[site=north] < 0.9"\nthen = "ALARM"'
    result = icu.backtest(write_policy(tmp_path, floor=0.79, extra=extra))
    (change,) = result.changes
    assert (result.judged, change.iteration, change.draft_decision, change.draft_alarm) == (
        2,
        1,
        "REJECT",
        "ALARM",
    )
    assert icu.backtest(write_policy(tmp_path)).changes == []
    assert read_workspace_files(icu) == expected_files


def test_simulated_rates_agree_with_the_binomial_and_change_nothing(icu, tmp_path):
    policy, expected_files = write_policy(tmp_path), read_workspace_files(icu)
    policy.write_text(policy.read_text().replace("field.sensitivity < 0.65", "field.sensitivity < 0.7501"))
    result = icu.simulate(policy, 300, years=100)
    rates = {rule.id: rule for rule in result.rules}

    def compute_fire_probability(sensitivity):
        return sum(binom.pmf(n, 300, 1 / 3) * binom.cdf(0.7501 * n, n, sensitivity) for n in range(50, 150))

    assert rates["field-floor"].fires == pytest.approx(compute_fire_probability(0.8), abs=0.03)
    assert rates["field-floor"].at_once == pytest.approx(compute_fire_probability(0.7), abs=0.1)
    assert (rates["regression"].fires, rates["regression"].at_once > 0.9) == (0, True)
    assert rates["drift"].fires < 0.1 and 0 < result.drift_limits["drift.model_score"] < 0.25
    assert read_workspace_files(icu) == expected_files
    with pytest.raises(RefusedError, match=r"allow a drop in sensitivity of 0 to 0.8"):
        icu.simulate(policy, 300, drop=0.9)


def test_a_comparison_decides_nothing_but_counts_as_uses_of_the_golden_set(icu):
    models = {"forest": simulate_candidate(0.9), "linear": simulate_candidate(0.7)}
    entry = icu.compare("icu", models)
    assert [model.name for model in entry.models] == ["v0 (released)", "forest", "linear"]
    assert [model.differences["sensitivity"].value for model in entry.models[1:]] == pytest.approx(
        [0.1, -0.1]
    )
    assert icu.compare("icu", models).seq == entry.seq
    assert (icu.status("icu").iterations, icu.status("icu").released) == (1, "v0")
    assert icu.evaluate("icu", candidate=models["forest"]).figures["golden.uses"].value == 4
