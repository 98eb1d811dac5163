"""Behaviour when the system clock is far ahead or is set back."""

from datetime import datetime, timedelta

import pytest

from governance import RefusedError
from governance.audit.errors import ClockError
from governance.audit.recovery import correct_clock
from governance.audit.verify import verify_log
from governance.errors import NotAllowedError
from tests.audit.helpers import ACTOR, append_entries
from tests.helpers import PASSWORD, simulate_candidate, simulate_cohort


def set_clock(log, time):
    log.clock = lambda: time


def test_a_clock_ten_years_ahead_writes_nothing_until_that_is_recorded(log):
    set_clock(log, future := log.clock() + timedelta(days=3650))
    with pytest.raises(ClockError, match="over 5 years after"):
        append_entries(log)
    assert log.size == 1 and "correct-clock" in log.find_clock_problem()
    assert correct_clock(log, "The workspace was archived.", ACTOR)["first_misdated_seq"] is None
    assert datetime.fromisoformat(append_entries(log)["time"]) == future


def test_a_clock_stepped_back_an_hour_is_reported_and_recorded_and_stops_no_write(log):
    first = append_entries(log)
    assert log.find_clock_problem() is None and "clock_time" not in first
    set_clock(log, earlier := log.clock() - timedelta(hours=1))
    assert "before the log's last entry" in log.find_clock_problem()
    second = append_entries(log)
    assert second["time"] == first["time"] and datetime.fromisoformat(second["clock_time"]) == earlier


def test_a_correction_restores_dates_deadlines_and_time_filters(icu_on_each_database):
    workspace, log = icu_on_each_database, icu_on_each_database.log
    workspace.accounts.add("admin", PASSWORD, roles=["admin"])
    admin, now = workspace.login("admin", PASSWORD), log.clock() + timedelta(hours=1)
    with pytest.raises(RefusedError, match="nothing to correct"):
        admin.audit.correct_clock("No need.")
    set_clock(log, future := now + timedelta(days=1000))
    misdated = workspace.evaluate("icu", candidate=simulate_candidate(0.7, seed=1), version="v1")
    review_period = misdated.state.held[0].due - future

    set_clock(log, now)
    with pytest.raises(ClockError, match="correct-clock"):
        workspace.evaluate("icu", batch=simulate_cohort("jan"), period="2026-01-01/2026-01-31")
    with pytest.raises(NotAllowedError):
        workspace.audit.correct_clock("The clock was wrong.")
    assert admin.audit.correct_clock("The clock was wrong.")["first_misdated_seq"] == misdated.seq

    assert log.find_clock_problem() is None
    assert [item.due for item in workspace.status("icu").waiting] == [now + review_period]
    assert workspace.evaluate("icu", batch=simulate_cohort("jan"), period="2026-01-01/2026-01-31").time == now
    set_clock(log, future + timedelta(days=1))
    latest = workspace.log.append("note", {}, actor=workspace.actor)
    assert [entry["seq"] for entry in log.find(since=now)] == list(range(misdated.seq, log.size))
    assert log.find(since=now + timedelta(days=1)) == log.find(since=future + timedelta(hours=1)) == [latest]
    assert verify_log(log).size == log.size and not workspace.replay("icu").differences
