"""The real process, with real databases and receivers."""

import json
import os
import random
import re
import time
from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from governance import GovernanceError, Workspace
from governance.daemon import inbox
from governance.ingest.readers.sql import fetch_rows
from governance.periods import parse_period
from tests.daemon.helpers import (
    WEBHOOK_SETTINGS,
    FakeClock,
    create_daemon,
    fetch_url,
    find_free_port,
    list_periods,
    register_device,
    wait_until,
    write_settings,
    write_submission,
)
from tests.helpers import run_command, run_json_command, simulate_cohort

PERIOD_CLAUSE = "FROM cases WHERE scored_at >= :start AND scored_at < :end"
SUBMISSIONS_PER_KILL = 10
NEW_YORK = ZoneInfo("America/New_York")


def copy_cases(url, days):
    """Load cases into `url` at 23:30 local time on each of `days`, which maps dates to sensitivities."""
    columns = "id text, label int, score real, site text, heart_rate numeric, lactate real, creatinine float8"
    with psycopg.connect(url) as connection:
        connection.execute(f"CREATE TABLE cases ({columns}, scored_at timestamp)")
        with connection.cursor().copy("COPY cases FROM STDIN") as copy:
            for day, sensitivity in days.items():
                for row in simulate_cohort(f"patient{day}", rows=120, sensitivity=sensitivity).rows():
                    copy.write_row([*row, f"{day} 23:30"])


def test_a_postgresql_source_is_monitored_with_mail_and_webhook_notifications(
    empty, tmp_path, postgres_url, webhook, mailbox, launch_daemon
):
    register_device(empty, tmp_path, device='timezone = "America/New_York"')
    today = datetime.now(NEW_YORK).date()
    days = [today - timedelta(days=day_offset) for day_offset in (5, 4, 3)]
    port = find_free_port()
    write_settings(
        empty,
        f"""
        [devices.icu.sql]
        url = {{ env = "SOURCE_URL" }}
        start = {days[0]}
        every = "day"
        schedule = "* * * * *"
        delay_days = 2
        batch = "SELECT id, score, site, heart_rate, lactate, creatinine {PERIOD_CLAUSE}"
        labels = "SELECT id, label {PERIOD_CLAUSE}"
        labels_after_days = [1]
        [receivers.mail]
        url = {{ env = "MAIL_URL" }}
        events = ["alarm"]
        [monitoring]
        port = {port}
        {WEBHOOK_SETTINGS}""",
    )
    daemon = launch_daemon(empty.home, env={"SOURCE_URL": postgres_url})
    assert "UndefinedTable" in wait_until(lambda: daemon.read_events("failed"))[0]["error"]
    wait_until(lambda: fetch_url(port, "/healthz")[0] == 503)
    assert list(run_json_command(empty.home, "health")[1]["problems"]) == ["sql/icu"]

    copy_cases(postgres_url, dict(zip(days, (0.8, 0.4, 0.8), strict=True)))
    wait_until(
        lambda: empty.log.count(kind="labels_query") >= 3 and mailbox.messages and webhook.notifications
    )
    wait_until(lambda: fetch_url(port, "/healthz")[0] == 200)

    assert list_periods(empty) == [f"{day}/{day}" for day in days]
    assert [entry["alarm"] for entry in empty.log.find(kind="labels")] == ["CLEAR", "ALARM", "CLEAR"]
    assert [message["Subject"] for message in mailbox.messages] == ["[governance] icu: ALARM"]
    families = text_string_to_metric_families(fetch_url(port, "/metrics")[1])
    metrics = {sample.name: sample.value for family in families for sample in family.samples}
    assert (metrics["governance_iterations"], metrics["governance_alarm_open"]) == (3, 1)
    assert run_command(empty.home, "health").returncode == 0
    assert daemon.stop() == 0 and run_command(empty.home, "health").returncode == 1
    all_output = (
        daemon.output.read_text()
        + json.dumps([empty.log.find(), webhook.notifications])
        + str(mailbox.messages[0])
    )
    password = psycopg.conninfo.conninfo_to_dict(postgres_url)["password"]
    assert not any(secret in all_output for secret in (password, "s3cret", "patient20"))


@pytest.mark.parametrize(
    ("query", "password", "expected_message"),
    [
        (f"SELECT CAST(id AS integer) {PERIOD_CLAUSE}", None, "InvalidTextRepresentation, 22P02"),
        (f"SELECT pg_sleep(60) {PERIOD_CLAUSE}", None, "QueryCanceled"),
        (f"SELECT nextval('counter') {PERIOD_CLAUSE}", None, "ReadOnlySqlTransaction"),
        (f"SELECT id {PERIOD_CLAUSE}", "s3cret", "cannot be reached"),
    ],
)
def test_a_source_is_only_read_and_its_errors_contain_no_data(
    postgres_cluster, postgres_url, query, password, expected_message
):
    copy_cases(postgres_url, {"2026-01-01": 0.8})
    with psycopg.connect(postgres_url) as connection:
        connection.execute("CREATE SEQUENCE counter")
    url = postgres_url.replace(postgres_cluster.password, password or postgres_cluster.password)
    with pytest.raises(GovernanceError, match=expected_message) as excinfo:
        fetch_rows(
            url,
            query,
            parse_period("2026-01-01/2026-01-01", NEW_YORK),
            NEW_YORK,
            1 if "sleep" in query else 99,
        )
    assert not re.search("patient|s3cret|owner", str(excinfo.value)) and excinfo.value.exit_code == 1


def test_an_audit_database_that_is_down_is_reported_and_loses_nothing(
    postgres_cluster, postgres_url, tmp_path, webhook
):
    def set_connections_allowed(is_allowed):
        name = postgres_url.rpartition("/")[2]
        with psycopg.connect(postgres_cluster.format_url("postgres"), autocommit=True) as connection:
            connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {is_allowed}")
            connection.execute(
                f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{name}'"
            )

    def run_cycles(count):
        for _ in range(count):
            workspace.log.clock.advance(minutes=20)
            daemon.run_cycle()

    with Workspace.create(tmp_path / "home", database_url=postgres_url) as workspace:
        register_device(workspace, tmp_path)
        write_settings(workspace, WEBHOOK_SETTINGS)
        workspace.log.clock = FakeClock(workspace.log.clock().isoformat())
        daemon = create_daemon(workspace)
        daemon.run_once()
        set_connections_allowed(False)
        write_submission(workspace, "1", batch=simulate_cohort("a"))
        run_cycles(4)
        assert (
            len(webhook.notifications) == 1
            and "the audit database failed" in webhook.notifications[0]["message"]
        )
        set_connections_allowed(True)
        run_cycles(2)
        assert (
            len(list_periods(workspace))
            == len(webhook.notifications)
            == workspace.log.count(kind="watchdog")
            == 1
        )


def test_sigterm_finishes_the_current_submission_and_no_port_is_open(icu, launch_daemon):
    daemon = launch_daemon(icu.home)
    wait_until(lambda: daemon.read_events("started"))
    descriptors = Path(f"/proc/{daemon.popen.pid}/fd")
    assert not any("socket" in str(path.resolve()) for path in descriptors.glob("*"))
    # With the write lock held here, the daemon blocks during the first submission.
    with icu.log.transaction():
        write_submission(icu, "1", batch=simulate_cohort("a"))
        write_submission(icu, "2", batch=simulate_cohort("b"))
        wait_until(lambda: any((icu.home / "evidence/staging").glob("*/file")))
        daemon.popen.terminate()
        wait_until(lambda: daemon.read_events("stopping"))
    assert daemon.popen.wait(240) == 0
    assert len(list_periods(icu)) == 1 and [
        directory.name for directory in inbox.list_pending_submissions(icu.home)
    ] == ["2"]


def fill_inbox(workspace, directory, count):
    if os.cpu_count() < 2:
        pytest.skip("a worker process needs a second core")
    register_device(workspace, directory, "ward")
    expected_periods = {"icu": [], "ward": []}
    for number in range(count):
        device = list(expected_periods)[number % 2]
        day = date(2025, 1, 1) + timedelta(number)
        write_submission(
            workspace,
            f"{number:03}",
            device,
            batch=simulate_cohort(str(number), rows=120),
            period=f"{day}/{day}",
        )
        expected_periods[device].append(f"{day}/{day}")
    return expected_periods


def list_worker_processes(process):
    files = Path(f"/proc/{process.popen.pid}/task").glob("*/children")
    processes = [Path("/proc", pid) for file in files for pid in file.read_text().split()]
    # The other child is multiprocessing's resource tracker.
    return [child for child in processes if b"spawn_main" in (child / "cmdline").read_bytes()]


def has_ended(process):
    try:
        return (process / "stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_a_long_inbox_gets_a_worker_process_that_exits_with_the_daemon(icu, tmp_path, launch_daemon):
    expected_periods = fill_inbox(icu, tmp_path, 100)
    for method_name in ("kill", "stop"):
        daemon = launch_daemon(icu.home)
        (worker,) = wait_until(lambda daemon=daemon: list_worker_processes(daemon))
        assert getattr(daemon, method_name)() in (None, 0)
        wait_until(lambda worker=worker: has_ended(worker))
    pending_names = [directory.name for directory in inbox.list_pending_submissions(icu.home)]
    exit_code, result = run_json_command(icu.home, "daemon", "--once")
    assert (
        exit_code == 0
        and pending_names
        and [submission["name"] for submission in result["taken"]] == pending_names
    )
    assert {device: list_periods(icu, device) for device in expected_periods} == expected_periods


@pytest.mark.parametrize(("database", "count"), [("postgresql", 100), ("sqlite", 20)])
def test_two_daemons_that_are_killed_at_random_process_each_submission_once_in_order(
    database, count, request, tmp_path, webhook, launch_daemon
):
    url = request.getfixturevalue("postgres_url") if database == "postgresql" else None
    env = {"GOVERNANCE_DATABASE_URL": url} if url else {}
    devices = [f"ward-{number}" for number in range(5)]
    rng = random.Random()
    expected_periods = {}
    with Workspace.create(tmp_path / "home", database_url=url) as workspace:
        for device in devices:
            register_device(workspace, tmp_path, device)
        write_settings(workspace, WEBHOOK_SETTINGS + 'events = ["alarm", "refusal"]')
        daemons = [launch_daemon(workspace.home, env=env) for _ in range(2)]
        kill_count = 0
        for first_number in range(0, count, SUBMISSIONS_PER_KILL):
            wait_until(lambda: all(daemon.read_events("started") for daemon in daemons))
            for number in range(first_number, first_number + SUBMISSIONS_PER_KILL):
                device = rng.choice(devices)
                day = date(2025, 1, 1) + timedelta(number)
                batch = simulate_cohort(str(number), rows=120, sensitivity=0.4)
                write_submission(workspace, f"{number:03}", device, batch=batch, period=f"{day}/{day}")
                expected_periods.setdefault(device, []).append(f"{day}/{day}")
                if number == first_number + 3:
                    write_submission(workspace, f"{number:03}-bad", device, batch=batch.drop("score"))
            target_count = first_number + rng.randrange(1, SUBMISSIONS_PER_KILL - 2)
            wait_until(
                lambda target_count=target_count: workspace.log.count(kind="iteration") >= target_count
            )
            time.sleep(rng.uniform(0, 0.05))
            for daemon_index in rng.sample(range(2), rng.choice([1, 1, 2])):
                daemons[daemon_index].kill()
                daemons[daemon_index] = launch_daemon(workspace.home, env=env)
                kill_count += 1
        # The remaining daemon processes the rest.
        daemons.pop(0).kill()
        wait_until(lambda: not any((workspace.home / "inbox").iterdir()))
        expected_seqs = {entry["seq"] for entry in workspace.log.find(kind=("iteration", "refusal"), pick=[])}
        wait_until(
            lambda: (
                {int(notification["message"].split()[-1]) for notification in list(webhook.notifications)}
                == expected_seqs
            )
        )
        wait_until(lambda: daemons[0].read_events("started"))
        assert daemons[0].stop() == 0

        assert {device: list_periods(workspace, device) for device in expected_periods} == expected_periods
        assert (
            len(expected_seqs) == count + count // SUBMISSIONS_PER_KILL
            and len(webhook.notifications) <= len(expected_seqs) + kill_count + 1
        )
        assert len(list(workspace.home.rglob("batch.csv"))) == count // SUBMISSIONS_PER_KILL
        assert workspace.audit.verify().evidence_files == count + 1
