"""Comparison of the system clock with the time of the log's last entry."""

from datetime import datetime, timedelta

from governance.audit.errors import ClockError

# The tolerated clock difference between machines that share a log.
MAX_SKEW = timedelta(minutes=5)
# Within this lag, a writer reuses the last entry's time, so that a suspension is never blocked.
MAX_LAG = timedelta(days=1)
MAX_GAP = timedelta(days=5 * 365)


def describe_clock_problem(clock_time: datetime, last_entry_time: datetime) -> str | None:
    """Return an error message if `clock_time` is implausible given `last_entry_time`, otherwise None."""
    if -MAX_SKEW <= clock_time - last_entry_time <= MAX_GAP:
        return None
    relation = "before" if clock_time < last_entry_time else f"over {MAX_GAP.days // 365} years after"
    return (
        f"the clock reads {clock_time:%Y-%m-%d %H:%M} UTC, {relation} the log's last entry, dated "
        f"{last_entry_time:%Y-%m-%d %H:%M} UTC. If the clock is wrong, set it. If it is right, record that "
        "with `governance audit correct-clock --reason TEXT`"
    )


def check_clock(clock_time: datetime, last_entry_time: datetime) -> None:
    """Raise `ClockError` if `clock_time` is over `MAX_LAG` before or `MAX_GAP` after `last_entry_time`."""
    if not -MAX_LAG <= clock_time - last_entry_time <= MAX_GAP:
        raise ClockError(f"{describe_clock_problem(clock_time, last_entry_time)}. Nothing was recorded.")
