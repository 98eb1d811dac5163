"""The health of a device's feed: its volume against earlier batches, and the built-in rule on its scores."""

from calendar import SATURDAY, SUNDAY
from collections import defaultdict
from datetime import timedelta, tzinfo
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from governance.evaluation.periods import BatchAttribution
from governance.history.records import BatchSizeRecord
from governance.history.repository import DeviceHistory
from governance.metrics.drift.feed import is_rate_change_significant
from governance.metrics.results import Figure, Figures
from governance.metrics.summary import Summary
from governance.periods import Period
from governance.policy.outcomes import RuleState
from governance.policy.rule_inputs import RuleInputs
from governance.policy.rules import evaluate_rule
from governance.policy.schema import Policy, Rule
from governance.policy.state import RuleResult

BASELINE_BATCH_COUNT = 28
# For an undated batch, which has no daily rate. A one-day batch after monthly ones is a drop of 0.97.
MIN_UNDATED_DROP = 0.975

# Part of every policy.
SCORE_SCALE_RULE = Rule(
    id="score-scale",
    when="drift.output_scale > 0",
    then="ALARM",
    rationale="The scores are on another scale than the golden set's, such as percent or logits, "
    "so the figures and the threshold do not apply to them.",
)


class Volume(NamedTuple):
    """The size and period of one batch."""

    period: Period
    row_count: int
    patient_count: int | None

    @property
    def days(self) -> float:
        """The period's duration. A batch that is dated by its entry has none, and counts as one day."""
        if self.period.source == "entry":
            return 1
        return (self.period.end - self.period.start) / timedelta(days=1)

    @property
    def rows_per_day(self) -> float:
        """The mean row count per day of the period."""
        return self.row_count / self.days


def evaluate_builtin_rules(batch: RuleInputs | None, policy: Policy) -> list[RuleResult]:
    """Return the result of the built-in alarm rule under `policy`, only if it fired on `batch`.

    A pass alone must not clear a batch.
    """
    results = [evaluate_rule(SCORE_SCALE_RULE, batch, policy)] if batch else []
    return [result for result in results if result.state is RuleState.FIRED]


def compute_volume_figures(
    history: DeviceHistory, attribution: BatchAttribution, batch_summary: Summary
) -> Figures:
    """Return `drift.volume_drop` against `history` for the batch with `attribution` and `batch_summary`."""
    current = Volume(attribution.period, batch_summary.rows, batch_summary.patients)
    records = history.iter_batch_records_before(
        BatchSizeRecord, attribution.period, history.state.iterations, expected_count=BASELINE_BATCH_COUNT
    )
    earlier = [
        Volume(record.period, record.row_count, record.patient_count)
        for record in islice(records, BASELINE_BATCH_COUNT)
        if record.iteration not in attribution.corrects and record.row_count is not None
    ]
    return {"drift.volume_drop": compute_volume_drop(current, earlier, history.policy.zone)}


def compute_volume_drop(current: Volume, earlier: list[Volume], timezone: tzinfo) -> Figure:
    """Return the relative drop in rows per day of `current` from `earlier` batches, or 0 if not significant.

    `timezone` determines each batch's day of the week.
    """
    is_undated = current.period.source == "entry"
    comparable = [volume for volume in earlier if (volume.period.source == "entry") == is_undated]
    if (baseline := _select_baseline(current, comparable, timezone)) is None:
        return Figure(applicable=False, reason="there is no earlier batch of a comparable period")
    drop = 1 - current.rows_per_day / baseline.rows_per_day
    if current.period.source != "stated":
        # One outlying timestamp extends the period, so the row count itself must have fallen too.
        drop = min(drop, 1 - current.row_count / baseline.row_count)
    if is_undated and drop < MIN_UNDATED_DROP:
        return Figure(value=0)
    baseline_count = baseline.row_count
    current_count = current.row_count
    if baseline.patient_count and current.patient_count:
        baseline_count = baseline.patient_count
        current_count = current.patient_count
    if drop <= 0 or not is_rate_change_significant(
        baseline_count, baseline.days, current_count, current.days
    ):
        return Figure(value=0)
    return Figure(value=round(drop, 6))


def _select_baseline(current: Volume, earlier: list[Volume], timezone: tzinfo) -> Volume | None:
    """Return the batch of median volume; for a period under a week, that of the lowest-volume weekday.

    A public holiday is then compared with the volume of a weekend.
    """
    if not earlier:
        return None
    if current.days > 6.5:
        return _select_median(earlier)
    volumes_by_weekday = defaultdict(list)
    for volume in earlier:
        volumes_by_weekday[volume.period.start.astimezone(timezone).weekday()].append(volume)
    weekday = current.period.start.astimezone(timezone).weekday()
    if (
        weekday in (SATURDAY, SUNDAY)
        and weekday not in volumes_by_weekday
        and current.period.source != "entry"
    ):
        return None
    return min(map(_select_median, volumes_by_weekday.values()), key=attrgetter("rows_per_day"))


def _select_median(volumes: list[Volume]) -> Volume:
    return sorted(volumes, key=attrgetter("rows_per_day"))[len(volumes) // 2]
