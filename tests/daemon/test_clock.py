"""A clock that is stepped back, and entries that are dated in the future."""

import signal
import sys

from governance.daemon import monitoring
from tests.daemon.helpers import (
    WEBHOOK_SETTINGS,
    create_daemon,
    list_periods,
    wait_until,
    write_settings,
    write_submission,
)
from tests.helpers import simulate_cohort

# SIGUSR1 steps the process's wall clock. New files then seem to be from the future, as after a real step.
DAEMON_SCRIPT = """
import signal, time, time_machine
from governance.cli import main
signal.signal(signal.SIGUSR1, lambda *_: time_machine.travel(time.time() - 3600).start())
main()
"""


def run_days(daemon, clock, day_count):
    for _ in range(day_count):
        clock.advance(days=1)
        daemon.run_once()


def test_the_process_keeps_working_after_its_clock_is_stepped_back_an_hour(icu, tmp_path, launch_daemon):
    directory = tmp_path / "exports"
    directory.mkdir()
    write_settings(icu, f'[devices.icu.folder]\npath = "{directory}"\nquiet_seconds = 1')
    daemon = launch_daemon(icu.home, command=(sys.executable, "-c", DAEMON_SCRIPT, "daemon"))
    wait_until(lambda: daemon.read_events("started"))
    daemon.popen.send_signal(signal.SIGUSR1)
    assert "before the log's last entry" in wait_until(lambda: daemon.read_events("failed"))[0]["error"]

    write_submission(icu, "1", batch=simulate_cohort("a"))
    simulate_cohort("b").write_csv(directory / "scores.csv")
    wait_until(lambda: len(list_periods(icu)) == 2)
    assert daemon.read_events("accepted")[0]["time"] < daemon.read_events("started")[0]["time"]


def test_a_step_back_shows_in_health_is_reported_and_stops_no_schedule(timed_workspace, clock, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS + '[verify]\nschedule = "*/10 * * * *"')
    daemon = create_daemon(timed_workspace)
    run_days(daemon, clock, 1)
    clock.advance(hours=-1)
    for _ in range(6):
        daemon.run_once()
        clock.advance(minutes=5)
    assert timed_workspace.log.count(kind="verification") == 4
    assert list(monitoring.check_health(daemon.runner).problems) == ["clock"]
    assert (
        webhook.list_titles() == ["The daemon is failing"]
        and "correct-clock" in webhook.notifications[0]["message"]
    )

    clock.advance(hours=1)
    daemon.run_once()
    assert monitoring.check_health(daemon.runner).problems == {}


def test_a_small_step_back_repeats_no_run(timed_workspace, clock):
    daemon = create_daemon(timed_workspace)
    run_days(daemon, clock, 1)
    clock.advance(minutes=-3)
    daemon.run_once()
    assert timed_workspace.log.count(kind="verification") == 1 and not daemon.runner.errors


def test_schedules_and_watchdogs_resume_after_entries_from_the_future(timed_workspace, clock, tmp_path):
    write_settings(
        timed_workspace,
        f'[checkpoints]\nfolder = "{tmp_path}/checkpoints"\n[devices.icu]\nbatch_overdue_days = 2',
    )
    daemon = create_daemon(timed_workspace)
    clock.advance(days=365)
    timed_workspace.evaluate("icu", batch=simulate_cohort("a"), period="2025-12-31/2025-12-31")
    daemon.run_once()
    clock.advance(days=-365)
    daemon.run_once()
    assert {"clock", "verify"} <= monitoring.check_health(daemon.runner).problems.keys()

    correction_seq = timed_workspace.audit.correct_clock("The clock was a year ahead.")["seq"]
    run_days(daemon, clock, 3)
    for kind in ("verification", "checkpoint"):
        dates = [entry["time"][:10] for entry in timed_workspace.log.find(kind=kind, after=correction_seq)]
        assert dates == ["2026-01-02", "2026-01-03", "2026-01-04"]
    assert "batch" in [
        entry["watch"] for entry in timed_workspace.log.find(kind="watchdog", after=correction_seq)
    ]
    assert monitoring.check_health(daemon.runner).problems == {}
