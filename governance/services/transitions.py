"""Checking that each entry's state follows from the previous state and the entry's content."""

from collections.abc import Iterator
from copy import replace

from pydantic import ValidationError

from governance.audit.log import Entry
from governance.audit.queries import LogReader
from governance.errors import GovernanceError
from governance.evaluation.assessment import Assessment
from governance.evaluation.transition import compute_next_state
from governance.history.entries import Comparison, DeploymentEntry, Iteration, Registration, SignedActionEntry
from governance.history.repository import DeviceHistory, parse_policy
from governance.policy import lifecycle
from governance.policy.state import EntryRef, State
from governance.services import corrections
from governance.services.policy_activation import activate_policy
from governance.services.signed_actions.registry import SIGNED_ACTIONS


class InvalidTransitionError(GovernanceError):
    """The previous state does not allow the entry."""


def find_invalid_transitions(reader: LogReader, device: str) -> Iterator[tuple[Entry, str]]:
    """Yield each entry of `device` in `reader` whose state does not follow from the previous one, and why.

    An iteration's recorded decision and alarm are assumed correct; `replay` recomputes them.
    """
    is_first = True
    for entry in reader.stream(device=device):
        if entry.get("state") is None:
            continue
        try:
            if is_first:
                expected_state = _compute_first_state(Registration.model_validate(entry))
            else:
                expected_state = _compute_next_state(DeviceHistory(reader, device, entry["seq"]), entry)
            recorded_state = State.model_validate(entry["state"])
            if field_names := [
                name for name, value in expected_state if value != getattr(recorded_state, name)
            ]:
                yield (
                    entry,
                    f"its state does not follow from the previous state, in: {', '.join(field_names)}",
                )
        except InvalidTransitionError as error:
            yield entry, str(error)
        except ValidationError:
            yield entry, f"it, or the previous state, is not a valid {entry['kind']!r} entry"
        is_first = False


def _compute_first_state(entry: Registration) -> State:
    policy = parse_policy(entry.text)
    state = State(name=policy.device.name, timezone=policy.device.timezone, policy=entry.seq)
    if entry.version:
        return lifecycle.release_version(state, policy, entry.ref, entry.version, -1, [], "in use")
    return state


def _compute_next_state(history: DeviceHistory, entry: Entry) -> State:
    state = history.state
    entry_ref = EntryRef(seq=entry["seq"], time=entry["time"])
    match entry["kind"]:
        case "iteration" | "labels":
            return compute_next_state(
                history, Assessment.from_entry(Iteration.model_validate(entry)), entry_ref
            )
        case "policy":
            registration = Registration.model_validate(entry)
            if registration.in_force:
                return activate_policy(history, registration, entry_ref.seq)
            return replace(state, pending_policy=entry_ref)
        case "comparison":
            return replace(
                state, golden_uses=state.golden_uses + len(Comparison.model_validate(entry).evidence)
            )
        case "deployment":
            deployment = DeploymentEntry.model_validate(entry)
            version = history.find_version(deployment.version)
            if version is None or not history.is_cleared(version, deployment.at):
                raise InvalidTransitionError(f"it deploys {deployment.version}, which was not released")
            return lifecycle.deploy_version(state, deployment.seq, deployment.version, deployment.at)
        case kind if kind in corrections.TRANSITIONS:
            return corrections.TRANSITIONS[kind](state, entry_ref)
        case kind if "signature" not in entry:
            raise InvalidTransitionError(f"an entry of kind {kind!r} without a signature cannot have a state")
    action = SIGNED_ACTIONS.get(entry["kind"])
    signed_entry = SignedActionEntry.model_validate(entry)
    if action is None or (next_state := action.replay_state(history, signed_entry)) is None:
        raise InvalidTransitionError(f"the previous state does not allow an entry of kind {entry['kind']!r}")
    return next_state
