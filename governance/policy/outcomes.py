"""The possible outcomes for a candidate, a batch and a rule."""

from enum import StrEnum


class Decision(StrEnum):
    """The outcome for a candidate, in ascending order of severity."""

    APPROVE = "APPROVE"
    CONDITIONAL_APPROVAL = "CONDITIONAL APPROVAL"
    CLINICAL_REVIEW = "CLINICAL REVIEW"
    REJECT = "REJECT"

    @property
    def severity(self) -> int:
        """The index in that order."""
        return list(Decision).index(self)

    @property
    def releases(self) -> bool:
        """Whether this decision releases the candidate."""
        return self in (Decision.APPROVE, Decision.CONDITIONAL_APPROVAL)


class Alarm(StrEnum):
    """The alarm status of a batch."""

    CLEAR = "CLEAR"
    UNDETERMINED = "UNDETERMINED"
    ALARM = "ALARM"


class RuleState(StrEnum):
    """The outcome of a rule, in ascending order of severity."""

    SKIPPED = "skipped"
    PASSED = "passed"
    UNDETERMINED = "undetermined"
    FIRED = "fired"
