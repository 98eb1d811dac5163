import pandas as pd
import pytest

from governance.evidence.store import ErasedError
from governance.ingest.batch import read_batch, read_training_cases
from governance.ingest.golden_set import load_golden
from governance.policy.schema import Policy
from governance.toml_files import read_toml
from tests.ingest.helpers import (
    NAN,
    assert_arrays_equal,
    assert_refused,
    build_policy,
    build_table,
    decode_categories,
    get_row_number,
    write_table,
)

CASES = {
    "id": [10, 9, 30, 2],
    "label": [1, 0, 0, 1],
    "score": [0.1, 0.09, 0.3, 0.02],
    "x": [5.0, None, 1.0, 3.0],
    "site": ["b", "a", None, "b"],
    "who": ["p", "q", "p", "r"],
}
POLICY = build_policy(numeric=["x"], categorical=["site"], subgroups=["site"])


@pytest.fixture
def golden(store, stage_file):
    return load_golden(store, stage_file(CASES).persist(), POLICY)


@pytest.mark.parametrize("step", [1, -1])
def test_the_golden_set_is_sorted_by_id_for_any_row_order(store, stage_file, file_format, step):
    file = stage_file({name: cells[::step] for name, cells in CASES.items()}, file_format)
    golden = load_golden(store, file, POLICY)
    assert_arrays_equal(golden.label, [1, 0, 1, 0])
    assert_arrays_equal(golden.get_sorted_values("x"), [1, 3, 5])
    assert_arrays_equal(golden.load_column("x"), [3, NAN, 5, 1])
    assert_arrays_equal(golden.get_sample(), [[3], [NAN], [5], [1]])
    assert_arrays_equal(golden.load_scores(file)[0], [0.02, 0.09, 0.1, 0.3])
    assert golden.get_category_counts("site") == {"a": 1, "b": 2}
    assert (
        decode_categories(golden.groups["site"])
        == decode_categories(golden.load_column("site"))
        == ["b", "a", "b", None]
    )


def test_the_cache_is_keyed_by_policy_and_erased_with_the_evidence(store, golden):
    assert_arrays_equal(
        load_golden(store, golden.evidence, build_policy(numeric=["x"], missing=[5])).get_sorted_values("x"),
        [1, 3],
    )
    store.erase(golden.evidence.sha256)
    with pytest.raises(ErasedError):
        load_golden(store, golden.evidence, POLICY)


def test_a_golden_set_needs_every_label_and_both_classes(store, stage_file, file_format):
    with assert_refused("label is missing", "label", get_row_number(1, file_format)):
        load_golden(store, stage_file(build_table(label=[1, None, 0]), file_format), build_policy())
    with assert_refused("no positive case", "label"):
        load_golden(store, stage_file(build_table(label=[0, 0]), file_format), build_policy())


def test_a_stored_candidate_is_aligned_and_cached(golden, stage_file, file_format):
    evidence = stage_file({"id": ["30", "2", "9", "10"], "score": [4, 1, 2, 3]}, file_format).persist()
    for _ in range(2):
        score, metadata = golden.load_scores(evidence)
        assert_arrays_equal(score, [1, 2, 3, 4])
        assert (metadata.format, metadata.rows) == (file_format, 4)


@pytest.mark.parametrize(
    ("change", "cause", "column"),
    [
        ({"id": [10, 9, 31, 2]}, "not in the golden set", "id"),
        ({"id": ["10", "9", "030", "2"]}, "not in the golden set", "id"),
        ({"id": [10, 9, 10, 2]}, "repeated", "id"),
        ({"label": [1, None, 1, 1]}, "label differs", "label"),
        ({"score": [1, 1, None, 1]}, "empty, NaN or infinite", "score"),
        ({"score": [1.0, 1, NAN, 1]}, "empty, NaN or infinite", "score"),
        ({"score": [1.0, 1, float("inf"), 1]}, "empty, NaN or infinite", "score"),
    ],
)
def test_a_candidate_scores_exactly_the_golden_cases(golden, stage_file, file_format, change, cause, column):
    with assert_refused(cause, column, get_row_number(2, file_format)):
        golden.load_scores(stage_file(CASES | change, file_format))


def test_a_candidate_may_not_omit_a_case(golden, stage_file, file_format):
    with assert_refused("omits 1 of.*'30'", "id") as excinfo:
        golden.load_scores(stage_file(build_table(id=[10, 9, 2]), file_format))
    assert "30" not in excinfo.value.loggable


def test_overlap_is_counted_by_patient_if_there_is_a_patient_column(store, stage_file, golden):
    training = read_training_cases(stage_file({"id": ["9", "09", "x"]}), POLICY)
    assert golden.count_overlap(training.ids, training.patients) == 1
    by_patient = build_policy(patient="who")
    training = read_training_cases(stage_file({"who": ["p", "p", "z"]}), by_patient)
    assert load_golden(store, golden.evidence, by_patient).count_overlap(training.ids, training.patients) == 2
    with assert_refused("does not have it", "who"):
        read_training_cases(stage_file({"id": [1]}), by_patient)


def test_a_later_file_cannot_introduce_another_negative_label(store, stage_file):
    golden = load_golden(
        store, stage_file(build_table(label=["Poor", "Good"])), build_policy(positive="Poor")
    )
    with assert_refused("neither", "label", 3):
        read_batch(stage_file(build_table(label=["Poor", "pending"])), golden.policy)


def test_real_cases_equal_what_pandas_reads(shared, store, stage_file, tmp_path, file_format):
    sepsis = read_toml(shared / "cases/sepsis/policy.toml", Policy)
    frame = pd.read_csv(shared / "cases/sepsis/golden.csv")[:1000]
    write_table(
        frame.astype(object).where(frame.notna(), None).to_dict("list"),
        path := tmp_path / f"golden.{file_format}",
    )
    golden = load_golden(store, stage_file(path), sepsis)
    assert_arrays_equal(golden.label, frame.sort_values("patient_id")["sepsis"])
    for name in sepsis.columns.numeric:
        assert_arrays_equal(golden.get_sorted_values(name), frame[name].dropna().sort_values())
