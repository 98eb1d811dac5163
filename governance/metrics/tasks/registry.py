"""The registry of task types."""

from importlib import import_module

from governance.metrics.results import InvalidParameterError
from governance.metrics.tasks.base import TaskSpec

DEFAULT_TASK = "binary"
# Each module defines `TASK_SPEC`. It is imported on first use, so a task's imports delay no other task.
TASK_MODULES = {
    "binary": "governance.metrics.tasks.binary",
    "multiclass": "governance.metrics.tasks.multiclass",
    "regression": "governance.metrics.tasks.regression",
    "per_case": "governance.metrics.tasks.per_case",
}


def validate_task_name(name: str) -> str:
    """Return `name`, or raise `InvalidParameterError` if no task is registered under it."""
    if name not in TASK_MODULES:
        raise InvalidParameterError(f"task must be one of {', '.join(TASK_MODULES)}, not {name!r}")
    return name


def get_task_spec(name: str) -> TaskSpec:
    """Return the declaration of the task registered as `name`."""
    task_spec: TaskSpec = import_module(TASK_MODULES[validate_task_name(name)]).TASK_SPEC
    return task_spec
