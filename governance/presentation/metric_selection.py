"""Selection of the metrics and subgroups that the terminal, the console and the reports display."""

import math
from collections.abc import Collection, Iterable

from governance.metrics.definitions import Metric
from governance.metrics.registry import UNSCORED_RATE
from governance.metrics.results import Figures
from governance.policy.metric_names import FigureName, parse_figure_name
from governance.policy.schema import Policy

# In display order. Sensitivity is never displayed without specificity.
_LEADING_METRICS = ("sensitivity", "specificity", "roc_auc", "ppv")
_PRINCIPAL_METRICS = ("npv", "alert_rate", "mlcps", "msd_score")
_MAX_LEADING_METRIC_COUNT = 4
_MAX_UNFILTERED_METRIC_COUNT = 12


def select_measured_metrics(policy: Policy, figure_names: Iterable[str], *scopes: str) -> list[Metric]:
    """Return the metrics of `policy`, in order, that have an overall figure in `scopes` in `figure_names`."""
    metric_names = {
        name.metric
        for name in map(parse_figure_name, figure_names)
        if name.scope in scopes and name.is_overall
    }
    return [metric for metric in policy.metrics.values() if metric.name in metric_names]


def select_leading_metrics(policy: Policy, figure_names: Iterable[str], *scopes: str) -> list[Metric]:
    """Return up to four performance metrics that `figure_names` has in `scopes`.

    The standard classification metrics come first, then those in the rules of `policy`.
    """
    order = [*_LEADING_METRICS, *(rule.name.metric for rule in policy.rules), *policy.metrics]
    metrics = filter(_is_performance_metric, select_measured_metrics(policy, figure_names, *scopes))
    return sorted(metrics, key=lambda metric: order.index(metric.name))[:_MAX_LEADING_METRIC_COUNT]


def select_principal_metrics(policy: Policy, figure_names: Collection[str]) -> list[Metric]:
    """Return the metrics of `figure_names` for a report's main table, including all in `policy.rules`."""
    scopes = ("candidate", "field")
    metrics = select_measured_metrics(policy, figure_names, *scopes)
    if len(metrics) <= _MAX_UNFILTERED_METRIC_COUNT:
        return metrics
    selected_names = {metric.name for metric in select_leading_metrics(policy, figure_names, *scopes)}
    selected_names |= {*_PRINCIPAL_METRICS, *(rule.name.metric for rule in policy.rules)}
    return [metric for metric in metrics if metric.name in selected_names]


def select_terminal_metrics(policy: Policy) -> list[Metric]:
    """Return the metrics of `policy` that the command line prints."""
    metrics = [metric for metric in policy.metrics.values() if not metric.count]
    if not (headline_names := policy.task_spec.headline_metrics):
        return metrics
    selected_names = {*headline_names, *(rule.name.metric for rule in policy.rules)}
    return [metric for metric in metrics if metric.name in selected_names]


def select_headline_figures(policy: Policy) -> list[str]:
    """Return the field and candidate figure names of the first metric in `policy.rules`, ALARM first."""
    rules = sorted(policy.rules, key=lambda rule: rule.then != "ALARM")
    metric_names = (rule.name.metric for rule in rules if rule.name.scope.startswith(("field", "candidate")))
    default_name = next(iter(policy.metrics))
    metric_name = next((name for name in metric_names if name != UNSCORED_RATE.name), default_name)
    return [f"field.{metric_name}", f"candidate.{metric_name}"]


def select_trend_figures(policy: Policy, figure_names: Collection[str]) -> list[str]:
    """Return the figures to plot in a PSUR, given the defined `figure_names` and the rules of `policy`."""
    leading_metrics = select_leading_metrics(policy, figure_names, "field", "estimated")
    alarm_names = [rule.comparison.figure for rule in policy.rules if rule.then == "ALARM"]
    optional_names = [
        "field.alert_rate",
        "field.mlcps",
        "field.msd_share",
        *alarm_names,
        "drift.score",
        "drift.missing",
    ]
    selected_names = [f"field.{metric.name}" for metric in leading_metrics]
    selected_names += [name for name in optional_names if name in figure_names]
    return list(dict.fromkeys(selected_names))


def select_defined_figures(figures: Figures) -> Figures:
    """Return the `figures` whose value is not None."""
    return {name: figure for name, figure in figures.items() if figure.value is not None}


def select_worst_groups(figures_by_group: Figures, metric: Metric, limit: int) -> Figures:
    """Return the `limit` items of `figures_by_group` with the worst `metric`, in their original order."""
    sign = 1 if metric.better == "higher" else -1
    sort_keys = {
        group: math.inf if figure.value is None else sign * figure.value
        for group, figure in figures_by_group.items()
    }
    worst_groups = set(sorted(sort_keys, key=sort_keys.__getitem__)[:limit])
    return {group: figure for group, figure in figures_by_group.items() if group in worst_groups}


def group_figures_by_metric(figures: Figures, scope: str) -> dict[str, Figures]:
    """Return the subgroup and class `figures` in `scope`, keyed by metric name and then by group label."""
    figures_by_metric: dict[str, Figures] = {}
    for key, figure in figures.items():
        if (name := parse_figure_name(key)).scope == scope and name.column:
            figures_by_metric.setdefault(name.metric, {})[f"{name.column}: {name.group}"] = figure
    return figures_by_metric


def is_class_figure(name: FigureName, policy: Policy) -> bool:
    """Return whether `name` is the figure of one class of a multiclass metric in `policy`."""
    return name.column == "class" and name.metric in policy.metrics and policy.metrics[name.metric].by_class


def _is_performance_metric(metric: Metric) -> bool:
    return not metric.count and metric.name != UNSCORED_RATE.name
