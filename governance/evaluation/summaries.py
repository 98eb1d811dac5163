"""The pipeline's first step: measure a candidate or a batch, and merge the figures supplied with it."""

from copy import replace
from datetime import datetime

from governance.errors import RefusedError
from governance.evaluation.assessment import MeasuredBatch, MeasuredCandidate
from governance.evaluation.feed import compute_volume_figures
from governance.evaluation.measurement import Measurer, require_threshold
from governance.evaluation.periods import attribute_batch
from governance.evaluation.review_holds import find_recorded_overlap
from governance.evaluation.submission import Submission
from governance.hashing import hash_values
from governance.history.entries import BatchData, CandidateData, Iteration, Version
from governance.history.repository import DeviceHistory
from governance.ingest.batch import Batch
from governance.metrics.performance import Performance
from governance.metrics.redaction import redact_batch
from governance.metrics.results import Figures
from governance.policy.metric_names import select_scopes, strip_scope
from governance.policy.supplied_metrics import merge_supplied_figures


def summarize_candidate(
    history: DeviceHistory, measurer: Measurer, submission: Submission
) -> MeasuredCandidate:
    """Measure the candidate of `submission` with `measurer`, on the golden set of `history`.

    Without a candidate file, use the supplied figures alone.
    """
    policy = history.policy
    threshold = policy.device.threshold if submission.threshold is None else submission.threshold
    if not (scores_file := submission.files.get("candidate")):
        return _summarize_supplied_candidate(history, submission, threshold)

    golden = measurer.load_golden_set(history)
    threshold = require_threshold(policy, threshold)
    scored = measurer.measure_candidate(golden, policy, scores_file, threshold)
    training_case_count = overlap_count = None
    if training_file := submission.files.get("training"):
        training_case_count, overlap_count = measurer.count_training_overlap(golden, training_file)
    if not overlap_count and (recorded_count := find_recorded_overlap(history, scored.scores_sha256)):
        overlap_count = recorded_count
    return MeasuredCandidate(
        version_name=submission.version or _derive_version_name(scored.fingerprint),
        threshold=threshold,
        fingerprint=scored.fingerprint,
        figures=merge_supplied_figures("candidate", scored.performance.figures, submission.supplied, policy),
        data=CandidateData(
            reading=scored.reading,
            summary=scored.performance.summary,
            scores_sha256=scored.scores_sha256,
            training_cases=training_case_count,
        ),
        scored=scored,
        training_overlap=overlap_count,
    )


def summarize_batch(
    history: DeviceHistory,
    measurer: Measurer,
    submission: Submission,
    candidate: MeasuredCandidate | None,
    now: datetime,
) -> MeasuredBatch:
    """Measure the batch of `submission` with `measurer`, under the policy of `history`.

    `candidate` may be the version that scored it. `now` is its default date.
    """
    batch_file = submission.files.get("batch")
    batch = measurer.load_batch(measurer.load_golden_set(history), batch_file) if batch_file else None
    attribution = attribute_batch(history, submission, batch.time_range if batch else None, now)
    version = _find_scoring_version(history, attribution.scored_by, candidate)
    field_figures: Figures = {}
    drift_figures = select_scopes(("drift",), submission.supplied)
    data = None
    if batch:
        field_figures, drift_figures, data = _measure_batch(history, measurer, batch, version)
        drift_figures |= compute_volume_figures(history, attribution, data.summary)
    field_figures = merge_supplied_figures("field", field_figures, submission.supplied, history.policy)
    # Supplied `field` figures count as fully labelled.
    supplied_coverage = float(bool(select_scopes(("field",), submission.supplied)))
    return MeasuredBatch(
        iteration=history.state.iterations,
        period=attribution.period,
        corrects=attribution.corrects,
        scored_by=attribution.scored_by,
        figures=field_figures | drift_figures,
        coverage=data.summary.coverage if data else supplied_coverage,
        data=data,
        scoring_version=version,
    )


def summarize_relabelled_batch(
    history: DeviceHistory, entry: Iteration, performance: Performance
) -> MeasuredBatch:
    """Return the batch of `entry` with the `field` figures of `performance`, and its drift unchanged.

    `history` supplies the policy and the scoring version.
    """
    assert entry.batch and entry.period
    results = redact_batch(performance)
    field_figures = merge_supplied_figures("field", results.figures, entry.supplied, history.policy)
    return MeasuredBatch(
        iteration=entry.iteration,
        period=entry.period,
        corrects=[],
        scored_by=entry.scored_by,
        figures=field_figures | select_scopes(("drift", "estimated"), entry.figures),
        coverage=results.summary.coverage,
        data=replace(entry.batch, summary=results.summary, case_counts=results.case_counts),
        scoring_version=_find_scoring_version(history, entry.scored_by, None),
    )


def _summarize_supplied_candidate(
    history: DeviceHistory, submission: Submission, threshold: float | None
) -> MeasuredCandidate:
    if history.registration.golden:
        raise RefusedError(
            f"device {history.device} has a golden set, so a candidate requires per-case scores, but "
            "only figures were supplied: add --candidate"
        )
    values = {name: figure.value for name, figure in strip_scope("candidate", submission.supplied).items()}
    fingerprint = hash_values(values, threshold)
    return MeasuredCandidate(
        version_name=submission.version or _derive_version_name(fingerprint),
        threshold=threshold,
        fingerprint=fingerprint,
        figures=merge_supplied_figures("candidate", {}, submission.supplied, history.policy),
        data=None,
    )


def _derive_version_name(fingerprint: str) -> str:
    return f"v-{fingerprint[:8]}"


def _find_scoring_version(
    history: DeviceHistory, scored_by: str | None, candidate: MeasuredCandidate | None
) -> Version | None:
    if not scored_by:
        return None
    if not candidate or candidate.version_name != scored_by or history.find_version(scored_by):
        return history.get_version(scored_by)
    # A candidate that has run in shadow mode can be submitted with its own batch. It is not stored yet.
    golden_set = history.registration.golden
    return Version(
        name=scored_by,
        threshold=candidate.threshold,
        fingerprints=[candidate.fingerprint],
        figures=strip_scope("candidate", candidate.figures),
        scores=None,
        golden=golden_set.file.sha256 if golden_set else None,
        policy=history.state.policy,
    )


def _measure_batch(
    history: DeviceHistory, measurer: Measurer, batch: Batch, version: Version | None
) -> tuple[Figures, Figures, BatchData]:
    """Return the unscoped `field` figures of `batch`, its `drift` and `estimated` figures, and its data."""
    policy = history.policy
    if version is None and policy.task_spec.requires_threshold:
        raise RefusedError(
            "cannot infer scored_by: no version has been released; specify the version that scored "
            "this batch with --scored-by"
        )
    golden = measurer.load_golden_set(history)
    threshold = version.threshold if version else None
    performance = measurer.measure_batch(policy, batch, require_threshold(policy, threshold))
    golden_performance = measurer.measure_version(history, version) if version else None
    score_figures, score_drift = measurer.compare_scores_with_golden(batch, golden_performance)
    results = redact_batch(performance)
    overlap_count = golden.count_overlap(batch.ids, batch.patients)
    input_figures, features = measurer.measure_input_drift(golden, policy, batch)
    drift_figures = input_figures | score_figures
    if results.withheld:
        drift_figures = dict.fromkeys(drift_figures, results.withheld)
        features = []
        score_drift = None
    data = BatchData(
        read_by=history.state.policy,
        reading=batch.metadata,
        summary=results.summary,
        case_counts=results.case_counts,
        threshold=threshold,
        features=features,
        score_drift=score_drift,
        golden_overlap=overlap_count,
    )
    return results.figures, drift_figures, data
