"""Mapping of a table's columns to the roles that the policy assigns them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from governance.errors import RefusedError
from governance.evidence.limits import check_limit
from governance.evidence.store import File, StagedFile
from governance.ingest.metadata import MAX_GROUPS
from governance.ingest.parsers.categories import (
    align_spelling,
    cross_categories,
    cut_into_bands,
    parse_binary_labels,
    parse_categories,
    parse_class_indices,
)
from governance.ingest.parsers.ids import Ids, parse_canonical_uuids, parse_ids, reject_duplicate_ids
from governance.ingest.parsers.numbers import detect_decimal_separator, parse_numbers
from governance.ingest.readers.header import DUPLICATE_SUFFIX, UNNAMED_ID, ColumnSelection
from governance.ingest.readers.non_case_rows import LABEL_OR_PHRASE_PATTERN, TOTAL_LABEL, TOTAL_ROW_CAUSE
from governance.ingest.table import Table
from governance.metrics.dataset import Categories, Floats
from governance.metrics.tasks.base import LabelType, ScoreShape
from governance.policy.schema import Policy

Feature = Floats | Categories

UNKNOWN_CLASS_CAUSE = "the value is not one of the policy's `classes`"


def list_score_columns(policy: Policy) -> list[str]:
    """Return the names of the score columns of `policy`, or of its per-case measures."""
    return list(policy.measures) if policy.task_spec.has_measures else policy.columns.scores


def list_label_columns(policy: Policy) -> list[str]:
    """Return the name of the label column of `policy`, or an empty list if its task has no labels."""
    return [policy.columns.label] if policy.task_spec.has_labels else []


def list_case_columns(policy: Policy) -> list[str]:
    """Return the columns that `policy` requires in the golden set and in every batch."""
    columns = policy.columns
    patient = [columns.patient] if columns.patient else []
    return [columns.id, *patient, *columns.features, *columns.subgroups, *columns.bands]


class MappedTable:
    """A table whose columns are parsed according to their roles in a policy."""

    def __init__(
        self,
        file: File,
        policy: Policy,
        required: Sequence[str],
        optional: Sequence[str] = (),
        *,
        category_names: Mapping[str, Sequence[str]] | None = None,
        allow_row_numbers: bool = False,
    ) -> None:
        """Open the `required` and `optional` columns of `file`, as `policy` declares them.

        `category_names` is the golden set's spelling of each column's categories. `allow_row_numbers` accepts
        an unnamed id column that contains row numbers.
        """
        self._category_names = category_names or {}
        self.policy = policy
        self.columns = policy.columns
        self.task_spec = policy.task_spec
        self._has_predicted_classes = self.task_spec.score_shape is ScoreShape.PER_CLASS and isinstance(
            self.columns.score, str
        )
        numeric = [
            *([] if self._has_predicted_classes else list_score_columns(policy)),
            *self.columns.numeric,
            *self.columns.bands,
        ]
        if self.task_spec.label_type is LabelType.NUMBER:
            numeric.append(self.columns.label)
        selection = ColumnSelection(
            required, optional, dict.fromkeys(numeric).keys(), self.columns.id, isinstance(file, StagedFile)
        )
        self.table = Table(file, selection, self.columns)
        self.negative_labels: list[str] | None = None
        self.id_column = UNNAMED_ID if UNNAMED_ID in self.table else self.columns.id
        if self.id_column == UNNAMED_ID:
            self.table.update_metadata(has_unnamed_id=True)
            if selection.is_submission and not allow_row_numbers:
                self._check_ids_are_not_row_numbers()
        self._check_duplicate_columns()
        detect_decimal_separator(self.table)

    def _check_ids_are_not_row_numbers(self) -> None:
        """Reject the default row index of pandas and R, since joining on it would pair the wrong cases."""
        values = self.table[UNNAMED_ID].cast(pl.Int64, strict=False)
        # Filtering and sorting a frame leave gaps in its index, so the numbers need not be consecutive.
        if not values.has_nulls() and (values <= len(values)).any():
            cause = (
                "the policy requires this column, but the file does not have it; the unnamed first "
                "column looks like row numbers, so add this heading if those numbers are the ids"
            )
            raise RefusedError(cause, file=self.table.file.name, column=self.columns.id)

    def _check_duplicate_columns(self) -> None:
        for duplicate_name in [name for name in self.table.names if DUPLICATE_SUFFIX in name]:
            first, duplicate = self.table.read_columns(
                [duplicate_name.partition(DUPLICATE_SUFFIX)[0], duplicate_name]
            )
            if first.dtype != duplicate.dtype:
                first, duplicate = first.cast(pl.String), duplicate.cast(pl.String)
            cause = "the header names this column twice, and the two have different values in this row"
            self.table.reject_rows(first.ne_missing(duplicate), cause, first)

    def _read_categories(self, column: pl.Series) -> Categories:
        values = parse_categories(self.table, column)
        reference_names = self._category_names.get(column.name)
        return align_spelling(values, reference_names) if reference_names else values

    def read_ids(self) -> Ids:
        """Return the case ids. Reject duplicates."""
        case_ids = self.read_case_ids()
        reject_duplicate_ids(self.table, case_ids)
        return case_ids

    def read_case_ids(self) -> Ids:
        """Return the case ids, which may repeat. Reject total rows and footer rows."""
        column = self.table[self.id_column]
        if (uuids := parse_canonical_uuids(column)) is not None:
            return uuids
        case_ids = parse_ids(self.table, column)
        is_submitted_text = case_ids.dtype == pl.String and self.table.selection.is_submission
        if is_submitted_text and case_ids.str.contains(LABEL_OR_PHRASE_PATTERN).any():
            is_total = case_ids.str.contains(TOTAL_LABEL)
            # If most ids match, the pattern is the file's id format.
            if is_total.sum() * 2 <= len(case_ids):
                self.table.reject_rows(is_total, TOTAL_ROW_CAUSE, case_ids)
            self._check_note_rows(case_ids)
        return case_ids

    def _check_note_rows(self, case_ids: Ids) -> None:
        """Reject a row that has a phrase in `case_ids`, unlike most rows, and no other values."""
        is_note = case_ids.str.contains(r"[\s:]")
        other_names = [name for name in self.table.names if name != self.id_column]
        if not other_names or is_note.sum() * 2 > len(case_ids):
            return
        for name in other_names:
            if not is_note.any():
                return
            is_note &= self.table[name].cast(pl.String).fill_null("").str.strip_chars() == ""
        self.table.reject_rows(is_note, "the row is a note or a footer, not a case; remove it", case_ids)

    def read_patient_ids(self) -> Ids | None:
        """Return the patient ids, or None if the policy has no patient column."""
        return parse_ids(self.table, self.table[self.columns.patient]) if self.columns.patient else None

    def read_labels(self) -> Floats:
        """Return the labels as numbers, with NaN for missing values."""
        table = self.table
        if not self.task_spec.has_labels:
            return np.zeros(table.row_count)
        if self.columns.label not in table:
            return np.full(table.row_count, np.nan)
        column = table[self.columns.label]
        if self.task_spec.label_type is LabelType.NUMBER:
            return parse_numbers(table, column)
        if self.task_spec.label_type is LabelType.CLASS_INDEX:
            return parse_class_indices(table, column, self.columns.classes, UNKNOWN_CLASS_CAUSE)
        label, self.negative_labels = parse_binary_labels(table, column)
        return label

    def read_scores(self, *, complete: bool = False) -> Floats:
        """Return the scores, with NaN for an unscored case. If `complete`, reject such a case."""
        scores = [self._read_score_column(name, complete) for name in list_score_columns(self.policy)]
        if self._has_predicted_classes:
            predicted_classes = scores[0][:, None]
            return np.where(
                np.isnan(predicted_classes), np.nan, predicted_classes == np.arange(len(self.columns.classes))
            )
        if self.task_spec.score_shape is ScoreShape.SCALAR:
            return scores[0]
        score = np.column_stack(scores)
        if self.task_spec.score_shape is ScoreShape.PER_CLASS:
            score[np.isnan(score).any(axis=1)] = np.nan
        return score

    def _read_score_column(self, name: str, complete: bool) -> Floats:
        table = self.table
        if name not in table:
            return np.full(table.row_count, np.nan)
        column = table[name]
        if self._has_predicted_classes:
            score = parse_class_indices(table, column, self.columns.classes, UNKNOWN_CLASS_CAUSE)
        else:
            score = parse_numbers(table, column, finite=False)
        if not (is_finite := np.isfinite(score)).all():
            if complete:
                table.reject_rows(
                    ~is_finite,
                    "the score is empty, NaN or infinite; a candidate must score every case",
                    column,
                )
            score = np.where(is_finite, score, np.nan)
        if self.task_spec.has_measures and (bounds := self.policy.measures[name].range):
            cause = f"the value is outside the measure's range, {bounds[0]:g} to {bounds[1]:g}"
            table.reject_rows((score < bounds[0]) | (score > bounds[1]), cause, column)
        return score

    def read_groups(self) -> dict[str, Categories]:
        """Return each case's subgroup by grouping name, including bands and crossed groupings."""
        table = self.table
        columns = self.columns
        groups: dict[str, Categories] = {}

        def add_group(name: str, group: Categories) -> None:
            check_limit(MAX_GROUPS, len(group.names), "subgroups", table.file.name, name)
            groups[name] = group

        for name in dict.fromkeys([*columns.subgroups, *columns.bands]):
            if name in columns.bands:
                add_group(name, cut_into_bands(parse_numbers(table, table[name]), columns.bands[name]))
            elif name in columns.numeric:
                add_group(name, parse_categories(table, pl.Series(name, parse_numbers(table, table[name]))))
            else:
                add_group(name, self._read_categories(table[name]))
        for names in columns.crossed:
            add_group("*".join(names), groups[names[0]])
            for name in names[1:]:
                add_group("*".join(names), cross_categories(groups["*".join(names)], groups[name]))
        return groups

    def parse_feature(self, column: pl.Series) -> Feature:
        """Parse `column` as numbers or as categories, as the policy declares it."""
        if column.name in self.table.selection.numeric:
            return parse_numbers(self.table, column)
        return self._read_categories(column)

    def iter_features(self) -> Iterator[tuple[str, Feature]]:
        """Yield the name and the values of each feature."""
        for names in self.table.split_into_blocks(self.columns.features):
            for column in self.table.read_columns(names):
                yield column.name, self.parse_feature(column)

    def map_features[T](
        self, callback: Callable[[str, Feature], T], names: Sequence[str] | None = None
    ) -> dict[str, T]:
        """Return `callback(name, values)` for the features `names` (default: all), computed on two threads.

        Only a few columns are in memory at a time.
        """

        def map_block(names: Sequence[str]) -> dict[str, T]:
            return {
                column.name: callback(column.name, self.parse_feature(column))
                for column in self.table.read_columns(names)
            }

        blocks = self.table.split_into_blocks(self.columns.features if names is None else names)
        if len(blocks) < 2:
            return map_block(blocks[0]) if blocks else {}
        with ThreadPoolExecutor(2, "features") as pool:
            return {
                name: result
                for block_results in pool.map(map_block, blocks)
                for name, result in block_results.items()
            }
