"""Other task types, and patients with many rows, through the same rules and log."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

from governance import RefusedError
from tests.helpers import simulate_candidate, simulate_cohort, write_policy


def register_task_policy(workspace, directory, task, tables, limit, golden):
    rules = "".join(
        f'[[rules]]\nid = "{scope}"\nwhen = "{scope}.{limit}"\nthen = "{then}"\n'
        for scope, then in (("candidate", "REJECT"), ("field", "ALARM"))
    )
    (directory / "policy.toml").write_text(f'[device]\nid = "d"\ntask = "{task}"\n{tables}\n{rules}')
    workspace.register(directory / "policy.toml", golden=golden)
    return directory / "policy.toml"


def test_a_regression_model_is_evaluated_on_its_error(empty, tmp_path):
    rng = np.random.default_rng(0)
    golden = pl.DataFrame({"id": range(500), "label": rng.normal(10, 3, 500)})
    good, bad = (
        golden.with_columns(score=pl.col("label") + rng.normal(0, noise_scale, 500)) for noise_scale in (1, 3)
    )
    policy = register_task_policy(empty, tmp_path, "regression", "", "mae > 1.5", golden)
    entry = empty.evaluate("d", candidate=good)
    assert entry.decision == "APPROVE"
    assert entry.figures["candidate.mae"].value == pytest.approx(
        metrics.mean_absolute_error(good["label"], good["score"])
    )
    degraded_entry = empty.evaluate("d", candidate=bad, batch=bad.with_columns(pl.col("id") + 500))
    assert (degraded_entry.decision, degraded_entry.alarm) == ("REJECT", "ALARM")
    assert degraded_entry.figures["candidate_vs_released.mae"].low > 0
    assert empty.replay("d").differences == []
    assert empty.simulate(policy, 200, drop=0.3, years=5).metric == "mae"


def test_a_multiclass_model_can_be_evaluated_on_one_class(empty, tmp_path):
    labels = np.array(["mild", "moderate", "severe"] * 200)
    predictions = np.where((labels == "severe") & (np.arange(600) < 300), "mild", labels)
    golden = pl.DataFrame({"id": range(600), "label": labels})
    tables = '[columns]\nclasses = ["mild", "moderate", "severe"]'
    register_task_policy(empty, tmp_path, "multiclass", tables, "sensitivity[class=severe] < 0.8", golden)
    entry = empty.evaluate("d", candidate=golden.with_columns(score=predictions))
    assert (entry.decision, entry.figures["candidate.sensitivity[class=severe]"].value) == ("REJECT", 0.5)
    assert entry.figures["candidate.f1"].value == pytest.approx(
        metrics.f1_score(labels, predictions, average="macro")
    )


def test_per_case_measures_can_arrive_late_and_must_lie_in_their_range(empty, tmp_path):
    golden = pl.DataFrame({"id": range(100)})
    dice = np.random.default_rng(0).beta(8, 2, 100)
    register_task_policy(empty, tmp_path, "per_case", "[measures.dice]\nrange = [0, 1]", "dice < 0.7", golden)
    with pytest.raises(RefusedError, match="dice"):
        empty.evaluate("d", candidate=golden.with_columns(dice=1.2))
    entry = empty.evaluate("d", candidate=golden.with_columns(dice=dice))
    assert (entry.decision, entry.figures["candidate.dice"].value) == ("APPROVE", pytest.approx(dice.mean()))
    scans = golden.with_columns(pl.col("id") + 100)
    assert empty.evaluate("d", batch=scans).alarm == "UNDETERMINED"
    assert empty.labels("d", scans.with_columns(dice=dice / 2))[0].alarm == "ALARM"
    assert empty.replay("d").differences == []


def test_ten_copies_of_each_patient_do_not_narrow_intervals(empty, tmp_path):
    def create_visits(name, copy_count, **options):
        rows = pl.concat([simulate_cohort(name, **options)] * copy_count).rename({"id": "patient"})
        return rows.with_columns(id=pl.col("patient") + "/" + pl.int_range(len(rows)).cast(str))

    empty.register(
        write_policy(tmp_path, columns='patient = "patient"'), golden=create_visits("golden", 10), in_use="v0"
    )
    options = {"period": "2026-01-01/2026-01-31", "correction": True}
    single_entry, repeated_entry = (
        empty.evaluate("icu", batch=create_visits("jan", copy_count, shift=0.05), **options)
        for copy_count in (1, 10)
    )
    widths = [
        item.figures["field.sensitivity"].high - item.figures["field.sensitivity"].low
        for item in (single_entry, repeated_entry)
    ]
    assert widths[1] == pytest.approx(widths[0], rel=0.05)
    assert [item.p for item in repeated_entry.batch.features] == pytest.approx(
        [item.p for item in single_entry.batch.features], abs=0.02
    )


def test_expected_benefit_is_a_figure_that_rules_can_use(icu, tmp_path):
    extra = "[utility]\nfp_cost = 1\ntp_benefit = [{ uniform = [0, 4] }]\n"
    extra += '[[rules]]\nid = "worth"\nwhen = "field.expected_benefit < 0.5"\nthen = "ALARM"'
    icu.register(write_policy(tmp_path, extra=extra), reason="Costs.")
    entry = icu.evaluate("icu", batch=simulate_cohort("jan"))
    assert entry.figures["field.expected_benefit"].value == pytest.approx((160 * 2 - 60) / 600)
    assert entry.fired == ["worth"]


def test_saving_memory_on_large_inputs_changes_no_figure(icu, monkeypatch):
    icu.evaluate("icu", candidate=simulate_candidate(0.85), batch=simulate_cohort("jan"))
    for module in ("metrics.delta_method", "metrics.performance", "evaluation.measurement"):
        monkeypatch.setattr(f"governance.{module}.LARGE_ROW_COUNT", 10)
    replay = icu.replay("icu")
    assert (replay.recomputed, replay.differences) == (2, [])
