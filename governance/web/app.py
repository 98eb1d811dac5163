"""The FastAPI application: settings, routers, security headers and error handling."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import asdict

from anyio import CapacityLimiter
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from governance import __version__
from governance.errors import GovernanceError, RefusedError
from governance.web.auth import authenticate_session, create_router
from governance.web.errors import Problem, convert_to_problem
from governance.web.rendering import build_url, read_stylesheet, render_page
from governance.web.routes import accounts, api, audit, devices, reports, signatures
from governance.web.trends import TrendCache
from governance.web.worker_pool import WorkerPool
from governance.workspace import Workspace

SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src data:; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
# Hashing a password takes 64 MB, and any unauthenticated client can request that.
MAX_CONCURRENT_LOGINS = 2

public_router = create_router(None)
documentation_router = create_router("read", "either")

_ROUTERS = (
    public_router,
    documentation_router,
    accounts.public_router,
    accounts.router,
    devices.router,
    audit.router,
    reports.router,
    signatures.read_router,
    signatures.sign_router,
    api.read_router,
    api.upload_router,
    api.write_router,
)
_HANDLED_ERRORS = (
    Problem,
    GovernanceError,
    HTTPException,
    RequestValidationError,
    ClientDisconnect,
    Exception,
)


class Settings(BaseSettings):
    """The server's settings, read from GOVERNANCE_* environment variables."""

    model_config = SettingsConfigDict(env_prefix="GOVERNANCE_", env_ignore_empty=True)

    max_upload_mb: int = Field(1000, ge=1)
    session_minutes: int = Field(480, ge=1, le=10_080)
    workers: int = Field(2, ge=1, le=64)


def create_app(workspace: Workspace) -> FastAPI:
    """Create the application that serves `workspace`."""
    settings = _load_settings()
    app = FastAPI(
        title="Governance API",
        version=__version__,
        description=f"Every request needs a token. The upload limit is {settings.max_upload_mb:,} MB.",
        # FastAPI's built-in documentation pages require no login, and load scripts from other hosts.
        openapi_url=None,
        redirect_slashes=False,
        # FastAPI's telemetry would capture request bodies wherever OpenTelemetry is configured.
        telemetry={"exclude": lambda scope: True, "auto_configure": False},
        lifespan=_manage_lifespan,
    )
    app.state.workspace = workspace
    app.state.settings = settings
    app.state.worker_pool = WorkerPool(workspace, settings.workers)
    app.state.trend_cache = TrendCache()
    app.state.verification = audit.VerificationState()
    app.state.login_limiter = CapacityLimiter(MAX_CONCURRENT_LOGINS)
    for router in _ROUTERS:
        app.include_router(router)
    for error_type in _HANDLED_ERRORS:
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(_SecurityHeadersMiddleware)
    return app


def _load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        details = error.errors()[0]
        variable_name = f"GOVERNANCE_{str(details['loc'][0]).upper()}"
        raise RefusedError(f"{variable_name}: {details['msg']}", found=str(details["input"])) from None


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncGenerator[None]:
    yield
    await run_in_threadpool(app.state.worker_pool.close)


class _SecurityHeadersMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self.app(scope, receive, send_with_headers)


def _handle_error(request: Request, error: Exception) -> Response:
    problem = convert_to_problem(error, request.app.state.workspace.home)
    path = request.scope["path"]
    # An unexpected error is handled outside the middleware, so the headers are set here too.
    headers = SECURITY_HEADERS | dict(getattr(error, "headers", None) or {})
    if path.startswith("/api/") or path in ("/healthz", "/openapi.json"):
        challenge = {"www-authenticate": "Bearer"} if problem.status == 401 else {}
        return JSONResponse(asdict(problem), problem.status, headers | challenge)
    if problem.status == 401:
        return _redirect_to_login(request, path)
    if "route" not in request.scope:
        request.state.workspace = authenticate_session(request)
    response = render_page(request, "problem", problem.status, problem=problem)
    response.headers.update(headers)
    return response


def _redirect_to_login(request: Request, path: str) -> Response:
    is_post = request.method == "POST"
    # After login, return only to a GET page or to a signature form, which posts to its own URL.
    can_return = "/sign/" in path if is_post else path != "/"
    return_url = build_url(path, **request.query_params) if can_return else None
    return RedirectResponse(build_url("/login", then=return_url, lapsed=1 if is_post else None), 303)


@public_router.get("/healthz")
def check_health(request: Request) -> dict[str, str]:
    """Report whether the log can be read."""
    return {"status": "ok" if request.app.state.workspace.views.get_log_size() else "empty"}


@public_router.get("/console.css")
async def get_stylesheet() -> Response:
    """Return the console's stylesheet."""
    return Response(read_stylesheet(), media_type="text/css", headers={"cache-control": "max-age=86400"})


@documentation_router.get("/openapi.json")
def get_openapi_schema(request: Request) -> Response:
    """Return the OpenAPI schema."""
    return JSONResponse(request.app.openapi())


@documentation_router.get("/docs")
def show_api_reference(request: Request) -> Response:
    """Render the OpenAPI schema as a page."""
    return render_page(request, "api", schema=request.app.openapi())
