"""The period of a batch, the batches that it supersedes, and the version that scored it."""

from datetime import datetime, time, timedelta
from typing import NamedTuple

from governance.errors import RefusedError
from governance.evaluation.submission import Submission
from governance.history.records import BatchFileRecord, BatchRecord
from governance.history.repository import DeviceHistory
from governance.periods import MICROSECOND, Period, format_timestamp

# The search for a resubmitted file may read every batch.
_FILE_SEARCH_PAGE_SIZE = 500


class BatchAttribution(NamedTuple):
    """A batch's period, the iterations that it supersedes, and the name of the version that scored it."""

    period: Period
    corrects: list[int]
    scored_by: str | None


def attribute_batch(
    history: DeviceHistory,
    submission: Submission,
    time_range: tuple[datetime, datetime] | None,
    now: datetime,
) -> BatchAttribution:
    """Return the period, superseded batches in `history` and scoring version of the batch of `submission`.

    Without a period in `submission`, use `time_range`, the bounds of its time column, or else `now`.
    """
    if submission.period and submission.corrects is not None:
        return BatchAttribution(submission.period, submission.corrects, submission.scored_by)
    timezone = history.policy.zone
    period = exact_period = submission.period or Period.from_bounds(now, now + MICROSECOND, timezone, "entry")
    if time_range and not submission.period:
        first_time, last_time = time_range
        if first_time <= now:
            # One outlying time in the future would make this batch the latest permanently.
            last_time = min(last_time, now)
        exact_period = Period.from_bounds(first_time, last_time + MICROSECOND, timezone, "time column")
        # Record whole days, since each exact time belongs to one patient.
        first_day = datetime.combine(first_time.astimezone(timezone), time(), timezone)
        last_day = datetime.combine(last_time.astimezone(timezone), time(), timezone)
        period = Period.from_bounds(first_day, last_day + timedelta(days=1), timezone, "time column")

    superseded = _find_superseded_batches(history, submission, period)
    if submission.retest and superseded and period.source == "entry":
        period = exact_period = superseded[0].period
    scored_by = submission.scored_by or _infer_scoring_version(history, exact_period, superseded)
    return BatchAttribution(period, [record.iteration for record in superseded], scored_by)


def _find_superseded_batches(
    history: DeviceHistory, submission: Submission, period: Period
) -> list[BatchRecord]:
    superseded: dict[int, BatchRecord] = {}
    if (submission.correction or submission.retest) and (file := submission.files.get("batch")):
        # A resubmitted file supersedes its earlier submission, which also corrects a mistyped period.
        for file_record in history.iter_batch_records(BatchFileRecord, expected_count=_FILE_SEARCH_PAGE_SIZE):
            if file_record.file and file_record.file.sha256 == file.evidence.sha256:
                superseded[file_record.iteration] = file_record
                break
    overlapping = history.iter_batch_records(
        BatchRecord, starts_before=format_timestamp(period.end), ends_after=format_timestamp(period.start)
    )
    for record in overlapping:
        is_retested = (
            submission.retest and record.period.label == period.label and "batch" not in submission.files
        )
        if submission.correction or is_retested:
            superseded[record.iteration] = record
        elif record.iteration not in superseded and period.source == record.period.source == "stated":
            raise RefusedError(
                f"the period {period.label} overlaps {record.period.label} (iteration {record.iteration}); "
                "to replace that batch, add --correction"
            )
    return list(superseded.values())


def _infer_scoring_version(
    history: DeviceHistory, period: Period, superseded: list[BatchRecord]
) -> str | None:
    """Return the version that was live in `period`. Never guess: a wrong threshold gives wrong figures."""
    state = history.state
    if state.released is None:
        return None
    if history.policy.device.deployment == "on_release":
        # A resubmitted batch predates any release since its first submission.
        earlier_versions = {record.scored_by for record in superseded}
        if len(earlier_versions) > 1:
            raise RefusedError(
                "cannot infer scored_by: the superseded batches are of several versions "
                f"({', '.join(sorted(map(str, earlier_versions)))}); add --scored-by"
            )
        if earlier_versions:
            return earlier_versions.pop()
        return state.deployed.version if state.suspended and state.deployed else state.released.version

    deployments = history.deployments
    before_period = [
        deployment for deployment in deployments if deployment.time is None or deployment.time <= period.start
    ]
    during_period = [
        deployment
        for deployment in deployments
        if deployment.time and period.start < deployment.time < period.end
    ]
    live_versions = {deployment.version for deployment in before_period[-1:] + during_period}
    if before_period and len(live_versions) == 1:
        return live_versions.pop()
    if not state.several_released:
        return state.released.version
    if len(live_versions) > 1:
        raise RefusedError(
            f"cannot infer scored_by: the live version changed during {period.label}. Split the batch "
            "at the change, or specify the version that scored it with --scored-by"
        )
    raise RefusedError(
        f"cannot infer scored_by: no version is recorded as deployed throughout {period.label}. Specify "
        "the version that scored this batch with --scored-by, or run `governance deployed "
        f"{history.device} VERSION --at TIME`"
    )
