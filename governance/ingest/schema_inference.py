"""Inference of a policy's task and `[columns]` from a sample file, for a person to review."""

import re
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from governance.evidence.store import File
from governance.ingest.column_profile import MAX_CATEGORY_COUNT, ColumnProfile, profile_column
from governance.ingest.readers.header import ColumnSelection
from governance.ingest.table import Table
from governance.metrics.settings import DeclaredMetric, Task
from governance.metrics.tasks.base import LabelType, ScoreShape, TaskSpec
from governance.metrics.tasks.registry import get_task_spec
from governance.policy.columns import Columns, normalize_column_name

# The patterns match a column's name as lower-case words. In a tuple, the likeliest comes first.
ID_PATTERN = (
    r"\b(\w*(patient|pat|subject|case|record|row|encounter|stay|study)id|id|uid|uuid|key|mrn|csn|accession)\b"
)
_ID_SUFFIX = r" ?(id|uid|key|no|nr|num|number|code|ref|identifier|hash|mrn)"
_PATIENT = "(patient|pat|pt|subject|subj|person|participant|member)"
_ENCOUNTER = "(encounter|enc|stay|icustay|visit|admission|hadm|episode|case|study)"
PATIENT_PATTERNS = (
    rf"\b({_PATIENT}{_ID_SUFFIX}|mrn|pid|usubjid|pseudonym|nhs (no|number))\b",
    rf"^{_PATIENT}$",
)
ENCOUNTER_PATTERNS = (rf"\b({_ENCOUNTER}{_ID_SUFFIX}|csn)\b", rf"^{_ENCOUNTER}$")
PERSONAL_DATA_PATTERN = (
    r"\b(\w*name|initials|address|street|city|zip\w*|post ?code|postal|\w*phone|e?mail|ssn|nhs|dob|born"
    r"|birth ?(date|day)|of birth|notes?|comments?|remarks?|identifier|number$|no$|nr$"
    r"|physician|doctor|nurse|provider)\b"
)
LABEL_PATTERNS = (
    r"^(labels?|y true|y)$",
    r"\b(labels?|outcomes?|targets?|truth|true|actuals?|observed|class(es)?)\b",
)
PREDICTION_PATTERN = r"\b(prob\w*|pred\w*|y ?hat|model)\b"
SCORE_PATTERNS = (r"^(scores?|y score|y prob)$", PREDICTION_PATTERN, r"\b(risks?|scores?)\b")
NEGATIVE_CLASS_PATTERN = r"(\D0|\b(neg|negative|no|false))$"
SUBGROUP_PATTERN = (
    r"\b(sex|gender|race|ethnicity|site|hospital|cent(er|re)|ward|unit|scanner|vendor|language|band|group)\b"
)
DEMOGRAPHIC_PATTERN = r"\b(sex|gender|age|race|ethnicity)\b"
MEASURES_BY_PATTERN = {
    r"\b(dice|dsc|iou|jaccard)\b": DeclaredMetric(better="higher", range=(0, 1)),
    r"\b(hausdorff\d*|hd\d*|assd|asd)\b": DeclaredMetric(better="lower"),
}


@dataclass(frozen=True)
class InferredSchema:
    """The task and column roles inferred from a sample file."""

    # Only inferred keys are set: `columns.model_dump(exclude_unset=True)`.
    columns: Columns
    task: Task
    # The reason for excluding each unmonitored column.
    excluded_columns: dict[str, str]
    # The two labels, if the user must choose which is `positive`.
    label_choices: tuple[str, ...] = ()
    # By role, the other candidate columns.
    alternatives: dict[str, list[str]] = field(default_factory=dict)
    measures: dict[str, DeclaredMetric] = field(default_factory=dict)


def infer_columns(file: File, task: Task | None = None) -> InferredSchema:
    """Infer the role of each column of `file` from its name and values, and the task if `task` is None."""
    inference = _RoleInference(Table(file, ColumnSelection(), Columns()))
    inference.assign_identifiers()
    has_label_and_score = inference.find_columns(LABEL_PATTERNS) and inference.find_columns(
        SCORE_PATTERNS[:2]
    )
    measures = {}
    if get_task_spec(task).has_measures if task else not has_label_and_score:
        measures = inference.assign_measures()
    label = None
    if not measures and (task is None or get_task_spec(task).has_labels):
        label = inference.assign_label()
    task = task or _infer_task(label, has_measures=bool(measures))
    task_spec = get_task_spec(task)
    label_choices: tuple[str, ...] = ()
    if label and task_spec.label_type is LabelType.CLASS_INDEX:
        inference.settings["classes"] = list(label.categories)
    elif label and task_spec.has_binary_labels and label.categories == ("-1", "1"):
        inference.settings["positive"] = 1
    elif label and task_spec.has_binary_labels and not label.is_flag:
        label_choices = label.categories
    if not task_spec.has_measures:
        inference.assign_score(task_spec)
    inference.assign_features()
    return InferredSchema(
        Columns(**inference.settings),
        task,
        inference.excluded_columns,
        label_choices,
        inference.alternatives,
        measures,
    )


def _infer_task(label: ColumnProfile | None, *, has_measures: bool) -> Task:
    """Return the likeliest built-in task for a file with this `label` column. Other tasks must be named."""
    if has_measures:
        return "per_case"
    if label and label.kind == "number" and label.distinct_count > 10:
        return "regression"
    return "multiclass" if label and len(label.categories) > 2 else "binary"


class _RoleInference:
    """Moves columns from `unassigned` into `settings`, the keys of `[columns]`."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.profiles = {
            column.name: profile_column(table, column)
            for names in table.split_into_blocks(table.names)
            for column in table.read_columns(names)
        }
        self.unassigned = dict(self.profiles)
        self.settings: dict[str, Any] = {}
        self.alternatives: dict[str, list[str]] = {}
        self.excluded_columns: dict[str, str] = {}

    def find_columns(self, patterns: str | tuple[str, ...], *kinds: str) -> list[str]:
        """Return the unassigned columns of one of `kinds` that match `patterns`, in the patterns' order."""
        matches = (
            name
            for pattern in ((patterns,) if isinstance(patterns, str) else patterns)
            for name, profile in self.unassigned.items()
            if re.search(pattern, profile.words) and (not kinds or profile.kind in kinds)
        )
        return list(dict.fromkeys(matches))

    def assign_role(self, role: str, candidates: list[str]) -> None:
        """Assign `role` to the first of `candidates`, if there is one."""
        if candidates:
            self.settings[role] = candidates[0]
            del self.unassigned[candidates[0]]

    def assign_identifiers(self) -> None:
        """Assign the id, patient and time columns."""
        personal_columns = self.find_columns(PERSONAL_DATA_PATTERN)
        value_matches = [
            name for name in self.find_columns("", "serial", "text") if name not in personal_columns
        ]
        self.assign_role(
            "id",
            [
                name
                for name in (*self.find_columns(ID_PATTERN), *value_matches)
                if self.profiles[name].is_unique
            ],
        )
        # Without a patient id, cluster by encounter. A column with few values is a count or a category.
        encounters = [name for name in self.find_columns(ENCOUNTER_PATTERNS) if self._has_many_values(name)]
        name_matches = [*self.find_columns(PATIENT_PATTERNS), *encounters]
        repeating_columns = [
            name for name in name_matches if 1 < self.profiles[name].distinct_count < self._count_values(name)
        ]
        other_columns = [
            name
            for name in (*self.find_columns(ID_PATTERN), *self.find_columns("", "serial", "text"))
            if name not in personal_columns
        ]
        self.assign_role(
            "patient", repeating_columns or [name for name in other_columns if self._groups_patients(name)]
        )
        self.assign_role(
            "time", [name for name in self.find_columns("", "time") if name not in personal_columns]
        )

    def assign_measures(self) -> dict[str, DeclaredMetric]:
        """Assign the per-case measure columns, and return their declarations."""
        measures = {}
        for pattern, declaration in MEASURES_BY_PATTERN.items():
            for name in self.find_columns(pattern, "number"):
                if re.fullmatch(r"[A-Za-z]\w*", metric_name := normalize_column_name(name).replace(" ", "_")):
                    is_in_range = self.unassigned.pop(name).is_fraction
                    measures[metric_name] = (
                        declaration if is_in_range else DeclaredMetric(better=declaration.better)
                    )
        return measures

    def assign_label(self) -> ColumnProfile | None:
        """Assign the label column and return its profile, or None if there is none."""
        predictions = self.find_columns(PREDICTION_PATTERN)
        name_matches = [
            name
            for name in self.find_columns(LABEL_PATTERNS, "number", "category")
            if name not in predictions
        ]
        exact_matches = self.find_columns(LABEL_PATTERNS[0])
        name_matches.sort(
            key=lambda name: (name not in exact_matches, len(self.profiles[name].categories) != 2)
        )
        flags = [name for name, profile in self.unassigned.items() if profile.is_flag]
        flags = [name for name in flags if name not in (*predictions, *self.find_columns(SUBGROUP_PATTERN))]
        outcomes = [name for name in name_matches if self.profiles[name].is_flag]
        self._select_column("label", name_matches, [] if exact_matches else flags, outcomes)
        return self.profiles.get(self.settings.get("label", ""))

    def assign_score(self, task_spec: TaskSpec) -> None:
        """Assign the score columns that `task_spec` requires."""
        fractions = [name for name, profile in self.unassigned.items() if profile.is_fraction]
        exact_matches = self.find_columns(SCORE_PATTERNS[0], "number")
        if task_spec.score_shape is ScoreShape.PER_CLASS:
            classes = self.settings.get("classes", [])
            columns_by_class = [
                self.find_columns(rf"(\b|\D){re.escape(normalize_column_name(name))}$", "number")
                for name in classes
            ]
            columns_by_class = [[name for name in names if name in fractions] for names in columns_by_class]
            if classes and all(len(names) == 1 for names in columns_by_class):
                self.settings["score"] = [names[0] for names in columns_by_class]
                self.unassigned = {
                    name: profile
                    for name, profile in self.unassigned.items()
                    if name not in self.settings["score"]
                }
                return
            name_matches = [
                name
                for name in self.find_columns(SCORE_PATTERNS)
                if set() < set(self.profiles[name].categories) <= set(classes)
            ]
            self._select_column("score", name_matches, [], name_matches)
        elif task_spec.label_type is LabelType.NUMBER:
            name_matches = self.find_columns((*SCORE_PATTERNS[:2], r"\bestimated?\b"), "number")
            self._select_column("score", name_matches, [], name_matches)
        else:
            name_matches = [
                *exact_matches,
                *(name for name in self.find_columns(SCORE_PATTERNS) if name in fractions),
            ]
            name_matches += self.find_columns(PREDICTION_PATTERN, "number")
            negative_class_names = self.find_columns(NEGATIVE_CLASS_PATTERN)
            name_matches.sort(key=lambda name: name in negative_class_names)
            self._select_column("score", name_matches, [] if exact_matches else fractions, name_matches)

    def assign_features(self) -> None:
        """Assign the remaining columns as features and subgroups, or exclude them."""
        for name, profile in list(self.unassigned.items()):
            if reason := _find_exclusion_reason(profile):
                self.excluded_columns[name] = reason
                del self.unassigned[name]
        subgroups = [
            name
            for name in self.find_columns(SUBGROUP_PATTERN)
            if 2 <= len(self.profiles[name].categories) <= 20
        ]
        numeric = [name for name in self.find_columns("", "number") if name not in subgroups]
        categorical = [name for name in self.unassigned if name not in numeric]
        identifiers = (self.settings.get("id"), self.settings.get("patient"))
        missing = {
            name: list(profile.missing_markers)
            for name, profile in self.profiles.items()
            if profile.missing_markers and name not in (*self.excluded_columns, *identifiers)
        }
        feature_settings = {
            "numeric": numeric,
            "categorical": categorical,
            "subgroups": subgroups,
            "missing": missing,
        }
        self.settings |= {key: names for key, names in feature_settings.items() if names}

    def _select_column(
        self, role: str, name_matches: list[str], value_matches: list[str], excluded: list[str]
    ) -> None:
        """Assign the first of `name_matches`, or the only one of `value_matches`; the rest are alternatives.

        The `excluded` columns are outputs or outcomes even when not chosen, so they are not features.
        """
        self.assign_role(role, name_matches or (value_matches if len(value_matches) == 1 else []))
        if other_columns := [
            name for name in dict.fromkeys(name_matches + value_matches) if name in self.unassigned
        ]:
            self.alternatives[role] = other_columns
        for name in excluded:
            if self.unassigned.pop(name, None):
                self.excluded_columns[name] = f"could be the {role}"

    def _count_values(self, name: str) -> int:
        return self.table.row_count - self.table[name].null_count()

    def _has_many_values(self, name: str) -> bool:
        return self.profiles[name].distinct_count > min(MAX_CATEGORY_COUNT, self.table.row_count / 20)

    def _groups_patients(self, name: str) -> bool:
        """Return whether `name` repeats, and a demographic column is constant within each of its values."""
        if not self._has_many_values(name) or self.profiles[name].distinct_count > 0.9 * self._count_values(
            name
        ):
            return False
        demographic_columns = [
            column
            for column in self.find_columns(DEMOGRAPHIC_PATTERN)
            if self.profiles[column].distinct_count > 1
        ]
        return not self.table[name].has_nulls() and any(
            pl.DataFrame(self.table.read_columns([name, column])).n_unique()
            == self.profiles[name].distinct_count
            for column in demographic_columns
            if column != name
        )


def _find_exclusion_reason(profile: ColumnProfile) -> str | None:
    is_site_name = profile.kind == "category" and re.fullmatch(rf"{SUBGROUP_PATTERN} name", profile.words)
    if profile.kind == "serial" or (
        re.search("|".join((ID_PATTERN, PERSONAL_DATA_PATTERN, *PATIENT_PATTERNS)), profile.words)
        and not is_site_name
    ):
        return "may identify a person"
    if profile.words in ("id", "label", "score"):
        return "has the default name of another role"
    reasons = {"text": "free text, or too many values", "time": "a date or time", "empty": "empty"}
    return reasons.get(profile.kind)
