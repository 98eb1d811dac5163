"""The pages of devices and iterations."""

import re

from governance.history.registry import TITLES_BY_KIND
from tests.helpers import create_signer, simulate_candidate, simulate_cohort, write_policy
from tests.web.helpers import (
    SEQUENTIAL_RULE,
    SIGNATURE,
    crawl_links,
    extract_text,
    format_month_period,
    remove_inputs,
    sign_action,
)


def test_every_link_resolves_for_every_task_type(console):
    pages = crawl_links(console.use_session("reviewer"), "/")
    for device in ("icu", "vendor", "outlines", "stay", "triage"):
        assert (
            f"/devices/{device}/iterations/0" in pages and "<svg" in pages[f"/devices/{device}/figures"].text
        )
    for path, page in pages.items():
        assert path.startswith("/") and not re.search(r"<script|<style| style=|src=", page.text), path
    assert "Nothing has been submitted yet" in pages["/devices/new"].text


def test_user_text_is_html_escaped(console):
    markup = '<b id="x">&?#/'
    console.workspace.evaluate("icu", candidate=simulate_candidate(0.71, seed=4), version=markup)
    console.workspace.update_capa("icu", create_signer(reason=markup), cause=markup, owner=markup)
    client = console.use_session("reviewer")
    last_seq = console.workspace.log.size - 1
    paths = [
        "/queue",
        "/audit",
        f"/audit/{last_seq}",
        "/devices/icu",
        "/devices/icu/iterations/6",
        "/devices/icu/sign/capa",
    ]
    review = re.findall(r'href="(/devices/icu/sign/review[^"]*)"', client.get("/queue").text)[-1]
    for path in (*paths, review):
        page = client.get(path)
        assert markup in extract_text(page) and "<b id" not in page.text, path


def test_devices_are_sorted_by_urgency_and_new_entries_invalidate_their_trends(console):
    client = console.use_session("viewer")
    page = client.get("/")
    assert re.findall(r'scope="row"><a href="/devices/(\w+)"', page.text)[:3] == ["vendor", "icu", "outlines"]
    assert "0.550" in page.text and "0.915" not in page.text
    console.workspace.evaluate(
        "icu", batch=simulate_cohort("may", sensitivity=0.915), period=format_month_period(5)
    )
    assert "0.915" in client.get("/").text


def test_batches_without_dates_are_charted_by_iteration(console):
    for value in (0.8, 0.7):
        console.workspace.evaluate("new", figures={"field.sensitivity": value})
    assert re.search(
        r">Iter. 0</text>\s*<text[^>]*>Iter. 1<", console.use_session("viewer").get("/devices/new").text
    )


def test_an_iteration_shows_its_reasons_charts_and_comparison(console):
    text = extract_text(console.use_session("viewer").get("/devices/icu/iterations/5"))
    assert "held for a reviewer" in text and "minus the reference is −0.080" in text
    assert re.search(r"Sensitivity 0\.720 \(.*?\) 0\.830 \(.*?\) −0\.110", text)
    assert "MLcps polygon of v2, v1" in text and "MSDA plot" in text


def test_pages_show_pooled_evidence_thresholds_missing_inputs_and_withheld_results(console, tmp_path):
    workspace, client = console.workspace, console.use_session("viewer")
    workspace.register(write_policy(tmp_path, extra=SEQUENTIAL_RULE), reason="Pool the evidence.")
    workspace.approve_policy("icu", create_signer())
    assert "false-alarm budget of 5% a year" in extract_text(client.get("/devices/icu/policy"))

    entry = workspace.evaluate(
        "icu", batch=remove_inputs(simulate_cohort("may")), period=format_month_period(5)
    )
    text = extract_text(client.get(f"/devices/icu/iterations/{entry.iteration}"))
    pooled = entry.rules[-1].pooled
    assert f"pooled-floor {pooled.figure.value:.3f}" in text
    assert f"{pooled.batch_count} batches {pooled.window.replace('/', ' to ')}" in text
    assert "scored and labelled, at the threshold 0.5" in text
    assert "lactate is wholly missing" in text
    assert "lactate is wholly missing" in extract_text(client.get("/devices/icu/drift"))

    entry = workspace.evaluate("icu", batch=simulate_cohort("few", rows=3), period=format_month_period(6))
    assert "too few patients" in extract_text(client.get(f"/devices/icu/iterations/{entry.iteration}"))
    for path in ("", "/figures", "/subgroups", "/drift"):
        assert client.get(f"/devices/icu{path}").status_code == 200


def test_an_iteration_shows_the_latest_evaluation_of_its_batch(console):
    console.workspace.labels("icu", simulate_cohort("april")["id", "label"])
    text = extract_text(console.use_session("viewer").get("/devices/icu/iterations/4"))
    assert "v1 in the field Clear" in text and "first read “undetermined”" in text


def test_a_resubmitted_version_is_not_shown_as_released(console):
    console.workspace.evaluate(
        "icu",
        candidate=simulate_candidate(),
        version="v0",
        batch=simulate_cohort("may"),
        period=format_month_period(5),
    )
    client = console.use_session("viewer")
    text = extract_text(client.get("/devices/icu/iterations/6"))
    assert "v0 Approve" in text and "released nothing. v1 stayed the released version" in text
    assert extract_text(client.get("/devices/icu")).count("Sent again; v1 stayed released") == 1
    assert "so it was released" in extract_text(client.get("/devices/icu/iterations/0"))


def test_a_revoked_release_is_shown_wherever_the_release_is(console, tmp_path):
    workspace, client = console.workspace, console.use_session("reviewer")
    workspace.register(write_policy(tmp_path, floor=0.9), reason="The floor was too low.")
    workspace.approve_policy("icu", create_signer())
    workspace.evaluate("icu", candidate=simulate_candidate(0.83, seed=1), version="v1", retest="A new floor.")
    assert "v1 Revoked v1 is live" in extract_text(client.get("/"))
    assert "still recorded as live" in client.get("/devices/icu").text
    assert "The release of v1 was revoked" in extract_text(client.get("/devices/icu/iterations/6"))
    workspace.suspend("icu", create_signer())
    assert "Nothing passes the gate yet" in client.get("/devices/icu/sign/suspension").text


def test_a_corrected_batch_is_marked_where_its_alarm_is_signed(console):
    console.workspace.evaluate(
        "icu", batch=simulate_cohort("march again"), period=format_month_period(3), correction=True
    )
    client = console.use_session("reviewer")
    assert "A correction has since replaced this batch" in client.get("/devices/icu/sign/alarm").text
    assert "replaces that of iteration 3" in extract_text(client.get("/devices/icu/iterations/6"))
    assert extract_text(client.get("/devices/icu")).count("Batch replaced by a correction") == 1


def test_subgroups_come_from_the_latest_batch_that_has_labels(console):
    assert "v1, 2026-03-01 to 2026-03-28" in extract_text(
        console.use_session("viewer").get("/devices/icu/subgroups")
    )


def test_erased_scores_are_reported_and_their_held_candidate_can_still_be_declined(console):
    workspace, client = console.workspace, console.use_session("reviewer")
    for version in ("v0", "v2"):
        scores = workspace.log.find_last(
            kind="iteration", version=version, decision=["APPROVE", "CLINICAL REVIEW"]
        )
        admin = workspace.with_principal("admin", frozenset(["admin"]))
        admin.erase(scores["evidence"]["candidate"]["sha256"], "A patient asked.")
    entry = workspace.evaluate("icu", candidate=simulate_candidate(seed=8), version="v3")
    assert "1 earlier file had been erased" in client.get("/devices/icu/iterations/6").text
    assert f"erased or lost {entry.lost[0]}" in extract_text(client.get(f"/audit/{entry.seq}"))
    assert "can only be declined" in client.get("/devices/icu/sign/review?version=v2").text
    response = console.submit_form("/devices/icu/sign/review?version=v2", verdict="accept", **SIGNATURE)
    assert response.status_code >= 400 and workspace.status("icu").released == "v1"
    assert sign_action(console, "review?version=v2", verdict="decline")["kind"] == "decline"


def test_daemon_entries_have_titles_and_pages(console):
    workspace, client = console.workspace, console.use_session("viewer")
    for kind, payload, device in (
        ("watchdog", {"event": "overdue", "message": "No batch has come.", "iterations": []}, "icu"),
        ("labels_query", {"for_iteration": 4, "new": False}, "icu"),
        ("report_filed", {"report": 3}, "icu"),
        ("verification", {"size": 3, "root": "00", "evidence_files": 1}, None),
        ("checkpoint", {"size": 3, "file": "a.checkpoint"}, None),
    ):
        entry = workspace.log.append(kind, payload, device=device, actor=workspace.actor)
        assert f"Entry {entry['seq']}: {TITLES_BY_KIND[kind]}" in client.get(f"/audit/{entry['seq']}").text
    assert "Daemon warning No batch has come." in extract_text(client.get("/devices/icu"))
    assert "daemon last found it intact" in client.get("/audit").text
