"""Comparing several candidates on the golden set, to select one for submission."""

from collections.abc import Mapping
from contextlib import ExitStack
from copy import replace

from governance.errors import RefusedError, suggest_nearest
from governance.evaluation.measurement import Measurer, require_threshold
from governance.evidence.store import Source
from governance.hashing import hash_values
from governance.history.entries import ComparedModel, Comparison
from governance.history.repository import DeviceHistory
from governance.metrics.differences import compute_paired_differences
from governance.metrics.performance import Performance
from governance.services.context import WorkspaceContext, validate_version_name

MAX_CANDIDATE_COUNT = 12


def compare_candidates(
    context: WorkspaceContext,
    device: str,
    candidates: Mapping[str, Source],
    thresholds: Mapping[str, float] | None = None,
) -> Comparison:
    """Compare `candidates` at their `thresholds` with the released version of `device`, or with the first.

    No decision is made. Each candidate counts in `golden.uses`, since selection overfits the golden set.
    """
    context.require_permission("submit")
    thresholds = thresholds or {}
    with context.record_refusals("compare", device), ExitStack() as stack:
        history = DeviceHistory(context.log, device)
        measurer = Measurer(context.store, context.progress)
        policy = history.policy
        state = history.state
        golden_set = measurer.load_golden_set(history)
        for name in thresholds.keys() - candidates.keys():
            raise RefusedError(
                f"a name in thresholds matches no candidate{suggest_nearest(name, candidates)}", found=name
            )
        if len(candidates) > MAX_CANDIDATE_COUNT:
            raise RefusedError(f"expected at most {MAX_CANDIDATE_COUNT} candidates, got {len(candidates)}")

        performance_by_name: dict[str, Performance] = {}
        if state.released and (
            released_performance := measurer.measure_version(
                history, history.get_version(state.released.version)
            )
        ):
            performance_by_name[f"{state.released.version} (released)"] = released_performance
        files = {
            name: stack.enter_context(context.store.stage(source, name))
            for name, source in candidates.items()
        }
        for name, file in files.items():
            threshold = require_threshold(policy, thresholds.get(name, policy.device.threshold))
            performance_by_name[validate_version_name(name)] = measurer.measure_candidate(
                golden_set, policy, file, threshold
            ).performance
        if len(performance_by_name) < 2:
            raise RefusedError(
                "a comparison requires at least two candidates, or one and a released version; got "
                f"{len(performance_by_name)} in total"
            )

        baseline_name, baseline_performance = next(iter(performance_by_name.items()))
        compared_models = [
            ComparedModel(
                name=name,
                threshold=performance.threshold,
                figures=performance.figures,
                differences={}
                if performance is baseline_performance
                else compute_paired_differences(performance, baseline_performance),
                summary=performance.summary,
            )
            for name, performance in performance_by_name.items()
        ]
        hashes = [(name, file.evidence.sha256) for name, file in files.items()]
        key = hash_values("comparison", device, hashes, dict(thresholds), baseline_name, state.policy)
        with context.log.transaction() as tx:
            if existing_entry := tx.find_by_key(key):
                return Comparison.model_validate(existing_entry | {"repeated": True})
            current_state = DeviceHistory(tx, device).state
            entry = Comparison(
                **context.create_header(tx),
                device=device,
                key=key,
                baseline=baseline_name,
                models=compared_models,
                policy=state.policy,
                golden_sha256=golden_set.evidence.sha256,
                evidence={f"candidate {name}": file.persist() for name, file in files.items()},
                state=replace(current_state, golden_uses=current_state.golden_uses + len(files)),
            )
            return context.append_entry(tx, entry)
