"""Confidence intervals by the delta method on totals.

A metric is arithmetic on totals, and each total holds the influence of each case on it. The variance of a
metric is the sum of the squared influences. A paired difference uses the difference of the influences.
If a patient has several rows, their influences are summed before squaring.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from governance.metrics.dataset import LARGE_ROW_COUNT, Floats, Ints, Mask
from governance.metrics.definitions import Formula, Metric
from governance.metrics.intervals import Z, compute_bounds, compute_t_quantile, compute_wilson_interval
from governance.metrics.results import Figure, UndefinedError

# The names of the counts that a correctly and an incorrectly predicted case of one class increment.
type PseudoCasePair = tuple[set[str], set[str]]

# With fewer independent cases, the variance estimate is too unreliable for a delta-method interval.
MIN_CLUSTER_COUNT = 5
COMPLEX_STEP = 1e-30
_ZERO_COUNT_REASONS = {
    "cases": "there are no labelled cases",
    "positives": "there are no positive cases",
    "negatives": "there are no negative cases",
    "flagged": "no labelled case is flagged",
    "unflagged": "every labelled case is flagged",
    "tp": "no positive case is flagged",
    "measured": "no case has this measure",
}


@dataclass(frozen=True, eq=False)
class Total:
    """A statistic on which case i has the influence `influences[i] - offset`; a constant without them."""

    value: float
    influences: NDArray[Any] | None = None
    offset: float = 0.0

    @classmethod
    def from_mask(cls, mask: Mask) -> Self:
        """Return the count of true elements in `mask`."""
        count = int(np.count_nonzero(mask))
        return cls(float(count), mask, count / max(len(mask), 1))

    @classmethod
    def from_values(cls, values: Floats) -> Self:
        """Return the sum of `values`, which are centred in place and must not be used afterwards."""
        total = float(values.sum())
        values -= total / max(len(values), 1)
        return cls(total, values)

    @classmethod
    def from_shared_values(cls, values: Floats) -> Self:
        """Return the sum of `values` without modifying them. A mean far from 0 would cost precision."""
        total = float(values.sum())
        return cls(total, values, total / max(len(values), 1))


@dataclass(frozen=True)
class Estimate:
    """A metric's point estimate, with the inputs of its variance."""

    value: float
    # The derivative of `value` with respect to each total, by name.
    gradient: dict[str, float]
    case_count: int
    # The independent units among those cases: patients, if rows are clustered.
    cluster_count: int


@dataclass(eq=False)
class Sample:
    """Cases without missing values. A subclass defines its task's totals as lazily computed attributes.

    Formulas look those attributes up by name through `get_total`, so a renamed total breaks its formulas.
    """

    # The counts whose label coverage `Summary` reports, as `<name>_coverage`.
    coverage_counts: ClassVar[tuple[str, ...]] = ()

    score: Floats
    label: Floats
    # Consecutive codes from 0, or None if each patient has one row.
    patient: Ints | None = None
    # False permits influences in any order, which is faster but prevents combining totals.
    requires_row_order: bool = field(default=True, kw_only=True)
    _covariances: dict[tuple[Total, Total], float] = field(default_factory=dict, init=False)
    _patient_influences: dict[Total, Floats] = field(default_factory=dict, init=False)
    _cluster_counts: dict[str, int] = field(default_factory=dict, init=False)

    @cached_property
    def cases(self) -> Total:
        """The number of rows."""
        return Total(float(len(self.score)))

    @cached_property
    def _rows_per_patient(self) -> Ints:
        assert self.patient is not None
        return np.bincount(self.patient)

    def get_total(self, name: str) -> Total:
        """Return the total that formulas refer to as `name`."""
        total: Total = getattr(self, name)
        return total

    def build_chart_data(self, min_group: int) -> dict[str, Any]:
        """Return the task's own `Summary` fields. No calibration bin has fewer than `min_group` cases."""
        return {}

    def release_cached_arrays(self) -> None:
        """Delete the cached totals that hold a float per case, if the sample is large."""
        if len(self.score) <= LARGE_ROW_COUNT:
            return
        self._covariances.clear()
        self._patient_influences.clear()
        for name, total in list(vars(self).items()):
            if (
                isinstance(total, Total)
                and total.influences is not None
                and total.influences.dtype != np.bool_
            ):
                delattr(self, name)

    def iter_pseudo_cases(self) -> Iterator[PseudoCasePair]:
        """Yield one pair of pseudo-cases for each class.

        Each pseudo-case enters the variance with weight 1/2, and never the value, so that an empty cell
        of the confusion matrix does not give a variance of zero.
        """
        yield from ()

    def find_undefined_reason(self, metric: Metric) -> str | None:
        """Return a message that names the first zero count in `metric.rests_on`, or None."""
        for name in metric.rests_on:
            if not self.get_total(name).value:
                return _ZERO_COUNT_REASONS.get(name.partition("@")[0])
        return None

    def estimate_metric(self, metric: Metric) -> Estimate:
        """Return the estimate of `metric`, or raise `UndefinedError` with the reason."""
        assert metric.formula
        if not self.cases.value and not metric.count:
            reason = _ZERO_COUNT_REASONS["cases"] if metric.needs_labels else "there are no scored cases"
            raise UndefinedError(reason)
        totals: dict[str, float] = {}
        try:
            value = metric.formula(lambda name: totals.setdefault(name, self.get_total(name).value))
        except ZeroDivisionError:
            raise UndefinedError(self.find_undefined_reason(metric) or "its denominator is zero") from None
        except UndefinedError as error:
            raise UndefinedError(str(error) or self.find_undefined_reason(metric)) from None
        if not math.isfinite(value):
            raise UndefinedError("the values are too large to compute with")
        gradient = {
            name: _compute_derivative(metric.formula, totals, name)
            for name in totals
            if metric.interval and self.get_total(name).influences is not None
        }
        cluster_count = min(map(self._count_clusters, metric.rests_on))
        return Estimate(value, gradient, self._count_cases(metric), cluster_count)

    def compute_figure(self, metric: Metric, min_cases: int) -> Figure:
        """Return `metric` with its interval. The figure is `thin` below `min_cases` independent cases."""
        self.release_cached_arrays()
        try:
            estimate = self.estimate_metric(metric)
        except UndefinedError as error:
            return Figure(reason=str(error), n=self._count_cases(metric))
        if metric.count:
            return Figure(value=estimate.value, low=estimate.value, high=estimate.value)
        is_small_sample = estimate.cluster_count < min_cases
        bounds = self._compute_interval(metric, estimate, is_small_sample)
        figure = create_figure(estimate.value, bounds, metric.range, estimate.case_count, is_small_sample)
        if estimate.cluster_count == estimate.case_count:
            return figure
        return copy.replace(figure, patients=estimate.cluster_count)

    def linearize_estimate(self, estimate: Estimate, sign: int = 1) -> list[tuple[float, Total]]:
        """Return `sign` times the first-order expansion of `estimate`, as coefficients and totals."""
        return [(sign * derivative, self.get_total(name)) for name, derivative in estimate.gradient.items()]

    def compute_influence(self, estimate: Estimate, count_names: set[str]) -> float:
        """Return the influence on `estimate` of one case that increments the totals in `count_names`."""
        return sum(
            derivative * ((name in count_names) - total.offset)
            for name, derivative in estimate.gradient.items()
            if (total := self.get_total(name)).offset or name in count_names
        )

    def compute_variance(self, weighted_totals: list[tuple[float, Total]]) -> float:
        """Return the variance of the sum of `weighted_totals`, which may include another version's totals."""
        terms = [
            first_weight * second_weight * self._compute_covariance(first_total, second_total)
            for first_weight, first_total in weighted_totals
            for second_weight, second_total in weighted_totals
        ]
        variance = sum(terms)
        # If the terms cancel, the remainder is rounding error.
        return 0.0 if variance < 1e-13 * sum(map(abs, terms)) else variance

    def compute_half_width(
        self, metric: Metric, variance: float, cluster_count: int, is_small_sample: bool
    ) -> float | None:
        """Return the half-width of the interval of `metric`, from `variance` over `cluster_count` clusters.

        Return None if there are too few clusters, or if `variance` is not finite, or is 0 with
        `is_small_sample`.
        """
        if cluster_count < MIN_CLUSTER_COUNT or not math.isfinite(variance):
            return None
        if is_small_sample and not variance:
            return None
        if metric.interval == "delong" and self.patient is None:
            return Z * math.sqrt(variance)
        standard_error = math.sqrt(variance * cluster_count / (cluster_count - 1))
        return compute_t_quantile(cluster_count - 1) * standard_error

    def _compute_interval(
        self, metric: Metric, estimate: Estimate, is_small_sample: bool
    ) -> tuple[float, float] | None:
        if metric.interval is None:
            return None
        if metric.interval == "wilson":
            return compute_wilson_interval(estimate.value, self._compute_effective_size(estimate))
        variance = self.compute_variance(self.linearize_estimate(estimate))
        for pair in self.iter_pseudo_cases():
            variance += compute_pseudo_variance(*(self.compute_influence(estimate, names) for names in pair))
        half_width = self.compute_half_width(metric, variance, estimate.cluster_count, is_small_sample)
        return None if half_width is None else compute_bounds(estimate.value, half_width, metric.interval)

    def _compute_effective_size(self, estimate: Estimate) -> float:
        """Return the number of independent cases that would give the proportion `estimate` its precision."""
        if self.patient is None:
            return estimate.case_count
        cluster_count = estimate.cluster_count
        variance = self.compute_variance(self.linearize_estimate(estimate))
        if cluster_count < MIN_CLUSTER_COUNT or not variance:
            return cluster_count
        size = estimate.value * (1 - estimate.value) / variance * (1 - 1 / cluster_count)
        return min(estimate.case_count, size * (Z / compute_t_quantile(cluster_count - 1)) ** 2)

    def _count_cases(self, metric: Metric) -> int:
        return int(min(self.get_total(name).value for name in metric.rests_on))

    def _count_clusters(self, name: str) -> int:
        total = self.get_total(name)
        if self.patient is None:
            return int(total.value)
        if name not in self._cluster_counts:
            patients = self.patient if total.influences is None else self.patient[total.influences]
            self._cluster_counts[name] = int(np.count_nonzero(np.bincount(patients)))
        return self._cluster_counts[name]

    def _compute_covariance(self, first: Total, second: Total) -> float:
        if (first, second) not in self._covariances:
            assert first.influences is not None and second.influences is not None
            if self.patient is not None:
                covariance = compute_dot_product(self._sum_by_patient(first), self._sum_by_patient(second))
            else:
                covariance = compute_dot_product(first.influences, second.influences)
                covariance -= len(first.influences) * first.offset * second.offset
            self._covariances[first, second] = self._covariances[second, first] = covariance
        return self._covariances[first, second]

    def _sum_by_patient(self, total: Total) -> Floats:
        if total not in self._patient_influences:
            assert self.patient is not None
            sums = np.bincount(self.patient, total.influences)
            self._patient_influences[total] = sums - total.offset * self._rows_per_patient
        return self._patient_influences[total]


def compute_dot_product(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the dot product of the vectors `first` and `second`."""
    if first.dtype == second.dtype == np.bool_:
        return float(np.count_nonzero(first & second))
    # BLAS is avoided because its threads make the last digits depend on the machine.
    return float(np.einsum("i,i", first, second))


def compute_variance_inflation(influence_arrays: Iterable[Floats], patient: Ints) -> float:
    """Return the design effect of `influence_arrays`: their variance by `patient` over that by row."""
    patient_count = int(np.count_nonzero(np.bincount(patient)))
    clustered_variance = independent_variance = 0.0
    for influences in influence_arrays:
        patient_influences = np.bincount(patient, influences)
        clustered_variance += compute_dot_product(patient_influences, patient_influences)
        independent_variance += compute_dot_product(influences, influences)
    if patient_count < MIN_CLUSTER_COUNT or not independent_variance > 0:
        # The ratio cannot be estimated, so each patient counts as one case.
        return max(1.0, len(patient) / max(patient_count, 1))
    ratio = clustered_variance / independent_variance
    return max(1.0, ratio * patient_count / (patient_count - 1) * (1 - 1 / len(patient)))


def compute_pseudo_variance(*influences: float) -> float:
    """Return the variance that pseudo-cases of weight 1/2 with these `influences` add."""
    # Unlike `**`, `*` overflows to infinity without raising.
    return sum(influence * influence for influence in influences) / 2


def create_figure(
    value: float,
    bounds: tuple[float, float] | None,
    value_range: tuple[float, float],
    case_count: int,
    is_small_sample: bool,
) -> Figure:
    """Return a figure whose interval is `bounds`, clipped to `value_range` and extended to `value`.

    `case_count` and `is_small_sample` are stored as `n` and `thin`.
    """
    if bounds is None or not math.isfinite(bounds[1] - bounds[0]):
        return Figure(value=value, n=case_count, thin=is_small_sample)
    low = min(max(bounds[0], value_range[0]), value)
    high = max(min(bounds[1], value_range[1]), value)
    return Figure(value=value, low=low, high=high, n=case_count, thin=is_small_sample)


def _compute_derivative(formula: Formula, totals: dict[str, float], name: str) -> float:
    """Return the complex-step derivative of `formula` with respect to `totals[name]`, exact to rounding."""
    perturbed_totals: dict[str, complex] = {**totals, name: complex(totals[name], COMPLEX_STEP)}
    return float(formula(perturbed_totals.__getitem__).imag / COMPLEX_STEP)
