"""Worksheet properties that fastexcel does not report: extent, merged ranges and formulas."""

import posixpath
import re
from dataclasses import dataclass, field
from functools import cache
from typing import IO, NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

_AGGREGATE_PATTERN = re.compile(
    r"(?:SUM|AVERAGE|MEDIAN|COUNTA?|MIN|MAX|SUBTOTAL)\((?:\d+,)?"
    r"(?:\$?(?P<column>[A-Z]+)\$?(?P<first>\d+):\$?(?P=column)\$?(?P<last>\d+)|\w*\[[^@\[\]]+\])\)"
)


class CellRange(NamedTuple):
    """Zero-based indices, both ends included."""

    top: int
    left: int
    bottom: int
    right: int


@dataclass
class FormulaColumn:
    """Row indices of one column's formulas."""

    # No result is stored.
    empty_rows: list[int] = field(default_factory=list)
    # The result is 0 or "", which libraries that cannot calculate write as a placeholder.
    zero_rows: list[int] = field(default_factory=list)
    has_other_results: bool = False
    # The formula aggregates other rows of its own column.
    total_rows: list[int] = field(default_factory=list)


@dataclass
class SheetLayout:
    """A worksheet's used range, merged ranges, and formulas by column index."""

    height: int = 0
    width: int = 0
    value_count: int = 0
    merged_ranges: list[CellRange] = field(default_factory=list)
    formulas: dict[int, FormulaColumn] = field(default_factory=dict)


class WorkbookIndex(NamedTuple):
    """The archive path of each worksheet, and the workbook's calculation setting."""

    sheet_paths: dict[str, str]
    # The writer asks the next program that opens the workbook to calculate its formulas.
    needs_calculation: bool


def read_workbook_index(archive: ZipFile) -> WorkbookIndex | None:
    """Return the index of the workbook in `archive`, or None if it is not an xlsx workbook."""
    paths = {path.lower().replace("\\", "/"): path for path in archive.namelist()}
    workbook_path = next((path for path in paths if posixpath.basename(path) == "workbook.xml"), None)
    if workbook_path is None:
        return None
    directory = posixpath.dirname(workbook_path)
    workbook, relationships = (
        ElementTree.fromstring(archive.read(paths[path]))
        for path in (workbook_path, posixpath.join(directory, "_rels/workbook.xml.rels"))
    )
    targets = {element.get("Id"): element.get("Target", "").lower() for element in relationships}
    sheet_paths = {}
    for sheet in workbook.iterfind(".//{*}sheet"):
        target = targets[next((value for key, value in sheet.items() if key.endswith("}id")), None)]
        path = posixpath.normpath(posixpath.join("/", directory, target)).lstrip("/")
        sheet_paths[sheet.attrib["name"]] = paths.get(path) or paths[target]
    needs_calculation = any(
        element.get("fullCalcOnLoad") in ("1", "true") or element.get("calcOnSave") in ("0", "false")
        for element in workbook.iterfind("{*}calcPr")
    )
    return WorkbookIndex(sheet_paths, needs_calculation)


def scan_sheet(stream: IO[bytes]) -> SheetLayout:
    """Parse the worksheet XML in `stream`. Its `dimension` element is unreliable, so it is ignored."""
    scanner = _SheetScanner()
    scanner.parser.ParseFile(stream)
    return scanner.layout


@cache
def _parse_column_index(letters: str) -> int:
    if not re.fullmatch("[A-Za-z]{1,3}", letters):
        raise ValueError(f"a cell reference must have 1 to 3 column letters, got {letters!r}")
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(letters.upper()[::-1])) - 1


def _parse_reference(reference: str) -> tuple[int, int]:
    letters = reference.rstrip("0123456789")
    return int(reference[len(letters) :]) - 1, _parse_column_index(letters)


class _SheetScanner:
    def __init__(self) -> None:
        self.layout = SheetLayout()
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._handle_element_start
        self._row = self._column = -1
        self._cell_type: str | None = None
        # The text of each child element of the current cell, collected only if it has a formula.
        self._texts: dict[str, list[str]] = {}

    def _handle_element_start(self, name: str, attributes: dict[str, str]) -> None:
        layout = self.layout
        tag = name.rpartition(":")[2] if ":" in name else name
        if tag == "c":
            reference = attributes.get("r")
            self._cell_type = attributes.get("t")
            if reference:
                self._row, self._column = _parse_reference(reference)
            else:
                self._column += 1
        elif tag in ("v", "is"):
            layout.value_count += 1
            if self._row >= layout.height:
                layout.height = self._row + 1
            if self._column >= layout.width:
                layout.width = self._column + 1
            if self._texts:
                self.parser.CharacterDataHandler = self._texts.setdefault("v", []).append
        elif tag == "row":
            self._row = int(attributes.get("r", self._row + 2)) - 1
            self._column = -1
        elif tag == "f" and self._column >= 0:
            self.parser.CharacterDataHandler = self._texts.setdefault("f", []).append
            self.parser.EndElementHandler = self._end_formula_cell
        elif tag == "mergeCell":
            first, _, last = attributes["ref"].partition(":")
            layout.merged_ranges.append(CellRange(*_parse_reference(first), *_parse_reference(last or first)))
        elif tag == "extLst":  # Conditional formats have `f` elements too.
            self._column = -1

    def _end_formula_cell(self, name: str) -> None:
        if name.rpartition(":")[2] != "c":
            return
        formula, result = ("".join(self._texts.get(tag, ())).strip() for tag in "fv")
        formulas = self.layout.formulas.setdefault(self._column, FormulaColumn())
        if not result and not (self._cell_type == "str" and "v" in self._texts):
            formulas.empty_rows.append(self._row)
        elif result in ("", "0"):
            formulas.zero_rows.append(self._row)
        else:
            formulas.has_other_results = True
        if (match := _AGGREGATE_PATTERN.fullmatch(formula)) and (
            not match["column"]
            or (_parse_column_index(match["column"]) == self._column and match["first"] != match["last"])
        ):
            formulas.total_rows.append(self._row)
        self._texts = {}
        self.parser.CharacterDataHandler = self.parser.EndElementHandler = None
