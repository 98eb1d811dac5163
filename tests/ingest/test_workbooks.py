"""Merged cells, formulas and the memory limit of xlsx workbooks."""

import re
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
import xlsxwriter

from tests.ingest.helpers import NAN, assert_arrays_equal, assert_refused, decode_categories


@pytest.fixture
def write_workbook(tmp_path):
    """Return a function that writes three cases at C3:F6, edits the sheet, and substitutes in its XML."""

    def write_file(edit_sheet, substitutions=()):
        with xlsxwriter.Workbook(source := tmp_path / "source.xlsx") as workbook:
            workbook.add_worksheet("Notes").merge_range("C4:F6", "Simulated")
            sheet = workbook.add_worksheet("Data")
            sheet.merge_range("C1:F1", "Export")
            rows = [
                ["id", "score", "label", "site"],
                [11, 0.9, 1, "a"],
                [12, 0.1, 0, "b"],
                [13, 0.5, 1, None],
            ]
            for index, row in enumerate(rows):
                sheet.write_row(2 + index, 2, row)
            edit_sheet(sheet)
        with zipfile.ZipFile(source) as archive, zipfile.ZipFile(path := tmp_path / "a.xlsx", "w") as output:
            for name in archive.namelist():
                text = archive.read(name).decode()
                for pattern, replacement in substitutions:
                    text = re.sub(pattern, replacement, text)
                output.writestr(name, text, zipfile.ZIP_DEFLATED)
        return path

    return write_file


def test_a_merged_cell_gives_its_value_to_each_of_its_rows(parse_batch, write_workbook):
    def merge_cells(sheet):
        sheet.merge_range("E5:E6", 0)
        sheet.merge_range("F4:F5", "north")

    batch = parse_batch(write_workbook(merge_cells), subgroups=["site"])
    assert_arrays_equal(batch.cases.label, [1, 0, 0])
    assert decode_categories(batch.cases.groups["site"]) == ["north", "north", None]


def test_a_pandas_index_of_two_levels_is_read(parse_batch, tmp_path):
    frame = pd.DataFrame({"site": list("aabb"), "id": [1, 2, 3, 4], "score": 0.5})
    frame.set_index(["site", "id"]).to_excel(path := tmp_path / "a.xlsx", engine="xlsxwriter")
    assert decode_categories(parse_batch(path, subgroups=["site"]).cases.groups["site"]) == list("aabb")


# xlsxwriter stores 0 as a formula's result; openpyxl stores an empty value; others store none.
@pytest.mark.parametrize("result", ["<v>0</v>", "<v></v>", "<v/>", ""])
@pytest.mark.parametrize(("cell", "column"), [("D5", "score"), ("E5", "label"), ("F5", "site")])
def test_an_uncalculated_formula_in_a_needed_column_is_refused(
    parse_batch, write_workbook, result, cell, column
):
    path = write_workbook(lambda sheet: sheet.write(cell, "=C5/12"), [("</f><v>0</v>", f"</f>{result}")])
    with assert_refused("never calculated", column, 5):
        parse_batch(path, subgroups=["site"])


def test_calculated_formulas_and_formulas_in_unused_columns_are_read(parse_batch, write_workbook):
    def write_formulas(sheet):
        sheet.write_formula("E4", "=D4>0.5", None, 1)
        sheet.write_formula("E5", "=D5>0.5", None, 0)
        sheet.write_formula("F4", "=AVERAGE(D4:D6)")

    assert_arrays_equal(parse_batch(write_workbook(write_formulas)).cases.label, [1, 0, 1])
    # Excel removes the request to recalculate when it saves, and a result of 0 or "" is then real.
    saved_by_excel = [(' fullCalcOnLoad="1"', "")]
    path = write_workbook(lambda sheet: sheet.write("E4", "=1-1"), saved_by_excel)
    assert_arrays_equal(parse_batch(path).cases.label, [0, 0, 1])
    empty_text = [('<c r="E4">(.*?)<v>0</v>', r'<c r="E4" t="str">\1<v></v>'), *saved_by_excel]
    assert_arrays_equal(
        parse_batch(write_workbook(lambda sheet: sheet.write("E4", '=""'), empty_text)).cases.label,
        [NAN, 0, 1],
    )


@pytest.mark.parametrize("formula", ["=AVERAGE(D4:D6)", "=SUBTOTAL(1,D$4:D$6)"])
def test_a_total_is_recognized_by_its_formula_whatever_its_label(parse_batch, write_workbook, formula):
    def write_total(sheet):
        sheet.write("C7", "合計")
        sheet.write_formula("D7", formula, None, 0.5)

    with assert_refused("total or subtotal", "score", 7):
        parse_batch(write_workbook(write_total))


def test_cells_without_references_are_read(parse_batch, write_workbook):
    path = write_workbook(lambda sheet: None, [(r'<c r="[D-F][3-6]"', "<c"), ("<dimension [^>]*>", "")])
    assert_arrays_equal(parse_batch(path).cases.score, [0.9, 0.1, 0.5])


def test_a_distant_cell_without_a_value_is_ignored(parse_batch, write_workbook):
    distant_row = '<row r="1048576"><c r="XFD1048576" s="0"/></row></sheetData>'
    assert parse_batch(write_workbook(lambda sheet: None, [("</sheetData>", distant_row)])).row_count == 3


MEMORY_LIMIT_SCRIPT = """
import resource, sys
from pathlib import Path
from governance.errors import RefusedError
from governance.ingest.readers.header import ColumnSelection
from governance.ingest.readers.excel import read_workbook
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
try:
    read_workbook(Path(sys.argv[1]), "a.xlsx", ColumnSelection(["id"]), None)
except RefusedError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("cell", "dimension"), [("ZZ1048576", ""), ("AU1048576", '<dimension ref="A1:F6"/>')]
)
def test_a_distant_cell_is_refused_under_a_memory_limit(write_workbook, cell, dimension):
    path = write_workbook(lambda sheet: sheet.write(cell, "stray"), [("<dimension [^>]*>", dimension)])
    command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "used range" in output and "stray value in row 1,048,576" in output
