"""Use cases run concurrently from several threads and processes, on both databases."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Barrier

import pytest

from governance import GovernanceError, Workspace
from governance.audit.log import Transaction
from tests.helpers import PASSWORD, create_signer, simulate_candidate, simulate_cohort, write_policy

WRITER_SCRIPT = """
import sys
from governance import Workspace
from tests.helpers import simulate_candidate

workspace = Workspace(sys.argv[1], database_url=sys.argv[2] or None)
for seed in range(int(sys.argv[3]), int(sys.argv[3]) + 6):
    entry = workspace.evaluate("icu", candidate=simulate_candidate(seed=seed), version=f"v{seed}")
    print(entry.version, entry.seq, flush=True)
"""


@pytest.fixture(params=["sqlite", "postgresql"])
def workspace_and_url(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    with Workspace.create(tmp_path / "home", database_url=url) as workspace:
        extra = '[[rules]]\nid = "step"\nwhen = "candidate_vs_released.sensitivity < -0.02"\nthen = "REJECT"'
        workspace.register(write_policy(tmp_path, extra=extra), golden=simulate_cohort("golden"))
        workspace.evaluate("icu", candidate=simulate_candidate(), version="v0")
        yield workspace, url


def test_concurrent_candidates_are_evaluated_serially(workspace_and_url):
    workspace, _ = workspace_and_url
    barrier = Barrier(2, timeout=60)
    workspace.progress = lambda step: barrier.wait() if step == "Recording" else None
    with ThreadPoolExecutor(2) as pool:
        entries = pool.map(
            lambda sensitivity: workspace.evaluate("icu", candidate=simulate_candidate(sensitivity)),
            (0.85, 0.95),
        )
        first, second = sorted(entries, key=lambda entry: entry.seq)
    assert (first.predecessor, second.predecessor, second.iteration) == ("v0", first.version, 2)
    difference = second.figures["candidate_vs_released.sensitivity"].value
    assert (abs(difference), second.decision) == (
        pytest.approx(0.1),
        "APPROVE" if difference > 0 else "REJECT",
    )


def test_killed_and_retried_writers_record_each_iteration_once(workspace_and_url):
    workspace, url = workspace_and_url
    rng, acknowledged = random.Random(0), set()

    def run_writer(first_seed):
        for is_killed in (True, False):
            command = [sys.executable, "-c", WRITER_SCRIPT, workspace.home, url or "", str(first_seed)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                lines = [process.stdout.readline()]
                if is_killed:
                    time.sleep(rng.random() / 5)
                    process.kill()
                acknowledged.update(line for line in [*lines, *process.stdout] if line.endswith("\n"))
        return process.returncode

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_writer, (10, 20, 30, 40))) == [0] * 4
    entries = workspace.log.find(kind="iteration")
    assert acknowledged == {f"{entry['version']} {entry['seq']}\n" for entry in entries[1:]}
    assert [entry["iteration"] for entry in entries] == list(range(25))
    assert all(later["predecessor"] == earlier["version"] for earlier, later in pairwise(entries))
    workspace.audit.verify()


def test_a_failure_while_recording_leaves_no_partial_iteration(workspace_and_url, monkeypatch):
    workspace, _ = workspace_and_url
    original_append, expected_status = Transaction.append, workspace.status("icu")

    def append_then_fail(*arguments, **options):
        original_append(*arguments, **options)
        raise GovernanceError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(GovernanceError, match="disk is full"):
        patch.setattr(Transaction, "append", append_then_fail)
        workspace.evaluate("icu", candidate=simulate_candidate(0.9), version="v1")
    assert workspace.status("icu") == expected_status
    assert workspace.evaluate("icu", candidate=simulate_candidate(0.9), version="v1").iteration == 1
    workspace.audit.verify()


def test_labels_signatures_and_replay_work_on_either_database(workspace_and_url):
    workspace, _ = workspace_and_url
    workspace.accounts.add("reviewer", PASSWORD, roles=["reviewer"])
    cases = simulate_cohort("jan", sensitivity=0.5)
    workspace.evaluate("icu", batch=cases.drop("label"), period="2026-01-01/2026-01-31")
    assert workspace.labels("icu", cases)[0].alarm == "ALARM"
    workspace.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    workspace.acknowledge("icu", create_signer())
    assert workspace.roll_back("icu", "v0", create_signer()).withdrawn == ["v1"]
    assert [point.value for point in workspace.figure_history("icu", "field.sensitivity")] == [0.5]
    assert workspace.replay("icu").differences == []
