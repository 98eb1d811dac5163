"""Charts of one result as inline SVG, rendered by the macros in templates/charts.

Series differ in shape, dash pattern and lightness, so that they are distinct in greyscale. The SVG uses only
presentation attributes, which a strict content security policy allows. Small charts are 240 units wide,
forest plots 360 and wide charts 720, so that charts in one row have the same font size.
A chart with no data is an empty string.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from markupsafe import Markup

from governance.metrics.definitions import Metric
from governance.metrics.results import Figure, Figures
from governance.metrics.summary import FeatureDrift, MLcpsSummary, Msda, Summary
from governance.policy.schema import Rule
from governance.policy.state import RuleResult
from governance.presentation import axes
from governance.presentation.axes import Coordinates, Scale, build_path, build_rectangle, create_numeric_scale
from governance.presentation.templating import get_shared_environment

# Maps a limit to the outcome of the rule that sets it.
Limits = Mapping[float, str]

# The plot area of a small chart.
_LEFT = 46
_RIGHT = 228
_BOTTOM = 162
_TOP = 12


def collect_limits(rules: Iterable[Rule | RuleResult], figure_name: str) -> Limits:
    """Return the limits that `rules` set on `figure_name`."""
    limits = {}
    for rule in rules:
        comparison = rule.comparison if isinstance(rule, Rule) else rule
        if comparison.figure == figure_name:
            limits[comparison.limit] = rule.then
    return limits


def draw_mlcps_polygon(
    summary: MLcpsSummary, figures_by_model: Mapping[str, Figures], metrics: Mapping[str, Metric]
) -> Markup:
    """Draw a polygon on the axes of `summary` for each of `figures_by_model`, whose keys have no scope.

    `metrics` supplies the axis titles.
    """
    weights = summary.weights
    is_weighted_by_sector = summary.method == "sector"
    sector_sizes = weights if is_weighted_by_sector else [1.0] * len(weights)
    offsets = accumulate(sector_sizes[:-1], initial=0.0)
    angles = [2 * math.pi * offset / sum(sector_sizes) for offset in offsets]
    radii = [1.0 if is_weighted_by_sector else weight / max(weights) for weight in weights]
    polygons = {}
    for model_name, figures in figures_by_model.items():
        values = [figures[axis].value if axis in figures else None for axis in summary.axes]
        defined_values = [value for value in values if value is not None]
        if len(defined_values) == len(values):
            polygons[model_name] = [
                _convert_polar(angle, value * radius)
                for angle, value, radius in zip(angles, defined_values, radii, strict=True)
            ]
    if not polygons:
        return Markup()
    labels = []
    for axis, angle in zip(summary.axes, angles, strict=True):
        labels += _layout_polar_label(metrics[axis].title if axis in metrics else axis, angle)
    spokes = build_path(*([_convert_polar(0, 0), _convert_polar(angle, 1)] for angle in angles))
    outline = [_convert_polar(angle, radius) for angle, radius in zip(angles, radii, strict=True)]
    return render_chart("polar", polygons, spokes, outline, labels)


def draw_msda(bins: Msda | None, threshold: float | None) -> Markup:
    """Draw the confusion counts of each of the score `bins` as a stacked bar, with a line at `threshold`."""
    if not bins:
        return Markup()
    counts_by_bin = list(zip(bins.tn, bins.fn, bins.fp, bins.tp, strict=True))
    x = create_numeric_scale(bins.edges, _LEFT, _RIGHT, tight=True)
    y = create_numeric_scale([0, 5, *map(sum, counts_by_bin)], _BOTTOM, _TOP, tight=True)
    layers: list[list[list[Coordinates]]] = [[], [], [], []]
    for (left, right), counts in zip(pairwise(map(x, bins.edges)), counts_by_bin, strict=True):
        for layer, (low, high) in zip(layers, pairwise(accumulate(counts, initial=0)), strict=True):
            if high > low:
                layer.append(build_rectangle(left + 0.8, right - 0.8, y(low), y(high)))
    midpoints = ((left + right) / 2 for left, right in pairwise(bins.edges))
    totals = _build_line(x, y, midpoints, map(sum, counts_by_bin))
    threshold_x = x(threshold) if threshold is not None and x.low <= threshold <= x.high else None
    return render_chart("msda", x, y, [build_path(*layer) for layer in layers], totals, threshold_x)


def draw_roc_curves(summaries: Mapping[str, Summary]) -> Markup:
    """Draw the ROC curve of each of `summaries`, with a marker at its operating point."""
    x = create_numeric_scale([0, 1], _LEFT, _RIGHT, 2)
    y = create_numeric_scale([0, 1], _BOTTOM, _TOP, 2)
    lines = {}
    markers = {}
    for name, summary in summaries.items():
        if summary.roc:
            lines[name] = _build_line(x, y, summary.roc.fpr, summary.roc.tpr)
            if counts := summary.confusion:
                false_positive_rate = counts.fp / (counts.fp + counts.tn)
                true_positive_rate = counts.tp / (counts.tp + counts.fn)
                markers[name] = [(x(false_positive_rate), y(true_positive_rate))]
    titles = "ROC curve", "1 − specificity", "Sensitivity"
    reference_lines = {"Chance": _build_line(x, y, [0, 1], [0, 1])}
    return render_chart("curves", *titles, x, y, lines, markers, {}, reference_lines)


def draw_calibration_curves(summaries: Mapping[str, Summary]) -> Markup:
    """Draw the calibration curve of each of `summaries`, with 95% intervals."""
    curves = {name: summary.calibration for name, summary in summaries.items() if summary.calibration}
    values = [0, *(value for curve in curves.values() for value in curve.predicted + curve.high)]
    x = create_numeric_scale(values, _LEFT, _RIGHT, tight=True)
    y = create_numeric_scale(values, _BOTTOM, _TOP, tight=True)
    markers = {}
    error_bars = {}
    for name, curve in curves.items():
        markers[name] = list(zip(map(x, curve.predicted), map(y, curve.observed), strict=True))
        intervals = zip(map(x, curve.predicted), map(y, curve.low), map(y, curve.high), strict=True)
        error_bars[name] = build_path(*([(bar_x, low), (bar_x, high)] for bar_x, low, high in intervals))
    lines = {name: build_path(vertices) for name, vertices in markers.items()}
    titles = "Calibration, with 95% intervals", "Predicted probability", "Share positive"
    reference_lines = {"Ideal": _build_line(x, y, [0, 1], [0, 1])}
    return render_chart("curves", *titles, x, y, lines, markers, error_bars, reference_lines)


def draw_decision_curves(summaries: Mapping[str, Summary]) -> Markup:
    """Draw the net benefit of each of `summaries` by threshold probability."""
    curves = {name: summary.decision_curve for name, summary in summaries.items() if summary.decision_curve}
    if not curves:
        return Markup()
    net_benefits = [0, *(value for curve in curves.values() for value in curve.model)]
    thresholds = (threshold for curve in curves.values() for threshold in curve.thresholds)
    x = create_numeric_scale(thresholds, _LEFT, _RIGHT, tight=True)
    y = create_numeric_scale([*net_benefits, -max(net_benefits) / 10], _BOTTOM, _TOP)
    lines = {name: _build_line(x, y, curve.thresholds, curve.model) for name, curve in curves.items()}
    first_curve = next(iter(curves.values()))
    visible_count = sum(value >= y.low for value in first_curve.flag_all)
    flag_all = _build_line(x, y, first_curve.thresholds[:visible_count], first_curve.flag_all[:visible_count])
    flag_none = _build_line(x, y, [x.low, x.high], [0, 0])
    titles = "Decision curve", "Threshold probability", "Net benefit"
    return render_chart("curves", *titles, x, y, lines, {}, {}, {"All or none": flag_all + flag_none})


def draw_drift(features: Sequence[FeatureDrift], min_effect: float | None = None, limit: int = 12) -> Markup:
    """Draw the `limit` most drifted `features` with their missing rates, and a line at `min_effect`."""
    top_features = sorted(
        features,
        key=lambda feature: (not (feature.moved or feature.missing_moved), -(feature.statistic or 0)),
    )[:limit]
    if not top_features:
        return Markup()
    x = create_numeric_scale([0, min_effect, *(feature.statistic for feature in top_features)], 190, 450)
    missing_rate_scale = create_numeric_scale([0, 1], 510, 700, 2)
    return render_chart("drift", top_features, len(features), x, missing_rate_scale, min_effect)


def draw_forest_plot(
    title: str,
    groups: Mapping[str, Figure],
    overall: Figure | None = None,
    limits: Limits | None = None,
    *,
    zero: bool = False,
) -> Markup:
    """Draw a chart `title` with the value and interval of each of `groups`, and a line at each of `limits`.

    The reference line is at 0 if `zero` is set, otherwise at `overall`.
    """
    if not groups:
        return Markup()
    limits = limits or {}
    rows = ([("Overall", overall)] if overall else []) + list(groups.items())
    left = min(140, 14 + max(axes.estimate_text_width(name) for name, _ in rows))
    overall_value = overall.value if overall else None
    reference_value = 0 if zero else overall_value
    values = list_axis_values([figure for _, figure in rows], limits, reference_value)
    x = create_numeric_scale(values, left, 262, 3)
    return render_chart("forest", title, rows, x, overall, reference_value, limits)


def list_axis_values(
    figures: Iterable[Figure], limits: Limits, reference_value: float | None = None
) -> list[float]:
    """Return the values that an axis must cover: `figures` with intervals, `limits` and `reference_value`.

    Each limit is padded on both sides, since a limit line on the axis itself would be invisible.
    """
    figure_values = (value for figure in figures for value in (figure.value, figure.low, figure.high))
    values = [*limits, *(value for value in (reference_value, *figure_values) if value is not None)]
    padding = (max(values) - min(values)) / 50 if values else 0
    return [*values, *(limit + sign * padding for limit in limits for sign in (-1, 1))]


def render_chart(macro_name: str, *arguments: Any) -> Markup:
    """Call the macro `macro_name` of charts.svg with `arguments`."""
    module = get_shared_environment().get_template("charts/charts.svg", globals={"axes": axes}).module
    return Markup(getattr(module, macro_name)(*arguments).strip())


def _convert_polar(angle: float, radius: float) -> Coordinates:
    return round(120 + 60 * radius * math.sin(angle), 1), round(98 - 60 * radius * math.cos(angle), 1)


def _layout_polar_label(title: str, angle: float) -> list[tuple[float, float, str, str]]:
    """Return the x, y, text anchor and text of each line of the `title` of the axis at `angle`."""
    x, y = _convert_polar(angle, 1.07)
    if side := round(math.sin(angle) * 1.6):
        max_width = 120 - abs(x - 120)
        anchor = "start" if side > 0 else "end"
    else:
        max_width = 110
        anchor = "middle"
    lines = [title] if axes.estimate_text_width(title) * 0.85 <= max_width else title.split(maxsplit=2)
    y += 3 - 5 * math.cos(angle) - 5 * (len(lines) - 1) * (1 + math.cos(angle))
    return [
        (x, y + 10 * index, anchor, axes.truncate_text(line, max_width / 0.85))
        for index, line in enumerate(lines)
    ]


def _build_line(x: Scale, y: Scale, x_values: Iterable[float], y_values: Iterable[float]) -> str:
    return build_path(zip(map(x, x_values), map(y, y_values), strict=True))
