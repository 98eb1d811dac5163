"""The state transitions that a log recovery and a clock correction apply to each device."""

from collections.abc import Callable
from copy import replace
from datetime import datetime
from typing import Any

from governance.audit.log import Entry, Transaction
from governance.history.events import DeadlineCorrectionEvent, RecoverySuspensionEvent, StateCorrectionEvent
from governance.policy.state import EntryRef, State

RECOVERY_SUSPENSION = RecoverySuspensionEvent.kind
DEADLINE_CORRECTION = DeadlineCorrectionEvent.kind


def suspend_after_recovery(state: State, entry_ref: EntryRef) -> State:
    """Suspend `state` at `entry_ref`: the abandoned entries may include a suspension or a rejection."""
    return replace(state, suspended=state.suspended or entry_ref)


def correct_future_times(state: State, entry_ref: EntryRef) -> State:
    """Set each time in `state` that is after `entry_ref` to its time, and shift deadlines equally."""
    now = entry_ref.time

    def correct_value(value: Any) -> Any:
        if isinstance(value, list):
            return [correct_value(item) for item in value]
        if isinstance(value, datetime):
            return min(value, now)
        if (event_time := getattr(value, "time", None)) is None or event_time <= now:
            return value
        deadline = {"due": value.due - (event_time - now)} if hasattr(value, "due") else {}
        return replace(value, time=now, **deadline)

    return replace(state, **{name: correct_value(value) for name, value in state})


TRANSITIONS: dict[str, Callable[[State, EntryRef], State]] = {
    RECOVERY_SUSPENSION: suspend_after_recovery,
    DEADLINE_CORRECTION: correct_future_times,
}


def append_device_corrections(kind: str, tx: Transaction, cause: Entry) -> None:
    """Append an entry of `kind` in `tx` for each device whose state the entry `cause` changes."""
    for device, stored_state in tx.get_states().items():
        state = State.model_validate(stored_state)
        if (new_state := TRANSITIONS[kind](state, EntryRef(seq=tx.next_seq, time=tx.now))) != state:
            event = StateCorrectionEvent(cause_seq=cause["seq"], reason=cause["reason"], state=new_state)
            tx.append(kind, event.dump_payload(), actor=cause["actor"], device=device)
