"""The multiclass task: one score per class, of which the highest is the prediction."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, override

from governance.metrics.definitions import CASES, Metric, Totals, index_by_name
from governance.metrics.results import InvalidParameterError
from governance.metrics.tasks.base import LabelType, ScoreShape, TaskSpec
from governance.metrics.tasks.binary import BINARY_METRICS
lazy from governance.metrics.samples.multiclass import MulticlassSample

if TYPE_CHECKING:
    from governance.metrics.dataset import Cases, Floats
    from governance.metrics.delta_method import Sample
    from governance.metrics.settings import Settings

_MACRO_AVERAGED_METRICS = ("sensitivity", "specificity", "ppv", "npv", "f1", "roc_auc", "calibration_error")


class MulticlassTask(TaskSpec):
    """A classifier over the policy's `classes`."""

    label_type = LabelType.CLASS_INDEX
    score_shape = ScoreShape.PER_CLASS
    accepted_settings = ("classes",)
    # A false positive of one class is a false negative of another, so a sensitivity limit suffices.
    limited_guard_count = 1
    starter_path = "starters/multiclass.toml"

    @override
    def validate_settings(self, settings: Settings) -> None:
        if not len(set(settings.classes)) == len(settings.classes) >= 2:
            raise InvalidParameterError(
                "a multiclass task requires two or more classes with unique names, but classes has "
                f"{len(settings.classes)} entries and {len(set(settings.classes))} distinct names"
            )

    @override
    def build_metrics(self, settings: Settings) -> dict[str, Metric]:
        class_indices = range(len(settings.classes))

        def compute_kappa(total: Totals) -> Any:
            expected_agreement = sum(
                total(f"positives@{index}") * total(f"flagged@{index}") for index in class_indices
            )
            observed_agreement = total("correct") * total("cases")
            return (observed_agreement - expected_agreement) / (total("cases") ** 2 - expected_agreement)

        def compute_lowest_sensitivity(total: Totals) -> Any:
            sensitivities = (total(f"tp@{index}") / total(f"positives@{index}") for index in class_indices)
            return min(sensitivities, key=lambda value: value.real)

        macro_averages = {
            name: _define_macro_average(name, class_indices) for name in _MACRO_AVERAGED_METRICS
        }
        sensitivity = macro_averages["sensitivity"]
        return index_by_name(
            replace(BINARY_METRICS["accuracy"], by_group=True),
            *macro_averages.values(),
            replace(
                BINARY_METRICS["balanced_accuracy"],
                meaning="Mean of the classes' sensitivities",
                formula=sensitivity.formula,
                rests_on=sensitivity.rests_on,
            ),
            Metric(
                "lowest_sensitivity",
                "Lowest class sensitivity",
                "Sensitivity for the class that is missed most",
                formula=compute_lowest_sensitivity,
                rests_on=sensitivity.rests_on,
            ),
            replace(BINARY_METRICS["kappa"], formula=compute_kappa, rests_on=("cases",)),
            CASES,
        )

    @override
    def create_sample(self, cases: Cases, threshold: float | None, settings: Settings) -> Sample:
        return MulticlassSample(cases.score, cases.label, cases.patient, classes=settings.classes)

    @override
    def get_guard_metrics(self, settings: Settings) -> dict[str, tuple[str, ...]]:
        return {
            "sensitivity": ("sensitivity", "balanced_accuracy", "lowest_sensitivity", "accuracy"),
            "specificity": ("specificity", "ppv"),
            "ROC-AUC": ("roc_auc",),
            "calibration": ("calibration_error",),
        }

    @override
    def list_simulation_metrics(self, settings: Settings) -> list[str]:
        return ["accuracy"]

    @override
    def compute_case_contributions(
        self, cases: Cases, threshold: float | None, settings: Settings
    ) -> list[Floats]:
        return [(cases.score.argmax(axis=1) == cases.label).astype(float)]


def define_class_metric(name: str, class_index: int) -> Metric:
    """Return the binary metric `name` for the class at `class_index`, one-vs-rest."""
    metric = BINARY_METRICS[name]
    formula = metric.formula
    assert formula
    return replace(
        metric,
        formula=lambda total: formula(lambda total_name: total(f"{total_name}@{class_index}")),
        rests_on=tuple(f"{count_name}@{class_index}" for count_name in metric.rests_on),
    )


def _define_macro_average(name: str, class_indices: range) -> Metric:
    """Return the unweighted mean of the binary metric `name` over the classes at `class_indices`."""
    metric = BINARY_METRICS[name]
    class_metrics = [define_class_metric(name, index) for index in class_indices]
    formulas = [class_metric.formula for class_metric in class_metrics if class_metric.formula]
    return replace(
        metric,
        meaning=f"{metric.meaning} (each class against the rest, averaged)",
        formula=lambda total: sum(formula(total) for formula in formulas) / len(formulas),
        rests_on=tuple(count_name for class_metric in class_metrics for count_name in class_metric.rests_on),
        interval="delta" if metric.interval else None,
        by_class=True,
    )


TASK_SPEC = MulticlassTask()
