"""`TaskSpec`: the declaration of everything that differs between task types."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from governance.metrics.dataset import Cases, Floats
    from governance.metrics.definitions import Metric
    from governance.metrics.delta_method import Sample
    from governance.metrics.settings import Settings


class LabelType(Enum):
    """The content of `Cases.label`."""

    # 0 or 1.
    BINARY = auto()
    # An index into `Settings.classes`.
    CLASS_INDEX = auto()
    NUMBER = auto()
    # The task has no label column, and every label is 0.
    NONE = auto()


class ScoreShape(Enum):
    """The shape of `Cases.score` for n cases."""

    # (n,)
    SCALAR = auto()
    # (n, classes); the highest score is the prediction.
    PER_CLASS = auto()
    # (n, measures), in the order of `Settings.measures`. A case can lack some of its measures.
    PER_MEASURE = auto()


class TaskSpec(ABC):
    """The declaration of one task type. Other modules read it and never compare task names."""

    label_type: LabelType
    score_shape: ScoreShape = ScoreShape.SCALAR
    # Whether each version has a decision threshold that turns its scores into predictions.
    requires_threshold: bool = False
    # Which of the `Settings` fields `classes`, `measures` and `utility` the task accepts.
    accepted_settings: tuple[str, ...] = ()
    # The metrics to display even if no rule names them. Empty selects all metrics.
    headline_metrics: tuple[str, ...] = ()
    # The metrics that `label_free_estimation` estimates before labels arrive.
    estimated_metrics: tuple[str, ...] = ()
    # How many of the first groups of `get_guard_metrics` need an absolute limit. None selects all groups.
    limited_guard_count: int | None = None
    # The metrics that need both a lower and an upper limit on a candidate.
    two_sided_guard_metrics: tuple[str, ...] = ()
    # The starter policy's path relative to the packaged `config` directory, if the task has one.
    starter_path: str | None = None

    @property
    def has_labels(self) -> bool:
        """Whether files have a label column."""
        return self.label_type is not LabelType.NONE

    @property
    def has_binary_labels(self) -> bool:
        """Whether each case is positive or negative."""
        return self.label_type is LabelType.BINARY

    @property
    def is_classifier(self) -> bool:
        """Whether each label is the index of a class."""
        return self.label_type in (LabelType.BINARY, LabelType.CLASS_INDEX)

    @property
    def has_measures(self) -> bool:
        """Whether the score columns are per-case measures, as opposed to model outputs."""
        return self.score_shape is ScoreShape.PER_MEASURE

    def validate_settings(self, settings: Settings) -> None:  # noqa: B027  Overriding is optional.
        """Raise `InvalidParameterError` if `settings` lacks a value that the task requires."""

    @abstractmethod
    def build_metrics(self, settings: Settings) -> dict[str, Metric]:
        """Return the task's metrics under `settings` by name, in display order."""

    @abstractmethod
    def create_sample(self, cases: Cases, threshold: float | None, settings: Settings) -> Sample:
        """Return the sample of metric totals for the scored `cases` at `threshold` under `settings`."""

    @abstractmethod
    def get_guard_metrics(self, settings: Settings) -> dict[str, tuple[str, ...]]:
        """Return the metrics that can serve each guard under `settings`. The first group is the primary."""

    @abstractmethod
    def list_simulation_metrics(self, settings: Settings) -> list[str]:
        """Return the metrics under `settings` that a simulation can degrade. Each is a mean over cases."""

    @abstractmethod
    def compute_case_contributions(
        self, cases: Cases, threshold: float | None, settings: Settings
    ) -> list[Floats]:
        """Return the contribution of each of `cases`, at `threshold` under `settings`, to each metric.

        The metrics are those of `list_simulation_metrics`. A higher contribution is better. NaN marks a case
        that is outside the metric's denominator.
        """
