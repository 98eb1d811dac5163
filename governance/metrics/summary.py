"""The aggregates that the log stores with the figures: counts, chart data and feature drift."""

from operator import not_
from typing import Literal

from pydantic import Field

from governance.base_models import StoredModel


class Confusion(StoredModel):
    """The confusion matrix of a binary model."""

    tp: int
    fp: int
    fn: int
    tn: int


class CaseCounts(StoredModel):
    """Row counts of a batch or subgroup. The fields after `labelled` apply to binary tasks only."""

    rows: int
    scored: int
    # Both scored and labelled.
    labelled: int
    tp: int = Field(0, exclude_if=not_)
    fp: int = Field(0, exclude_if=not_)
    fn: int = Field(0, exclude_if=not_)
    tn: int = Field(0, exclude_if=not_)
    pending_flagged: int = Field(0, exclude_if=not_)
    # Includes the unscored rows without a label: they also raised no alert.
    pending_unflagged: int = Field(0, exclude_if=not_)
    unscored_positives: int = Field(0, exclude_if=not_)
    unscored_negatives: int = Field(0, exclude_if=not_)


class RocCurve(StoredModel):
    """A downsampled ROC curve from (0, 0) to (1, 1) that includes the version's threshold."""

    fpr: list[float]
    tpr: list[float]


class Msda(StoredModel):
    """Confusion counts in ten equal-width bins from the minimum score to the maximum."""

    edges: list[float]
    tp: list[int]
    fp: list[int]
    fn: list[int]
    tn: list[int]
    # The index of the bin that contains the threshold.
    cutoff: int | None
    # K: the count of cases in the error-free outer bins.
    clean: int
    clean_share: float
    score: float


class MLcpsSummary(StoredModel):
    """The definition of the polygon from which an MLcps value was computed."""

    method: Literal["radius", "sector"]
    axes: list[str]
    # The weight of each axis.
    weights: list[float]
    # The score of a perfect model.
    maximum: float


class CalibrationCurve(StoredModel):
    """Up to ten bins of similar size, with the mean score and the positive rate with its interval."""

    predicted: list[float]
    observed: list[float]
    low: list[float]
    high: list[float]
    cases: list[int]


class DecisionCurve(StoredModel):
    """Net benefit by threshold, of the model and of flagging all cases. Flagging none gives 0."""

    thresholds: list[float]
    model: list[float]
    flag_all: list[float]


class Summary(StoredModel):
    """The counts, label coverage and chart data of one set of cases."""

    rows: int
    scored: int
    # Both scored and labelled.
    labelled: int
    patients: int | None = None
    # The minimum of the three label coverages below.
    coverage: float
    row_coverage: float
    # None if there is no flagged or no unflagged case, respectively.
    flagged_coverage: float | None = None
    unflagged_coverage: float | None = None
    confusion: Confusion | None = None
    # For multiclass: a row for each true class, a column for each predicted class.
    class_confusion: list[list[int]] | None = None
    roc: RocCurve | None = None
    msda: Msda | None = None
    mlcps: MLcpsSummary | None = None
    calibration: CalibrationCurve | None = None
    decision_curve: DecisionCurve | None = None


class FeatureDrift(StoredModel):
    """The drift tests of one feature between the golden set and a batch."""

    name: str
    kind: Literal["numeric", "categorical"]
    # The counts of non-missing values.
    golden_count: int
    batch_count: int
    # The effect size: Kolmogorov-Smirnov D, or total variation distance. None when untested.
    statistic: float | None = None
    p: float | None = None
    psi: float | None = None
    golden_missing: float
    batch_missing: float
    missing_p: float
    # The categories absent from the golden set: their count, their case count, and the reportable names.
    new_categories: int = 0
    new_cases: int = 0
    new_names: list[str] = []
    moved: bool = False
    missing_moved: bool = False

    @property
    def tested(self) -> bool:
        """Whether both samples had enough values for the distribution test."""
        return self.p is not None
