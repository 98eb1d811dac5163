"""The binary task: one score per case, which a threshold turns into an alert."""

from typing import TYPE_CHECKING, Any, override

lazy import numpy as np

from governance.metrics.definitions import (
    ANY,
    CASES,
    POSITIVE,
    SIGNED,
    Metric,
    Totals,
    define_count,
    define_proportion,
    define_total,
    index_by_name,
)
from governance.metrics.results import InvalidParameterError
from governance.metrics.tasks.base import LabelType, TaskSpec
lazy from governance.metrics.samples.binary import create_binary_sample

if TYPE_CHECKING:
    from governance.metrics.dataset import Cases, Floats
    from governance.metrics.delta_method import Sample
    from governance.metrics.settings import Settings

_BOTH_CLASSES = ("positives", "negatives")
_MARGINS = (*_BOTH_CLASSES, "flagged", "unflagged")


def _compute_mcc(total: Totals) -> Any:
    margin_product = total("positives") * total("negatives") * total("flagged") * total("unflagged")
    return (total("tp") * total("tn") - total("fp") * total("fn")) / margin_product**0.5


def _compute_kappa(total: Totals) -> Any:
    expected_disagreement = total("flagged") * total("negatives") + total("positives") * total("unflagged")
    return 2 * (total("tp") * total("tn") - total("fp") * total("fn")) / expected_disagreement


def _compute_net_benefit(total: Totals) -> Any:
    return (total("tp") - total("fp") * total("threshold_odds")) / total("cases")


# fmt: off
BINARY_METRICS = index_by_name(
    define_proportion("tp", "positives", "sensitivity", "Sensitivity",
                      "Share of positive cases that are flagged", by_group=True),
    define_proportion("tn", "negatives", "specificity", "Specificity",
                      "Share of negative cases that are not flagged", by_group=True),
    define_proportion("tp", "flagged", "ppv", "Positive predictive value",
                      "Share of flagged cases that are positive", by_group=True),
    define_proportion("tn", "unflagged", "npv", "Negative predictive value",
                      "Share of unflagged cases that are negative", by_group=True),
    define_proportion("fn", "positives", "fnr", "Miss rate", "Share of positive cases that are missed",
                      better="lower"),
    define_proportion("fp", "negatives", "fpr", "False alert rate",
                      "Share of negative cases that are flagged", better="lower"),
    define_proportion("correct", "cases", "accuracy", "Accuracy", "Share of cases that are called correctly"),
    define_proportion("positives", "cases", "prevalence", "Prevalence", "Share of cases that are positive",
                      better=None),
    define_proportion("flagged", "cases", "alert_rate", "Alert rate",
                      "Share of scored cases that are flagged, labelled or not", better=None,
                      needs_labels=False, by_group=True),
    define_total("roc_auc", "ROC-AUC",
                 "Chance that a positive case outscores a negative one; ties count half",
                 rests_on=_BOTH_CLASSES, interval="delong", by_group=True),
    Metric("balanced_accuracy", "Balanced accuracy", "Mean of sensitivity and specificity",
           rests_on=_BOTH_CLASSES,
           formula=lambda total: (total("tp") / total("positives") + total("tn") / total("negatives")) / 2),
    Metric("f1", "F1 score", "Harmonic mean of sensitivity and positive predictive value",
           formula=lambda total: 2 * total("tp") / (total("positives") + total("flagged")),
           rests_on=("positives",)),
    Metric("mcc", "Matthews correlation", "Correlation between calls and labels", range=SIGNED,
           formula=_compute_mcc, rests_on=_MARGINS),
    Metric("kappa", "Cohen's kappa", "Agreement between calls and labels beyond chance", range=SIGNED,
           formula=_compute_kappa, rests_on=_BOTH_CLASSES),
    define_total("average_precision", "Average precision", "Area under the precision-recall steps",
                 rests_on=("positives",), interval="logit"),
    Metric("brier", "Brier score", "Mean squared gap between score and label", better="lower",
           formula=lambda total: total("squared_error") / total("cases"), interval="logit"),
    define_total("msd_score", "MSDscore", "How cleanly the lowest and highest scores separate the classes",
                 range=ANY, interval=None),
    define_total("msd_share", "Clean periphery",
                 "Share of cases in the error-free outer bins of the MSDA plot", interval=None),
    define_total("calibration_slope", "Calibration slope", "Ideally 1; below 1 the scores are too extreme",
                 better=None, range=ANY, rests_on=_BOTH_CLASSES),
    define_total("calibration_intercept", "Calibration intercept",
                 "Ideally 0; below 0 the scores are too high", better=None, range=ANY,
                 rests_on=_BOTH_CLASSES),
    define_total("calibration_error", "Calibration error",
                 "Log of the factor between predicted and observed counts; ideally 0", better="lower",
                 range=POSITIVE, rests_on=_BOTH_CLASSES, interval=None),
    Metric("observed_expected", "Observed to expected", "Positive cases over the sum of scores; ideally 1",
           better=None, range=POSITIVE, formula=lambda total: total("positives") / total("expected"),
           rests_on=("positives",), interval="log"),
    Metric("net_benefit", "Net benefit", "True alerts per case, less false ones at the threshold's odds",
           range=(ANY[0], 1.0), formula=_compute_net_benefit),
    Metric("number_needed_to_evaluate", "Number needed to evaluate", "Flagged cases for each true alert",
           better="lower", range=(1.0, ANY[1]), formula=lambda total: total("flagged") / total("tp"),
           rests_on=("tp",), interval="log"),
    CASES,
    define_count("positives", "Positive cases", "Scored cases with a positive label"),
)

UTILITY_METRICS = index_by_name(
    define_total("expected_benefit", "Expected benefit", "Benefit per case under the policy's costs",
                 range=ANY),
    define_total("optimal_rate", "Optimal alert rate", "Expected share flagged at the best threshold",
                 better=None, interval=None),
    define_total("optimal_threshold", "Optimal threshold",
                 "Score that flags the share nearest the optimal rate", better=None, range=ANY,
                 interval=None),
)
# fmt: on


class BinaryTask(TaskSpec):
    """A classifier with a positive and a negative class."""

    label_type = LabelType.BINARY
    requires_threshold = True
    accepted_settings = ("utility",)
    headline_metrics = ("sensitivity", "specificity", "ppv", "roc_auc", "alert_rate", "mlcps", "msd_score")
    estimated_metrics = ("sensitivity", "specificity", "ppv", "npv", "accuracy", "prevalence", "roc_auc")
    limited_guard_count = 2
    starter_path = "policy.toml"

    @override
    def build_metrics(self, settings: Settings) -> dict[str, Metric]:
        return BINARY_METRICS | (UTILITY_METRICS if settings.utility else {})

    @override
    def create_sample(self, cases: Cases, threshold: float | None, settings: Settings) -> Sample:
        if threshold is None:
            raise InvalidParameterError("a binary model requires a threshold, but threshold is None")
        return create_binary_sample(cases, threshold, settings)

    @override
    def get_guard_metrics(self, settings: Settings) -> dict[str, tuple[str, ...]]:
        return {
            "sensitivity": ("sensitivity", "fnr"),
            "specificity": ("specificity", "fpr", "ppv", "number_needed_to_evaluate"),
            "ROC-AUC": ("roc_auc", "average_precision"),
            "calibration": ("calibration_error", "calibration_slope", "observed_expected", "brier"),
        }

    @override
    def list_simulation_metrics(self, settings: Settings) -> list[str]:
        return ["sensitivity", "specificity"]

    @override
    def compute_case_contributions(
        self, cases: Cases, threshold: float | None, settings: Settings
    ) -> list[Floats]:
        is_correct = settings.flag_scores(cases.score, threshold or 0) == cases.label
        return [np.where(cases.label == label, is_correct, np.nan) for label in (1, 0)]


TASK_SPEC = BinaryTask()
