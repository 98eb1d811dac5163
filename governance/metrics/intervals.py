"""95% confidence intervals and p-values. Importing SciPy would take longer than computing them."""

import math
from typing import Any

Z = 1.959963984540054


def compute_wilson_interval(proportion: Any, sample_size: Any) -> tuple[Any, Any]:
    """Return Wilson's interval for `proportion` of `sample_size` cases, as numbers or arrays."""
    centre = proportion + Z**2 / (2 * sample_size)
    half_width = Z * (proportion * (1 - proportion) / sample_size + Z**2 / (4 * sample_size**2)) ** 0.5
    return (centre - half_width) / (1 + Z**2 / sample_size), (centre + half_width) / (1 + Z**2 / sample_size)


def compute_t_quantile(df: int) -> float:
    """Return the 97.5% quantile of Student's t by Fisher's expansion, within 0.1% for `df` >= 4."""
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return Z + sum(term / float(df) ** power for power, term in enumerate(terms, 1))


def compute_bounds(value: float, half_width: float, scale: str | None) -> tuple[float, float]:
    """Return `value` ± `half_width`, computed on the log or logit `scale` if `value` is in its domain."""
    if scale == "log" and value > 0:
        factor = math.exp(min(half_width / value, 50))
        return value / factor, value * factor
    if scale == "logit" and 0 < value < 1:
        odds = value / (1 - value)
        low, high = compute_bounds(odds, half_width / (1 - value) ** 2, "log")
        return low / (1 + low), high / (1 + high)
    return value - half_width, value + half_width


def compute_kolmogorov_p_value(distance: float, effective_size: float) -> float:
    """Return the asymptotic p-value of a KS `distance` at `effective_size`, with Vrbik's correction."""
    statistic = distance * math.sqrt(effective_size)
    statistic += 1 / (6 * math.sqrt(effective_size)) + (statistic - 1) / (4 * effective_size)
    if statistic < 0.2 or distance == 0:
        return 1.0
    return min(
        1.0,
        2
        * sum(
            (-1.0) ** (k - 1) * math.exp(-2 * (k * statistic) ** 2) for k in range(1, int(5 / statistic) + 2)
        ),
    )


def compute_chi_square_p_value(statistic: float, df: int) -> float:
    """Return the exact upper tail at `statistic`, which is a finite sum for an integer `df`."""
    half_statistic = statistic / 2
    if df < 1 or half_statistic <= 0:
        return 1.0
    powers = (k + df % 2 / 2 for k in range(df // 2))
    tail = sum(
        math.exp(power * math.log(half_statistic) - half_statistic - math.lgamma(power + 1))
        for power in powers
    )
    return min(1.0, tail + df % 2 * math.erfc(math.sqrt(half_statistic)))
