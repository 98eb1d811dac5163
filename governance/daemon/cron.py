"""Cron expressions, as run times and as period boundaries."""

from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from itertools import chain, pairwise

from cronsim import CronSim, CronSimError

from governance.periods import MICROSECOND, Period

CRON_BY_INTERVAL = {
    "day": "0 0 * * *",
    "week": "0 0 * * 1",
    "month": "0 0 1 * *",
    "quarter": "0 0 1 */3 *",
    "year": "0 0 1 1 *",
}
_CRON_BY_MACRO = {
    "@hourly": "0 * * * *",
    "@daily": CRON_BY_INTERVAL["day"],
    "@weekly": "0 0 * * 0",
    "@monthly": CRON_BY_INTERVAL["month"],
    "@yearly": CRON_BY_INTERVAL["year"],
}


def parse_cron_expression(text: str) -> str:
    """Return `text`, a cron expression or macro, as five fields. Raise `ValueError` if it is invalid."""
    expression = _CRON_BY_MACRO.get(text.strip(), text)
    try:
        if (field_count := len(expression.split())) != 5:
            raise CronSimError(f"expected five fields, got {field_count}")
        next(CronSim(expression, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(f'is not a cron expression such as "0 6 * * 1": {str(error).lower()}') from None
    return expression


def parse_interval(text: str) -> str:
    """Return the cron expression for the period boundaries in `text`, an interval name or an expression."""
    interval_name = text.strip().lower()
    if len(text.split()) == 1 and interval_name not in CRON_BY_INTERVAL:
        raise ValueError(
            f"must be {', '.join(CRON_BY_INTERVAL)}, or a cron expression for the periods' start times"
        )
    return CRON_BY_INTERVAL.get(interval_name) or parse_cron_expression(text)


def iter_run_times(expression: str, after: datetime, timezone: tzinfo) -> Iterator[datetime]:
    """Yield the times later than `after` that match `expression` in `timezone`.

    They are in UTC, since Python compares times in one zone by wall clock, which repeats an hour each year.
    """
    run_times = (time.astimezone(UTC) for time in CronSim(expression, after.astimezone(timezone)))
    return (time for time in run_times if time > after)


def iter_periods(expression: str, start: datetime, timezone: tzinfo) -> Iterator[Period]:
    """Yield consecutive periods with boundaries at `expression` in `timezone`, indefinitely.

    The first begins at `start`, so it may be partial.
    """
    boundaries = chain([start], iter_run_times(expression, start, timezone))
    return (Period.from_bounds(*bounds, timezone) for bounds in pairwise(boundaries))


def find_period(expression: str, timestamp: datetime, timezone: tzinfo) -> Period:
    """Return the period with boundaries at `expression` in `timezone` that contains `timestamp`."""
    local_boundaries = CronSim(expression, (timestamp + MICROSECOND).astimezone(timezone), reverse=True)
    boundaries = (boundary.astimezone(UTC) for boundary in local_boundaries)
    start = next(boundary for boundary in boundaries if boundary <= timestamp)
    return next(period for period in iter_periods(expression, start, timezone) if timestamp < period.end)
