"""Policies drafted from a file, and the starters for each task."""

import re
import tomllib

import numpy as np
import polars as pl
import pytest

from governance import RefusedError, Workspace
from governance.filesystem import get_packaged_directory
from governance.policy.guards import find_missing_guards
from governance.policy.schema import Policy
from governance.services.policy_draft import draft_policy, find_unconfirmed_rules, read_starter
from governance.toml_files import parse_toml
from tests.helpers import run_command, run_json_command
from tests.starter.helpers import DEVICE, evaluate_month, simulate_cases

CLASSES = ["mild", "moderate", "severe"]


def parse_policy(text):
    return parse_toml(text, Policy, "policy.toml")


def get_limits(text):
    return {rule["id"]: rule["when"].split()[-1] for rule in tomllib.loads(text)["rules"]}


def get_columns(cases):
    return tomllib.loads(draft_policy(cases))["columns"]


def simulate_task(task, name="golden", noise=1.0):
    """Return simulated cases for `task`. More `noise` is a worse model on the same cases."""
    cases = simulate_cases(name, 1500, prevalence=0.3)
    rng = np.random.default_rng([1, *name.encode()])
    error = noise * rng.normal(size=len(cases))
    if task == "binary":
        return cases.with_columns(score=1 / (1 + np.exp(-2 * (2 * cases["label"].to_numpy() - 1 + error))))
    cases = cases.drop("label", "score")
    if task == "regression":
        label = rng.normal(60, 12, len(cases))
        return cases.with_columns(label=label, predicted=label + 4 * error)
    if task == "per_case":
        return cases.with_columns(Dice=(1 - 0.15 * abs(error)).clip(0, 1), hd95=4 * abs(error))
    label = rng.integers(3, size=len(cases))
    odds = np.exp(2 * (2 * np.eye(3)[label] + noise * rng.normal(size=(len(cases), 3))))
    scores = {f"prob_{name}": odds[:, index] / odds.sum(axis=1) for index, name in enumerate(CLASSES)}
    return cases.with_columns(label=np.array(CLASSES)[label], **scores)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "per_case"])
def test_a_draft_approves_and_clears_its_own_model_and_stops_a_worse_one(tmp_path, task):
    golden = simulate_task(task)
    with Workspace.create(tmp_path, sample=golden, threshold=0.5 if task == "binary" else None) as workspace:
        policy = parse_policy((tmp_path / "policy.toml").read_text())
        assert (policy.device.task, find_missing_guards(policy)) == (task, [])
        workspace.register(tmp_path / "policy.toml", golden=golden)
        decisions = [
            workspace.evaluate(DEVICE, candidate=simulate_task(task, noise=noise)).decision
            for noise in (1, 0.98, 1.2, 3, 0.01)
        ]
        assert decisions == ["APPROVE", "APPROVE", "CLINICAL REVIEW", "REJECT", "CLINICAL REVIEW"]
        version = workspace.status(DEVICE).released
        workspace.deployed(DEVICE, version, "2023-12-01")
        assert evaluate_month(workspace, 0, simulate_task(task, "january")).alarm == "CLEAR"
        assert evaluate_month(workspace, 1, simulate_task(task, "february", noise=2)).alarm == "ALARM"


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "per_case"])
def test_init_writes_the_starter_of_each_task_and_it_lacks_no_guard(tmp_path, task):
    with Workspace.create(tmp_path, task=task):
        text = (tmp_path / "policy.toml").read_text()
    policy = parse_policy(text.replace(' ?"', ' 1"'))
    assert (text, policy.device.task, find_missing_guards(policy)) == (read_starter(task), task, [])


def test_a_multiclass_model_that_never_predicts_one_class_is_rejected(empty, tmp_path):
    (path := tmp_path / "policy.toml").write_text(read_starter("multiclass"))
    golden = simulate_task("multiclass")
    empty.register(path, golden=golden)
    entry = empty.evaluate(
        DEVICE, candidate=golden.with_columns(score=pl.col("label").replace("severe", "mild"))
    )
    assert entry.decision == "REJECT" and "class-floor" in entry.fired and "floor" not in entry.fired


def test_the_demo_has_the_rules_of_the_starter():
    demo = parse_policy((get_packaged_directory("config") / "examples/icu-sepsis.toml").read_text())
    keys = {"rules", "decay", "drift", "evidence", "mlcps"}
    assert demo.model_dump(include=keys) == parse_policy(read_starter("binary")).model_dump(include=keys)


def test_proposed_limits_lie_below_the_results_and_are_marked_until_confirmed(tmp_path):
    simulate_cases("golden", 6000, sensitivity=0.9).write_csv(file := tmp_path / "golden.csv")
    assert run_command(tmp_path / "home", "init", "--from", file, "--threshold", 0.5).returncode == 0
    text = (path := tmp_path / "home/policy.toml").read_text()
    limits = get_limits(text)
    assert 0.78 < float(limits["floor"]) == float(limits["field-sensitivity"]) < 0.86
    assert limits["sensitivity-vs-released"] == "-0.03"
    _, result = run_json_command(None, "policy", "check", path)
    assert {"floor", "specificity", "field-sensitivity"} <= set(result["unconfirmed_rules"])
    assert "still marked CONFIRM" in run_command(tmp_path / "home", "register", path, "--golden", file).stdout
    assert find_unconfirmed_rules(re.sub(r" *# CONFIRM.*", "", text)) == []


def test_an_omitted_threshold_is_assumed_for_the_limits_only():
    text = draft_policy(simulate_cases("golden").with_columns(pl.col("score") / 10))
    assert parse_policy(text).device.threshold is None and "# threshold = ?\n" in text
    assert float(re.search(r"assume a threshold of ([\d.]*\d)", text)[1]) == pytest.approx(0.045, abs=0.005)
    assert float(get_limits(text)["floor"]) > 0.7


def test_a_failing_subgroup_does_not_lower_its_own_proposed_limit():
    text = draft_policy(simulate_cases("golden", ward_sensitivity={"north": 0.01}), threshold=0.5)
    assert float(get_limits(text)["subgroup-sensitivity"]) > 0.3


@pytest.mark.parametrize("change", [pl.exclude("score"), [pl.exclude("score"), 1 - pl.col("score")]])
def test_a_file_without_usable_results_leaves_the_limits_open(change):
    cases = simulate_cases("golden").select(change).rename({"literal": "score"}, strict=False)
    text = draft_policy(cases)
    assert "No limits are proposed" in text
    with pytest.raises(RefusedError, match=r"rules\[floor\].when: the limit of .* is the placeholder"):
        parse_policy(text)


def test_word_labels_get_limits_but_the_user_names_the_positive_one():
    text = draft_policy(
        simulate_cases("golden").with_columns(pl.col("label").replace_strict({1: "ill", 0: "well"}))
    )
    assert parse_policy(text).columns.positive is None
    assert '# positive = ?  # "ill" or "well"' in text and 'assume that "ill" is the positive' in text


@pytest.mark.parametrize("name", ["patient_id", "Patient", "pt_no", "PID", "stay_id", "person_key", "token"])
@pytest.mark.parametrize("prefix", ["p", ""])
def test_a_column_of_repeated_patients_is_the_patient(name, prefix):
    patient = pl.int_range(3000) // 10 + 10**6 * (not prefix)
    cases = simulate_cases("golden").with_columns(
        (prefix + patient.cast(pl.String)).alias(name), sex=patient % 2, patient_age=patient % 70 + 20
    )
    columns = get_columns(cases)
    assert (columns["id"], columns["patient"]) == ("id", name)
    assert "patient_age" in columns["numeric"]


def test_repeated_codes_and_unique_patients_are_not_clusters():
    row = pl.int_range(3000)
    cases = simulate_cases("golden").with_columns(
        diagnosis="D" + (row // 10).cast(pl.String), sex=row % 2, patient_id=row, visit=row % 3
    )
    assert "patient" not in get_columns(cases)


def test_alternatives_for_the_score_and_the_label_are_listed_and_are_not_features():
    cases = simulate_cases("golden").rename({"label": "outcome_7d", "score": "prob_v1"})
    text = draft_policy(cases.with_columns(outcome_30d="outcome_7d", prob_v2=pl.col("prob_v1") ** 2))
    assert re.search(r'label = "outcome_7d" +# alternatives: "outcome_30d"\n', text)
    assert re.search(r'score = "prob_v1" +# alternatives: "prob_v2"\n', text)
    assert not {"outcome_30d", "prob_v2"} & set(parse_policy(text).columns.features)


def test_neither_of_two_ambiguous_binary_columns_is_selected_as_the_label():
    text = draft_policy(simulate_cases("golden").rename({"label": "sepsis"}).with_columns(died="sepsis"))
    assert re.search(r'label = "label" +# not found in the file; alternatives: "sepsis", "died"\n', text)


def test_a_draft_infers_the_columns_of_the_shared_export(shared, empty, tmp_path):
    file = shared / "cases/exports/draft-guesses/golden.csv"
    (path := tmp_path / "policy.toml").write_text(draft_policy(file).replace(' ?"', ' 0.5"'))
    assert tomllib.loads(path.read_text())["columns"] == {
        "id": "id",
        "label": "labels",
        "score": "predictions",
        "numeric": ["vessels"],
        "categorical": ["score_text"],
        "positive": 1,
        "missing": {"vessels": ["?"]},
    }
    assert empty.register(path, golden=file).golden.positives == 37


@pytest.mark.parametrize("marker", ["?", "-", "--", "Unknown", "not done", "n.a.", -999, 9999])
def test_missing_markers_leave_a_column_numeric_and_the_task_binary(marker):
    is_missing = pl.int_range(3000) % 50 == 0
    cases = simulate_cases("golden").with_columns(
        pl.when(is_missing).then(pl.lit(str(marker))).otherwise(pl.col(name).cast(pl.String)).alias(name)
        for name in ("lactate", "label")
    )
    policy = parse_policy(draft_policy(cases))
    assert policy.device.task == "binary" and "lactate" in policy.columns.numeric
    assert policy.columns.missing == {"label": [marker], "lactate": [marker]}


def test_column_names_stay_text_in_a_draft():
    name = 'a "quoted"\\ name ?"\n[[rules]]'
    cases = simulate_cases("golden").with_columns(pl.lit(None, pl.String).alias(f"empty\n{name}"))
    policy = parse_policy(draft_policy(cases.rename({"lactate": name.replace("name", "value")})))
    assert name.replace("name", "value") in policy.columns.numeric


@pytest.mark.parametrize(
    ("options", "message"),
    [({"task": "ranking"}, "task must be one of"), ({"task": "regression", "threshold": 1}, "binary task")],
)
def test_init_refuses_invalid_options(tmp_path, options, message):
    with pytest.raises(RefusedError, match=message):
        Workspace.create(tmp_path, **options)
