"""A registered threshold is the one that batches are evaluated at."""

import pytest

from governance import RefusedError
from tests.starter.helpers import DEVICE, evaluate_month, register_starter, simulate_cases, write_starter


def write_policy_with_threshold(directory, threshold):
    path = write_starter(directory)
    path.write_text(path.read_text().replace("threshold = 0.5", f"threshold = {threshold}", 1))
    return path


def test_a_changed_threshold_is_refused_until_a_version_with_it_is_released(empty, tmp_path):
    golden = simulate_cases("golden", 4000)
    register_starter(empty, tmp_path, golden)
    policy = write_policy_with_threshold(tmp_path, 0.49)
    with pytest.raises(
        RefusedError, match=r"v1 would still be evaluated at 0.5.*--threshold 0.49` with the golden"
    ):
        empty.register(policy, reason="More alerts.")

    assert empty.evaluate(DEVICE, candidate=golden, version="v2", threshold=0.49).decision == "APPROVE"
    empty.deployed(DEVICE, "v2")
    assert empty.register(policy, reason="More alerts.").in_force
    assert empty.evaluate(DEVICE, batch=simulate_cases("now", 500)).batch.threshold == 0.49
    assert evaluate_month(empty, 0, simulate_cases("earlier", 500)).batch.threshold == 0.5


def test_the_threshold_can_change_before_any_release(empty, tmp_path):
    golden = simulate_cases("golden", 4000)
    empty.register(write_starter(tmp_path), golden=golden)
    empty.register(write_policy_with_threshold(tmp_path, 0.45), reason="More alerts.")
    assert empty.evaluate(DEVICE, candidate=golden).threshold == 0.45
