"""Recomputing recorded iterations: to verify them (replay), or under a draft policy (backtest)."""

import os
from collections.abc import Iterator

from governance.audit.erasures import load_erasure_record
from governance.base_models import StoredModel
from governance.errors import GovernanceError, RefusedError
from governance.evaluation.assessment import Assessment
from governance.evaluation.measurement import Measurer
from governance.evaluation.pipeline import (
    assess_recorded_figures,
    assess_relabelled_batch,
    assess_submission,
    build_iteration,
)
from governance.evaluation.relabelling import relabel_batch
from governance.evaluation.submission import Submission
from governance.evidence.store import ErasedError
from governance.history.entries import Iteration
from governance.history.repository import DeviceHistory
from governance.ingest.batch import read_outcomes
from governance.policy.outcomes import Alarm, Decision
from governance.policy.schema import Policy
from governance.services.context import WorkspaceContext
from governance.services.replay_differences import has_earlier_methods, list_differences
from governance.services.transitions import find_invalid_transitions
from governance.toml_files import read_toml


class Finding(StoredModel):
    """A message about one entry."""

    seq: int
    # None for an entry that belongs to no iteration.
    iteration: int | None
    what: str


class Replay(StoredModel):
    """The result of `replay_device`."""

    device: str
    recomputed: int
    differences: list[Finding]
    # Entries whose evidence was erased. Their decisions are still checked against their recorded figures.
    not_recomputed: list[Finding]
    # Results of earlier software that a corrected method changes. They are not differences.
    method_changes: list[Finding] = []


class Change(StoredModel):
    """An iteration whose decision or alarm differs under a draft policy."""

    seq: int
    iteration: int
    version: str | None
    decision: Decision | None
    draft_decision: Decision | None
    alarm: Alarm | None
    draft_alarm: Alarm | None
    # The explanations of the draft's rules that fired or were undetermined.
    reasons: list[str]


class Backtest(StoredModel):
    """The result of `backtest_policy`."""

    device: str
    judged: int
    changes: list[Change]


def replay_device(context: WorkspaceContext, device: str) -> Replay:
    """Recompute each iteration of `device` from its evidence and policy, and check each state transition."""
    erasures = load_erasure_record(context.log)
    recomputed_count = 0
    differences: list[Finding] = []
    not_recomputed: list[Finding] = []
    method_changes: list[Finding] = []
    with context.store.open_uncached() as store:
        for history, entry in _iter_iterations(context, device):
            entry_fields = {"seq": entry.seq, "iteration": entry.iteration}
            measurer = Measurer(store, erased_hashes=entry.lost)
            try:
                assessment = _reassess_entry(history, measurer, entry)
                recomputed_count += 1
            except RefusedError as error:
                findings = method_changes if has_earlier_methods(entry) else differences
                findings.append(Finding(**entry_fields, what=f"its input is now refused: {error.loggable}"))
                continue
            except GovernanceError as error:
                if not isinstance(error, ErasedError) or not erasures.describe_absence(error.sha256):
                    differences.append(Finding(**entry_fields, what=str(error)))
                    continue
                absence = erasures.describe_absence(error.sha256)
                not_recomputed.append(
                    Finding(**entry_fields, what=f"evidence {error.sha256[:12]} was {absence}")
                )
                assessment = assess_recorded_figures(history, measurer, entry)
            recomputed_entry = build_iteration(
                history,
                assessment,
                seq=entry.seq,
                time=entry.time,
                actor=entry.actor,
                evidence=entry.evidence,
            )
            difference_messages, method_messages = list_differences(entry, recomputed_entry)
            differences += [Finding(**entry_fields, what=message) for message in difference_messages]
            method_changes += [Finding(**entry_fields, what=message) for message in method_messages]
    for stored_entry, problem in find_invalid_transitions(context.log, device):
        differences.append(
            Finding(seq=stored_entry["seq"], iteration=stored_entry.get("iteration"), what=problem)
        )
    return Replay(
        device=device,
        recomputed=recomputed_count,
        differences=differences,
        not_recomputed=not_recomputed,
        method_changes=method_changes,
    )


def backtest_policy(context: WorkspaceContext, policy: str | os.PathLike[str]) -> Backtest:
    """Return the past decisions and alarms that the draft `policy` would have changed. Nothing is recorded.

    Each entry is evaluated in its recorded state, so a changed decision does not affect later entries.
    """
    draft = read_toml(policy, Policy)
    evaluated_count = 0
    changes = []
    with context.store.open_uncached() as store:
        for history, entry in _iter_iterations(context, draft.device.id, draft):
            measurer = Measurer(store)
            try:
                assessment = _reassess_entry(history, measurer, entry)
            except ErasedError:
                assessment = assess_recorded_figures(history, measurer, entry)
            evaluated_count += 1
            verdict = assessment.verdict
            if (verdict.decision, verdict.alarm) != (entry.decision, entry.alarm):
                change = Change(
                    **entry.model_dump(include={"seq", "iteration", "version", "decision", "alarm"}),
                    draft_decision=verdict.decision,
                    draft_alarm=verdict.alarm,
                    reasons=[
                        f"{rule.id}: {rule.why}"
                        for rule in verdict.rule_results
                        if rule.state in ("fired", "undetermined")
                    ],
                )
                changes.append(change)
    return Backtest(device=draft.device.id, judged=evaluated_count, changes=changes)


def _iter_iterations(
    context: WorkspaceContext, device: str, draft: Policy | None = None
) -> Iterator[tuple[DeviceHistory, Iteration]]:
    DeviceHistory(context.log, device)  # Raises `NotFoundError` for an unknown device.
    for stored_entry in context.log.stream(device=device, kind=("iteration", "labels")):
        entry = Iteration.model_validate(stored_entry)
        context.progress(f"Iteration {entry.iteration}")
        yield DeviceHistory(context.log, device, entry.seq, draft), entry


def _reassess_entry(history: DeviceHistory, measurer: Measurer, entry: Iteration) -> Assessment:
    if entry.kind == "iteration":
        return assess_submission(history, measurer, Submission.from_entry(measurer.store, entry), entry.time)
    outcomes = read_outcomes(measurer.store.open(entry.evidence["labels"]), history.get_policy(entry.policy))
    relabelled = relabel_batch(history, measurer, entry.iteration, outcomes)
    return assess_relabelled_batch(history, measurer, relabelled.latest_entry, relabelled.performance)
