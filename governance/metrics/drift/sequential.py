"""The sequential test behind `evidence = "sequential"` and the `decay` figures.

For each batch at which a loss could have begun, the batches since are pooled and compared with a fixed limit,
or with the golden set and the batches before. The likelihood ratios of these comparisons are summed with
prior weights (the Shiryaev-Roberts statistic). Each is a martingale when nothing has changed, so the alarm
threshold follows from the false-alarm probability.

Arrays have batches on their last axis. Leading axes are independent series, such as subgroups.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from governance.metrics.dataset import Floats

# The prior weight of a loss that is present from the window's first batch, since the field often differs from
# the golden set from the start. The remainder is spread over the year by elapsed time, and `EARLY_PRIOR` of
# it goes to the first months, when the baseline is least precise.
INITIAL_PRIOR = 0.32
EARLY_PRIOR = 0.7
QUARTER = 0.25
# The loss is unknown: multiples of the smallest loss of interest, and their prior weights.
LOSS_MULTIPLES = np.array([1.0, 2.0, 4.0])
LOSS_PRIORS = np.array([0.96, 0.03, 0.01])


class Totals(NamedTuple):
    """The additive statistics that pool batches. An excluded batch has zeros."""

    # The figure's denominator n, n times the figure, and n² over the effective sample size.
    case_count: Floats
    weighted_value: Floats
    dispersion: Floats

    @classmethod
    def from_samples(cls, value: Any, count: Any, effective_size: Any) -> Totals:
        """Return the totals of samples with mean `value`, `count` cases and `effective_size`."""
        return cls(count, count * value, count**2 / np.maximum(effective_size, 1e-12))

    @property
    def value(self) -> Floats:
        """The mean, weighted by case count."""
        return self.weighted_value / self.case_count

    @property
    def effective_size(self) -> Floats:
        """The equivalent number of independent cases."""
        return self.case_count**2 / self.dispersion

    def sum_batches(self) -> Totals:
        """Return the totals summed over the batch axis, which keeps length 1."""
        return Totals(*(array.sum(-1, keepdims=True) for array in self))


@dataclass(frozen=True)
class Scale:
    """A transformation under which a figure's variance depends on its sample size alone."""

    kind: Literal["arcsine", "log", "linear"]
    # +1 if higher values are better, -1 if lower values are.
    sign: int
    # The bounds of the figure's range, for `arcsine`.
    bounds: tuple[float, float] = (0.0, 1.0)

    def transform(self, value: Any, effective_size: Any = np.inf) -> Any:
        """Return `value`, estimated from `effective_size` cases, on this scale, on which higher is better."""
        if self.kind == "arcsine":
            proportion = np.clip((value - self.bounds[0]) / (self.bounds[1] - self.bounds[0]), 0, 1)
            # Shrinking toward 1/2 stabilises the variance of small samples.
            return self.sign * np.arcsin(np.sqrt(0.5 + (proportion - 0.5) / (1 + 0.5 / effective_size)))
        return self.sign * (np.log(np.maximum(value, 1e-300)) if self.kind == "log" else value)

    def compute_variance(self, effective_size: Any) -> Any:
        """Return the variance at `effective_size`, which is an inverse variance except for `arcsine`."""
        return 1 / (4 * effective_size + 2) if self.kind == "arcsine" else 1 / effective_size


@dataclass(frozen=True)
class SequentialTest:
    """The Shiryaev-Roberts test. A signal is the log evidence over the threshold, so 1 is an alarm."""

    scale: Scale
    # The duration of each batch, in years.
    durations: Floats
    # Per series and year.
    false_alarm_probability: float
    # Multiplies the smallest loss of interest.
    loss_factor: float = 1.0

    @np.errstate(all="ignore")
    def compute_limit_signal(self, batches: Totals, limit: float) -> Floats:
        """Return the signal that the figure in `batches` is worse than `limit`."""
        return self._compute_signal(batches, self.scale.transform(limit), np.zeros(1), 0.0)

    @np.errstate(all="ignore")
    def compute_decay_signal(self, batches: Totals, golden: Totals, min_loss: Any) -> Floats:
        """Return the signal of a loss in each of `batches` against `golden` and the earlier batches.

        `golden` has one item on its last axis. `min_loss` is the smallest loss of interest.
        """
        scale = self.scale
        baseline_totals = Totals(
            *(
                np.concatenate([first, array[..., :-1]], axis=-1).cumsum(-1)
                for first, array in zip(golden, batches, strict=True)
            )
        )
        effective_size = baseline_totals.effective_size
        loss = scale.transform(golden.value) - scale.transform(golden.value - scale.sign * min_loss)
        return self._compute_signal(
            batches,
            scale.transform(baseline_totals.value, effective_size),
            scale.compute_variance(effective_size),
            loss,
        )

    def _compute_signal(
        self, batches: Totals, baseline: Any, baseline_variance: Floats, min_loss: Any
    ) -> Floats:
        scale = self.scale
        durations = self.durations
        suffix_totals = Totals(*(array[..., ::-1].cumsum(-1)[..., ::-1] for array in batches))
        effective_size = suffix_totals.effective_size
        observed_loss = baseline - scale.transform(suffix_totals.value, effective_size)
        variance = baseline_variance + scale.compute_variance(effective_size)

        def compute_standard_error(years: float) -> Any:
            """Return the standard error of the loss seen in `years` of batches, at their mean case rate."""
            period_size = effective_size[..., :1] * years / durations.sum()
            return np.sqrt(baseline_variance[..., :1] + scale.compute_variance(period_size))

        # A loss too small to detect within a quarter would waste the false-alarm budget.
        quarter_error = compute_standard_error(QUARTER)
        loss = np.maximum(min_loss, 2 * quarter_error) * self.loss_factor
        # Where the baseline's error dominates, later batches move the statistic less, and it overshoots less.
        batch_variance_proportion = 1 - baseline_variance[..., :1] / quarter_error**2
        damping = np.sqrt(np.clip(2 * batch_variance_proportion, 0, 1))
        mixture_shape = (-1, *[1] * loss.ndim)
        losses = loss * LOSS_MULTIPLES.reshape(mixture_shape)
        log_terms = losses * (observed_loss - losses / 2) / variance
        log_terms += _compute_overshoot(damping * losses / compute_standard_error(durations.mean()))
        log_terms += np.log(_compute_priors(durations) * LOSS_PRIORS.reshape(mixture_shape))
        log_terms[np.isnan(log_terms)] = -np.inf
        max_log_term = np.maximum(log_terms.max(axis=(0, -1), keepdims=True), 0)
        evidence = max_log_term[0, ..., 0] + np.log(np.exp(log_terms - max_log_term).sum(axis=(0, -1)))
        signal: Floats = np.maximum(evidence, 0) / -np.log(self.false_alarm_probability)
        return signal


def _compute_priors(durations: Floats) -> Floats:
    """Return the prior weight of a loss that begins at each batch. A year's weights sum to about 1."""
    start_times = durations.cumsum() - durations
    density = 1 - EARLY_PRIOR + EARLY_PRIOR * np.exp(-start_times / QUARTER) / QUARTER
    priors: Floats = (1 - INITIAL_PRIOR) * durations * density
    priors[0] = INITIAL_PRIOR
    return priors


def _compute_overshoot(step: Floats) -> Floats:
    """Return Siegmund's correction, -log ν(`step`), by a closed form that is within 0.1 of it.

    The statistic overshoots the threshold, so it crosses less often than the martingale bound allows.
    """
    overshoot: Floats = np.log1p(step * (0.583 + step * 0.17 * (1 + step) / (1 + 0.34 * step)))
    return overshoot
