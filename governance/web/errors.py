"""Error responses. They never contain a path on the server."""

import logging
from dataclasses import astuple, dataclass
from pathlib import Path

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from governance.audit.errors import AlteredEntryError, IntegrityError
from governance.errors import GovernanceError, NotAllowedError, NotFoundError, RefusedError
from governance.evidence.store import ErasedError
from governance.workspace import TooManyAttemptsError

logger = logging.getLogger("governance.web")

MAX_VALIDATION_ERRORS = 10
# Subclasses come before their base classes.
_STATUS_CODES = {TooManyAttemptsError: 429, NotAllowedError: 403, NotFoundError: 404, RefusedError: 422}
_INVALID_JSON_ERROR_TYPES = ("json_invalid", "model_attributes_type")


@dataclass
class Problem(Exception):
    """The `status` code and `error` message of a failed request, with the location of any invalid input."""

    status: int
    error: str
    file: str | None = None
    column: str | None = None
    row: int | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Problem, astuple(self)


def convert_to_problem(error: Exception, home: Path) -> Problem:
    """Return the client's view of `error`, without the workspace path `home`. Log any server error."""
    match error:
        case Problem():
            return error
        case HTTPException():
            return Problem(error.status_code, error.detail)
        case RequestValidationError():
            return _convert_validation_error(error)
        case RefusedError():
            status = next(code for error_type, code in _STATUS_CODES.items() if isinstance(error, error_type))
            message = error.loggable if str(home) in (error.found or "") else str(error)
            filename = error.file and Path(error.file).name
            return Problem(status, message.replace(str(home), "WORKSPACE"), filename, error.column, error.row)
        case ClientDisconnect():
            return Problem(400, "the client disconnected before sending the whole request")
        case ErasedError():
            return Problem(410, "a required file has been erased from the evidence store, or lost")
    logger.error("Failed: %s", error, exc_info=None if isinstance(error, GovernanceError) else error)
    if isinstance(error, AlteredEntryError):
        return Problem(500, str(error))
    if isinstance(error, IntegrityError):
        return Problem(
            500,
            "the audit log, its checkpoint or its evidence is not as it was written; "
            "run `governance audit verify` on the server for details",
        )
    return Problem(500, "internal server error; see the server's log for the cause")


def _convert_validation_error(error: RequestValidationError) -> Problem:
    field_errors = error.errors()
    if any(field_error["type"] in _INVALID_JSON_ERROR_TYPES for field_error in field_errors):
        return Problem(400, "send a JSON object, with the header `Content-Type: application/json`")
    # The submitted values are omitted, because one may be a password.
    messages = [
        f"{field_error['loc'][-1]}: {field_error['msg']}"
        for field_error in field_errors[:MAX_VALIDATION_ERRORS]
    ]
    return Problem(422, "; ".join(messages).replace("Value error, ", ""))
