"""Declarations of command groups, arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from governance.errors import RefusedError


def create_group(help_text: str = "") -> typer.Typer:
    """Create a command group with `help_text`, as plain text: rich would double the time of --help."""
    return typer.Typer(
        description=help_text,
        no_args_is_help=True,
        rich_markup_mode=None,
        add_completion=False,
        pretty_exceptions_enable=False,
    )


def declare_argument(metavar: str, help_text: str | None = None) -> Any:
    """Declare a positional argument, which --help shows as `metavar` with `help_text`."""
    return typer.Argument(metavar=metavar, description=help_text)


def declare_option(usage: str, help_text: str, *, show_default: bool = False, **limits: Any) -> Any:
    """Declare the option in `usage`, such as "--limit N" or "--once", with `help_text`.

    --help shows its default if `show_default` is true. `limits` are inclusive bounds, `ge` and `le`.
    """
    name, _, metavar = usage.partition(" ")
    return typer.Option(
        name, metavar=metavar or None, description=help_text, show_default=show_default, **limits
    )


def parse_assignments(arguments: list[str] | None, usage: str) -> dict[str, str]:
    """Parse NAME=VALUE `arguments` into a dict. An error message quotes `usage`."""
    values_by_name: dict[str, str] = {}
    for argument in arguments or ():
        name, _, value = argument.partition("=")
        if not value:
            raise RefusedError(f"expected {usage}, got an argument with no value", found=argument)
        if name in values_by_name:
            raise RefusedError(f"expected {usage} with each name once, got a duplicate name", found=name)
        values_by_name[name] = value
    return values_by_name


DeviceArgument = Annotated[str, declare_argument("DEVICE", "The device id, as in its policy.")]
VersionArgument = Annotated[str, declare_argument("VERSION", "The version name.")]
PolicyArgument = Annotated[Path, declare_argument("POLICY", "A policy file, in TOML.")]
ReasonOption = Annotated[str, declare_option("--reason TEXT", "The reason, which the audit log records.")]
TaskOption = Annotated[
    str | None, declare_option("--task TASK", "binary, multiclass, regression or per_case.")
]
ThresholdOption = Annotated[
    float | None, declare_option("--threshold NUMBER", "The lowest score that a binary model flags.")
]
