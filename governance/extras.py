"""Importing the packages of optional extras."""

from importlib import import_module
from types import ModuleType

from governance.errors import RefusedError


def import_extra(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import `module_name`, or raise an error that names the `extra` that `purpose` needs."""
    try:
        return import_module(module_name)
    except ImportError:
        raise RefusedError(
            f"{purpose} requires {module_name}; install it with: pip install 'governance[{extra}]'"
        ) from None
