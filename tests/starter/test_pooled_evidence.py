"""The starter's alarms on evidence that accumulates across batches."""

import numpy as np
import polars as pl
import pytest
from statsmodels.stats.proportion import proportion_confint

from governance import RefusedError
from tests.benchmarks.starter import Stream, measure_healthy, measure_power
from tests.helpers import PASSWORD, create_signer
from tests.starter.helpers import (
    DEVICE,
    evaluate_month,
    format_month,
    get_rule,
    register_starter,
    simulate_cases,
    write_starter,
)


@pytest.fixture
def workspace(empty, tmp_path):
    register_starter(empty, tmp_path)
    return empty


def test_an_unchanged_model_is_clear_although_single_batches_fall_below_the_floor(empty, tmp_path):
    model = {"prevalence": 0.05, "sensitivity": 0.74}
    register_starter(empty, tmp_path, simulate_cases("golden", 7500, **model))
    entries = [
        evaluate_month(empty, month, simulate_cases(f"month-{month}", 1000, **model)) for month in range(12)
    ]
    assert min(entry.figures["field.sensitivity"].value for entry in entries) < 0.65
    assert "ALARM" not in [entry.alarm for entry in entries]
    assert [entry.alarm for entry in entries[2:]] == ["CLEAR"] * 10
    assert empty.replay(DEVICE).differences == []


def test_the_starter_meets_its_false_alarm_budget_and_detects_a_drop():
    """A reduced run of the benchmark. 0.1.0 alarmed in 64% of these years."""
    healthy = Stream("Monthly", 1000, 0.05)
    false_alarm_rate, clear_proportion = measure_healthy(healthy, 20)
    assert false_alarm_rate <= 0.1 and clear_proportion >= 0.9
    assert measure_power(healthy, Stream("Monthly", 1000, 0.05, sensitivity=0.55), 0, 3, 10) >= 0.9


def test_a_small_site_is_clear_once_evidence_has_accumulated(workspace):
    batches = [simulate_cases(f"small-{month}", 100, prevalence=0.05) for month in range(12)]
    entries = [evaluate_month(workspace, month, batch) for month, batch in enumerate(batches)]
    assert entries[0].alarm == "UNDETERMINED"
    assert "30 are needed" in get_rule(entries[0], "field-sensitivity").why
    assert entries[-1].alarm == "CLEAR"

    positives = pl.concat(batches).filter(label=1)
    true_positive_count = (positives["score"] >= 0.5).sum()
    result = get_rule(entries[-1], "field-sensitivity")
    assert (result.pooled.figure.n, result.pooled.batch_count) == (len(positives), 12)
    assert result.value == pytest.approx(true_positive_count / len(positives))
    assert (result.low, result.high) == pytest.approx(
        proportion_confint(true_positive_count, len(positives), method="wilson")
    )
    assert result.pooled.window == "2024-01-01/2024-12-31" and result.pooled.window in result.why
    assert len(get_rule(entries[-1], "field-subgroups").pooled.not_yet_judged) >= 4


def test_the_window_is_one_year_of_one_version(workspace):
    for month in (0, 6, 11, 12):
        entry = evaluate_month(workspace, month, simulate_cases(f"m{month}"))
    pooled = get_rule(entry, "field-sensitivity").pooled
    assert (pooled.batch_count, pooled.window) == (3, "2024-07-01/2025-01-31")


def test_a_ward_with_near_zero_sensitivity_raises_an_alarm(workspace):
    for month in range(3):
        batch = simulate_cases(
            f"m{month}", 1000, prevalence=0.05, sensitivity=0.9, ward_sensitivity={"east": 0.02}
        )
        entry = evaluate_month(workspace, month, batch)
        assert entry.alarm != "CLEAR"
    assert entry.alarm == "ALARM"
    assert "ward: east" in get_rule(entry, "field-subgroups").why


@pytest.mark.parametrize("specificity", [0.55, 0.78])
def test_a_drop_in_specificity_raises_an_alarm(workspace, specificity):
    entry = evaluate_month(workspace, 0, simulate_cases("noisy", specificity=specificity))
    assert entry.alarm == "ALARM" and "specificity-decay" in entry.fired


def test_a_recent_breach_is_not_attributed_to_a_window_that_is_within_the_limit(workspace):
    evaluate_month(workspace, 0, simulate_cases("healthy"))
    result = get_rule(
        evaluate_month(workspace, 1, simulate_cases("noisy", specificity=0.4)), "field-specificity"
    )
    assert result.state == "fired" and result.value > 0.6
    assert "in the latest of them below the limit of 0.6" in result.why


def test_a_huge_batch_raises_no_alarm_over_a_trivial_loss(empty, tmp_path):
    register_starter(empty, tmp_path, simulate_cases("golden", 100_000, prevalence=0.3))
    entry = evaluate_month(empty, 0, simulate_cases("huge", 100_000, prevalence=0.3, sensitivity=0.785))
    assert entry.figures["field_vs_released.sensitivity"].high < 0
    assert entry.alarm == "CLEAR"


def test_a_failing_batch_is_not_cleared_by_a_healthy_history(workspace):
    for month in range(4):
        evaluate_month(workspace, month, simulate_cases(f"m{month}"))
    entry = evaluate_month(workspace, 4, simulate_cases("failing", 1000, prevalence=0.03, sensitivity=0.3))
    assert get_rule(entry, "field-sensitivity").value > 0.75
    assert entry.alarm != "CLEAR"


def test_a_batch_without_its_expected_positives_is_undetermined(workspace):
    evaluate_month(workspace, 0, simulate_cases("first"))
    entry = evaluate_month(workspace, 1, simulate_cases("second").filter(label=0))
    assert entry.alarm == "UNDETERMINED"
    assert "no positive cases" in get_rule(entry, "field-sensitivity").why


def test_closing_the_capa_starts_a_new_window(workspace):
    workspace.accounts.add("reviewer", PASSWORD, roles=["reviewer"], full_name="Clinical Reviewer")
    assert evaluate_month(workspace, 0, simulate_cases("fault", sensitivity=0.3)).alarm == "ALARM"
    workspace.acknowledge(DEVICE, create_signer())
    fields = dict.fromkeys(("cause", "action", "owner", "reportability", "effectiveness"), "Recorded.")
    workspace.update_capa(DEVICE, create_signer(), **fields)
    workspace.close_capa(DEVICE, create_signer())
    entry = evaluate_month(workspace, 1, simulate_cases("repaired"))
    assert (entry.alarm, get_rule(entry, "field-sensitivity").pooled.batch_count) == ("CLEAR", 1)


@pytest.mark.parametrize("subgroups", [(), ("ward",)])
def test_the_rules_share_one_budget(empty, tmp_path, subgroups):
    register_starter(empty, tmp_path, subgroups=subgroups)
    entry = evaluate_month(empty, 0, simulate_cases("first"))
    assert sum(rule.pooled.false_alarm_budget for rule in entry.rules if rule.pooled) == pytest.approx(0.05)
    assert entry.alarm == "CLEAR"
    assert get_rule(entry, "field-subgroups").state == ("passed" if subgroups else "skipped")


def test_repeating_each_patients_row_adds_no_evidence(empty, tmp_path):
    def repeat_rows(cases):
        rows = cases.rename({"id": "patient"}).select(pl.all().repeat_by(6).explode()).with_row_index("id")
        return rows.with_columns(pl.col("score") + np.linspace(0, 1e-6, len(rows)))

    register_starter(empty, tmp_path, repeat_rows(simulate_cases("golden")), columns='patient = "patient"')
    entry = evaluate_month(empty, 0, repeat_rows(simulate_cases("few", 150)))
    figure = get_rule(entry, "field-sensitivity").pooled.figure
    assert figure.n >= 60 and figure.thin and entry.alarm == "UNDETERMINED"


def test_a_few_patients_whose_rows_look_independent_count_as_few(empty, tmp_path):
    def create_rows(cases):
        return cases.rename({"id": "patient"}).with_row_index("id")

    golden = simulate_cases("golden").select(pl.all().repeat_by(4).explode())
    register_starter(empty, tmp_path, create_rows(golden), columns='patient = "patient"')
    # 12 patients, with unrelated results in their 20 rows each.
    batch = simulate_cases("batch", 240, prevalence=0.5).with_columns(id=pl.int_range(pl.len()) % 12)
    entry = evaluate_month(empty, 0, create_rows(batch))
    observed, pooled = entry.figures["field.sensitivity"], get_rule(entry, "field-sensitivity")
    assert pooled.high - pooled.low > 1.5 * (observed.high - observed.low)


SUPPLIED_POLICY = """
[device]
id = "supplied"
[[rules]]
id = "floor"
when = "candidate.sensitivity < 0.65"
then = "REJECT"
[[rules]]
id = "field-floor"
when = "field.sensitivity < 0.65"
evidence = "{evidence}"
then = "ALARM"
"""


@pytest.mark.parametrize("evidence", ["estimate", "sequential"])
def test_supplied_counts_determine_sample_sufficiency_and_pooling(empty, tmp_path, evidence):
    policy = tmp_path / "supplied.toml"
    policy.write_text(SUPPLIED_POLICY.format(evidence=evidence))
    empty.register(policy)
    entries = [
        empty.evaluate(
            "supplied",
            figures={"field.sensitivity": value, "field.positives": count},
            period=format_month(month),
        )
        for month, (value, count) in enumerate([(1.0, 2), (1.0, 2), (0.4, 100)])
    ]
    assert entries[0].figures["field.sensitivity"].thin
    assert [entry.alarm for entry in entries] == ["UNDETERMINED", "UNDETERMINED", "ALARM"]
    expected = 44 / 104 if evidence == "sequential" else 0.4
    assert get_rule(entries[-1], "field-floor").value == pytest.approx(expected)


def test_a_supplied_figure_without_a_count_never_passes_a_sequential_rule(empty, tmp_path):
    policy = tmp_path / "supplied.toml"
    policy.write_text(SUPPLIED_POLICY.format(evidence="sequential"))
    empty.register(policy)
    entry = empty.evaluate("supplied", figures={"field.sensitivity": 0.9}, period=format_month(0))
    assert entry.alarm == "UNDETERMINED" and "case count" in get_rule(entry, "field-floor").why


@pytest.mark.parametrize(
    ("rule_text", "message"),
    [
        (
            'when = "candidate.ppv < 0.1"\nthen = "REJECT"\nevidence = "sequential"',
            "only to ALARM rules on field",
        ),
        ('when = "field.mcc < 0.1"\nthen = "ALARM"\nevidence = "sequential"', "pools means over cases"),
        ('when = "field.ppv.gap > 0.1"\nthen = "ALARM"\nevidence = "sequential"', "pools means over cases"),
        ('when = "field.ppv < 0.1"\nthen = "ALARM"\nbudget_weight = 2', "budget_weight requires"),
    ],
)
def test_a_rule_that_cannot_be_pooled_is_refused(empty, tmp_path, rule_text, message):
    policy = write_starter(tmp_path)
    policy.write_text(f'{policy.read_text()}\n[[rules]]\nid = "extra"\n{rule_text}\n')
    with pytest.raises(RefusedError, match=message):
        empty.register(policy)


def test_simulate_reports_the_whole_policy_and_candidates_that_disagree(workspace, tmp_path):
    policy = write_starter(tmp_path)
    strict_rule = 'id = "any-loss"\nwhen = "candidate_vs_released.sensitivity < 0"\nthen = "CLINICAL REVIEW"'
    policy.write_text(f"{policy.read_text()}\n[[rules]]\n{strict_rule}\n")
    result = workspace.simulate(policy, 1500, drop=0.2, years=10)
    assert result.false_alarm_rate <= 0.2 and result.undetermined_share < 0.1
    assert result.power_within_quarter >= 0.9 and result.worse_candidates_held == 1
    assert 0.2 <= result.equal_candidates_held <= 0.8
