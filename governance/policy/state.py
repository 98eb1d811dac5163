"""The stored results of evaluation: each rule's result, and the device's state."""

from operator import not_
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import Field

from governance.base_models import StoredModel
from governance.metrics.results import Figure
from governance.periods import Timestamp
from governance.policy.outcomes import Alarm, Decision, RuleState


class PooledEvidence(StoredModel):
    """The evidence that a sequential or `decay` rule pooled across batches."""

    # The pooled figure. For `.worst`, that of the deciding subgroup.
    figure: Figure
    # The number of pooled batches, and their first and last date.
    batch_count: int
    window: str | None
    # The test statistic for a loss, scaled so that 1 is the alarm threshold.
    # None if the latest batch cannot be evaluated.
    signal: float | None
    # The rule's part of the policy's yearly false-alarm probability.
    false_alarm_budget: float
    # The reason why the rule cannot pass, if any.
    insufficiency: str | None = None
    # Subgroups that have accumulated too few cases.
    not_yet_judged: list[str] = []


class MissingEvidence(StoredModel):
    """The effect of a batch's missing scores, labels and subgroup values on its rules."""

    # By subgroup, why it cannot be evaluated: it lacks labels, or its cases lack the column's value.
    unlabelled_groups: dict[str, str] = {}
    unassigned_groups: dict[str, str] = {}
    # By unscoped figure name, its value with the missing scores and labels counted unfavourably.
    imputed: dict[str, float] = {}

    def get_unevaluable_groups(self, needs_labels: bool) -> dict[str, str]:
        """Return the reason for each subgroup that cannot be evaluated, given a metric's `needs_labels`."""
        return self.unassigned_groups | (self.unlabelled_groups if needs_labels else {})


class RuleResult(StoredModel):
    """A rule, the figure that it was evaluated on, its `state`, and the explanation `why`."""

    id: str
    state: RuleState
    why: str
    when: str
    then: str
    evidence: str
    figure: str
    op: str
    limit: float
    value: float | None
    low: float | None
    high: float | None
    hazard: str
    rationale: str
    condition: str
    pooled: PooledEvidence | None = Field(default=None, exclude_if=not_)


class EntryRef(StoredModel):
    """A reference to an entry by its `seq` and `time`."""

    seq: int
    time: Timestamp


class Release(EntryRef):
    """The release of a version, and the basis for it."""

    version: str
    basis: Literal["decision", "review", "rollback", "in use"]
    # The version was re-evaluated after this release, and rejected or declined.
    revoked: bool = False


class Deployment(StoredModel):
    """A version going live at `time`, as recorded by the entry `seq`."""

    seq: int
    version: str
    # None for a model that was already in use when it was registered.
    time: Timestamp | None


class HeldCandidate(EntryRef):
    """A candidate that is pending clinical review."""

    version: str
    iteration: int
    due: Timestamp


class Conditions(EntryRef):
    """The open conditions of a conditional approval, as the ids of the rules that set them."""

    version: str
    iteration: int
    rules: list[str]
    due: Timestamp


class OpenAlarm(EntryRef):
    """The alarms since the last acknowledgement. `seq` is that of the first, and `latest` of the last."""

    latest: int
    count: int = 1


class Capa(EntryRef):
    """An open corrective and preventive action."""

    id: str
    due: Timestamp
    # The seq of the last entry that joined or updated it.
    latest: int
    owner: str = ""
    # A REJECT occurred while an alarm was open. Until closure, no candidate is released without review.
    frozen: bool = False


class State(StoredModel):
    """A device's state. Each entry that changes it stores the new state, so one query finds it."""

    name: str
    timezone: str
    # The seq of the active policy, and the policy change that awaits a signature.
    policy: int
    pending_policy: EntryRef | None = None
    iterations: int = 0
    golden_uses: int = 0
    # The seq from which the current golden set applies; 0 if it was never replaced.
    golden_since: int = 0

    reference: str | None = None
    released: Release | None = None
    # Whether some version other than the reference has ever been released.
    several_released: bool = False
    deployed: Deployment | None = None
    held: list[HeldCandidate] = []
    conditions: list[Conditions] = []
    suspended: EntryRef | None = None

    alarm: OpenAlarm | None = None
    capa: Capa | None = None
    capas: int = 0

    last_decision: Decision | None = None
    # The alarm status and the end of the batch with the latest period.
    last_alarm: Alarm | None = None
    data_through: Timestamp | None = None
    # The end of the latest batch with enough labels.
    known_through: Timestamp | None = None
    # Iterations whose batch a correction has replaced.
    superseded: list[int] = []

    @property
    def zone(self) -> ZoneInfo:
        """The device's time zone."""
        return ZoneInfo(self.timezone)

    @property
    def released_version(self) -> str | None:
        """The name of the released version, or None."""
        return self.released.version if self.released else None

    @property
    def frozen(self) -> bool:
        """Whether an open CAPA prevents releases without review."""
        return self.capa is not None and self.capa.frozen
