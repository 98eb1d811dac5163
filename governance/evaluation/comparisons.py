"""Differences of a candidate from earlier versions, and of a batch from its version's earlier results."""

from governance.evaluation.assessment import MeasuredBatch
from governance.evaluation.measurement import Measurer
from governance.history.entries import Iteration, Version
from governance.history.records import BatchRecord
from governance.history.repository import DeviceHistory
from governance.metrics.differences import compute_paired_differences, compute_unpaired_difference
from governance.metrics.performance import Performance
from governance.metrics.results import Figure, Figures, strip_merged_suffixes
from governance.policy.metric_names import add_scope, parse_figure_name, strip_scope
from governance.policy.schema import Policy

_UNRECORDED_FIGURE = Figure(reason="it was not recorded")


def compare_candidate(
    history: DeviceHistory, measurer: Measurer, figures: Figures, performance: Performance | None
) -> Figures:
    """Return `candidate_vs_reference` and `candidate_vs_released` for a candidate's unscoped `figures`.

    The baselines come from `history`. Given a `performance`, measure them with `measurer` and pair the
    differences.
    """
    policy = history.policy
    state = history.state
    paired_by_version: dict[str, Figures] = {}

    def compare_with_version(scope: str, version_name: str) -> Figures:
        version = history.get_version(version_name)
        unpaired = _subtract_figures(policy, scope, figures, version.figures)
        if performance is None:
            return add_scope(scope, unpaired)
        baseline = measurer.measure_version(history, version)
        if baseline and version_name not in paired_by_version:
            paired_by_version[version_name] = compute_paired_differences(performance, baseline)
        paired = paired_by_version.get(version_name, {})
        # Results on another golden set, or that can no longer be paired, are not a valid substitute.
        unavailable = Figure(reason=f"the scores of {version_name} on this golden set are not at hand")
        differences = {
            name: figure if figures[name].supplied else paired.get(name, unavailable)
            for name, figure in unpaired.items()
        }
        return add_scope(scope, differences)

    result: Figures = {}
    if reference_figures := policy.reference_figures:
        differences = {
            name: compute_unpaired_difference(figures[name], reference_figure)
            for name, reference_figure in reference_figures.items()
            if name in figures
        }
        result |= add_scope("candidate_vs_reference", differences)
    elif state.reference:
        result |= compare_with_version("candidate_vs_reference", state.reference)
    if state.released:
        result |= compare_with_version("candidate_vs_released", state.released.version)
    return result


def compare_batch(
    history: DeviceHistory, batch: MeasuredBatch, golden_figures: Figures | None
) -> tuple[Figures, Iteration | None]:
    """Return the differences of `batch` from `golden_figures` and from the previous batch in `history`.

    Also return that previous batch, or None.
    """
    policy = history.policy
    field_figures = strip_merged_suffixes(strip_scope("field", batch.figures))
    result: Figures = {}
    if golden_figures is not None:
        differences = _subtract_figures(policy, "field_vs_released", field_figures, golden_figures)
        result |= add_scope("field_vs_released", differences)
    earlier_records = history.iter_batch_records_before(BatchRecord, batch.period, batch.iteration)
    previous_record = next(
        (record for record in earlier_records if record.iteration not in batch.corrects), None
    )
    if previous_record is None:
        return result, None
    previous_entry = history.load_iteration(previous_record)
    previous_figures = strip_merged_suffixes(strip_scope("field", previous_entry.figures))
    differences = _subtract_figures(policy, "field_vs_previous", field_figures, previous_figures)
    return result | add_scope("field_vs_previous", differences), previous_entry


def load_golden_figures(history: DeviceHistory, measurer: Measurer, version: Version) -> Figures:
    """Return the golden results of `version`, recomputed by `measurer` if the policy of `history` changed."""
    if version.policy == history.state.policy and not history.is_draft:
        return version.figures
    performance = measurer.measure_version(history, version)
    return version.figures | (performance.figures if performance else {})


def _subtract_figures(policy: Policy, scope: str, current: Figures, baseline: Figures) -> Figures:
    """Return `current` minus `baseline` for the overall figures, and for any that a rule in `scope` names."""
    rule_figure_names = {
        rule.comparison.figure.partition(".")[2] for rule in policy.rules if rule.name.scope == scope
    }
    # MSDscore grows with the number of cases, so it is comparable only on the golden set.
    excluded_names = {"msd_score"} if scope.startswith("field") else set()

    def is_selected(name: str) -> bool:
        if name in rule_figure_names:
            return True
        parsed_name = parse_figure_name(f"{scope}.{name}")
        metric = policy.metrics.get(parsed_name.metric)
        return bool(parsed_name.is_overall and metric and not metric.count and name not in excluded_names)

    return {
        name: compute_unpaired_difference(figure, baseline.get(name, _UNRECORDED_FIGURE))
        for name, figure in current.items()
        if is_selected(name)
    }
