"""The policy settings that control metric computation, and their validation."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator
lazy import numpy as np
lazy from numpy.typing import NDArray

from governance.base_models import ConfigModel
from governance.metrics.definitions import ANY, Metric
from governance.metrics.mlcps_polygon import DEFAULT_WEIGHTS, Polygon
from governance.metrics.registry import build_metric_catalog, get_metric
from governance.metrics.results import InvalidParameterError
from governance.metrics.tasks.base import TaskSpec
from governance.metrics.tasks.registry import DEFAULT_TASK, TASK_MODULES, get_task_spec, validate_task_name
from governance.metrics.utility.costs import UtilitySettings
lazy from governance.metrics.dataset import Floats

__all__ = [
    "DecaySettings",
    "DeclaredMetric",
    "DriftSettings",
    "MLcpsSettings",
    "ScoreDirection",
    "Settings",
    "Task",
    "UtilitySettings",
]

Task = Annotated[str, AfterValidator(validate_task_name)]
# Which scores of a binary model indicate the positive class.
ScoreDirection = Literal["higher", "lower"]
# Registered policies may declare these built-in metric names; the policy's declaration then applies.
_REDECLARABLE_METRICS = ("unscored_rate", "calibration_error", "lowest_sensitivity")


class DeclaredMetric(ConfigModel):
    """A metric that the policy declares: a per-case measure, or a supplied metric."""

    better: Literal["higher", "lower"] = "higher"
    range: tuple[float, float] | None = None
    meaning: str = ""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.range and self.range[0] >= self.range[1]:
            raise InvalidParameterError(
                "range must be [minimum, maximum] with minimum < maximum, such as [0, 1], not "
                f"{list(self.range)}"
            )
        return self

    def create_metric(self, name: str) -> Metric:
        """Return this declaration as the metric `name`, without a formula."""
        title = name[0].upper() + name[1:].replace("_", " ")
        return Metric(name, title, self.meaning or title, self.better, self.range or ANY)


class MLcpsSettings(ConfigModel):
    """The policy's `[mlcps]` table."""

    method: Literal["radius", "sector"] | None = None
    weights: dict[str, float] | None = None
    rationale: str = ""

    @model_validator(mode="after")
    def _validate_polygon(self) -> Self:
        self.polygon()
        return self

    def polygon(self) -> Polygon:
        """Return the MLcps polygon for `weights` and `method`."""
        return Polygon.from_weights(DEFAULT_WEIGHTS if self.weights is None else self.weights, self.method)


class DriftSettings(ConfigModel):
    """The policy's `[drift]` table."""

    alpha: float = Field(default=0.05, gt=0, lt=1)
    min_effect: float = Field(default=0.05, ge=0, le=1)


class DecaySettings(ConfigModel):
    """The policy's `[decay]` table."""

    false_alarms_per_year: float = Field(default=0.05, gt=0, lt=1)
    batches_per_year: int = Field(default=12, ge=1)
    drop: float = Field(default=0.10, gt=0)


@dataclass(frozen=True)
class Settings:
    """All metric settings of one policy. Construction raises `InvalidParameterError` on a conflict."""

    task: str = DEFAULT_TASK
    mlcps: MLcpsSettings = field(default_factory=MLcpsSettings)
    utility: UtilitySettings | None = None
    drift: DriftSettings = field(default_factory=DriftSettings)
    decay: DecaySettings = field(default_factory=DecaySettings)
    classes: tuple[str, ...] = ()
    measures: dict[str, DeclaredMetric] = field(default_factory=dict)
    supplied: dict[str, DeclaredMetric] = field(default_factory=dict)
    min_cases: int = 30
    # Groups and categories with fewer cases are merged, so that no entry identifies a few patients.
    min_group: int = 10
    # The metrics that rules require by subgroup, in addition to those with `Metric.by_group`.
    by_group: frozenset[str] = frozenset()
    score_direction: ScoreDirection = "higher"

    def __post_init__(self) -> None:
        validate_settings(self)

    @property
    def task_spec(self) -> TaskSpec:
        """The declaration of `task`."""
        return get_task_spec(self.task)

    @property
    def score_sign(self) -> int:
        """The factor that makes higher scores indicate the positive class."""
        return 1 if self.score_direction == "higher" else -1

    def flag_scores(self, scores: Floats, threshold: float) -> NDArray[np.bool_]:
        """Return the mask of the `scores` that a binary model flags at `threshold`."""
        return scores >= threshold if self.score_direction == "higher" else scores <= threshold


def validate_settings(settings: Settings) -> None:
    """Raise `InvalidParameterError` if the fields of `settings` are inconsistent with each other."""
    task_spec = settings.task_spec
    task_spec.validate_settings(settings)
    task_settings = {"classes": settings.classes, "measures": settings.measures, "utility": settings.utility}
    for key, value in task_settings.items():
        if value and key not in task_spec.accepted_settings:
            task_names = [name for name in TASK_MODULES if key in get_task_spec(name).accepted_settings]
            raise InvalidParameterError(
                f"only a {' or '.join(task_names)} task takes {key}, but task is {settings.task}"
            )
    for name in (*settings.measures, *settings.supplied):
        _validate_declared_name(name, settings)
    metrics = build_metric_catalog(settings)
    for name in sorted(settings.by_group):
        if get_metric(name, metrics).formula is None:
            raise InvalidParameterError(f"{name} is a supplied metric, so it cannot be computed by subgroup")


def _validate_declared_name(name: str, settings: Settings) -> None:
    if not re.fullmatch(r"[A-Za-z]\w*", name):
        raise InvalidParameterError(
            f"{name!r} is not a valid metric name: expected a letter, then letters, digits or _"
        )
    is_computed = name in settings.supplied and name in settings.task_spec.build_metrics(settings)
    if name in ("cases", "mlcps") or (is_computed and name not in _REDECLARABLE_METRICS):
        raise InvalidParameterError(f"{name} is a built-in metric, so it cannot be redeclared")
