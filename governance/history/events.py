"""Payload models of the entry kinds that carry no evaluation: access, maintenance and daemon events.

A payload holds the keys that the writer supplies. The log adds the keys of `entries.Entry` around it.
"""

from operator import is_none
from typing import Any, ClassVar, Literal

from pydantic import Field

from governance.base_models import StoredModel
from governance.periods import Timestamp
from governance.policy.state import State


class EventPayload(StoredModel):
    """The base class of payloads. `kind` is the kind of the entry that stores one."""

    kind: ClassVar[str]

    def dump_payload(self) -> dict[str, Any]:
        """Return the keys and JSON values to append to the log."""
        return self.model_dump(mode="json")


# Access


class Person(StoredModel):
    """An account, without its credentials."""

    name: str
    full_name: str
    roles: list[str]
    disabled: bool


class TokenInfo(StoredModel):
    """An API token, without its secret."""

    id: str
    account: str
    role: str
    label: str
    expires: Timestamp


class AccountEvent(EventPayload):
    """An account was added or changed. `credential_sha256` commits to a new password hash."""

    kind: ClassVar[str] = "account"
    change: str
    account: Person
    credential_sha256: str | None = Field(default=None, exclude_if=is_none)


class TokenEvent(EventPayload):
    """An API token was created or revoked. `credential_sha256` commits to a new secret's hash."""

    kind: ClassVar[str] = "token"
    change: str
    token: TokenInfo
    credential_sha256: str | None = Field(default=None, exclude_if=is_none)


class FailedLoginEvent(EventPayload):
    """A password was rejected. `account` is None if no account has the submitted name."""

    kind: ClassVar[str] = "failed_login"
    account: str | None
    purpose: str


class RefusalEvent(EventPayload):
    """A request failed validation. The invalid value is never stored."""

    kind: ClassVar[str] = "refusal"
    request: str
    cause: str
    file: str | None
    column: str | None
    row: int | None
    # The daemon input that made the request.
    source: str | None = Field(default=None, exclude_if=is_none)


# Evidence


class ErasureRequestEvent(EventPayload):
    """The evidence files with the hashes in `files` are about to be deleted."""

    kind: ClassVar[str] = "erasure_request"
    files: list[str]
    reason: str
    # Both are set only for a patient's erasure, which also deletes files outside the evidence store.
    scope: Literal["patient"] | None = Field(default=None, exclude_if=is_none)
    other_file_count: int | None = Field(default=None, exclude_if=is_none)


class ErasureEvent(EventPayload):
    """The evidence file with the hash `erased` was deleted. Format 1 has no `request_seq`."""

    kind: ClassVar[str] = "erasure"
    erased: str
    reason: str
    request_seq: int | None = Field(default=None, exclude_if=is_none)


class EvidenceLossEvent(EventPayload):
    """The evidence file with the hash `sha256` is missing or damaged, as `problem` states."""

    kind: ClassVar[str] = "evidence_loss"
    sha256: str
    problem: str
    reason: str


# The log itself


class InitEvent(EventPayload):
    """The log was created."""

    kind: ClassVar[str] = "init"
    origin: str
    public_key: str


class UpgradeEvent(EventPayload):
    """A format 1 log was upgraded. It commits to each existing password hash and token hash."""

    kind: ClassVar[str] = "upgrade"
    passwords: dict[str, str]
    tokens: dict[str, str]


class KeyRotationEvent(EventPayload):
    """The signing key was replaced. `handover` is a checkpoint signed by the old key and the new key."""

    kind: ClassVar[str] = "key_rotation"
    reason: str
    public_key: str
    handover: str


class Quarantine(StoredModel):
    """The file that holds the unauthenticated rows which a recovery removed."""

    file: str
    sha256: str
    row_count: int


class RecoveryEvent(EventPayload):
    """An admin accepted a log that failed verification."""

    kind: ClassVar[str] = "recovery"
    reason: str
    problem: str
    previous_checkpoint: str | None
    # Format 1 records neither.
    abandons_entries: bool | None = None
    quarantine: Quarantine | None = None
    # Both are set only if the signing key or the origin changed.
    public_key: str | None = Field(default=None, exclude_if=is_none)
    handover: str | None = Field(default=None, exclude_if=is_none)


class ClockCorrectionEvent(EventPayload):
    """An admin recorded that the entries from `first_misdated_seq` on have future timestamps."""

    kind: ClassVar[str] = "clock_correction"
    reason: str
    previous_time: Timestamp
    first_misdated_seq: int | None


class StateCorrectionEvent(EventPayload):
    """The base class of the state changes that the entry `cause_seq` causes in one device."""

    cause_seq: int
    reason: str
    state: State


class RecoverySuspensionEvent(StateCorrectionEvent):
    """A recovery that abandoned entries suspended the device."""

    kind: ClassVar[str] = "recovery_suspension"


class DeadlineCorrectionEvent(StateCorrectionEvent):
    """A clock correction adjusted the device's timestamps and deadlines."""

    kind: ClassVar[str] = "deadline_correction"


class TimestampEvent(EventPayload):
    """An RFC 3161 authority timestamped `checkpoint`. `response` is Base64, and `certificates` is PEM."""

    kind: ClassVar[str] = "timestamp"
    checkpoint: str
    response: str
    certificates: str


class ExportEvent(EventPayload):
    """The log was exported to `file` in the format `form`. `entries` and `recoveries` are counts."""

    kind: ClassVar[str] = "export"
    form: str
    file: str
    entries: int
    recoveries: int | None = None


# The daemon


class WatchdogEvent(EventPayload):
    """The watchdog named `watch` detected a problem. `event` is the notification event."""

    kind: ClassVar[str] = "watchdog"
    event: Literal["overdue", "failure", "verification", "late_rows"]
    watch: str
    message: str
    # The iterations whose labels are overdue.
    iterations: list[int] = []


class VerificationEvent(EventPayload):
    """A scheduled verification of the first `size` entries passed."""

    kind: ClassVar[str] = "verification"
    size: int
    root: str
    evidence_files: int | None


class CheckpointEvent(EventPayload):
    """A checkpoint of the first `size` entries was written to `file`."""

    kind: ClassVar[str] = "checkpoint"
    size: int
    file: str


class LabelsQueryEvent(EventPayload):
    """The labels query ran for the batch of `for_iteration`. `new` is True if it changed any label."""

    kind: ClassVar[str] = "labels_query"
    for_iteration: int
    new: bool


class ReportFiledEvent(EventPayload):
    """The scheduled report with the seq `report` was written to its directory."""

    kind: ClassVar[str] = "report_filed"
    report: int
