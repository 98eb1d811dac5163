"""Signature pages: each shows an action's preview, and its form returns the preview's state token."""

import copy
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Depends, Form, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from governance.errors import RefusedError
from governance.history.entries import CapaPlan, SignedActionEntry
from governance.history.registry import SIGNED_ACTION_KINDS
from governance.web.auth import UserWorkspace, create_router
from governance.web.errors import Problem, convert_to_problem
from governance.web.rendering import build_url, has_template
from governance.web.routes.devices import render_device_page
from governance.web.uploads import RequestModel
from governance.workspace import DeviceView, Signer, Workspace

read_router = create_router("read")
sign_router = create_router("sign")

MAX_CAUSES_SHOWN = 10
MAX_SIGNATURES_SHOWN = 3
_CAPA_TEXT_FIELDS = CapaPlan.model_fields.keys() - {"due"}


class SignatureForm(RequestModel):
    """The fields of every signature form."""

    csrf: str = ""
    # The subject's seq and the state token of the preview that was shown.
    subject_seq: int | None = Field(None, alias="seen")
    state_token: str = Field("", alias="context")
    password: str = ""
    reason: str = ""
    verdict: Literal["accept", "decline", ""] = ""
    # The version to roll back to.
    target: str = ""
    # None is a CAPA field that was not submitted; an empty string is one that was cleared.
    cause: str | None = None
    action: str | None = None
    owner: str | None = None
    reportability: str | None = None
    effectiveness: str | None = None
    due: str = ""


@dataclass(frozen=True)
class SignatureParameters:
    """The path and query parameters of a signature page."""

    device: str
    # The `page` of a registered action.
    page: str
    version: str = ""
    # The seq of a report's entry.
    report: int | None = None

    @property
    def target(self) -> str:
        """The version or the report that the action applies to, or an empty string."""
        return self.version if self.report is None else str(self.report)


async def _read_form(request: Request, form: Annotated[SignatureForm, Form()]) -> SignatureForm:
    """Restore the CAPA fields of `form` that were cleared: FastAPI treats an empty field as absent."""
    raw_form = await request.form()
    cleared_fields: dict[str, Any] = {name: "" for name in _CAPA_TEXT_FIELDS if raw_form.get(name) == ""}
    return copy.replace(form, **cleared_fields)


PageParameters = Annotated[SignatureParameters, Depends()]
SubmittedForm = Annotated[SignatureForm, Depends(_read_form)]


@read_router.get("/devices/{device}/sign/{page}")
def show_signature_form(request: Request, workspace: UserWorkspace, parameters: PageParameters) -> Response:
    """Render the preview of the action in `parameters`, with an empty signature form."""
    return _render_form(request, workspace, parameters, SignatureForm())


@sign_router.post("/devices/{device}/sign/{page}")
def sign_action(
    request: Request, workspace: UserWorkspace, parameters: PageParameters, form: SubmittedForm
) -> Response:
    """Sign the action in `parameters` with `form`. On a refusal, render the form again with its values."""
    try:
        entry = _submit_form(workspace, parameters, form)
    except RefusedError as error:
        return _render_form(request, workspace, parameters, form, convert_to_problem(error, workspace.home))
    if entry.repeated:
        return _render_latest_signatures(request, workspace, entry.device, 409, is_repeat=True)
    return RedirectResponse(build_url(f"/devices/{parameters.device}", signed=entry.seq), 303)


def _submit_form(
    workspace: Workspace, parameters: SignatureParameters, form: SignatureForm
) -> SignedActionEntry:
    kind = workspace.views.get_action_kind(parameters.page)
    if form.subject_seq is None or not form.state_token:
        raise RefusedError(
            "the form does not identify the previewed entry: `seen` and `context` are required"
        )
    if parameters.page == "review":
        if not form.verdict:
            raise RefusedError("`verdict` is empty; choose accept or decline")
        kind = "acceptance" if form.verdict == "accept" else "decline"
    values = form.model_dump(include=set(CapaPlan.model_fields)) if kind == "capa_update" else {}
    signer = Signer(workspace.actor["name"], form.password, form.reason, form.subject_seq, form.state_token)
    return workspace.perform_action(
        kind, parameters.device, signer, form.target or parameters.target, **values
    )


def _render_form(
    request: Request,
    workspace: Workspace,
    parameters: SignatureParameters,
    form: SignatureForm,
    problem: Problem | None = None,
) -> Response:
    kind = workspace.views.get_action_kind(parameters.page)
    try:
        preview = workspace.preview_action(kind, parameters.device, parameters.target)
    except RefusedError:
        return _render_latest_signatures(request, workspace, parameters.device, 409 if problem else 404)
    view = workspace.views.load_device(parameters.device)
    template_name = f"sign-{parameters.page}"
    return render_device_page(
        request,
        workspace,
        view,
        template_name if has_template(template_name) else "sign",
        problem.status if problem else 200,
        account=workspace.accounts.get(workspace.actor["name"]),
        form=form,
        problem=problem,
        preview=preview,
        # A wrong password is reported first, and must not hide that the state has changed too.
        is_stale=form.state_token not in ("", preview.state_token),
        **_expand_details(workspace, view, preview.details),
    )


def _expand_details(workspace: Workspace, view: DeviceView, details: dict[str, Any]) -> dict[str, Any]:
    """Return `details` with the entries that it refers to, as template variables."""
    cause_seqs = details.get("cause_seqs", [])
    causes = view.load_iterations(cause_seqs[::-1][:MAX_CAUSES_SHOWN])
    variables = details | {"causes": causes, "cause_count": len(cause_seqs)}
    if review := details.get("review"):
        error = details["assessment_error"]
        variables["assessment_problem"] = error and convert_to_problem(error, workspace.home)
        variables["released"] = view.find_predecessor(review.entry)
    return variables


def _render_latest_signatures(
    request: Request, workspace: Workspace, device: str, status_code: int, *, is_repeat: bool = False
) -> Response:
    view = workspace.views.load_device(device)
    entries = workspace.audit.list(
        device=device,
        kind=SIGNED_ACTION_KINDS,
        newest_first=True,
        limit=MAX_SIGNATURES_SHOWN,
        pick=["signature"],
    )
    return render_device_page(
        request, workspace, view, "signed", status_code, signed_entries=list(entries), is_repeat=is_repeat
    )
