"""Ids, timestamps and decimals as Spark and databases store them."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.ingest.helpers import assert_arrays_equal, assert_refused

UUIDS = [
    UUID("0b9d3c1e-52a7-4f60-9c3d-7e1f2a4b5c6d"),
    UUID(int=7),
    UUID("12345678-1234-4234-8234-123456789012"),
]
# 00:30 on 1 March in Stockholm.
INSTANT = datetime(2026, 2, 28, 23, 30, tzinfo=UTC)
SPARK_METADATA = {"org.apache.spark.version": "4.0.0"}


@pytest.fixture
def write_parquet(tmp_path):
    def write_parquet(columns, metadata=None, **options):
        row_count = len(next(iter(columns.values())))
        defaults = {"id": list(range(row_count)), "score": [0.25] * row_count}
        pq.write_table(pa.table(defaults | columns, metadata=metadata), tmp_path / "typed.parquet", **options)
        return tmp_path / "typed.parquet"

    return write_parquet


@pytest.mark.parametrize(
    "arrow_type", [pa.decimal128(38, 10), pa.decimal128(9, 0), pa.decimal256(76, 38), pa.float32()], ids=str
)
@pytest.mark.parametrize("store_schema", [True, False])
def test_numeric_ids_are_integers_in_any_parquet_type(parse_batch, write_parquet, arrow_type, store_schema):
    ids = pa.array(["0", "7", "100"]).cast(arrow_type)
    assert parse_batch(write_parquet({"id": ids}, store_schema=store_schema)).ids.to_list() == [0, 7, 100]


@pytest.mark.parametrize(
    "cells",
    [
        ["0E-10", "7.0000000000", "12345678.0000000000"],
        ["0,0000000000", "7,00", "12345678,0"],
        ["0.0", "7.0", "1.2345678E7"],
        [f"{number:.18e}" for number in (0, 7, 12345678)],
        ["0", "7.0", "12345678"],
    ],
)
def test_numeric_ids_are_integers_in_any_notation(parse_batch, cells):
    assert parse_batch({"id": cells, "score": [0.5] * 3}).ids.to_list() == [0, 7, 12345678]


def test_other_ids_with_punctuation_are_unchanged(parse_batch):
    cells = ["1.1", "1.10", "7,000", "1E7", "1.2.840.0", "A.0"]
    assert parse_batch({"id": cells, "score": [0.5] * 6}).ids.to_list() == cells


def test_decimal_ids_keep_every_digit(parse_batch, write_parquet):
    expected = ["1234567890123456789012345", "7", "7.5"]
    decimals = [Decimal(f"{Decimal(text):.10f}") for text in expected]
    assert (
        parse_batch(write_parquet({"id": pa.array(decimals, pa.decimal128(38, 10))})).ids.to_list()
        == expected
    )
    assert parse_batch(pd.DataFrame({"id": decimals, "score": 0.5})).ids.to_list() == expected


def test_a_float32_id_that_has_lost_digits_is_refused(parse_batch, write_parquet):
    with assert_refused("lost digits", "id", 2):
        parse_batch(write_parquet({"id": pa.array([7.0, 123456789.0], pa.float32())}))


def test_a_uuid_is_one_id_in_every_representation(parse_batch, write_parquet):
    expected = parse_batch({"id": [str(uuid) for uuid in UUIDS], "score": [0.5] * 3}).ids.to_list()
    assert expected[:2] == [str(uuid) for uuid in UUIDS[:2]]
    binary = [uuid.bytes for uuid in UUIDS]
    for arrow_type in (pa.uuid(), pa.binary(16), pa.binary()):
        assert parse_batch(write_parquet({"id": pa.array(binary, arrow_type)})).ids.to_list() == expected
    for values in (UUIDS, binary):
        assert parse_batch(pd.DataFrame({"id": values, "score": 0.5})).ids.to_list() == expected
    for template in ("{0}", "{{{0}}}", "{0.hex}", "0x{0.hex}", "\\x{0.hex}"):
        cells = [template.format(uuid).upper() for uuid in UUIDS]
        assert parse_batch({"id": cells, "score": [0.5] * 3}).ids.to_list() == expected


def test_unannotated_strings_and_single_bits_are_decoded(parse_batch, write_parquet):
    batch = parse_batch(write_parquet({"id": [b"case-00000000001", "å".encode()], "label": [b"\1", b"\0"]}))
    assert batch.ids.to_list() == ["case-00000000001", "å"]
    assert_arrays_equal(batch.cases.label, [1, 0])


@pytest.mark.parametrize(
    ("timezone", "options"),
    [
        (None, {"store_schema": False}),
        (None, {"metadata": SPARK_METADATA}),
        ("Europe/Stockholm", {}),
        ("+05:30", {}),
    ],
)
def test_int96_timestamps_are_utc_instants(parse_batch, write_parquet, timezone, options):
    columns = {"seen": pa.array([INSTANT], pa.timestamp("us", timezone))}
    path = write_parquet(columns, use_deprecated_int96_timestamps=True, **options)
    assert parse_batch(path, time="seen", timezone="Europe/Stockholm").time_range == (INSTANT, INSTANT)


@pytest.mark.parametrize("options", [{"store_schema": False}, {"use_deprecated_int96_timestamps": True}])
def test_timestamps_declared_naive_are_local(parse_batch, write_parquet, options):
    columns = {"seen": pa.array(["2026-03-01 00:30:00"]).cast(pa.timestamp("ns"))}
    batch = parse_batch(write_parquet(columns, **options), time="seen", timezone="Europe/Stockholm")
    assert batch.time_range == (INSTANT, INSTANT)


@pytest.mark.parametrize(("is_int96", "timestamp"), [(True, "2026-02-28 23:30"), (False, "2026-03-01 00:30")])
def test_spark_timestamps_are_instants_and_its_timestamp_ntz_is_local(
    parse_batch, tmp_path, is_int96, timestamp
):
    cases = pa.table({"id": [1], "score": [0.5], "seen": pa.array([timestamp]).cast(pa.timestamp("us"))})
    options = {"use_deprecated_int96_timestamps": is_int96, "store_schema": False}
    with pq.ParquetWriter(tmp_path / "spark.parquet", cases.schema, **options) as writer:
        writer.write_table(cases)
        writer.add_key_value_metadata(SPARK_METADATA)
    batch = parse_batch(tmp_path / "spark.parquet", time="seen", timezone="Europe/Stockholm")
    assert batch.time_range == (INSTANT, INSTANT)


def test_an_int96_sentinel_does_not_overflow_into_a_plausible_date(parse_batch, write_parquet):
    columns = {"seen": pa.array([INSTANT.replace(year=2600)], pa.timestamp("us"))}
    with assert_refused("not plausible", "seen", 1):
        parse_batch(
            write_parquet(columns, use_deprecated_int96_timestamps=True, store_schema=False), time="seen"
        )


@pytest.mark.parametrize("timezone", ["+05:30", "-03:30", "+0545", "+01:00"])
def test_offset_time_zones_are_read_without_a_panic(parse_batch, write_parquet, capfd, timezone):
    timestamps = pa.array([INSTANT], pa.timestamp("ms", timezone))
    path = write_parquet({"nested": pa.StructArray.from_arrays([timestamps], ["at"]), "seen": timestamps})
    assert parse_batch(path).row_count == 1
    assert parse_batch(path, time="seen").time_range == (INSTANT, INSTANT)
    assert capfd.readouterr().err == ""


def test_decimal256_values_are_numbers(parse_batch, write_parquet):
    values = pa.array([Decimal("0.7"), None, Decimal("-1.234"), Decimal(0)], pa.decimal256(76, 38))
    assert_arrays_equal(
        parse_batch(write_parquet({"x": values}), numeric=["x"]).values["x"], [0.7, float("nan"), -1.234, 0]
    )


def test_a_repeated_unused_column_name_is_ignored(parse_batch, tmp_path):
    repeated = pa.Table.from_arrays([[1], [2], [7], [0.5]], ["note", "note", "id", "score"])
    pq.write_table(repeated, tmp_path / "joined.parquet")
    assert parse_batch(tmp_path / "joined.parquet").ids.to_list() == [7]
    assert parse_batch(pd.DataFrame([[1, 2, 7, 0.5]], columns=repeated.column_names)).ids.to_list() == [7]


def test_a_spreadsheet_serial_date_is_named_as_the_cause(parse_batch):
    with assert_refused("spreadsheet serial date", "seen", 1):
        parse_batch(pl.DataFrame({"id": 1, "score": 0.5, "seen": 46023.5}), time="seen")
