"""Errors raised by the log's integrity checks."""

from governance.errors import GovernanceError


class IntegrityError(GovernanceError):
    """The log, its triggers, its evidence or a bundle was modified after it was written."""


class AlteredEntryError(IntegrityError):
    """The entry `seq` was edited, inserted, moved or deleted."""

    def __init__(self, seq: int, problem: str) -> None:
        self.seq = seq
        super().__init__(
            f"audit entry {seq} {problem}. Keep this copy unchanged and compare it with a backup."
        )


class RuleIndexError(AlteredEntryError):
    """The index of fired rules has a row that matches no entry. The entries are intact."""


class UnsignedEntryError(IntegrityError):
    """The entry `seq` is covered by no checkpoint and has no valid signature."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
        super().__init__(
            f"audit entry {seq} is not signed by the log's key: it was inserted into the database directly, "
            "or version 0.1.0 was stopped before signing it. Find out which, then remove it with "
            "`governance audit recover --reason TEXT`."
        )


class ClockError(GovernanceError):
    """The system clock is inconsistent with the time of the log's last entry."""


class CheckpointError(IntegrityError):
    """The log is inconsistent with a checkpoint or key, although each may be valid by itself."""
