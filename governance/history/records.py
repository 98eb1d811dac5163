"""Typed projections of entries. A record's fields declare the only paths that the database reads."""

from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Unpack

from pydantic import AliasPath, Field, SkipValidation

from governance.audit.queries import Filters, LogReader
from governance.base_models import StoredModel
from governance.evidence.store import Evidence
from governance.history.entries import CapaPlan, Signature
from governance.metrics.results import Figure, Figures
from governance.metrics.summary import CaseCounts
from governance.periods import Period, Timestamp
from governance.policy.outcomes import Alarm, Decision
from governance.policy.state import Deployment, RuleResult, State

type KeyPath = tuple[str, ...]

_REJECTIONS_BY_KIND = {"decline": "declined", "withdrawal": "rolled back"}
REJECTION_KINDS = tuple(_REJECTIONS_BY_KIND)


def read_path(*keys: str, default: Any = None) -> Any:
    """Declare a record field that holds the entry's value at the nested `keys`, or else `default`."""
    return Field(default=default, validation_alias=AliasPath(*keys))


class Record(StoredModel):
    """The base class of projections. By itself, it reads only an entry's `seq`."""

    seq: int


@cache
def list_key_paths(record_type: type[Record]) -> tuple[KeyPath, ...]:
    """Return the paths in an entry that the fields of `record_type` read."""
    aliases = {name: field.validation_alias for name, field in record_type.model_fields.items()}
    return tuple(
        tuple(map(str, alias.path)) if isinstance(alias, AliasPath) else (name,)
        for name, alias in aliases.items()
        if name != "seq"
    )


def stream_records[R: Record](
    reader: LogReader, record_type: type[R], **filters: Unpack[Filters]
) -> Iterator[R]:
    """Yield the entries in `reader` that match `filters` as `record_type`, oldest first, for any device."""
    return map(record_type.model_validate, reader.stream(pick=list_key_paths(record_type), **filters))


def find_last_record[R: Record](
    reader: LogReader, record_type: type[R], **filters: Unpack[Filters]
) -> R | None:
    """Return the last entry in `reader` that matches `filters` as `record_type`, for any device, or None."""
    entry = reader.find_last(pick=list_key_paths(record_type), **filters)
    return None if entry is None else record_type.model_validate(entry)


class TimeRecord(Record):
    """The time and idempotency key of an entry."""

    time: Timestamp
    key: str | None = None


class StateRecord(Record):
    """The device's state after an entry, if the entry stores one."""

    state: State | None = None


class VersionRecord(Record):
    """What an entry did to a version."""

    kind: str
    time: Timestamp
    version: str | None = None
    decision: Decision | None = None

    @property
    def rejection(self) -> str | None:
        """The word "rejected", "declined" or "rolled back", or None if the entry is none of these."""
        return "rejected" if self.decision is Decision.REJECT else _REJECTIONS_BY_KIND.get(self.kind)


class DeploymentRecord(Record):
    """The live deployment after an entry and, for a `deployment` entry, its own `version` and time `at`."""

    version: str | None = None
    at: Timestamp | None = None
    live_deployment: Deployment | None = read_path("state", "deployed")


class SignatureRecord(Record):
    """The signature of a signed action."""

    signature: Signature


class CapaPlanRecord(Record):
    """The CAPA plan that a signed action stores, if any."""

    plan: CapaPlan | None = None


class EvidenceRecord(Record):
    """The evidence files of an entry, by role."""

    evidence: dict[str, Evidence] = {}


class EvidenceOriginRecord(EvidenceRecord):
    """The evidence files of an entry, with the policy and the golden set that they were submitted under."""

    kind: str
    device: str | None
    policy: int | None = None
    golden_sha256: str | None = None
    # The golden set of a `policy` entry.
    golden_file: Evidence | None = read_path("golden", "file")


class TrainingOverlapRecord(Record):
    """The count of golden cases that a candidate was trained on, and the hash of its scores."""

    scores_sha256: str | None = read_path("candidate", "scores_sha256")
    overlap_count: float | None = read_path("figures", "golden.overlap", "value")


class FiguresRecord(Record):
    """An iteration with the figures that a query requested."""

    iteration: int
    time: Timestamp
    version: str | None = None
    scored_by: str | None = None
    period: Period | None = None
    decision: Decision | None = None
    alarm: Alarm | None = None
    figures: Figures = {}


class BatchRecord(Record):
    """The identity of a batch. `seq` and `time` are those of its latest evaluation."""

    iteration: int
    time: Timestamp
    period: Period
    scored_by: str | None = None


class AlarmRecord(BatchRecord):
    """A batch with its rule results."""

    rules: list[RuleResult]


class BatchFileRecord(BatchRecord):
    """A batch with its evidence file, which is None for supplied figures."""

    file: Evidence | None = read_path("evidence", "batch")


class BatchSizeRecord(BatchRecord):
    """A batch with its size and label coverage. Supplied figures have no size and count as fully labelled."""

    row_count: int | None = read_path("batch", "summary", "rows")
    patient_count: int | None = read_path("batch", "summary", "patients")
    label_coverage: float = read_path("batch", "summary", "coverage", default=1.0)


class BatchMetricsRecord(BatchSizeRecord):
    """A batch with what pooled rules need."""

    case_counts: dict[str, CaseCounts] = read_path("batch", "case_counts", default={})
    # A batch has hundreds of figures, so `parse_figures` validates only those that are needed.
    figures: Annotated[dict[str, Any], SkipValidation]

    def parse_figures(self, prefixes: tuple[str, ...]) -> Figures:
        """Return the figures whose scoped name starts with one of `prefixes`."""
        return {
            name: Figure.model_validate(figure)
            for name, figure in self.figures.items()
            if name.startswith(prefixes)
        }
