"""Every signed action is bound to the state that its page showed, and signs once."""

import re
from dataclasses import replace

import pytest

from governance import RefusedError
from governance.services.signed_actions.device_state import SUSPEND
from governance.services.signed_actions.registry import SIGNED_ACTIONS
from tests.helpers import PASSWORD, create_signer, simulate_cohort
from tests.web.helpers import (
    PLAN,
    SIGNATURE,
    crawl_links,
    extract_text,
    format_month_period,
    issue_final_report,
    sign_action,
)

FORMS_BY_KIND = {
    "acceptance": ("review?version=v2", {"verdict": "accept"}),
    "decline": ("review?version=v2", {"verdict": "decline"}),
    "conditions_closed": ("conditions?version=v1", {}),
    "acknowledgement": ("alarm", {}),
    "rollback": ("rollback", {"target": "v0"}),
    "suspension": ("suspend", {}),
    "resumption": ("suspension", {}),
    "capa_update": ("capa", {"cause": "A unit changed."}),
    "capa_closure": ("capa-closure", {}),
    "policy_approval": ("policy", {}),
    "report_approval": ("report?report=", {}),
}


@pytest.mark.parametrize("kind", FORMS_BY_KIND)
def test_an_action_is_refused_after_a_state_change_and_then_signs_once(console, tmp_path, kind):
    workspace, (page, fields) = console.workspace, FORMS_BY_KIND[kind]
    if kind == "resumption":
        workspace.suspend("icu", create_signer())
    elif kind == "capa_closure":
        workspace.acknowledge("icu", create_signer())
        workspace.update_capa("icu", create_signer(), **PLAN)
    elif kind == "report_approval":
        page += str(issue_final_report(workspace, tmp_path).seq)
    path, form = f"/devices/icu/sign/{page}", SIGNATURE | fields
    first_page = console.use_session("reviewer").get(path)
    assert (
        workspace.evaluate("icu", batch=simulate_cohort("may"), period=format_month_period(5)).alarm
        == "CLEAR"
    )

    second_page = console.submit_form(path, first_page, **form)
    assert "changed since it was shown" in extract_text(second_page)
    assert workspace.log.count(kind=kind, device="icu") == 0

    responses = [console.submit_form(path, second_page, **form) for _ in range(2)]
    assert responses[0].status_code == 303 and "was signed once" in extract_text(responses[1])
    assert workspace.log.count(kind=kind, device="icu") == 1


def test_a_wrong_password_does_not_hide_a_state_change(console):
    path = "/devices/icu/sign/suspend"
    form_page = console.use_session("reviewer").get(path)
    assert "new state" not in extract_text(console.submit_form(path, form_page, password="wrong"))
    console.workspace.evaluate("icu", batch=simulate_cohort("may"), period=format_month_period(5))
    assert "new state" in extract_text(console.submit_form(path, form_page, password="wrong"))


def test_a_reviewer_approves_a_report_once(console, tmp_path):
    workspace = console.workspace
    report = issue_final_report(workspace, tmp_path)
    workspace.report.approve("icu", report.seq, create_signer())
    with pytest.raises(RefusedError, match="already approved this report"):
        workspace.report.approve("icu", tmp_path / report.file, create_signer(reason="Another reason."))


def test_a_report_target_from_a_client_is_not_opened_as_a_file(console, tmp_path):
    path = tmp_path / issue_final_report(console.workspace, tmp_path).file
    response = console.use_session("reviewer").get("/devices/icu/sign/report", params={"version": str(path)})
    assert response.status_code == 404


def test_a_registered_action_needs_no_route_or_template(console, monkeypatch):
    monkeypatch.setitem(SIGNED_ACTIONS, "suspension", replace(SUSPEND, page="halt", title="Halt the device"))
    text = extract_text(console.use_session("reviewer").get("/devices/icu/sign/halt"))
    assert "Halt the device" in text and "Released version: v1" in text
    assert console.submit_form("/devices/icu/sign/halt", **SIGNATURE).status_code == 303
    assert console.workspace.status("icu").suspended


def test_a_duplicate_form_submission_signs_once_and_shows_the_signature(console):
    path, form = "/devices/icu/sign/review?version=v2", SIGNATURE | {"verdict": "accept"}
    form_page = console.use_session("reviewer").get(path)
    first, second = (console.submit_form(path, form_page, **form) for _ in range(2))
    assert (first.status_code, second.status_code) == (303, 409)
    assert "v2 accepted for release after clinical review Clinical Reviewer" in extract_text(second)
    assert console.workspace.log.count(kind="acceptance") == 1


def test_a_reviewer_can_empty_the_queue(console):
    client, workspace = console.use_session("reviewer"), console.workspace
    assert '+when = "candidate.sensitivity < 0.7"' in extract_text(client.get("/devices/icu/sign/policy"))
    assert sign_action(console, "policy")["kind"] == "policy_approval"
    assert sign_action(console, "review?version=v2", verdict="decline")["kind"] == "decline"
    assert "Check on recent patients." in client.get("/devices/icu/sign/conditions?version=v1").text
    assert sign_action(console, "conditions?version=v1")["kind"] == "conditions_closed"
    assert "Acknowledge it" in client.get("/devices/icu/sign/capa-closure").text
    assert sign_action(console, "alarm")["kind"] == "acknowledgement"
    assert "cannot be closed until" in console.submit_form("/devices/icu/sign/capa-closure", **SIGNATURE).text
    assert sign_action(console, "capa", due="2031-05-01", **PLAN)["plan"]["due"].startswith("2031-05-01")
    assert sign_action(console, "capa-closure")["kind"] == "capa_closure"
    assert workspace.status("icu").waiting == [] and workspace.status("icu").released == "v1"
    crawl_links(client, "/devices/icu/policy")


def test_a_reviewer_rolls_back_suspends_and_resumes(console):
    client, workspace = console.use_session("reviewer"), console.workspace
    assert re.findall(r'name="target" value="(\w+)"', client.get("/devices/icu/sign/rollback").text) == ["v0"]
    sign_action(console, "rollback", target="v0")
    assert "No earlier version is still cleared" in client.get("/devices/icu/sign/rollback").text
    sign_action(console, "suspend")
    assert not workspace.gate("icu", "v0")
    sign_action(console, "suspension")
    assert workspace.gate("icu", "v0")
    assert sign_action(console, "suspend", "new")["kind"] == "suspension"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"password": "wrong"}, "Wrong name or password"),
        ({"reason": " "}, "requires a reason"),
        ({"verdict": ""}, "choose accept or decline"),
        ({"seen": ""}, "identify the previewed entry"),
        ({"user": "admin"}, "not permitted"),
    ],
)
def test_an_incomplete_signature_releases_nothing(console, change, message):
    console.use_session("reviewer")
    response = console.submit_form(
        "/devices/icu/sign/review?version=v2", **SIGNATURE | {"verdict": "accept"} | change
    )
    assert message in extract_text(response) and PASSWORD not in response.text
    assert console.workspace.status("icu").held == ["v2"]


def test_a_signature_is_refused_if_the_record_changed_since_it_was_shown(console):
    path = "/devices/icu/sign/alarm"
    form_page = console.use_session("reviewer").get(path)
    console.workspace.evaluate(
        "icu", batch=simulate_cohort("may", sensitivity=0.4), period=format_month_period(5)
    )
    refusal_page = console.submit_form(path, form_page, **SIGNATURE)
    assert (
        "has changed since it was shown" in extract_text(refusal_page)
        and console.workspace.status("icu").alarm_open
    )
    assert "0.400" in extract_text(refusal_page) and SIGNATURE["reason"] in refusal_page.text
    assert console.submit_form(path, refusal_page, **SIGNATURE).status_code == 303


def test_a_review_is_refused_after_an_alarm_that_its_page_did_not_show(console):
    path, form = "/devices/icu/sign/review?version=v2", SIGNATURE | {"verdict": "accept"}
    form_page = console.use_session("reviewer").get(path)
    alarm = console.workspace.evaluate(
        "icu", batch=simulate_cohort("may", sensitivity=0.4), period=format_month_period(5)
    )
    refusal_page = console.submit_form(path, form_page, **form)
    assert "has changed since it was shown" in extract_text(refusal_page) and "0.400" in extract_text(
        refusal_page
    )
    assert console.workspace.status("icu").held == ["v2"]
    console.submit_form(path, refusal_page, **form)
    assert console.workspace.log.find_last(kind="acceptance")["alarms"] == [alarm.seq]


def test_a_stale_capa_form_shows_what_it_would_replace(console):
    form_page = console.use_session("reviewer").get("/devices/icu/sign/capa")
    console.workspace.update_capa("icu", create_signer(), cause="A unit changed.")
    text = extract_text(
        console.submit_form("/devices/icu/sign/capa", form_page, cause="A sensor failed.", **SIGNATURE)
    )
    assert "A unit changed." in text and "A sensor failed." in text
