"""Reasons for review that come from the history of a version, or of its scores under any name."""

import math
from operator import attrgetter

import numpy as np

from governance.evaluation.assessment import MeasuredCandidate
from governance.evaluation.measurement import Measurer, ScoredCandidate, compute_fingerprint
from governance.history.entries import Version
from governance.history.records import REJECTION_KINDS, BatchRecord, TrainingOverlapRecord, VersionRecord
from governance.history.repository import DeviceHistory
from governance.metrics.dataset import Floats
from governance.metrics.performance import Performance
from governance.metrics.results import Figure
from governance.policy.outcomes import Alarm, Decision
from governance.policy.schema import Rule

# Part of every policy.
TRAINING_OVERLAP_RULE = Rule(
    id="training-overlap",
    when="golden.overlap > 0",
    then="REJECT",
    rationale="A model that was trained on golden cases cannot be tested on them.",
)
# Scores that agree within this fraction of their range are one model, exported with other rounding.
SCORE_TOLERANCE = 1e-3
# The tolerance for scores that also rank the cases identically, as probabilities rounded to 2 decimals do.
ROUNDING_TOLERANCE = 1e-2
# With fewer cases outside the most frequent score, two rankings can agree by chance.
MIN_RANKED_CASES = 30
# Relative difference in a recorded metric above which two versions' scores are not worth comparing.
METRIC_TOLERANCE = 0.03


def find_review_reasons(
    history: DeviceHistory, measurer: Measurer, candidate: MeasuredCandidate
) -> list[str]:
    """Return the reasons in `history`, besides rules and alarms, for which `candidate` needs a review.

    `measurer` loads the scores of rejected versions.
    """
    scored = candidate.scored
    capa = history.state.capa
    reasons = []
    if capa and capa.frozen:
        reasons.append(
            f"A candidate was rejected while an alarm was open; releases need review until {capa.id} closes."
        )
    subject = "results"
    records = history.find_records(VersionRecord, fingerprint=candidate.fingerprint)
    rejections = [record for record in records if record.rejection]
    # Rejecting the released scores at another threshold does not count against the released version.
    if not rejections and scored and not _is_cleared(history, candidate.version_name):
        subject = "scores"
        rejections = _find_rejections_with_same_scores(history, measurer, scored)
    if rejections:
        latest = rejections[-1]
        reasons.append(
            f"The same {subject} were {latest.rejection} as {latest.version} (entry {latest.seq})."
        )
    return reasons


def find_alarm_review_reasons(
    history: DeviceHistory, measurer: Measurer, candidate: MeasuredCandidate, alarmed_version: str | None
) -> list[str]:
    """Return a review reason if `candidate` has the scores of a version with an alarm in `history`.

    An alarm counts until its CAPA closes. `alarmed_version` raises one in this same submission. `measurer`
    loads the versions' scores.
    """
    scored = candidate.scored
    if scored is None or candidate.version_name == history.state.released_version:
        return []
    capa = history.state.capa
    alarms = history.find_records(BatchRecord, alarm=Alarm.ALARM, after=capa.seq - 1) if capa else []
    names = {alarm.scored_by for alarm in alarms} | {alarmed_version}
    for name in sorted(filter(None, names)):
        if (version := history.find_version(name)) and _has_same_scores(history, measurer, scored, version):
            return [f"These are the scores of {name}, which has raised an alarm whose CAPA is not closed."]
    return []


def compute_uses_per_case(
    history: DeviceHistory, version_name: str, use_count: int, performance: Performance | None
) -> Figure:
    """Return `golden.uses_per_case`: `use_count` over the patients in the golden set's smallest class.

    It does not apply without a measured `performance`, or if `history` has a release of `version_name`.
    """
    if performance is None:
        return Figure(reason="the device has no golden set", applicable=False)
    if _is_cleared(history, version_name):
        return Figure(reason="this version has already been released", applicable=False)
    cases = performance.cases
    if performance.settings.task_spec.is_classifier:
        masks = [cases.label == index for index in range(len(performance.settings.classes) or 2)]
    else:
        masks = [np.ones(len(cases.label), dtype=bool)]
    case_count = min(
        np.count_nonzero(mask if cases.patient is None else np.bincount(cases.patient[mask]))
        for mask in masks
    )
    ratio = use_count / max(int(case_count), 1)
    return Figure(value=ratio, low=ratio, high=ratio)


def find_recorded_overlap(history: DeviceHistory, scores_sha256: str) -> int:
    """Return how many golden cases `history` records as training cases of the scores `scores_sha256`.

    The overlap holds at any threshold, whether or not the training cases are declared again.
    """
    for record in history.find_records(TrainingOverlapRecord, rule=TRAINING_OVERLAP_RULE.id):
        if record.scores_sha256 == scores_sha256 and record.overlap_count is not None:
            return int(record.overlap_count)
    return 0


def _is_cleared(history: DeviceHistory, version_name: str) -> bool:
    version = history.find_version(version_name)
    return version is not None and history.is_cleared(version)


def _find_rejections_with_same_scores(
    history: DeviceHistory, measurer: Measurer, scored: ScoredCandidate
) -> list[VersionRecord]:
    records = history.find_records(VersionRecord, decision=Decision.REJECT)
    records += history.find_records(VersionRecord, kind=REJECTION_KINDS)
    latest_by_version = {str(record.version): record for record in sorted(records, key=attrgetter("seq"))}
    return [
        record
        for name, record in latest_by_version.items()
        if _has_same_scores(history, measurer, scored, history.get_version(name))
    ]


def _has_same_scores(
    history: DeviceHistory, measurer: Measurer, scored: ScoredCandidate, version: Version
) -> bool:
    """Return whether `scored` has the scores of `version`, whatever the two thresholds are."""
    performance = scored.performance
    golden_set = history.registration.golden
    scores = performance.cases.score
    if golden_set and version.golden == golden_set.file.sha256:
        # The hash still matches after the version's file is erased.
        fingerprint = compute_fingerprint(
            scored.scores_sha256, scores, version.threshold, performance.settings
        )
        if fingerprint in version.fingerprints:
            return True
        if not _has_similar_metric(performance, version):
            return False
    # A new golden set changes every fingerprint, so the scores are compared on the cases in both.
    if not (shared_scores := measurer.load_shared_scores(history, version)):
        return False
    row_indices, version_scores = shared_scores
    if len(row_indices) < history.policy.evidence.min_cases or scores.shape[1:] != version_scores.shape[1:]:
        return False
    score_range = np.nanmax(scores, axis=0) - np.nanmin(scores, axis=0)
    scores = scores[row_indices]
    if np.allclose(scores, version_scores, 0, SCORE_TOLERANCE * score_range, equal_nan=True):
        return True
    # A monotone transform only moves a binary model's threshold, but changes other tasks' predictions.
    if not performance.settings.task_spec.requires_threshold and not np.allclose(
        scores, version_scores, 0, ROUNDING_TOLERANCE * score_range, equal_nan=True
    ):
        return False
    return all(map(_has_same_ranking, np.atleast_2d(scores.T), np.atleast_2d(version_scores.T), strict=True))


def _has_same_ranking(scores: Floats, other_scores: Floats) -> bool:
    """Return whether no two cases are in opposite order. Ties, which rounding adds, contradict nothing."""
    is_scored = np.isfinite(scores) & np.isfinite(other_scores)
    scores = scores[is_scored]
    other_scores = other_scores[is_scored]
    if (np.diff(other_scores[np.lexsort((other_scores, scores))]) < 0).any():
        return False
    return all(
        len(column) - np.unique_counts(column).counts.max(initial=0) >= MIN_RANKED_CASES
        for column in (scores, other_scores)
    )


def _has_similar_metric(performance: Performance, version: Version) -> bool:
    """Compare one threshold-free metric, so that the files of unrelated versions are not read."""
    name = "roc_auc" if "roc_auc" in performance.metrics else next(iter(performance.metrics))
    value = performance.figures[name].value
    recorded = version.figures.get(name, Figure()).value
    return value is None or recorded is None or math.isclose(value, recorded, rel_tol=METRIC_TOLERANCE)
