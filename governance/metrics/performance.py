"""The metrics of one version on one set of cases."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from governance.metrics.dataset import LARGE_ROW_COUNT, Cases
from governance.metrics.definitions import Metric
from governance.metrics.mlcps import summarize_mlcps
from governance.metrics.partition import Partitioner
from governance.metrics.registry import build_metric_catalog
from governance.metrics.results import Figures
from governance.metrics.settings import Settings
from governance.metrics.subgroups import SubgroupFigures
from governance.metrics.subset import Subset
from governance.metrics.summary import CaseCounts, Summary
from governance.metrics.tasks.multiclass import define_class_metric


class Performance:
    """The metrics of `cases` at `threshold` under `settings`, computed on first access."""

    def __init__(self, cases: Cases, threshold: float | None, settings: Settings) -> None:
        self.cases = cases
        self.threshold = threshold
        self.settings = settings
        self.all_cases = Subset(cases, threshold, settings)
        catalog = build_metric_catalog(settings)
        self.metrics = {name: metric for name, metric in catalog.items() if metric.formula}
        # A subgroup's rank statistics are combined with other totals only if a rule needs more than
        # proportions by subgroup.
        self._subgroups_require_row_order = any(
            catalog[name].interval != "wilson" for name in settings.by_group
        )

    def release_cached_arrays(self) -> None:
        """Delete the cached samples and their rankings, if there are more than `LARGE_ROW_COUNT` cases."""
        if len(self.cases.label) > LARGE_ROW_COUNT:
            self.all_cases = Subset(self.cases, self.threshold, self.settings)

    def iter_overall_metrics(self) -> Iterator[tuple[str, Metric]]:
        """Yield the figure name and metric of each figure over all cases, including per-class figures."""
        for name, metric in self.metrics.items():
            yield name, metric
            if metric.by_class:
                for class_index, class_name in enumerate(self.settings.classes):
                    yield f"{name}[class={class_name}]", define_class_metric(name, class_index)

    def create_partitioner(self) -> Partitioner:
        """Return the partitioner that splits `cases` into subgroups of at least `settings.min_group`."""
        all_cases = self.all_cases
        return Partitioner(self.cases, all_cases.is_scored, all_cases.is_labelled, self.settings.min_group)

    def iter_subgroups(self) -> Iterator[tuple[str, str, Subset]]:
        """Yield the column, group name and cases of each subgroup, with one subgroup in memory at a time."""
        partitioner = self.create_partitioner()
        for column in self.cases.groups:
            for group, row_indices in partitioner.split_rows(column).items():
                subset = Subset(
                    self.cases,
                    self.threshold,
                    self.settings,
                    row_indices,
                    requires_row_order=self._subgroups_require_row_order,
                )
                yield column, group, subset

    @property
    def figures(self) -> Figures:
        """All overall and subgroup figures, by name."""
        return self._measurements[0]

    @property
    def case_counts(self) -> dict[str, CaseCounts]:
        """The counts of each subgroup, keyed by `column=group`. The empty key holds those of all cases."""
        return self._measurements[1]

    @cached_property
    @np.errstate(all="ignore")  # A figure that overflows is reported as undefined.
    def _measurements(self) -> tuple[Figures, dict[str, CaseCounts]]:
        min_cases = self.settings.min_cases
        case_counts = {"": self.all_cases.count_cases()}
        figures = {
            name: self.all_cases.get_sample(metric).compute_figure(metric, min_cases)
            for name, metric in self.iter_overall_metrics()
        }
        self.release_cached_arrays()
        subgroup_metrics = [
            metric
            for metric in self.metrics.values()
            if metric.by_group or metric.name in self.settings.by_group
        ]
        subgroup_figures = SubgroupFigures(subgroup_metrics, self.cases.groups)
        for column, group, subset in self.iter_subgroups():
            case_counts[f"{column}={group}"] = subset.count_cases()
            for metric in subgroup_metrics:
                figure = subset.get_sample(metric).compute_figure(metric, min_cases)
                subgroup_figures.add_figure(metric, column, group, figure)
        return figures | subgroup_figures.build_figures(figures), case_counts

    @cached_property
    def summary(self) -> Summary:
        """The counts, label coverage and chart data of all cases."""
        all_cases = self.all_cases
        sample = all_cases.labelled_sample
        row_count = len(all_cases.score)
        labelled_count = int(np.count_nonzero(all_cases.is_labelled & all_cases.has_all_scores))
        coverages = {"row_coverage": labelled_count / max(row_count, 1)}
        for count_name in sample.coverage_counts:
            if scored_count := all_cases.scored_sample.get_total(count_name).value:
                coverages[f"{count_name}_coverage"] = sample.get_total(count_name).value / scored_count
        optional_fields: dict[str, Any] = dict(coverages)
        if labelled_count:
            optional_fields |= sample.build_chart_data(self.settings.min_group)
        if self.cases.patient is not None:
            optional_fields["patients"] = int(np.count_nonzero(np.bincount(self.cases.patient)))
        self.release_cached_arrays()
        return Summary(
            rows=row_count,
            scored=int(np.count_nonzero(all_cases.has_all_scores)),
            labelled=labelled_count,
            coverage=min(coverages.values()),
            mlcps=summarize_mlcps(self.settings),
            **optional_fields,
        )
