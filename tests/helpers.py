"""Shared test helpers: the command as a process, and a small simulated device."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import polars as pl

from governance import Signer

PASSWORD = "a long test password"
FEATURES = ["heart_rate", "lactate", "creatinine"]

POLICY = """
[device]
id = "icu"
name = "Simulated ICU model"
threshold = 0.5
deployment = "{deployment}"
{device}

[columns]
numeric = ["heart_rate", "lactate", "creatinine"]
subgroups = ["site"]
{columns}

[[rules]]
id = "floor"
when = "candidate.sensitivity < {floor}"
then = "REJECT"
hazard = "H-01"
rationale = "Too many patients missed."

[[rules]]
id = "regression"
when = "candidate_vs_reference.sensitivity < -0.05"
then = "CLINICAL REVIEW"

[[rules]]
id = "drift"
when = "drift.score >= 0.30"
then = "CONDITIONAL APPROVAL"
condition = "Check on recent patients."

[[rules]]
id = "field-floor"
when = "field.sensitivity < 0.65"
then = "ALARM"
{extra}
"""


def write_policy(directory, *, deployment="on_release", floor=0.65, device="", columns="", extra=""):
    path = Path(directory) / "icu.toml"
    path.write_text(
        POLICY.format(deployment=deployment, floor=floor, device=device, columns=columns, extra=extra)
    )
    return path


def simulate_cohort(name, *, rows=600, sensitivity=0.8, shift=0.0, seed=0):
    """Return `rows` simulated cases, a third positive, with exactly `sensitivity` at the threshold 0.5."""
    rng = np.random.default_rng([seed, *name.encode()])
    label = (np.arange(rows) % 3 == 0).astype(int)
    rank = np.where(label, label.cumsum() / label.sum(), (1 - label).cumsum() / (1 - label).sum())
    flagged = np.where(label, rank <= sensitivity, rank <= 0.15)
    columns = {"id": [f"{name}-{row}" for row in range(rows)], "label": label}
    columns["score"] = np.where(flagged, rng.uniform(0.5, 1, rows), rng.uniform(0, 0.499, rows))
    columns["site"] = rng.choice(["north", "south"], rows)
    return pl.DataFrame(columns | {feature: rng.normal(shift, 1, rows) for feature in FEATURES})


def simulate_candidate(sensitivity=0.8, seed=0):
    """Return scores on `simulate_cohort("golden")`. Each `seed` gives a different model."""
    return simulate_cohort("golden", sensitivity=sensitivity, seed=seed).select("id", "score")


def create_signer(user="reviewer", reason="Checked against the record."):
    return Signer(user, PASSWORD, reason)


def run_command(home, *arguments, env=None, **options):
    """Run `governance` with `arguments` as a subprocess, in the workspace `home`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GOVERNANCE_")}
    environment = inherited | ({"GOVERNANCE_HOME": str(home)} if home else {}) | (env or {})
    command = [sys.executable, "-m", "governance", *map(str, arguments)]
    options.setdefault("input", "")
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in process.stderr, process.stderr
    return process


def run_json_command(home, *arguments, **options):
    process = run_command(home, *arguments, "--json", **options)
    return process.returncode, json.loads(process.stdout)


def iter_sepsis_submissions(shared):
    """Yield each of the sepsis case's submissions, as keyword arguments of `evaluate`."""
    for file in sorted((shared / "cases/sepsis").glob("*/submission.toml")):
        keys = tomllib.loads(file.read_text())
        yield {
            name: file.parent / value if name in ("candidate", "batch") else value
            for name, value in keys.items()
        }


def assert_figures(figures, expected):
    for name, parts in expected.items():
        for part, value in parts.items():
            actual = figures[name][part]
            if value is None:
                assert actual is None and figures[name]["reason"], name
            else:
                assert abs(actual - value) <= (1e-9 if part == "value" else 1e-6), (name, part)


def assert_iteration(entry, expected):
    """Assert that `entry`, as JSON, matches `expected`, one item of the sepsis case's results."""
    for key in ("iteration", "decision", "alarm", "released"):
        assert entry[key] == expected[key], key
    assert [rule["id"] for rule in entry["rules"] if rule["state"] == "fired"] == expected["fired"]
    assert_figures(entry["figures"], expected["figures"])
