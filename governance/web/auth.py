"""Authentication, authorisation and CSRF protection. Every route comes from `create_router`."""

import hmac
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from governance.errors import NotAllowedError
from governance.web.errors import Problem
from governance.web.uploads import SizeLimitedRequest, UploadRequest, create_scratch_directory
from governance.workspace import Workspace

SESSION_COOKIE = "governance_session"

CredentialType = Literal["session", "token", "either"]


def create_router(
    permission: str | None,
    credential_type: CredentialType = "session",
    *,
    accepts_uploads: bool = False,
    **router_options: Any,
) -> APIRouter:
    """Create a router whose routes require `permission` (None: no login) through `credential_type`.

    With `accepts_uploads`, its routes take multipart bodies up to the upload limit. `router_options` go to
    `APIRouter`. The check is a route class because FastAPI reads the whole body before it runs dependencies.
    """

    class ProtectedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            call_endpoint = super().get_route_handler()

            async def handle_request(request: Request) -> Response:
                if permission:
                    await run_in_threadpool(_authorize_request, request, permission, credential_type)
                if accepts_uploads:
                    upload = UploadRequest(request, request.app.state.settings.max_upload_mb)
                    async with create_scratch_directory(request.state.workspace) as directory:
                        upload.directory = directory
                        return await call_endpoint(upload)
                request = SizeLimitedRequest(request)
                if credential_type != "token" and request.method not in ("GET", "HEAD"):
                    await _check_csrf(request, is_logged_in=permission is not None)
                return await call_endpoint(request)

            return handle_request

    return APIRouter(
        route_class=ProtectedRoute, include_in_schema=credential_type == "token", **router_options
    )


def authenticate_session(request: Request) -> Workspace | None:
    """Return the workspace as the account of the session cookie in `request`, or None if it is invalid."""
    workspace: Workspace = request.app.state.workspace
    with suppress(NotAllowedError):
        return workspace.with_token(request.cookies.get(SESSION_COOKIE, ""), session=True)
    return None


def compute_csrf_token(request: Request) -> str:
    """Derive the CSRF token from the session cookie in `request`, which other sites cannot read."""
    return _hash_text(f"csrf {request.cookies.get(SESSION_COOKIE)}")


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()


def _authorize_request(request: Request, permission: str, credential_type: CredentialType) -> None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if credential_type != "session" and scheme.lower() == "bearer":
        try:
            workspace = request.app.state.workspace.with_token(secret.strip())
        except NotAllowedError as error:
            raise Problem(401, str(error)) from None
    elif credential_type == "token" or not (workspace := authenticate_session(request)):
        raise Problem(401, "send a token in the header `Authorization: Bearer TOKEN`")
    request.state.workspace = workspace
    workspace.require_permission(permission)


async def _check_csrf(request: Request, *, is_logged_in: bool) -> None:
    """Require a same-origin `request`, which protects the login form too, and a session's CSRF token."""
    is_valid = _is_same_origin(request)
    if is_valid and is_logged_in:
        submitted_token = str((await request.form()).get("csrf"))
        # `compare_digest` accepts only ASCII text, so the hashes are compared.
        is_valid = hmac.compare_digest(_hash_text(submitted_token), _hash_text(compute_csrf_token(request)))
    if not is_valid:
        raise Problem(
            403,
            (
                "the form's CSRF token is stale or the request came from another site; reload the page "
                "and try again"
            ),
        )


def _is_same_origin(request: Request) -> bool:
    if fetch_site := request.headers.get("sec-fetch-site"):
        return fetch_site in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")


async def _get_user_workspace(request: Request) -> Workspace:
    workspace: Workspace = request.state.workspace
    return workspace


# The workspace, acting as the request's authenticated account.
UserWorkspace = Annotated[Workspace, Depends(_get_user_workspace)]


async def _provide_scratch_directory(workspace: UserWorkspace) -> AsyncIterator[Path]:
    async with create_scratch_directory(workspace) as directory:
        yield directory


# A directory in the workspace for building a download. It is deleted after the response is sent.
ScratchDirectory = Annotated[Path, Depends(_provide_scratch_directory)]
