import json
import sqlite3
from hashlib import sha256
from pathlib import Path

import pytest
from pypdf import PdfReader

from governance import Workspace
from governance.audit.errors import IntegrityError
from governance.errors import GovernanceError, NotAllowedError, NotFoundError, RefusedError
from tests.helpers import (
    PASSWORD,
    create_signer,
    run_command,
    run_json_command,
    simulate_cohort,
    write_policy,
)
from tests.reports.helpers import YEAR, Text, read_report_text, write_dossier


def test_an_issued_file_is_identified_by_its_hash_and_an_edited_one_is_not(icu, tmp_path):
    output_path = tmp_path / "new folder" / "record.pdf"
    exit_code, entry = run_json_command(
        icu.home, "report", "decision", "icu", "--iteration", 0, "--out", output_path
    )
    assert (exit_code, entry["kind"], entry["sha256"]) == (
        0,
        "report",
        sha256(output_path.read_bytes()).hexdigest(),
    )
    assert output_path.read_bytes().startswith(b"%PDF") and entry["log_size"] == entry["seq"]
    exit_code, check_result = run_json_command(icu.home, "report", "check", output_path)
    assert (exit_code, check_result["issued"], check_result["approved"], check_result["report"]["seq"]) == (
        0,
        True,
        False,
        entry["seq"],
    )

    output_path.write_bytes(output_path.read_bytes() + b"\n")
    process = run_command(icu.home, "report", "check", output_path)
    assert process.returncode == 1 and "NOT ISSUED" in process.stdout
    assert icu.audit.verify().size == entry["seq"] + 1


def test_a_log_that_does_not_verify_gives_no_report(icu, tmp_path):
    with sqlite3.connect(icu.home / "audit.db") as database:
        for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            database.execute(f"DROP TRIGGER {name}")
        database.execute("UPDATE audit_entries SET body = replace(body, 'v0', 'v9') WHERE seq = 2")
    with pytest.raises(IntegrityError, match="entry 2") as exception_info:
        icu.report.pccp("icu", tmp_path / "out.html")
    assert exception_info.value.exit_code == 1 and not (tmp_path / "out.html").exists()


def test_reports_can_be_issued_after_the_erasure_of_evidence(icu, tmp_path):
    for entry in icu.log.find(kind=["policy", "iteration"]):
        for file in entry["evidence"].values():
            icu.erase(file["sha256"], "A patient asked.")
    icu.report.decision("icu", 0, output_path := tmp_path / "out.html")
    assert "Sensitivity 0.800" in read_report_text(output_path)


def test_a_key_issues_once_and_rewrites_the_same_file(icu, tmp_path):
    first = icu.report.psur("icu", YEAR, output_path := tmp_path / "out.html", key="2026")
    output_path.unlink()
    reissue = icu.report.psur("icu", YEAR, output_path, key="2026")
    assert (reissue.seq, reissue.repeated, icu.log.count(kind="report")) == (first.seq, True, 1)
    assert icu.report.check(output_path).report.seq == first.seq


def test_a_report_on_a_period_is_not_treated_as_a_batch(icu, tmp_path):
    icu.report.psur("icu", YEAR, tmp_path / "out.html")
    assert (
        icu.evaluate("icu", batch=simulate_cohort("a"), period="2026-01-01/2026-01-31").previous_batch is None
    )


def test_no_file_appears_without_its_entry(icu, tmp_path):
    (icu.home / "signing.key").unlink()
    with pytest.raises(GovernanceError, match="Nothing was recorded"):
        icu.report.pccp("icu", tmp_path / "out" / "out.html")
    assert list((tmp_path / "out").iterdir()) == []


def test_an_entry_whose_file_could_not_be_written_reports_the_path_of_its_copy(icu, tmp_path):
    output_path, reports = tmp_path / "out.pdf", icu.report
    reports.pdf_renderer = lambda *_: output_path.mkdir() or b"%PDF"
    with pytest.raises(GovernanceError, match="is issued as entry 3, and stored as") as exception_info:
        reports.pccp("icu", output_path)
    assert Path(str(exception_info.value).split("stored as ")[1]).read_bytes() == b"%PDF"


def test_bad_requests_are_refused_with_their_cause_and_record_nothing(icu, tmp_path):
    reports, output_path, size = icu.report, tmp_path / "out.html", icu.log.size
    for request, cause in (
        (lambda: reports.pccp("icv", output_path), "did you mean 'icu'"),
        (lambda: reports.decision("icu", 1, output_path), "the last is 0"),
        (lambda: reports.psur("icu", "2026", output_path), "START/END"),
        (lambda: reports.psur("icu", "1900-01-01/2026-01-01", output_path), "at most 25 years"),
        (lambda: reports.comparison("icu", output_path), "no comparison yet"),
        (lambda: reports.pccp("icu", icu.home / "audit.db"), "inside the workspace"),
        (lambda: reports.pccp("icu", tmp_path), "not a regular file"),
        (lambda: reports.pccp("icu", output_path, templates=tmp_path / "none"), "not a directory"),
        (lambda: reports.check(output_path), "cannot be read"),
    ):
        with pytest.raises(RefusedError, match=cause):
            request()
    assert icu.log.size == size and not output_path.exists()


def test_without_pango_the_error_is_clear_and_stdout_holds_only_json(icu, tmp_path):
    (tmp_path / "weasyprint.py").write_text("print('advice')\nraise OSError('cannot load library')")
    arguments = ("report", "pccp", "icu", "--out", tmp_path / "out.pdf", "--json")
    process = run_command(icu.home, *arguments, env={"PYTHONPATH": str(tmp_path)})
    assert process.returncode == 1 and "requires Pango" in json.loads(process.stdout)["error"]
    assert icu.log.count(kind="report") == 0


def test_an_approval_is_bound_to_its_file_and_shown_on_later_issues(reviewed, tmp_path):
    reports, output_path = reviewed.report, tmp_path / "out.html"
    reports.decision("icu", 0, output_path)
    with pytest.raises(RefusedError, match="a draft cannot be approved"):
        reports.approve("icu", output_path, create_signer())
    with pytest.raises(NotFoundError):
        reports.approve("icu", 2, create_signer())

    reports.record_dossier(write_dossier(tmp_path))
    final = reports.decision("icu", 0, output_path)
    command = ("report", "approve", "icu", output_path, "--user", "reviewer", "--reason", "Read in full.")
    assert run_command(reviewed.home, *command, input=PASSWORD).returncode == 0
    later = reports.decision("icu", 0, reissue_path := tmp_path / "again.html")
    check_result = reports.check(output_path)
    assert ([approval.signed_seq for approval in check_result.approvals], check_result.later) == (
        [final.seq],
        [later.seq],
    )
    approval_time = f"{check_result.approvals[0].time:%Y-%m-%d %H:%M} UTC"
    assert read_report_text(reissue_path).has_in_order(
        "Clinical Reviewer", approval_time, "Report approved", "Read in full."
    )
    assert not reports.check(reissue_path).approvals


def test_approving_one_s_own_issue_requires_self_review_and_is_shown(reviewed, tmp_path):
    reports, output_path = reviewed.login("reviewer", PASSWORD).report, tmp_path / "out.html"
    reports.record_dossier(write_dossier(tmp_path))
    issued = reports.decision("icu", 0, output_path)
    with pytest.raises(NotAllowedError, match="another reviewer"):
        reports.approve("icu", issued.seq, create_signer())
    reviewed.register(write_policy(tmp_path, device="self_review = true"), reason="One person.")
    reviewed.approve_policy("icu", create_signer())
    reports.approve("icu", issued.seq, create_signer())
    reports.decision("icu", 0, output_path)
    assert "Self-review" in read_report_text(output_path)


def test_a_viewer_may_issue_a_report_but_not_record_a_dossier(icu, tmp_path):
    reports = icu.with_principal("auditor", frozenset({"viewer"})).report
    assert reports.pccp("icu", tmp_path / "out.html").actor.name == "auditor"
    with pytest.raises(NotAllowedError):
        reports.record_dossier(write_dossier(tmp_path))


def test_the_workspace_s_templates_and_logo_are_used(icu, tmp_path):
    (template_directory := icu.home / "templates").mkdir()
    (template_directory / "logo.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 9 9"/>'
    )
    (template_directory / "custom.css").write_text("h1 { color: teal }")
    (template_directory / "decision.html").write_text(
        '{% extends "default/decision.html" %}{% block front %}Form QF-7: {{ entry.decision }}{% endblock %}'
    )
    icu.report.decision("icu", 0, output_path := tmp_path / "out.html")
    assert read_report_text(output_path).has_in_order("Form QF-7: APPROVE", "Criteria and outcomes")
    assert "color: teal" in output_path.read_text() and 'src="data:image/svg+xml' in output_path.read_text()


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ledger._reader }}", "SecurityError"),
        ("{{ entry.__class__.__mro__ }}", "SecurityError"),
        ("{{ entry.parse_file('SECRET') }}", "SecurityError"),
        ("{% include 'secret.txt' %}", "TemplateNotFound"),
        ("<img src='file://SECRET'>", "cannot fetch URLs"),
        ("<img src='SECRET'>", "cannot fetch URLs"),
        ("<link rel='attachment' href='file://SECRET'>", "cannot fetch URLs"),
        ("<style>@import 'file://SECRET';</style>", "cannot fetch URLs"),
        ("\n{% if %}", "decision.html: line 2"),
    ],
)
def test_a_template_can_access_only_the_report_s_data(icu, tmp_path, template, cause):
    (secret := tmp_path / "secret.txt").write_text("private")
    (tmp_path / "decision.html").write_text(template.replace("SECRET", str(secret)))
    with pytest.raises(RefusedError, match=cause):
        icu.report.decision("icu", 0, tmp_path / "out.pdf", templates=tmp_path)
    assert icu.log.count(kind="report") == 0


def test_reports_read_a_log_in_postgresql(postgres_url, tmp_path):
    with Workspace.create(tmp_path / "home", database_url=postgres_url) as workspace:
        workspace.register(write_policy(tmp_path), golden=simulate_cohort("golden"), in_use="v0")
        workspace.evaluate("icu", batch=simulate_cohort("a", sensitivity=0.6), period="2026-01-01/2026-01-31")
        workspace.report.psur("icu", YEAR, output_path := tmp_path / "out.html")
        assert read_report_text(output_path).has_in_order(
            "1 alarm in 1 batch", "Sensitivity 0.600", "no approval implied"
        )
        assert workspace.report.check(output_path)


@pytest.mark.parametrize("kind", ["decision", "psur"])
def test_the_contents_give_each_section_s_page_and_the_layout_converges(icu, tmp_path, caplog, kind):
    with caplog.at_level("INFO", "weasyprint.progress"):
        getattr(icu.report, kind)(
            "icu", 0 if kind == "decision" else YEAR, output_path := tmp_path / "out.pdf"
        )
    pdf = PdfReader(output_path)
    sections = [bookmark for bookmark in pdf.outline[1] if not isinstance(bookmark, list)]
    pages = [pdf.get_destination_page_number(bookmark) + 1 for bookmark in sections]
    assert len(set(pages)) > 2
    cover = Text(pdf.pages[0].extract_text(extraction_mode="layout"))
    for section, page in zip(sections, pages, strict=True):
        assert f"{section.title} {page}" in cover
    assert 1 <= sum("Repagination" in line for line in caplog.messages) <= 2
