"""Exports that a literal reading would misinterpret."""

from datetime import date

import polars as pl
import pyreadstat
import pytest

from governance import RefusedError
from governance.ingest.id_checks import check_id_spelling
from governance.ingest.readers.header import ColumnSelection
from governance.ingest.schema_inference import infer_columns
from governance.ingest.table import Table
from governance.policy.columns import Columns
from tests.ingest.helpers import assert_refused, build_table, decode_categories

CASES = pl.DataFrame({"id": [1, 2], "score": [0.25, 0.75], "label": [0, 1]})


@pytest.mark.parametrize(
    ("ids", "reference_ids"),
    [
        (["9", "1,000"], [1000]),
        (["9", "1 000"], [1000]),
        (["10.010"], [10010]),
        (["9", "E1000"], [1000]),
        (['="E1000"'], ["E1000"]),
        (["b'E1000'"], ["E1000"]),
        ([10**17 + 1000], [10**17 + 1234]),
    ],
)
def test_reformatted_ids_are_refused(ids, reference_ids):
    for first, second in ((ids, reference_ids), (reference_ids, ids)):
        with pytest.raises(RefusedError, match="export the column as text"):
            check_id_spelling(pl.Series(first), pl.Series(second), "training", "the golden set")


@pytest.mark.parametrize(
    ("ids", "reference_ids"), [(["1-23"], ["12-3"]), (["A1"], ["B1"]), ([10**17, 10**17 + 1], [10**17 + 2])]
)
def test_distinct_ids_are_accepted(ids, reference_ids):
    check_id_spelling(pl.Series(ids), pl.Series(reference_ids), "training", "the golden set")


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_truncated_at_a_record_boundary_is_refused(parse_batch, tmp_path, version):
    cases = pl.DataFrame({"id": range(20), "score": 0.25, "label": 1})
    pyreadstat.write_xport(cases, path := tmp_path / "export", file_format_version=version)
    assert parse_batch(path).row_count == 20
    with assert_refused("truncated"):
        parse_batch(path.read_bytes()[:-80])


def test_mixed_encodings_are_refused(parse_batch):
    with assert_refused("mixes UTF-8"):
        parse_batch("id,score,sex,unit\n1,0.5,Männlich,".encode() + b"\xb5g\n")


@pytest.mark.parametrize("row", ["(2 rows affected),,", "Source: registry,,", "Итого,0.5,1"])
def test_a_footer_is_not_a_case(parse_batch, row):
    with pytest.raises(RefusedError, match="not a case"):
        parse_batch(f"{CASES.write_csv()}{row}\n")


def test_value_labels_that_contradict_the_codes_are_refused(parse_batch, tmp_path):
    pyreadstat.write_dta(CASES, tmp_path / "export", variable_value_labels={"label": {0: "Yes", 1: "No"}})
    with assert_refused("contradict", "label"):
        parse_batch(tmp_path / "export")


@pytest.mark.parametrize("writer", ["write_dta", "write_sav"])
def test_categories_are_read_as_value_labels(parse_batch, tmp_path, writer):
    cases, labels = CASES.with_columns(sex=pl.col("label")), {"sex": {0: "M", 1: "F"}}
    getattr(pyreadstat, writer)(cases, tmp_path / "export", variable_value_labels=labels)
    assert decode_categories(parse_batch(tmp_path / "export", categorical=["sex"]).values["sex"]) == [
        "M",
        "F",
    ]


@pytest.mark.parametrize(("display_format", "scale"), [("%tdDD/NN/CCYY", 1.0), ("%tcDDmonCCYY_HH:MM", 864e5)])
def test_stata_display_formats_are_dates(stage_file, tmp_path, display_format, scale):
    cases = CASES.with_columns(seen=(date(2026, 1, 31) - date(1960, 1, 1)).days * scale)
    pyreadstat.write_dta(cases, tmp_path / "export", variable_format={"seen": display_format})
    actual = Table(stage_file(tmp_path / "export"), ColumnSelection(), Columns())["seen"]
    assert actual.cast(pl.Date).to_list() == [date(2026, 1, 31)] * 2


def test_inference_prefers_the_probability_of_the_positive_class(stage_file):
    file = stage_file("id,label,prob_0,prob_1\n1,0,0.8,0.2\n2,1,0.3,0.7\n3,1,0.4,0.6\n")
    assert infer_columns(file).columns.score == "prob_1"


def test_a_date_with_slashes_does_not_determine_the_order_of_dotted_dates(parse_batch):
    with pytest.raises(RefusedError, match="mixes day-first"):
        parse_batch(build_table(seen=["01.02.2026", "01/20/2026"]), time="seen")
