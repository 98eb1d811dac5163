"""Rows that were recorded before, or that belong to another period, are refused."""

import shutil
from datetime import date

import numpy as np
import polars as pl
import pytest

from governance import RefusedError
from governance.evaluation import repeats
from governance.ingest import row_hashes
from governance.metrics.repeats import build_sketch, estimate_overlap
from tests.starter.helpers import (
    DEVICE,
    FEATURES,
    evaluate_month,
    format_month,
    register_starter,
    simulate_cases,
    write_starter,
)

GOLDEN = simulate_cases("golden", 2000)
JANUARY = simulate_cases("january", 1000)
FEBRUARY = simulate_cases("february", 1000)
JANUARY_REPEAT_PATTERN = r"repeat iteration 0 \(2024-01-01/2024-01-31\).*--correction"


def replace_ids(cases):
    return cases.with_columns(id="new-" + pl.col("id"))


def coarsen_cases(cases, decimals):
    """Return cases whose ids are row numbers and whose only content is a rounded score."""
    return cases.select("label", "ward", pl.col("score").round(decimals)).with_row_index("id")


@pytest.fixture
def workspace(empty, tmp_path):
    register_starter(empty, tmp_path, GOLDEN, columns='time = "seen"')
    evaluate_month(empty, 0, JANUARY)
    return empty


def test_a_resubmitted_file_is_refused_in_any_representation(workspace, tmp_path):
    JANUARY.write_csv(tmp_path / "rounded.csv", float_precision=7)
    copies = [
        JANUARY,
        JANUARY.reverse().select(reversed(JANUARY.columns)),
        tmp_path / "rounded.csv",
        replace_ids(JANUARY).cast(dict.fromkeys(["score", *FEATURES], pl.Float32)),
        JANUARY.with_columns(seen=date(2024, 6, 15)),
        *(JANUARY.with_columns(pl.col("score").round(decimals)) for decimals in (4, 3, 2)),
        JANUARY.drop("label"),
        JANUARY.head(100),
        pl.concat([FEBRUARY, JANUARY.head(200)]),
        pl.concat([JANUARY, simulate_cases("large", 20_000)]),
        pl.concat([FEBRUARY, JANUARY.filter(label=1).head(50)]),
    ]
    for month, batch in enumerate(copies, 1):
        with pytest.raises(RefusedError, match=JANUARY_REPEAT_PATTERN):
            evaluate_month(workspace, month, batch)
    assert len(workspace.log.find(kind="iteration")) == 1
    assert len(workspace.log.find(kind="refusal")) == len(copies)


def test_a_batch_assembled_from_several_earlier_ones_is_refused(workspace):
    evaluate_month(workspace, 1, FEBRUARY)
    new_cases = simulate_cases("march", 860)
    with pytest.raises(RefusedError, match=r"about 14% of the rows repeat .* and 1 more"):
        evaluate_month(workspace, 2, pl.concat([new_cases, JANUARY.head(70), FEBRUARY.head(70)]))


@pytest.mark.parametrize(("row_count", "copy_count", "percentage"), [(100, 15, "93%"), (500, 2, "50%")])
def test_duplicates_within_a_batch_are_refused(workspace, row_count, copy_count, percentage):
    batch = pl.concat([FEBRUARY.head(row_count)] * copy_count).drop("id").with_row_index("id")
    with pytest.raises(RefusedError, match=f"about {percentage} of the rows duplicate"):
        evaluate_month(workspace, 1, batch)


def test_rows_that_are_equal_because_inputs_are_lost_raise_an_alarm(workspace):
    batch = FEBRUARY.with_columns(pl.col("score").round(2), **dict.fromkeys(FEATURES, 0.0))
    assert "input-missing" in evaluate_month(workspace, 1, batch).fired


def test_a_few_recurring_rows_never_block_the_feed(workspace):
    for month in range(1, 5):
        batch = pl.concat([simulate_cases(f"month {month}", 950), JANUARY.head(50)])
        assert evaluate_month(workspace, month, batch).iteration == month


def test_the_golden_set_is_refused_as_a_batch(workspace):
    rescored = GOLDEN.with_columns(score=pl.col("score") ** 1.1)
    resaved = GOLDEN.cast(dict.fromkeys(FEATURES, pl.Float32))
    for batch in (
        GOLDEN,
        replace_ids(GOLDEN).reverse(),
        rescored,
        resaved,
        pl.concat([FEBRUARY, GOLDEN[:300]]),
    ):
        with pytest.raises(RefusedError, match="repeat the golden set"):
            evaluate_month(workspace, 1, batch)


def test_retries_corrections_retests_and_late_labels_still_work(workspace):
    assert evaluate_month(workspace, 0, JANUARY).repeated
    january = format_month(0)
    february = format_month(1)
    assert workspace.evaluate(DEVICE, batch=JANUARY, period=january, retest="New limits.").corrects == [0]
    unlabelled = pl.concat([JANUARY, FEBRUARY]).drop("label")
    both_months = "2024-01-01/2024-02-29"
    assert workspace.evaluate(DEVICE, batch=unlabelled, period=both_months, correction=True).corrects == [1]
    assert workspace.evaluate(DEVICE, batch=unlabelled, period=february, correction=True).corrects == [2]
    workspace.labels(DEVICE, FEBRUARY.select("id", "label"))
    assert workspace.log.find(kind="labels")[0]["iteration"] == 3
    assert not workspace.replay(DEVICE).differences


def test_repeats_are_found_without_the_cache_and_after_a_change_of_columns(workspace, tmp_path):
    shutil.rmtree(workspace.home / "evidence/derived")
    with pytest.raises(RefusedError, match=JANUARY_REPEAT_PATTERN):
        evaluate_month(workspace, 1, JANUARY.reverse())
    workspace.register(write_starter(tmp_path, numeric=FEATURES[:2]), reason="One input fewer.")
    with pytest.raises(RefusedError, match=JANUARY_REPEAT_PATTERN):
        evaluate_month(workspace, 1, JANUARY.reverse())


def test_erasing_a_batch_erases_its_row_hashes_and_blocks_nothing(workspace):
    sha256 = workspace.log.find(kind="iteration")[0]["evidence"]["batch"]["sha256"]
    workspace.store.erase(sha256)
    assert evaluate_month(workspace, 1, FEBRUARY).iteration == 1
    assert not list((workspace.home / "evidence/derived").glob(f"{sha256[:32]}*"))


def test_the_check_reads_no_earlier_file_and_a_bounded_number_of_sketches(workspace, monkeypatch):
    evaluate_month(workspace, 1, FEBRUARY)
    load_sketch = row_hashes.RowHashes.load_sketch
    loaded = []
    monkeypatch.setattr(repeats, "MAX_EARLIER_BATCHES", 1)
    monkeypatch.setattr(row_hashes, "read_batch", lambda *_: pytest.fail("an earlier file was read"))
    monkeypatch.setattr(
        row_hashes.RowHashes, "load_sketch", lambda *args: loaded.append(args) or load_sketch(*args)
    )
    evaluate_month(workspace, 2, simulate_cases("march", 1000))
    assert len(loaded) == 1


@pytest.mark.parametrize("decimals", [1, 3])
def test_coarse_rows_that_match_by_chance_are_new_evidence(empty, tmp_path, decimals):
    register_starter(empty, tmp_path, coarsen_cases(GOLDEN, decimals), numeric=[])
    for month in range(3):
        batch = coarsen_cases(simulate_cases(f"month {month}", 2000), decimals)
        assert evaluate_month(empty, month, batch).iteration == month
    with pytest.raises(RefusedError, match="all rows repeat iteration 2"):
        evaluate_month(empty, 3, batch)
    if decimals == 3:
        with pytest.raises(RefusedError, match="repeat iteration 2"):
            evaluate_month(
                empty, 3, pl.concat([batch, coarsen_cases(JANUARY, 3)]).drop("id").with_row_index("id")
            )
        with pytest.raises(RefusedError, match="repeat the golden set"):
            evaluate_month(empty, 3, coarsen_cases(GOLDEN.reverse(), 3))


def test_independent_samples_never_overlap_at_any_entropy():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        value_count = 10 ** rng.uniform(0.3, 5)
        sizes = (10 ** rng.uniform(1, 3.5, 2)).astype(int)
        new, earlier = (build_sketch(rng.exponential(value_count, size).astype(np.uint64)) for size in sizes)
        assert estimate_overlap(new, earlier) == (0, 0)


def test_large_tables_are_compared_on_a_bounded_sample():
    hashes = np.random.default_rng(0).integers(2**64, size=700_000, dtype=np.uint64)
    new = build_sketch(hashes[:300_000])
    earlier = build_sketch(hashes[200_000:])
    assert len(new.hashes) == len(earlier.hashes) == 50_000
    assert estimate_overlap(new, earlier) == pytest.approx((1 / 3, 1 / 5), abs=0.01)


def test_a_patients_equal_rows_hide_no_repeat():
    patient = np.arange(4000) // 10
    hashes = np.random.default_rng(0).integers(2**64, size=400, dtype=np.uint64)[patient]
    overlap = estimate_overlap(build_sketch(hashes, patient), build_sketch(hashes[:1000], patient[:1000]))
    assert overlap == (0.25, 1)


def test_a_time_column_that_contradicts_the_period_is_refused(workspace):
    with pytest.raises(RefusedError, match=r"'seen': 100% of the times are outside .* 2024-02-01/2024-02-29"):
        evaluate_month(workspace, 1, FEBRUARY.with_columns(seen=date(2024, 1, 31)))
    seen = [date(2024, 1, 30)] * 100 + [None] * 100 + [date(2024, 2, 29)] * 800
    assert evaluate_month(workspace, 1, FEBRUARY.with_columns(seen=pl.Series(seen))).iteration == 1
