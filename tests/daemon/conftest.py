import sqlite3
from contextlib import closing

import pytest

from governance.daemon import inbox
from tests.daemon import helpers


@pytest.fixture(autouse=True)
def zero_quiet_interval(monkeypatch):
    """In this process, files are complete before the daemon scans the inbox."""
    monkeypatch.setattr(inbox, "QUIET_SECONDS", 0)
    monkeypatch.setattr(inbox, "INVALID_QUIET_SECONDS", 0)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def clock():
    return helpers.FakeClock("2026-01-01T12:00Z")


@pytest.fixture
def timed_workspace(tmp_path, clock):
    """A workspace that uses `clock`, with the device `icu`, which has a time column and a time zone."""
    with helpers.create_workspace(tmp_path, clock) as workspace:
        helpers.register_device(
            workspace, tmp_path, columns='time = "scored_at"', device='timezone = "Europe/Stockholm"'
        )
        yield workspace


@pytest.fixture
def webhook(monkeypatch):
    with helpers.serve_webhook() as server:
        monkeypatch.setenv("HOOK_URL", server.url)
        yield server


@pytest.fixture
def mailbox(monkeypatch):
    # Apprise otherwise sleeps between messages, to respect the rate limits of real mail servers.
    monkeypatch.setattr("apprise.plugins.email.base.NotifyEmail.request_rate_per_sec", 0)
    with helpers.serve_mailbox() as handler:
        monkeypatch.setenv("MAIL_URL", handler.url)
        yield handler


@pytest.fixture
def launch_daemon(tmp_path):
    """A function that starts a daemon process. Each is killed at teardown."""
    processes = []

    def start_process(home, **options):
        processes.append(helpers.DaemonProcess(home, tmp_path / f"daemon-{len(processes)}.log", **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


@pytest.fixture
def insert_cases(tmp_path, monkeypatch):
    """A function that inserts cases into the SQLite database at SOURCE_URL."""
    monkeypatch.setenv("SOURCE_URL", f"sqlite:///file:{tmp_path}/source.db?mode=ro&uri=true")

    def insert_rows(cases):
        with closing(sqlite3.connect(tmp_path / "source.db")) as database, database:
            database.execute(f"CREATE TABLE IF NOT EXISTS cases ({', '.join(cases.columns)})")
            database.executemany(f"INSERT INTO cases VALUES ({','.join('?' * cases.width)})", cases.rows())

    return insert_rows
