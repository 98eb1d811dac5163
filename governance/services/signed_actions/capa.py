"""Signed actions on a device's open CAPA."""

from copy import replace
from datetime import date
from typing import Any

from governance.base_models import StoredModel
from governance.errors import RefusedError
from governance.history.entries import CapaPlan, SignedActionEntry
from governance.history.repository import DeviceHistory
from governance.periods import MICROSECOND, parse_time
from governance.policy.outcomes import Decision
from governance.policy.state import Capa, State
from governance.services.context import MAX_TEXT_LENGTH, WorkspaceContext
from governance.services.signed_actions.device_state import find_alarm_seqs
from governance.services.signed_actions.signing import (
    SignedAction,
    Signing,
    Subject,
    Target,
    create_preview,
    normalize_line_breaks,
)

TEXT_FIELDS = ("cause", "action", "owner", "reportability", "effectiveness")
MAX_OWNER_LENGTH = 200


class OpenCapa(StoredModel):
    """An open CAPA with its plan and causes."""

    capa: Capa
    plan: CapaPlan
    # The seqs of the alarms and rejections that opened or joined it.
    raised_by: list[int]


def preview_capa(context: WorkspaceContext, device: str) -> OpenCapa:
    """Return the open CAPA. Updating or closing it through `context` is refused if `device` then changes."""
    create_preview(context, CLOSE_CAPA, device)
    details = create_preview(context, UPDATE_CAPA, device).details
    return OpenCapa(capa=details["capa"], plan=details["plan"], raised_by=details["cause_seqs"])


def _get_capa(history: DeviceHistory) -> Capa:
    if not history.state.capa:
        raise RefusedError(f"{history.device} has no open CAPA")
    return history.state.capa


def _get_subject(history: DeviceHistory, _: Target) -> Subject:
    capa = _get_capa(history)
    plan = history.get_capa_plan()
    summary = [f"{capa.id}, open since {capa.time:%Y-%m-%d}, due {capa.due:%Y-%m-%d}"]
    summary += [f"{name.capitalize()}: {getattr(plan, name) or 'not recorded'}" for name in TEXT_FIELDS]
    return Subject(capa.latest, summary)


def _get_details(context: WorkspaceContext, history: DeviceHistory, _: Target) -> dict[str, Any]:
    capa = _get_capa(history)
    rejection_seqs = history.find_seqs(decision=Decision.REJECT, after=capa.seq - 1)
    cause_seqs = {*find_alarm_seqs(history, capa.seq), *rejection_seqs}
    return {"capa": capa, "plan": history.get_capa_plan(), "cause_seqs": sorted(cause_seqs)}


def _apply_update(signing: Signing, due: str | date | None = None, **texts: str | None) -> SignedActionEntry:
    state = signing.history.state
    capa = _get_capa(signing.history)
    old_plan = signing.history.get_capa_plan()
    updates: dict[str, Any] = {
        name: normalize_line_breaks(text).strip() for name, text in texts.items() if text is not None
    }
    for name, text in updates.items():
        max_length = MAX_OWNER_LENGTH if name == "owner" else MAX_TEXT_LENGTH
        if len(text) > max_length:
            raise RefusedError(
                f"a CAPA's {name} must be at most {max_length:,} characters, not {len(text):,}"
            )
    if due:
        updates["due"] = parse_time(due, state.zone, end=True) - MICROSECOND
    plan = CapaPlan.model_validate(dict(old_plan) | updates)
    if plan == old_plan:
        raise RefusedError(f"{capa.id} would not change; pass a new {', '.join(TEXT_FIELDS)} or due")
    new_capa = replace(capa, owner=plan.owner, due=plan.due or capa.due, latest=signing.at.seq)
    return signing.sign(f"{capa.id} updated", replace(state, capa=new_capa), capa=capa.id, plan=plan)


def _apply_closure(signing: Signing) -> SignedActionEntry:
    state = signing.history.state
    capa = _get_capa(signing.history)
    plan = signing.history.get_capa_plan()
    if missing_fields := [name for name in TEXT_FIELDS if not getattr(plan, name)]:
        raise RefusedError(
            f"{capa.id} cannot be closed until these fields are recorded: {', '.join(missing_fields)}"
        )
    if state.alarm:
        raise RefusedError(f"{capa.id} cannot be closed while an alarm is open; acknowledge it first")
    return signing.sign(f"{capa.id} closed", replace(state, capa=None), capa=capa.id, plan=plan)


def _replay_update(history: DeviceHistory, entry: SignedActionEntry) -> State | None:
    if not (history.state.capa and entry.plan):
        return None
    capa = replace(
        history.state.capa,
        owner=entry.plan.owner,
        due=entry.plan.due or history.state.capa.due,
        latest=entry.seq,
    )
    return replace(history.state, capa=capa)


def _replay_closure(history: DeviceHistory, _: SignedActionEntry) -> State | None:
    state = history.state
    return replace(state, capa=None) if state.capa and not state.alarm else None


UPDATE_CAPA: SignedAction = SignedAction(
    kind="capa_update",
    page="capa",
    title="Update the CAPA",
    get_subject=_get_subject,
    get_details=_get_details,
    apply=_apply_update,
    replay_state=_replay_update,
)
CLOSE_CAPA: SignedAction = SignedAction(
    kind="capa_closure",
    page="capa-closure",
    title="Close the CAPA",
    get_subject=_get_subject,
    get_details=_get_details,
    apply=_apply_closure,
    replay_state=_replay_closure,
)
