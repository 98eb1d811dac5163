"""Comparison with independently computed metric values on real patient data."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest

from governance.metrics.dataset import Cases, Categories
from governance.metrics.differences import compute_paired_differences, compute_unpaired_difference
from governance.metrics.drift.univariate import compute_numeric_drift, summarize_drift
from governance.metrics.intervals import Z
from governance.metrics.mlcps import derive_mlcps
from governance.metrics.performance import Performance
from governance.metrics.results import Figure
from governance.metrics.settings import MLcpsSettings, Settings
from tests.metrics.helpers import compute_performance

CLINICAL_WEIGHTS = {"sensitivity": 1.5, "roc_auc": 1.3, "balanced_accuracy": 1.1, "specificity": 1.0}
SETTINGS = Settings(mlcps=MLcpsSettings(method="sector", weights=CLINICAL_WEIGHTS))


def test_mlcps_matches_all_eleven_published_values(shared):
    table = pd.read_csv(shared / "cases/published-sepsis/table.csv")
    assert len(table) == 11
    for _, row in table.iterrows():
        supplied = {name: Figure(value=row[f"candidate.{name}"], supplied=True) for name in CLINICAL_WEIGHTS}
        assert derive_mlcps(supplied, SETTINGS)["mlcps"].value == pytest.approx(
            row["published_mlcps"], abs=0.001
        )


@pytest.fixture
def asah(shared):
    table = pd.read_csv(shared / "cases/asah/asah.csv")
    label = (table["outcome"] == "Poor").to_numpy(float)
    return lambda marker: compute_performance(Cases(table[marker].to_numpy(float), label), 1.0, Settings())


def test_roc_auc_intervals_match_proc_package(asah):
    s100b = asah("s100b").figures["roc_auc"]
    ndka = asah("ndka").figures["roc_auc"]
    assert s100b.value == pytest.approx(0.731369, abs=1e-6)
    assert (s100b.low, s100b.high) == pytest.approx((0.6301, 0.8326), abs=5e-5)
    assert (ndka.value, ndka.low, ndka.high) == pytest.approx((0.611958, 0.501245, 0.722671), abs=1e-6)


@pytest.mark.parametrize(("marker", "z"), [("wfns", 2.208984), ("ndka", -1.390770)])
def test_paired_delong_matches_proc_package(asah, marker, z):
    difference = compute_paired_differences(asah(marker), asah("s100b"))["roc_auc"]
    assert difference.value / (difference.high - difference.value) * Z == pytest.approx(z, abs=1e-6)


def build_sepsis_cases(table, score):
    groups = {}
    for column in ("sex", "age_band"):
        codes, names = pd.factorize(table[column])
        groups[column] = Categories(codes, tuple(names))
    label = table["sepsis"].to_numpy(float) if "sepsis" in table else np.full(len(table), np.nan)
    return Cases(score.to_numpy(float), label, groups)


def test_sepsis_figures_match_scikit_learn_and_scipy(shared):
    case_directory = shared / "cases/sepsis"
    golden = pd.read_csv(case_directory / "golden.csv")
    features = tomllib.loads((case_directory / "policy.toml").read_text())["columns"]["numeric"]
    versions = {}
    released = None
    for expected in json.loads((case_directory / "expected.json").read_text()):
        submission_directory = case_directory / f"{expected['iteration']:02}"
        submission = tomllib.loads((submission_directory / "submission.toml").read_text())
        scopes = {}
        if "batch" in submission:
            batch = (pd.read_csv if submission["batch"].endswith("csv") else pd.read_parquet)(
                submission_directory / submission["batch"]
            )
            field = compute_performance(
                build_sepsis_cases(batch, batch["score"]), released.threshold, SETTINGS
            ).figures
            columns = [
                compute_numeric_drift(
                    name, np.sort(golden[name].dropna()), len(golden), batch[name].to_numpy(float)
                )
                for name in features
            ]
            scopes["field"] = field
            scopes["drift"] = summarize_drift(columns, SETTINGS)[0]
            scopes["field_vs_released"] = {
                name: compute_unpaired_difference(field[name], released.figures[name])
                for name in CLINICAL_WEIGHTS
            }
        if "candidate" in submission:
            score = pd.read_csv(submission_directory / submission["candidate"], index_col="patient_id")[
                "score"
            ]
            candidate = Performance(
                build_sepsis_cases(golden, score[golden["patient_id"]]), submission["threshold"], SETTINGS
            )
            scopes["candidate"] = candidate.figures
            if released:
                scopes["candidate_vs_reference"] = compute_paired_differences(candidate, versions["gbm-0"])
                scopes["candidate_vs_released"] = compute_paired_differences(candidate, released)
            versions[submission["version"]] = candidate
        released = versions[expected["released"]]
        for name, expected_fields in expected["figures"].items():
            scope, _, metric = name.partition(".")
            for field_name, expected_value in expected_fields.items():
                tolerance = 1e-9 if field_name == "value" else 1e-6
                assert getattr(scopes[scope][metric], field_name) == pytest.approx(
                    expected_value, abs=tolerance
                ), name
