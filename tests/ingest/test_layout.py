"""File layout: separators, encodings, headers, worksheets, corruption and limits."""

import bz2
import csv
import io
import random
import zipfile
from contextlib import suppress

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from governance.errors import RefusedError
from governance.ingest.batch import read_batch
from governance.ingest.metadata import ParseMetadata
from tests.ingest.helpers import (
    NAN,
    assert_arrays_equal,
    assert_refused,
    build_policy,
    build_table,
    decode_categories,
    get_row_number,
    write_sheets,
    write_table,
)

COLUMNS = {"numeric": ["heart rate"], "subgroups": ["site"]}
CLEAN = "id,label,score,heart rate,site\n1,1,0.9,88.5,Malmö\n2,0,0.125,,Zürich\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
DIALECTS = {
    "clean": CLEAN,
    "no last line end": CLEAN.rstrip(),
    "semicolons": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "Windows": EUROPEAN.replace("\n", "\r\n").encode("cp1252") + b"\x1a",
    "Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "separator hint": "sep=;\n" + EUROPEAN,
    "titles": 'Export of "id, score\n\nscore,by,site\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "wrapped heading": CLEAN.replace("heart rate", '"heart\nrate"'),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace("Malmö", ' "Malmö"'),
    "separators after rows": CLEAN.replace("ö\n", "ö,\n").replace("ch\n", "ch,\n"),
    "separator after the header": CLEAN.replace("site", "site,"),
    "notes": 'id,label,score,heart rate,note,site\n1,1,0.9,88.5,"a,\n""b""",Malmö\n'
    '2,0,0.125,,5" tall,Zürich\n',
    "R write.csv": '"","id","label","score","heart.rate","site"\n'
    '"1",1,TRUE,0.9,88.5,"Malmö"\n"2",2,FALSE,0.125,NA,"Zürich"\n',
    "R write.table": '"id"\t"label"\t"score"\t"heart.rate"\t"site"\n'
    '"8"\t1\t1\t0.9\t88.5\t"Malmö"\n"9"\t2\t0\t0.125\tNA\t"Zürich"\n',
    "SAS": "ID,LABEL,SCORE,HEART_RATE,SITE\n1,1,.9,88.5,Malmö   \n2,0,.125,.,Zürich  \n",
}


def assert_expected_cases(batch):
    assert batch.ids.to_list() == [1, 2]
    assert_arrays_equal(
        [batch.cases.label, batch.cases.score, batch.values["heart rate"]],
        [[1, 0], [0.9, 0.125], [88.5, NAN]],
    )
    assert decode_categories(batch.cases.groups["site"]) == ["Malmö", "Zürich"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_text_dialect_parses_to_the_same_batch(parse_batch, dialect):
    assert_expected_cases(parse_batch(DIALECTS[dialect], **COLUMNS))


def test_metadata_records_the_detected_options(parse_batch):
    saved = "Ward export\nid;score;seen\n\nå1;0,5;25.03.2026\n".encode("cp1252")
    assert parse_batch(saved, time="seen").metadata == ParseMetadata(
        format="csv",
        encoding="windows-1252",
        separator=";",
        decimal=",",
        header_row=2,
        date_format="%d %m %Y",
        rows=1,
        blank_rows=1,
    )


def test_headers_match_in_any_case_and_spacing(parse_batch, file_format):
    cases = {
        " ID": [1, 2],
        "Label ": [1, 0],
        "SCORE": [0.9, 0.125],
        "Heart_Rate": [88.5, None],
        "Site": ["Malmö", "Zürich"],
    }
    assert_expected_cases(parse_batch(cases, file_format, **COLUMNS))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"numeric": ["heart rate", "HEART_RATE"]}, "named twice"),
        ({"numeric": ["*"]}, "patterns"),
        ({"patient": "MRN", "subgroups": ["mrn"]}, "identifies"),
        ({"categorical": ["site"], "bands": {"site": [1]}}, "categorical"),
        ({"values": {"NA": 0}}, "reserved missing-value marker"),
        ({"negative": 0}, "requires `positive`"),
    ],
)
def test_inconsistent_column_settings_are_refused(columns, cause):
    with pytest.raises(ValueError, match=cause):
        build_policy(**columns)


@pytest.mark.parametrize("name", ["−2,5", "≥70", "70–79", "µmol/L", "北京", "Île"])
def test_valid_utf8_is_always_read_as_utf8(parse_batch, name):
    assert decode_categories(
        parse_batch(build_table(site=[name, "a"]), subgroups=["site"]).cases.groups["site"]
    ) == [name, "a"]


def test_an_absent_column_is_named(parse_batch, file_format):
    with assert_refused("does not have it.*lactat'", "lactate"):
        parse_batch(build_table(lactat=[1, 2]), file_format, numeric=["lactate"])


def test_a_column_named_twice_with_different_values_is_refused(parse_batch, file_format):
    with assert_refused("twice", "score", get_row_number(0, file_format)):
        parse_batch(build_table(Score=[1, 2]), file_format)


def test_a_data_row_in_place_of_the_header_is_not_logged(parse_batch):
    with assert_refused("header may be missing", "id") as excinfo:
        parse_batch("p0042,0.5\np0043,0.7\n")
    assert "p004" not in excinfo.value.loggable


@pytest.mark.parametrize(
    ("text", "cause", "row"),
    [
        ("id,score,x\n1,0.5,1\n2,0.", "truncated", 3),
        ("id,score,x\n1,0.5\n2,0.5,1\n", "truncated", 2),
        ('id,score,x\n1,0.5,1\n2,0.5,"a', "truncated", 3),
        ("id,score,x\n1,0.5,1\n2,0,5,\n", "unquoted separator", 3),
        ("id,score\n1,0,5\n2,0,7\n", "unquoted separator", 2),
        ('Title\n\nid,score,x\n1,0.5,"a\nb"\n\n2\n', "truncated", 7),
        ("id,score\n1,0.5\n\0\0\0\0", "NUL|not text", 3),
        ('{"id":1,"score":0.5}\n\n{"id":2,"sco', "truncated", 3),
        ('{"id":1,"score":0.5}\n[1]\n', "JSON object", 2),
    ],
)
def test_a_malformed_row_is_refused_with_its_line_number(parse_batch, text, cause, row):
    with assert_refused(cause, row=row):
        parse_batch(text)


def test_two_decimal_separators_in_one_file_are_refused(parse_batch):
    with assert_refused("decimal mark", "x", 2):
        parse_batch("id;x;score\n1;1.5;0,5\n", numeric=["x"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"id,score\n\n", "no rows"),
        (bz2.compress(b"id,score\n1,1\n"), "compressed"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old Excel"),
        (b'[{"id": 1, "score": 1}]', "JSON array"),
    ],
)
def test_non_tabular_content_is_refused_with_the_cause(parse_batch, content, cause):
    with assert_refused(cause):
        parse_batch(content)


@pytest.mark.parametrize("file_format", ["parquet", "xlsx"])
def test_a_truncated_binary_file_is_refused(parse_batch, tmp_path, file_format):
    write_table(build_table(), path := tmp_path / f"whole.{file_format}")
    with assert_refused("truncated|not a valid"):
        parse_batch(path.read_bytes()[:-40])


def test_the_worksheet_is_found_by_its_columns(parse_batch, tmp_path):
    rows = [[], ["Export"], [None, "id", "score"], [None, 1, 0.5], [], [None, 2, "oops"]]
    with assert_refused("not a number", "score", 6):
        parse_batch(write_sheets({"Empty": [], "Notes": [["score"]], "Data": rows}, tmp_path / "a.xlsx"))
    workbook = write_sheets({"May": rows[:4], "June": [["id", "score"], [9, 0.75]]}, tmp_path / "b.xlsx")
    with assert_refused("several worksheets"):
        parse_batch(workbook)
    assert parse_batch(workbook, sheet="june").ids.to_list() == [9]


def test_a_date_in_a_numeric_column_is_refused(parse_batch, file_format):
    with assert_refused("not a number", "score", get_row_number(0, file_format)):
        parse_batch(build_table(score=[pd.Timestamp("2026-05-01").to_pydatetime()]), file_format)


def test_pandas_frames_are_read_with_their_index(parse_batch):
    frame = pd.read_csv(io.StringIO(CLEAN)).set_index("id")
    assert_expected_cases(parse_batch(frame, **COLUMNS))
    assert_expected_cases(parse_batch(frame.convert_dtypes().astype({"site": "category"}), **COLUMNS))
    assert_expected_cases(parse_batch(frame.astype(object), **COLUMNS))
    assert_expected_cases(parse_batch(frame.convert_dtypes(dtype_backend="pyarrow"), **COLUMNS))
    frame["seen"] = pd.to_datetime(["2026-01-02 09:00", None]).tz_localize("Asia/Tokyo")
    assert parse_batch(frame, time="seen").time_range[0] == pd.Timestamp("2026-01-02", tz="UTC")


def test_nested_parquet_columns_are_refused_only_when_selected(parse_batch):
    frame = pl.DataFrame(build_table(x=[[1], [2]]))
    assert parse_batch(frame).row_count == 2
    with assert_refused("List", "x"):
        parse_batch(frame, numeric=["x"])


def test_an_exceeded_limit_is_named_in_the_error(parse_batch, tmp_path):
    with assert_refused("20,002 columns"):
        parse_batch("id,score" + ",x" * 20_000 + "\n")
    with assert_refused("1,001 subgroups", "x"):
        parse_batch(build_table(x=list(range(1001))), subgroups=["x"])
    with assert_refused("100,001 different values", "x"):
        parse_batch(build_table(x=list(range(100_001))), "parquet", categorical=["x"])
    with assert_refused("256 characters", "x", 3):
        parse_batch(build_table(x=["a", "a" * 257]), categorical=["x"])
    with xlsxwriter.Workbook(tmp_path / "stray.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "id"), sheet.write("XFD1048576", "stray")
    with assert_refused("cells"):
        parse_batch(tmp_path / "stray.xlsx")


def test_text_past_the_limit_is_refused_before_it_is_copied(parse_batch, tmp_path, monkeypatch):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    monkeypatch.delattr("shutil.copyfile")
    with assert_refused("does not apply to Parquet"):
        parse_batch(tmp_path / "large.csv")


def test_a_workbook_over_the_decompressed_size_limit_is_refused(parse_batch, tmp_path, monkeypatch):
    monkeypatch.setattr("governance.ingest.readers.excel.MAX_DECOMPRESSED_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "large.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 10_001)
    with assert_refused("when decompressed"):
        parse_batch(tmp_path / "large.xlsx")


def test_the_header_is_found_under_random_titles_and_among_random_columns(parse_batch):
    rng = random.Random(0)

    def generate_noise():
        return "".join(
            rng.choices(["id", "score", "x", " ", ",", ";", "\t", '"', "é", "1", "|"], k=rng.randrange(6))
        )

    for _ in range(150):
        cases = {"id": ["007", "b"], "score": [0.5, 0.25], "heart rate": [1.5, 2]}
        cases |= {
            f"other{number}": [generate_noise(), generate_noise() + "\n" * rng.randrange(2)]
            for number in range(rng.randrange(3))
        }
        names = rng.sample(list(cases), len(cases))
        titles = [generate_noise() for _ in range(rng.randrange(4))]
        text = io.StringIO("".join(f"{title}\n" for title in titles))
        text.seek(0, io.SEEK_END)
        writer = csv.writer(
            text, delimiter=rng.choice(",;\t|"), quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        )
        writer.writerow(rng.choice([str.upper, str.title, " {} ".format])(name) for name in names)
        writer.writerows(zip(*(cases[name] for name in names), strict=True))
        batch = parse_batch(text.getvalue(), numeric=["heart rate"])
        assert (batch.ids.to_list(), batch.metadata.header_row) == (["007", "b"], len(titles) + 1), (
            text.getvalue()
        )
        assert_arrays_equal([batch.cases.score, batch.values["heart rate"]], [[0.5, 0.25], [1.5, 2]])


def test_a_damaged_file_is_read_or_refused_but_never_crashes(store, tmp_path, file_format):
    rng = random.Random(1)
    cases = build_table(
        label=[1, 0], x=[1.5, None], site=["a, b", "c"], seen=["2026-01-02 03:04", "25/03/2026"]
    )
    write_table(cases, path := tmp_path / f"cases.{file_format}")
    original_content, outcomes = path.read_bytes(), []
    for _ in range(120):
        data = bytearray(original_content)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(data))
            data[offset : offset + rng.randrange(2)] = rng.choice(
                [b"", b'"', b"\n", b",", b"{", b"\\", b"9", rng.randbytes(1)]
            )
        path.write_bytes(data)
        with store.stage(path, "batch") as file, suppress(RefusedError):
            batch = read_batch(file, build_policy(numeric=["x"], subgroups=["site"], time="seen"))
            outcomes.append(dict(batch.iter_features()))
    assert len(outcomes) < 120
