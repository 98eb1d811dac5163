"""The MLcps polygon: its axes, their order, and the area that metric values fill."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from governance.metrics.results import InvalidParameterError

DEFAULT_WEIGHTS = dict.fromkeys(("balanced_accuracy", "roc_auc", "sensitivity", "specificity"), 1.0)


@dataclass(frozen=True)
class Polygon:
    """The radar polygon whose relative area is the MLcps."""

    method: Literal["radius", "sector"]
    # In axis order.
    weights: dict[str, float]

    @classmethod
    def from_weights(cls, weights: Mapping[str, float], method: str | None) -> Self:
        """Return the polygon for `weights` and `method`, or raise `InvalidParameterError`."""
        if not weights:
            raise InvalidParameterError("MLcps requires at least one metric, but weights is empty")
        for name, weight in weights.items():
            if not 0.5 <= weight <= 3:
                raise InvalidParameterError(
                    f"the MLcps weight of {name} is {weight:g}, but must be in 0.5..3.0"
                )
        if method not in (None, "radius", "sector"):
            raise InvalidParameterError(f"the MLcps method must be 'radius' or 'sector', not {method!r}")
        if method is None and len(set(weights.values())) > 1:
            raise InvalidParameterError(
                "unequal MLcps weights require `method`: 'radius' gives a heavier metric more "
                "influence but scores a perfect model below 1; 'sector' matches the published values, "
                "but is nearly insensitive to the weights"
            )
        if method != "sector":
            return cls("radius", dict(sorted(weights.items())))
        axes = sorted(weights, key=lambda name: (-weights[name], name))
        if len(axes) > 2 and 2 * weights[axes[0]] >= sum(weights.values()) - 1e-12:
            raise InvalidParameterError(
                f"the MLcps weight of {axes[0]} is half the total or more ({weights[axes[0]]:g} of "
                f"{sum(weights.values()):g}), so under 'sector' the score would decrease as that metric "
                "increases; lower it, or use 'radius'"
            )
        return cls("sector", {name: weights[name] for name in axes})

    def score(self, values: Mapping[str, Any]) -> Any:
        """Return the relative area for `values`, which may be complex for the delta method."""
        weights = list(self.weights.values())
        radii = [values[name] for name in self.weights]
        sectors = [math.sin(2 * math.pi * weight / sum(weights)) for weight in weights]
        if self.method == "radius":
            radii = [radius * weight / max(weights) for radius, weight in zip(radii, weights, strict=True)]
            sectors = [1.0] * len(radii)
        if len(radii) < 3:
            return math.prod(radii)
        sides = zip(radii, radii[1:] + radii[:1], sectors, strict=True)
        return sum(radius * next_radius * sector for radius, next_radius, sector in sides) / sum(sectors)

    @property
    def maximum(self) -> float:
        """The score of a perfect model."""
        return float(self.score(dict.fromkeys(self.weights, 1.0)))
