"""Killing a process at a chosen call."""

import signal
import subprocess
import sys

from tests.daemon.helpers import create_environment

SCRIPT = """
import os, pkgutil, signal, sys
from governance.cli import main

owner_name, attribute = sys.argv.pop(1).rsplit(".", 1)
remaining_calls = int(sys.argv.pop(1))
owner = pkgutil.resolve_name(owner_name)
original = getattr(owner, attribute)

def call_or_kill(*arguments, **options):
    global remaining_calls
    remaining_calls -= 1
    if not remaining_calls:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments, **options)

setattr(owner, attribute, call_or_kill)
main()
"""


def run_until_killed(home, function_name, *arguments, call_number=1, database_url=None):
    """Run `governance` with `arguments`, and send it SIGKILL on entry to that call of `function_name`."""
    command = [sys.executable, "-c", SCRIPT, function_name, str(call_number), *map(str, arguments)]
    variables = create_environment(home, {"GOVERNANCE_DATABASE_URL": database_url or ""})
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == -signal.SIGKILL, result.stderr
