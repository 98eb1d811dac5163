"""Charts of one figure across batches or versions. They follow the conventions in charts.py."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import accumulate, groupby, pairwise

from markupsafe import Markup

from governance.metrics.results import Figure
from governance.periods import Period
from governance.presentation import axes
from governance.presentation.axes import Coordinates, Scale, build_path, build_rectangle, create_numeric_scale
from governance.presentation.charts import Limits, list_axis_values, render_chart

_LEFT = 46
_RIGHT = 690
_MAX_SPARSE_POINT_COUNT = 60
_MAX_VERSION_BAND_COUNT = 24
# The day on which daylight saving time starts has 23 hours.
_MIN_GAP = timedelta(hours=23)


@dataclass(frozen=True)
class Point:
    """A figure in a trend, plotted at the midpoint of `period`, or at `time` if there is no period."""

    figure: Figure
    time: datetime
    period: Period | None = None
    # A decision, ALARM or UNDETERMINED.
    mark: str | None = None
    version: str | None = None
    # The label-free estimate.
    estimate: Figure | None = None

    @property
    def span(self) -> tuple[datetime, datetime]:
        """The start and end of the data."""
        return (self.period.start, self.period.end) if self.period else (self.time, self.time)


def find_gaps(periods: Iterable[Period], bounds: Period | None = None) -> list[tuple[datetime, datetime]]:
    """Return the time ranges of a day or more that none of `periods` covers, extended to `bounds`.

    The period of an undated batch is ignored.
    """
    ranges = sorted((period.start, period.end) for period in periods if period.source != "entry")
    if bounds:
        ranges = [(bounds.start, bounds.start), *ranges, (bounds.end, bounds.end)]
    covered_ends = accumulate((end for _, end in ranges), max)
    next_starts = (start for start, _ in ranges[1:])
    return [
        (end, start) for end, start in zip(covered_ends, next_starts, strict=False) if start - end >= _MIN_GAP
    ]


def draw_trend_over_time(
    title: str,
    points: Sequence[Point],
    limits: Limits | None = None,
    bounds: Period | None = None,
    timezone: tzinfo = UTC,
) -> Markup:
    """Draw a chart `title` of `points` by date in `timezone`, with `limits`, version changes and data gaps.

    The time axis covers at least `bounds`.
    """
    if not points:
        return Markup()
    points = sorted(points, key=lambda point: point.span)
    periods = [point.period for point in points if point.period and point.period.source != "entry"]
    if not periods and points[-1].span[0] - points[0].span[0] < timedelta(days=1):
        # Undated points from a single day would overlap on a time axis.
        return draw_trend_by_version(title, points, limits)
    times = [time for point in points for time in point.span]
    if bounds:
        times += [bounds.start, bounds.end]
    x = axes.create_time_scale(
        min(times).astimezone(timezone), max(times).astimezone(timezone), _LEFT, _RIGHT
    )
    x_positions = [x(sum(time.timestamp() for time in point.span) / 2) for point in points]
    gaps = find_gaps(periods, bounds) if periods else []
    gap_ranges = [(x(start.timestamp()), x(end.timestamp())) for start, end in gaps]
    return _draw_trend(title, points, x_positions, x, limits or {}, gap_ranges, _layout_versions(points, x))


def draw_trend_by_version(title: str, points: Sequence[Point], limits: Limits | None = None) -> Markup:
    """Draw a chart `title` of `points` in order, evenly spaced and labelled by version, with `limits`."""
    if not points:
        return Markup()
    label_width = min(60, max(axes.estimate_text_width(point.version or "") for point in points)) + 8
    tick_step = math.ceil(len(points) * max(label_width, 30) / 640)
    max_label_width = min(640 * tick_step / len(points) - 4, 130)
    ticks: list[tuple[float, str]] = [
        (index, axes.truncate_text(points[index].version or "", max_label_width))
        for index in range(0, len(points), tick_step)
    ]
    x = Scale(-0.5, len(points) - 0.5, _LEFT, _RIGHT, ticks)
    return _draw_trend(title, points, [*map(x, range(len(points)))], x, limits or {}, [], [])


def draw_sparkline(title: str, values: Sequence[float | None]) -> Markup:
    """Draw a chart `title` of `values` in 120 by 28 units, with a marker on the last value.

    The line is interrupted at each None.
    """
    x = Scale(min(0, len(values) - 2), len(values) - 1, 4, 116)
    y = create_numeric_scale(values, 24, 4, 20)
    runs = groupby(enumerate(values), lambda item: item[1] is not None)
    lines = [[(x(index), y(value or 0)) for index, value in run] for is_defined, run in runs if is_defined]
    if not lines:
        return Markup()
    return render_chart("sparkline", title, build_path(*(line + line[-1:] for line in lines)), lines[-1][-1])


def _layout_versions(points: Sequence[Point], x: Scale) -> list[tuple[str, float, float]]:
    """Return the version, x position and width of each run of `points`, unless there are too many."""
    starts = [
        (version, x(next(run).span[0].timestamp()))
        for version, run in groupby(points, lambda point: point.version)
    ]
    bands = [
        (version, left, right - left)
        for (version, left), (_, right) in pairwise([*starts, (None, x.end)])
        if version
    ]
    return bands if len(bands) <= _MAX_VERSION_BAND_COUNT else []


def _draw_trend(
    title: str,
    points: Sequence[Point],
    x_positions: list[float],
    x: Scale,
    limits: Limits,
    gap_ranges: list[tuple[float, float]],
    version_bands: list[tuple[str, float, float]],
) -> Markup:
    figures = [figure for point in points for figure in (point.figure, point.estimate) if figure]
    y = create_numeric_scale(list_axis_values(figures, limits), 132, 32, 4)
    is_dense = len(points) > _MAX_SPARSE_POINT_COUNT
    lines: list[list[Coordinates]] = [[]]
    error_bars = []
    estimates = []
    markers_by_outcome: dict[str, list[Coordinates]] = {}
    for point_x, point in zip(x_positions, points, strict=True):
        figure = point.figure
        if lines[-1]:
            previous_x = lines[-1][-1][0]
            if figure.value is None or any(previous_x <= left < point_x for left, _ in gap_ranges):
                lines.append([])
        if figure.value is not None:
            lines[-1].append((point_x, y(figure.value)))
        if figure.low is not None and figure.high is not None:
            error_bars.append([(point_x, y(figure.low)), (point_x, y(figure.high))])
        # In a dense chart, estimates would hide the measured values.
        if point.estimate and point.estimate.value is not None and (figure.value is None or not is_dense):
            estimates.append((point_x + (5 if len(points) <= 40 else 0), y(point.estimate.value)))
        if point.mark and point.mark != "CLEAR":
            # Overlapping markers are merged. In a dense chart, each outcome has its own row.
            markers = markers_by_outcome.setdefault(str(point.mark), [])
            row_index = list(markers_by_outcome).index(point.mark) if is_dense else 0
            if not markers or point_x - markers[-1][0] >= 7:
                markers.append((point_x, 25 - 7 * row_index))
    return render_chart(
        "trend",
        title,
        x,
        y,
        limits,
        is_dense,
        "" if is_dense else build_path(*lines),
        [vertex for line in lines for vertex in line],
        build_path(*error_bars),
        estimates,
        markers_by_outcome,
        build_path(*(build_rectangle(left, right, y.start, y.end) for left, right in gap_ranges)),
        version_bands,
    )
