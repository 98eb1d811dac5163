"""The daemon's operational log: one JSON object per line, on standard error."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path
from traceback import extract_tb

from governance.errors import GovernanceError, RefusedError
from governance.periods import format_timestamp

_logger = logging.getLogger("governance.daemon")
_logger.addHandler(logging.NullHandler())


def configure_logging() -> None:
    """Write the daemon's events to standard error, and discard all other log records and warnings."""
    _logger.addHandler(logging.StreamHandler())
    _logger.setLevel(logging.INFO)
    _logger.propagate = False
    # Library messages can contain URLs with secrets, and values from queries.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)


def log_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    """Log `event` at `level`, with those `fields` that are not None."""
    record = {
        "time": format_timestamp(datetime.now(UTC)),
        "level": logging.getLevelName(level).lower(),
        "event": event,
    }
    _logger.log(
        level, json.dumps(record | {name: value for name, value in fields.items() if value is not None})
    )


def describe_error(error: BaseException) -> str:
    """Return a description of `error` that contains no secret and no cell value."""
    if isinstance(error, RefusedError):
        return error.loggable
    if isinstance(error, GovernanceError) or (isinstance(error, OSError) and error.errno):
        return str(error)
    frames = extract_tb(error.__traceback__)[-4:]
    locations = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"internal error: {type(error).__name__} at {locations}"


def log_late_rows(device: str, message: str) -> None:
    """Log `message`, which describes the correction of a batch of `device`."""
    log_event("late_rows", logging.WARNING, device=device, message=message)
