"""Estimating a draft policy's false-alarm rate and power. Nothing is recorded."""

import os
from contextlib import ExitStack

from governance.errors import RefusedError
from governance.evaluation.degradation import Drop, list_droppable_metrics
from governance.evaluation.measurement import Measurer, require_threshold
from governance.evaluation.null_drift import simulate_null_drift
from governance.evaluation.simulation import PolicyRates, RuleRates, Simulation
from governance.evidence.store import Source
from governance.history.repository import DeviceHistory
from governance.ingest.golden_set import load_golden
from governance.metrics.dataset import Cases
from governance.policy.schema import Policy
from governance.services.context import WorkspaceContext
from governance.toml_files import read_toml

MAX_DRAW_COUNT = 2_000_000_000


class SimulationResult(PolicyRates):
    """The parameters of a simulation, and the rates of the policy and of each rule."""

    device: str
    batch_size: int
    batches_per_year: int
    years: int
    metric: str
    drop: float
    rules: list[RuleRates]
    # By drift figure, the maximum over the random splits. A limit should exceed it.
    drift_limits: dict[str, float]


def simulate_policy(
    context: WorkspaceContext,
    policy: str | os.PathLike[str],
    batch_size: int,
    *,
    drop: float = 0.10,
    metric: str | None = None,
    years: int = 200,
    golden: Source | None = None,
) -> SimulationResult:
    """Simulate `years` of `batch_size`-row batches under `policy`, without and with a `drop` in `metric`.

    Cases are drawn from the released version's scores on the golden set, or from the file `golden`.
    """
    draft = read_toml(policy, Policy)
    metric = metric or list_droppable_metrics(draft)[0]
    if metric not in list_droppable_metrics(draft):
        raise RefusedError(f"metric must be {' or '.join(list_droppable_metrics(draft))}", found=metric)
    if min(batch_size, years) < 1 or batch_size * years * draft.decay.batches_per_year > MAX_DRAW_COUNT:
        raise RefusedError(
            f"batch_size ({batch_size}) and years ({years}) must be positive, "
            f"and draw at most {MAX_DRAW_COUNT:,} cases in total"
        )

    if batch_size < draft.evidence.min_group:
        raise RefusedError(
            f"batch_size must be at least min_group ({draft.evidence.min_group}), not {batch_size}"
        )

    with ExitStack() as stack:
        store = stack.enter_context(context.store.open_uncached())
        if golden is None:
            history = DeviceHistory(context.log, draft.device.id, draft=draft)
            measurer = Measurer(store)
            released = history.state.released
            performance = (
                measurer.measure_version(history, history.get_version(released.version)) if released else None
            )
            if performance is None:
                raise RefusedError(
                    "no released version's scores are available; pass --golden FILE with a score column"
                )
            golden_set = measurer.load_golden_set(history)
            cases = performance.cases
            threshold = performance.threshold
        else:
            file = stack.enter_context(store.stage(golden, "golden"))
            golden_set = load_golden(store, file, draft)
            threshold = require_threshold(draft, draft.device.threshold)
            cases = Cases(
                golden_set.load_scores(file)[0], golden_set.label, golden_set.groups, golden_set.patient
            )
        simulated_drop = Drop.from_cases(cases, threshold, draft, metric, drop)
        context.progress("Splitting the golden set")
        null_drifts = simulate_null_drift(golden_set, draft, cases, batch_size)
        context.progress(f"Simulating {years} years")
        policy_rates, rule_rates = Simulation(
            draft, cases, threshold, batch_size, null_drifts
        ).estimate_rates(years, simulated_drop)

    drift_values = {name: [figures[name].value for figures in null_drifts] for name in null_drifts[0]}
    return SimulationResult(
        **policy_rates.model_dump(),
        device=draft.device.id,
        batch_size=batch_size,
        batches_per_year=draft.decay.batches_per_year,
        years=years,
        metric=metric,
        drop=drop,
        rules=rule_rates,
        drift_limits={
            name: max(filter(None, values), default=0)
            for name, values in drift_values.items()
            if any(value is not None for value in values)
        },
    )
