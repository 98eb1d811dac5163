"""Rendering of the console's templates."""

from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from html import escape
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment

from governance import __version__
from governance.filesystem import get_packaged_directory
from governance.history.registry import TITLES_BY_KIND
from governance.policy.metric_names import strip_scope
from governance.presentation.chart_registry import TEMPLATE_CHARTS
from governance.presentation.templating import create_environment
from governance.web.auth import compute_csrf_token

# The fields that a table of entries shows.
ENTRY_ROW_FIELDS = (
    "time",
    "kind",
    "device",
    "actor",
    "iteration",
    "version",
    "scored_by",
    "decision",
    "alarm",
    "fired",
    "signature",
    "released",
    "corrects",
    "message",
    "cause",
    "change",
)


@dataclass(frozen=True)
class _EditableText:
    """A form field's value. It is escaped, but keeps its control characters because it is resubmitted."""

    text: str

    def __html__(self) -> str:
        return escape(self.text)


def render_page(
    request: Request, template_name: str, status_code: int = 200, /, **variables: Any
) -> HTMLResponse:
    """Render the console template `template_name` for `request`, with `variables` and `status_code`."""
    workspace = getattr(request.state, "workspace", None)
    common_variables = {
        "request": request,
        "user_name": workspace.actor["name"] if workspace else None,
        "permissions": workspace.permissions if workspace else frozenset(),
        "csrf_token": compute_csrf_token(request),
        "problem": None,
        "verification": request.app.state.verification,
    }
    template = _get_environment().get_template(f"console/{template_name}.html")
    return HTMLResponse(template.render(common_variables | variables), status_code)


def has_template(template_name: str) -> bool:
    """Return whether the console template `template_name` exists."""
    return (get_packaged_directory("templates") / f"console/{template_name}.html").is_file()


def build_url(path: str, /, **query: object) -> str:
    """Return `path` with the `query` parameters that are not None."""
    parameters = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(parameters)}" if parameters else path


@cache
def read_stylesheet() -> bytes:
    """Return the content of console.css."""
    return (get_packaged_directory("templates") / "console/console.css").read_bytes()


def _format_sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."


@cache
def _get_environment() -> Environment:
    environment = create_environment()
    environment.auto_reload = False
    environment.globals |= {
        "charts": TEMPLATE_CHARTS,
        "strip_scope": strip_scope,
        "build_url": build_url,
        "TITLES_BY_KIND": TITLES_BY_KIND,
        "software_version": __version__,
        "stylesheet_hash": sha256(read_stylesheet()).hexdigest()[:12],
    }
    environment.filters |= {"escape_editable": _EditableText, "format_sentence": _format_sentence}
    return environment
