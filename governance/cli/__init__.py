"""The command-line interface. Its imports are lazy, so that each command loads only what it uses."""

from governance.cli.main import main

__all__ = ["main"]
