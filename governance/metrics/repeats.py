"""Detection of repeated rows between tables, allowing for coincidental matches of frequent rows."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from governance.metrics.dataset import Ints

Hashes = NDArray[np.uint64]

MAX_SKETCH_SIZE = 50_000
# A false-positive probability of about 3e-8 per comparison.
# This threshold corresponds to 30 repeats among otherwise distinct rows.
MIN_Z_SCORE = 5.4
# Two independent samples with this many distinct rows are practically never equal as multisets.
MIN_DISTINCT_ROWS = 12
# Duplicates within a table count beyond this multiple of the number that the golden set predicts.
DUPLICATE_MARGIN = 3
# Added to the golden set's pairs of equal rows, since a count of 0 does not show a rate of 0.
PSEUDO_PAIR_COUNT = 3
_MAX_HASH = 2**64 - 1


class Sketch(NamedTuple):
    """The distinct row hashes of a table up to `max_hash`, in ascending order, with their counts."""

    hashes: Hashes
    counts: Ints
    max_hash: int

    @property
    def is_distinctive(self) -> bool:
        """Whether most rows differ from each other."""
        return bool(len(self.hashes) > self.counts.sum() / 2)

    def truncate(self, max_hash: int) -> Sketch:
        """Return the sketch without the hashes above `max_hash`."""
        size = self.hashes.searchsorted(np.uint64(max_hash), "right")
        return Sketch(self.hashes[:size], self.counts[:size], max_hash)

    def get_counts(self, hashes: Hashes) -> Ints:
        """Return the count of each of `hashes`, or 0 where it is absent."""
        if not len(self.hashes):
            return np.zeros(len(hashes), np.int64)
        indices = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[indices] == hashes, self.counts[indices], 0)


class Overlap(NamedTuple):
    """The estimated proportion of each table's rows that are repeats."""

    new_proportion: float = 0.0
    earlier_proportion: float = 0.0


def build_sketch(row_hashes: Hashes, patient: Ints | None = None) -> Sketch:
    """Return the sketch of the smallest `row_hashes`, so that every table samples the same rows.

    `patient` holds each row's patient index, so that a patient's equal rows count once.
    """
    if len(row_hashes) > 4 * MAX_SKETCH_SIZE:
        # Sorting a subsample suffices, unless few of the rows are distinct.
        sampled = row_hashes <= np.uint64(_MAX_HASH // len(row_hashes) * 2 * MAX_SKETCH_SIZE)
        sketch = _count_hashes(row_hashes[sampled], None if patient is None else patient[sampled])
        if sketch.max_hash < _MAX_HASH:
            return sketch
    return _count_hashes(row_hashes, patient)


def estimate_overlap(new: Sketch, earlier: Sketch) -> Overlap:
    """Return the overlap of `new` and `earlier`, from their pairs of equal rows across and within.

    Independent samples have both kinds at the same rate, and a repeated row adds one pair across.
    """
    max_hash = min(new.max_hash, earlier.max_hash)
    new = new.truncate(max_hash)
    earlier = earlier.truncate(max_hash)
    matched_counts = earlier.get_counts(new.hashes)
    if np.count_nonzero(matched_counts) < MIN_DISTINCT_ROWS:
        return Overlap()
    if len(new.hashes) == len(earlier.hashes) and np.array_equal(matched_counts, new.counts):
        return Overlap(1, 1)
    unmatched_counts = earlier.counts[new.get_counts(earlier.hashes) == 0]
    earlier_counts = np.concatenate([matched_counts, unmatched_counts]).astype(float)
    new_counts = np.concatenate([new.counts, np.zeros(len(unmatched_counts))])
    earlier_size = earlier_counts.sum()
    new_size = new_counts.sum()
    totals = earlier_counts + new_counts
    earlier_pairs = new_size / (earlier_size - 1) * earlier_counts * (earlier_counts - 1)
    new_pairs = earlier_size / (new_size - 1) * new_counts * (new_counts - 1)
    excess_pairs = earlier_counts * new_counts - (earlier_pairs + new_pairs) / 2
    # Frequent rows carry little evidence, and would otherwise dominate the variance.
    weights = 1 / np.maximum(totals - 1, 1)
    excess = float((weights * excess_pairs).sum())
    variance = float((weights**2 * totals * (totals - 1) / 2).sum())
    if excess < MIN_Z_SCORE * math.sqrt(variance):
        return Overlap()
    return Overlap(
        *(min(excess / float((weights * counts).sum()), 1) for counts in (new_counts, earlier_counts))
    )


def estimate_duplicate_proportion(batch: Sketch, golden: Sketch) -> float:
    """Return the proportion of `batch` rows that duplicate another, beyond the rate in `golden`."""
    max_hash = min(batch.max_hash, golden.max_hash)
    counts, golden_counts = (sketch.truncate(max_hash).counts.astype(float) for sketch in (batch, golden))
    row_count = counts.sum()
    golden_row_count = golden_counts.sum()
    copy_counts = counts[counts > 1] - 1
    if len(copy_counts) < MIN_DISTINCT_ROWS or not golden_row_count:
        return 0.0
    # One frequent row, such as that of the cases without any input, is not a duplication.
    duplicate_count = copy_counts.clip(max=np.median(copy_counts)).sum()
    golden_pair_count = (golden_counts * (golden_counts - 1) / 2).sum() + PSEUDO_PAIR_COUNT
    # Coincidental pairs grow with the square of the row count, and pairs within a patient linearly.
    size_ratio = row_count / golden_row_count
    expected_count = golden_pair_count * max(size_ratio, size_ratio**2)
    return float(duplicate_count / row_count) if duplicate_count > DUPLICATE_MARGIN * expected_count else 0.0


def _count_hashes(row_hashes: Hashes, patient: Ints | None) -> Sketch:
    if patient is not None:
        # A patient's equal rows count once: they do not indicate coincidental matches.
        _, first_indices = np.unique(row_hashes + patient.astype(np.uint64), return_index=True)
        row_hashes = row_hashes[first_indices]
    hashes, counts = np.unique(row_hashes, return_counts=True)
    sketch = Sketch(hashes, counts.astype(np.int32), _MAX_HASH)
    return sketch.truncate(int(hashes[MAX_SKETCH_SIZE - 1])) if len(hashes) > MAX_SKETCH_SIZE else sketch
