"""The helpers, filters and variables of report templates. Users' templates depend on every key here."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from markupsafe import Markup

from governance import __version__
from governance.audit.verify import Verification
from governance.history.entries import Iteration
from governance.history.snapshot import Ledger
from governance.metrics.results import Figure, strip_merged_suffixes
from governance.policy.metric_names import CANDIDATE_SCOPES, add_scope, select_scopes, strip_scope
from governance.presentation import metric_selection
from governance.presentation.chart_registry import TEMPLATE_CHARTS
from governance.presentation.trend_charts import Point
from governance.reports.builders.base import Contents


def build_variables(
    contents: Contents,
    ledger: Ledger,
    verification: Verification,
    download_urls: dict[str, str],
    logo_url: str | None,
) -> dict[str, Any]:
    """Return `contents.context` plus the variables that all reports share, from `ledger` and `verification`.

    `download_urls` (by attachment name) and `logo_url` are data URLs.
    """
    return {
        **contents.context,
        "subject": contents.subject,
        "missing": contents.missing,
        "ledger": ledger,
        "dossier": ledger.dossier,
        "zone": ledger.zone,
        "issues": ledger.find_reports(contents.subject),
        "verified": verification,
        "software": __version__,
        "downloads": download_urls,
        "logo": logo_url,
        # The heading macro appends to this list.
        "sections": [],
    }


def build_trend_points(entries: Iterable[Iteration], figure_name: str) -> list[Point]:
    """Return a point for `figure_name` in each of `entries`, with its decision, or its alarm and estimate."""
    scope, _, metric_name = figure_name.partition(".")
    if scope in CANDIDATE_SCOPES:
        return [
            Point(entry.figures.get(figure_name, Figure()), entry.time, None, entry.decision, entry.version)
            for entry in entries
        ]
    return [
        Point(
            figure=_get_figure(entry, figure_name),
            time=entry.time,
            period=entry.period,
            mark=entry.alarm,
            version=entry.scored_by,
            estimate=entry.figures.get(f"estimated.{metric_name}") if scope == "field" else None,
        )
        for entry in entries
    ]


def format_paragraphs(text: object) -> Markup:
    """Convert `text` to HTML. A blank line starts a paragraph, and a leading dash starts a list item."""
    blocks = (block.strip() for block in re.split(r"\n\s*\n|\n(?=\s*- )", str(text)))
    html = Markup()
    for is_list, group in groupby(blocks, lambda block: block.startswith("- ")):
        if is_list:
            items = (Markup("<li>{}</li>").format(block.removeprefix("- ")) for block in group)
            html += Markup("<ul>{}</ul>").format(Markup().join(items))
        else:
            html += Markup().join(map(Markup("<p>{}</p>").format, group))
    return html


def _get_figure(entry: Iteration, figure_name: str) -> Figure:
    """Return the figure `figure_name` of `entry`, even if smaller subgroups were merged into its group."""
    figures = strip_merged_suffixes(entry.figures) if figure_name.endswith("]") else entry.figures
    return figures.get(figure_name, Figure())


TEMPLATE_FILTERS: dict[str, Callable[..., Any]] = {"paragraphs": format_paragraphs}
TEMPLATE_HELPERS: dict[str, Any] = {
    "by_group": metric_selection.group_figures_by_metric,
    "charts": TEMPLATE_CHARTS,
    "defined": metric_selection.select_defined_figures,
    "leading": metric_selection.select_leading_metrics,
    "measured": metric_selection.select_measured_metrics,
    "points": build_trend_points,
    "principal": metric_selection.select_principal_metrics,
    "scoped": add_scope,
    "unscoped": strip_scope,
    "weakest": metric_selection.select_worst_groups,
    "within": select_scopes,
}
