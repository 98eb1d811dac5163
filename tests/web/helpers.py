"""A simulated fleet with every task type and pending action, and helpers for its console."""

import html
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urldefrag, urljoin

import numpy as np
import polars as pl

from governance.services.context import ROLES
from tests.helpers import PASSWORD, create_signer, simulate_candidate, simulate_cohort, write_policy

SIGNATURE = {"password": PASSWORD, "reason": "Checked against the record."}
PLAN = dict.fromkeys(["cause", "action", "owner", "reportability", "effectiveness"], "Recorded.")
POLICY_TEMPLATE = """
[device]
id = "{id}"
name = "{name}"
task = "{task}"
deployment = "on_release"
{extra_settings}
[[rules]]
id = "floor"
when = "candidate.{rule}"
then = "REJECT"

[[rules]]
id = "field-floor"
when = "field.{rule}"
then = "ALARM"
"""
SEQUENTIAL_RULE = """
[[rules]]
id = "pooled-floor"
when = "field.sensitivity < 0.65"
then = "ALARM"
evidence = "sequential"
"""
DOSSIER = """
manufacturer.name = "A fictional manufacturer"
device = { id = "icu", reference_standard = "Simulated outcomes." }
hazards.H-01 = "A missed case."
"""


def format_month_period(number):
    """Return the first 28 days of month `number` of 2026, as START/END."""
    return f"2026-{number:02}-01/2026-{number:02}-28"


def remove_inputs(batch):
    """Return `batch` without any lactate value, and without creatinine in every other row."""
    creatinine = pl.when(pl.int_range(pl.len()) % 2 == 0).then("creatinine")
    return batch.with_columns(lactate=pl.lit(None, pl.Float64), creatinine=creatinine)


def build_fleet(workspace, directory):
    """Populate `workspace`, with its policy files in `directory`.

    `icu` has v1 conditionally released, v2 held, an open alarm, a CAPA and a pending policy change.
    """
    workspace.register(write_policy(directory), golden=simulate_cohort("golden"))
    workspace.evaluate("icu", candidate=simulate_candidate(), version="v0")
    workspace.evaluate(
        "icu", batch=simulate_cohort("january", sensitivity=0.82), period=format_month_period(1)
    )
    drifted_batch = {"batch": simulate_cohort("february", shift=1), "period": format_month_period(2)}
    workspace.evaluate("icu", candidate=simulate_candidate(0.83, seed=1), version="v1", **drifted_batch)
    workspace.evaluate("icu", batch=simulate_cohort("march", sensitivity=0.55), period=format_month_period(3))
    workspace.evaluate("icu", batch=simulate_cohort("april").drop("label"), period=format_month_period(4))
    workspace.evaluate("icu", candidate=simulate_candidate(0.72, seed=2), version="v2")
    _register_other_devices(workspace, Path(directory))

    workspace.accounts.add("admin", PASSWORD, roles=[], full_name="Administrator")
    admin = workspace.login("admin", PASSWORD)
    for role in ROLES[:-1]:
        full_name = "Clinical Reviewer" if role == "reviewer" else role.title()
        admin.accounts.add(role, PASSWORD, roles=[role], full_name=full_name)
    workspace.register(write_policy(directory, floor=0.7), reason="The hazard analysis was revised.")
    workspace.suspend("vendor", create_signer(reason="The vendor has announced a recall."))


def _simulate_other_tasks(rng, ids):
    """Return a regression table and a multiclass table with these `ids`."""
    row_count = len(ids)
    true_values = rng.gamma(3, 2, row_count)
    stays = pl.DataFrame(
        {"id": ids, "label": true_values, "score": true_values + rng.normal(0, 1, row_count)}
    )
    labels = rng.choice(["low", "mid", "high"], row_count)
    predictions = np.where(rng.random(row_count) < 0.8, labels, "mid")
    return stays, pl.DataFrame({"id": ids, "label": labels, "score": predictions})


def _register_other_devices(workspace, directory):
    def register_device(device, name, task, rule, extra_settings="", **options):
        (file := directory / f"{device}.toml").write_text(
            POLICY_TEMPLATE.format(id=device, name=name, task=task, rule=rule, extra_settings=extra_settings)
        )
        workspace.register(file, **options)

    rng = np.random.default_rng(0)
    ids = [f"case-{row}" for row in range(300)]
    floor_rule = "sensitivity < 0.65"
    register_device("new", "Simulated new model", "binary", floor_rule)
    register_device(
        "vendor",
        "Simulated vendor model",
        "binary",
        floor_rule,
        "threshold = 0.5",
        golden=simulate_cohort("past"),
        in_use="4.2",
    )
    workspace.evaluate("vendor", batch=simulate_cohort("may"), period=format_month_period(5))

    register_device(
        "outlines", "Simulated segmentation", "per_case", "dice < 0.6", '[measures.dice]\nbetter = "higher"'
    )
    workspace.evaluate("outlines", figures={"candidate.dice": 0.74}, version="u1")
    workspace.evaluate("outlines", figures={"field.dice": 0.71}, period=format_month_period(1))
    workspace.evaluate(
        "outlines",
        figures={"candidate.dice": 0.5, "field.dice": 0.72},
        version="u2",
        period=format_month_period(2),
    )

    stays, classes = _simulate_other_tasks(rng, ids)
    field_stays, field_classes = _simulate_other_tasks(rng, [f"{case_id}b" for case_id in ids])
    classes_section = '[columns]\nclasses = ["low", "mid", "high"]'
    register_device("stay", "Simulated length of stay", "regression", "mae > 2", golden=stays)
    register_device(
        "triage", "Simulated triage", "multiclass", "accuracy < 0.7", classes_section, golden=classes
    )
    for device, cases, batch in (("stay", stays, field_stays), ("triage", classes, field_classes)):
        workspace.evaluate(device, candidate=cases.drop("label"), version="1.0")
        workspace.evaluate(device, batch=batch, period=format_month_period(6))


def issue_final_report(workspace, directory):
    """Issue a decision record of `icu` that is not a draft, and return its entry."""
    (dossier := directory / "dossier.toml").write_text(DOSSIER)
    workspace.report.record_dossier(dossier)
    return workspace.report.decision("icu", 0, directory / "final.html")


@contextmanager
def run_server(home, **environment):
    """Run `governance serve` for `home` with the extra `environment` variables, and yield its URL."""
    base_environment = {
        name: value for name, value in os.environ.items() if not name.startswith("GOVERNANCE_")
    }
    command = [sys.executable, "-m", "governance", "--home", str(home), "--json", "serve", "--port", "0"]
    with subprocess.Popen(
        command, env=base_environment | environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()
            server.wait(120)


def extract_hidden_fields(response):
    """Return the hidden form fields in `response`, as a browser would send them."""
    fields = re.findall(r'<input type="hidden" name="(csrf|seen|context)" value="([^"]*)"', response.text)
    return dict(fields)


def extract_text(response):
    """Return the text of `response` without markup."""
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def sign_action(console, page, device="icu", **fields):
    """Sign the action on `page` of `device` with `fields`, and return the new entry."""
    response = console.submit_form(f"/devices/{device}/sign/{page}", **SIGNATURE | fields)
    assert response.status_code == 303, extract_text(response)
    assert "Signed by Clinical Reviewer" in extract_text(console.client.get(response.headers["location"]))
    return console.workspace.log.find_last(actor="reviewer", device=device)


def encode_csv_upload(frame, name="file.csv"):
    """Return `frame` as the upload of a CSV file called `name`."""
    return name, frame.write_csv().encode()


def crawl_links(client, *start_paths):
    """Return the response of `client` for every page reachable from `start_paths`, by path."""
    pages, pending_paths = {}, list(start_paths)
    while pending_paths:
        if (path := pending_paths.pop()) not in pages:
            pages[path] = response = client.get(path)
            assert response.status_code == 200, path
            links = re.findall(r'<a [^>]*href="([^"]*)"', response.text)
            pending_paths += [urldefrag(urljoin(path, html.unescape(link))).url for link in links]
    return pages
