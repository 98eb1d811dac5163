"""The `[columns]` table of a policy: the role of each column in a device's files."""

import codecs
import re
import unicodedata
from collections import Counter
from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from governance.base_models import ConfigModel

Cell = str | bool | int | float

# The missing-value markers of manual entry, R, pandas, SQL, Excel and SAS.
_MISSING_WORDS = ("", "na", "n/a", "nan", "null", "<na>", "#n/a", "\\n", ".")
# Error cells are missing in a workbook, and so in text saved from one. SPSS exports missing values as #NULL!.
MISSING_MARKERS = (*_MISSING_WORDS, "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!")


def normalize_column_name(name: str) -> str:
    """Normalise case and separators in `name`, so that `Heart Rate` and `heart.rate` compare equal."""
    return re.sub(r"[\s_.\-\ufeff]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


class Columns(ConfigModel):
    """The names, roles and value encodings of the columns."""

    id: str = "id"
    label: str = "label"
    # For a multi-class model: one column per class, in the order of `classes`, or one of predicted classes.
    score: str | list[str] = "score"
    patient: str | None = None
    time: str | None = None

    numeric: list[str] = []
    categorical: list[str] = []
    subgroups: list[str] = []
    # Numeric columns as subgroups, cut at these values: age = [50, 70].
    bands: dict[str, list[float]] = {}
    # Intersections of subgroups: [["sex", "age"]].
    crossed: list[list[str]] = []

    # The label value, or values, of a positive case.
    positive: Cell | list[Cell] | None = None
    # The label value, or values, of a negative case.
    # The default is the golden set's one other value.
    negative: Cell | list[Cell] | None = None
    classes: list[Cell] = []
    # Further cell values that mean "missing", such as -1 or "unknown": for every column, or by column.
    missing: list[Cell] | dict[str, list[Cell]] = []
    # Numeric substitutes for text in a numeric column: { "<0.01" = 0.005 }.
    values: dict[str, float] = {}
    # Required only if they cannot be inferred from a file.
    date_format: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = Field(None, description="The encoding of text files that are not UTF-8 or UTF-16.")
    sheet: str | None = Field(None, description="The worksheet to read, where several have the columns.")

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "".encode(encoding)  # Unlike codecs.lookup, this rejects codecs such as base64.
        except LookupError, ValueError:
            raise ValueError(
                f"{encoding!r} is not a text encoding such as windows-1251 or shift_jis"
            ) from None
        return codecs.lookup(encoding).name

    @property
    def scores(self) -> list[str]:
        """The names of the score columns."""
        return [self.score] if isinstance(self.score, str) else self.score

    @property
    def features(self) -> list[str]:
        """The names of the numeric and the categorical columns."""
        return [*self.numeric, *self.categorical]

    @property
    def groupings(self) -> list[str]:
        """The subgroup columns that a figure name can contain. Crossed columns are joined by `*`."""
        return [*dict.fromkeys([*self.subgroups, *self.bands]), *("*".join(names) for names in self.crossed)]

    def get_missing_markers(self, column: str) -> list[Cell]:
        """Return the additional cell values that denote a missing value in `column`."""
        if isinstance(self.missing, list):
            return self.missing
        return [
            cell
            for name, cells in self.missing.items()
            if normalize_column_name(name) == normalize_column_name(column)
            for cell in cells
        ]

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        name_counts = Counter(map(normalize_column_name, [self.id, self.label, *self.scores, *self.features]))
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            raise ValueError(
                f"column {duplicates[0]!r} is named twice in id, label, score, numeric and categorical"
            )
        for name in [self.id, self.label, *self.scores, *self.features, *self.subgroups, *self.bands]:
            if not normalize_column_name(name) or re.fullmatch(r"\*|\^.*\$", name):
                raise ValueError(f"{name!r} is not a column name; patterns are not supported")
        identifier_names = {normalize_column_name(self.id), normalize_column_name(self.patient or self.id)}
        for name in [*self.subgroups, *self.bands, *self.features]:
            if normalize_column_name(name) in identifier_names:
                raise ValueError(f"{name!r} identifies cases, so it cannot be a feature or subgroup")
        if categorical_bands := set(self.bands) & set(self.categorical):
            raise ValueError(
                f"{categorical_bands.pop()!r} is categorical, but `bands` requires a numeric column"
            )
        if missing_markers := [text for text in self.values if text.strip().casefold() in _MISSING_WORDS]:
            raise ValueError(
                f"{missing_markers[0]!r} is a reserved missing-value marker, so `values` cannot map it "
                "to a number"
            )
        if [] in (self.positive, self.negative):
            raise ValueError("`positive` and `negative` require at least one value, got an empty list")
        if self.negative is not None and self.positive is None:
            raise ValueError("`negative` requires `positive`, which is not set")
        for name, cuts in self.bands.items():
            if not cuts or any(lower >= upper for lower, upper in pairwise(cuts)):
                raise ValueError(
                    f"`bands` of {name!r} requires one or more cut points in ascending order, got {cuts}"
                )
        for crossed_names in self.crossed:
            if len(set(crossed_names)) < 2 or not set(crossed_names) <= {*self.subgroups, *self.bands}:
                raise ValueError(f"crossed {crossed_names} must name two or more of `subgroups` and `bands`")
        return self
