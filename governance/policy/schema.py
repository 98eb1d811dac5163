"""The schema of a device's policy: its columns, metric settings and rules."""

import math
import re
from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import Field, StringConstraints, field_validator, model_validator

from governance.base_models import ConfigModel
from governance.errors import suggest_nearest
from governance.metrics.definitions import Metric
from governance.metrics.mlcps import derive_mlcps
from governance.metrics.registry import DECAY, DRIFT, POOLABLE, build_metric_catalog
from governance.metrics.results import Figure, Figures
from governance.metrics.settings import (
    DecaySettings,
    DeclaredMetric,
    DriftSettings,
    MLcpsSettings,
    ScoreDirection,
    Settings,
    Task,
    UtilitySettings,
)
from governance.metrics.tasks.base import TaskSpec
from governance.metrics.tasks.registry import DEFAULT_TASK, get_task_spec
from governance.policy.columns import Columns
from governance.policy.metric_names import CANDIDATE_SCOPES, SCOPES, FigureName, parse_figure_name

# Ids end up in file names and URLs.
Id = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]{0,63}$")]
Outcome = Literal["REJECT", "CLINICAL REVIEW", "CONDITIONAL APPROVAL", "ALARM"]
EvidenceMode = Literal["estimate", "confident", "cautious", "sequential"]

# The greedy first group matches up to the last operator, because a subgroup may be named "<=20".
_CONDITION_PATTERN = re.compile(r"(.*)(<=|>=|<(?!=)|>(?!=))([^<>]*)", re.DOTALL)
_NUMBER_PATTERN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")

_COUNT_METRIC_OPTIONS: dict[str, Any] = {
    "better": "lower",
    "range": (0, math.inf),
    "count": True,
    "needs_labels": False,
}
GOLDEN_METRICS = {
    "uses": Metric(
        "uses",
        "Uses of the golden set",
        "Candidates that this golden set has judged",
        **_COUNT_METRIC_OPTIONS,
    ),
    "uses_per_case": Metric(
        "uses_per_case",
        "Uses per golden case",
        "Uses per case in the golden set's smallest class",
        **_COUNT_METRIC_OPTIONS,
    ),
    "overlap": Metric(
        "overlap",
        "Overlap with training",
        "Training cases that are in the golden set",
        **_COUNT_METRIC_OPTIONS,
    ),
}


class UnknownFigureError(ValueError):
    """A figure name has an unknown component. `suggestion` is a suffix that names the nearest valid one."""

    def __init__(self, message: str, suggestion: str) -> None:
        super().__init__(message + suggestion)
        self.suggestion = suggestion


class RuleCondition(NamedTuple):
    """A rule's `when`, parsed into a figure name, a comparison operator and a limit."""

    figure: str
    op: str
    limit: float


def parse_condition(when: str) -> RuleCondition:
    """Parse a rule's `when`. Raise `ValueError` unless it has the format FIGURE OP NUMBER."""
    # Word processors substitute typographic operators and minus signs.
    normalized = re.sub(
        r"[≤≥−–](?![^\[]*\])", lambda symbol: {"≤": "<=", "≥": ">="}.get(symbol[0], "-"), when
    )
    if not (match := _CONDITION_PATTERN.fullmatch(normalized)):
        raise ValueError(f'expected FIGURE OP NUMBER, such as "candidate.sensitivity < 0.65", got {when!r}')
    figure, operator, limit = (part.strip() for part in match.groups())
    if limit == "?":
        raise ValueError(
            f"the limit of {figure} is the placeholder '?'; expected a number from your hazard analysis"
        )
    if not _NUMBER_PATTERN.fullmatch(limit) or len(limit) > 40:
        raise ValueError(f"the limit {limit!r} is not a decimal number such as 0.65")
    parse_figure_name(figure)
    return RuleCondition(figure, operator, float(limit))


class Rule(ConfigModel):
    """One `[[rules]]` table: if the condition `when` is met, the outcome is `then`."""

    id: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]
    when: Annotated[str, StringConstraints(max_length=500)]
    then: Outcome
    evidence: EvidenceMode = "estimate"
    # The rule's part of the policy's false-alarm budget, relative to the other sequential and decay rules.
    budget_weight: float = Field(default=1, gt=0)
    hazard: str = ""
    rationale: str = ""
    # The requirement that a CONDITIONAL APPROVAL imposes.
    condition: str = ""

    @field_validator("then", mode="before")
    @classmethod
    def _normalize_outcome(cls, then: object) -> object:
        return " ".join(then.replace("_", " ").upper().split()) if isinstance(then, str) else then

    @field_validator("when")
    @classmethod
    def _validate_condition(cls, when: str) -> str:
        parse_condition(when)
        return when

    @cached_property
    def comparison(self) -> RuleCondition:
        """The parsed `when`."""
        return parse_condition(self.when)

    @cached_property
    def name(self) -> FigureName:
        """The parsed name of the rule's figure."""
        return parse_figure_name(self.comparison.figure)

    @property
    def is_pooled(self) -> bool:
        """Whether the rule is evaluated on evidence pooled across batches."""
        return self.evidence == "sequential" or self.name.scope == "decay"

    @property
    def uses_field_figure(self) -> bool:
        """Whether the rule's figure is derived from a batch's performance metrics."""
        return self.name.scope.startswith(("field", "decay"))


class Device(ConfigModel):
    """The `[device]` table."""

    id: Id
    name: str = ""
    task: Task = DEFAULT_TASK
    threshold: float | None = None
    # With "lower", a case is flagged when score <= threshold.
    score_direction: ScoreDirection = "higher"
    deployment: Literal["recorded", "on_release"] = "recorded"
    timezone: str = "UTC"
    # Allows one person to both submit and review. Reports disclose it.
    self_review: bool = False

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, timezone: str) -> str:
        try:
            ZoneInfo(timezone)
        except KeyError, ValueError, OSError:
            raise ValueError(f"{timezone!r} is not a time zone such as Europe/Stockholm") from None
        return timezone


class EvidenceSettings(ConfigModel):
    """The `[evidence]` table: minimum sample sizes and label coverage."""

    min_cases: int = Field(30, ge=1)
    min_label_coverage: float = Field(0.8, gt=0, le=1)
    min_group: int = Field(10, ge=10)


class Deadlines(ConfigModel):
    """The `[deadlines]` table: the number of days until each action is overdue."""

    review: int = Field(14, ge=1, le=3650)
    conditions: int = Field(90, ge=1, le=3650)
    capa: int = Field(90, ge=1, le=3650)


class Policy(ConfigModel):
    """A validated policy file."""

    device: Device
    columns: Columns = Field(default_factory=Columns)
    evidence: EvidenceSettings = Field(default_factory=EvidenceSettings)
    deadlines: Deadlines = Field(default_factory=Deadlines)
    mlcps: MLcpsSettings = Field(default_factory=MLcpsSettings)
    drift: DriftSettings = Field(default_factory=DriftSettings)
    decay: DecaySettings = Field(default_factory=DecaySettings)
    utility: UtilitySettings | None = None
    measures: dict[str, DeclaredMetric] = {}
    supplied: dict[str, DeclaredMetric] = {}
    reference: dict[str, float] = {}
    rules: list[Rule] = []

    @property
    def zone(self) -> ZoneInfo:
        """The device's time zone."""
        return ZoneInfo(self.device.timezone)

    def lacks_subgroups_for(self, rule: Rule) -> bool:
        """Return whether `rule` spans subgroups and `[columns]` declares none, so that it is skipped."""
        return bool(rule.name.across) and "columns" in self.model_fields_set and not self.columns.groupings

    @cached_property
    def pooled_rules(self) -> list[Rule]:
        """The rules that share the false-alarm budget."""
        return [rule for rule in self.rules if rule.is_pooled and not self.lacks_subgroups_for(rule)]

    def get_budget(self, rule: Rule) -> float:
        """Return the yearly false-alarm probability that `rule`, one of `pooled_rules`, may spend."""
        total_weight = sum(other.budget_weight for other in self.pooled_rules)
        return self.decay.false_alarms_per_year * rule.budget_weight / total_weight

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The metrics that this policy can compute or accept, by name."""
        return build_metric_catalog(self._build_settings(frozenset()))

    @cached_property
    def settings(self) -> Settings:
        """The settings for metric computation."""
        subgroup_names = [
            rule.name for rule in self.rules if rule.name.across or rule.name.column in self.columns.groupings
        ]
        return self._build_settings(
            frozenset(name.metric for name in subgroup_names if self.metrics[name.metric].formula)
        )

    @property
    def task_spec(self) -> TaskSpec:
        """The declaration of `device.task`."""
        return get_task_spec(self.device.task)

    @cached_property
    def reference_figures(self) -> Figures:
        """The `[reference]` values and the MLcps derived from them, with zero-width intervals."""
        figures = {name: Figure(value=value) for name, value in self.reference.items()}
        values = {
            name: figure.value for name, figure in (derive_mlcps(figures, self.settings) | figures).items()
        }
        return {
            name: Figure(value=value, low=value, high=value)
            for name, value in values.items()
            if value is not None
        }

    def _build_settings(self, by_group: frozenset[str]) -> Settings:
        return Settings(
            task=self.device.task,
            mlcps=self.mlcps,
            utility=self.utility,
            drift=self.drift,
            decay=self.decay,
            classes=tuple(map(str, self.columns.classes)),
            measures=self.measures,
            supplied=self.supplied,
            min_cases=self.evidence.min_cases,
            min_group=self.evidence.min_group,
            by_group=by_group,
            score_direction=self.device.score_direction,
        )

    def get_metric(self, figure: str) -> Metric:
        """Return the metric of the name `figure`. Raise `ValueError` if this policy has no such figure."""
        name = parse_figure_name(figure)
        if name.scope not in SCOPES:
            raise UnknownFigureError(
                f"{figure} has the unknown scope {name.scope!r}", suggest_nearest(name.scope, SCOPES)
            )
        scope_metrics = self._get_scope_metrics(name.scope)
        if name.metric not in scope_metrics:
            suggestion = suggest_nearest(
                f"{name.scope}.{name.metric}",
                (f"{name.scope}.{metric_name}" for metric_name in scope_metrics),
            )
            raise UnknownFigureError(f"a {self.device.task} device has no figure {figure}", suggestion)
        metric = scope_metrics[name.metric]
        if name.is_overall:
            return metric
        if name.scope in ("drift", "golden", "estimated"):
            raise ValueError(f"{name.scope} figures are not computed by subgroup, got {figure}")
        if name.scope == "decay" and name.across == "gap":
            raise ValueError(f"decay figures have no .gap; expected .worst, got {figure}")
        if name.across == "worst" and metric.better is None:
            raise ValueError(
                f"{name.metric} has no worst value, because neither direction is better; expected .gap, "
                f"got {figure}"
            )
        # Without [columns] the figures come from elsewhere, with whatever subgroups they have.
        if "columns" in self.model_fields_set:
            columns = [*self.columns.groupings, *(["class"] if metric.by_class else [])]
            if name.column and name.column not in columns:
                raise UnknownFigureError(
                    f"{name.column!r} is not among the subgroups", suggest_nearest(name.column, columns)
                )
        return metric

    def _get_scope_metrics(self, scope: str) -> dict[str, Metric]:
        match scope:
            case "drift":
                return DRIFT
            case "golden":
                return GOLDEN_METRICS
            case "estimated":
                return {name: self.metrics[name] for name in self.task_spec.estimated_metrics}
            case "decay":
                return {name: self.metrics[name] for name in (*DECAY, *self.measures) if name in self.metrics}
        return self.metrics

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.device.score_direction == "lower" and not self.task_spec.requires_threshold:
            raise ValueError(f"score_direction applies to binary devices, not to task {self.device.task!r}")
        self.metrics  # noqa: B018  Building the catalogue validates the metric settings.
        for name, value in self.reference.items():
            low, high = self.get_metric(f"candidate.{name}").range
            if not low <= value <= high:
                raise ValueError(
                    f"reference.{name}: {value:g} is outside {low:g} to {high:g}, the metric's range"
                )
        for rule in self.rules:
            try:
                self._validate_rule(rule)
            except ValueError as error:
                raise ValueError(f"rules[{rule.id}]: {error}") from None
        if duplicate_ids := [
            name for name, count in Counter(rule.id for rule in self.rules).items() if count > 1
        ]:
            raise ValueError(f"two rules have the id {duplicate_ids[0]!r}")
        if not any(rule.then == "REJECT" for rule in self.rules):
            raise ValueError("`rules` requires at least one REJECT rule, got none")
        return self

    def _validate_sequential_rule(self, rule: Rule, metric: Metric) -> None:
        name = rule.name
        if rule.then != "ALARM" or name.scope not in ("field", "decay"):
            raise ValueError(
                'evidence = "sequential" applies only to ALARM rules on field figures, got a '
                f"{rule.then} rule on {rule.comparison.figure}"
            )
        is_mean = metric.interval == "wilson" or metric.supplied or name.metric in (*POOLABLE, *self.measures)
        if name.across == "gap" or not is_mean:
            raise ValueError(
                f'evidence = "sequential" pools means over cases, and {rule.comparison.figure} is not a mean'
            )

    def _validate_rule(self, rule: Rule) -> None:
        figure, _, limit = rule.comparison
        name = rule.name
        metric = self.get_metric(figure)
        low, high = metric.range
        if name.scope == "decay":
            low, high = 0, math.inf
        elif name.is_difference or name.across == "gap":
            low, high = low - high, high - low
        if not low <= limit <= high:
            raise ValueError(
                f"the limit in `when` is out of range for {figure}: expected a value between {low:g} "
                f"and {high:g}, got {limit:g}"
            )
        if rule.then == "ALARM" and name.scope in CANDIDATE_SCOPES:
            raise ValueError(
                "then = ALARM applies to the deployed version; expected a field or drift figure, got "
                f"{figure}"
            )
        if rule.then != "ALARM" and name.scope == "estimated":
            raise ValueError(
                f"{figure} is not valid in a candidate rule; expected then = ALARM, got {rule.then}"
            )
        if rule.evidence == "sequential":
            self._validate_sequential_rule(rule, metric)
        if "budget_weight" in rule.model_fields_set and not rule.is_pooled:
            raise ValueError(
                'budget_weight requires evidence = "sequential" or a decay figure, got evidence = '
                f'"{rule.evidence}" on {figure}'
            )
        has_interval = name.scope != "decay" and (metric.has_interval or metric.count or metric.supplied)
        if rule.evidence in ("confident", "cautious") and not has_interval:
            raise ValueError(f'{figure} has no interval, which evidence = "{rule.evidence}" requires')
        unscoped_name = figure.partition(".")[2]
        if (
            name.scope == "candidate_vs_reference"
            and self.reference
            and unscoped_name not in (*self.reference, "mlcps")
        ):
            raise ValueError(
                f"{figure} is compared with the [reference] table, which has no key {unscoped_name}"
            )
