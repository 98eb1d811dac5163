"""Real patients and published tables, against results that were computed independently."""

import csv
import json
import re

import polars as pl
import pytest

from tests.helpers import (
    assert_figures,
    assert_iteration,
    iter_sepsis_submissions,
    run_command,
    run_json_command,
)

PATIENT_ID_PATTERN = r"p\d{6}"


def read_patient_ids(directory):
    """Return the patient ids in all CSV and Parquet files under `directory`."""
    frames = [pl.read_csv(path, columns=["patient_id"]) for path in directory.rglob("*.csv")]
    frames += [pl.read_parquet(path, columns=["patient_id"]) for path in directory.rglob("*.parquet")]
    return set(pl.concat(frames)["patient_id"])


def test_the_sepsis_case_gives_its_expected_results_on_the_command_line(shared, tmp_path):
    case_directory = shared / "cases/sepsis"
    home = tmp_path / "home"
    assert run_command(home, "init").returncode == 0
    registered = run_command(
        home, "register", case_directory / "policy.toml", "--golden", case_directory / "golden.csv"
    )
    assert "Too few values to watch for drift: EtCO2" in registered.stdout

    exit_codes = []
    expected_entries = json.loads((case_directory / "expected.json").read_text())
    for submission, expected_entry in zip(iter_sepsis_submissions(shared), expected_entries, strict=True):
        options = [
            part for name, value in submission.items() if name != "device" for part in (f"--{name}", value)
        ]
        exit_code, entry = run_json_command(home, "evaluate", "sepsis", *options)
        assert_iteration(entry, expected_entry)
        exit_codes.append(exit_code)
    assert exit_codes == [0, 0, 0, 0, 5, 3, 6, 4]

    exit_code, labels_entry = run_json_command(
        home, "labels", "sepsis", case_directory / "late-labels-06.csv"
    )
    assert (exit_code, labels_entry["iteration"], labels_entry["alarm"], labels_entry["decision"]) == (
        0,
        6,
        "CLEAR",
        None,
    )
    assert_figures(
        labels_entry["figures"], json.loads((case_directory / "late-labels-06.expected.json").read_text())
    )

    _, entries = run_json_command(home, "audit", "list", "--kind", "iteration")
    assert entries[-1] == entry
    log_text = run_command(home, "audit", "list", "--json").stdout
    patient_ids = read_patient_ids(case_directory)
    assert patient_ids and all(re.fullmatch(PATIENT_ID_PATTERN, patient_id) for patient_id in patient_ids)
    assert patient_ids.isdisjoint(re.findall(PATIENT_ID_PATTERN, log_text))
    _, status = run_json_command(home, "status", "sepsis")
    assert (status["released"], status["held"], status["frozen"]) == ("gbm-3", ["gbm-5"], True)
    assert run_command(home, "audit", "verify").returncode == 0
    exit_code, replay = run_json_command(home, "audit", "replay", "sepsis")
    assert (exit_code, replay["recomputed"], replay["differences"]) == (0, 9, [])


def evaluate_published_table(shared, workspace, name):
    workspace.register(shared / "cases" / name / "policy.toml")
    with (shared / "cases" / name / "table.csv").open() as file:
        for row in csv.DictReader(file):
            figures = {column: float(value) for column, value in row.items() if "." in column and value}
            yield row, workspace.evaluate(name, figures=figures, version=f"v{row['iteration']}")


@pytest.mark.parametrize(("name", "row_count"), [("published-sepsis", 11), ("published-glioma", 12)])
def test_the_published_tables_give_their_expected_decisions_and_alarms(shared, empty, name, row_count):
    results = list(evaluate_published_table(shared, empty, name))
    assert len(results) == row_count
    for row, entry in results:
        assert (entry.decision, entry.alarm or "") == (row["expected_decision"], row["expected_alarm"]), row
    assert empty.replay(name).differences == []


def test_the_published_mlcps_values_are_derived_from_the_supplied_figures(shared, empty):
    for row, entry in evaluate_published_table(shared, empty, "published-sepsis"):
        assert entry.figures["candidate.mlcps"].value == pytest.approx(
            float(row["published_mlcps"]), abs=0.001
        )
