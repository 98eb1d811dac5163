"""The regression task: one predicted number and one true value per case."""

from typing import TYPE_CHECKING, Any, override

from governance.metrics.definitions import ANY, CASES, POSITIVE, Formula, Metric, Totals, index_by_name
from governance.metrics.tasks.base import LabelType, TaskSpec
lazy from governance.metrics.samples.regression import RegressionSample

if TYPE_CHECKING:
    from governance.metrics.dataset import Cases, Floats
    from governance.metrics.delta_method import Sample
    from governance.metrics.settings import Settings

_ERROR_OPTIONS: dict[str, Any] = {"better": "lower", "range": POSITIVE, "interval": "log", "by_group": True}


def _create_agreement_limit_formula(sign: int) -> Formula:
    """Return the formula of the lower (`sign` -1) or upper (`sign` 1) Bland-Altman limit of agreement."""

    def compute_limit(total: Totals) -> Any:
        bias = total("error") / total("cases")
        return bias + sign * 1.96 * (total("error_sum_of_squares") / (total("cases") - 1)) ** 0.5

    return compute_limit


# fmt: off
REGRESSION_METRICS = index_by_name(
    Metric("mae", "Mean absolute error", "Mean distance between prediction and true value",
           formula=lambda total: total("absolute_error") / total("cases"), **_ERROR_OPTIONS),
    Metric("rmse", "Root mean squared error", "Typical error, with large ones counting more",
           formula=lambda total: (total("squared_error") / total("cases")) ** 0.5, pooling_power=2,
           **_ERROR_OPTIONS),
    Metric("bias", "Bias", "Mean of prediction minus true value", better=None, range=ANY,
           formula=lambda total: total("error") / total("cases"), by_group=True),
    Metric("loa_lower", "Lower limit of agreement", "Bias minus 1.96 standard deviations of the error",
           range=ANY, formula=_create_agreement_limit_formula(-1)),
    Metric("loa_upper", "Upper limit of agreement", "Bias plus 1.96 standard deviations of the error",
           better="lower", range=ANY, formula=_create_agreement_limit_formula(1)),
    Metric("r2", "R²", "Share of the true values' variance that the predictions explain",
           range=(ANY[0], 1.0),
           formula=lambda total: 1 - total("squared_error") / total("label_sum_of_squares")),
    CASES,
)
# fmt: on


class RegressionTask(TaskSpec):
    """A model that predicts a continuous value."""

    label_type = LabelType.NUMBER
    two_sided_guard_metrics = ("bias",)
    starter_path = "starters/regression.toml"

    @override
    def build_metrics(self, settings: Settings) -> dict[str, Metric]:
        return dict(REGRESSION_METRICS)

    @override
    def create_sample(self, cases: Cases, threshold: float | None, settings: Settings) -> Sample:
        return RegressionSample(cases.score, cases.label, cases.patient)

    @override
    def get_guard_metrics(self, settings: Settings) -> dict[str, tuple[str, ...]]:
        return {"error": ("mae", "rmse", "r2")}

    @override
    def list_simulation_metrics(self, settings: Settings) -> list[str]:
        return ["mae"]

    @override
    def compute_case_contributions(
        self, cases: Cases, threshold: float | None, settings: Settings
    ) -> list[Floats]:
        return [-abs(cases.score - cases.label)]


TASK_SPEC = RegressionTask()
