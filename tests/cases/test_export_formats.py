"""The sepsis case as other programs save it, and unusual cells, through each interface."""

import csv
import io
import json

import polars as pl
import pytest

from governance import RefusedError
from governance.cli import main
from governance.daemon.inbox import drain
from tests.helpers import assert_iteration, iter_sepsis_submissions, simulate_candidate, simulate_cohort
from tests.ingest.helpers import FORMATS, get_row_number, write_sheets, write_table


@pytest.fixture(params=["python", "command line", "inbox"])
def submit(request, empty, capsys):
    """Return a function that submits a list in order, and returns each entry as JSON or its error."""

    def submit_from_python(options):
        try:
            return empty.evaluate(**options).model_dump(mode="json")
        except RefusedError as error:
            return str(error)

    def submit_from_command_line(options):
        flags = [f"--{name}={value}" for name, value in options.items() if name != "device"]
        with pytest.raises(SystemExit) as excinfo:
            main(["evaluate", options["device"], *flags, "--json", "--home", str(empty.home)])
        output = json.loads(capsys.readouterr().out)
        return output["error"] if excinfo.value.code == 2 else output

    def submit_through_inbox(submissions):
        for index, options in enumerate(submissions):
            (directory := empty.home / f"inbox/{index:03}").mkdir()
            files = {name: path for name, path in options.items() if name in ("candidate", "batch")}
            for path in files.values():
                (directory / path.name).write_bytes(path.read_bytes())
            toml_values = options | {name: path.name for name, path in files.items()}
            (directory / "submission.toml").write_text(
                "".join(f"{key} = {json.dumps(value)}\n" for key, value in toml_values.items())
            )
        return [result.reason or empty.log.get(result.entries[0].seq) for result in drain(empty)]

    submit_one = {"python": submit_from_python, "command line": submit_from_command_line}.get(request.param)
    return (lambda submissions: list(map(submit_one, submissions))) if submit_one else submit_through_inbox


def encode_delimited(rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def parse_cell(cell):
    try:
        return float(cell)
    except ValueError:
        return cell or None


def export_german_excel(header, rows):
    title = [["Export für März"] + [""] * (len(header) - 1), [""] * len(header)]
    body = [[cell.replace(".", ",") for cell in row] for row in rows]
    return encode_delimited(
        [*title, header, *body[:7], [""] * len(header), *body[7:]], "cp1252", delimiter=";"
    )


def export_unicode_text(header, rows):
    return encode_delimited([[f" {name.lower()} " for name in header], *rows], "utf-16", delimiter="\t")


def export_r_csv(header, rows):
    lines = [",".join(f'"{name}"' for name in ["", *header])]
    for index, row in enumerate(rows, 1):
        cells = [f'"{cell}"' if isinstance(parse_cell(cell), str) else cell or "NA" for cell in row]
        lines.append(",".join([f'"{index}"', *cells]))
    return "\n".join(lines).encode()


def export_sas(header, rows):
    return encode_delimited(
        [[name.upper() for name in header], *([cell or "." for cell in row] for row in rows)], "utf-8-sig"
    )


def export_workbook(header, rows):
    sheets = {
        "Notes": [["Sepsis export"]],
        "Data": [["ICU stays"], [], header, *(list(map(parse_cell, row)) for row in rows)],
    }
    return write_sheets(sheets, io.BytesIO()).getvalue()


def export_json_lines(header, rows):
    objects = (
        {name: parse_cell(cell) for name, cell in zip(header, row, strict=True) if cell} for row in rows
    )
    # A column with no value at all would otherwise be absent.
    return "\r\n".join(json.dumps(dict.fromkeys(header) | record) for record in objects).encode()


@pytest.mark.parametrize(
    "export",
    [export_german_excel, export_unicode_text, export_r_csv, export_sas, export_workbook, export_json_lines],
)
def test_the_sepsis_case_saved_by_another_program_gives_the_clean_files_results(
    shared, empty, tmp_path, submit, export
):
    def convert_file(path):
        header, *rows = csv.reader(path.read_text().splitlines())
        (converted_path := tmp_path / f"{path.parent.name}-{path.stem}").write_bytes(export(header, rows))
        return converted_path

    case_directory = shared / "cases/sepsis"
    empty.register(case_directory / "policy.toml", golden=convert_file(case_directory / "golden.csv"))
    submissions = [
        {
            name: convert_file(value) if name in ("candidate", "batch") else value
            for name, value in options.items()
        }
        for options in list(iter_sepsis_submissions(shared))[:2]
    ]
    entries = submit(submissions)
    for entry, expected in zip(
        entries, json.loads((case_directory / "expected.json").read_text())[:2], strict=True
    ):
        assert_iteration(entry, expected)
    assert entries[1]["batch"]["reading"]["rows"] == 1600


def replace_cell(row, column, value):
    """Return `column` as text, with `value` in `row`."""
    return (
        pl.when(pl.int_range(pl.len()) == row)
        .then(pl.lit(value))
        .otherwise(pl.col(column).cast(str))
        .alias(column)
    )


def map_labels(no, yes):
    return pl.col("label").replace_strict({0: no, 1: yes})


BATCH = simulate_cohort("jan")
SCORES = simulate_candidate(seed=1)
UNCHANGED_RESULT = ("CLEAR", "field.sensitivity", 0.8)
# Expected results: a refusal's column and row index, or else the alarm, a figure's name and its value.
BATCHES = [
    (BATCH.filter(label=0), ("UNDETERMINED", "field.sensitivity", None)),
    (BATCH.slice(1, 5), ("UNDETERMINED", "field.positives", None)),
    (BATCH.drop("label"), ("UNDETERMINED", "drift.score", 0)),
    (
        BATCH.with_columns(label=pl.when(pl.int_range(600) < 300).then("label")),
        ("UNDETERMINED", "field.cases", 300),
    ),
    (BATCH.with_columns(map_labels("No", "YES")), UNCHANGED_RESULT),
    (BATCH.with_columns(map_labels("false", "TRUE")), UNCHANGED_RESULT),
    (BATCH.with_columns(map_labels("0.0", "1.0")), UNCHANGED_RESULT),
    (BATCH.with_columns(map_labels("well", "septic")), ("label", 0)),
    (BATCH.with_columns(map_labels(1, 2)), ("label", 0)),
    (BATCH.with_columns(replace_cell(4, "label", "-1")), ("label", 4)),
    (BATCH.with_columns(replace_cell(1, "score", "NaN")), ("CLEAR", "field.cases", 599)),
    (BATCH.with_columns(replace_cell(9, "id", "jan-2")), ("id", 9)),
    (BATCH.with_columns(score=0.1), ("ALARM", "field.roc_auc", 0.5)),
    (BATCH.with_columns(lactate=None), ("CLEAR", "drift.missing", 1 / 3)),
    (BATCH.drop("lactate"), ("lactate", None)),
    (
        BATCH.with_columns(replace_cell(0, "lactate", "NA"), replace_cell(3, "creatinine", "n/a")),
        UNCHANGED_RESULT,
    ),
    (BATCH.with_columns(replace_cell(5, "lactate", "<0.01")), ("lactate", 5)),
    (BATCH.with_columns(lactate=1.0), ("CLEAR", "drift.score", 1 / 3)),
    (
        BATCH.with_columns(replace_cell(0, "id", "007")).with_columns(replace_cell(1, "id", "7")),
        ("CLEAR", "field.cases", 600),
    ),
    (
        BATCH.with_columns(site=pl.lit("=SUM(A1)<script>")),
        ("CLEAR", "field.cases[site==SUM(A1)<script>]", 600),
    ),
]
CANDIDATES = [
    (SCORES.with_columns(replace_cell(3, "score", "inf")), ("score", 3)),
    (SCORES.with_columns(replace_cell(3, "score", "")), ("score", 3)),
    (SCORES[1:], ("id", None)),
    (SCORES.with_columns(replace_cell(8, "id", "golden-1")), ("id", 8)),
    (SCORES.with_columns(replace_cell(8, "id", "stranger")), ("id", 8)),
    (simulate_cohort("golden").with_columns(replace_cell(2, "label", "1")), ("label", 2)),
]


@pytest.mark.parametrize("file_format", FORMATS)
def test_unusual_cells_give_the_expected_figures_or_a_refusal_with_their_column_and_row(
    icu, tmp_path, submit, file_format
):
    scenarios = [("batch", *scenario) for scenario in BATCHES] + [
        ("candidate", *scenario) for scenario in CANDIDATES
    ]
    submissions = []
    for index, (role, frame, _) in enumerate(scenarios):
        if role == "batch":
            # Rows that repeat an earlier batch would be refused.
            frame = frame.with_columns(pl.col("heart_rate") + index / 1000)
        write_table(frame.to_dict(as_series=False), file := tmp_path / f"{index}.{file_format}")
        period = {"period": f"{2000 + index}-01-01/{2000 + index}-12-31"} if role == "batch" else {}
        submissions.append({"device": "icu", role: file, **period})

    results = submit(submissions)
    for index, ((*_, expected), result) in enumerate(zip(scenarios, results, strict=True)):
        if len(expected) == 2:
            column, row_index = expected
            row = "" if row_index is None else f", row {get_row_number(row_index, file_format)}:"
            assert result.startswith(f"{index}.{file_format}, column {column!r}{row}"), result
        else:
            alarm, figure, value = expected
            assert (result["alarm"], result["figures"][figure]["value"]) == (alarm, value), index
    assert icu.status("icu").iterations == 1 + sum(isinstance(result, dict) for result in results)
