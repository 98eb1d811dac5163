"""Per-invocation state: the global options, credentials and the open workspace."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import typer

from governance.cli.output import escape_control_characters
from governance.errors import NotAllowedError
lazy from governance.workspace import Workspace


@dataclass(frozen=True)
class GlobalOptions:
    """--home, --json and --user, which may appear anywhere on the command line."""

    home: Path | None = None
    as_json: bool = False
    user: str | None = None


class Context(typer.Context):
    """The type of a command's `context` parameter. `main` passes the global options as `obj`."""

    obj: GlobalOptions


def open_workspace(context: Context) -> Workspace:
    """Open the workspace of `context` as --user, else as GOVERNANCE_TOKEN, else as the system user."""
    workspace = Workspace(context.obj.home)
    if context.obj.user:
        return workspace.login(*read_credentials(context))
    if token := os.environ.get("GOVERNANCE_TOKEN"):
        return workspace.with_token(token)
    return workspace


def read_credentials(context: Context) -> tuple[str, str]:
    """Return the --user of `context` and that account's password. The password is not cached."""
    if not (user := context.obj.user):
        raise NotAllowedError("signing requires an account: pass --user NAME")
    return user, read_secret(f"Password for {user}", "GOVERNANCE_PASSWORD")


def read_secret(prompt: str, variable_name: str, *, confirm: bool = False) -> str:
    """Read a secret from the environment variable `variable_name`, standard input or the terminal.

    On a terminal, show `prompt`, and ask twice if `confirm` is true. A secret is never a command-line
    argument, because other users can list those.
    """
    if value := os.environ.get(variable_name):
        return value
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    prompt = escape_control_characters(prompt)
    return str(typer.prompt(prompt, hide_input=True, confirmation_prompt=confirm, err=True))
