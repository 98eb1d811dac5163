from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from governance.ingest.batch import (
    apply_outcomes,
    load_stored_ids,
    read_batch,
    read_outcomes,
    split_by_period,
)
from governance.ingest.schema_inference import infer_columns
from governance.metrics.settings import DeclaredMetric
from tests.ingest.helpers import (
    NAN,
    assert_arrays_equal,
    assert_refused,
    build_policy,
    build_table,
    decode_categories,
    get_row_number,
)


def test_late_labels_add_and_correct_but_never_clear_labels(parse_batch, stage_file, file_format):
    batch = parse_batch(build_table(id=[1, 2, 3, 4], label=[1, 0, None, None]))
    first = read_outcomes(
        stage_file({"id": ["3", "2", "1", "x"], "label": ["yes", "yes", None, "no"]}, file_format),
        build_policy(),
    )
    cases, counts = apply_outcomes(batch, first)
    assert_arrays_equal(cases.label, [1, 1, 1, NAN])
    assert_arrays_equal(first.find_row_indices(batch.ids), [2, 1, 0, -1])
    assert counts._asdict() == {"matched": 3, "labelled": 1, "corrected": 1}
    cases, counts = apply_outcomes(
        batch, read_outcomes(stage_file({"id": [4, 3], "label": [0, 1]}, file_format), build_policy()), cases
    )
    assert_arrays_equal(cases.label, [1, 1, 1, 0])
    assert counts == (2, 1, 0)


def test_late_measures_fill_in_a_per_case_batch(parse_batch, stage_file, file_format):
    settings = {"task": "per_case", "measures": {"dice": DeclaredMetric(), "distance": DeclaredMetric()}}
    outcomes = read_outcomes(
        stage_file({"id": ["b"], "dice": [0.5], "distance": [None]}, file_format), build_policy(**settings)
    )
    cases, counts = apply_outcomes(parse_batch({"id": ["a", "b"]}, file_format, **settings), outcomes)
    assert_arrays_equal(cases.score, [[NAN, NAN], [0.5, NAN]])
    assert counts == (1, 1, 0)


def test_a_stored_batchs_ids_are_read_once(store, stage_file, file_format):
    evidence = stage_file(build_table(id=["007", "7"]), file_format).persist()
    assert load_stored_ids(store, evidence, build_policy()).to_list() == ["007", "7"]
    store.get_path(evidence.sha256).unlink()
    assert load_stored_ids(store, evidence, build_policy()).to_list() == ["007", "7"]


def test_features_from_several_blocks_are_complete_and_ordered(stage_file, monkeypatch):
    monkeypatch.setattr("governance.ingest.table.BLOCK_CELLS", 10)
    columns = {f"x{number}": [number, 1.5, None] for number in range(11)}
    batch = read_batch(stage_file(build_table(**columns), "parquet"), build_policy(numeric=list(columns)))
    sums = batch.map_features(lambda _, values: np.nansum(values))
    assert list(sums.items()) == [(name, cells[0] + 1.5) for name, cells in columns.items()]
    assert_arrays_equal(batch.read_feature("x7"), [7, 1.5, NAN])


def test_split_by_period_preserves_parsed_values(stage_file, file_format):
    timestamps = ["03/04/2026", "25/03/2026", "01/04/2026"]
    cases = build_table(
        id=["007", "8", "9"],
        score=["1,234", "0,5", "1,500"],
        seen=timestamps,
        label=["yes", "no", None],
        site=["a", "b", None],
    )
    settings = build_policy(time="seen", subgroups=["site"], timezone="Europe/Stockholm")
    months = [datetime(2026, month, 1, tzinfo=settings.zone) for month in (2, 3, 4, 5)]
    february, march, april = split_by_period(stage_file(cases, file_format), settings, months)
    batch = read_batch(stage_file(april), settings)
    assert (february.height, march.height, batch.ids.to_list()) == (0, 1, ["007", "9"])
    assert_arrays_equal([batch.cases.score, batch.cases.label], [[1.234, 1.5], [1, NAN]])
    assert decode_categories(batch.cases.groups["site"]) == ["a", None]
    assert batch.time_range[0] == datetime(2026, 3, 31, 22, tzinfo=UTC)
    with assert_refused("outside every period", "seen", get_row_number(1, file_format)):
        split_by_period(stage_file(cases, file_format), settings, months[2:])


def test_inference_assigns_roles_and_excludes_identifiers(stage_file, file_format):
    rows = range(200)
    cases = {
        "EncounterID": [f"e{row}" for row in rows],
        "MRN": [5000 + row // 2 for row in rows],
        "surname": ["Doe", "Roe"] * 100,
        "born": ["1950-01-02"] * 200,
        "admitted": ["03/04/2026"] * 200,
        "insurance": [70_000_000 + row // 9 for row in rows],
        "history": [f"seen for {row} days" for row in rows],
        "outcome": ["Poor", "Good"] * 100,
        "sofa_score": [row % 20 for row in rows],
        "risk": [row / 200 for row in rows],
        "troponin": ["<0.01", *(str(row / 7) for row in rows[1:])],
        "sex": [1, 2] * 100,
        "ventilated": [True, False] * 100,
        "unused": [None] * 200,
    }
    schema = infer_columns(stage_file(cases, file_format))
    assert schema.columns.model_dump(exclude_unset=True) == {
        "id": "EncounterID",
        "patient": "MRN",
        "label": "outcome",
        "score": "risk",
        "time": "admitted",
        "numeric": ["sofa_score", "troponin"],
        "categorical": ["sex", "ventilated"],
        "subgroups": ["sex"],
    }
    assert set(schema.excluded_columns) == {"surname", "born", "insurance", "history", "unused"}
    assert (schema.task, schema.label_choices) == ("binary", ("Good", "Poor"))


def test_inference_finds_the_header_under_a_title(stage_file):
    schema = infer_columns(
        stage_file("Export, May\n\nid;label;score;hr\n1;1;0,5;80,5\n2;0;0,25;70,1\n3;0;0,2;61,0\n")
    )
    assert schema.columns.numeric == ["hr"]
    with assert_refused("header"):
        infer_columns(stage_file("p1,1,0.5,80\np2,0,0.25,70\n"))


@pytest.mark.parametrize(
    ("labels", "task"), [(list("abc") * 20, "multiclass"), (np.arange(60) / 7, "regression")]
)
def test_inference_derives_the_task_from_the_labels(stage_file, labels, task):
    assert infer_columns(stage_file(pl.DataFrame(build_table(label=labels)))).task == task


def test_inference_on_real_cases_matches_their_policy(shared, stage_file):
    columns = infer_columns(stage_file(shared / "cases/sepsis/01/batch.csv")).columns
    assert (columns.id, columns.label, columns.score) == ("patient_id", "sepsis", "score")
    assert columns.subgroups == ["sex", "age_band"]
    assert {"HR", "pH", "Platelets"} <= set(columns.numeric)
