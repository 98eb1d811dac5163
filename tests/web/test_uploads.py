"""Uploads through the API, in each file format and with common irregularities."""

import io

import polars as pl
import pytest

from tests.helpers import simulate_candidate, simulate_cohort

ITERATIONS_PATH = "/api/devices/icu/iterations"
CASES = simulate_cohort("upload", rows=210).with_columns(pl.selectors.float().round(4))
IS_FIRST_ROW = pl.int_range(pl.len()) == 0
LABEL, SCORE = pl.col("label"), pl.col("score")
NUMBERS = pl.selectors.float()


def create_writer(method, **options):
    def write_bytes(frame):
        getattr(frame, method)(file := io.BytesIO(), **options)
        return file.getvalue()

    return write_bytes


def format_as_spreadsheet(frame):
    """Return `frame` as CSV with a title, a blank row, upper-case headers, semicolons and decimal commas."""
    frame = frame.with_columns(NUMBERS.cast(pl.String).str.replace(".", ",", literal=True))
    table = frame.rename(lambda name: f" {name.upper()}").write_csv(separator=";", line_terminator="\r\n")
    return f"Résultats\r\n\r\n{table}"


WRITERS_BY_FORMAT = {
    "csv": create_writer("write_csv"),
    "tsv": create_writer("write_csv", separator="\t", include_bom=True),
    "parquet": create_writer("write_parquet"),
    "xlsx": create_writer("write_excel", position="A3"),
    "jsonl": create_writer("write_ndjson"),
    "windows-1252": lambda frame: format_as_spreadsheet(frame).encode("cp1252"),
    "utf-16": lambda frame: format_as_spreadsheet(frame).encode("utf-16"),
}


def replace_first_value(column, value):
    return pl.when(IS_FIRST_ROW).then(pl.lit(value)).otherwise(pl.col(column).cast(pl.String)).alias(column)


@pytest.fixture
def upload_file(shared_console):
    client = shared_console.use_token("submitter")

    def upload_file(content, role="batch"):
        data = {"period": "2025-01-01/2025-01-31", "scored_by": "v0", "correction": True}
        request_options = {"files": {role: ("export", content)}, "data": data if role == "batch" else {}}
        return client.post(ITERATIONS_PATH, **request_options).json()

    return upload_file


def extract_figure_values(body):
    return {name: figure["value"] for name, figure in body["figures"].items()}


@pytest.mark.parametrize("file_format", WRITERS_BY_FORMAT)
def test_an_irregular_file_produces_the_same_figures_as_a_clean_file(upload_file, file_format):
    clean = CASES.with_columns(lactate=pl.when(~IS_FIRST_ROW).then("lactate"))
    irregular = CASES.with_columns(
        replace_first_value("lactate", "N/A"),
        label=LABEL.replace_strict({1: "YES", 0: "no"}),
        id=pl.Series(["007", "7", *CASES["id"][2:]]),
        note=pl.lit("=SUM(A1) <script>"),
    )
    if file_format in ("windows-1252", "utf-16"):
        irregular = irregular.with_columns(pl.col("lactate").str.replace(".", ",", literal=True))
    actual = extract_figure_values(upload_file(WRITERS_BY_FORMAT[file_format](irregular)))
    assert actual == extract_figure_values(upload_file(WRITERS_BY_FORMAT["csv"](clean)))
    assert (actual["field.sensitivity"], actual["field.cases"]) == (0.8, 210)


@pytest.mark.parametrize("file_format", ["csv", "parquet", "xlsx", "jsonl"])
def test_an_invalid_file_is_refused_with_its_column_and_records_no_iteration(
    shared_console, upload_file, file_format
):
    scores, iteration_count = simulate_candidate(seed=11), shared_console.workspace.status("icu").iterations
    for role, frame, column in (
        ("batch", CASES.with_columns(LABEL + 1), "label"),
        ("batch", CASES.with_columns(replace_first_value("label", "-1")), "label"),
        ("batch", CASES.with_columns(replace_first_value("lactate", "<0.01")), "lactate"),
        ("batch", CASES.with_columns(replace_first_value("id", "upload-1")), "id"),
        ("batch", CASES.drop("creatinine"), "creatinine"),
        ("candidate", scores.with_columns(pl.when(~IS_FIRST_ROW).then(SCORE)), "score"),
        ("candidate", scores[1:], "id"),
        ("candidate", scores.with_columns(replace_first_value("id", "unknown-id")), "id"),
        ("candidate", scores.with_columns(label=0), "label"),
    ):
        body = upload_file(WRITERS_BY_FORMAT[file_format](frame), role)
        assert (body["status"], body["file"], body["column"]) == (422, role, column), body
    truncated_body = upload_file(WRITERS_BY_FORMAT[file_format](CASES)[:-25])
    assert (truncated_body["status"], truncated_body["file"]) == (422, "batch")
    assert shared_console.workspace.status("icu").iterations == iteration_count


@pytest.mark.parametrize(
    ("frame", "alarm"),
    [
        (CASES.filter(LABEL == 0), "UNDETERMINED"),
        (CASES[[0, 1, 2, 4, 5]], "UNDETERMINED"),
        (CASES.drop("label"), "UNDETERMINED"),
        (CASES.with_columns(label=pl.when(pl.int_range(pl.len()) < 105).then(LABEL)), "UNDETERMINED"),
        (CASES.with_columns(score=pl.when(pl.int_range(pl.len()) < 105).then(SCORE)), "UNDETERMINED"),
        (CASES.with_columns(score=0.1), "ALARM"),
        (CASES.with_columns(lactate=None, creatinine=1.0, site=pl.lit("{{7*7}}")), "CLEAR"),
    ],
    ids=[
        "no positives",
        "five rows",
        "no labels",
        "half labelled",
        "half scored",
        "no flags",
        "odd features",
    ],
)
def test_insufficient_evidence_never_clears_and_its_page_renders(shared_console, upload_file, frame, alarm):
    body = upload_file(WRITERS_BY_FORMAT["csv"](frame))
    assert body["alarm"] == alarm
    page = shared_console.use_session("viewer").get(f"/devices/icu/iterations/{body['iteration']}")
    assert page.status_code == 200 and alarm.capitalize() in page.text
