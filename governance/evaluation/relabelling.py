"""Measuring a recorded batch again with outcomes that arrived after it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from governance.evaluation.measurement import Measurer
from governance.history.entries import Iteration
from governance.history.repository import DeviceHistory
from governance.ingest.batch import OutcomeCounts, Outcomes, apply_outcomes, read_batch, read_outcomes
from governance.ingest.parsers.ids import Ids, find_row_indices
from governance.metrics.dataset import Cases, Ints
from governance.metrics.performance import Performance
from governance.policy.schema import Policy

# Earlier label files, by hash and by the seq of the policy that reads them. None if a file was erased.
type OutcomesCache = dict[tuple[str, int], Outcomes | None]


@dataclass(frozen=True)
class RelabelledBatch:
    """A batch, measured with every label file so far."""

    latest_entry: Iteration
    performance: Performance
    counts: OutcomeCounts
    # False if the batch's labels are those that `latest_entry` was measured with.
    is_changed: bool


class IndexedOutcomes(Outcomes):
    """Outcomes whose ids are sorted once, so that a lookup costs in proportion to the batch, not the file."""

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes) -> Self:
        """Return `outcomes` with an index, which is built on first use."""
        return cls(outcomes.ids, outcomes.values, outcomes.metadata)

    @cached_property
    def _sorted_ids(self) -> pl.DataFrame:
        return self.ids.cast(pl.String).to_frame("id").with_row_index().sort("id").rechunk()

    def find_row_indices(self, ids: Ids) -> Ints:
        """Return the row index of each of `ids`, or -1 if absent."""
        if len(self.ids) < 10 * len(ids):
            return find_row_indices(ids, self.ids)
        query = ids.cast(pl.String)
        positions = self._sorted_ids["id"].search_sorted(query).to_numpy()
        candidate_rows = self._sorted_ids[np.minimum(positions, len(self.ids) - 1)]
        match_mask = (candidate_rows["id"] == query).to_numpy()
        return np.where(match_mask, candidate_rows["index"].to_numpy().astype(int), -1)


def relabel_batch(
    history: DeviceHistory,
    measurer: Measurer,
    iteration: int,
    outcomes: Outcomes,
    cache: OutcomesCache | None = None,
) -> RelabelledBatch:
    """Measure the batch of `iteration` with `measurer`, applying its labels in `history`, then `outcomes`.

    `cache` shares the parsed label files between calls.
    """
    measurer.progress(f"Measuring iteration {iteration} with its labels")
    cache = {} if cache is None else cache
    first_entry = history.get_iteration(iteration)
    label_entries = history.find_label_entries(iteration)
    latest_entry = [first_entry, *label_entries][-1]
    batch = read_batch(
        measurer.store.open(first_entry.evidence["batch"]),
        history.get_policy(first_entry.policy),
        measurer.load_golden_set(history),
    )
    cases = batch.cases
    has_erased_labels = False
    for entry in label_entries:
        evidence = entry.evidence["labels"]
        if (key := (evidence.sha256, entry.policy)) not in cache:
            cache[key] = _load_outcomes(history, measurer, entry)
        if earlier_outcomes := cache[key]:
            cases, _ = apply_outcomes(batch, earlier_outcomes, cases)
        else:
            has_erased_labels |= evidence.sha256 not in latest_entry.lost
            # The entry does not say which labels the file corrected, so no earlier label can be trusted.
            # Its count is incomplete if it was itself recorded without an earlier file.
            if entry.lost or not entry.labels or entry.labels.corrected:
                cases = _clear_outcomes(cases, history.policy)
    cases, counts = apply_outcomes(batch, outcomes, cases)
    threshold = first_entry.batch.threshold if first_entry.batch else None
    performance = Performance(cases, threshold, history.policy.settings)
    is_changed = has_erased_labels or counts.labelled + counts.corrected > 0
    if is_changed:
        _ = performance.figures, performance.summary  # Compute these now, outside the write lock.
    return RelabelledBatch(latest_entry, performance, counts, is_changed)


def _clear_outcomes(cases: Cases, policy: Policy) -> Cases:
    """Return `cases` with every outcome pending."""
    if policy.task_spec.has_measures:
        return replace(cases, score=np.full_like(cases.score, np.nan))
    return replace(cases, label=np.full_like(cases.label, np.nan))


def _load_outcomes(history: DeviceHistory, measurer: Measurer, entry: Iteration) -> Outcomes | None:
    """Return the outcomes in the label file of `entry`, or None if that was erased."""
    file = measurer.load_unless_erased(entry.evidence["labels"], measurer.store.open)
    if file is None:
        return None
    return IndexedOutcomes.from_outcomes(read_outcomes(file, history.get_policy(entry.policy)))
