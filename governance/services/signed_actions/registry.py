"""The registry of signed actions, which the command line, the console and `Workspace` read."""

from typing import Any

from governance.errors import NotFoundError
from governance.history.entries import SignedActionEntry
from governance.services.context import WorkspaceContext
from governance.services.signed_actions import capa, device_state, policy_approval, report_approval, reviews
from governance.services.signed_actions.signing import (
    Preview,
    SignedAction,
    Signer,
    Target,
    create_preview,
    sign_action,
)

SIGNED_ACTIONS: dict[str, SignedAction] = {
    action.kind: action
    for action in (
        reviews.ACCEPT,
        reviews.DECLINE,
        device_state.CLOSE_CONDITIONS,
        device_state.ACKNOWLEDGE,
        device_state.ROLL_BACK,
        device_state.SUSPEND,
        device_state.RESUME,
        capa.UPDATE_CAPA,
        capa.CLOSE_CAPA,
        policy_approval.APPROVE_POLICY,
        report_approval.APPROVE_REPORT,
    )
}


def get_action(kind: str) -> SignedAction:
    """Return the signed action whose entries have `kind`."""
    if kind not in SIGNED_ACTIONS:
        raise NotFoundError(f"unknown signed action; expected one of {', '.join(SIGNED_ACTIONS)}", found=kind)
    return SIGNED_ACTIONS[kind]


def preview_action(context: WorkspaceContext, kind: str, device: str, target: Target | None = "") -> Preview:
    """Return what the action `kind` would sign for `device`. `target` is its version or report, if any."""
    return create_preview(context, get_action(kind), device, target)


def perform_action(
    context: WorkspaceContext,
    kind: str,
    device: str,
    by: Signer,
    target: Target | None = "",
    /,
    **values: Any,
) -> SignedActionEntry:
    """Sign the action `kind` on `target` of `device` with `values`, as `by`.

    It is refused if `device` has changed since `preview_action`.
    """
    return sign_action(context, get_action(kind), device, by, target, **values)
