"""Fetching one period's rows from a source database.

Driver messages quote URLs and cell values, so only the type and code of an error are propagated.
"""

import re
from zoneinfo import ZoneInfo

from sqlalchemy import Engine, NullPool, create_engine, make_url, text
from sqlalchemy.exc import NoSuchModuleError
lazy import polars as pl

from governance.errors import GovernanceError, RefusedError
from governance.ingest.readers.sql_dialects import (
    BOUND_PARAMETER,
    RESULT_NAME,
    MissingTimezoneError,
    Query,
    configure_url,
    get_error_code,
    run_query,
)
from governance.periods import Period


def list_parameters(query: str) -> set[str]:
    """Return the names of the bind parameters in `query`."""
    return set(text(_parenthesize_casts(query)).compile().params)


def check_url(url: str) -> None:
    """Raise `RefusedError` unless `url` is valid and its driver is installed. No connection is opened."""
    _create_engine(url, timeout_seconds=1).dispose()


def fetch_rows(
    url: str, query: str, period: Period, timezone: ZoneInfo, timeout_seconds: int
) -> pl.DataFrame:
    """Run `query` on `url` within `timeout_seconds`, with :start and :end bound to `period` in `timezone`.

    Nothing is committed.
    """
    failure_message = "the source database cannot be reached"
    try:
        with _create_engine(url, timeout_seconds).connect() as connection:
            failure_message = "the query failed"
            rows = run_query(connection, Query(_parenthesize_casts(query), period, timezone, timeout_seconds))
    except RefusedError as error:
        if error.file != RESULT_NAME:  # An invalid URL is a configuration error, not invalid data.
            raise GovernanceError(error.loggable) from None
        raise
    except MissingTimezoneError:
        raise
    except Exception as error:
        error_type = type(getattr(error, "orig", None) or error)
        code = get_error_code(error)
        raise GovernanceError(
            f"{failure_message} ({error_type.__name__}{f', {code}' if code else ''})"
        ) from None
    if rows.is_empty():
        raise RefusedError("has no rows", file=RESULT_NAME)
    return rows


def _parenthesize_casts(query: str) -> str:
    """Parenthesize each parameter in `query` that has a cast: SQLAlchemy misparses `:start::date`."""
    return re.sub(f"{BOUND_PARAMETER}(?=::)", r"(\g<0>)", query)


def _create_engine(url: str, timeout_seconds: int) -> Engine:
    try:
        parsed_url = configure_url(make_url(url), timeout_seconds)
        return create_engine(parsed_url, poolclass=NullPool, hide_parameters=True)
    except NoSuchModuleError:
        raise RefusedError(
            f"no SQLAlchemy dialect named {parsed_url.drivername!r} is installed; "
            "check the URL's scheme, or install the package that provides it"
        ) from None
    except ImportError as error:
        raise RefusedError(f"the database's driver is not installed: {error.name}") from None
    except Exception:
        raise RefusedError(
            "the URL must be a SQLAlchemy URL, such as postgresql://USER@HOST/DATABASE"
        ) from None
