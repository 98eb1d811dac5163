"""The validated input of the pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from governance.errors import RefusedError
from governance.evidence.store import EvidenceStore, File
from governance.history.entries import Iteration
from governance.metrics.results import Figures
from governance.periods import Period
from governance.policy.metric_names import select_scopes


@dataclass(frozen=True)
class Submission:
    """A candidate, a batch or both, as files or as `supplied` figures."""

    # By role: candidate, training, batch.
    files: Mapping[str, File]
    supplied: Figures = field(default_factory=dict)
    version: str | None = None
    threshold: float | None = None
    period: Period | None = None
    scored_by: str | None = None
    correction: bool = False
    retest: str | None = None
    # The iterations that it superseded, if it has been recorded before.
    corrects: list[int] | None = None

    @classmethod
    def from_entry(cls, store: EvidenceStore, entry: Iteration, *, with_batch: bool = True) -> Self:
        """Return the submission of `entry`, with files from `store`, and its batch only if `with_batch`."""
        files = {
            role: store.open(evidence)
            for role, evidence in entry.evidence.items()
            if with_batch or role != "batch"
        }
        if not with_batch:
            return cls(files, select_scopes(("candidate",), entry.supplied), entry.version, entry.threshold)
        return cls(
            files,
            entry.supplied,
            entry.version,
            entry.threshold,
            entry.period,
            entry.scored_by,
            retest=entry.retest,
            corrects=entry.corrects,
        )

    @property
    def has_candidate(self) -> bool:
        """Whether it has a candidate's scores or figures."""
        return "candidate" in self.files or bool(select_scopes(("candidate",), self.supplied))

    @property
    def has_batch(self) -> bool:
        """Whether it has a batch's rows or figures."""
        return "batch" in self.files or bool(select_scopes(("field", "drift"), self.supplied))

    def validate(self) -> Self:
        """Return this submission. Refuse one that is empty, or has options that would be ignored."""
        if not self.has_candidate and not self.has_batch:
            raise RefusedError("nothing to evaluate: expected a candidate, a batch or figures, got none")
        if not self.has_candidate and (self.version or self.threshold is not None):
            raise RefusedError(
                "--version and --threshold describe a candidate, but no candidate was submitted; to "
                "specify the version that scored a batch, use --scored-by"
            )
        if "training" in self.files and "candidate" not in self.files:
            raise RefusedError(
                "training cases require a candidate's scores, but no candidate file was submitted; "
                "pass --candidate with --training"
            )
        if not self.has_batch and (self.period or self.scored_by):
            raise RefusedError("--period and --scored-by describe a batch, but no batch was submitted")
        return self
