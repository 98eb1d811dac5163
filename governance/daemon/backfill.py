"""Evaluate past data period by period, from a table with a time column or from the device's SQL source."""

from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from functools import partial
from itertools import islice, takewhile

import polars as pl

from governance.daemon.cron import find_period, iter_periods, parse_interval
from governance.daemon.job_runner import JobRunner
from governance.daemon.settings import SqlSettings
from governance.daemon.sources.sql import SqlSource, create_coverage_predicate
from governance.daemon.submissions import SubmissionResult, submit_input
from governance.errors import RefusedError
from governance.evidence.store import Source
from governance.hashing import hash_values
from governance.history.entries import Iteration
from governance.ingest.batch import split_by_period
from governance.periods import Period, format_period_bounds, parse_period
from governance.workspace import Workspace

MAX_PERIOD_COUNT = 10_000
_UNBOUNDED_RANGE = datetime(1800, 1, 1, tzinfo=UTC), datetime(2300, 1, 1, tzinfo=UTC)


def backfill_from_table(
    workspace: Workspace,
    device: str,
    file: Source,
    interval: str,
    time_range: str | None,
    scored_by: str | None,
) -> Iterator[SubmissionResult]:
    """Evaluate the cases of `device` in `file`, once per `interval`, and record them in `workspace`.

    `scored_by` is the version that scored them. `time_range` (START/END) limits the periods, which by default
    are the full periods that span the cases.
    """
    workspace.require_permission("submit")
    with workspace.record_refusals("backfill", device), workspace.store.stage(file, "batch") as staged_file:
        policy = workspace.monitoring.get_policy(device)
        timezone = workspace.monitoring.get_timezone(device)
        expression = _parse_interval_option(interval)
        (cases,) = split_by_period(staged_file, policy, _UNBOUNDED_RANGE)
        sha256 = staged_file.evidence.sha256
        case_times = cases[str(policy.columns.time)]
        if time_range:
            full_period = parse_period(time_range, timezone)
        else:
            first_period, last_period = (
                find_period(expression, time, timezone) for time in case_times.sort().gather([0, -1])
            )
            full_period = Period.from_bounds(first_period.start, last_period.end, timezone)
        batches = [
            (period, cases.filter(case_times.is_between(period.start, period.end, closed="left")))
            for period in _split_period(full_period, expression, timezone, workspace.log.clock())
        ]
        # One mistyped year would otherwise fill the log with empty periods.
        empty_count = sum(rows.is_empty() for _, rows in batches)
        if empty_count > max(10, len(batches) / 2):
            raise RefusedError(
                f"{empty_count:,} of the {len(batches):,} periods in {full_period.label} have no cases; "
                "check the time column, or set --every and --period",
                file=staged_file.name,
            )

    def evaluate_batch(period: Period, rows: pl.DataFrame, workspace: Workspace) -> list[Iteration]:
        if rows.is_empty():
            raise RefusedError(f"has no cases in the period {period.label}", file=staged_file.name)
        return [
            workspace.evaluate(device, batch=rows, period=format_period_bounds(period), scored_by=scored_by)
        ]

    for period, rows in batches:
        key = hash_values("backfill", device, format_period_bounds(period), sha256, scored_by)
        yield submit_input(
            workspace, f"batch {period.label}", device, partial(evaluate_batch, period, rows), key
        )[0]


def backfill_from_sql(
    workspace: Workspace,
    device: str,
    settings: SqlSettings,
    interval: str | None,
    time_range: str,
    scored_by: str | None,
) -> Iterator[SubmissionResult]:
    """Query the source in `settings` for the periods and late rows of `device` that `workspace` lacks.

    `time_range` (START/END) limits the periods, `interval` overrides the source's period length, and
    `scored_by` is the version that scored the cases.
    """
    workspace.require_permission("submit")
    timezone = workspace.monitoring.get_timezone(device)
    source = SqlSource(JobRunner(workspace), device, settings)
    full_period = parse_period(time_range, timezone)
    is_covered = create_coverage_predicate(workspace, device, full_period.start)
    expression = _parse_interval_option(interval or str(settings.every))
    for period in _split_period(full_period, expression, timezone, workspace.log.clock()):
        if is_covered(period):
            yield from source.recheck_period(period)
        else:
            key = hash_values("backfill", device, format_period_bounds(period), workspace.log.clock())
            callback = partial(source.submit_batch, period, scored_by=scored_by)
            yield submit_input(workspace, f"batch {period.label}", device, callback, key)[0]


def _parse_interval_option(interval: str) -> str:
    try:
        return parse_interval(interval)
    except ValueError as error:
        raise RefusedError(f"--every {error}") from None


def _split_period(full_period: Period, expression: str, timezone: tzinfo, now: datetime) -> list[Period]:
    unclipped_periods = takewhile(
        lambda period: period.start < full_period.end, iter_periods(expression, full_period.start, timezone)
    )
    periods = [
        Period.from_bounds(period.start, min(period.end, full_period.end), timezone)
        for period in islice(unclipped_periods, MAX_PERIOD_COUNT + 1)
    ]
    if len(periods) > MAX_PERIOD_COUNT:
        raise RefusedError(
            f"{full_period.label} has more than {MAX_PERIOD_COUNT:,} periods; set --every and --period"
        )
    # An evaluated period accepts no further cases.
    if periods[-1].end > now:
        raise RefusedError(
            f"the period {periods[-1].label} has not ended; set an earlier end with --period START/END"
        )
    return periods
