"""Parsing of cell values in every format."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from governance.metrics.settings import DeclaredMetric
from tests.ingest.helpers import (
    NAN,
    assert_arrays_equal,
    assert_refused,
    build_table,
    decode_categories,
    get_row_number,
)


@pytest.mark.parametrize(
    "labels",
    [
        [1, 0, None],
        ["yes", "NO", ""],
        ["TRUE", "false", "NA"],
        [True, False, None],
        [1.0, 0.0, None],
        ["1,0", " 0 ", "."],
    ],
)
def test_usual_spellings_of_labels_are_one_and_zero(parse_batch, file_format, labels):
    assert_arrays_equal(parse_batch(build_table(label=labels), file_format).cases.label, [1, 0, NAN])


@pytest.mark.parametrize(
    ("labels", "positive"), [(["Poor", "good", "POOR"], "poor"), ([2, 1, 2], 2), ([2, 1, 2], "2")]
)
def test_other_labels_are_refused_until_the_policy_names_positive(parse_batch, file_format, labels, positive):
    with assert_refused("positive", "label", get_row_number(0, file_format)):
        parse_batch(build_table(label=labels), file_format)
    assert_arrays_equal(
        parse_batch(build_table(label=labels), file_format, positive=positive).cases.label, [1, 0, 1]
    )


@pytest.mark.parametrize("positive", [None, 1])
def test_a_third_label_is_refused_unless_listed_as_missing(parse_batch, file_format, positive):
    labels = build_table(label=[1, 0, -1, 0])
    with assert_refused("missing", "label", get_row_number(2, file_format)):
        parse_batch(labels, file_format, positive=positive)
    for missing in ([-1], ["-1"], {"Label": [-1]}):
        assert_arrays_equal(
            parse_batch(labels, file_format, positive=positive, missing=missing).cases.label, [1, 0, NAN, 0]
        )


def test_a_batch_without_a_label_column_is_unlabelled(parse_batch, file_format):
    assert_arrays_equal(parse_batch(build_table(), file_format).cases.label, [NAN] * 3)


def test_empty_nan_and_infinite_scores_leave_a_batch_case_unscored(parse_batch, file_format):
    assert_arrays_equal(
        parse_batch(build_table(score=[0.5, None, NAN, float("inf")]), file_format).cases.score,
        [0.5, NAN, NAN, NAN],
    )


def test_missing_markers_become_nan_and_drop_no_row(parse_batch, file_format):
    batch = parse_batch(
        build_table(x=["1.5", "NA", "N/A", "NaN", "null", "", None, ".", ".A", " "]),
        file_format,
        numeric=["x"],
    )
    assert_arrays_equal(batch.values["x"], [1.5] + [NAN] * 9)
    assert_arrays_equal(batch.cases.score, [0.25] * 10)


def test_an_all_null_feature_is_read(parse_batch, file_format):
    batch = parse_batch(
        build_table(x=[None] * 3, y=[None] * 3), file_format, numeric=["x"], categorical=["y"]
    )
    assert_arrays_equal(batch.values["x"], [NAN] * 3)
    assert decode_categories(batch.values["y"]) == [None] * 3


def test_text_in_a_numeric_column_is_refused_unless_the_policy_maps_it(parse_batch, file_format):
    cases = build_table(x=[1.5] * 1200 + ["<0.01", "pending"])
    with assert_refused("not a number", "x", get_row_number(1200, file_format)) as excinfo:
        parse_batch(cases, file_format, numeric=["x"])
    assert "<0.01" in str(excinfo.value) and "<0.01" not in excinfo.value.loggable
    batch = parse_batch(cases, file_format, numeric=["x"], values={"<0.01": 0.005}, missing=["Pending"])
    assert_arrays_equal(batch.values["x"][-3:], [1.5, 0.005, NAN])


@pytest.mark.parametrize(
    "cell", ["1.5x", "1 2", "1.2.3", "5%", "-", "e5", "1e", "0x10", "1_0", "12,34.5", "١٢"]
)
def test_malformed_numbers_are_refused(parse_batch, file_format, cell):
    with assert_refused("not a number", "x", get_row_number(1, file_format)):
        parse_batch(build_table(x=["1.5", cell]), file_format, numeric=["x"])


def test_a_code_for_missing_applies_only_to_its_column(parse_batch, file_format):
    batch = parse_batch(
        build_table(x=[999, 1], y=[999, 1]), file_format, numeric=["x", "y"], missing={"x": [999]}
    )
    assert_arrays_equal(batch.values["x"], [NAN, 1])
    assert_arrays_equal(batch.values["y"], [999, 1])


def test_an_infinite_feature_is_refused_unless_listed_as_missing(parse_batch, file_format):
    with assert_refused("infinite", "x", get_row_number(1, file_format)):
        parse_batch(build_table(x=["1", "Inf"]), file_format, numeric=["x"])
    assert_arrays_equal(
        parse_batch(build_table(x=["1", "Inf"]), file_format, numeric=["x"], missing=["Inf"]).values["x"],
        [1, NAN],
    )


def test_numbers_keep_every_digit(parse_batch, file_format):
    generator = np.random.default_rng(0)
    values = generator.normal(size=2000) * 10.0 ** generator.integers(-20, 20, 2000)
    if file_format == "xlsx":  # A workbook is written with 16 digits.
        values = np.array([float(f"{value:.16g}") for value in values])
    assert_arrays_equal(
        parse_batch(build_table(x=values.tolist()), file_format, numeric=["x"]).values["x"], values
    )


def test_float32_and_decimal_columns_equal_the_numbers_as_written(parse_batch):
    frame = pl.DataFrame(build_table(score=[0.7, 0.1], x=[Decimal("36.60"), None])).cast(
        {"score": pl.Float32}
    )
    batch = parse_batch(frame, numeric=["x"])
    assert_arrays_equal(batch.cases.score, [0.7, 0.1])
    assert_arrays_equal(batch.values["x"], [36.6, NAN])


@pytest.mark.parametrize(
    "cells", [["1.234,5", "-2,5", "1 000"], ["1,234.5", "-2.5", "1,000"], ["1'234.5", "-25e-1", "+1000"]]
)
def test_grouped_thousands_are_parsed_if_the_separator_is_unambiguous(parse_batch, file_format, cells):
    assert_arrays_equal(parse_batch(build_table(score=cells), file_format).cases.score, [1234.5, -2.5, 1000])


def test_an_ambiguous_separator_is_refused_unless_the_policy_sets_decimal(parse_batch, file_format):
    cases = build_table(score=["12", "1,234"])
    with assert_refused("decimal", "score", get_row_number(1, file_format)):
        parse_batch(cases, file_format)
    assert_arrays_equal(parse_batch(cases, file_format, decimal=",").cases.score, [12, 1.234])
    assert_arrays_equal(parse_batch(cases, file_format, decimal=".").cases.score, [12, 1234])


def test_in_a_workbook_with_decimal_commas_a_point_before_three_digits_is_not_guessed(parse_batch):
    cases = build_table(score=["0,5", 0.25], x=["250.000", "98.000"], y=[7.345, 7.4])
    with assert_refused("decimal", "x", 2):
        parse_batch(cases, "xlsx", numeric=["x", "y"])
    batch = parse_batch(cases, "xlsx", numeric=["x", "y"], decimal=",")
    assert_arrays_equal(
        [batch.cases.score, *batch.values.values()], [[0.5, 0.25], [250000, 98000], [7.345, 7.4]]
    )


def test_long_json_integers_remain_distinct(parse_batch):
    for first in (2**63, 10**23, 10**45):
        batch = parse_batch(build_table(id=[first + 1, first + 2]), "jsonl")
        assert batch.ids.to_list() == [str(first + 1), str(first + 2)]


def test_ids_are_text(parse_batch, file_format):
    assert parse_batch(build_table(id=["007", "7", " a1 "]), file_format).ids.to_list() == ["007", "7", "a1"]


@pytest.mark.parametrize("ids", [[7, 100000], [7.0, 100000.0], ["7", "100000"], ["7", "1e+05"]])
def test_an_integer_is_the_same_id_in_every_data_type(parse_batch, file_format, ids):
    assert parse_batch(build_table(id=ids), file_format).ids.to_list() == [7, 100000]


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([5, 6, 5], "repeated"),
        (["a", "b", "a "], "repeated"),
        (["a", "b", None], "missing"),
        ([1, 2, None], "missing"),
        (["1", "2", "1.23457E+11"], "lost digits"),
        (["a", "b", "c" * 300], "longer than"),
    ],
)
def test_invalid_ids_are_refused_with_their_row_number(parse_batch, file_format, ids, cause):
    with assert_refused(cause, "id", get_row_number(2, file_format)):
        parse_batch(build_table(id=ids), file_format)


@pytest.mark.parametrize("file_format", ["xlsx", "parquet"])
def test_an_id_too_long_for_a_double_is_refused(parse_batch, file_format):
    with assert_refused("lost digits", "id", get_row_number(0, file_format)):
        parse_batch(build_table(id=[1.23456789012345e17, 2.23456789012345e17]), file_format)


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([1, 2, None], ["1", "2", None]),
        ([1.0, 2.5, NAN], ["1", "2.5", None]),
        (["1,0", "2.50", "NA"], ["1", "2.5", None]),
        ([True, False, None], ["true", "false", None]),
        (["TRUE", "False", ""], ["true", "false", None]),
        ([" Malmo\u0308", "North\xa0 ICU ", "None"], ["Malmö", "North ICU", "None"]),
        (["01", "1", "10"], ["01", "1", "10"]),
        (["<script>", "{{7*7}}", "=SUM(A1)"], ["<script>", "{{7*7}}", "=SUM(A1)"]),
    ],
)
def test_a_category_has_one_name_in_every_format(parse_batch, file_format, cells, names):
    batch = parse_batch(build_table(x=cells), file_format, categorical=["x"], subgroups=["x"])
    assert decode_categories(batch.values["x"]) == decode_categories(batch.cases.groups["x"]) == names


def test_bands_are_cut_and_subgroups_crossed(parse_batch, file_format):
    cases = build_table(age=[49.5, 50, 70, None], sex=["F", "M", "F", "F"])
    groups = parse_batch(
        cases, file_format, subgroups=["sex"], bands={"age": [50, 70]}, crossed=[["sex", "age"]]
    ).cases.groups
    assert decode_categories(groups["age"]) == ["<50", "50-70", ">=70", None]
    assert decode_categories(groups["sex*age"]) == ["F*<50", "M*50-70", "F*>=70", None]


def test_a_patients_rows_share_a_code(parse_batch, file_format):
    assert_arrays_equal(
        parse_batch(build_table(who=["b", "a", "b"]), file_format, patient="who").cases.patient, [1, 0, 1]
    )


def test_multiclass_scores_are_per_class_scores_or_a_predicted_class(parse_batch, file_format):
    cases = build_table(
        label=["B", "a", None],
        score=["b", "c", None],
        a=[0.1, 0.2, 0.3],
        b=[0.6, 0.3, None],
        c=[0.3, 0.5, 0.1],
    )
    predicted_batch = parse_batch(cases, file_format, task="multiclass", classes=["a", "b", "c"]).cases
    assert_arrays_equal(predicted_batch.label, [1, 0, NAN])
    assert_arrays_equal(predicted_batch.score, [[0, 1, 0], [0, 0, 1], [NAN] * 3])
    scored_batch = parse_batch(
        cases, file_format, task="multiclass", classes=["a", "b", "c"], score=["a", "b", "c"]
    ).cases
    assert_arrays_equal(scored_batch.score, [[0.1, 0.6, 0.3], [0.2, 0.3, 0.5], [NAN] * 3])
    with assert_refused("classes", "score", get_row_number(1, file_format)):
        parse_batch(cases, file_format, task="multiclass", classes=["a", "b"])


def test_regression_labels_are_numbers(parse_batch, file_format):
    assert_arrays_equal(
        parse_batch(build_table(label=[2.5, -1, None]), file_format, task="regression").cases.label,
        [2.5, -1, NAN],
    )


def test_a_measure_outside_its_range_is_refused(parse_batch, file_format):
    measures = {"dice": DeclaredMetric(range=(0, 1))}
    assert_arrays_equal(
        parse_batch(build_table(dice=[1, None]), file_format, task="per_case", measures=measures).cases.score,
        [[1], [NAN]],
    )
    with assert_refused("range, 0 to 1", "dice", get_row_number(1, file_format)):
        parse_batch(build_table(dice=[1, 1.2]), file_format, task="per_case", measures=measures)


@pytest.mark.parametrize(
    "cells",
    [
        [date(2026, 1, 2), date(2026, 3, 25)],
        [20260102, 20260325],
        ["2026/1/2", "2026-03-25"],
        ["02/01/2026", "25/03/2026"],
        ["1/2/2026", "3/25/2026"],
        ["1/2/26", "3/25/26"],
        ["02.01.2026", "25.03.2026"],
        ["02JAN2026", "25MAR2026"],
        ["2-Jan-26", "25-Mar-26"],
        ["January 2, 2026", "25 March 2026"],
    ],
)
def test_common_date_formats_are_parsed(parse_batch, file_format, cells):
    batch = parse_batch(build_table(seen=[*cells, None]), file_format, time="seen")
    assert batch.time_range == (datetime(2026, 1, 2, tzinfo=UTC), datetime(2026, 3, 25, tzinfo=UTC))
    assert np.isnat(batch.times[2])


@pytest.mark.parametrize(
    "cell",
    [
        datetime.fromisoformat("2026-07-25 14:30"),
        "2026-07-25T14:30",
        "2026-07-25 14:30:00.000",
        "25JUL2026:14:30:00",
        "7/25/2026 2:30 PM",
        "2026-07-25T12:30:00Z",
        "2026-07-25 12:30:00 UTC",
        "2026-07-25 07:00-05:30",
        "2026-07-25 13:30:00+01",
    ],
)
def test_naive_timestamps_use_the_policys_timezone(parse_batch, file_format, cell):
    batch = parse_batch(build_table(seen=[cell]), file_format, time="seen", timezone="Europe/Stockholm")
    assert batch.time_range[0] == datetime(2026, 7, 25, 12, 30, tzinfo=UTC)


def test_timestamps_at_dst_transitions_are_parsed(parse_batch):
    batch = parse_batch(
        build_table(seen=["2026-03-29 02:30", "2026-10-25 02:30"]), time="seen", timezone="Europe/Stockholm"
    )
    assert batch.time_range == (
        datetime(2026, 3, 29, 1, 30, tzinfo=UTC),
        datetime(2026, 10, 25, 0, 30, tzinfo=UTC),
    )


@pytest.mark.parametrize("cell", ["03/04/2026", "03/04/2026 10:00", "03-04-26"])
def test_the_order_of_day_and_month_is_never_guessed(parse_batch, file_format, cell):
    cases = build_table(seen=[cell])
    with assert_refused("date_format", "seen", get_row_number(0, file_format)):
        parse_batch(cases, file_format, time="seen")
    year = "%y" if cell.endswith("-26") else "%Y"
    assert parse_batch(cases, file_format, time="seen", date_format=f"%d/%m/{year}").time_range[
        0
    ].date() == date(2026, 4, 3)
    assert parse_batch(cases, file_format, time="seen", date_format=f"%m/%d/{year}").time_range[
        0
    ].date() == date(2026, 3, 4)


@pytest.mark.parametrize(
    "cells",
    [
        ["25/03/2026", "03/25/2026"],
        ["2026-02-01", "2026-02-30"],
        ["2026-02-01", "46023"],
        ["2026-02-01", "9999-12-31"],
    ],
)
def test_invalid_dates_are_refused(parse_batch, file_format, cells):
    with assert_refused("date_format", "seen", get_row_number(1, file_format)):
        parse_batch(build_table(seen=cells), file_format, time="seen")


def test_unix_timestamps_are_utc_in_any_timezone(parse_batch, file_format):
    batch = parse_batch(
        build_table(seen=[1767225600]), file_format, time="seen", date_format="%s", timezone="Asia/Tokyo"
    )
    assert batch.time_range[0] == datetime(2026, 1, 1, tzinfo=UTC)
