"""The array types that `ingest` produces and the metrics consume."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# Above this number of cases, cached arrays are released early to limit memory use.
LARGE_ROW_COUNT = 2_000_000

Floats = NDArray[np.float64]
Ints = NDArray[np.integer]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Categories:
    """A categorical column. `names[codes[i]]` is the value of case i; the code -1 is a missing value."""

    codes: Ints
    names: tuple[str, ...]


@dataclass(frozen=True)
class Cases:
    """Scores and labels by row. NaN marks a missing score or a pending label.

    The task's `ScoreShape` and `LabelType` define the content of `score` and `label`.
    """

    score: Floats
    label: Floats
    # By subgroup column, including binned numeric columns and crossed columns.
    groups: Mapping[str, Categories] = field(default_factory=dict)
    # Each row's patient code, from 0, if a patient can have several rows.
    patient: Ints | None = None
