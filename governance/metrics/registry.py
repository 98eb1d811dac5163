"""The metrics that all tasks share, and the catalog of one policy's metrics."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from governance.errors import suggest_nearest
from governance.metrics.definitions import POSITIVE, UNIT, Metric, Totals, define_proportion, index_by_name
from governance.metrics.mlcps_polygon import Polygon
from governance.metrics.results import InvalidParameterError, UndefinedError

if TYPE_CHECKING:
    from governance.metrics.settings import Settings


UNSCORED_RATE = define_proportion(
    "unscored",
    "cases",
    "unscored_rate",
    "Unscored rate",
    "Share of cases without a score",
    better="lower",
    needs_labels=False,
    needs_scores=False,
)
MLCPS = Metric("mlcps", "MLcps", "Share of the polygon that the policy's weighted metrics fill")

_DRIFT_OPTIONS: dict[str, Any] = {"better": "lower", "interval": None, "needs_labels": False}
# fmt: off
DRIFT = index_by_name(
    Metric("score", "Input drift", "Share of watched features whose values moved", **_DRIFT_OPTIONS),
    Metric("missing", "Missing-input drift", "Share of watched features whose missing rate moved",
           **_DRIFT_OPTIONS),
    Metric("model_score", "Score drift", "Kolmogorov-Smirnov distance of the model's scores",
           **_DRIFT_OPTIONS),
    Metric("joint", "Joint drift", "Largest change in correlation between two features, beyond chance",
           range=(0.0, 2.0), **_DRIFT_OPTIONS),
    Metric("output_shift", "Score shift",
           "Largest change in the share of scores in one range, if significant", **_DRIFT_OPTIONS),
    Metric("output_scale", "Share of scores on another scale",
           "Share of scores that show a scale other than the golden set's, if significant", **_DRIFT_OPTIONS),
    Metric("input_scale", "Change of scale in an input",
           "Largest factor by which one input's magnitude changed, if significant", range=POSITIVE,
           **_DRIFT_OPTIONS),
    Metric("input_loss", "Share of an input's values lost",
           "Largest share of one input's values that went missing, if significant", **_DRIFT_OPTIONS),
    Metric("volume_drop", "Fall in volume",
           "Share by which rows per day fell below earlier batches, if significant", **_DRIFT_OPTIONS),
)
# fmt: on

# The metrics that have a `decay` scope if the task defines them. Per-case measures have one too.
DECAY = (
    "sensitivity",
    "specificity",
    "ppv",
    "npv",
    "accuracy",
    "balanced_accuracy",
    "roc_auc",
    "mae",
    "rmse",
)
# Means over cases, which pool across batches by their counts, as do Wilson proportions and declared metrics.
POOLABLE = (*DECAY, "brier", "bias", "net_benefit")


def build_metric_catalog(settings: Settings) -> dict[str, Metric]:
    """Return all metrics that exist under `settings` by name, in display order."""
    metrics = dict(settings.task_spec.build_metrics(settings))
    metrics.setdefault(UNSCORED_RATE.name, UNSCORED_RATE)
    metrics |= {
        name: replace(declaration.create_metric(name), interval=None, needs_labels=False, supplied=True)
        for name, declaration in settings.supplied.items()
    }
    if settings.task_spec.is_classifier or settings.mlcps.weights:
        metrics["mlcps"] = _define_mlcps(settings.mlcps.polygon(), metrics)
    return metrics


def get_metric(name: str, metrics: dict[str, Metric]) -> Metric:
    """Return `metrics[name]`, or raise `InvalidParameterError` with the nearest valid name."""
    if name not in metrics:
        raise InvalidParameterError(f"this task has no metric {name!r}{suggest_nearest(name, metrics)}")
    return metrics[name]


def _define_mlcps(polygon: Polygon, metrics: dict[str, Metric]) -> Metric:
    """Return the MLcps metric over those of `metrics` that are axes of `polygon`."""
    axes = [get_metric(name, metrics) for name in polygon.weights]
    for axis in axes:
        if axis.better != "higher" or not UNIT[0] <= axis.range[0] < axis.range[1] <= UNIT[1]:
            raise InvalidParameterError(
                f"MLcps weights must name higher-is-better metrics in 0..1, but {axis.name} has "
                f"better={axis.better!r} and range {axis.range[0]:g}..{axis.range[1]:g}"
            )

    def compute_mlcps(total: Totals) -> Any:
        if supplied_names := [axis.name for axis in axes if axis.supplied]:
            raise UndefinedError(f"no value for {', '.join(supplied_names)}")
        return polygon.score({axis.name: axis.formula(total) for axis in axes if axis.formula})

    count_names = tuple(dict.fromkeys(count_name for axis in axes for count_name in axis.rests_on))
    interval = MLCPS.interval if all(axis.has_interval for axis in axes) else None
    return replace(MLCPS, formula=compute_mlcps, rests_on=count_names, interval=interval)
