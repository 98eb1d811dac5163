"""The console in Chromium, against a server process."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from pypdf import PdfReader

from governance import Workspace
from tests.helpers import PASSWORD, create_signer, run_command, simulate_candidate
from tests.web.helpers import issue_final_report, run_server

TIMEOUT_MS = 180_000
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("GOVERNANCE_TEST_NO_SKIPS") else pytest.skip)(
            "chromium is not installed"
        )
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_ARGUMENTS, timeout=TIMEOUT_MS
        )


@pytest.fixture(scope="module")
def home(fleet_home, tmp_path_factory):
    return shutil.copytree(fleet_home, tmp_path_factory.mktemp("browser") / "home")


@pytest.fixture(scope="module")
def url(home):
    with run_server(home) as url:
        yield url


@pytest.fixture
def page(browser, url):
    """A page logged in as the reviewer, by keyboard only. A blocked or failed load fails the test."""
    with browser.new_context(base_url=url) as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
        page.goto("/")
        expect(page.get_by_label("Name")).to_be_focused()
        for text, key in (("reviewer", "Tab"), (PASSWORD, "Enter")):
            page.keyboard.type(text)
            page.keyboard.press(key)
        expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
        yield page
        # A refused or repeated form is answered with its own status code, which the browser logs.
        assert [error for error in errors if not re.search("status of (403|409)", error)] == []


def test_a_reviewer_signs_a_held_candidate_finds_the_entry_and_downloads_a_psur(page, home):
    page.get_by_role("link", name="Work queue").click()
    page.get_by_role("link", name="v2 is held for clinical review").click()
    expect(page.get_by_text("minus the reference is −0.080").first).to_be_visible()
    page.get_by_label("Accept").check()
    page.get_by_label("Reason").fill("The loss is within what the unit accepts.")
    page.get_by_label("Your password").fill(PASSWORD)
    page.get_by_role("button", name="Sign").click()
    expect(page.get_by_role("status")).to_contain_text("v2 accepted for release")
    expect(page.locator("#released")).to_have_text("v2")
    assert run_command(home, "gate", "icu", "v2").returncode == 0

    page.get_by_role("link", name="Audit log").click()
    page.get_by_label("Event").select_option(label="Review accepted")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody tr").get_by_role("link").first.click()
    expect(page.get_by_text("Clinical Reviewer (reviewer)")).to_be_visible()
    expect(page.get_by_text("The loss is within what the unit accepts.", exact=True)).to_be_visible()

    page.get_by_role("link", name="Reports").click()
    form = page.get_by_role("form", name="PSUR")
    form.get_by_label("Device").select_option("icu")
    form.get_by_label("First day").fill("2026-01-01")
    form.get_by_label("Last day").fill("2026-12-31")
    with page.expect_download() as download:
        form.get_by_role("button").click()
    assert download.value.suggested_filename == "icu-psur-2026-01-01-to-2026-12-31.pdf"
    assert "Simulated ICU model" in PdfReader(download.value.path()).pages[0].extract_text()


def test_pages_fit_a_tablet_and_every_field_has_a_label(page, home):
    with Workspace(home) as workspace:
        workspace.evaluate("icu", candidate=simulate_candidate(0.71, seed=5), version="v3")
    page.set_viewport_size({"width": 768, "height": 1024})
    device_suffixes = [
        "",
        "/figures",
        "/subgroups",
        "/drift",
        "/policy",
        "/iterations/2",
        "/sign/review?version=v3",
        "/sign/alarm",
        "/sign/capa",
    ]
    for path in [
        "/",
        "/queue",
        "/audit",
        "/audit/2",
        "/reports",
        "/account",
        "/docs",
        *(f"/devices/icu{suffix}" for suffix in device_suffixes),
    ]:
        assert page.goto(path).ok, path
        overflow_count_script = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
        assert page.locator("html, .scroll:visible").evaluate_all(overflow_count_script) == 0, path
        unlabelled_count_script = (
            "nodes => nodes.filter(node => !node.labels.length && !node.ariaLabel).length"
        )
        assert (
            page.locator(":is(input, select, textarea):visible").evaluate_all(unlabelled_count_script) == 0
        ), path


def submit_signature(page, password=PASSWORD):
    page.get_by_label("Your password").fill(password)
    page.get_by_role("button", name="Sign").click()


def test_form_text_is_signed_unchanged_after_a_wrong_password(page, home):
    reason, action = "First line.\nSecond line,\vpasted.", "Step 1.\nStep 2."
    with Workspace(home) as workspace:
        workspace.update_capa(
            "icu", create_signer(), cause="A wrong cause.", owner="Quality", effectiveness="Kept."
        )
        page.goto("/devices/icu/sign/capa")
        page.get_by_label("Root cause").fill("")
        page.get_by_label("Owner").fill("")
        page.get_by_label("Corrective and preventive action").fill(action)
        page.get_by_label("Reason").fill(reason)
        submit_signature(page, "a mistyped password")
        expect(page.get_by_role("alert")).to_contain_text("Wrong name or password")
        assert page.get_by_label("Root cause").input_value() == ""
        assert page.get_by_label("Reason").input_value() == reason
        submit_signature(page)
        expect(page.get_by_role("status")).to_contain_text("CAPA-1 updated")
        entry = workspace.log.find_last(kind="capa_update")
    assert entry["signature"]["reason"] == reason
    expected = {"cause": "", "owner": "", "action": action, "effectiveness": "Kept."}
    assert {name: entry["plan"][name] for name in expected} == expected


def test_a_second_click_on_sign_approves_a_report_once(page, home, tmp_path):
    with Workspace(home) as workspace:
        page.goto(f"/devices/icu/sign/report?report={issue_final_report(workspace, tmp_path).seq}")
        page.get_by_label("Reason").fill("Read in full.")
        # A browser sends both clicks only while the first is unanswered; a new tab keeps the form open.
        page.locator("form.signing").evaluate("form => { form.target = '_blank' }")
        for expected_text in ("Report approved", "was signed once"):
            with page.expect_popup() as popup:
                submit_signature(page)
            expect(popup.value.get_by_role("status")).to_contain_text(expected_text)
        assert workspace.log.count(kind="report_approval") == 1
