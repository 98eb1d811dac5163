"""Models of the entries in a device's record: policies, evaluations, signed actions and reports."""

from operator import not_
from typing import Literal

from pydantic import Field

from governance.base_models import StoredModel
from governance.evidence.store import Evidence
from governance.ingest.metadata import ParseMetadata
from governance.metrics.results import Figures
from governance.metrics.summary import CaseCounts, FeatureDrift, MLcpsSummary, Summary
from governance.periods import Period, Timestamp
from governance.policy.outcomes import Alarm, Decision
from governance.policy.state import EntryRef, MissingEvidence, RuleResult, State


class Actor(StoredModel):
    """The author of an entry: an authenticated account, or else the operating-system user."""

    name: str
    authenticated: bool = False


class Entry(StoredModel):
    """The keys that the log adds to every entry."""

    format: int = 1
    seq: int
    time: Timestamp
    kind: str
    device: str | None = None
    actor: Actor
    software: str = ""
    key: str | None = None
    # Since format 2; see docs/audit-format.md.
    states_sha256: str | None = Field(None, exclude_if=not_)
    clock_time: str | None = Field(None, exclude_if=not_)
    entry_signature: str | None = Field(None, exclude_if=not_)

    # Not stored. True if the entry already existed, and is returned for a repeated request.
    repeated: bool = Field(False, exclude=True)

    @property
    def ref(self) -> EntryRef:
        """A reference to this entry."""
        return EntryRef(seq=self.seq, time=self.time)


class GoldenSet(StoredModel):
    """A registered golden set: its file, parse metadata and counts."""

    file: Evidence
    reading: ParseMetadata
    rows: int
    positives: int | None
    # Features with too few values to be monitored for drift.
    unwatched: list[str]


class Version(StoredModel):
    """A model version's results on a golden set, and the location of its scores."""

    name: str
    threshold: float | None
    # The hash of its scores and predictions on each golden set, with the current one last.
    fingerprints: list[str]
    figures: Figures
    # The scores, the hash of the golden set that they belong to, and the seq of the policy that parses them.
    scores: Evidence | None
    golden: str | None
    policy: int


class Registration(Entry):
    """The registration of a policy and its golden set."""

    kind: Literal["policy"] = "policy"
    device: str
    text: str
    sha256: str
    reason: str
    # The seq of the policy that this one changes, and the unified diff from it.
    replaces: int | None
    diff: str
    # False if it required a signature; a `policy_approval` entry then activates it.
    in_force: bool
    golden: GoldenSet | None
    # Versions scored on this golden set outside any iteration.
    versions: dict[str, Version]
    # The version that was already in use.
    version: str | None
    fingerprint: str | None
    evidence: dict[str, Evidence]
    state: State


class CandidateData(StoredModel):
    """The parse metadata and summary of a candidate's file."""

    reading: ParseMetadata
    summary: Summary
    # The hash of the scores in the golden set's order. The fingerprint also covers the predictions.
    scores_sha256: str
    # The number of declared training cases; their file's hash is under `evidence`.
    training_cases: int | None = None


class BatchData(StoredModel):
    """The parse metadata, summary and drift results of a batch's file."""

    # The seq of the policy that was active at submission, by which the file is always parsed.
    read_by: int
    reading: ParseMetadata
    summary: Summary
    threshold: float | None
    features: list[FeatureDrift]
    score_drift: FeatureDrift | None
    # The number of cases that are also in the golden set.
    golden_overlap: int
    # By subgroup; the empty key is for all cases.
    case_counts: dict[str, CaseCounts] = {}


class LabelCounts(StoredModel):
    """The parse metadata of a labels file, and the counts of its rows by effect."""

    reading: ParseMetadata
    matched: int
    new: int
    corrected: int
    # The number of rows that match no batch.
    unmatched: int


class Iteration(Entry):
    """The evaluation of one submission or, with kind `labels`, the re-evaluation of its batch."""

    kind: Literal["iteration", "labels"] = "iteration"
    device: str
    iteration: int
    version: str | None = None
    decision: Decision | None = None
    alarm: Alarm | None = None
    # The released version after this entry.
    released: str | None
    fired: list[str]
    # Reasons other than rules for which the decision is at least CLINICAL REVIEW.
    holds: list[str] = []
    capa: str | None = None

    threshold: float | None = None
    fingerprint: str | None = None
    # The baselines of the candidate: the reference, the released version, and the latest batch.
    reference: str | None = None
    predecessor: str | None = None
    latest_batch: int | None = None
    # The reason for re-evaluating an identical submission.
    retest: str | None = None

    scored_by: str | None = None
    period: Period | None = None
    corrects: list[int] = []
    # The iteration of the preceding batch, and its label coverage.
    previous_batch: int | None = None
    previous_coverage: float = 1.0
    labels: LabelCounts | None = None
    missing: MissingEvidence | None = None
    # The revision of the statistical methods that evaluated it; see `METHOD_REVISION`.
    method_revision: int = 1

    policy: int
    policy_sha256: str
    golden_sha256: str | None
    figures_sha256: str | None = None
    evidence: dict[str, Evidence]
    # The hashes of earlier files that were required but had been erased.
    lost: list[str] = []

    rules: list[RuleResult]
    figures: Figures
    # The figures supplied with the submission, unmodified.
    supplied: Figures = {}
    mlcps: MLcpsSummary | None = None
    candidate: CandidateData | None = None
    batch: BatchData | None = None
    state: State

    @property
    def coverage(self) -> float:
        """The batch's label coverage. Supplied field figures count as fully labelled."""
        if self.batch:
            return self.batch.summary.coverage
        return float(any(name.startswith("field.") for name in self.supplied))


class ComparedModel(StoredModel):
    """The results of one model in a comparison."""

    name: str
    threshold: float | None
    # Unscoped. `differences` are paired differences from the baseline, and empty for the baseline itself.
    figures: Figures
    differences: Figures
    summary: Summary


class Comparison(Entry):
    """A comparison of candidates. It makes no decision, but each counts as a use of the golden set."""

    kind: Literal["comparison"] = "comparison"
    device: str
    # The released version where there is one, else the first candidate. It is first in `models`.
    baseline: str
    models: list[ComparedModel]
    policy: int
    golden_sha256: str
    evidence: dict[str, Evidence]
    state: State


class DeploymentEntry(Entry):
    """The record that `version` went live at the time `at`."""

    kind: Literal["deployment"] = "deployment"
    device: str
    version: str
    at: Timestamp
    state: State


class Signature(StoredModel):
    """A reviewer's electronic signature on one entry."""

    name: str
    full_name: str
    time: Timestamp
    meaning: str
    reason: str
    # The entry that was signed, and the SHA-256 of its stored body.
    signed_seq: int
    signed_sha256: str
    # The signer also authored the signed entry, which the policy allowed.
    self_review: bool = False


class CapaPlan(StoredModel):
    """The plan of a corrective and preventive action."""

    cause: str = ""
    action: str = ""
    owner: str = ""
    due: Timestamp | None = None
    reportability: str = ""
    effectiveness: str = ""


class SignedActionEntry(Entry):
    """An action that a reviewer signed. `registry.SIGNED_ACTION_KINDS` lists its kinds."""

    device: str
    signature: Signature
    version: str | None = None
    iteration: int | None = None
    fingerprint: str | None = None
    capa: str | None = None
    plan: CapaPlan | None = None
    # An acceptance re-evaluates the candidate. Closing conditions lists the rules that set them.
    rules: list[RuleResult] = []
    conditions: list[str] = []
    # The seqs of the alarms that the signer was shown, or acknowledged.
    alarms: list[int] = []
    # The versions that a rollback withdrew.
    withdrawn: list[str] = []
    state: State


class Withdrawal(Entry):
    """One version that a rollback withdrew. It indexes the fingerprint, to detect a resubmission."""

    kind: Literal["withdrawal"] = "withdrawal"
    device: str
    version: str
    fingerprint: str
    rollback: int


ReportType = Literal["decision", "psur", "pccp", "comparison"]


class DossierEntry(Entry):
    """The recorded text of a device's dossier."""

    kind: Literal["dossier"] = "dossier"
    device: str
    text: str
    sha256: str
    reason: str
    # The seq of the dossier that this one changes, and the unified diff from it.
    replaces: int | None
    diff: str


class Subject(StoredModel):
    """The subject of a report. Reissues of a report have the same subject."""

    type: ReportType
    iteration: int | None = None
    # Only the label: an entry with a period's start and end is a batch.
    period: str | None = None
    comparison: int | None = None


class Report(Entry, Subject):
    """An issued report. The evidence store keeps a copy of it."""

    kind: Literal["report"] = "report"
    device: str
    file: str
    sha256: str
    # A report is a draft while anything that the manufacturer must supply is missing.
    draft: bool
    missing: list[str]
    # It is based on entries 0 to `log_size` − 1, whose tree has this root.
    log_size: int
    log_root: str
    evidence: dict[str, Evidence]


class Issue(StoredModel):
    """The log's record of the file with the hash `sha256`. It is true if the file is an issued report."""

    sha256: str
    report: Report | None = None
    approvals: list[Signature] = []
    # The seqs of later reports with the same subject.
    later: list[int] = []

    def __bool__(self) -> bool:
        return self.report is not None
