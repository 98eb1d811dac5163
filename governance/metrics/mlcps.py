"""MLcps, the cumulative performance score, from precomputed metric values."""

from collections.abc import Mapping

from governance.errors import suggest_nearest
from governance.metrics.mlcps_polygon import Polygon
from governance.metrics.registry import build_metric_catalog
from governance.metrics.results import Figure, Figures, InvalidParameterError
from governance.metrics.settings import Settings
from governance.metrics.summary import MLcpsSummary


def mlcps(
    values: Mapping[str, float], weights: Mapping[str, float] | None = None, method: str | None = None
) -> float:
    """Return the proportion of the full polygon that `values`, higher-is-better metrics in 0..1, fill.

    Without `weights`, all values have equal weight. With `weights`, only the weighted metrics are axes,
    and unequal weights require a `method`: "radius" or "sector".
    """
    values = _convert_to_floats(values, "values")
    polygon = Polygon.from_weights(
        dict.fromkeys(values, 1) if weights is None else _convert_to_floats(weights, "weights"), method
    )
    for name in polygon.weights:
        if name not in values:
            raise InvalidParameterError(
                f"{name} has an MLcps weight but no value{suggest_nearest(name, values)}"
            )
        if not 0 <= values[name] <= 1:
            raise InvalidParameterError(f"{name} is {values[name]:g}, but MLcps values must be in 0..1")
    return float(polygon.score(values))


def derive_mlcps(supplied: Figures, settings: Settings) -> Figures:
    """Return the `mlcps` figure of the `supplied` figures, or no figure if `settings` has no MLcps."""
    if "mlcps" not in build_metric_catalog(settings):
        return {}
    polygon = settings.mlcps.polygon()
    values = {name: supplied[name].value for name in polygon.weights if name in supplied}
    if missing_names := [name for name in polygon.weights if values.get(name) is None]:
        return {"mlcps": Figure(reason=f"no value for {', '.join(missing_names)}", supplied=True)}
    return {"mlcps": Figure(value=polygon.score(values), supplied=True)}


def summarize_mlcps(settings: Settings) -> MLcpsSummary | None:
    """Return the polygon definition to store with an MLcps value, or None if `settings` has no MLcps."""
    if "mlcps" not in build_metric_catalog(settings):
        return None
    polygon = settings.mlcps.polygon()
    axes, weights = list(polygon.weights), list(polygon.weights.values())
    return MLcpsSummary(method=polygon.method, axes=axes, weights=weights, maximum=polygon.maximum)


def _convert_to_floats(mapping: Mapping[str, float], parameter_name: str) -> dict[str, float]:
    try:
        return {str(name): float(number) for name, number in mapping.items()}
    except AttributeError, TypeError, ValueError:
        raise InvalidParameterError(
            f"MLcps {parameter_name} must map each metric's name to a number, "
            f"which this {type(mapping).__name__} does not"
        ) from None
