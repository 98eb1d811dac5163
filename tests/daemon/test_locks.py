"""On PostgreSQL, daemons share work through advisory locks."""

import signal
import subprocess
import sys
import time

import psycopg
import pytest

from governance import Workspace
from governance.daemon import locks, monitoring
from governance.daemon.job_runner import JobRunner
from tests.daemon.helpers import create_environment, wait_until

HOLDER_SCRIPT = """
import sys
from governance import Workspace
from governance.daemon import job_runner, locks
locks.LEASE_SECONDS = 2
runner = job_runner.JobRunner(Workspace())
runner.attempt_job("inbox/icu", lambda: (print("locked", flush=True), sys.stdin.read()))
"""


@pytest.fixture
def workspace(tmp_path, postgres_url):
    with Workspace.create(tmp_path / "home", database_url=postgres_url) as new_workspace:
        yield new_workspace


def test_a_job_is_exclusive_without_file_locks(workspace, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # As on a volume that is mounted with `nolock`.
    first_runner = JobRunner(workspace)
    second_runner = JobRunner(workspace)
    results = []

    def attempt_both_jobs():
        results.extend(second_runner.attempt_job(job, lambda: None) for job in ("inbox/icu", "inbox/ward"))

    assert first_runner.attempt_job("inbox/icu", attempt_both_jobs) and results == [False, True]
    assert second_runner.attempt_job("inbox/icu", lambda: None)
    with monitoring.hold_heartbeat_lock(first_runner), monitoring.hold_heartbeat_lock(second_runner):
        assert monitoring.check_health(JobRunner(workspace)).running
    assert not monitoring.check_health(JobRunner(workspace)).running


def test_a_busy_daemon_keeps_its_job_and_a_suspended_one_loses_it(workspace, postgres_url):
    env = create_environment(workspace.home, {"GOVERNANCE_DATABASE_URL": postgres_url})
    command = [sys.executable, "-c", HOLDER_SCRIPT]
    runner = JobRunner(workspace)
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"locked\n"
            time.sleep(3)
            assert not runner.attempt_job("inbox/icu", lambda: None)
            holder.send_signal(signal.SIGSTOP)
            wait_until(lambda: runner.attempt_job("inbox/icu", lambda: None))
        finally:
            holder.kill()


def test_a_running_daemon_is_detected_again_after_its_session_is_lost(workspace, postgres_url, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)
    runner = JobRunner(workspace)
    with monitoring.hold_heartbeat_lock(runner), psycopg.connect(postgres_url, autocommit=True) as connection:
        terminated = connection.execute(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_locks JOIN pg_database ON oid = database"
            " WHERE locktype = 'advisory' AND datname = current_database()"
        )
        assert terminated.fetchall() == [(True,)]
        wait_until(lambda: monitoring.check_health(runner).running)
