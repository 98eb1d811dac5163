"""Tables as SQL clients, Spark, pandas, R and NumPy export them."""

import io

import numpy as np
import pandas as pd
import pytest

from governance.ingest.batch import read_batch, read_outcomes, read_training_cases
from governance.ingest.golden_set import load_golden
from governance.policy.columns import Columns
from tests.ingest.helpers import (
    NAN,
    assert_arrays_equal,
    assert_refused,
    build_policy,
    build_table,
    decode_categories,
    get_row_number,
)

ROWS = "11,0.9,1\n12,0.125,0\n13,0.5,1\n"
CLEAN = "id,score,label\n" + ROWS


def add_notes(notes, separator=","):
    lines = [f"{line},{{}}".replace(",", separator) for line in CLEAN.splitlines()]
    return "".join(line.format(note) + "\n" for line, note in zip(lines, ["note", *notes], strict=True))


def save_with_numpy(**options):
    stream = io.StringIO()
    np.savetxt(stream, np.loadtxt(io.StringIO(ROWS), delimiter=","), **options)
    return stream.getvalue()


EXPORTS = {
    "sqlcmd": f"id,score,label\n--,-----,-----\n{ROWS}\n(3 rows affected)\n",
    "sqlcmd aligned": "id  score label\n--- ----- -----\n 11   0.9     1\n 12 0.125     0\n 13   0.5     1\n",
    "SSMS": f"{CLEAN}\n(3 row(s) affected)\n\nCompletion time: 2026-01-02T10:00:00.1+01:00\n",
    "psql, unaligned": "id|score|label\n11|0.9|t\n12|0.125|f\n13|0.5|t\n(3 rows)\n",
    "psql": " id | score | label\n----+-------+------\n 11 |   0.9 | t\n 12 | 0.125 | f\n 13 |   0.5 | t\n"
    "(3 rows)\n\n",
    "mysql": "+--+--+--+\n| id | score | label |\n+--+--+--+\n| 11 | 0.9 | 1 |\n| 12 | 0.125 | 0 |\n"
    "| 13 | 0.5 | 1 |\n+--+--+--+\n3 rows in set (0.00 sec)\n",
    "SQL*Plus": f"{CLEAN}\n3 rows selected.\n",
    "footer and a multi-line note": add_notes(['"a\nb"', "c", "d"]) + "(3 rows)\n",
    "concatenated": CLEAN.replace("13,", "id,score,label\n13,"),
    "concatenated with BOMs": "\ufeff" + CLEAN.replace("13,", '\ufeff"id","score","label"\n13,'),
    "concatenated with footers": CLEAN.replace("13,", "(2 rows)\nid,score,label\n13,") + "(1 row)\n",
    "TSV with an opening quote and an inch mark": add_notes(['"dizzy', "ok", 'cut of 3"'], "\t"),
    "TSV with ditto marks": add_notes(["ok", '"', '"'], "\t"),
    "TSV with a quotation": add_notes(['"Fine" he said', "ok", "ok"], "\t"),
    "TSV with a multi-line note": add_notes(['"a\nb"', "ok", "ok"], "\t"),
    "CSV with one ditto mark": add_notes(["ok", '"', "ok"]),
    "CSV with inch marks": add_notes(['5"', "ok", '3"']),
    "CSV with commas in a multi-line note": add_notes(['"a, b\nc, d, e, f\ng, h, i, j"', "ok", "ok"]),
    "Spark": add_notes([r'"said \"fine, thanks\" today"', r'"3\""', r'"C:\\"']),
    "Spark, last row": add_notes(["ok", "ok", r'"a \"b\", c"']),
    "a backslash before a closing quote": add_notes([r'"C:\"', "ok", r'"D:\"']),
    "NumPy": save_with_numpy(header="id score label"),
    "NumPy with commas": save_with_numpy(
        header="id,score,label", delimiter=",", fmt=["%d", "%.18e", "%.18e"]
    ),
    "pandas index": CLEAN.removeprefix("id"),
    "pandas index, saved twice": "Unnamed: 0" + CLEAN.removeprefix("id"),
    "R write.csv row names": '"","score","label"\n"11",0.9,1\n"12",0.125,0\n"13",0.5,1\n',
    "R write.table row names": '"score"\t"label"\n"11"\t0.9\t1\n"12"\t0.125\t0\n"13"\t0.5\t1\n',
    "R write.table defaults": '"id" "score" "label"\n"1" 11 0.9 1\n"2" 12 0.125 0\n"3" 13 0.5 1\n',
    "SQL join": "id,score,id,label,score\n11,0.9,11,1,0.90\n12,0.125,12,0,0.125\n13,0.5,13,1,0.5\n",
}


def assert_clean_cases(batch):
    assert batch.ids.to_list() == [11, 12, 13]
    assert_arrays_equal([batch.cases.score, batch.cases.label], [[0.9, 0.125, 0.5], [1, 0, 1]])


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_gives_the_cases_of_the_clean_file(parse_batch, export):
    assert_clean_cases(parse_batch(EXPORTS[export]))


@pytest.mark.parametrize(
    ("text", "cause", "row"),
    [
        (add_notes(['"dizzy', "ok", 'cut of 3"']), "stray quote", 2),
        (add_notes(["ok", '"', '"']), "stray quote", 3),
        ('note,id,score\n",11,0.9\n",12,0.5\n', "stray quote", 2),
        (CLEAN + "(4 rows)\n", "counts 4 rows, but the file has 3", None),
        (CLEAN + "id,label,score\n14,1,0\n", "another column order", 5),
        (CLEAN + "# end of export\n", "comment", 5),
        ("site,id,score\nnorth,11,0.9\nsouth,12,0.1\nTotal,2,0.5\n", "total", 4),
        ('// scores\n{"id":1,"score":0.5}\n', "comment", 1),
        ('{"id":1,"score":0.5}\n# scores\n', "comment", 2),
        ("<html><table><tr><td>id</td></tr></table></html>", "HTML", None),
    ],
)
def test_a_refusal_names_the_real_cause(parse_batch, text, cause, row):
    with assert_refused(cause, row=row):
        parse_batch(text)


@pytest.mark.parametrize(
    "label", ["Total", "Grand Total", "F Average", "SUBTOTAL:", "All", "Total (n=2)", "Summe"]
)
def test_a_total_or_subtotal_row_is_refused(parse_batch, file_format, label):
    with assert_refused("total or subtotal", "id", get_row_number(1, file_format)):
        parse_batch(build_table(id=["a", label, "b"]), file_format)


def test_ids_and_categories_that_resemble_totals_are_cases(parse_batch, file_format):
    assert (
        parse_batch(build_table(id=["ALL-001", "SUM 12", "totalis", "a", "b", "c"]), file_format).row_count
        == 6
    )
    assert (
        parse_batch({"resection": ["Total", "Partial", "Total"]} | build_table(), file_format).row_count == 3
    )


@pytest.mark.parametrize(
    ("text", "row_count"), [(CLEAN + "Total,0.5,\n", 4), (add_notes(['"dizzy', "ok", 'cut of 3"']), 1)]
)
def test_stored_evidence_is_not_refused_by_checks_that_were_added_later(stage_file, store, text, row_count):
    assert read_batch(store.open(stage_file(text).persist()), build_policy()).row_count == row_count


def test_a_repeated_header_is_skipped_in_a_workbook_and_in_training_ids(parse_batch, stage_file):
    cases = {"id": [11, 12, "id", 13], "score": [0.9, 0.125, "score", 0.5], "label": [1, 0, "label", 1]}
    assert_clean_cases(parse_batch(cases, "xlsx"))
    assert read_training_cases(
        stage_file("id\n--\n11\nid\n12\n(2 rows)\n"), build_policy()
    ).ids.to_list() == [11, 12]


def test_identical_duplicate_columns_are_one_column(parse_batch, file_format):
    cases = {"id": [11, 12, 13], "score": [0.9, 0.125, 0.5], "label": [1, 0, 1], "ID": [11, 12, 13]}
    assert_clean_cases(parse_batch(cases, file_format))
    with assert_refused("twice", "id", get_row_number(2, file_format)):
        parse_batch(cases | {"ID": [11, 12, 14]}, file_format)


def test_an_unnamed_pandas_index_is_the_id_in_parquet_and_xlsx(parse_batch, tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), index_col="id").rename_axis(None)
    frame.to_parquet(tmp_path / "a.parquet", index=True)
    frame.to_excel(tmp_path / "a.xlsx", engine="xlsxwriter")
    assert_clean_cases(parse_batch(tmp_path / "a.parquet"))
    assert_clean_cases(parse_batch(tmp_path / "a.xlsx"))


def test_row_numbers_are_ids_only_if_the_golden_set_has_them_too(stage_file, store):
    numbered = ",score,label\n0,0.9,1\n1,0.1,0\n"
    assert_arrays_equal(
        load_golden(store, stage_file(numbered), build_policy()).load_scores(stage_file(numbered))[0],
        [0.9, 0.1],
    )
    with assert_refused("row numbers", "id"):
        load_golden(store, stage_file("id" + numbered), build_policy()).load_scores(stage_file(numbered))
    with assert_refused("row numbers", "id"):
        read_outcomes(stage_file(numbered), build_policy())
    with assert_refused("row numbers", "encounter"):
        load_golden(store, stage_file(numbered), build_policy(id="encounter"))


def test_an_unnamed_column_does_not_replace_a_renamed_id_column(parse_batch):
    with assert_refused("does not have it", "id"):
        parse_batch(",patient_id,score\n507,a,0.5\n")


@pytest.mark.parametrize("cells", [["1.00E+00", "0.00E+00"], ["1.000000000000000000e+00", "0,0e+00"]])
def test_labels_and_categories_in_exponent_notation_are_numbers(parse_batch, file_format, cells):
    batch = parse_batch(
        build_table(label=cells, flag=cells, ward=["2E3", "2000"]), file_format, categorical=["flag", "ward"]
    )
    assert_arrays_equal(batch.cases.label, [1, 0])
    assert [decode_categories(values) for values in batch.values.values()] == [["1", "0"], ["2E3", "2000"]]


@pytest.mark.parametrize(
    ("labels", "positive", "negative"),
    [
        ([0, 1, 4, 0], [1, 2, 3, 4], None),
        (["none", "Mild", "SEVERE", "none"], ["mild", "severe"], None),
        ([1, 3, 4, 2], [3, 4], [1, 2]),
    ],
)
def test_positive_and_negative_accept_lists(parse_batch, file_format, labels, positive, negative):
    assert_arrays_equal(
        parse_batch(build_table(label=labels), file_format, positive=positive, negative=negative).cases.label,
        [0, 1, 1, 0],
    )


def test_a_grade_that_the_policy_does_not_list_is_refused(parse_batch):
    with assert_refused("neither", "label", 5):
        parse_batch(build_table(label=[0, 0, 3, 9]), positive=[3, 4])
    with assert_refused("same label"):
        parse_batch(build_table(label=[0, 3]), positive=[2, 3], negative=[0, 2])
    with pytest.raises(ValueError, match="at least one"):
        Columns(positive=[])


@pytest.mark.parametrize(
    ("golden_cells", "batch_cells", "expected"),
    [
        ([True, False], [0, 1, None], ["false", "true", None]),
        ([1, 0], ["No", "TRUE", "t"], ["0", "1", "1"]),
        (["Yes", "No"], ["N", "1.0", "#NULL!"], ["No", "Yes", None]),
        (["F", "M"], ["f", "F", "x"], ["F", "F", "x"]),
        (["F", "M"], ["0", "1", "m"], ["0", "1", "M"]),
        (["K", "k"], ["k", "K", " "], ["k", "K", None]),
    ],
)
def test_a_batch_uses_the_golden_sets_spelling(
    stage_file, store, file_format, golden_cells, batch_cells, expected
):
    settings = build_policy(categorical=["x"], subgroups=["x", "y"], crossed=[["x", "y"]])
    golden = load_golden(store, stage_file(build_table(label=[1, 0], x=golden_cells, y=["a", "a"])), settings)
    batch = read_batch(
        stage_file(build_table(x=batch_cells, y=["A"] * 3), file_format), golden.policy, golden
    )
    assert (
        decode_categories(batch.read_feature("x")) == decode_categories(batch.cases.groups["x"]) == expected
    )
    assert decode_categories(batch.cases.groups["x*y"]) == [name and f"{name}*a" for name in expected]


def test_spreadsheet_errors_saved_as_text_are_missing(parse_batch, file_format):
    assert_arrays_equal(
        parse_batch(build_table(x=["1.5", "#NULL!", "#DIV/0!"]), file_format, numeric=["x"]).values["x"],
        [1.5, NAN, NAN],
    )


@pytest.mark.parametrize(
    ("encoding", "site"),
    [
        ("cp1251", "Север"),
        ("cp1250", "Łódź"),
        ("shift_jis", "北病棟"),
        ("cp850", "Malmö"),
        ("utf-16-le", "North"),
    ],
)
def test_text_is_decoded_with_the_policys_encoding(parse_batch, encoding, site):
    batch = parse_batch(
        f"id,score,{site}\n1,0.5,{site}\n".encode(encoding), subgroups=[site], encoding=encoding
    )
    assert (decode_categories(batch.cases.groups[site]), batch.metadata.encoding) == ([site], encoding)


def test_utf8_is_still_read_under_a_policy_that_names_a_code_page(parse_batch):
    batch = parse_batch("id,score,site\n1,0.5,Север\n", subgroups=["site"], encoding="windows-1251")
    assert (decode_categories(batch.cases.groups["site"]), batch.metadata.encoding) == (["Север"], "utf-8")


def test_a_wrong_or_unknown_encoding_is_refused(parse_batch):
    with assert_refused("not text in utf-8; check `encoding`"):
        parse_batch("id,score,site\n1,0.5,Malmö\n".encode("cp1252"), encoding="UTF8")
    for encoding in ("cyrillic-ish", "base64"):
        with pytest.raises(ValueError, match="not a text encoding"):
            Columns(encoding=encoding)
