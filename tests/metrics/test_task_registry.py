"""A new task type needs one module and its registration."""

import numpy as np
import polars as pl
import pytest
from statsmodels.stats.proportion import proportion_confint

from governance import RefusedError
from governance.metrics.tasks.registry import TASK_MODULES
from governance.services.policy_draft import draft_policy

ROW_COUNT = 200
POLICY = """
[device]
id = "doser"
task = "dose"
deployment = "on_release"

[columns]
subgroups = ["site"]

[[rules]]
id = "floor"
when = "candidate.hit_rate < 0.8"
then = "REJECT"

[[rules]]
id = "field-floor"
when = "field.hit_rate < 0.8"
then = "ALARM"
"""


def simulate_doses(name, hit_count):
    """Return simulated cases of which the first `hit_count` are within 1 unit of the true dose."""
    rng = np.random.default_rng([hit_count, *name.encode()])
    label = np.random.default_rng(list(name.encode())).uniform(5, 50, ROW_COUNT)
    error = rng.uniform(0, 0.9, ROW_COUNT) + 2 * (np.arange(ROW_COUNT) >= hit_count)
    case_ids = [f"{name}-{index}" for index in range(ROW_COUNT)]
    sites = ["north", "south"] * (ROW_COUNT // 2)
    return pl.DataFrame({"id": case_ids, "label": label, "score": label + error, "site": sites})


@pytest.fixture
def policy_path(tmp_path):
    path = tmp_path / "doser.toml"
    path.write_text(POLICY)
    return path


@pytest.fixture
def dose_task(monkeypatch):
    monkeypatch.setitem(TASK_MODULES, "dose", "tests.metrics.toy_task")


@pytest.mark.usefixtures("dose_task")
def test_registered_task_is_evaluated_replayed_and_simulated(empty, policy_path):
    empty.register(policy_path, golden=simulate_doses("golden", 180).drop("score"))
    released = empty.evaluate("doser", candidate=simulate_doses("golden", 180).select("id", "score"))
    actual = released.figures["candidate.hit_rate"]
    assert (released.decision, actual.value) == ("APPROVE", 0.9)
    assert (actual.low, actual.high) == pytest.approx(proportion_confint(180, ROW_COUNT, method="wilson"))

    entry = empty.evaluate("doser", batch=simulate_doses("jan", 100), period="2026-01-01/2026-01-31")
    assert (entry.alarm, entry.figures["field.hit_rate[site=north]"].value) == ("ALARM", 0.5)
    rejected = empty.evaluate("doser", candidate=simulate_doses("golden", 120).select("id", "score"))
    assert rejected.decision == "REJECT"
    assert rejected.figures["candidate_vs_released.hit_rate"].value == pytest.approx(-0.3)

    assert empty.replay("doser").differences == []
    simulation = empty.simulate(policy_path, ROW_COUNT, drop=0.4, years=3)
    assert [rule.at_once for rule in simulation.rules] == [1, 1]


@pytest.mark.usefixtures("dose_task")
def test_drafting_a_task_without_starter_is_refused():
    with pytest.raises(RefusedError, match="no starter policy"):
        draft_policy(None, "dose")


def test_unregistered_task_is_refused(empty, policy_path):
    with pytest.raises(RefusedError, match=r"task must be one of binary, .*not 'dose'"):
        empty.register(policy_path, golden=simulate_doses("golden", 180))
