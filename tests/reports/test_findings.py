"""Pooled evidence, thresholds, missing inputs and duplicate batches, in the reports and the terminal."""

import pytest

from tests.helpers import run_command, simulate_candidate, simulate_cohort, write_policy
from tests.reports.helpers import YEAR, read_report_data, read_report_text
from tests.web.helpers import SEQUENTIAL_RULE, format_month_period, remove_inputs

ENVELOPE_KEYS = {"format", "seq", "time", "kind", "device", "actor", "software", "key"} | {
    "entry_signature",
    "states_sha256",
}


@pytest.fixture
def sequential(empty, tmp_path):
    """A workspace with a sequential rule and one batch, of January, at a sensitivity of 0.8."""
    empty.register(write_policy(tmp_path, extra=SEQUENTIAL_RULE), golden=simulate_cohort("golden"))
    empty.evaluate("icu", candidate=simulate_candidate(), version="v0")
    empty.evaluate("icu", batch=simulate_cohort("january"), period=format_month_period(1))
    return empty


def render_report(workspace, tmp_path, report_type, *arguments):
    path = tmp_path / f"{report_type}.html"
    getattr(workspace.report, report_type)("icu", *arguments, path)
    return read_report_text(path)


def evaluate_in_terminal(workspace, tmp_path, batch, period):
    batch.write_csv(path := tmp_path / "batch.csv")
    return run_command(workspace.home, "evaluate", "icu", "--batch", path, "--period", period).stdout


def append_copy(workspace, entry, iteration, month_number, **changes):
    """Append `entry` again for another month, as 0.1.0 recorded a file that was submitted twice."""
    stored = workspace.log.get(entry.seq)
    period = {
        name: value.replace("2026-01", f"2026-{month_number:02}") for name, value in stored["period"].items()
    }
    payload = {key: value for key, value in stored.items() if key not in ENVELOPE_KEYS}
    workspace.log.append(
        "iteration",
        payload | {"iteration": iteration, "period": period} | changes,
        device="icu",
        actor=workspace.actor,
    )


def test_results_show_the_pooled_figure_its_window_the_threshold_and_missing_inputs(sequential, tmp_path):
    batch = remove_inputs(simulate_cohort("february", sensitivity=0.7))
    outputs = [
        evaluate_in_terminal(sequential, tmp_path, batch, format_month_period(2)),
        render_report(sequential, tmp_path, "decision", 2),
        render_report(sequential, tmp_path, "psur", YEAR),
    ]
    for output in outputs:
        # 160 and 140 of 200 positives.
        assert "0.750 (95% CI 0.705 to 0.790)" in output
        assert "2 batches, 2026-01-01 to 2026-02-28" in output
        assert (
            "lactate is wholly missing; creatinine is missing in 50.0% of cases (golden set: 0.0%)" in output
        )
        assert "heart_rate is" not in output
    assert "Threshold: 0.5 for the batch." in outputs[0]
    assert "2026-02-28, at threshold 0.5." in outputs[1]
    assert "v0 at 0.5" in outputs[2]


def test_the_pccp_states_which_rules_the_false_alarm_budget_covers(sequential, tmp_path):
    text = render_report(sequential, tmp_path, "pccp")
    assert "judged by evidence pooled across batches, with a false-alarm budget of 5% a year" in text
    assert "No false-alarm budget covers the rules that are applied to each batch: field-floor." in text


def test_a_policy_without_pooled_rules_claims_no_budget(icu, tmp_path):
    text = render_report(icu, tmp_path, "pccp")
    assert "No false-alarm budget covers" in text and "share one false-alarm budget" not in text


def test_a_batch_under_min_group_is_explained_and_not_called_unlabelled(sequential, tmp_path):
    outputs = [
        evaluate_in_terminal(sequential, tmp_path, simulate_cohort("few", rows=3), format_month_period(2)),
        render_report(sequential, tmp_path, "decision", 2),
        render_report(sequential, tmp_path, "psur", YEAR),
    ]
    for output in outputs:
        assert "too few patients for its results to be recorded" in output
        assert "label coverage of 0.0%" not in output


@pytest.mark.parametrize("is_legacy_entry", [False, True])
def test_the_psur_pools_supplied_figures_by_their_counts(empty, tmp_path, is_legacy_entry):
    empty.register(write_policy(tmp_path))
    for month_number, (sensitivity, positives) in enumerate([(1.0, 2), (1.0, 2), (0.4, 100)], start=1):
        figures = {"field.sensitivity": sensitivity, "field.positives": positives, "field.ppv": 0.3}
        entry = empty.evaluate(
            "icu", figures=figures | {"field.cases": 10 * positives}, period=format_month_period(month_number)
        )
        if is_legacy_entry:
            # 0.1.0 stored the figures as they were supplied, without counts.
            stored = empty.log.get(entry.seq)
            append_copy(empty, entry, entry.iteration, month_number, figures=stored["supplied"])
    text = render_report(empty, tmp_path, "psur", YEAR)
    # 44 of 104 positives. PPV rests on the flagged cases, whose count was not supplied.
    assert text.has_in_order(
        "Pooled, with 95% interval", "Sensitivity 0.423† 0.333 to 0.519", "Median batch", "0.300†"
    )


def test_the_psur_counts_a_repeated_file_once_and_the_golden_set_never(icu, tmp_path):
    entry = icu.evaluate("icu", batch=simulate_cohort("january"), period=format_month_period(1))
    golden_file = entry.evidence["batch"].model_dump() | {"sha256": entry.golden_sha256}
    append_copy(icu, entry, 2, 3)
    append_copy(icu, entry, 3, 4, evidence={"batch": golden_file})
    text = render_report(icu, tmp_path, "psur", YEAR)
    assert "600 cases monitored" in text and "2 batches repeat an earlier file or the golden set" in text
    assert "No dated batch covers 2026-01-29 to 2026-12-31" in text
    assert read_report_data(tmp_path / "psur.html")["duplicate_iterations"] == [2, 3]
    assert "No field data" in render_report(icu, tmp_path, "psur", "2026-02-01/2026-12-31")


def test_an_alarm_in_the_psur_data_has_only_the_published_keys(icu, tmp_path):
    icu.evaluate("icu", batch=simulate_cohort("january", sensitivity=0.5), period=format_month_period(1))
    render_report(icu, tmp_path, "psur", YEAR)
    [alarm] = read_report_data(tmp_path / "psur.html")["alarms"]
    assert alarm.keys() - ENVELOPE_KEYS == {"iteration", "alarm", "fired", "period", "capa"}


def test_a_batch_that_later_becomes_the_golden_set_still_counts(icu, tmp_path):
    simulate_cohort("january").write_csv(path := tmp_path / "january.csv")
    icu.evaluate("icu", batch=path, period=format_month_period(1))
    scores = {"v0": simulate_cohort("january").select("id", "score")}
    icu.register(write_policy(tmp_path), golden=path, scores=scores, reason="More recent patients.")
    assert "600 cases monitored" in render_report(icu, tmp_path, "psur", YEAR)
