"""The pipeline from a submission to its entry: summarise, compare, pool, apply rules, transition.

The `assess_*` functions run the first four steps, which need no write lock. `build_iteration` adds the log
header and the state transition. Evaluations, late labels, reviews, replay and backtests all use them.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from governance.evaluation.assessment import (
    Assessment,
    ComparedCandidate,
    MeasuredBatch,
    MeasuredCandidate,
    PooledBatch,
)
from governance.evaluation.batch_history import load_window
from governance.evaluation.comparisons import compare_batch, compare_candidate, load_golden_figures
from governance.evaluation.measurement import Measurer
from governance.evaluation.review_holds import compute_uses_per_case, find_review_reasons
from governance.evaluation.submission import Submission
from governance.evaluation.summaries import summarize_batch, summarize_candidate, summarize_relabelled_batch
from governance.evaluation.transition import compute_next_state
from governance.evaluation.verdict import apply_policy
from governance.evidence.store import Evidence
from governance.history.entries import Actor, Iteration, LabelCounts
from governance.history.repository import DeviceHistory
from governance.metrics.mlcps import summarize_mlcps
from governance.metrics.performance import Performance
from governance.metrics.results import Figure, Figures, strip_merged_suffixes
from governance.policy.metric_names import BATCH_SCOPES, select_scopes, strip_scope
from governance.policy.outcomes import Alarm, Decision, RuleState
from governance.policy.pooling.batch_evidence import assess_window
from governance.policy.state import EntryRef

# Increment when a corrected method changes past results; `replay` then lists those separately.
METHOD_REVISION = 2


def assess_submission(
    history: DeviceHistory,
    measurer: Measurer,
    submission: Submission,
    now: datetime,
    *,
    counts_as_use: bool = True,
) -> Assessment:
    """Return the figures, rule results, decision and alarm of `submission` at the time `now`.

    Measure it with `measurer` and compare it with `history`. Pass `counts_as_use=False` to reassess a
    recorded candidate without counting a use of the golden set.
    """
    use_count = history.state.golden_uses + int(counts_as_use and submission.has_candidate)
    figures = {"golden.uses": _create_count_figure(use_count)}
    measured_candidate = candidate = batch = None
    with measurer.prefetch_input_drift(history, submission.files.get("batch")):
        if submission.has_candidate:
            measured_candidate = summarize_candidate(history, measurer, submission)
            candidate = _compare_candidate(history, measurer, measured_candidate, use_count)
            figures = candidate.figures
        if submission.has_batch:
            measured_batch = summarize_batch(history, measurer, submission, measured_candidate, now)
            batch = _compare_and_pool_batch(history, measurer, measured_batch)
            figures = figures | batch.figures
    verdict = apply_policy(history, measurer, figures, candidate, batch, now)
    return Assessment(
        kind="iteration",
        iteration=history.state.iterations,
        candidate=candidate,
        batch=batch,
        verdict=verdict,
        supplied=submission.supplied,
        retest_reason=submission.retest,
        erased_hashes=sorted(measurer.erased_hashes),
    )


def assess_relabelled_batch(
    history: DeviceHistory, measurer: Measurer, latest_entry: Iteration, performance: Performance
) -> Assessment:
    """Assess the batch of `latest_entry` against `history`, with the relabelled `performance`.

    `measurer` measures the baseline version. The entry's candidate is omitted.
    """
    measured_batch = summarize_relabelled_batch(history, latest_entry, performance)
    batch = _compare_and_pool_batch(history, measurer, measured_batch)
    figures = {"golden.uses": _create_count_figure(history.state.golden_uses)} | batch.figures
    verdict = apply_policy(history, measurer, figures, None, batch, latest_entry.time)
    return Assessment(
        kind="labels",
        iteration=latest_entry.iteration,
        candidate=None,
        batch=batch,
        verdict=verdict,
        supplied=select_scopes(BATCH_SCOPES, latest_entry.supplied),
        retest_reason=None,
        erased_hashes=sorted(measurer.erased_hashes),
    )


def assess_recorded_figures(history: DeviceHistory, measurer: Measurer, entry: Iteration) -> Assessment:
    """Apply the policy of `history` to the figures of `entry`, for when its evidence has been erased.

    `measurer` loads the stored scores of the versions in `history`.
    """
    recorded = Assessment.from_entry(entry)
    verdict = apply_policy(history, measurer, entry.figures, recorded.candidate, recorded.batch, entry.time)
    return replace(recorded, verdict=verdict)


def build_iteration(
    history: DeviceHistory,
    assessment: Assessment,
    *,
    seq: int,
    time: datetime,
    actor: Actor,
    evidence: Mapping[str, Evidence],
    key: str | None = None,
    figures_sha256: str | None = None,
    labels: LabelCounts | None = None,
) -> Iteration:
    """Return the entry that records `assessment` at `seq` and `time`, with the next state of `history`.

    `actor`, `evidence`, `key`, `figures_sha256` and `labels` are stored in the fields of the same names.
    """
    state = compute_next_state(history, assessment, EntryRef(seq=seq, time=time))
    candidate = assessment.candidate
    batch = assessment.batch
    verdict = assessment.verdict
    golden_set = history.registration.golden
    belongs_to_capa = verdict.alarm is Alarm.ALARM or verdict.decision is Decision.REJECT
    return Iteration(
        # The header and the inputs.
        seq=seq,
        time=time,
        actor=actor,
        key=key,
        kind=assessment.kind,
        device=history.device,
        iteration=assessment.iteration,
        evidence=dict(evidence),
        figures_sha256=figures_sha256,
        labels=labels,
        supplied=assessment.supplied,
        retest=assessment.retest_reason,
        lost=assessment.erased_hashes,
        policy=history.state.policy,
        policy_sha256=history.registration.sha256,
        golden_sha256=golden_set.file.sha256 if golden_set else None,
        mlcps=summarize_mlcps(history.policy.settings),
        method_revision=METHOD_REVISION,
        # The candidate.
        version=candidate.measured.version_name if candidate else None,
        threshold=candidate.measured.threshold if candidate else None,
        fingerprint=candidate.measured.fingerprint if candidate else None,
        candidate=candidate.measured.data if candidate else None,
        reference=candidate.reference if candidate else None,
        predecessor=candidate.predecessor if candidate else None,
        # The batch.
        period=batch.measured.period if batch else None,
        corrects=batch.measured.corrects if batch else [],
        scored_by=batch.measured.scored_by if batch else None,
        batch=batch.measured.data if batch else None,
        previous_batch=batch.previous_batch if batch else None,
        previous_coverage=batch.previous_coverage if batch else 1.0,
        missing=batch.missing if batch else None,
        # The verdict.
        figures=verdict.figures,
        rules=verdict.rule_results,
        fired=[result.id for result in verdict.rule_results if result.state is RuleState.FIRED],
        decision=verdict.decision,
        holds=verdict.review_reasons,
        alarm=verdict.alarm,
        latest_batch=verdict.latest_batch,
        # The state transition.
        state=state,
        released=state.released_version,
        capa=state.capa.id if state.capa and belongs_to_capa else None,
    )


def _compare_candidate(
    history: DeviceHistory, measurer: Measurer, candidate: MeasuredCandidate, use_count: int
) -> ComparedCandidate:
    performance = candidate.scored.performance if candidate.scored else None
    differences = compare_candidate(
        history, measurer, strip_scope("candidate", candidate.figures), performance
    )
    golden_figures: Figures = {"golden.uses": _create_count_figure(use_count)}
    if candidate.training_overlap is not None:
        golden_figures["golden.overlap"] = _create_count_figure(candidate.training_overlap)
    golden_figures["golden.uses_per_case"] = compute_uses_per_case(
        history, candidate.version_name, use_count, performance
    )
    return ComparedCandidate(
        measured=candidate,
        figures=candidate.figures | differences | golden_figures,
        reference="the policy's reference" if history.policy.reference else history.state.reference,
        predecessor=history.state.released_version,
        review_reasons=find_review_reasons(history, measurer, candidate),
    )


def _compare_and_pool_batch(history: DeviceHistory, measurer: Measurer, batch: MeasuredBatch) -> PooledBatch:
    version = batch.scoring_version
    golden_figures = None
    if version:
        golden_figures = strip_merged_suffixes(load_golden_figures(history, measurer, version))
    differences, previous = compare_batch(history, batch, golden_figures)
    evidence = assess_window(load_window(history, batch, golden_figures or {}))
    return PooledBatch(
        measured=batch,
        figures=batch.figures | differences | (evidence.decay_figures if version else {}),
        previous_batch=previous.iteration if previous else None,
        previous_coverage=previous.coverage if previous else 1.0,
        missing=evidence.missing,
        pooled=evidence.pooled,
    )


def _create_count_figure(count: int) -> Figure:
    return Figure(value=count, low=count, high=count)
