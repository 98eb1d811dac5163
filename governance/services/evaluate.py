"""Evaluating a candidate, a batch or both, and recording the iteration exactly once."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from copy import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from governance.audit.queries import LogReader
from governance.errors import RefusedError
from governance.evidence.store import Source, StagedFile
from governance.hashing import hash_values
from governance.services.context import WorkspaceContext, validate_reason, validate_version_name
from governance.toml_files import read_text
lazy from governance.evaluation.assessment import Assessment, MeasuredCandidate
lazy from governance.evaluation.measurement import Measurer
lazy from governance.evaluation.pipeline import assess_submission, build_iteration
lazy from governance.evaluation.repeats import NewBatchCheck
lazy from governance.evaluation.submission import Submission
lazy from governance.history.entries import Iteration
lazy from governance.history.records import VersionRecord
lazy from governance.history.repository import DeviceHistory, get_device_state
lazy from governance.periods import parse_period
lazy from governance.policy.supplied_metrics import parse_figures, validate_supplied_figures
lazy from governance.services.id_index import index_batch

SuppliedFigures = str | os.PathLike[str] | Mapping[str, Any]


def evaluate_and_record(
    context: WorkspaceContext,
    device: str,
    *,
    candidate: Source | None = None,
    version: str | None = None,
    threshold: float | None = None,
    training: Source | None = None,
    batch: Source | None = None,
    period: str | None = None,
    scored_by: str | None = None,
    figures: SuppliedFigures | None = None,
    correction: bool = False,
    retest: str | None = None,
) -> Iteration:
    """Evaluate a `candidate`, a `batch` or both for `device`, and record one iteration.

    See `Workspace.evaluate` for `version`, `threshold`, `training`, `period`, `scored_by`, `figures`,
    `correction` and `retest`.
    """
    context.require_permission("submit")
    sources = {"batch": batch, "candidate": candidate, "training": training}
    with context.record_refusals("evaluate", device), ExitStack() as stack:
        files = {
            role: stack.enter_context(context.store.stage(source, role))
            for role, source in sources.items()
            if source is not None
        }
        # `stage` copies and hashes each file in a background thread.
        timezone = get_device_state(context.log, device).zone
        if threshold is not None and not math.isfinite(threshold := float(threshold)):
            raise RefusedError(f"threshold must be a finite number, not {threshold}")
        submission = Submission(
            files,
            version=None if version is None else validate_version_name(version),
            threshold=threshold,
            period=None if period is None else parse_period(period, timezone),
            scored_by=scored_by,
            correction=correction,
            retest=None if retest is None else validate_reason(retest, "a retest"),
        )
        return _SubmissionRecorder(
            context, device, submission, files, *_read_figures(figures)
        ).record_iteration()


def _read_figures(figures: SuppliedFigures | None) -> tuple[str, str | None]:
    """Return the name and the JSON text of `figures`."""
    if figures is None:
        return "", None
    if not isinstance(figures, Mapping):
        return Path(figures).name, read_text(figures)
    try:
        return "the figures", json.dumps(dict(figures), sort_keys=True, default=float)
    except TypeError, ValueError:
        raise RefusedError("figures must map names to numbers") from None


class _SubmissionRecorder:
    def __init__(
        self,
        context: WorkspaceContext,
        device: str,
        submission: Submission,
        files: Mapping[str, StagedFile],
        figures_filename: str,
        figures_text: str | None,
    ) -> None:
        self._context = context
        self._submission = submission
        self._files = files
        self._figures_filename = figures_filename
        self._figures_sha256 = figures_text and sha256(figures_text.encode()).hexdigest()
        self._figures = None if figures_text is None else parse_figures(figures_text, figures_filename)
        # Read before the history, so that no concurrent entry is missed.
        self._last_seq = context.log.size - 1
        self._history = DeviceHistory(context.log, device)
        self._measurer = Measurer(context.store, context.progress)

    def record_iteration(self) -> Iteration:
        """Assess outside the write lock, and again inside it only if the device changed concurrently."""
        context = self._context
        try:
            assessment = self._assess_submission(self._history)
        except RefusedError:
            # A recorded submission is a duplicate, even if it would now fail validation.
            if existing_entry := _find_duplicate(context.log, self._compute_idempotency_key()):
                return existing_entry
            raise
        context.progress("Recording")
        key = self._compute_idempotency_key()
        with context.log.transaction() as tx:
            if existing_entry := _find_duplicate(tx, key):
                return existing_entry
            history = DeviceHistory(tx, self._history.device)
            if history.has_entry(after=self._last_seq):
                assessment = self._assess_submission(history)
            if not assessment.retest_reason and (existing_entry := _find_same_candidate(history, assessment)):
                return existing_entry
            for file in self._files.values():  # Check all first, so that a refusal stores none.
                context.store.require_storable(file)
            evidence = {role: file.persist() for role, file in self._files.items()}
            entry = build_iteration(
                history,
                assessment,
                **context.create_header(tx),
                evidence=evidence,
                key=key,
                figures_sha256=self._figures_sha256,
            )
            entry = context.append_entry(tx, entry)
        if batch_file := self._files.get("batch"):
            ids = self._measurer.load_batch(self._measurer.load_golden_set(history), batch_file).ids
            index_batch(context.store, entry.device, entry.iteration, batch_file.evidence, ids)
        return entry

    def _compute_idempotency_key(self) -> str:
        """Hash the submission. This blocks until its files are hashed."""
        submission = self._submission
        state = self._history.state
        key = hash_values(
            "iteration",
            self._history.device,
            {role: file.evidence.sha256 for role, file in self._files.items()},
            self._figures,
            submission.version,
            submission.threshold,
            submission.period and (submission.period.start, submission.period.end),
            submission.scored_by,
            submission.retest and (submission.retest, state.policy),
        )
        # A correction may restore a batch that an earlier correction superseded.
        while (
            submission.correction
            and (existing_entry := self._context.log.find_by_key(key))
            and existing_entry["iteration"] in state.superseded
        ):
            key = hash_values(key)
        return key

    def _assess_submission(self, history: DeviceHistory) -> Assessment:
        submission = self._submission
        if self._figures is not None:
            has_golden = history.registration.golden is not None
            supplied_figures = validate_supplied_figures(
                self._figures, history.policy, self._figures_filename, has_golden=has_golden
            )
            submission = replace(submission, supplied=supplied_figures)
        assessment = assess_submission(
            history, self._measurer, submission.validate(), self._context.log.clock()
        )
        if assessment.candidate:
            _check_version_name(history, assessment.candidate.measured)
        if assessment.batch and (file := self._files.get("batch")):
            NewBatchCheck(history, self._measurer, assessment.batch.measured, file).run()
        return assessment


def _find_duplicate(reader: LogReader, key: str) -> Iteration | None:
    entry = reader.find_by_key(key)
    return Iteration.model_validate(entry | {"repeated": True}) if entry else None


def _check_version_name(history: DeviceHistory, candidate: MeasuredCandidate) -> None:
    """Raise `RefusedError` if a different model already has the name of `candidate`."""
    version = history.find_version(candidate.version_name)
    if not version or (
        candidate.fingerprint in version.fingerprints and candidate.threshold == version.threshold
    ):
        return
    golden_set = history.registration.golden
    if version.golden != (golden_set.file.sha256 if golden_set else None):
        raise RefusedError(
            f"version {version.name} was evaluated on an earlier golden set; pass a new name with --version"
        )
    raise RefusedError(
        f"version {version.name} already exists with different results or a different threshold; pass a "
        "new name with --version"
    )


def _find_same_candidate(history: DeviceHistory, assessment: Assessment) -> Iteration | None:
    """Return the iteration that a candidate-only `assessment` duplicates, whatever its file's format."""
    if assessment.batch or not assessment.candidate:
        return None
    candidate = assessment.candidate.measured
    for record in history.find_records(
        VersionRecord, fingerprint=candidate.fingerprint, kind="iteration", newest_first=True
    ):
        if record.version == candidate.version_name:
            entry = replace(history.load_iteration(record), repeated=True)
            overlap = assessment.candidate.figures.get("golden.overlap")
            has_new_overlap = overlap not in (None, entry.figures.get("golden.overlap"))
            has_new_figures = not assessment.supplied.items() <= entry.supplied.items()
            return None if has_new_overlap or has_new_figures else entry
    return None
