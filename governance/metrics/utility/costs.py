"""Costs and benefits per case, of which one may be uncertain."""

from typing import Literal, Self

from pydantic import Field, model_validator

from governance.base_models import ConfigModel
from governance.metrics.results import InvalidParameterError

TERMS = ("tp_benefit", "tn_benefit", "fp_cost", "fn_cost")
DISTRIBUTIONS = ("point", "uniform", "beta", "gamma", "normal")


class MixtureComponent(ConfigModel):
    """One component of a mixture distribution. An omitted `weight` is 1 minus the other weights."""

    weight: float | None = Field(default=None, ge=0, le=1)
    point: float | None = None
    uniform: tuple[float, float] | None = None  # lowest, highest
    beta: tuple[float, float] | None = None  # alpha, beta
    gamma: tuple[float, float] | None = None  # shape, scale
    normal: tuple[float, float] | None = None  # mean, standard deviation

    @model_validator(mode="after")
    def _validate_distribution(self) -> Self:
        distribution_count = sum(getattr(self, distribution) is not None for distribution in DISTRIBUTIONS)
        if distribution_count != 1:
            raise InvalidParameterError(
                f"a component must have exactly one of {', '.join(DISTRIBUTIONS)}, not {distribution_count}"
            )
        if self.uniform and self.uniform[0] >= self.uniform[1]:
            raise InvalidParameterError(
                f"uniform takes [minimum, maximum], with minimum < maximum, not {list(self.uniform)}"
            )
        if self.beta and min(self.beta) <= 0:
            raise InvalidParameterError(f"beta takes [alpha, beta], both above 0, not {list(self.beta)}")
        if self.gamma and min(self.gamma) <= 0:
            raise InvalidParameterError(f"gamma takes [shape, scale], both above 0, not {list(self.gamma)}")
        if self.normal and self.normal[1] <= 0:
            raise InvalidParameterError(
                f"normal takes [mean, standard deviation], with deviation above 0, not {list(self.normal)}"
            )
        return self

    @property
    def mean(self) -> float:
        """The mean of the component's distribution."""
        if self.uniform:
            return sum(self.uniform) / 2
        if self.beta:
            return self.beta[0] / sum(self.beta)
        if self.gamma:
            return self.gamma[0] * self.gamma[1]
        return self.normal[0] if self.normal else self.point or 0.0


class UtilitySettings(ConfigModel):
    """The policy's `[utility]` table. Each term is a number, and at most one is a mixture."""

    strategy: Literal["at_threshold", "max_profit"] = "at_threshold"
    tp_benefit: float | list[MixtureComponent] = 0.0
    tn_benefit: float | list[MixtureComponent] = 0.0
    fp_cost: float | list[MixtureComponent] = 0.0
    fn_cost: float | list[MixtureComponent] = 0.0

    @model_validator(mode="after")
    def _validate_terms(self) -> Self:
        if not any(getattr(self, term) for term in TERMS):
            raise InvalidParameterError(f"expected benefit requires at least one of {', '.join(TERMS)}")
        self.build_mixture()
        for benefit, cost in (("tp_benefit", "fn_cost"), ("tn_benefit", "fp_cost")):
            terms = getattr(self, benefit), getattr(self, cost)
            if not any(isinstance(term, list) for term in terms) and sum(terms) < 0:
                raise InvalidParameterError(
                    f"{benefit} + {cost} is negative ({sum(terms):g}), so an incorrect prediction "
                    "would be worth more than a correct one; write costs as positive numbers"
                )
        return self

    def build_mixture(self) -> tuple[str, list[tuple[float, MixtureComponent]]]:
        """Return the uncertain term's name and its weighted components.

        If no term is uncertain, the first term is returned as a point mass.
        """
        uncertain_terms = [term for term in TERMS if isinstance(getattr(self, term), list)]
        if len(uncertain_terms) > 1:
            raise InvalidParameterError(
                f"only one term may be uncertain, not {' and '.join(uncertain_terms)}"
            )
        if not uncertain_terms:
            return TERMS[0], [(1.0, MixtureComponent(point=getattr(self, TERMS[0])))]
        term = uncertain_terms[0]
        components: list[MixtureComponent] = getattr(self, term)
        explicit_weights = [component.weight for component in components if component.weight is not None]
        remaining_weight = 1 - sum(explicit_weights)
        omitted_count = len(components) - len(explicit_weights)
        if omitted_count > 1:
            raise InvalidParameterError(
                f"only one component of {term} may omit its weight, not {omitted_count}"
            )
        if remaining_weight < -1e-9 or (remaining_weight > 1e-9 and len(explicit_weights) == len(components)):
            raise InvalidParameterError(f"the weights of {term} sum to {sum(explicit_weights):g}, not 1")
        return term, [
            (max(remaining_weight, 0) if component.weight is None else component.weight, component)
            for component in components
        ]

    def compute_means(self) -> dict[str, float]:
        """Return the expected value of each term, by name."""
        uncertain_term, components = self.build_mixture()
        mean = sum(weight * component.mean for weight, component in components)
        return {term: mean if term == uncertain_term else getattr(self, term) for term in TERMS}
