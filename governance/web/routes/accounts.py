"""Login, logout, and the user's own password and tokens."""

import re
from datetime import timedelta
from typing import Annotated, Any

from anyio import to_thread
from fastapi import Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from governance.errors import RefusedError
from governance.web.auth import SESSION_COOKIE, UserWorkspace, authenticate_session, create_router
from governance.web.errors import convert_to_problem
from governance.web.rendering import build_url, render_page
from governance.web.uploads import FormText
from governance.workspace import Workspace

public_router = create_router(None)
router = create_router("read")

# Browsers treat 127.0.0.1 as a secure context; any other host must use HTTPS to receive the cookie.
_COOKIE_ATTRIBUTES: dict[str, Any] = {"httponly": True, "secure": True, "samesite": "lax"}
_LOCAL_URL_PATTERN = re.compile(r"/(?![/\\])[^\\\x00-\x20]*")


@public_router.get("/login")
def show_login_form(
    request: Request,
    return_url: Annotated[str, Query(alias="then")] = "/",
    is_cookie_expected: Annotated[bool, Query(alias="sent")] = False,
    is_session_expired: Annotated[bool, Query(alias="lapsed")] = False,
) -> Response:
    """Redirect a logged-in user to `return_url`; otherwise render the login form."""
    if authenticate_session(request):
        return RedirectResponse(return_url if _LOCAL_URL_PATTERN.fullmatch(return_url) else "/", 303)
    return render_page(
        request,
        "login",
        return_url=return_url,
        has_accounts=bool(request.app.state.workspace.accounts.all()),
        name="",
        is_cookie_missing=is_cookie_expected,
        is_session_expired=is_session_expired,
    )


@public_router.post("/login")
async def log_in(
    request: Request,
    name: FormText = "",
    password: FormText = "",
    return_url: Annotated[str, Form(alias="then")] = "/",
) -> Response:
    """Verify `name` and `password`, start a session, and continue to `return_url`."""
    app_state = request.app.state

    def start_session() -> str:
        workspace: Workspace = app_state.workspace.login(name, password)
        return workspace.accounts.start_session(timedelta(minutes=app_state.settings.session_minutes))

    try:
        secret = await to_thread.run_sync(start_session, limiter=app_state.login_limiter)
    except RefusedError as error:
        problem = convert_to_problem(error, app_state.workspace.home)
        return render_page(
            request,
            "login",
            problem.status,
            problem=problem,
            return_url=return_url,
            has_accounts=True,
            name=name,
            is_cookie_missing=False,
            is_session_expired=False,
        )
    # Redirect through the login page, which detects a browser that has rejected the cookie.
    response = RedirectResponse(build_url("/login", then=return_url, sent=1), 303)
    response.set_cookie(SESSION_COOKIE, secret, **_COOKIE_ATTRIBUTES)
    return response


@router.post("/logout")
def log_out(request: Request, workspace: UserWorkspace) -> Response:
    """End the session of `request`."""
    workspace.accounts.end_session(request.cookies[SESSION_COOKIE])
    response = RedirectResponse("/login", 303)
    response.delete_cookie(SESSION_COOKIE, **_COOKIE_ATTRIBUTES)
    return response


@router.get("/account")
def show_account(request: Request, workspace: UserWorkspace) -> Response:
    """Render the user's account page."""
    return _render_account(request, workspace)


@router.post("/account/password")
def change_password(
    request: Request,
    workspace: UserWorkspace,
    password: FormText,
    new_password: Annotated[str, Form(alias="new")],
    confirmation: Annotated[str, Form(alias="again")],
) -> Response:
    """Replace the user's `password` with `new_password`, which must equal `confirmation`."""
    name = workspace.actor["name"]
    try:
        if new_password != confirmation:
            raise RefusedError("the new password and its confirmation differ")
        workspace.login(name, password, "password change").accounts.set_password(name, new_password)
    except RefusedError as error:
        return _render_account(request, workspace, error)
    return RedirectResponse("/login", 303)


@router.post("/account/tokens")
def create_token(
    request: Request,
    workspace: UserWorkspace,
    password: FormText,
    role: FormText,
    label: Annotated[str, Form(max_length=100)],
) -> Response:
    """Verify `password`, then create and show an API token with `role` and `label`."""
    name = workspace.actor["name"]
    try:
        secret = workspace.login(name, password, "token").accounts.create_token(name, role, label=label)
    except RefusedError as error:
        return _render_account(request, workspace, error)
    return _render_account(request, workspace, secret=secret)


@router.post("/account/tokens/revoke")
def revoke_token(workspace: UserWorkspace, token_id: Annotated[str, Form(alias="token")]) -> Response:
    """Revoke the token `token_id`."""
    workspace.accounts.revoke_token(token_id)
    return RedirectResponse("/account", 303)


def _render_account(
    request: Request, workspace: Workspace, error: Exception | None = None, secret: str = ""
) -> Response:
    account = workspace.accounts.get(workspace.actor["name"])
    problem = convert_to_problem(error, workspace.home) if error else None
    is_admin = "admin" in account.roles
    tokens = [token for token in workspace.accounts.tokens() if is_admin or token.account == account.name]
    status_code = problem.status if problem else 200
    return render_page(
        request, "account", status_code, account=account, tokens=tokens, secret=secret, problem=problem
    )
