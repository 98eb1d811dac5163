"""A complete task type in one module: a dose is a hit if it is within 1 unit of the true dose."""

from functools import cached_property

from governance.metrics.definitions import CASES, define_proportion, index_by_name
from governance.metrics.delta_method import Sample, Total
from governance.metrics.tasks.base import LabelType, TaskSpec


def compute_hit_mask(cases):
    return abs(cases.score - cases.label) <= 1


class DoseSample(Sample):
    hits = cached_property(lambda self: Total.from_mask(compute_hit_mask(self)))


class DoseTask(TaskSpec):
    label_type = LabelType.NUMBER

    def build_metrics(self, settings):
        hit_rate = define_proportion(
            "hits", "cases", "hit_rate", "Hit rate", "Doses within 1 unit", by_group=True
        )
        return index_by_name(hit_rate, CASES)

    def create_sample(self, cases, threshold, settings):
        return DoseSample(cases.score, cases.label, cases.patient)

    def get_guard_metrics(self, settings):
        return {"hit rate": ("hit_rate",)}

    def list_simulation_metrics(self, settings):
        return ["hit_rate"]

    def compute_case_contributions(self, cases, threshold, settings):
        return [compute_hit_mask(cases).astype(float)]


TASK_SPEC = DoseTask()
