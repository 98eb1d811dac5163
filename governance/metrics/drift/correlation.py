"""Drift in the correlations between features, which univariate tests cannot detect."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from governance.metrics.dataset import Floats, Ints
from governance.metrics.results import Figure

MAX_SAMPLE_SIZE = 2000
# Features are split into blocks of this size, and only pairs within a block are compared.
MAX_FEATURE_BLOCK_SIZE = 2048
MIN_ROW_COUNT = 30
ALPHA = 0.05
_CHUNK_SIZE = 256

Float32Array = NDArray[np.float32]


def sample_rows(row_count: int, patient: Ints | None = None) -> Ints:
    """Return a deterministic, sorted sample of at most `MAX_SAMPLE_SIZE` of `row_count` row indices.

    If `patient` is not None, the sample has at most one row per patient.
    """
    if patient is not None:
        row_hashes = _hash_integers(np.arange(row_count))
        max_hashes = np.zeros(patient.max(initial=0) + 1, dtype=np.int64)
        np.maximum.at(max_hashes, patient, row_hashes)
        row_indices = np.flatnonzero(row_hashes == max_hashes[patient])
        return row_indices[sample_rows(len(row_indices))]
    if row_count <= MAX_SAMPLE_SIZE:
        return np.arange(row_count)
    # One row from each of `MAX_SAMPLE_SIZE` equal strata, at a pseudo-random offset.
    starts = np.arange(MAX_SAMPLE_SIZE + 1) * row_count // MAX_SAMPLE_SIZE
    sampled_indices: Ints = starts[:-1] + _hash_integers(starts[:-1]) % np.diff(starts)
    return sampled_indices


def compute_joint_drift(golden_sample: Floats, batch_sample: Floats) -> Figure:
    """Return the largest change in rank correlation between two features, minus its margin of error.

    `golden_sample` and `batch_sample` are rows by features, with NaN for missing values. Unchanged inputs
    give 0 with a probability of at least 95%.
    """
    feature_count = golden_sample.shape[1]
    pair_count = feature_count * (min(feature_count, MAX_FEATURE_BLOCK_SIZE) - 1) // 2
    row_count = min(len(golden_sample), len(batch_sample))
    max_excess = -math.inf
    is_testable = pair_count > 0 and row_count >= MIN_ROW_COUNT
    for block_start in range(0, feature_count, MAX_FEATURE_BLOCK_SIZE) if is_testable else ():
        critical_value = NormalDist().inv_cdf(1 - ALPHA / 2 / pair_count)
        block = slice(block_start, block_start + MAX_FEATURE_BLOCK_SIZE)
        golden_layers = _compute_rank_layers(golden_sample[:, block])
        batch_layers = _compute_rank_layers(batch_sample[:, block])
        for start in range(0, golden_layers.shape[1], _CHUNK_SIZE):
            golden_correlations, golden_variances = _compute_correlations(golden_layers[:, start:])
            batch_correlations, batch_variances = _compute_correlations(batch_layers[:, start:])
            margins_of_error = critical_value * np.sqrt(golden_variances + batch_variances)
            excess = abs(batch_correlations - golden_correlations) - margins_of_error
            np.fill_diagonal(excess, -np.inf)
            max_excess = max(max_excess, float(excess.max()))
    if max_excess == -math.inf:
        return Figure(reason=f"no two numeric features vary together in {MIN_ROW_COUNT} cases", n=row_count)
    # The last digits of single precision vary by machine, so the value is rounded.
    return Figure(value=round(min(max(max_excess, 0.0), 2.0), 3), n=row_count)


def _compute_rank_layers(sample: Floats) -> Float32Array:
    """Return three features-by-rows arrays for `sample`: standardised mid-ranks, squares and presence."""
    values = np.ascontiguousarray(sample.T)
    is_present = np.isfinite(values)
    values = np.where(is_present, values, np.inf)
    order = values.argsort(axis=1) + np.arange(0, values.size, values.shape[1])[:, None]
    sorted_values = values.take(order)
    is_run_start = np.ones(values.shape, dtype=bool)
    is_run_start[:, 1:] = sorted_values[:, 1:] != sorted_values[:, :-1]
    starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(starts, append=values.size)
    layers = np.empty((3, *values.shape), dtype=np.float32)
    ranks = layers[0]
    counts = is_present.sum(axis=1, keepdims=True)
    ranks.ravel()[order.ravel()] = (starts % values.shape[1] + run_lengths / 2).repeat(run_lengths)
    ranks -= counts / 2
    ranks *= is_present
    standard_deviation = np.sqrt((ranks * ranks).sum(axis=1, keepdims=True) / np.maximum(counts, 1))
    ranks /= np.where(standard_deviation > 0, standard_deviation, 1)
    layers[1] = ranks * ranks
    layers[2] = is_present & (standard_deviation > 0)
    return layers


def _compute_correlations(layers: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the rank correlations of the first `_CHUNK_SIZE` features with all, and their variances."""
    products, squares, row_counts = (layer[:_CHUNK_SIZE] @ layer.T for layer in layers)
    has_enough_rows = row_counts >= MIN_ROW_COUNT
    row_counts = np.maximum(row_counts, 1)
    mean = products / row_counts
    variance = np.maximum(squares / row_counts - mean * mean, 1) / row_counts
    return mean, np.where(has_enough_rows, variance, np.inf)


def _hash_integers(numbers: Ints) -> Ints:
    """Hash `numbers` with SplitMix64, so that a replay samples the same rows under any NumPy version."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return (mixed >> np.uint64(1)).astype(np.int64)
