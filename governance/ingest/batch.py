"""Production batches, their delayed outcomes, and a candidate's training cases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from governance.errors import RefusedError
from governance.evidence.array_cache import NamedArrays
from governance.evidence.store import Evidence, EvidenceStore, File
from governance.ingest.column_mapping import (
    Feature,
    MappedTable,
    list_case_columns,
    list_label_columns,
    list_score_columns,
)
from governance.ingest.golden_set import Golden
from governance.ingest.metadata import ParseMetadata
from governance.ingest.parsers.ids import Ids, encode_ids, find_row_indices, parse_ids
from governance.ingest.parsers.numbers import parse_numbers
from governance.ingest.parsers.timestamps import parse_timestamps
from governance.ingest.readers.header import DUPLICATE_SUFFIX
from governance.metrics.dataset import Cases, Floats, Ints
from governance.policy.schema import Policy


class Batch:
    """A batch's cases in file order. Features are parsed and validated on demand."""

    def __init__(self, mapped_table: MappedTable) -> None:
        self._mapped_table = mapped_table
        table = mapped_table.table
        time_column = mapped_table.columns.time
        self.row_count = table.row_count
        self.ids = mapped_table.read_ids()
        self.patients = mapped_table.read_patient_ids()
        patient_codes = None if self.patients is None else encode_ids(self.patients)
        self.cases = Cases(
            mapped_table.read_scores(), mapped_table.read_labels(), mapped_table.read_groups(), patient_codes
        )
        # In UTC, with NaT where a time is missing.
        self.times: NDArray[np.datetime64] | None = None
        self.time_range: tuple[datetime, datetime] | None = None
        if time_column and time_column in table:
            timestamps = parse_timestamps(table, table[time_column], mapped_table.policy.device.timezone)
            timestamps = timestamps.dt.replace_time_zone(None)
            self.times = timestamps.to_numpy()
            first = timestamps.min()
            last = timestamps.max()
            if isinstance(first, datetime) and isinstance(last, datetime):
                self.time_range = first.replace(tzinfo=UTC), last.replace(tzinfo=UTC)
        self.metadata = table.metadata

    def read_feature(self, name: str) -> Feature:
        """Parse and return the feature `name`."""
        return self._mapped_table.parse_feature(self._mapped_table.table[name])

    def iter_features(self) -> Iterator[tuple[str, Feature]]:
        """Yield the name and the values of each feature."""
        return self._mapped_table.iter_features()

    def map_features[T](self, callback: Callable[[str, Feature], T]) -> dict[str, T]:
        """Return `callback(name, values)` by feature name, in parallel. `values` may be read-only."""
        return self._mapped_table.map_features(callback)


def read_batch(file: File, policy: Policy, golden: Golden | None = None) -> Batch:
    """Parse `file` as a batch under `policy`. With `golden`, categories use the golden set's spelling."""
    return Batch(_open_batch_table(file, policy, golden))


def _open_batch_table(file: File, policy: Policy, golden: Golden | None = None) -> MappedTable:
    required = list_case_columns(policy)
    optional = list_label_columns(policy)
    # Per-case measures need the ground truth, so they may arrive later, like labels.
    (optional if policy.task_spec.has_measures else required).extend(list_score_columns(policy))
    return MappedTable(
        file,
        policy,
        required,
        [*optional, *filter(None, [policy.columns.time])],
        category_names=golden.category_names if golden else None,
        allow_row_numbers=bool(golden and golden.metadata.has_unnamed_id),
    )


def load_stored_ids(store: EvidenceStore, evidence: Evidence, policy: Policy) -> Ids:
    """Return the ids of the batch `evidence`, parsed under `policy` or read from the cache of `store`."""

    def build_arrays() -> NamedArrays:
        yield "ids", _open_batch_table(store.open(evidence), policy).read_ids()

    name = f"ids {policy.columns.id!r} {policy.columns.sheet!r} {policy.columns.encoding!r}"
    return store.load_derived(name, [evidence.sha256], build_arrays).read_series("ids")


def split_by_period(file: File, policy: Policy, boundaries: Sequence[datetime]) -> list[pl.DataFrame]:
    """Split `file` on the time column of `policy` into a frame, possibly empty, per pair of `boundaries`.

    Number and date formats are inferred from the entire file, since one period alone may be ambiguous.
    """
    mapped_table = _open_batch_table(file, policy)
    table = mapped_table.table
    time_column = policy.columns.time
    if not time_column or time_column not in table:
        raise RefusedError(
            "splitting into periods requires the policy's `time` column", file=file.name, column=time_column
        )
    timestamps = parse_timestamps(table, table[time_column], policy.device.timezone)
    table.reject_rows(
        timestamps.is_null(), "the time is missing, so the case belongs to no period", table[time_column]
    )
    utc_boundaries = [boundary.astimezone(UTC) for boundary in boundaries]
    table.reject_rows(
        (timestamps < utc_boundaries[0]) | (timestamps >= utc_boundaries[-1]),
        "the time is outside every period",
        table[time_column],
    )
    # Validate before splitting, so that an error names the row in the original file.
    mapped_table.read_scores()
    mapped_table.read_labels()
    mapped_table.read_groups()
    mapped_table.read_patient_ids()
    mapped_table.map_features(lambda *_: None)
    case_ids = mapped_table.read_case_ids()
    frame = pl.DataFrame(
        pl.Series(column.name, parse_numbers(table, column, finite=False))
        if column.name in table.selection.numeric
        else column
        for column in table.read_columns([name for name in table.names if DUPLICATE_SUFFIX not in name])
    ).with_columns(timestamps, case_ids.alias(policy.columns.id))
    return [
        frame.filter(timestamps.is_between(start, end, closed="left"))
        for start, end in pairwise(utc_boundaries)
    ]


@dataclass(frozen=True)
class Outcomes:
    """The contents of a labels file."""

    ids: Ids
    # Labels, or for a per-case device one column for each measure. NaN where the file has none.
    values: Floats
    metadata: ParseMetadata

    def find_row_indices(self, ids: Ids) -> Ints:
        """Return the row index of each of `ids` in the outcomes, or -1 if absent."""
        return find_row_indices(ids, self.ids)


class OutcomeCounts(NamedTuple):
    """The numbers of cases that a labels file matched, labelled for the first time, and corrected."""

    matched: int
    labelled: int
    corrected: int


def read_outcomes(file: File, policy: Policy) -> Outcomes:
    """Parse `file` as labels under `policy`, or as measures for a per-case device."""
    mapped_table = MappedTable(
        file, policy, [policy.columns.id, *(list_label_columns(policy) or list_score_columns(policy))]
    )
    values = mapped_table.read_scores() if policy.task_spec.has_measures else mapped_table.read_labels()
    return Outcomes(mapped_table.read_ids(), values, mapped_table.table.metadata)


def apply_outcomes(
    batch: Batch, outcomes: Outcomes, cases: Cases | None = None
) -> tuple[Cases, OutcomeCounts]:
    """Return the cases of `batch` updated with `outcomes`, and the counts.

    To apply several files, pass the previous result as `cases`.
    """
    cases = cases or batch.cases
    row_indices = outcomes.find_row_indices(batch.ids)
    has_measures = outcomes.values.ndim == 2
    old_values = cases.score if has_measures else cases.label
    new_values = outcomes.values[row_indices]
    new_values[row_indices < 0] = np.nan
    has_new_value = ~np.isnan(new_values)
    has_old_value = ~np.isnan(old_values)
    merged_values = np.where(has_new_value, new_values, old_values)

    def count_rows(mask: NDArray[np.bool_]) -> int:
        return int(mask.reshape(batch.row_count, -1).any(axis=1).sum())

    counts = OutcomeCounts(
        count_rows(row_indices >= 0),
        count_rows(has_new_value & ~has_old_value),
        count_rows(has_new_value & has_old_value & (new_values != old_values)),
    )
    return replace(cases, score=merged_values) if has_measures else replace(
        cases, label=merged_values
    ), counts


class TrainingCases(NamedTuple):
    """The case ids and patient ids that a candidate was trained on."""

    ids: Ids
    patients: Ids | None
    metadata: ParseMetadata


def read_training_cases(file: File, policy: Policy) -> TrainingCases:
    """Parse the ids in `file`, which may repeat. If `policy` has a patient column, only it is required."""
    columns = policy.columns
    mapped_table = MappedTable(file, policy, [columns.patient or columns.id], [columns.id])
    table = mapped_table.table
    name = mapped_table.id_column if mapped_table.id_column in table else table.names[0]
    return TrainingCases(parse_ids(table, table[name]), mapped_table.read_patient_ids(), table.metadata)
