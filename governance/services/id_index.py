"""A cache that finds the batches that contain a set of case ids, without opening each batch.

`evaluate` stores each batch's sorted id hashes. A lookup merges those of older batches into segments.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic_core import from_json
from sqlalchemy import select

from governance.audit.schema import entries
from governance.evidence.array_cache import NamedArrays
from governance.evidence.store import Evidence, EvidenceStore
from governance.history.repository import DeviceHistory
from governance.ingest.batch import load_stored_ids
from governance.ingest.parsers.ids import Ids

MAX_SEGMENT_BATCHES = 128
# The total size of a segment's batch files. It bounds the memory that merging takes.
MAX_SEGMENT_BYTES = 2**26

Hashes = NDArray[np.uint64]


class StoredBatch(NamedTuple):
    """A batch file in the evidence store."""

    iteration: int
    sha256: str
    byte_count: int


def index_batch(store: EvidenceStore, device: str, iteration: int, file: Evidence, ids: Ids) -> None:
    """Cache in `store` the hashes of `ids`, from the batch `file` of `iteration` of `device`.

    If that fails, the first lookup computes them.
    """
    with suppress(OSError):
        _load_hashes(store, device, StoredBatch(iteration, file.sha256, file.bytes), lambda: ids)


def find_iterations(history: DeviceHistory, store: EvidenceStore, ids: Ids) -> set[int]:
    """Return each iteration in `history` whose batch in `store` has one of `ids`, or a hash collision."""

    def load_hashes(batch: StoredBatch) -> Hashes:
        def read_ids() -> Ids:
            entry = history.get_iteration(batch.iteration)
            return load_stored_ids(store, entry.evidence["batch"], history.get_policy(entry.policy))

        return _load_hashes(store, history.device, batch, read_ids)

    def merge_segment(segment: list[StoredBatch]) -> NamedArrays:
        # Copy the arrays, because each memory map holds a file descriptor.
        batch_hashes = [np.array(load_hashes(batch)) for batch in segment]
        hashes = np.concatenate(batch_hashes)
        sorted_indices = hashes.argsort()
        yield "hashes", hashes[sorted_indices]
        yield (
            "positions",
            np.repeat(np.arange(len(batch_hashes), dtype=np.uint16), list(map(len, batch_hashes)))[
                sorted_indices
            ],
        )

    query_hashes, iterations = _hash_ids(ids), set[int]()
    for segment, is_full in _split_segments(_list_batches(history, store)):
        if not is_full or len(segment) == 1:
            iterations.update(
                batch.iteration
                for batch in segment
                if len(_find_matching_indices(load_hashes(batch), query_hashes))
            )
            continue
        name = _get_cache_name(history.device, *(batch.iteration for batch in segment))
        arrays = store.load_derived(
            name, [batch.sha256 for batch in segment], partial(merge_segment, segment)
        )
        if len(matches := _find_matching_indices(arrays["hashes"], query_hashes)):
            iterations.update(segment[index].iteration for index in np.unique(arrays["positions"][matches]))
    return iterations


def _list_batches(history: DeviceHistory, store: EvidenceStore) -> Iterator[StoredBatch]:
    # The query columns are read in place of the bodies, which would take ten times as long.
    query = select(entries.c.iteration, entries.c.evidence).order_by(entries.c.seq)
    query = query.where(entries.c.device == history.device, entries.c.kind == "iteration")
    stored_hashes = store.list_hashes()
    for iteration, evidence in history.reader.fetch_rows(query):
        if (file := from_json(evidence).get("batch")) and file["sha256"] in stored_hashes:
            yield StoredBatch(iteration, file["sha256"], file["bytes"])


def _split_segments(batches: Iterator[StoredBatch]) -> Iterator[tuple[list[StoredBatch], bool]]:
    """Yield runs of `batches`, and whether each is full. Later batches do not change a full one."""
    segment, byte_count = list[StoredBatch](), 0
    for batch in batches:
        if segment and (
            len(segment) == MAX_SEGMENT_BATCHES or byte_count + batch.byte_count > MAX_SEGMENT_BYTES
        ):
            yield segment, True
            segment, byte_count = [], 0
        segment.append(batch)
        byte_count += batch.byte_count
    yield segment, False


def _load_hashes(
    store: EvidenceStore, device: str, batch: StoredBatch, read_ids: Callable[[], Ids]
) -> Hashes:
    name = _get_cache_name(device, batch.iteration)
    return store.load_derived(name, [batch.sha256], lambda: [("hashes", _hash_ids(read_ids()))])["hashes"]


def _get_cache_name(device: str, *iterations: int) -> str:
    # The hash function of polars is stable only within one version.
    return f"id hashes {pl.__version__} {platform.machine()} {device} {iterations}"


def _hash_ids(ids: Ids) -> Hashes:
    return np.sort(ids.cast(pl.String).hash(0).to_numpy())


def _find_matching_indices(hashes: Hashes, query: Hashes) -> NDArray[np.intp]:
    """Return the indices of the `hashes` that are in `query`. Both are sorted; the shorter is iterated."""
    if len(hashes) <= len(query):
        return np.flatnonzero(query.take(query.searchsorted(hashes), mode="clip") == hashes)
    starts = hashes.searchsorted(query)
    counts = hashes.searchsorted(query, "right") - starts
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
