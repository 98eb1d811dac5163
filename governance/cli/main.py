"""The entry point: global options and exit codes."""

import gc
import json
import os
import re
import sys
from argparse import ArgumentError, ArgumentParser
from pathlib import Path

lazy from typer import Exit

from governance.errors import GovernanceError, RefusedError
lazy from governance.cli.app import app
lazy from governance.cli.context import GlobalOptions
lazy from governance.cli.output import escape_control_characters

USAGE_EXIT_CODE = 2


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv[1:]`) and exit with its exit code."""
    # The computation is multithreaded already; idle BLAS threads would only busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Most objects are created by imports and live until exit, so early garbage collection only costs time.
    gc.set_threshold(250_000)

    options = GlobalOptions()
    try:
        options, command_arguments = _parse_global_options(arguments)
        _validate_encoding(command_arguments)
        app(command_arguments, prog_name="governance", obj=options)
    except SystemExit as system_exit:
        # A command that raised `Exit` has printed its result. Typer reports usage errors as text only.
        is_usage_error = system_exit.code == USAGE_EXIT_CODE and not isinstance(system_exit.__context__, Exit)
        if is_usage_error and options.as_json:
            print(json.dumps({"error": "invalid command line; see --help"}))
        raise
    except (GovernanceError, OSError) as error:
        prefix = "Refused" if isinstance(error, RefusedError) else "Failed"
        print(f"{prefix}: {escape_control_characters(error)}", file=sys.stderr)
        if options.as_json:
            print(json.dumps({"error": str(error)}))
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        gc.freeze()  # Skip the full garbage collection at interpreter exit.


def _parse_global_options(arguments: list[str] | None) -> tuple[GlobalOptions, list[str]]:
    """Split `arguments` into the global options and the rest. Typer accepts these only before the command."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--json", action="store_true", dest="as_json")
    parser.add_argument("--user", default=os.environ.get("GOVERNANCE_USER"))
    try:
        namespace, command_arguments = parser.parse_known_args(arguments)
    except ArgumentError as error:
        raise RefusedError(str(error)) from None
    return GlobalOptions(**vars(namespace)), command_arguments


def _validate_encoding(arguments: list[str]) -> None:
    """Reject any of `arguments` that contains undecodable bytes, unless it is an existing path."""
    for argument in arguments:
        if re.search("[\ud800-\udfff]", argument) and not Path(argument).exists():
            raise RefusedError(f"the argument {argument!a} is not valid UTF-8")
