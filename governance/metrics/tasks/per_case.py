"""The per-case task: each case has precomputed measures, such as a Dice coefficient."""

from dataclasses import replace
from typing import TYPE_CHECKING, override

from governance.metrics.definitions import CASES, Metric, index_by_name
from governance.metrics.results import InvalidParameterError
from governance.metrics.tasks.base import LabelType, ScoreShape, TaskSpec
lazy from governance.metrics.samples.per_case import PerCaseSample

if TYPE_CHECKING:
    from governance.metrics.dataset import Cases, Floats
    from governance.metrics.delta_method import Sample
    from governance.metrics.settings import DeclaredMetric, Settings


class PerCaseTask(TaskSpec):
    """A model whose metrics are the means of the policy's `[measures]`."""

    label_type = LabelType.NONE
    score_shape = ScoreShape.PER_MEASURE
    accepted_settings = ("measures",)
    starter_path = "starters/per_case.toml"

    @override
    def validate_settings(self, settings: Settings) -> None:
        if not settings.measures:
            raise InvalidParameterError(
                "a per_case task requires at least one measure, such as [measures.dice], but measures "
                "is empty"
            )

    @override
    def build_metrics(self, settings: Settings) -> dict[str, Metric]:
        means = [
            _define_mean(index, name, declaration)
            for index, (name, declaration) in enumerate(settings.measures.items())
        ]
        return index_by_name(*means, CASES)

    @override
    def create_sample(self, cases: Cases, threshold: float | None, settings: Settings) -> Sample:
        return PerCaseSample(cases.score, cases.label, cases.patient)

    @override
    def get_guard_metrics(self, settings: Settings) -> dict[str, tuple[str, ...]]:
        return {name: (name,) for name in settings.measures}

    @override
    def list_simulation_metrics(self, settings: Settings) -> list[str]:
        return list(settings.measures)

    @override
    def compute_case_contributions(
        self, cases: Cases, threshold: float | None, settings: Settings
    ) -> list[Floats]:
        signs = [1 if measure.better == "higher" else -1 for measure in settings.measures.values()]
        return list((cases.score * signs).T)


def _define_mean(index: int, name: str, declaration: DeclaredMetric) -> Metric:
    """Return the metric `name`: the mean of score column `index` over the cases that have a value."""
    return replace(
        declaration.create_metric(name),
        meaning=declaration.meaning or f"Mean {name} per case",
        formula=lambda total: total(f"measure@{index}") / total(f"measured@{index}"),
        rests_on=(f"measured@{index}",),
        by_group=True,
    )


TASK_SPEC = PerCaseTask()
