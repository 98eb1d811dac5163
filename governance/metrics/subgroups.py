"""Figures by subgroup, the worst subgroup and the widest gap between subgroups."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist

import numpy as np

from governance.metrics.definitions import Metric
from governance.metrics.intervals import Z
from governance.metrics.results import Figure, Figures


class SubgroupFigures:
    """Collects the figure of each of `metrics` in each group of the subgroup `columns`."""

    def __init__(self, metrics: Sequence[Metric], columns: Collection[str]) -> None:
        self._metrics = metrics if columns else ()
        self._figures: dict[str, dict[str, Figures]] = {
            metric.name: {column: {} for column in columns} for metric in metrics
        }

    def add_figure(self, metric: Metric, column: str, group: str, figure: Figure) -> None:
        """Record `figure` as the value of `metric` in `group` of `column`."""
        self._figures[metric.name][column][group] = figure

    def build_figures(self, overall_figures: Figures) -> Figures:
        """Return the collected figures by name, with `.worst` and `.gap` relative to `overall_figures`."""
        figures = {}
        for metric in self._metrics:
            figures_by_column = self._figures[metric.name]
            for subgroup, figure in _flatten_columns(figures_by_column).items():
                figures[f"{metric.name}[{subgroup}]"] = figure
            figures |= compute_worst_and_gap(metric, overall_figures[metric.name], figures_by_column)
        return figures


def compute_worst_and_gap(
    metric: Metric, overall: Figure, figures_by_column: Mapping[str, Figures]
) -> Figures:
    """Return `.worst` and `.gap` of `metric`, whose figure for all cases is `overall`.

    `figures_by_column` maps each column to its groups' figures.
    """
    eligible_figures = {
        column: {group: figure for group, figure in groups.items() if _is_eligible(metric, figure, overall)}
        for column, groups in figures_by_column.items()
    }
    figures = {}
    if metric.has_worst:
        figures[f"{metric.name}.worst"] = _select_worst(metric, eligible_figures, overall.reason)
    if metric.has_gap:
        figures[f"{metric.name}.gap"] = _compute_gap(metric, eligible_figures, overall.reason)
    return figures


def _flatten_columns(figures_by_column: Mapping[str, Figures]) -> Figures:
    return {
        f"{column}={group}": figure
        for column, groups in figures_by_column.items()
        for group, figure in groups.items()
    }


def _get_value(figure: Figure) -> float:
    return figure.value or 0.0


def _is_eligible(metric: Metric, figure: Figure, overall: Figure) -> bool:
    """Return whether `figure` is defined and, if `thin`, has its entire interval worse than `overall`."""
    if figure.value is None or not figure.thin:
        return figure.value is not None
    if figure.low is None or figure.high is None or overall.value is None:
        return False
    is_below = figure.high < overall.value
    is_above = figure.low > overall.value
    return {"higher": is_below, "lower": is_above, None: is_below or is_above}[metric.better]


def _select_worst(metric: Metric, figures_by_column: Mapping[str, Figures], reason: str | None) -> Figure:
    figures = _flatten_columns(figures_by_column)
    if not figures:
        return Figure(reason=reason or "no subgroup has enough cases")
    select_extreme = min if metric.better == "higher" else max
    subgroup = select_extreme(figures, key=lambda name: _get_value(figures[name]))
    return copy.replace(figures[subgroup], group=subgroup)


def _compute_gap(metric: Metric, figures_by_column: Mapping[str, Figures], reason: str | None) -> Figure:
    columns = {
        column: list(groups.values()) for column, groups in figures_by_column.items() if len(groups) > 1
    }
    if not columns:
        return Figure(reason=reason or "no subgroup column has two groups with enough cases")
    extremes = {
        column: (min(figures, key=_get_value), max(figures, key=_get_value))
        for column, figures in columns.items()
    }
    gaps = {
        column: _get_value(maximum) - _get_value(minimum) for column, (minimum, maximum) in extremes.items()
    }
    widest_column = max(gaps, key=gaps.__getitem__)
    low, high = _compute_gap_bounds(list(columns.values()), metric.range[1] - metric.range[0])
    return Figure(
        value=gaps[widest_column],
        low=low,
        high=high,
        n=min(figure.n or 0 for figure in extremes[widest_column]),
        thin=any(figure.thin for figure in extremes[widest_column]),
        group=widest_column,
    )


def _compute_gap_bounds(
    columns: list[list[Figure]], max_gap: float
) -> tuple[float, float] | tuple[None, None]:
    """Return the largest of Newcombe's bounds over all pairs of figures within one of `columns`.

    The maximum of many gaps is biased upward, so the lower bound has a Bonferroni correction.
    """
    pair_count = sum(math.comb(len(figures), 2) for figures in columns)
    bonferroni_factor = NormalDist().inv_cdf(1 - 0.025 / pair_count) / Z
    lower_bound = upper_bound = 0.0
    for figures in columns:
        if any(figure.low is None for figure in figures):
            return None, None
        values, lows, highs = np.array([(figure.value, figure.low, figure.high) for figure in figures]).T
        lower_widths = values - lows
        upper_widths = highs - values
        for index in range(len(figures)):
            gaps = values[index] - values
            lower_margins = bonferroni_factor * np.hypot(lower_widths[index], upper_widths)
            upper_margins = np.hypot(upper_widths[index], lower_widths)
            upper_margins[index] = 0
            lower_bound = max(lower_bound, float((gaps - lower_margins).max()))
            upper_bound = max(upper_bound, float((gaps + upper_margins).max()))
    return lower_bound, min(upper_bound, max_gap)
