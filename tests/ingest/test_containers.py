"""Directories of parts, compressed files, and SAS, SPSS and Stata files."""

import gzip
import os
import shutil
import sys
import tarfile
from compression import zstd
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from governance import RefusedError
from governance.evidence import compression, directories
from governance.ingest.readers import statistical
from tests.ingest.helpers import NAN, assert_arrays_equal, assert_refused, decode_categories

CASES = pl.DataFrame(
    {
        "id": [1, 2, 3, 4],
        "score": [0.7, 0.1, None, 0.9],
        "label": [1, 0, 1, 0],
        "site": ["a/b", "a/b", "Malmö", None],
        "seen": [f"2026-03-0{day} 00:30" for day in range(1, 5)],
    }
).with_columns(pl.col("seen").str.to_datetime())
COLUMNS = {"subgroups": ["site"], "time": "seen", "timezone": "Europe/Stockholm"}
PARTITIONS = {"site=a%2Fb": CASES[:2], "site=Malmö": CASES[2], "site=__HIVE_DEFAULT_PARTITION__": CASES[3]}
ENCODERS = {
    "parquet": lambda frame, path: frame.write_parquet(path),
    "csv": lambda frame, path: frame.write_csv(path),
    "csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode())),
    "json.zst": lambda frame, path: path.write_bytes(zstd.compress(frame.write_ndjson().encode())),
}


def assert_cases(batch):
    order = batch.ids.arg_sort().to_numpy()
    assert batch.ids[order].to_list() == [1, 2, 3, 4]
    assert_arrays_equal(batch.cases.score[order], [0.7, 0.1, NAN, 0.9])
    assert_arrays_equal(batch.cases.label[order], [1, 0, 1, 0])
    sites = decode_categories(batch.cases.groups["site"])
    assert [sites[index] for index in order] == CASES["site"].to_list()
    assert batch.time_range[0] == datetime(2026, 2, 28, 23, 30, tzinfo=UTC)


def write_partitions(directory, extension="parquet"):
    for partition, frame in PARTITIONS.items():
        (directory / partition).mkdir(parents=True)
        ENCODERS[extension](frame.drop("site"), directory / partition / f"part-0.{extension}")
        ENCODERS[extension](frame.drop("site").clear(), directory / partition / f"part-1.{extension}")
        (directory / partition / f".part-0.{extension}.crc").write_bytes(b"crc\0")
    (directory / "_SUCCESS").touch()
    (directory / "_committed_123").write_text('{"added": []}')
    return directory


@pytest.fixture
def directory(tmp_path):
    return write_partitions(tmp_path / "batch")


@pytest.mark.parametrize("extension", ENCODERS)
def test_a_partitioned_directory_is_one_table(parse_batch, tmp_path, extension):
    assert_cases(parse_batch(write_partitions(tmp_path / "batch", extension), **COLUMNS))


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:zst"])
def test_a_tar_archive_of_a_directory_is_read_like_it(parse_batch, directory, tmp_path, mode):
    with tarfile.open(tmp_path / "upload", mode) as archive:
        archive.add(directory, "./exports/batch")
    assert_cases(parse_batch(tmp_path / "upload", **COLUMNS))


def test_the_hash_of_a_directory_depends_only_on_its_parts(stage_file, directory, tmp_path):
    original = stage_file(directory)
    with tarfile.open(original.path) as archive:
        contents = {member.name: archive.extractfile(member).read() for member in archive}
    assert contents == {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("part-*")
    }
    copy = shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "_SUCCESS").unlink()
    assert stage_file(copy).evidence == original.evidence
    assert directories.hash_directory(copy) == original.evidence.sha256
    (copy / "site=Malmö").rename(copy / "site=Lund")
    assert stage_file(copy).evidence != original.evidence


def test_parts_may_differ_in_data_types_and_optional_columns(parse_batch, tmp_path):
    (directory := tmp_path / "batch").mkdir()
    instant = datetime(2026, 2, 28, 23, 30, tzinfo=UTC)
    first = {"id": pa.array([1], pa.int32()), "score": pa.array([0.7], pa.float32()), "seen": [instant]}
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table(first), directory / "0000_part_00", **options)
    second = {"score": [1], "id": [2**60 + 1], "label": [True], "seen": ["2026-03-01 00:30"]}
    pq.write_table(pa.table(second), directory / "0001_part_00")
    (directory / "manifest").write_text('{"entries": []}')
    batch = parse_batch(directory, time="seen", timezone="Europe/Stockholm")
    assert (batch.ids.to_list(), batch.time_range, batch.metadata.parts) == (
        [1, 2**60 + 1],
        (instant, instant),
        2,
    )
    assert_arrays_equal(batch.cases.score, [0.7, 1])
    assert_arrays_equal(batch.cases.label, [NAN, 1])


def test_a_refusal_names_the_part_and_its_row_but_no_partition_value(parse_batch, directory):
    CASES[0].drop("site").write_parquet(directory / "site=a%2Fb/part-2.parquet")
    with assert_refused(r"part 7 \(part-2.parquet\).*repeated: row 1 of batch, part 5", "id", 1) as excinfo:
        parse_batch(directory, **COLUMNS)
    assert "site=" not in excinfo.value.loggable


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("_temporary/0/part-9.parquet", b"", "has not finished"),
        ("_delta_log/0.json", b"{}", "Delta table"),
        ("old/part-0.parquet", b"x", "not a partition"),
        ("site=b/part-0.csv", b"id,score\n9,0.5\n", "several formats"),
        ("site=b/part-0.parquet", b"PAR1\x15cut", r"part-0.parquet\): is a corrupt"),
    ],
)
def test_an_ambiguous_directory_is_refused(parse_batch, directory, path, content, cause):
    (directory / path).parent.mkdir(parents=True)
    (directory / path).write_bytes(content)
    with assert_refused(cause):
        parse_batch(directory, **COLUMNS)


def test_links_and_pipes_in_a_directory_are_refused(parse_batch, directory, tmp_path):
    for create in (lambda path: path.symlink_to(tmp_path), os.mkfifo):
        create(directory / "site=b")
        with assert_refused("symbolic link or a special file"):
            parse_batch(directory)
        (directory / "site=b").unlink()


def test_a_truncated_archive_is_refused_even_between_parts(parse_batch, stage_file, directory):
    archive = stage_file(directory).path
    with tarfile.open(archive) as members:
        last_offset = members.getmembers()[-1].offset
    for length in (last_offset, last_offset - 700):
        with assert_refused("truncated tar"):
            parse_batch(archive.read_bytes()[:length])


def test_the_part_count_and_the_total_decompressed_size_are_limited(parse_batch, tmp_path, monkeypatch):
    directory = write_partitions(tmp_path / "batch", "csv.gz")
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 150)
    assert parse_batch(directory / "site=a%2Fb/part-0.csv.gz").row_count == 2
    with assert_refused("limit of 150 bytes when decompressed"):
        parse_batch(directory)
    monkeypatch.setattr(directories, "MAX_PARTS", 5)
    with assert_refused("part files, and the limit is 5"):
        parse_batch(directory)


@pytest.mark.parametrize("codec", [gzip, zstd], ids=["gzip", "zstd"])
def test_compressed_text_is_read_completely_or_refused(parse_batch, codec):
    text = CASES.write_csv(separator=";").encode("utf-16")
    compressed = codec.compress(text[:50]) + codec.compress(text[50:])
    assert_cases(batch := parse_batch(compressed, **COLUMNS))
    assert codec.__name__.endswith(batch.metadata.compression)
    with assert_refused("corrupt or truncated"):
        parse_batch(compressed[:-5])
    with assert_refused("cannot be read inside"):
        parse_batch(codec.compress(compressed))


@pytest.mark.parametrize(
    ("writer", "options"),
    [
        ("write_sav", {"variable_value_labels": {"label": {0: "Good", 1: "Poor"}}}),
        ("write_sav", {"compress": True}),
        ("write_dta", {}),
        ("write_dta", {"version": 10}),
        ("write_xport", {"file_format_version": 5}),
        ("write_xport", {}),
    ],
)
def test_statistical_files_are_read_completely_or_refused(parse_batch, tmp_path, writer, options):
    getattr(pyreadstat, writer)(CASES, path := tmp_path / "export", **options)
    encoding = {"encoding": "utf-8"} if options.get("version") else {}
    assert_cases(parse_batch(path, **COLUMNS, **encoding))
    assert parse_batch(gzip.compress(path.read_bytes())).row_count == 4
    with assert_refused("truncated"):
        parse_batch(path.read_bytes()[:-90])


def test_a_sas_data_set_is_read(parse_batch):
    """The fixture is `CASES`, written by the ReadStat program, since pyreadstat cannot write this format."""
    assert_cases(parse_batch(Path(__file__).parents[1] / "fixtures/simulated-cases.sas7bdat.gz", **COLUMNS))


def test_spss_user_missing_values_are_missing(parse_batch, tmp_path):
    frame = CASES.with_columns(pl.col("score").fill_null(-99))
    pyreadstat.write_sav(frame, tmp_path / "export", missing_ranges={"score": [-99]})
    assert_cases(parse_batch(tmp_path / "export", **COLUMNS))


def test_a_stata_float_is_read_as_its_shortest_decimal(parse_batch, tmp_path):
    frame = CASES.with_columns(pl.col("score").cast(pl.Float32), pl.col("site").fill_null(""))
    frame.to_pandas().to_stata(tmp_path / "export", write_index=False, version=118)
    assert_cases(parse_batch(tmp_path / "export", **COLUMNS))


@pytest.mark.parametrize("writer", ["write_sav", "write_xport"])
def test_the_cell_count_of_a_statistical_file_is_limited(parse_batch, tmp_path, monkeypatch, writer):
    getattr(pyreadstat, writer)(CASES, tmp_path / "export")
    monkeypatch.setattr(statistical, "MAX_SHEET_CELLS", 9)
    with assert_refused("rows of 3 selected columns, and the limit is 3"):
        parse_batch(tmp_path / "export")


def test_the_error_names_the_extra_that_is_missing(parse_batch, tmp_path, monkeypatch):
    pyreadstat.write_sav(CASES, tmp_path / "export")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(RefusedError, match=r"pip install 'governance\[stats\]'"):
        parse_batch(tmp_path / "export")
