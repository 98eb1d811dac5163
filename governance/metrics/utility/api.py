"""The public Python API for expected benefit under uncertain costs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from governance.errors import suggest_nearest
from governance.metrics.dataset import Floats
from governance.metrics.ranking import Ranking
from governance.metrics.results import InvalidParameterError
from governance.metrics.utility.costs import DISTRIBUTIONS, TERMS, UtilitySettings
from governance.metrics.utility.optimization import Optimum, compute_case_benefits
from governance.metrics.validation import validate_labelled_scores, validate_numbers


class Utility:
    """Costs and benefits, written as in a policy's `[utility]`. A name in place of a number is a parameter.

    >>> triage = Utility(
    ...     "max_profit",
    ...     fp_cost="work_up",
    ...     tp_benefit=[{"weight": 0.55, "point": 0}, {"weight": 0.1, "point": 1}, {"uniform": [0, 1]}],
    ...     defaults={"work_up": 0.2644},
    ... )
    >>> round(triage.expected_benefit([1, 0, 1, 0, 1], [0.9, 0.1, 0.8, 0.2, 0.7], work_up=0.5), 3)
    0.165

    Under "at_threshold", a term can also be one number for each case.
    """

    def __init__(
        self, strategy: str = "at_threshold", *, defaults: Mapping[str, Any] | None = None, **terms: Any
    ) -> None:
        for term in terms:
            if term not in TERMS:
                raise InvalidParameterError(f"there is no term {term!r}{suggest_nearest(term, TERMS)}")
        self.strategy = strategy
        self.terms = terms
        self.defaults = dict(defaults or {})
        self.parameters = frozenset(_list_parameter_names(terms))
        self._validate_names(self.defaults)
        if self.parameters <= self.defaults.keys():
            self._resolve_parameters({})

    def expected_benefit(
        self, labels: ArrayLike, scores: ArrayLike, threshold: float | None = None, **parameters: Any
    ) -> float:
        """Return the mean benefit per case of `scores` against `labels`, with `parameters` substituted.

        The strategy "at_threshold" uses `threshold`; "max_profit" uses the optimal one for each cost.
        """
        if self.strategy == "max_profit":
            if threshold is not None:
                raise InvalidParameterError(
                    f"'max_profit' chooses its own threshold, so threshold must be None, not {threshold}; "
                    "use 'at_threshold' to set one"
                )
            return self._find_optimum(labels, scores, parameters).benefit
        settings, per_case_terms = self._resolve_parameters(parameters)
        is_positive, score = validate_labelled_scores(labels, scores)
        if threshold is None:
            raise InvalidParameterError("'at_threshold' requires a threshold, but threshold is None")
        for term, values in per_case_terms.items():
            if len(values) != len(score):
                raise InvalidParameterError(f"{term} has {len(values)} values for {len(score)} cases")
        is_flagged = score >= validate_numbers(threshold, "threshold", 0)
        return float(
            compute_case_benefits(
                is_positive, is_flagged, {**settings.compute_means(), **per_case_terms}
            ).mean()
        )

    def optimal_rate(self, labels: ArrayLike, scores: ArrayLike, **parameters: Any) -> float:
        """Return the expected alert rate at the optimal threshold for `labels`, `scores` and `parameters`."""
        return self._find_optimum(labels, scores, parameters).rate

    def optimal_threshold(self, labels: ArrayLike, scores: ArrayLike, **parameters: Any) -> float:
        """Return the threshold on `scores` nearest the optimal alert rate for `labels` and `parameters`."""
        return self._find_optimum(labels, scores, parameters).find_threshold()

    def _find_optimum(self, labels: ArrayLike, scores: ArrayLike, parameters: Mapping[str, Any]) -> Optimum:
        settings, per_case_terms = self._resolve_parameters(parameters)
        if per_case_terms:
            raise InvalidParameterError(
                f"{', '.join(per_case_terms)} has one value for each case, which only expected_benefit "
                "under 'at_threshold' supports"
            )
        is_positive, score = validate_labelled_scores(labels, scores)
        return Optimum(Ranking(score, is_positive), settings)

    def _resolve_parameters(self, parameters: Mapping[str, Any]) -> tuple[UtilitySettings, dict[str, Floats]]:
        """Return the settings with `parameters` substituted, and the terms that have one value per case."""
        self._validate_names(parameters)
        values = {**self.defaults, **parameters}
        if missing_names := sorted(self.parameters - values.keys()):
            raise InvalidParameterError(
                f"no value for {', '.join(missing_names)}; each parameter requires an argument or a default"
            )
        terms = _substitute_parameters(self.terms, values)
        per_case_terms = {
            term: validate_numbers(value, term)
            for term, value in terms.items()
            if not _is_mixture(value) and (isinstance(value, list | tuple) or np.ndim(value))
        }
        terms = {term: [value] if isinstance(value, Mapping) else value for term, value in terms.items()}
        means = {
            term: float(case_values.mean()) if len(case_values) else 0.0
            for term, case_values in per_case_terms.items()
        }
        try:
            return UtilitySettings.model_validate(
                {"strategy": self.strategy, **terms, **means}
            ), per_case_terms
        except ValidationError as error:
            raise InvalidParameterError(_format_validation_error(error)) from None

    def _validate_names(self, arguments: Mapping[str, Any]) -> None:
        for name in arguments:
            if name not in self.parameters:
                raise InvalidParameterError(
                    f"there is no parameter {name!r}{suggest_nearest(name, self.parameters)}"
                )


def _is_mixture(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _list_parameter_names(value: Any) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return [name for part in parts for name in _list_parameter_names(part)]
    return [value] if isinstance(value, str) else []


def _substitute_parameters(value: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _substitute_parameters(part, values) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_substitute_parameters(part, values) for part in value]
    return values[value] if isinstance(value, str) else value


def _format_validation_error(error: ValidationError) -> str:
    # A term is a number or a mixture; the error with the longest location belongs to the intended type.
    detail = max(error.errors(), key=lambda detail: len(detail["loc"]))
    key_path = ".".join(str(part) for part in detail["loc"] if part != "float" and "[" not in str(part))
    cause = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        cause = f"a mixture component has a weight and one of {', '.join(DISTRIBUTIONS)}"
    return f"{key_path}: {cause}" if key_path else cause
