"""The `Metric` declaration, and constructors for common kinds of metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

# Returns a total over the cases by name, such as "tp". The names are attributes of a `Sample` subclass.
Totals = Callable[[str], Any]
Formula = Callable[[Totals], Any]

UNIT = (0.0, 1.0)
SIGNED = (-1.0, 1.0)
POSITIVE = (0.0, math.inf)
ANY = (-math.inf, math.inf)


@dataclass(frozen=True)
class Metric:
    """The declaration of one metric, which policies, rules, reports and the manual all read."""

    name: str
    title: str
    meaning: str
    better: Literal["higher", "lower"] | None = "higher"
    # An unbounded end is infinite.
    range: tuple[float, float] = UNIT
    # Arithmetic on totals, which must accept complex numbers. None if the value is computed elsewhere.
    formula: Formula | None = None
    # The names of the counts that determine the sample size; the smallest count is `Figure.n`.
    rests_on: tuple[str, ...] = ("cases",)
    # Wilson's interval, or the delta method's on the linear, log or logit scale.
    interval: Literal["wilson", "delong", "delta", "log", "logit"] | None = "delta"
    needs_labels: bool = True
    # False for a metric that is measured on every row, scored or not.
    needs_scores: bool = True
    count: bool = False
    # Computed for every subgroup even if no rule requires it.
    by_group: bool = False
    # Computed for each class, as `name[class=a]`; the overall value is then the macro average.
    by_class: bool = False
    supplied: bool = False
    # This power of the metric is a mean over cases, so it can be pooled across batches.
    pooling_power: int = 1

    @property
    def has_interval(self) -> bool:
        """Whether the metric has a confidence interval."""
        return self.interval is not None

    @property
    def has_gap(self) -> bool:
        """Whether `.gap` exists when the metric is computed by subgroup."""
        return self.formula is not None and not self.count

    @property
    def has_worst(self) -> bool:
        """Whether `.worst` exists when the metric is computed by subgroup."""
        return self.has_gap and self.better is not None


def define_proportion(
    numerator: str, denominator: str, name: str, title: str, meaning: str, **options: Any
) -> Metric:
    """Return the metric `name`: the ratio of two counts, `numerator` over `denominator`.

    `title`, `meaning` and `options` are `Metric` fields.
    """
    return Metric(
        name,
        title,
        meaning,
        formula=lambda total: total(numerator) / total(denominator),
        rests_on=(denominator,),
        interval="wilson",
        **options,
    )


def define_total(name: str, title: str, meaning: str, **options: Any) -> Metric:
    """Return a metric for the sample's total `name`. `title`, `meaning` and `options` are `Metric` fields."""
    return Metric(name, title, meaning, formula=lambda total: total(name), **options)


def define_count(name: str, title: str, meaning: str) -> Metric:
    """Return a metric with `title` and `meaning` whose value is the sample's case count `name`."""
    return define_total(
        name, title, meaning, better=None, range=POSITIVE, interval=None, count=True, by_group=True
    )


def index_by_name(*metrics: Metric) -> dict[str, Metric]:
    """Return `metrics` keyed by name, in the same order."""
    return {metric.name: metric for metric in metrics}


CASES = define_count("cases", "Cases", "Cases that are both scored and labelled")
