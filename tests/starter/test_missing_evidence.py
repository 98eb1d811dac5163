"""Missing labels, scores and subgroup values never clear a batch, under the starter or any other policy."""

import json

import numpy as np
import polars as pl
import pytest

from tests.helpers import simulate_cohort, write_policy
from tests.starter.helpers import (
    DEVICE,
    evaluate_month,
    get_rule,
    register_starter,
    simulate_cases,
    write_starter,
)

IS_MISS = (pl.col("label") == 1) & (pl.col("score") < 0.5)
IS_EAST = pl.col("ward") == "east"


@pytest.fixture
def workspace(empty, tmp_path):
    register_starter(empty, tmp_path)
    return empty


def clear_cells(cases, column, condition):
    return cases.with_columns(pl.when(condition).then(None).otherwise(pl.col(column)).alias(column))


def select_at_random(cases, proportion, seed=0):
    return pl.Series(np.random.default_rng(seed).random(len(cases)) < proportion)


@pytest.mark.parametrize("column", ["label", "score"])
def test_hidden_misses_never_clear(workspace, column):
    for month in range(3):
        cases = simulate_cases(f"m{month}", sensitivity=0.35)
        entry = evaluate_month(
            workspace, month, clear_cells(cases, column, IS_MISS & select_at_random(cases, 0.87))
        )
        assert entry.figures["field.sensitivity"].value > 0.7
        assert entry.alarm == "UNDETERMINED"
        assert "counted unfavourably" in get_rule(entry, "field-sensitivity").why


@pytest.mark.parametrize("seed", range(12))
def test_hiding_the_misses_of_a_failing_batch_never_clears(empty, tmp_path, seed):
    rng = np.random.default_rng(seed)
    prevalence = rng.uniform(0.04, 0.15)
    row_count = int(rng.integers(1500, 4000))
    register_starter(empty, tmp_path, simulate_cases(f"golden-{seed}", 5000, prevalence=prevalence))
    healthy_count = seed % 3
    for month in range(healthy_count):
        evaluate_month(empty, month, simulate_cases(f"{seed}-{month}", row_count, prevalence=prevalence))
    fault = {"ward_sensitivity": {"east": 0.02}} if seed % 2 else {"sensitivity": rng.uniform(0.1, 0.4)}
    cases = simulate_cases(f"failing-{seed}", row_count, prevalence=prevalence, **fault)
    is_hidden = IS_MISS & select_at_random(cases, rng.uniform(0.8, 1), seed) & (IS_EAST | (seed % 2 == 0))
    for column in ("label", "score", "ward"):
        for noise_proportion in (0, 0.03):
            batch = clear_cells(
                cases, column, is_hidden | select_at_random(cases, noise_proportion, seed + 100)
            )
            period = f"2024-0{healthy_count + 1}-01/2024-0{healthy_count + 1}-28"
            assert empty.evaluate(DEVICE, batch=batch, period=period, correction=True).alarm != "CLEAR"


def test_hidden_misses_never_clear_at_a_prevalence_above_the_golden_sets(workspace):
    cases = simulate_cases("outbreak", prevalence=0.2, sensitivity=0.5)
    entry = evaluate_month(workspace, 0, clear_cells(cases, "label", IS_MISS & select_at_random(cases, 0.75)))
    assert entry.figures["field.sensitivity"].value > 0.75 and entry.alarm == "UNDETERMINED"


def test_a_few_missing_labels_do_not_block_a_site_with_a_lower_prevalence(workspace):
    cases = simulate_cases("low-prevalence", 4000, prevalence=0.04)
    assert (
        evaluate_month(workspace, 0, clear_cells(cases, "label", select_at_random(cases, 0.02))).alarm
        == "CLEAR"
    )


def test_unreviewed_cases_exported_as_negative_are_undetermined_and_have_no_later_effect(workspace):
    cases = simulate_cases("unreviewed", sensitivity=0.6)
    entry = evaluate_month(
        workspace, 0, cases.with_columns(label=pl.when(IS_MISS).then(0).otherwise("label"))
    )
    assert entry.alarm == "UNDETERMINED" and "unreviewed" in get_rule(entry, "field-sensitivity").why
    assert evaluate_month(workspace, 1, simulate_cases("second")).alarm == "CLEAR"


def test_a_small_fully_scored_batch_is_clear_on_the_pooled_evidence(workspace):
    workspace.evaluate(DEVICE, batch=simulate_cases("first", 600), period="2024-01-01/2024-01-30")
    assert (
        workspace.evaluate(DEVICE, batch=simulate_cases("day", 20), period="2024-01-31/2024-01-31").alarm
        == "CLEAR"
    )


def test_misses_hidden_in_small_batches_are_detected_in_the_window(workspace):
    for month in range(12):
        cases = simulate_cases(f"m{month}", 150, sensitivity=0.35)
        assert evaluate_month(workspace, month, clear_cells(cases, "label", IS_MISS)).alarm == "UNDETERMINED"


def test_labels_missing_at_random_do_not_keep_a_healthy_batch_from_clearing(workspace):
    for month in range(3):
        cases = simulate_cases(f"m{month}")
        batch = clear_cells(cases, "label", select_at_random(cases, 0.1, month))
        assert evaluate_month(workspace, month, batch).alarm == "CLEAR"


@pytest.mark.parametrize(
    ("column", "condition"),
    [("ward", True), ("ward", IS_EAST), ("label", IS_EAST & (pl.col("heart_rate") > 0))],
)
def test_a_subgroup_without_values_or_labels_is_undetermined(workspace, column, condition):
    evaluate_month(workspace, 0, simulate_cases("first"))
    cases = simulate_cases("second").filter(~IS_EAST | (pl.int_range(pl.len()) % 4 > 0))
    entry = evaluate_month(workspace, 1, clear_cells(cases, column, condition))
    assert get_rule(entry, "field-sensitivity").state == "passed"
    assert (entry.alarm, get_rule(entry, "field-subgroups").state) == ("UNDETERMINED", "undetermined")


def test_a_ward_that_sends_no_cases_is_not_missing_evidence(workspace):
    assert evaluate_month(workspace, 0, simulate_cases("first").filter(~IS_EAST)).alarm == "CLEAR"


def test_unscored_cases_raise_an_alarm_that_names_them(workspace):
    cases = simulate_cases("first")
    batch = clear_cells(cases, "score", select_at_random(cases, 0.18))
    entry = evaluate_month(workspace, 0, batch)
    assert entry.figures["field.unscored_rate"].value == pytest.approx(
        batch["score"].null_count() / len(batch)
    )
    assert entry.fired == ["unscored"] and get_rule(entry, "unscored").why.startswith("Unscored rate")


def test_labelling_only_the_alerts_is_undetermined_and_has_no_later_effect(workspace):
    entry = evaluate_month(
        workspace, 0, clear_cells(simulate_cases("alerts"), "label", pl.col("score") < 0.5)
    )
    assert (entry.figures["field.specificity"].value, entry.alarm) == (0, "UNDETERMINED")
    for month in range(1, 4):
        entry = evaluate_month(workspace, month, simulate_cases(f"m{month}"))
        assert (entry.alarm, get_rule(entry, "field-sensitivity").pooled.batch_count) == ("CLEAR", month)


def test_late_labels_complete_a_batch_for_later_windows(workspace):
    first = simulate_cases("first")
    assert evaluate_month(workspace, 0, first.drop("label")).alarm == "UNDETERMINED"
    assert workspace.labels(DEVICE, first.select("id", "label"))[0].alarm == "CLEAR"
    entry = evaluate_month(workspace, 1, simulate_cases("second"))
    assert get_rule(entry, "field-sensitivity").pooled.batch_count == 2
    assert workspace.replay(DEVICE).differences == []


def format_rule(rule_id, when):
    return f'[[rules]]\nid = "{rule_id}"\nwhen = "{when}"\nthen = "ALARM"\n'


@pytest.fixture
def per_batch_device(empty, tmp_path):
    """Return a workspace whose policy evaluates each batch separately."""
    rules = {
        "specificity": "field.specificity < 0.5",
        "ppv": "field.ppv < 0.3",
        "worst": "field.sensitivity.worst < 0.6",
        "gap": "field.sensitivity.gap > 0.3",
        "loss": "field_vs_released.sensitivity < -0.15",
    }
    extra = "".join(format_rule(*rule) for rule in rules.items())
    empty.register(
        write_policy(tmp_path, extra=extra), golden=simulate_cohort("golden", rows=3000), in_use="v0"
    )
    return empty


def evaluate_rule_states(workspace, batch):
    return {
        rule.id: rule.state for rule in workspace.evaluate("icu", batch=batch).rules if rule.then == "ALARM"
    }


@pytest.mark.parametrize("column", ["label", "score"])
def test_hidden_misses_keep_per_batch_rules_from_passing(per_batch_device, column):
    cases = simulate_cohort("failing", rows=3000, sensitivity=0.55)
    batch = clear_cells(cases, column, IS_MISS & select_at_random(cases, 0.8))
    states = evaluate_rule_states(per_batch_device, batch)
    assert [states[name] for name in ("field-floor", "worst", "loss")] == ["undetermined"] * 3


def test_with_only_alerts_labelled_only_ppv_is_determined(per_batch_device):
    states = evaluate_rule_states(
        per_batch_device, clear_cells(simulate_cohort("alerts"), "label", pl.col("score") < 0.5)
    )
    assert states.pop("ppv") == "passed" and set(states.values()) == {"undetermined"}


def test_a_blank_subgroup_column_keeps_worst_and_gap_from_passing(per_batch_device):
    states = evaluate_rule_states(
        per_batch_device, clear_cells(simulate_cohort("blank"), "site", pl.col("site") == "north")
    )
    assert (states["field-floor"], states["worst"], states["gap"]) == (
        "passed",
        "undetermined",
        "undetermined",
    )


TASK_POLICY = """
[device]
id = "other"
task = "{task}"
[columns]
{columns}
[[rules]]
id = "floor"
when = "candidate.{limit}"
then = "REJECT"
[[rules]]
id = "limit"
when = "field.{limit}"
evidence = "{evidence}"
then = "ALARM"
"""


def simulate_task(task, name, error_rate):
    """Return cases with large errors at `error_rate`, and the mask of those cases."""
    rng = np.random.default_rng([*name.encode()])
    row_count = 1000
    is_wrong = rng.random(row_count) < error_rate
    noise = rng.normal(size=row_count)
    label = rng.integers(3, size=row_count)
    columns = {
        "multiclass": {"label": label, "score": (label + (is_wrong | (noise > 1.5))) % 3},
        "regression": {"label": label, "score": label + noise + 4 * is_wrong},
        "per_case": {"dice": np.where(is_wrong, 0.05, 0.9 + noise / 50)},
    }[task]
    return pl.DataFrame({"id": [f"{name}-{row}" for row in range(row_count)]} | columns), pl.Series(is_wrong)


@pytest.mark.parametrize("evidence", ["estimate", "sequential"])
@pytest.mark.parametrize(
    ("task", "columns", "limit", "hidden_column"),
    [
        ("multiclass", "classes = [0, 1, 2]", "accuracy < 0.85", "label"),
        ("regression", "", "mae > 1", "label"),
        ("regression", "", "rmse > 1.2", "score"),
        ("per_case", "[measures.dice]\nrange = [0, 1]", "dice < 0.8", "dice"),
    ],
)
def test_hiding_the_errors_never_clears_in_other_tasks(
    empty, tmp_path, task, columns, limit, hidden_column, evidence
):
    policy = tmp_path / "other.toml"
    policy.write_text(TASK_POLICY.format(task=task, columns=columns, limit=limit, evidence=evidence))
    empty.register(policy, golden=simulate_task(task, "golden", 0)[0], in_use="v1")
    failing, is_wrong = simulate_task(task, "failing", 0.17)
    batches = simulate_task(task, "healthy", 0)[0], clear_cells(failing, hidden_column, is_wrong), failing
    alarms = [
        empty.evaluate("other", batch=batch, period="2024-01-01/2024-01-31", correction=True).alarm
        for batch in batches
    ]
    assert alarms == ["CLEAR", "UNDETERMINED", "ALARM"]


@pytest.mark.parametrize(("row_count", "labelled_count"), [(1, 1), (9, 9), (500, 1)])
def test_the_log_holds_no_result_of_fewer_patients_than_min_group(workspace, row_count, labelled_count):
    cases = simulate_cases("few", 5000).sort("label", descending=True).head(row_count)
    entry = evaluate_month(
        workspace, 0, clear_cells(cases, "label", pl.int_range(pl.len()) >= labelled_count)
    )
    assert entry.alarm != "CLEAR" and "a longer period" in get_rule(entry, "field-sensitivity").why
    stored = workspace.audit.show(entry.seq)
    measured = {name for name, figure in stored["figures"].items() if figure["value"] is not None}
    label_free = {"field.alert_rate", "field_vs_released.alert_rate"} if row_count >= 10 else set()
    public = {"field.cases", "field.unscored_rate", "field_vs_released.unscored_rate", *label_free}
    assert {name for name in measured if name.startswith("field")} == public
    assert row_count >= 10 or not any(name.startswith(("estimated", "drift")) for name in measured)
    assert '"tp"' not in json.dumps(stored)


def test_no_small_crossed_group_can_be_recovered_by_subtraction(empty, tmp_path):
    def add_sex(cases):
        return cases.with_columns(sex=pl.Series(np.resize(["F", "M"], len(cases))))

    policy = write_starter(tmp_path, subgroups=("ward", "sex"), columns='crossed = [["ward", "sex"]]')
    empty.register(policy, golden=add_sex(simulate_cases("golden")), in_use="v1")
    cases = add_sex(simulate_cases("batch"))
    is_rare_cell = pl.col("ward").is_in(["east", "west"]) & (pl.col("sex") == "F")
    batch = pl.concat(
        [
            cases.filter(~is_rare_cell),
            cases.filter(is_rare_cell).group_by("ward").head(6).select(cases.columns),
        ]
    )
    figures = evaluate_month(empty, 0, batch).figures
    cell_counts = {
        name: figure.value for name, figure in figures.items() if name.startswith("field.cases[ward*sex=")
    }
    assert min(cell_counts.values()) >= 10
    for ward in ("east", "west"):
        named_count = sum(count for name, count in cell_counts.items() if ward in name)
        assert not 0 < figures[f"field.cases[ward={ward}]"].value - named_count < 10
