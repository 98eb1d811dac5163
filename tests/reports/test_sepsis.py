"""Each report of the sepsis case, parsed and compared with the log."""

import pytest
from pypdf import PdfReader
from statsmodels.stats.proportion import proportion_confint

from tests.reports.helpers import YEAR, format_figure, read_report_data, read_report_text


def list_bookmarks(file):
    return [bookmark.title for bookmark in PdfReader(file).outline[1] if not isinstance(bookmark, list)]


def test_the_decision_record_prints_the_log_s_decision_rules_and_figures(sepsis, tmp_path):
    report = sepsis.report.decision("sepsis", 7, output_path := tmp_path / "decision.pdf")
    entry, text = sepsis.log.find_last(kind="iteration"), read_report_text(output_path)

    first_page_text = read_report_text(output_path, slice(1))
    assert first_page_text.has_in_order(
        "candidate gbm-7", "REJECT", entry["rules"][0]["why"], "gbm-3", "ALARM"
    )
    assert "CAPA-1 is open, and freezes releases" in first_page_text
    for rule in entry["rules"]:
        assert text.has_in_order(rule["id"], rule["why"], rule["state"])
    for name in ("sensitivity", "specificity", "roc_auc", "mlcps", "calibration_slope", "net_benefit"):
        assert format_figure(entry["figures"][f"candidate.{name}"]) in text
        assert format_figure(entry["figures"][f"field.{name}"]) in text
    assert format_figure(entry["figures"]["candidate_vs_reference.sensitivity"], "+") in text
    assert format_figure(entry["figures"]["estimated.ppv"]) in text
    assert "It assumes that a given score still means the same chance" in text
    counts = entry["candidate"]["summary"]["confusion"]
    assert " ".join(f"{counts[cell]:,}" for cell in ("tp", "fn", "fp", "tn")) in text
    assert entry["evidence"]["batch"]["sha256"] in text and "(not authenticated)" in text

    pdf = PdfReader(output_path)
    assert len(pdf.pages) <= 5 and f"Page 2 of {len(pdf.pages)}" in text
    assert (pdf.xmp_metadata.pdfaid_part, pdf.xmp_metadata.pdfaid_conformance) == ("3", "U")
    assert read_report_data(output_path)["entries"] == [entry]
    checkpoint = pdf.attachments["checkpoint.txt"][0].decode()
    assert checkpoint in text and checkpoint.splitlines()[1] == str(report.log_size)
    assert list_bookmarks(output_path)[:2] == ["1 Criteria and outcomes", "2 Data"]


def test_later_labels_replace_a_batch_s_figures_and_its_first_result_stays_visible(sepsis, tmp_path):
    sepsis.report.decision("sepsis", 6, output_path := tmp_path / "decision.html")
    assert format_figure(
        sepsis.log.find_last(kind="labels")["figures"]["field.sensitivity"]
    ) in read_report_text(output_path)
    assert read_report_text(output_path).has_in_order("CLEAR", "it first read UNDETERMINED")


def test_the_psur_follows_the_guidance_s_order_and_summarizes_the_log(sepsis, tmp_path):
    report = sepsis.report.psur("sepsis", YEAR, output_path := tmp_path / "psur.pdf")
    text = read_report_text(output_path)
    assert [title.split(" ", 1)[1] for title in list_bookmarks(output_path)] == [
        *("Executive summary", "Devices and intended use", "Grouping of devices", "Volume of sales"),
        *("Population", "Vigilance and CAPA", "General clinical follow-up", "Performance monitoring"),
        *("Specific clinical follow-up", "Findings and conclusions", "Signatures", "Provenance"),
    ]
    batches = {
        entry["iteration"]: entry for entry in sepsis.log.find(kind=["iteration", "labels"]) if entry["batch"]
    }
    for entry in batches.values():
        figures = (
            format_figure(entry["figures"][f"field.{name}"]) for name in ("sensitivity", "specificity")
        )
        assert " ".join([*figures, entry["alarm"]]) in text
    true_positives, false_negatives = (
        sum(entry["batch"]["summary"]["confusion"][cell] for entry in batches.values())
        for cell in ("tp", "fn")
    )
    low, high = proportion_confint(true_positives, true_positives + false_negatives, method="wilson")
    assert (
        "Sensitivity"
        + format_figure(
            {"value": true_positives / (true_positives + false_negatives), "low": low, "high": high}
        )
        in text
    )
    assert "2 alarms in 7 batches" in read_report_text(output_path, slice(1))
    assert text.has_in_order("gbm-3", "CONDITIONAL APPROVAL", "gbm-5", "Held for review", "gbm-7", "REJECT")
    assert "No dated batch covers 2026-08-01 to" in text
    assert [batch["seq"] for batch in read_report_data(output_path)["batches"]] == [
        batch["seq"] for batch in batches.values()
    ]

    assert report.draft and all("DRAFT" in page.extract_text() for page in PdfReader(output_path).pages)
    assert "Benefit-risk determination Not supplied" in text and "None occurred" not in text


def test_the_pccp_prints_the_criteria_and_every_attempt_against_both_versions(sepsis, tmp_path):
    sepsis.report.pccp("sepsis", output_path := tmp_path / "pccp.pdf")
    text = read_report_text(output_path)
    assert list_bookmarks(output_path)[:4] == [
        *(
            "1 Description of Modifications",
            "2 Modification Protocol",
            "3 Traceability",
            "4 Impact Assessment",
        )
    ]
    assert text.has_in_order(
        "Acceptance criteria", "P1-floor", "is below 0.65", "H-01", "Missing more than 35%"
    )
    assert "Sensitivity 1.5, ROC-AUC 1.3" in text and "has been used 6 times" in text
    candidates = [entry for entry in sepsis.log.find(kind="iteration") if entry["predecessor"]]
    assert len(candidates) == 5
    for entry in candidates:
        differences = (
            entry["figures"][f"candidate_vs_{other}.roc_auc"] for other in ("reference", "released")
        )
        row = format_figure(entry["figures"]["candidate.roc_auc"]) + "".join(
            format_figure(difference, "+") for difference in differences
        )
        assert row.replace("+0.000", "0.000").replace("−0.000", "0.000") in text
    assert text.has_in_order("Failures", "gbm-7", "P1-floor", "CAPA-1", "Root cause Not supplied")


def test_a_comparison_prints_each_model_and_its_paired_differences(sepsis, shared, tmp_path):
    files = {name: next((shared / "cases/sepsis" / name).glob("candidate.*")) for name in ("01", "05")}
    entry = sepsis.compare("sepsis", files, dict.fromkeys(files, 0.08))
    report = sepsis.report.comparison("sepsis", output_path := tmp_path / "comparison.pdf")
    assert (report.comparison, report.draft) == (entry.seq, False)
    text = read_report_text(output_path)
    for model in entry.models:
        assert format_figure(dict(model.figures["mlcps"])) in text
        assert f"MSDscore {model.figures['msd_score'].value:.1f}" in text
    assert format_figure(dict(entry.models[1].differences["sensitivity"]), "+") in text


@pytest.mark.parametrize("name", ["published-sepsis", "published-glioma"])
def test_supplied_figures_are_marked_in_every_report(shared, empty, tmp_path, name):
    metric, output_path = "dice" if "glioma" in name else "sensitivity", tmp_path / "out.html"
    empty.register(shared / "cases" / name / "policy.toml")
    figures = {f"candidate.{metric}": 0.731, f"field.{metric}": 0.712}
    empty.evaluate(name, figures=figures, version="v0", period="2026-01-01/2026-01-31")
    for issue_report, value in (
        (lambda: empty.report.decision(name, 0, output_path), "0.731†"),
        (lambda: empty.report.psur(name, YEAR, output_path), "0.712†"),
        (lambda: empty.report.pccp(name, output_path), "0.731†"),
    ):
        issue_report()
        assert value in read_report_text(output_path) and "† Supplied" in read_report_text(output_path)
