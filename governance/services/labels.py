"""Late labels. They re-evaluate their batch's alarm rules, and never change a decision."""

from contextlib import suppress
from copy import replace
from itertools import batched, islice

import numpy as np

from governance.audit.log import Transaction
from governance.errors import RefusedError
from governance.evaluation.measurement import Measurer
from governance.evaluation.pipeline import assess_relabelled_batch, build_iteration
from governance.evaluation.relabelling import IndexedOutcomes, OutcomesCache, RelabelledBatch, relabel_batch
from governance.evidence.store import ErasedError, Source, StagedFile
from governance.hashing import hash_values
from governance.history.entries import Iteration, LabelCounts
from governance.history.records import BatchRecord
from governance.history.repository import DeviceHistory
from governance.ingest.batch import Outcomes, load_stored_ids, read_outcomes
from governance.ingest.id_checks import check_id_kinds, check_id_spelling
from governance.ingest.parsers.ids import Ids
from governance.services.context import WorkspaceContext
from governance.services.id_index import find_iterations

# Bounds how long one file holds the write lock at a time.
BATCHES_PER_TRANSACTION = 10
_CONFLICTING_KINDS = ("labels", "policy", "policy_approval")


def add_labels(
    context: WorkspaceContext, device: str, file: Source, iteration: int | None = None
) -> list[Iteration]:
    """Match the outcomes in `file` by id to the batches of `device`, or only to that of `iteration`.

    Return one entry for each matched batch, ordered by period. An unchanged batch returns its last entry
    with `repeated` set, so repeating an interrupted call completes it.
    """
    context.require_permission("submit")
    with context.record_refusals("labels", device), context.store.stage(file, "labels") as staged_file:
        submission = _LabelSubmission(context, device, staged_file, iteration)
        groups = batched(submission.iterations, BATCHES_PER_TRANSACTION, strict=False)
        return [entry for group in groups for entry in submission.record_iterations(group)]


class _LabelSubmission:
    def __init__(
        self, context: WorkspaceContext, device: str, file: StagedFile, iteration: int | None
    ) -> None:
        self._context = context
        self._device = device
        self._file = file
        self._measurer = Measurer(context.store, context.progress)
        self._cache: OutcomesCache = {}
        self._outcomes_by_policy: dict[int, Outcomes] = {}
        self.iterations, self._unmatched_count = self._find_batches(
            DeviceHistory(context.log, device), iteration
        )

    def record_iterations(self, iterations: tuple[int, ...]) -> list[Iteration]:
        """Measure the batches of `iterations` outside the write lock, and append them in one transaction."""
        log = self._context.log
        while True:
            last_seq = log.size - 1
            history = DeviceHistory(log, self._device)
            outcomes = self._read_outcomes(history)
            results = [
                relabel_batch(history, self._measurer, iteration, outcomes, self._cache)
                for iteration in iterations
            ]
            with log.transaction() as tx:
                # Retry if labels or a policy were recorded concurrently.
                if not DeviceHistory(tx, self._device).has_entry(kind=_CONFLICTING_KINDS, after=last_seq):
                    return [self._append_entry(tx, result, outcomes) for result in results]

    def _read_outcomes(self, history: DeviceHistory) -> Outcomes:
        if (policy_seq := history.state.policy) not in self._outcomes_by_policy:
            outcomes = read_outcomes(self._file, self._measurer.load_golden_set(history).policy)
            self._outcomes_by_policy[policy_seq] = IndexedOutcomes.from_outcomes(outcomes)
        return self._outcomes_by_policy[policy_seq]

    def _append_entry(self, tx: Transaction, result: RelabelledBatch, outcomes: Outcomes) -> Iteration:
        context = self._context
        latest_entry = result.latest_entry
        # A resubmitted file overrides later labels, but the daemon's retry of a submission must not.
        request_key = context.request_key or latest_entry.seq
        key = hash_values(
            "labels", self._device, latest_entry.iteration, self._file.evidence.sha256, request_key
        )
        history = DeviceHistory(tx, self._device)
        if not result.is_changed or tx.find_by_key(key) or latest_entry.iteration in history.state.superseded:
            return replace(latest_entry, repeated=True)
        assessment = assess_relabelled_batch(history, self._measurer, latest_entry, result.performance)
        counts = LabelCounts(
            reading=outcomes.metadata,
            matched=result.counts.matched,
            new=result.counts.labelled,
            corrected=result.counts.corrected,
            unmatched=self._unmatched_count,
        )
        evidence = {"batch": latest_entry.evidence["batch"], "labels": self._file.persist()}
        entry = build_iteration(
            history, assessment, **context.create_header(tx), evidence=evidence, key=key, labels=counts
        )
        return context.append_entry(tx, entry)

    def _diagnose_id_format(self, history: DeviceHistory, ids: Ids) -> None:
        """Raise a specific refusal if `ids`, which match nothing, are formatted unlike the latest batch's."""
        for batch in islice(history.iter_batch_records(BatchRecord), 1):
            entry = history.get_iteration(batch.iteration)
            with suppress(ErasedError):
                if evidence := entry.evidence.get("batch"):
                    batch_ids = load_stored_ids(
                        self._context.store, evidence, history.get_policy(entry.policy)
                    )
                    for check in (check_id_kinds, check_id_spelling):
                        check(ids, batch_ids, self._file.name, "the latest batch")

    def _find_batches(self, history: DeviceHistory, iteration: int | None) -> tuple[list[int], int]:
        """Return the iterations that contain the file's cases, by period, and the unmatched row count."""
        store = self._context.store
        outcomes = self._read_outcomes(history)
        id_column = history.policy.columns.id
        candidate_iterations = (
            find_iterations(history, store, outcomes.ids) if iteration is None else {iteration}
        )
        iteration_by_row = np.full(len(outcomes.ids), -1)
        sort_keys = []
        unmatched_batch_ids = {}
        for batch_iteration in sorted(
            candidate_iterations.difference(history.state.superseded), reverse=True
        ):
            entry = history.get_iteration(batch_iteration)
            if not (entry.period and "batch" in entry.evidence):
                continue
            try:
                batch_ids = load_stored_ids(store, entry.evidence["batch"], history.get_policy(entry.policy))
            except ErasedError:
                continue
            row_indices = outcomes.find_row_indices(batch_ids)
            unmatched_batch_ids[batch_iteration] = batch_ids.filter(row_indices < 0)
            row_indices = row_indices[row_indices >= 0]
            if len(ambiguous_indices := row_indices[iteration_by_row[row_indices] >= 0]):
                raise RefusedError(
                    f"a case is in the batches of both iteration {batch_iteration} and iteration "
                    f"{iteration_by_row[ambiguous_indices[0]]}; pass --iteration to select one",
                    file=self._file.name,
                    column=id_column,
                    found=str(outcomes.ids[int(ambiguous_indices[0])]),
                )
            iteration_by_row[row_indices] = batch_iteration
            if len(row_indices):
                sort_keys.append((entry.period.end, batch_iteration))
        if len(unmatched_ids := outcomes.ids.filter(iteration_by_row < 0)):
            for batch_iteration, batch_ids in unmatched_batch_ids.items():
                check_id_spelling(unmatched_ids, batch_ids, self._file.name, f"iteration {batch_iteration}")
        if not sort_keys:
            self._diagnose_id_format(history, outcomes.ids)
            scope = "any batch" if iteration is None else f"the batch of iteration {iteration}"
            cause = f"no id is in {scope} of {history.device} that is stored and not superseded"
            raise RefusedError(cause, file=self._file.name, column=id_column)
        return [batch_iteration for _, batch_iteration in sorted(sort_keys)], int(
            (iteration_by_row < 0).sum()
        )
