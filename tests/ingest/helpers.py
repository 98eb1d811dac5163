"""Small simulated tables, saved in each format."""

import csv
import json
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from governance.errors import RefusedError
from governance.policy.columns import Columns
from governance.policy.schema import Device, Policy

FORMATS = ["csv", "tsv", "parquet", "xlsx", "jsonl"]
NAN = float("nan")


def build_policy(task="binary", timezone="UTC", measures=None, **columns):
    """Return a policy with only the settings that parsing needs."""
    device = Device.model_construct(id="device", task=task, timezone=timezone)
    return Policy.model_construct(device=device, columns=Columns(**columns), measures=measures or {})


def build_table(**columns):
    row_count = len(next(iter(columns.values()), range(3)))
    return {"id": [f"c{row}" for row in range(row_count)], "score": [0.25] * row_count} | columns


def write_table(columns, path):
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pl.DataFrame(columns, strict=False).write_parquet(path)
    elif path.suffix == ".jsonl":
        path.write_text(
            "".join(json.dumps(dict(zip(columns, row, strict=True)), default=str) + "\n" for row in rows)
        )
    elif path.suffix == ".xlsx":
        write_sheets({"Sheet1": [list(columns), *rows]}, path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([columns, *rows])


def write_sheets(sheets, path):
    options = {
        "strings_to_formulas": False,
        "default_date_format": "dd/mm/yyyy hh:mm",
        "nan_inf_to_errors": True,
    }
    with xlsxwriter.Workbook(path, options) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    return path


def get_row_number(index, file_format):
    """Return the row number that an editor displays for the zero-based case `index`."""
    return index + (1 if file_format in ("parquet", "jsonl") else 2)


@contextmanager
def assert_refused(match, column=None, row=None):
    with pytest.raises(RefusedError, match=match) as excinfo:
        yield excinfo
    assert excinfo.value.file
    assert (excinfo.value.column, excinfo.value.row) == (column, row)


def assert_arrays_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected)


def decode_categories(categories):
    return [None if code < 0 else categories.names[code] for code in categories.codes]
