"""The golden set: parsed once, sorted by id, and then memory-mapped from the cache."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from governance.errors import RefusedError
from governance.evidence.array_cache import Arrays, NamedArrays
from governance.evidence.store import Evidence, EvidenceStore, File
from governance.ingest.column_mapping import (
    Feature,
    MappedTable,
    list_case_columns,
    list_label_columns,
    list_score_columns,
)
from governance.ingest.id_checks import check_id_kinds, check_id_spelling
from governance.ingest.metadata import ParseMetadata
from governance.ingest.parsers.ids import Ids, count_matches, encode_ids, find_row_indices
from governance.metrics.dataset import Categories, Floats, Ints
from governance.metrics.drift.correlation import sample_rows
from governance.metrics.drift.univariate import INDEPENDENT, DesignEffect, compute_design_effect
from governance.policy.schema import Policy


def load_golden(store: EvidenceStore, file: File | Evidence, policy: Policy) -> Golden:
    """Return the golden set in `file` under `policy`, parsing it unless `store` has it cached."""
    return Golden(store, file, policy)


class Golden:
    """A golden set's cases in id order, as read-only arrays."""

    def __init__(self, store: EvidenceStore, file: File | Evidence, policy: Policy) -> None:
        self._store = store
        self._file = file
        self._policy = policy
        self.evidence = file if isinstance(file, Evidence) else file.evidence
        ranges = {name: measure.range for name, measure in policy.measures.items()}
        self._settings = json.dumps([policy.columns.model_dump(), policy.device.task, ranges])
        self._arrays = self._load_derived("golden", self._build_arrays())
        self.metadata = ParseMetadata(**self._arrays.read_json("reading"))
        self.row_count = self.metadata.rows
        self.label: Floats = self._arrays["label"]
        self.groups = {
            name: _decode_categories(self._arrays, f"group {name}") for name in policy.columns.groupings
        }
        self.patient: Ints | None = self._arrays["patient"] if policy.columns.patient else None

    @property
    def policy(self) -> Policy:
        """The policy with the golden set's negative label fixed, so that later files cannot infer another."""
        if self._policy.columns.positive is None:
            return self._policy
        columns = copy.replace(self._policy.columns, negative=self._arrays.read_json("negative"))
        return copy.replace(self._policy, columns=columns)

    @cached_property
    def category_names(self) -> dict[str, Sequence[str]]:
        """The spelling of each categorical column's values, which batches are aligned to."""
        columns = self._policy.columns
        names: dict[str, Sequence[str]] = {name: self.groups[name].names for name in columns.subgroups}
        return names | {name: list(self.get_category_counts(name)) for name in columns.categorical}

    @cached_property
    def ids(self) -> Ids:
        """The case ids in ascending order."""
        return self._arrays.read_series("ids")

    def get_sorted_values(self, name: str) -> Floats:
        """Return the non-missing values of the numeric feature `name` in ascending order."""
        return self._arrays[f"sorted {name}"]

    def get_category_counts(self, name: str) -> Mapping[str, int]:
        """Return the case count of each category of the feature `name`, excluding missing values."""
        counts: dict[str, int] = self._arrays.read_json(f"counts {name}")
        return counts

    def get_sample(self) -> Floats:
        """Return the row sample for correlation drift, with one column for each numeric feature."""
        return np.array([self._arrays[f"sample {name}"] for name in self._policy.columns.numeric]).T

    def get_design_effect(self, name: str) -> DesignEffect:
        """Return the design effect of clustering by patient on the feature `name`."""
        return (
            INDEPENDENT if self.patient is None else DesignEffect(*self._arrays.read_json(f"effect {name}"))
        )

    def load_column(self, name: str) -> Feature:
        """Return the value of the feature `name` for each case."""
        return (
            self._columns[name]
            if name in self._policy.columns.numeric
            else _decode_categories(self._columns, name)
        )

    def count_overlap(self, ids: Ids, patients: Ids | None = None) -> int:
        """Return how many of `patients` are in the golden set or, without a patient column, of `ids`."""
        if patients is not None and self.patient is not None:
            return count_matches(patients, self._arrays.read_series("patients"))
        return count_matches(ids, self.ids)

    def check_training_ids(self, ids: Ids, patients: Ids | None, file_name: str) -> None:
        """Reject the `patients` or `ids` of `file_name` if their format would hide an overlap."""
        reference_ids = self.ids
        if patients is not None and self.patient is not None:
            ids, reference_ids = patients, self._arrays.read_series("patients")
        check_id_kinds(ids, reference_ids, file_name, "the golden set")
        check_id_spelling(ids, reference_ids, file_name, "the golden set")

    def load_scores(self, file: File | Evidence) -> tuple[Floats, ParseMetadata]:
        """Return the candidate scores in `file`, in the golden set's order, and their parse metadata."""
        evidence = file if isinstance(file, Evidence) else file.evidence

        def build_arrays() -> NamedArrays:
            score, metadata = self._read_aligned_scores(
                self._store.open(file) if isinstance(file, Evidence) else file
            )
            yield from {"score": score, "reading": metadata.model_dump()}.items()

        arrays = self._load_derived("scores", build_arrays(), evidence.sha256)
        return arrays["score"], ParseMetadata(**arrays.read_json("reading"))

    def read_shared_scores(self, file: File, policy: Policy) -> tuple[Ints, Floats]:
        """Return the row indices and scores of the cases that `file` shares with this golden set.

        `file` contains scores for another golden set, and is parsed under `policy`.
        """
        mapped_table = MappedTable(file, policy, [policy.columns.id, *list_score_columns(policy)])
        row_indices = find_row_indices(mapped_table.read_ids(), self.ids)
        return row_indices[row_indices >= 0], mapped_table.read_scores()[row_indices >= 0]

    def _read_aligned_scores(self, file: File) -> tuple[Floats, ParseMetadata]:
        policy = self.policy
        required = [policy.columns.id, *list_score_columns(policy)]
        mapped_table = MappedTable(
            file, policy, required, list_label_columns(policy), allow_row_numbers=self.metadata.has_unnamed_id
        )
        table = mapped_table.table
        case_ids = mapped_table.read_ids()
        row_indices = find_row_indices(case_ids, self.ids)
        table.reject_rows(
            row_indices < 0,
            "the case is not in the golden set; a candidate must score exactly its cases",
            case_ids,
        )
        if len(case_ids) < self.row_count:
            omitted_indices = np.flatnonzero(np.bincount(row_indices, minlength=self.row_count) == 0)
            cause = f"omits {len(omitted_indices):,} of the golden set's {self.row_count:,} cases"
            raise RefusedError(
                cause, file=file.name, column=case_ids.name, found=str(self.ids[int(omitted_indices[0])])
            )
        if policy.columns.label in table:
            label = mapped_table.read_labels()
            is_label_mismatch = ~np.isnan(label) & (label != self.label[row_indices])
            table.reject_rows(
                is_label_mismatch, "the label differs from the golden set's", table[policy.columns.label]
            )
        score = mapped_table.read_scores(complete=True)
        aligned_scores = np.empty_like(score)
        aligned_scores[row_indices] = (
            score + 0.0
        )  # Adding zero turns -0.0 into 0.0, so equal scores have equal bytes.
        return aligned_scores, table.metadata

    def _load_derived(self, name: str, items: NamedArrays, *sources: str) -> Arrays:
        return self._store.load_derived(
            f"{name} {self._settings}", [self.evidence.sha256, *sources], lambda: items
        )

    def _open_table(self) -> MappedTable:
        file = self._store.open(self._file) if isinstance(self._file, Evidence) else self._file
        # The scores are not needed here, but may determine the file's decimal separator.
        required = [*list_case_columns(self._policy), *list_label_columns(self._policy)]
        # A policy that names its own id column expects more than row numbers.
        is_default_id = self._policy.columns.id == "id"
        return MappedTable(
            file, self._policy, required, list_score_columns(self._policy), allow_row_numbers=is_default_id
        )

    def _build_arrays(self) -> NamedArrays:
        mapped_table = self._open_table()
        table = mapped_table.table
        case_ids = mapped_table.read_ids()
        sort_indices = case_ids.arg_sort().to_numpy()
        label = mapped_table.read_labels()
        for name in list_label_columns(self._policy):
            table.reject_rows(
                np.isnan(label),
                "the label is missing; every case in the golden set requires a label",
                table[name],
            )
            if mapped_table.task_spec.has_binary_labels and label.min() == label.max():
                cause = (
                    f"has no {'negative' if label[0] else 'positive'} case; a golden set requires both "
                    "classes"
                )
                raise RefusedError(cause, file=table.file.name, column=name)
        yield from {
            "order": sort_indices,
            "ids": case_ids[sort_indices],
            "label": label[sort_indices],
            "negative": mapped_table.negative_labels,
        }.items()
        patient_codes = None
        if (patient_ids := mapped_table.read_patient_ids()) is not None:
            patient_codes = encode_ids(patient_ids)
            yield from {"patient": patient_codes[sort_indices], "patients": patient_ids.unique()}.items()
        sample_indices = sort_indices[
            sample_rows(len(sort_indices), None if patient_codes is None else patient_codes[sort_indices])
        ]
        for name, group in mapped_table.read_groups().items():
            yield from _encode_feature(f"group {name}", group, sort_indices)
        for name, values in mapped_table.iter_features():
            if patient_codes is not None:
                yield f"effect {name}", list(compute_design_effect(values, patient_codes))
            if isinstance(values, Categories):
                counts = np.bincount(values.codes + 1)[1:].tolist()
                yield f"counts {name}", dict(zip(values.names, counts, strict=True))
            else:
                yield f"sorted {name}", np.sort(values[~np.isnan(values)])
                yield f"sample {name}", values[sample_indices]
        yield "reading", table.metadata.model_dump()

    @cached_property
    def _columns(self) -> Arrays:
        def build_arrays() -> NamedArrays:
            for name, values in self._open_table().iter_features():
                yield from _encode_feature(name, values, self._arrays["order"])

        return self._load_derived("columns", build_arrays())


def _encode_feature(name: str, values: Feature, sort_indices: Ints) -> Iterator[tuple[str, Any]]:
    if isinstance(values, Categories):
        yield f"{name}\0names", values.names
    yield name, (values.codes if isinstance(values, Categories) else values)[sort_indices]


def _decode_categories(arrays: Arrays, name: str) -> Categories:
    return Categories(arrays[name], tuple(arrays.read_json(f"{name}\0names")))
