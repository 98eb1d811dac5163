"""Checks that refuse a batch whose rows were recorded before, or are from another period.

These checks run when a submission is recorded. Replay does not repeat them.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from governance.errors import GovernanceError, RefusedError
from governance.evaluation.assessment import MeasuredBatch
from governance.evaluation.measurement import Measurer
from governance.evidence.store import Evidence, File
from governance.history.records import BatchFileRecord
from governance.history.repository import DeviceHistory
from governance.ingest.batch import Batch
from governance.ingest.row_hashes import RowHashes, add_scores
from governance.metrics.repeats import (
    Hashes,
    Overlap,
    Sketch,
    build_sketch,
    estimate_duplicate_proportion,
    estimate_overlap,
)
from governance.metrics.results import Figure
from governance.periods import Period

MAX_EARLIER_BATCHES = 366
# Repeats up to this proportion of the rows, and of the positives, narrow an interval by at most 5%.
MAX_REPEATED_PROPORTION = 0.10
# The proportion of an earlier batch that a larger one may contain.
MAX_CONTAINED_PROPORTION = 0.50
# Above this `drift.input_loss`, equal rows result from a lost input, which the drift rules report.
MAX_INPUT_LOSS = 0.5
# A smaller file of coarse values can equal another by chance.
MIN_IDENTICAL_FILE_ROWS = 30
# A time zone, or a stay that began earlier, puts some times outside the period.
MAX_PROPORTION_OUTSIDE_PERIOD = 1 / 3


class _EarlierBatch(NamedTuple):
    iteration: int
    period: Period
    evidence: Evidence


class _Match(NamedTuple):
    overlap: Overlap
    batch: _EarlierBatch
    sketch: Sketch


class NewBatchCheck:
    """Compares the batch in `file`, whose results are `measured`, with itself and with earlier evidence."""

    def __init__(
        self, history: DeviceHistory, measurer: Measurer, measured: MeasuredBatch, file: File
    ) -> None:
        self._history = history
        self._measurer = measurer
        self._measured = measured
        self._file = file
        golden = measurer.load_golden_set(history)
        self._batch = measurer.load_batch(golden, file)
        self._row_hashes = RowHashes(measurer.store, golden)

    def run(self) -> None:
        """Raise `RefusedError` unless the batch is new evidence for its period."""
        measured = self._measured
        superseded_entries = map(self._history.get_iteration, measured.corrects)
        identity = self._file.evidence, measured.period
        if any((entry.evidence.get("batch"), entry.period) == identity for entry in superseded_entries):
            return  # A retest changes no evidence.
        _check_times(self._batch, measured.period, self._file.name, self._history.policy.columns.time)
        self._check_golden_set()
        self._check_earlier_batches()
        self._check_duplicates()

    @cached_property
    def _input_hashes(self) -> Hashes:
        return self._row_hashes.hash_inputs(self._batch)

    @cached_property
    def _hashes(self) -> Hashes:
        return self._row_hashes.hash_rows(self._input_hashes, self._batch.cases.score)

    @cached_property
    def _sketch(self) -> Sketch:
        return build_sketch(self._hashes, self._batch.cases.patient)

    def _check_duplicates(self) -> None:
        golden_sketch, _ = self._row_hashes.load_golden_inputs()
        input_loss = self._measured.figures.get("drift.input_loss", Figure()).value or 0
        if not golden_sketch.is_distinctive or input_loss > MAX_INPUT_LOSS:
            return
        if not estimate_duplicate_proportion(self._sketch, golden_sketch):
            return
        # Rows are duplicates only if their unrounded scores are equal too.
        cases = self._batch.cases
        sketch = build_sketch(add_scores(self._input_hashes, cases.score), cases.patient)
        if (proportion := estimate_duplicate_proportion(sketch, golden_sketch)) > MAX_REPEATED_PROPORTION:
            raise RefusedError(
                f"about {proportion:.0%} of the rows duplicate the inputs and scores of another row, "
                f"expected at most {MAX_REPEATED_PROPORTION:.0%}; submit each case once, or set "
                "`patient` under [columns] if they are one patient's rows",
                file=self._file.name,
            )

    def _check_golden_set(self) -> None:
        assert self._measured.data
        overlap = self._estimate_golden_overlap()
        is_repeat = (
            overlap.new_proportion > MAX_REPEATED_PROPORTION
            or overlap.earlier_proportion > MAX_CONTAINED_PROPORTION
        )
        # Different ids and notation indicate a separate export, which is a valid test of the feed's format.
        if is_repeat and (
            self._measured.data.golden_overlap or self._row_hashes.has_golden_notation(self._file)
        ):
            raise RefusedError(
                f"about {overlap.new_proportion:.0%} of the rows repeat the golden set and cover about "
                f"{overlap.earlier_proportion:.0%} of its cases (limits: {MAX_REPEATED_PROPORTION:.0%} "
                f"of the batch, {MAX_CONTAINED_PROPORTION:.0%} of the golden set); remove the duplicate "
                "rows and resubmit the batch",
                file=self._file.name,
            )

    def _estimate_golden_overlap(self) -> Overlap:
        history = self._history
        scored_by = self._measured.scored_by
        cases = self._batch.cases
        golden_sketch, golden_input_hashes = self._row_hashes.load_golden_inputs()
        # Distinctive inputs identify a golden case whichever version scored it.
        if golden_sketch.is_distinctive:
            return estimate_overlap(build_sketch(self._input_hashes, cases.patient), golden_sketch)
        version = history.find_version(scored_by) if scored_by else None
        performance = self._measurer.measure_version(history, version) if version else None
        if performance is None:
            return Overlap()
        golden_hashes = add_scores(golden_input_hashes, performance.cases.score)
        golden_sketch = build_sketch(golden_hashes, performance.cases.patient)
        return estimate_overlap(self._sketch, golden_sketch)

    def _check_earlier_batches(self) -> None:
        cases = self._batch.cases
        sketch = self._sketch
        self._row_hashes.save_sketch(self._file.evidence, sketch)
        sketches = {"rows": sketch}
        if self._history.policy.task_spec.has_binary_labels:
            # Check the positives separately, since a few repeated rows can include all of them.
            is_positive = cases.label == 1
            patient = None if cases.patient is None else cases.patient[is_positive]
            sketches["positives"] = build_sketch(self._hashes[is_positive], patient)
        matches: dict[str, list[_Match]] = {subject: [] for subject in sketches}
        for earlier, earlier_sketch in self._load_earlier_sketches():
            if earlier.evidence == self._file.evidence and self._batch.row_count >= MIN_IDENTICAL_FILE_ROWS:
                raise self._build_refusal("all rows", earlier)
            for subject, new_sketch in sketches.items():
                if (overlap := estimate_overlap(new_sketch, earlier_sketch)).new_proportion:
                    matches[subject].append(_Match(overlap, earlier, earlier_sketch))
        for subject, subject_matches in matches.items():
            if not subject_matches:
                continue
            proportion = _combine_proportions(sketches[subject], subject_matches)
            largest_match = max(subject_matches, key=lambda match: match.overlap.earlier_proportion)
            if (
                proportion > MAX_REPEATED_PROPORTION
                or largest_match.overlap.earlier_proportion > MAX_CONTAINED_PROPORTION
            ):
                raise self._build_refusal(
                    f"about {proportion:.0%} of the {subject}", largest_match.batch, len(subject_matches) - 1
                )

    def _load_earlier_sketches(self) -> Iterator[tuple[_EarlierBatch, Sketch]]:
        records = self._history.iter_batch_records(BatchFileRecord, expected_count=MAX_EARLIER_BATCHES)
        for record in islice(records, MAX_EARLIER_BATCHES):
            if record.file and record.iteration not in self._measured.corrects:
                # An erased or damaged file cannot be compared, and must not block the feed.
                with suppress(GovernanceError):
                    sketch = self._row_hashes.load_sketch(record.file)
                    yield _EarlierBatch(record.iteration, record.period, record.file), sketch

    def _build_refusal(self, subject: str, earlier: _EarlierBatch, other_count: int = 0) -> RefusedError:
        suffix = f" and {other_count} more" if other_count else ""
        return RefusedError(
            f"{subject} repeat iteration {earlier.iteration} ({earlier.period.label}){suffix}; remove "
            "the duplicate rows, or replace that batch with --correction and a --period that covers it",
            file=self._file.name,
        )


def _combine_proportions(sketch: Sketch, matches: list[_Match]) -> float:
    """Return the proportion of rows that repeat any of `matches`. A row that repeats several counts once."""
    proportions = [match.overlap.new_proportion for match in matches]
    sketch = sketch.truncate(min(sketch.max_hash, *(match.sketch.max_hash for match in matches)))
    is_matched = np.any([match.sketch.get_counts(sketch.hashes) > 0 for match in matches], axis=0)
    matched_proportion = float(sketch.counts[is_matched].sum() / max(int(sketch.counts.sum()), 1))
    return max(*proportions, min(sum(proportions), matched_proportion))


def _check_times(batch: Batch, period: Period, file_name: str, column: str | None) -> None:
    if period.source != "stated" or batch.times is None or batch.time_range is None:
        return
    start, end = (np.datetime64(bound.replace(tzinfo=None)) for bound in (period.start, period.end))
    outside_count = np.count_nonzero((batch.times < start) | (batch.times >= end))
    proportion = outside_count / np.count_nonzero(~np.isnat(batch.times))
    if proportion > MAX_PROPORTION_OUTSIDE_PERIOD:
        raise RefusedError(
            f"{proportion:.0%} of the times are outside the stated period {period.label}; correct "
            "--period, or omit it to infer the period from this column",
            file=file_name,
            column=column,
        )
