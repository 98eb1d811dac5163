"""Hashes of each row's inputs and scores. They derive from patient data, so they stay in the evidence cache.

Ids, times, labels and subgroups are excluded, because they can differ in a resubmitted file.
"""

import json
from collections.abc import Callable
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest as hash_bytes

from governance.errors import RefusedError
from governance.evidence.array_cache import Arrays, NamedArrays
from governance.evidence.store import Evidence, EvidenceStore, File
from governance.ingest.batch import Batch, read_batch
from governance.ingest.column_mapping import Feature, MappedTable, list_case_columns, list_score_columns
from governance.ingest.golden_set import Golden
from governance.metrics.dataset import Categories, Floats
from governance.metrics.repeats import Hashes, Sketch, build_sketch
from governance.policy.schema import Policy

# With the scores, this many features distinguish cases; more would only add run time.
MAX_FEATURES = 12
# If the inputs distinguish cases, scores are compared to this many decimals.
SCORE_DECIMALS = 2


class RowHashes:
    """The row hashes of one device's files in `store`, computed from the columns of `golden.policy`."""

    def __init__(self, store: EvidenceStore, golden: Golden) -> None:
        self._store = store
        self._golden = golden
        self._policy = golden.policy
        self._feature_names = _select_features(self._policy)
        columns = self._policy.columns.model_dump()
        self._cache_name = f"row hashes {SCORE_DECIMALS} {golden.evidence.sha256} {json.dumps(columns)}"

    def hash_inputs(self, batch: Batch) -> Hashes:
        """Return one hash of the selected features for each row of `batch`."""
        return self._hash_features(batch.row_count, batch.read_feature)

    def hash_rows(self, input_hashes: Hashes, scores: Floats) -> Hashes:
        """Combine `input_hashes` with `scores` into the hashes by which batches are compared."""
        return add_scores(
            input_hashes, scores.round(SCORE_DECIMALS) if self._has_distinctive_inputs else scores
        )

    @cached_property
    def _has_distinctive_inputs(self) -> bool:
        return self.load_golden_inputs()[0].is_distinctive

    def save_sketch(self, evidence: Evidence, sketch: Sketch) -> None:
        """Cache `sketch` for the stored batch `evidence`."""
        self._store.load_derived(self._cache_name, [evidence.sha256], lambda: sketch._asdict().items())

    def load_sketch(self, evidence: Evidence) -> Sketch:
        """Return the sketch of the stored batch `evidence`, rebuilding it on a cache miss."""

        def build_arrays() -> NamedArrays:
            try:
                batch = read_batch(self._store.open(evidence), self._policy, self._golden)
                sketch = build_sketch(
                    self.hash_rows(self.hash_inputs(batch), batch.cases.score), batch.cases.patient
                )
            except RefusedError:
                # The file lacks a column that was added to the policy, so no valid batch duplicates it.
                sketch = build_sketch(np.empty(0, np.uint64))
            return sketch._asdict().items()

        return _read_sketch(self._store.load_derived(self._cache_name, [evidence.sha256], build_arrays))

    def load_golden_inputs(self) -> tuple[Sketch, Hashes]:
        """Return the sketch of the golden inputs, and their hashes in the order of the ids."""

        def build_arrays() -> NamedArrays:
            mapped_table = self._open_table(self._store.open(self._golden.evidence))
            hashes = self._hash_features(
                mapped_table.table.row_count,
                lambda name: mapped_table.parse_feature(mapped_table.table[name]),
            )
            hashes = hashes[mapped_table.read_ids().arg_sort().to_numpy()]
            return {"rows": hashes, **build_sketch(hashes, self._golden.patient)._asdict()}.items()

        arrays = self._store.load_derived(
            f"golden {self._cache_name}", [self._golden.evidence.sha256], build_arrays
        )
        return _read_sketch(arrays), arrays["rows"]

    def has_golden_notation(self, file: File) -> bool:
        """Return whether every feature in `file` shares a value with the golden set, exactly as written."""
        tables = [self._open_table(source) for source in (file, self._store.open(self._golden.evidence))]
        for name in self._feature_names:
            values, golden_values = (_read_distinct_values(mapped_table, name) for mapped_table in tables)
            if values.isdisjoint(golden_values) and values:
                return False
        return True

    def _open_table(self, file: File) -> MappedTable:
        policy = self._policy
        return MappedTable(
            file, policy, list_case_columns(policy), list_score_columns(policy), allow_row_numbers=True
        )

    def _hash_features(self, row_count: int, read_feature: Callable[[str], Feature]) -> Hashes:
        hashes = np.zeros(row_count, np.uint64)
        for name in self._feature_names:
            _add_column(hashes, name, read_feature(name))
        return _mix_bits(hashes)


def add_scores(input_hashes: Hashes, scores: Floats) -> Hashes:
    """Return the row hashes that combine `input_hashes` with `scores`."""
    hashes = input_hashes.copy()
    for index, column in enumerate(np.atleast_2d(scores.T)):
        _add_column(hashes, f"score {index}", column)
    return _mix_bits(hashes)


def _select_features(policy: Policy) -> list[str]:
    names = sorted(policy.columns.features)
    return names[:: max(1, -(-len(names) // MAX_FEATURES))]


def _read_sketch(arrays: Arrays) -> Sketch:
    return Sketch(arrays["hashes"], arrays["counts"], arrays.read_json("max_hash"))


def _read_distinct_values(mapped_table: MappedTable, name: str) -> set[object]:
    column = mapped_table.table[name]
    values = mapped_table.parse_feature(column)
    if isinstance(values, Categories):
        return set(column.drop_nulls().unique().cast(str))
    return set(np.unique(values[~np.isnan(values)]).tolist())


def _add_column(hashes: Hashes, name: str, values: Feature) -> None:
    if isinstance(values, Categories):
        # The code -1, a missing value, selects the last item.
        category_hashes = [*(hash_bytes(category.casefold().encode()) for category in values.names), 0]
        keys = np.array(category_hashes, np.uint64)[values.codes]
    else:
        # About five significant digits survive any export format. fmax replaces NaN, and + 0 turns -0 into 0.
        with np.errstate(over="ignore"):
            float32_values = np.fmax(values.astype(np.float32), np.float32(-np.inf)) + np.float32(0)
        keys = ((float32_values.view(np.uint32) + np.uint32(64)) >> np.uint32(7)).astype(np.uint64)
    keys *= np.uint64(hash_bytes(name.encode()) | 1)
    hashes += keys


def _mix_bits(hashes: Hashes) -> Hashes:
    """Mix the bits of `hashes` in place, so that the smallest hashes are a uniform random sample."""
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes
