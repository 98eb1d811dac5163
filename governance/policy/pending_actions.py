"""The actions that a device's state requires from people."""

from collections.abc import Iterator
from copy import replace
from datetime import datetime
from typing import Literal

from governance.base_models import StoredModel
from governance.periods import Timestamp
from governance.policy.state import State

PendingActionKind = Literal["suspension", "alarm", "review", "capa", "conditions", "policy"]


class PendingAction(StoredModel):
    """An action that is pending. `what` is its description."""

    kind: PendingActionKind
    what: str
    # The entry that the action would sign.
    seq: int
    since: Timestamp
    version: str | None = None
    due: Timestamp | None = None
    overdue: bool = False


def list_pending_actions(state: State, now: datetime) -> list[PendingAction]:
    """Return the pending actions in `state`, the most urgent kind first, and flag those overdue at `now`."""
    return [
        replace(action, overdue=action.due is not None and action.due < now)
        for action in _iter_actions(state)
    ]


def _iter_actions(state: State) -> Iterator[PendingAction]:
    if suspension := state.suspended:
        yield PendingAction(
            kind="suspension", what="The device is suspended", seq=suspension.seq, since=suspension.time
        )
    if alarm := state.alarm:
        description = "An alarm awaits" if alarm.count == 1 else f"{alarm.count} alarms await"
        yield PendingAction(
            kind="alarm", what=f"{description} acknowledgement", seq=alarm.latest, since=alarm.time
        )
    for candidate in state.held:
        description = f"{candidate.version} is held for clinical review"
        yield PendingAction(
            kind="review",
            what=description,
            seq=candidate.seq,
            since=candidate.time,
            version=candidate.version,
            due=candidate.due,
        )
    if capa := state.capa:
        description = f"{capa.id} is open" + (", and freezes releases without review" if capa.frozen else "")
        yield PendingAction(kind="capa", what=description, seq=capa.latest, since=capa.time, due=capa.due)
    for conditions in state.conditions:
        description = (
            f"The conditions of {conditions.version}'s approval are open ({', '.join(conditions.rules)})"
        )
        yield PendingAction(
            kind="conditions",
            what=description,
            seq=conditions.seq,
            since=conditions.time,
            version=conditions.version,
            due=conditions.due,
        )
    if policy_change := state.pending_policy:
        description = "A policy change awaits approval"
        yield PendingAction(kind="policy", what=description, seq=policy_change.seq, since=policy_change.time)
