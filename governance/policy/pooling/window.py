"""Batch summaries, and the window of them from which evidence is pooled."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from operator import attrgetter

import numpy as np

from governance.metrics.dataset import Floats
from governance.metrics.results import Figure, Figures
from governance.metrics.summary import CaseCounts
from governance.periods import Period
from governance.policy.coverage import has_enough_coverage, lacks_expected_false_negatives
from governance.policy.schema import Policy

YEAR = timedelta(days=365)
MAX_WINDOW_BATCHES = 1000
# The minimum duration assigned to a batch, however soon it follows the previous one.
MIN_DURATION = timedelta(hours=1)
UNDATED_DURATION = timedelta(days=1)
OVERALL = ""

FIGURE_COLUMNS = ("value", "low", "high", "n", "patients", "is_covered")
COLUMNS = (*FIGURE_COLUMNS, *CaseCounts.model_fields)
_get_count_values = attrgetter(*CaseCounts.model_fields)
_UNAFFECTED_BY_FALSE_NEGATIVES = ("specificity", "fpr", "ppv", "alert_rate", "unscored_rate")
_NO_COUNTS = (0,) * len(CaseCounts.model_fields)

# By the names in `COLUMNS`: an array of groups by batches. A group that a batch lacks has zeros.
type Series = dict[str, Floats]


@dataclass(frozen=True)
class BatchSummary:
    """The aggregates of a batch that rules need. Groups are `column=group`, without a merged suffix."""

    period: Period
    # The `field` figures, without their scope.
    figures: Figures
    coverage: float
    # By group. Empty for supplied figures, and for entries that did not record them.
    case_counts: Mapping[str, CaseCounts] = field(default_factory=dict)
    rows_per_patient: float = 1.0


def format_figure_name(metric: str, group: str) -> str:
    """Return the unscoped name of the figure for `metric` in `group`."""
    return f"{metric}[{group}]" if group else metric


def select_groups(figures: Figures, metric: str) -> Figures:
    """Return the `figures` of `metric` by group, with the overall one under `OVERALL`."""
    prefix = f"{metric}["
    by_group = {name[len(prefix) : -1]: figure for name, figure in figures.items() if name.startswith(prefix)}
    return ({OVERALL: figures[metric]} if metric in figures else {}) | by_group


def tabulate_figure(figure: Figure) -> tuple[float, ...]:
    """Return the `FIGURE_COLUMNS` of `figure` up to `patients`. An undefined figure has no cases."""
    if figure.value is None or not figure.n:
        return 0.0, math.nan, math.nan, 0, 0
    low = math.nan if figure.low is None else figure.low
    high = math.nan if figure.high is None else figure.high
    return figure.value, low, high, figure.n, figure.patients or figure.n


class EvidenceWindow:
    """The batches of one version that ended within a year of the latest. Append them in period order."""

    def __init__(self, policy: Policy, golden: Figures) -> None:
        """Create an empty window for `policy`. `golden` is the version's unscoped golden-set figures."""
        self.policy = policy
        self.golden = golden
        self._metrics = {rule.name.metric for rule in policy.rules if rule.uses_field_figure}
        self._batches: list[BatchSummary] = []
        self._durations = array("d")
        self._start_index = 0
        # By metric and group, one row for each batch that has it: the batch's index, then `COLUMNS`.
        self._rows: dict[str, dict[str, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))

    def append(self, batch: BatchSummary) -> None:
        """Add `batch` as the latest, and drop the batches that fall outside the window."""
        index = len(self._batches)
        period = batch.period
        elapsed = period.end - (self._batches[-1].period.end if index else period.start)
        min_duration = UNDATED_DURATION if period.source == "entry" else MIN_DURATION
        self._durations.append(min(max(elapsed, min_duration) / YEAR, 1))
        self._batches.append(batch)
        # Half a day of tolerance keeps twelve months, not thirteen, in a leap year's window too.
        while self._batches[self._start_index].period.end <= period.end - YEAR + timedelta(hours=12):
            self._start_index += 1
        self._start_index = max(self._start_index, index + 1 - MAX_WINDOW_BATCHES)
        for metric in self._metrics:
            for group, figure in select_groups(batch.figures, metric).items():
                counts = batch.case_counts.get(OVERALL if group.startswith("class=") else group)
                count_values = _get_count_values(counts) if counts else _NO_COUNTS
                is_covered = self._is_covered(batch, counts, metric, group)
                self._rows[metric][group].extend((index, *tabulate_figure(figure), is_covered, *count_values))

    def _is_covered(self, batch: BatchSummary, counts: CaseCounts | None, metric: str, group: str) -> bool:
        declaration = self.policy.metrics[metric]
        min_coverage = self.policy.evidence.min_label_coverage
        if counts is None or declaration.supplied:
            return batch.coverage >= min_coverage or not declaration.needs_labels
        if self.has_implausible_labels(batch, metric):
            return False
        return has_enough_coverage(
            counts, declaration, min_coverage, batch.rows_per_patient, is_subgroup=bool(group)
        )

    def has_implausible_labels(self, batch: BatchSummary, metric: str) -> bool:
        """Return whether `batch` lacks the expected false negatives, and `metric` depends on them."""
        counts = batch.case_counts.get(OVERALL)
        if counts is None or metric in _UNAFFECTED_BY_FALSE_NEGATIVES:
            return False
        return lacks_expected_false_negatives(counts, self.golden, batch.rows_per_patient)

    @property
    def latest(self) -> BatchSummary:
        """The last batch appended."""
        return self._batches[-1]

    @property
    def durations(self) -> Floats:
        """The duration of each batch in the window, in years."""
        return np.array(self._durations[self._start_index :])

    def format_label(self, first_index: int) -> str:
        """Return the days from the window's batch `first_index` to its latest, as `START/END`."""
        first = self._batches[self._start_index + first_index].period
        return f"{first.label.partition('/')[0]}/{self.latest.period.label.partition('/')[2]}"

    def list_subgroups(self, metric: str) -> list[str]:
        """Return the subgroups that have `metric` in any batch of the window."""
        last_index_offset = -1 - len(COLUMNS)
        return [
            group
            for group, rows in self._rows[metric].items()
            if group and not group.startswith("class=") and rows[last_index_offset] >= self._start_index
        ]

    def get_series(self, metric: str, groups: Sequence[str]) -> Series:
        """Return the `COLUMNS` of `metric`, each as an array of `groups` by batches."""
        table = np.zeros((len(COLUMNS), len(groups), len(self._batches) - self._start_index))
        for group_index, group in enumerate(groups):
            rows = np.array(self._rows[metric].get(group, ())).reshape(-1, 1 + len(COLUMNS))
            rows = rows[rows[:, 0].searchsorted(self._start_index) :]
            table[:, group_index, rows[:, 0].astype(np.intp) - self._start_index] = rows[:, 1:].T
        return dict(zip(COLUMNS, table, strict=True))
