"""The typed result of each pipeline step. `from_entry` reads a result back from a stored entry."""

from dataclasses import dataclass
from typing import Literal, Self

from governance.evaluation.measurement import ScoredCandidate
from governance.history.entries import BatchData, CandidateData, Iteration, Version
from governance.metrics.results import Figures
from governance.periods import Period
from governance.policy.metric_names import BATCH_SCOPES, CANDIDATE_SCOPES, select_scopes
from governance.policy.outcomes import Alarm, Decision
from governance.policy.state import MissingEvidence, PooledEvidence, RuleResult


@dataclass(frozen=True, kw_only=True)
class MeasuredCandidate:
    """A candidate's own results on the golden set."""

    version_name: str
    threshold: float | None
    fingerprint: str
    # The `candidate` scope.
    figures: Figures
    # None if only figures were supplied.
    data: CandidateData | None
    # None also when read from an entry.
    scored: ScoredCandidate | None = None
    # The number of golden cases that it was trained on, if known.
    training_overlap: int | None = None


@dataclass(frozen=True, kw_only=True)
class ComparedCandidate:
    """A candidate, compared with the reference, the released version and earlier rejections."""

    measured: MeasuredCandidate
    # `CANDIDATE_SCOPES` and `golden`.
    figures: Figures
    reference: str | None
    predecessor: str | None
    review_reasons: list[str]

    @classmethod
    def from_entry(cls, entry: Iteration) -> Self | None:
        """Return the candidate that `entry` recorded, or None if it has none."""
        if not entry.version:
            return None
        measured = MeasuredCandidate(
            version_name=entry.version,
            threshold=entry.threshold,
            fingerprint=str(entry.fingerprint),
            figures=select_scopes(("candidate",), entry.figures),
            data=entry.candidate,
        )
        return cls(
            measured=measured,
            figures=select_scopes((*CANDIDATE_SCOPES, "golden"), entry.figures),
            reference=entry.reference,
            predecessor=entry.predecessor,
            review_reasons=entry.holds,
        )


@dataclass(frozen=True, kw_only=True)
class MeasuredBatch:
    """A batch's own results, with its period and the version that scored it."""

    iteration: int
    period: Period
    # The iterations whose batches it supersedes.
    corrects: list[int]
    scored_by: str | None
    # The `field`, `drift` and `estimated` scopes.
    figures: Figures
    # The proportion of cases with a score and a label.
    coverage: float
    # None if only figures were supplied.
    data: BatchData | None
    # The version that `scored_by` names. None when read from an entry.
    scoring_version: Version | None = None


@dataclass(frozen=True, kw_only=True)
class PooledBatch:
    """A batch, compared with the golden set and the previous batch, and pooled with earlier batches."""

    measured: MeasuredBatch
    # `BATCH_SCOPES`.
    figures: Figures
    previous_batch: int | None
    previous_coverage: float
    missing: MissingEvidence
    # By rule id.
    pooled: dict[str, PooledEvidence]

    @classmethod
    def from_entry(cls, entry: Iteration) -> Self | None:
        """Return the batch that `entry` recorded, or None if it has none."""
        if not entry.period:
            return None
        measured = MeasuredBatch(
            iteration=entry.iteration,
            period=entry.period,
            corrects=entry.corrects,
            scored_by=entry.scored_by,
            figures=select_scopes(("field", "drift", "estimated"), entry.figures),
            coverage=entry.coverage,
            data=entry.batch,
        )
        return cls(
            measured=measured,
            figures=select_scopes(BATCH_SCOPES, entry.figures),
            previous_batch=entry.previous_batch,
            previous_coverage=entry.previous_coverage,
            missing=entry.missing or MissingEvidence(),
            pooled={rule.id: rule.pooled for rule in entry.rules if rule.pooled},
        )


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of applying the policy's rules."""

    rule_results: list[RuleResult]
    decision: Decision | None
    # Reasons besides rules for which `decision` is at least CLINICAL REVIEW.
    review_reasons: list[str]
    alarm: Alarm | None
    # The iteration of a later batch that the decision rules were also applied to.
    latest_batch: int | None
    # All figures to record: the submission's own, and any that the rules took from `latest_batch`.
    figures: Figures


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The content of an `Iteration` without its log header and its state transition."""

    kind: Literal["iteration", "labels"]
    iteration: int
    candidate: ComparedCandidate | None
    batch: PooledBatch | None
    verdict: Verdict
    supplied: Figures
    retest_reason: str | None
    # The hashes of earlier evidence files that were needed and had been erased.
    erased_hashes: list[str]

    @classmethod
    def from_entry(cls, entry: Iteration) -> Self:
        """Return the assessment that `entry` recorded, without recomputing any of it."""
        verdict = Verdict(
            rule_results=entry.rules,
            decision=entry.decision,
            review_reasons=entry.holds,
            alarm=entry.alarm,
            latest_batch=entry.latest_batch,
            figures=entry.figures,
        )
        return cls(
            kind=entry.kind,
            iteration=entry.iteration,
            candidate=ComparedCandidate.from_entry(entry),
            batch=PooledBatch.from_entry(entry),
            verdict=verdict,
            supplied=entry.supplied,
            retest_reason=entry.retest,
            erased_hashes=entry.lost,
        )
