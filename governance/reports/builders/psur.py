"""The contents of a periodic safety update report (PSUR)."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from governance.errors import RefusedError
from governance.history.dossier import count_months
from governance.history.dossier_sections import Incident, Psur, Regional
from governance.history.entries import Entry, Iteration, Subject
from governance.history.snapshot import CapaRecord, Event, Ledger, get_effective_time
from governance.metrics.results import strip_merged_suffix
from governance.periods import Period
from governance.policy.metric_names import FigureName, parse_figure_name
from governance.policy.outcomes import Alarm
from governance.presentation.findings import has_missing_rate_changed
from governance.presentation.metric_selection import (
    group_figures_by_metric,
    is_class_figure,
    select_defined_figures,
    select_trend_figures,
)
from governance.presentation.trend_charts import find_gaps
from governance.reports.builders.base import Contents, summarize_iterations
from governance.reports.spreads import Spread, compute_spreads

MAX_YEARS = 25
# The keys of an alarm in data.json.
_ALARM_FIELDS = {*Entry.model_fields, "iteration", "version", "decision", "alarm", "fired", "period", "capa"}


@dataclass(frozen=True)
class Column:
    """The data of the reporting period, or of a preceding period that it is compared with."""

    period: Period
    stated: Psur
    batches: list[Iteration]
    spreads: dict[str, Spread]
    # Every ALARM result, including those that late labels or a correction have superseded.
    alarms: list[Event]
    candidates: list[Event]


class Tally(NamedTuple):
    """One row of a table of incidents, complaints or sales."""

    basic_udi_di: str
    label: str
    region: str
    # The item count and the sales of each period, or None where the dossier omits them.
    counts: list[tuple[int | None, int | None]]


def build_psur(ledger: Ledger, period: Period) -> Contents:
    """Return the contents of the PSUR for `period` from `ledger`."""
    if period.end - period.start > timedelta(days=366 * MAX_YEARS):
        raise RefusedError(f"the report's period must be at most {MAX_YEARS} years", found=period.label)
    dossier = ledger.dossier
    policy = ledger.policy
    current = _build_column(ledger, period, is_detailed=True)
    preceding_periods = dossier.list_preceding_periods(period, ledger.zone)
    columns = [
        current,
        *(_build_column(ledger, preceding, is_detailed=False) for preceding in preceding_periods),
    ]
    candidates = [
        ledger.load_partial_iteration(event, lambda name: name.scope == "candidate" and name.is_overall)
        for event in current.candidates
    ]
    evaluations = ledger.find_events("iteration", "labels")
    events = [event for event in evaluations if _contains_time(period, get_effective_time(event))]
    event_seqs = {event.seq for event in events}
    capas = [capa for capa in ledger.capas.values() if _is_capa_in_period(capa, period)]
    capa_ids = {capa.id for capa in capas}
    signed_actions = [
        action
        for action in ledger.acts
        if action.kind != "report_approval"
        and (
            _contains_time(period, action.time)
            or action.signature.signed_seq in event_seqs
            or action.capa in capa_ids
        )
    ]
    figure_names = {
        strip_merged_suffix(name)
        for batch in current.batches
        for name in select_defined_figures(batch.figures)
    }
    # Labels often arrive after the report of their period, so an alarm that they raise is reported here.
    other_period_results = [
        ledger.load_partial_iteration(event, lambda name: False)
        for event in evaluations
        if _contains_time(period, event.time)
        and event.seq not in event_seqs
        and (event.decision or event.alarm is Alarm.ALARM)
    ]
    pooled_figures = {name: spread.pooled for name, spread in current.spreads.items() if spread.pooled}
    class_figures = {
        name: figure
        for name, figure in pooled_figures.items()
        if is_class_figure(parse_figure_name(name), policy)
    }
    duplicate_iterations = [
        event.iteration
        for event in ledger.duplicate_batches
        if _contains_time(period, get_effective_time(event))
    ]
    context = {
        "period": period,
        "stated": current.stated,
        "columns": columns,
        "tallies": partial(build_tallies, columns),
        "policy": policy,
        "batches": current.batches,
        "candidates": candidates,
        "alarms": [ledger.load_partial_iteration(event, lambda name: False) for event in current.alarms],
        "corrected": sorted({*ledger.state.superseded} & {event.iteration for event in events}),
        "unlabelled": [
            batch
            for batch in current.batches
            if batch.coverage < ledger.policy_at(batch.policy).evidence.min_label_coverage
        ],
        "duplicates": duplicate_iterations,
        **_build_coverage_context(ledger, period),
        "elsewhere": other_period_results,
        "trends": select_trend_figures(policy, figure_names),
        "pooled": {name: figure for name, figure in pooled_figures.items() if name not in class_figures},
        "classes": group_figures_by_metric(class_figures, "field"),
        "moved": _summarize_drift(current.batches),
        "months": count_months(period, ledger.zone),
        "capas": capas,
        "acts": signed_actions,
    }
    data = {
        "period": period,
        "statements": current.stated,
        "batches": summarize_iterations(current.batches),
        "duplicate_iterations": duplicate_iterations,
        "candidates": summarize_iterations(candidates),
        "alarms": [
            event.model_dump(mode="json", include=_ALARM_FIELDS, exclude_none=True)
            for event in current.alarms
        ],
        "other_periods": summarize_iterations(other_period_results),
        "capas": [capa.summarize() for capa in capas],
        "acts": signed_actions,
    }
    missing = [
        *dossier.iter_missing_psur_keys(period, ledger.zone),
        *(item for capa in capas for item in capa.missing),
    ]
    return Contents(Subject(type="psur", period=period.label), context, data, missing)


def build_tallies(columns: Sequence[Column], list_name: str, label_field: str) -> list[Tally]:
    """Count the dossier list `list_name` in each of `columns`, by Basic UDI-DI, `label_field` and region."""

    def get_row_key(item: Incident | Regional) -> tuple[str, str]:
        return item.basic_udi_di, getattr(item, label_field)

    def sum_region(items: Iterable[Incident | Regional], region: str) -> int:
        return sum(getattr(item, region, 1) for item in items)

    def count_items(statements: Psur, udi: str, label: str, region: str) -> tuple[int | None, int | None]:
        matches = [item for item in getattr(statements, list_name) if get_row_key(item) == (udi, label)]
        sales = [item for item in statements.sales if item.basic_udi_di == udi]
        item_count = sum_region(matches, region) if statements.knows(list_name) else None
        return item_count, sum_region(sales, region) if sales else None

    row_keys = {get_row_key(item) for column in columns for item in getattr(column.stated, list_name)}
    return [
        Tally(udi, label, region, [count_items(column.stated, udi, label, region) for column in columns])
        for udi, label in sorted(row_keys)
        for region in ("eea", "worldwide")
    ]


def _build_column(ledger: Ledger, period: Period, *, is_detailed: bool) -> Column:
    alarm_figure_names = {rule.name for rule in ledger.policy.rules if rule.then == "ALARM"}

    def is_selected(name: FigureName) -> bool:
        if not is_detailed:
            return name.scope == "field" and name.is_overall
        return name.scope in ("field", "drift", "estimated", "decay") or name in alarm_figure_names

    batches = [
        ledger.load_partial_iteration(event, is_selected)
        for event in ledger.batches
        if _contains_time(period, get_effective_time(event))
    ]
    events = [event for event in ledger.events if _contains_time(period, get_effective_time(event))]
    return Column(
        period=period,
        stated=ledger.dossier.get_psur(period),
        batches=batches,
        spreads=compute_spreads(batches, {batch.policy: ledger.policy_at(batch.policy) for batch in batches}),
        alarms=[event for event in events if event.alarm is Alarm.ALARM],
        candidates=[event for event in events if event.decision],
    )


def _build_coverage_context(ledger: Ledger, period: Period) -> dict[str, Any]:
    """Return the template variables for the gaps in `period` and the batches that cross its bounds."""
    elapsed_period = replace(period, end=max(period.start, min(period.end, ledger.now)))
    overlapping = [
        (event, event.period)
        for event in ledger.batches
        if event.period and _has_overlap(event.period, period)
    ]
    batch_periods = [
        batch_period for _, batch_period in overlapping if _has_overlap(batch_period, elapsed_period)
    ]
    return {
        "gaps": find_gaps(batch_periods, elapsed_period),
        "began_before": [event for event, batch_period in overlapping if batch_period.start < period.start],
        "end_after": [
            event
            for event, batch_period in overlapping
            if period.start <= batch_period.start and batch_period.end > period.end
        ],
    }


def _contains_time(period: Period, timestamp: datetime) -> bool:
    return period.start <= timestamp < period.end


def _has_overlap(first: Period, second: Period) -> bool:
    return first.start < second.end and second.start < first.end


def _is_capa_in_period(capa: CapaRecord, period: Period) -> bool:
    """Return whether `capa` was raised by data from `period`, or was open at any time in it."""
    opening_time = capa.raised_by[0].time
    closure_time = capa.closure.time if capa.closure else period.end
    is_raised_in_period = any(_contains_time(period, get_effective_time(event)) for event in capa.raised_by)
    return is_raised_in_period or (opening_time < period.end and closure_time >= period.start)


def _summarize_drift(batches: Iterable[Iteration]) -> list[tuple[str, int, int, float]]:
    """Return each drifted feature's name, drift count, missing-rate drift count and maximum statistic."""
    drift_counts = Counter[str]()
    missing_rate_counts = Counter[str]()
    max_statistics: dict[str, float] = {}
    for feature in (feature for entry in batches if entry.batch for feature in entry.batch.features):
        drift_counts[feature.name] += feature.moved
        missing_rate_counts[feature.name] += has_missing_rate_changed(feature)
        max_statistics[feature.name] = max(max_statistics.get(feature.name, 0), feature.statistic or 0)
    rows = [
        (name, drift_counts[name], missing_rate_counts[name], max_statistic)
        for name, max_statistic in max_statistics.items()
        if drift_counts[name] or missing_rate_counts[name]
    ]
    return sorted(rows, key=lambda row: (-row[1] - row[2], -row[3]))
