import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from governance.errors import RefusedError
from tests.helpers import create_signer, run_json_command, simulate_candidate, simulate_cohort, write_policy
from tests.reports.helpers import YEAR, format_figure, read_report_data, read_report_text, write_dossier

JANUARY, FEBRUARY = "2026-01-01/2026-01-31", "2026-02-01/2026-02-28"
INCIDENT = """
[[psur.incidents]]
id = "INC-1"
basic_udi_di = "EXAMPLE-SEPSIS-01"
eea = false
aware = 2026-08-20
reported = 2026-09-01
severity = "death"
description = "An alert came late."
problem = "A00 Late output"
finding = "C00 Software"
impact = "F00 Death"
conclusion = "D00 Design"
"""
WITH_INCIDENT = ("# Where there were some", INCIDENT + "#")
WITHOUT_INCIDENT_ATTESTATION = ('["incidents", "field_actions"', '["field_actions"')


@pytest.fixture
def issue_psur(icu, tmp_path):
    def issue_report(period=YEAR):
        return icu.report.psur("icu", period, tmp_path / "out.html"), read_report_text(tmp_path / "out.html")

    return issue_report


def test_the_example_dossier_is_complete(icu, tmp_path, issue_psur):
    assert run_json_command(None, "dossier", "check", write_dossier(tmp_path)) == (
        0,
        {"device": "icu", "missing": []},
    )
    icu.report.record_dossier(tmp_path / "dossier.toml")
    report, text = issue_psur()
    assert not report.draft and "Not supplied" not in text and "DRAFT" not in text
    assert "EEA+TR+XI 26,250 30,000 14,200" in text
    assert not icu.report.pccp("icu", output_path := tmp_path / "pccp.html").draft
    assert "Not supplied" not in read_report_text(output_path)


def test_a_period_s_statements_print_in_no_other_period_s_report(icu, tmp_path, issue_psur):
    icu.report.record_dossier(write_dossier(tmp_path))
    assert "The data of 2025 leave" not in issue_psur()[1] + str(read_report_data(tmp_path / "out.html"))
    for period in ("2027-01-01/2027-12-31", "2026-01-01/2026-06-30"):
        report, text = issue_psur(period)
        assert f"psur[{period}]" in report.missing and "Benefit-risk statement Not supplied" in text
        assert "remains acceptable" not in text and "None occurred" not in text


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        (WITHOUT_INCIDENT_ATTESTATION, f"psur[{YEAR}].incidents"),
        (('version = "3"', 'version = "  "'), f"psur[{YEAR}].version"),
        (
            ('sales = [{ basic_udi_di = "EXAMPLE-SEPSIS-01", eea = 30000', "#"),
            "psur[2025-01-01/2025-12-31].sales",
        ),
        (('emdn = "V92', "#"), "device.emdn"),
    ],
)
def test_an_omitted_key_is_shown_as_not_supplied_and_makes_a_draft(
    icu, tmp_path, issue_psur, change, missing
):
    icu.report.record_dossier(write_dossier(tmp_path, change))
    report, text = issue_psur()
    assert (report.draft, report.missing) == (True, [missing]) and "Not supplied" in text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([WITH_INCIDENT], "is listed in `none_occurred`"),
        (
            [WITH_INCIDENT, WITHOUT_INCIDENT_ATTESTATION, ("aware = 2026", "aware = 2025")],
            "outside the `period`",
        ),
        ([("2025-01-01/2025-12-31", "2025-01-01/2026-01-31")], "overlap"),
        ([("eea = 26250", "eea = 40000")], "expected `worldwide` >= `eea`"),
        ([("benefit_risk =", "benefit_risc =")], "did you mean 'benefit_risk'"),
        ([('modification = "M-1"', 'modification = "M-9"')], "not a planned modification"),
        ([('id = "icu"', 'id = "other"')], "there is no device"),
    ],
)
def test_an_inconsistent_dossier_is_refused(icu, tmp_path, changes, cause):
    with pytest.raises(RefusedError, match=cause):
        icu.report.record_dossier(write_dossier(tmp_path, *changes))


def test_a_change_of_dossier_needs_a_reason_and_records_the_diff(icu, tmp_path):
    first = icu.report.record_dossier(write_dossier(tmp_path))
    assert icu.report.record_dossier(tmp_path / "dossier.toml").repeated
    changed = write_dossier(tmp_path, ('version = "3"', 'version = "4"'))
    with pytest.raises(RefusedError, match="requires a reason"):
        icu.report.record_dossier(changed)
    assert run_json_command(icu.home, "dossier", "record", changed, "--reason", "A new version.")[0] == 0
    _, entry = run_json_command(icu.home, "dossier", "show", "icu")
    assert entry["replaces"] == first.seq and '+version = "4"' in entry["diff"]


def test_incidents_are_counted_by_region_with_rates_and_due_dates(icu, tmp_path, issue_psur):
    icu.report.record_dossier(write_dossier(tmp_path, WITH_INCIDENT, WITHOUT_INCIDENT_ATTESTATION))
    report, text = issue_psur()
    assert not report.draft and "2026-08-20 2026-08-30 2026-09-01 late" in text
    assert text.has_in_order("A00 Late output EEA+TR+XI 0", "Worldwide 1 0.0333 per 1,000")
    assert "F00 Death D00 Design 0 1" in text


@pytest.mark.parametrize(
    ("risk_class", "period", "expected_years"),
    [("III", "2030-01-01/2030-12-31", [2029, 2028, 2027]), ("IIa", "2030-01-01/2031-12-31", [2028])],
)
def test_the_class_sets_the_periods_to_compare_with(
    icu, tmp_path, issue_psur, risk_class, period, expected_years
):
    icu.report.record_dossier(write_dossier(tmp_path, ('"IIb"', f'"{risk_class}"')))
    assert [int(item[5:9]) for item in issue_psur(period)[0].missing] == [2030, *expected_years]


def test_a_period_without_data_is_reported_as_empty(issue_psur):
    _, text = issue_psur("2020-01-01/2020-12-31")
    assert "The log holds no batch for this period" in text and "No candidate belongs to this period" in text
    assert "No dated batch covers 2020-01-01 to 2020-12-31" in text


def test_a_corrected_batch_is_excluded_from_the_figures_but_not_from_the_alarms(icu, issue_psur):
    icu.evaluate("icu", batch=simulate_cohort("a", sensitivity=0.5), period=JANUARY)
    icu.evaluate("icu", batch=simulate_cohort("b", sensitivity=0.9), period=JANUARY, correction=True)
    icu.evaluate("icu", batch=simulate_cohort("c", sensitivity=0.7), period="2025-12-01/2025-12-31")
    _, text = issue_psur()
    assert "1 alarm in 1 batch" in text and "since corrected" in text
    assert text.has_in_order("Pooled, with 95% interval", "Sensitivity 0.900 0.851 to 0.934 0.700")


def test_a_batch_with_too_few_labels_is_not_pooled(icu, issue_psur):
    icu.evaluate("icu", batch=simulate_cohort("a", sensitivity=0.7), period=JANUARY)
    only_flagged = simulate_cohort("b").with_columns(pl.when(pl.col("score") >= 0.5).then("label"))
    icu.evaluate("icu", batch=only_flagged, period=FEBRUARY)
    _, text = issue_psur()
    assert "Sensitivity 0.700" in text and "1 batch has too few outcomes" in text


def test_a_batch_without_labels_is_reported_as_undetermined(icu, issue_psur):
    icu.evaluate("icu", batch=simulate_cohort("a").drop("label"), period=JANUARY)
    assert "1 batch reads UNDETERMINED" in issue_psur()[1]


def test_an_alarm_from_late_labels_is_also_in_the_report_of_the_period_that_raised_it(icu, issue_psur):
    batch = simulate_cohort("a", sensitivity=0.5)
    icu.evaluate("icu", batch=batch.drop("label"), period="2020-01-01/2020-01-31")
    icu.labels("icu", batch.select("id", "label"))
    today = icu.log.clock().date()
    _, text = issue_psur(f"{today - timedelta(1)}/{today + timedelta(1)}")
    assert "1 alarm was raised in this period on the data of another" in text
    assert text.has_in_order("2020-01-01 to 2020-01-31", "ALARM, with later labels", "Not acknowledged")


def test_a_batch_across_two_periods_counts_in_one_and_is_named_in_both(empty, tmp_path):
    policy_path = write_policy(tmp_path, device='timezone = "Pacific/Auckland"')
    empty.register(policy_path, golden=simulate_cohort("golden"), in_use="vendor")
    empty.evaluate("icu", batch=simulate_cohort("a", sensitivity=0.5), period="2025-12-31/2026-01-30")
    empty.report.psur("icu", YEAR, output_path := tmp_path / "out.html")
    assert "began before this period, and counts in the one before. It reads ALARM" in read_report_text(
        output_path
    )
    assert "No dated batch covers 2026-01-31 to" in read_report_text(
        output_path
    ) and "holds no batch" not in read_report_text(output_path)
    empty.report.psur("icu", "2025-01-01/2025-12-31", output_path)
    assert "1 alarm in 1 batch" in read_report_text(
        output_path
    ) and "runs past this period’s end" in read_report_text(output_path)


def test_an_attestation_covers_no_day_after_its_date(icu, tmp_path, issue_psur):
    dossier_entry = icu.report.record_dossier(
        write_dossier(tmp_path, (YEAR, future := "2026-01-01/2049-12-31"))
    )
    _, text = issue_psur(future)
    assert f"None had occurred by {dossier_entry.time:%Y-%m-%d}" in text and "None occurred" not in text


def test_a_resubmitted_version_is_not_reported_as_a_new_release(icu, tmp_path):
    icu.evaluate("icu", candidate=simulate_candidate(0.82), version="v1")
    resubmission = icu.evaluate(
        "icu", candidate=simulate_candidate(), version="v0", batch=simulate_cohort("a"), period=JANUARY
    )
    assert (resubmission.decision, resubmission.released) == ("APPROVE", "v1")
    icu.report.decision("icu", resubmission.iteration, output_path := tmp_path / "out.html")
    assert "sending it again changed no release" in read_report_text(output_path)
    report = icu.report.pccp("icu", output_path)
    assert (
        "2 versions judged 3 decisions" in read_report_text(output_path)
        and "pccp.records[v0]" not in report.missing
    )


def test_a_revoked_release_is_shown_in_every_report(icu, tmp_path, issue_psur):
    icu.register(write_policy(tmp_path, floor=0.9), reason="A higher floor.")
    icu.evaluate("icu", candidate=simulate_candidate(), version="v0", retest="The floor has risen.")
    assert issue_psur()[1].has_in_order("No version is cleared for use", "Version history", "v0", "Rejected")
    icu.report.decision("icu", 0, output_path := tmp_path / "out.html")
    assert read_report_text(output_path).has_in_order(
        "APPROVE", "Released", "; rejected", "Where the device stands"
    )
    icu.report.pccp("icu", output_path)
    assert "Its release was revoked" in read_report_text(
        output_path
    ) and "The released version on" not in read_report_text(output_path)


def test_the_psur_shows_a_suspension_and_a_policy_change_that_is_not_active(reviewed, tmp_path, issue_psur):
    reviewed.suspend("icu", create_signer(reason="The feed is down."))
    reviewed.register(write_policy(tmp_path, floor=0.6), reason="A lower floor.")
    _, text = issue_psur("2026-01-01/2049-12-31")
    assert text.has_in_order("Rollbacks and suspensions", "Device suspended", "The feed is down.", "Grouping")
    assert "A lower floor. Not signed, and not in force." in text


def test_a_new_golden_set_and_erased_files_are_mentioned(icu, tmp_path):
    icu.erase(
        icu.log.find_last(kind="iteration")["evidence"]["candidate"]["sha256"], "Consent was withdrawn."
    )
    icu.evaluate("icu", candidate=simulate_candidate(0.82), version="v1")
    icu.report.decision("icu", 1, output_path := tmp_path / "out.html")
    assert "1 earlier file had been erased" in read_report_text(output_path)
    new_golden_set = simulate_cohort("new")
    icu.register(
        write_policy(tmp_path),
        golden=new_golden_set,
        scores={"v0": new_golden_set, "v1": new_golden_set},
        reason="Newer cases.",
    )
    icu.report.decision("icu", 1, output_path)
    assert "The golden set has been replaced since" in read_report_text(output_path)
    icu.report.pccp("icu", output_path)
    assert "on an earlier golden set" in read_report_text(
        output_path
    ) and "0 times since it was replaced" in read_report_text(output_path)


def test_lines_that_start_with_a_dash_are_a_list(icu, tmp_path, issue_psur):
    icu.report.record_dossier(write_dossier(tmp_path, ('emdn = "V92', 'emdn = "Both:\\n- <one>\\n- V92')))
    issue_psur()
    assert "<p>Both:</p><ul><li>&lt;one&gt;</li><li>V92" in (tmp_path / "out.html").read_text()


def test_the_pccp_is_the_plan_alone_before_the_first_iteration(empty, tmp_path):
    empty.register(write_policy(tmp_path), golden=simulate_cohort("golden"))
    empty.report.pccp("icu", output_path := tmp_path / "out.html")
    assert "this is the plan alone" in read_report_text(
        output_path
    ) and "Record of modifications" not in read_report_text(output_path)


def test_the_pccp_follows_each_version_through_review_rollback_and_policy_change(reviewed, tmp_path):
    for version, sensitivity in (("v1", 0.7), ("v2", 0.71), ("v3", 0.72)):
        reviewed.evaluate("icu", candidate=simulate_candidate(sensitivity), version=version)
    reviewed.decline("icu", "v2", create_signer(reason="Too many missed."))
    reviewed.accept("icu", "v3", create_signer())
    reviewed.roll_back("icu", "v0", create_signer())
    reviewed.register(write_policy(tmp_path, floor=0.6), reason="A lower floor.")
    report = reviewed.report.pccp("icu", output_path := tmp_path / "out.html")
    text = read_report_text(output_path)
    assert text.has_in_order("v1", "Lapsed", "v2", "Declined", "v3", "Released on review", "rolled back")
    assert text.has_in_order(
        "is below 0.65", "A lower floor.", "not in force", '+when = "candidate.sensitivity < 0.6"'
    )
    assert "Too many missed." in text and "pccp.records[v3]" in report.missing


def test_long_names_break_no_word_of_a_report(empty, tmp_path):
    def simulate_cases(name):
        return simulate_cohort(name).with_columns(site="Hôpital universitaire, réanimation " + pl.col("site"))

    version = "2026.01.07-gradient-boosting-recalibrated"
    empty.register(write_policy(tmp_path), golden=simulate_cases("golden"), in_use=version)
    empty.evaluate(
        "icu",
        batch=simulate_cases("jan"),
        period=JANUARY,
        candidate=simulate_candidate(0.5),
        version=version + "-2",
    )
    for issue_report, *arguments in (
        (empty.report.decision, 0),
        (empty.report.psur, YEAR),
        (empty.report.pccp,),
    ):
        words = {}
        for extension in ("html", "pdf"):
            issue_report("icu", *arguments, output_path := tmp_path / f"out.{extension}")
            words[extension] = set(re.findall(r"\b[^\W\d]{4,}\b", read_report_text(output_path)))
        truncated_words = {part for word in words["html"] for part in (word[:-1], word[:-2], word[:-3])}
        assert not (words["pdf"] - words["html"]) & truncated_words


def test_users_text_stays_text_in_every_report(empty, tmp_path):
    name = "Æø <script>x</script> {{7*7}} é"
    golden = simulate_cohort("golden").with_columns(site=pl.lit(name))
    empty.register(write_policy(tmp_path), golden=golden, in_use=name)
    empty.report.record_dossier(
        write_dossier(tmp_path, ("Simulated ICU sepsis risk model", name + "\\u202e"))
    )
    batch = simulate_cohort("jan").with_columns(site=pl.lit(name))
    empty.evaluate("icu", batch=batch, period=JANUARY, candidate=simulate_candidate(0.5), version=name + "2")
    output_path = tmp_path / "out.html"
    for issue_report, *arguments in (
        (empty.report.decision, 0),
        (empty.report.psur, YEAR),
        (empty.report.pccp,),
    ):
        issue_report("icu", *arguments, output_path)
        assert (
            name in read_report_text(output_path)
            and "<script" not in output_path.read_text()
            and "\u202e" not in output_path.read_text()
        )
    assert "Content-Security-Policy" in output_path.read_text()[:200]
    empty.report.decision("icu", 0, output_path := tmp_path / "out.pdf")
    assert name in read_report_text(output_path)


@pytest.mark.parametrize(
    ("task", "metric", "title", "settings"),
    [
        ("regression", "mae", "Mean absolute error", ""),
        ("multiclass", "accuracy", "Accuracy", "classes = [0, 1, 2]"),
        ("per_case", "dice", "Dice", "[measures.dice]"),
    ],
)
def test_every_task_is_reported_and_pooled_as_its_cases_would_be(
    empty, tmp_path, task, metric, title, settings
):
    (policy := tmp_path / "policy.toml").write_text(
        f'[device]\nid = "d"\ntask = "{task}"\n[columns]\nsubgroups = ["site"]\n{settings}\n'
        f'[[rules]]\nid = "r"\nwhen = "candidate.{metric} < 0"\nthen = "REJECT"'
    )
    rng, output_path = np.random.default_rng(0), tmp_path / "out.html"
    columns = {"label": rng.integers(0, 3, 600), "score": rng.integers(0, 3, 600), "dice": rng.random(600)}
    cases = simulate_cohort("golden").with_columns(
        **{name: pl.Series(values) for name, values in columns.items()}
    )
    empty.register(policy, golden=cases)
    expected_value = empty.evaluate("d", candidate=cases, version="v0").figures[f"candidate.{metric}"].value
    # The same mean from other values, since the golden set's own would be refused as a batch.
    batch = cases.with_columns((pl.col("dice") + pl.col("dice").mean()) / 2)
    empty.evaluate("d", batch=batch[:100], period=JANUARY)
    empty.evaluate("d", batch=batch[100:], period=FEBRUARY)
    empty.compare("d", {"same": cases})
    reports = empty.report
    for issue_report, *arguments in (
        (reports.decision, 0),
        (reports.psur, YEAR),
        (reports.pccp,),
        (reports.comparison,),
    ):
        issue_report("d", *arguments, output_path)
        assert f"{title} {expected_value:.3f}" in read_report_text(output_path)
    if task == "multiclass":
        reports.psur("d", YEAR, output_path)
        class_figure = empty.log.find(kind="iteration")[0]["figures"]["candidate.sensitivity[class=1]"]
        assert read_report_text(output_path).has_in_order(
            "Classes over the period", "1" + format_figure(class_figure)
        )
