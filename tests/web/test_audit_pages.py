"""The pages of the audit log and the reports."""

import html
import re
import sqlite3
import time
from contextlib import closing
from hashlib import sha256
from urllib.parse import urljoin

import pytest

from governance import Workspace
from tests.helpers import PASSWORD
from tests.web.helpers import (
    SIGNATURE,
    extract_text,
    issue_final_report,
    sign_action,
)


def test_the_log_and_a_timeline_are_paged_without_gaps(console):
    for _ in range(60):
        console.workspace.log.append(
            "watchdog", {"message": "A simulated warning."}, device="icu", actor=console.workspace.actor
        )
    client = console.use_session("viewer")
    expected = [
        entry["seq"] for entry in console.workspace.log.find(device="icu", newest_first=True, pick=[])
    ]
    for path in ("/audit?device=icu&kind=&since=", "/devices/icu"):
        seqs = []
        while path:
            page = client.get(path).text
            seqs += map(int, re.findall(r'<td><a href="/audit/(\d+)"', page))
            older_link = re.search(r'href="([^"#]*)[^"]*">Older', page)
            path = older_link and urljoin(path, html.unescape(older_link[1]))
        assert seqs == expected
    assert "Invalid date" in client.get("/audit?since=yesterday").text


def execute_without_triggers(workspace, statement):
    with closing(sqlite3.connect(workspace.home / "audit.db")) as database, database:
        for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            database.execute(f"DROP TRIGGER {name}")
        database.execute(statement)


def run_verification(console):
    console.submit_form("/audit/verify", console.client.get("/audit"))
    deadline = time.monotonic() + 300
    while "under way" in (text := extract_text(console.client.get("/audit"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return text


def test_the_verification_state_shows_its_scope_and_time(console):
    client, workspace = console.use_session("viewer"), console.workspace
    assert "Not checked" in extract_text(client.get("/audit"))
    assert re.search(
        rf"Intact when last checked Checked [\d-]+ [\d:]+ UTC: {workspace.log.size} entries",
        run_verification(console),
    )
    workspace.deployed("icu", "v1")
    assert "1 later entry is not checked" in extract_text(client.get("/audit"))

    next(workspace.home.glob("evidence/??/*")).unlink()
    text = run_verification(console)
    assert "Verification Failed" in text and str(workspace.home) not in text

    execute_without_triggers(
        workspace, "UPDATE audit_entries SET body = replace(body, 'APPROVE', 'REJECT') WHERE seq = 2"
    )
    assert "Audit entry 2 does not match" in run_verification(console)
    assert "failed its last verification" in client.get("/queue").text


def test_a_truncated_log_is_readable_but_fails_signing_and_the_gate(console):
    headers = {"authorization": f"Bearer {console.create_token('viewer')}"}
    console.workspace.deployed("icu", "v1")
    execute_without_triggers(
        console.workspace, "DELETE FROM audit_entries WHERE seq = (SELECT max(seq) FROM audit_entries)"
    )
    client = console.use_no_credentials()
    client.post("/login", data={"name": "reviewer", "password": PASSWORD})
    gate_response = client.get("/api/devices/icu/gate?version=v1", headers=headers)
    for response in (console.submit_form("/devices/icu/sign/alarm", **SIGNATURE), gate_response):
        assert response.status_code == 500 and "governance audit verify" in response.text
    assert console.workspace.status("icu").alarm_open


def test_an_export_verifies_and_leaves_no_temporary_file(shared_console, tmp_path):
    form_page = shared_console.use_session("viewer").get("/audit")
    response = shared_console.submit_form("/audit/export", form_page, form="bundle")
    (bundle := tmp_path / "bundle.zip").write_bytes(response.content)
    assert Workspace.verify_bundle(bundle).size == shared_console.workspace.log.size
    assert shared_console.workspace.log.find_last(kind="export")["actor"]["name"] == "viewer"
    table = shared_console.submit_form("/audit/export", form_page, form="csv", device="stay").text
    assert "stay" in table and "icu" not in table
    assert not [*shared_console.workspace.home.glob("evidence/staging/*")]


@pytest.mark.parametrize("form", [{"kind": "decision", "iteration": 0}, {"kind": "pccp"}])
def test_a_downloaded_report_matches_its_recorded_hash(shared_console, form):
    client = shared_console.use_session("viewer")
    report_url = shared_console.submit_form("/reports", device="outlines", **form).headers["location"]
    entry = shared_console.workspace.log.find_last(kind="report")
    assert (entry["type"], entry["actor"]["name"]) == (form["kind"], "viewer")
    assert sha256(client.get(report_url).content).hexdigest() == entry["sha256"]
    assert f'href="{report_url}"' in client.get("/reports?device=outlines").text
    assert f'href="{report_url}"' not in client.get("/reports?device=icu").text
    assert shared_console.submit_form("/reports", device="../outlines", **form).status_code == 404


def test_a_reviewer_approves_a_final_report_and_never_a_draft(console, tmp_path):
    client, reports = console.use_session("reviewer"), console.workspace.report
    draft = reports.decision("icu", 0, tmp_path / "draft.html")
    final_report = issue_final_report(console.workspace, tmp_path)
    assert "A draft cannot be approved" in client.get(f"/devices/icu/sign/report?report={draft.seq}").text
    assert client.get(f"/reports/{draft.seq}").headers["content-disposition"].startswith("attachment")
    assert (
        sign_action(console, f"report?report={final_report.seq}")["signature"]["signed_seq"]
        == final_report.seq
    )
    assert "Approved by Clinical Reviewer" in client.get("/reports").text
