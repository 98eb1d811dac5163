"""Time series, subgroup plots and sparklines of a device's figures."""

from collections.abc import Iterable
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

from markupsafe import Markup

from governance.history.records import FiguresRecord
from governance.metrics.results import MERGED_SUFFIX, Figures, strip_merged_suffixes
from governance.policy.formatting import format_figure_title
from governance.policy.metric_names import BATCH_SCOPES, parse_figure_name
from governance.policy.schema import Policy
from governance.presentation import charts
from governance.presentation.metric_selection import group_figures_by_metric, select_headline_figures
from governance.presentation.trend_charts import (
    Point,
    draw_sparkline,
    draw_trend_by_version,
    draw_trend_over_time,
)
from governance.workspace import DeviceView, Workspace

SPARKLINE_POINT_COUNT = 12
# With more new entries than this, clearing the cache is cheaper than reading them.
MAX_ENTRIES_SCANNED = 1000


class Series(NamedTuple):
    """The values of the figure `name`, per batch or per candidate."""

    name: str
    title: str
    by_batch: bool
    # Pairs of iteration number and point, oldest first.
    points: list[tuple[int, Point]]
    policy: Policy

    def render_chart(self) -> Markup:
        """Render the points with the policy's limits: over time if they have dates, else by version."""
        points = [point for _, point in self.points]
        limits = charts.collect_limits(self.policy.rules, self.name)
        if any(point.period and point.period.source != "entry" for point in points):
            return draw_trend_over_time(self.title, points, limits, timezone=self.policy.zone)
        if self.by_batch:  # Undated batches may all have been submitted within one minute.
            points = [replace(point, version=f"Iter. {iteration}") for iteration, point in self.points]
        return draw_trend_by_version(self.title, points, limits)


def load_series(view: DeviceView, names: Iterable[str], limit: int) -> list[Series]:
    """Return the latest `limit` values in `view` of each of the figures `names` that has any.

    This takes one query over batches and one over candidates.
    """
    is_batch_figure = {name: parse_figure_name(name).scope in BATCH_SCOPES for name in names}
    batch_names = _list_stored_names(name for name, by_batch in is_batch_figure.items() if by_batch)
    candidate_names = _list_stored_names(name for name, by_batch in is_batch_figure.items() if not by_batch)
    batches = view.list_batch_figures(batch_names, limit) if batch_names else []
    candidates = view.list_candidate_figures(candidate_names, limit) if candidate_names else []
    series_list = []
    for name, by_batch in is_batch_figure.items():
        if points := _extract_points(batches if by_batch else candidates, name, by_batch=by_batch):
            title = format_figure_title(name, view.policy.metrics)
            series_list.append(Series(name, title, by_batch, points, view.policy))
    return series_list


def _list_stored_names(names: Iterable[str]) -> list[str]:
    """Return `names`, with the names of their label-free estimates and merged subgroups."""
    stored_names = []
    for name in names:
        stored_names += [name, _get_estimate_name(name)]
        if name.endswith("]"):
            stored_names.append(f"{name[:-1]}{MERGED_SUFFIX}]")
    return stored_names


def _get_estimate_name(name: str) -> str:
    return name.replace("field.", "estimated.", 1)


def _extract_points(records: list[FiguresRecord], name: str, *, by_batch: bool) -> list[tuple[int, Point]]:
    points = []
    for record in records:
        figures = strip_merged_suffixes(record.figures)
        if (figure := figures.get(name)) is None:
            continue
        estimate = figures.get(_get_estimate_name(name)) if figure.value is None else None
        if by_batch:
            point = Point(figure, record.time, record.period, record.alarm, record.scored_by, estimate)
        else:
            point = Point(figure, record.time, None, record.decision, record.version, estimate)
        points.append((record.iteration, point))
    return points


def render_subgroup_plots(scope: str, figures: Figures, policy: Policy) -> list[tuple[str, Markup]]:
    """Return a title and a forest plot for each metric of `policy` with subgroup `figures` in `scope`."""
    subgroups_by_metric = group_figures_by_metric(figures, scope)
    plots = []
    for name, metric in policy.metrics.items():
        subgroups = subgroups_by_metric.get(name, {})
        if not metric.count and any(figure.value is not None for figure in subgroups.values()):
            limits = charts.collect_limits(policy.rules, f"{scope}.{name}.worst")
            plot = charts.draw_forest_plot(metric.title, subgroups, figures.get(f"{scope}.{name}"), limits)
            plots.append((metric.title, plot))
    return plots


class Trend(NamedTuple):
    """A device's headline figure, for the list of devices."""

    title: str
    latest_value: float
    sparkline: Markup


class TrendCache:
    """Each device's trend, invalidated when the log has a new entry about that device."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._log_size = 0
        self._trends: dict[str, Trend | None] = {}

    def get_trends(self, workspace: Workspace, devices: list[str]) -> dict[str, Trend | None]:
        """Return the trends by device, after computing those of `devices` in `workspace` that are stale."""
        with self._lock:
            log_size = workspace.views.get_log_size()
            if not 0 <= log_size - self._log_size <= MAX_ENTRIES_SCANNED:
                self._trends.clear()
            elif self._trends and log_size > self._log_size:
                for entry in workspace.audit.list(after=self._log_size - 1, pick=["device"]):
                    self._trends.pop(entry["device"], None)
            self._log_size = log_size
            for device in devices:
                if device not in self._trends:
                    self._trends[device] = _compute_trend(workspace.views.load_device(device))
            return dict(self._trends)


def _compute_trend(view: DeviceView) -> Trend | None:
    for name in select_headline_figures(view.policy):
        for series in load_series(view, [name], SPARKLINE_POINT_COUNT):
            values = [point.figure.value for _, point in series.points]
            if defined_values := [value for value in values if value is not None]:
                sparkline = draw_sparkline(series.title, values) if len(defined_values) > 1 else Markup()
                return Trend(series.title, defined_values[-1], sparkline)
    return None
