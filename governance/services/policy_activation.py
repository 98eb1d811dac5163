"""The state transition that makes a registered policy the active one."""

from copy import replace

from governance.errors import RefusedError
from governance.evidence.store import Evidence
from governance.history.entries import Registration
from governance.history.repository import DeviceHistory, parse_policy
from governance.policy import lifecycle
from governance.policy.state import State


def get_golden_file(registration: Registration) -> Evidence | None:
    """Return the golden set file of `registration`, if it has one."""
    return registration.golden.file if registration.golden else None


def changes_golden_set(history: DeviceHistory, registration: Registration) -> bool:
    """Return whether `registration` has a different golden set than the active policy in `history`."""
    return get_golden_file(registration) != get_golden_file(history.registration)


def require_baseline_scores(history: DeviceHistory, registration: Registration) -> None:
    """Raise `RefusedError` if a new golden set in `registration` lacks scores that regression rules need.

    These are the scores of the reference and released versions in `history`.
    """
    if not changes_golden_set(history, registration):
        return
    state = history.state
    if missing_names := {state.reference, state.released_version} - {None} - registration.versions.keys():
        options = " ".join(f"--scores {name}=FILE" for name in sorted(map(str, missing_names)))
        raise RefusedError(
            f"a new golden set requires the reference and the released version's scores: {options}"
        )


def activate_policy(history: DeviceHistory, registration: Registration, seq: int) -> State:
    """Return the state of `history` after the entry at `seq` activates `registration`."""
    state = history.state
    if changes_golden_set(history, registration):
        for held in history.state.held:
            state = lifecycle.reject_version(state, held.version)
        state = replace(state, golden_uses=0, golden_since=seq)
    device = parse_policy(registration.text).device
    return replace(
        state, name=device.name, timezone=device.timezone, policy=registration.seq, pending_policy=None
    )
