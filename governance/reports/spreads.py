"""Summary statistics of each figure across the batches of a reporting period."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from governance.history.entries import Iteration
from governance.metrics.aggregation import pool_figures
from governance.metrics.results import Figure, strip_merged_suffixes
from governance.metrics.tasks.binary import BINARY_METRICS
from governance.policy.metric_names import FigureName, parse_figure_name
from governance.policy.schema import Policy
from governance.policy.supplied_metrics import merge_supplied_figures
from governance.presentation.metric_selection import is_class_figure

# The denominators of a supplied figure that follow from `field.cases` and `field.positives`.
_SUPPLIED_COUNTS = frozenset({"cases", "positives", "negatives"})


@dataclass(frozen=True)
class Spread:
    """The range, median and pooled value of one figure across batches."""

    batches: int
    lowest: float
    median: float
    highest: float
    pooled: Figure | None
    supplied: bool


def compute_spreads(batches: Iterable[Iteration], policies_by_seq: Mapping[int, Policy]) -> dict[str, Spread]:
    """Return the spread of each figure in `batches`, using each batch's policy from `policies_by_seq`.

    A batch below `min_label_coverage` is excluded from figures that need labels, since its unlabelled cases
    may hold the false negatives.
    """
    figures_by_name: dict[str, list[Figure]] = {}
    policy = None
    is_clustered = False
    for batch in batches:
        policy = policies_by_seq[batch.policy]
        is_clustered |= policy.columns.patient is not None
        is_labelled = batch.coverage >= policy.evidence.min_label_coverage
        # Entries of earlier releases hold supplied figures without their counts.
        supplied_figures = (
            merge_supplied_figures("field", {}, batch.supplied, policy) if batch.supplied else {}
        )
        for key, figure in strip_merged_suffixes(batch.figures).items():
            if figure.supplied and figure.n is None:
                figure = supplied_figures.get(key, figure)
            if figure.value is not None and (
                is_labelled or not _needs_labels(parse_figure_name(key), policy)
            ):
                figures_by_name.setdefault(key, []).append(figure)
    spreads = {}
    for key, figures in figures_by_name.items():
        name = parse_figure_name(key)
        values = [figure.value or 0.0 for figure in figures]
        spreads[key] = Spread(
            batches=len(values),
            lowest=min(values),
            median=median(values),
            highest=max(values),
            pooled=_pool_field_figures(figures, name, policy, is_clustered) if policy else None,
            supplied=any(figure.supplied for figure in figures),
        )
    return spreads


def _needs_labels(name: FigureName, policy: Policy) -> bool:
    return name.scope not in ("drift", "estimated", "golden") and policy.metrics[name.metric].needs_labels


def _pool_field_figures(
    figures: Sequence[Figure], name: FigureName, policy: Policy, is_clustered: bool
) -> Figure | None:
    """Pool `figures` if `name` is a field count, proportion or mean. Other metrics need the cases."""
    if name.scope != "field" or name.across or not (metric := policy.metrics.get(name.metric)):
        return None
    is_supplied = any(figure.supplied for figure in figures)
    if metric.count:
        return Figure(value=sum(figure.value or 0 for figure in figures), supplied=is_supplied)
    if is_supplied and not _SUPPLIED_COUNTS.issuperset(metric.rests_on):
        return None
    is_mean = metric.name in ("mae", "bias", "brier", *policy.measures)
    if is_class_figure(name, policy):
        # The figure of one class is a proportion of cases, although the average over classes is not.
        metric = BINARY_METRICS.get(metric.name, metric)
    is_proportion = metric.interval == "wilson"
    if not (is_proportion or is_mean):
        return None
    is_binomial = is_proportion and not is_clustered
    return pool_figures(figures, is_binomial=is_binomial, min_cases=policy.evidence.min_cases)
