import json
import random
import time
from datetime import date, datetime, timedelta
from itertools import cycle, islice, pairwise
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import polars as pl
import pypdf
import pytest

from governance import RefusedError
from governance.daemon import backfill, cron
from governance.daemon.settings import load_settings
from governance.daemon.sources import directory as directory_source
from governance.filesystem import get_packaged_directory
from tests.daemon.helpers import (
    create_daemon,
    list_periods,
    register_device,
    write_settings,
    write_submission,
)
from tests.helpers import FEATURES, run_command, run_json_command, simulate_cohort

STOCKHOLM = ZoneInfo("Europe/Stockholm")
PERIOD_CLAUSE = "FROM cases WHERE scored_at >= :start AND scored_at < :end"
SQL_SETTINGS = f"""
[devices.icu.sql]
url = {{ env = "SOURCE_URL" }}
start = 2026-01-01
every = "day"
schedule = "30 2 * * *"
batch = "SELECT * {PERIOD_CLAUSE}"
"""


def simulate_hourly_cases(day_count, start=date(2026, 1, 1)):
    """Return one case for each wall-clock hour of `day_count` days from `start`."""
    times = [f"{start + timedelta(day)} {hour:02}:00:00" for day in range(day_count) for hour in range(24)]
    return simulate_cohort(str(start), rows=len(times)).with_columns(scored_at=pl.Series(times))


def format_day_period(number):
    return "{0}/{0}".format(date(2026, 1, 1) + timedelta(number))


@pytest.mark.parametrize("change_date", [date(2026, 3, 29), date(2026, 10, 25)], ids=["spring", "autumn"])
def test_each_day_is_queried_once_across_a_clock_change_and_outages(
    timed_workspace, clock, insert_cases, tmp_path, change_date
):
    start_date = change_date - timedelta(days=20)
    days = [start_date + timedelta(offset) for offset in range(45)]
    insert_cases(simulate_hourly_cases(len(days), start_date))
    write_settings(
        timed_workspace,
        SQL_SETTINGS.replace("2026-01-01", str(start_date))
        + 'late_rows_days = 0\n[devices.icu]\nlabels_overdue_days = 0\n[verify]\nschedule = "0 0 1 */6 *"',
    )
    clock.now = start_time = datetime.fromisoformat(f"{start_date}T12:00Z")
    daemon = create_daemon(timed_workspace)
    rng = random.Random(5)
    outage_types = cycle(["daemon", None, "database", None])
    outage_count = 0
    database_path = tmp_path / "source.db"
    offline_path = tmp_path / "offline.db"
    while clock.now < start_time + timedelta(days=len(days) - 7):
        days_until_change = (change_date - clock.now.date()).days
        # Half-hour steps through the night of the clock change, which no outage may skip.
        clock.advance(minutes=30 if days_until_change in (0, 1) else rng.randrange(300, 1400))
        outage_type = None if 0 <= days_until_change <= 7 else next(outage_types)
        if outage_type == "daemon":
            clock.advance(days=rng.randrange(2, 5))
            daemon = create_daemon(timed_workspace)
        elif outage_type == "database":
            database_path.rename(offline_path)
            for _ in range(3):
                daemon.run_once()
                clock.advance(hours=16)
            offline_path.rename(database_path)
        outage_count += outage_type is not None
        daemon.run_once()
        local_time = clock.now.astimezone(STOCKHOLM)
        if not 2 <= local_time.hour < 3:
            expected_count = (local_time.date() - start_date).days - (local_time.hour < 2)
            assert timed_workspace.status("icu").iterations == expected_count, local_time
    clock.now = start_time + timedelta(days=len(days))
    daemon.run_once()

    assert outage_count > 5
    assert list_periods(timed_workspace) == [f"{day}/{day}" for day in days]
    entries = timed_workspace.log.find(kind="iteration", pick=["period", ("batch", "summary", "rows")])
    assert {entry["batch"]["summary"]["rows"] for entry in entries} == {24}
    assert all(left["period"]["end"] == right["period"]["start"] for left, right in pairwise(entries))
    assert timed_workspace.log.count(kind="refusal") == 0


def test_daily_periods_cover_a_year_without_gaps():
    start = datetime(2026, 1, 1, tzinfo=STOCKHOLM)
    periods = list(islice(cron.iter_periods(cron.parse_interval("day"), start, STOCKHOLM), 366))
    assert [period.label for period in periods] == [format_day_period(offset) for offset in range(366)]
    assert all(left.end == right.start for left, right in pairwise(periods))


@pytest.mark.parametrize(
    ("line", "after", "expected"),
    [
        ("0 6 * * 1", "2026-01-01T00:00Z", ["2026-01-05T05:00", "2026-01-12T05:00"]),
        ("30 2 * * *", "2026-03-28T12:00Z", ["2026-03-29T01:00", "2026-03-30T00:30"]),
        ("30 2 * * *", "2026-10-24T12:00Z", ["2026-10-25T00:30", "2026-10-26T01:30"]),
        ("30 2 * * *", "2026-10-25T01:15Z", ["2026-10-26T01:30", "2026-10-27T01:30"]),
        ("0 0 13 * 5", "2026-01-08T12:00Z", ["2026-01-08T23:00", "2026-01-12T23:00"]),
    ],
)
def test_cron_expressions_follow_cron_semantics(line, after, expected):
    run_times = islice(cron.iter_run_times(line, datetime.fromisoformat(after), STOCKHOLM), 2)
    assert [f"{run_time:%Y-%m-%dT%H:%M}" for run_time in run_times] == expected


def test_an_empty_period_is_logged_once_accepted_if_late_and_abandoned_after_a_week(
    timed_workspace, clock, insert_cases
):
    cases = simulate_hourly_cases(14)
    late_mask, missing_mask = (cases["scored_at"].str.starts_with(f"2026-01-0{number}") for number in (2, 3))
    insert_cases(cases.filter(~late_mask & ~missing_mask))
    write_settings(timed_workspace, SQL_SETTINGS)
    daemon = create_daemon(timed_workspace)
    queried_names = []
    for number in range(28):
        clock.advance(hours=12)
        if number == 8:
            insert_cases(cases.filter(late_mask))
        queried_names += [result.name for result in daemon.run_once()]

    assert sorted(list_periods(timed_workspace)) == [
        format_day_period(number) for number in range(14) if number != 2
    ]
    refusals = [(entry["source"], entry["cause"]) for entry in timed_workspace.log.find(kind="refusal")]
    assert refusals == [
        (f"batch {format_day_period(1)}", "has no rows"),
        (f"batch {format_day_period(2)}", "has no rows"),
    ]
    assert queried_names.count(f"batch {format_day_period(2)}") == 8
    assert create_daemon(timed_workspace).run_once() == []

    insert_cases(cases.filter(missing_mask))
    sql = load_settings(timed_workspace).devices["icu"].sql
    results = backfill.backfill_from_sql(timed_workspace, "icu", sql, None, "2026-01-01/2026-01-05", None)
    assert [(result.name, result.outcome) for result in results] == [
        (f"batch {format_day_period(2)}", "accepted")
    ]


def test_late_labels_are_queried_once_at_each_delay(timed_workspace, clock, insert_cases):
    insert_cases(simulate_hourly_cases(31))
    write_settings(
        timed_workspace,
        SQL_SETTINGS.replace('"day"', '"month"').replace(
            "SELECT *", f"SELECT id, score, site, {','.join(FEATURES)}"
        )
        + f"labels = \"SELECT id, label {PERIOD_CLAUSE} AND site = 'north'\"\nlabels_after_days = [7, 14]",
    )
    daemon = create_daemon(timed_workspace)
    repeated_by_date = {}
    for _ in range(50):
        clock.advance(days=1)
        repeated_by_date |= {f"{clock.now:%m-%d}": result.entries[0].repeated for result in daemon.run_once()}
    assert repeated_by_date == {"02-01": False, "02-08": False, "02-15": True}
    assert timed_workspace.log.count(kind="labels") == 1 and create_daemon(timed_workspace).run_once() == []


def test_a_period_from_another_interface_is_not_queried(timed_workspace, clock, insert_cases):
    insert_cases(simulate_hourly_cases(4))
    write_settings(timed_workspace, SQL_SETTINGS)
    write_submission(timed_workspace, "1", batch=simulate_cohort("a"), period="2026-01-01/2026-01-02")
    clock.advance(days=3)
    create_daemon(timed_workspace).run_once()
    assert list_periods(timed_workspace) == ["2026-01-01/2026-01-02", format_day_period(2)]


def test_a_psur_waits_for_its_data_and_is_filed_once(timed_workspace, clock, insert_cases, tmp_path):
    settings = SQL_SETTINGS.replace('"day"', '"month"')
    write_settings(
        timed_workspace,
        settings + '[devices.icu.psur]\nstart = 2026-01-01\nevery = "month"\nfolder = "psurs"',
    )
    clock.advance(days=35)
    daemon = create_daemon(timed_workspace)
    daemon.run_once()
    assert list(daemon.runner.errors) == ["sql/icu"] and timed_workspace.log.count(kind="report") == 0

    insert_cases(simulate_hourly_cases(31))
    for _ in range(2):
        clock.advance(hours=1)
        create_daemon(timed_workspace).run_once()
    (file,) = (timed_workspace.home / "psurs").iterdir()
    assert file.name == "icu-psur-2026-01-01_2026-01-31.pdf" and timed_workspace.log.count(kind="report") == 1
    assert timed_workspace.report.check(file).report
    assert "744" in "".join(page.extract_text() for page in pypdf.PdfReader(file).pages)


def test_a_drop_directory_yields_batches_then_labels_but_no_file_that_is_being_written(
    timed_workspace, tmp_path, monkeypatch
):
    directory = tmp_path / "exports"
    directory.mkdir()
    write_settings(
        timed_workspace, f'[devices.icu.folder]\npath = "{directory}"\nlabels = "outcomes*"\nevery = "day"'
    )
    simulate_cohort("a").drop("label").write_csv(directory / "scores_20260101.csv")
    simulate_cohort("b").drop("score").write_csv(directory / "scores_20260102.csv")
    simulate_cohort("c").write_parquet(directory / "scores_20260103.parquet")
    simulate_cohort("d").write_csv(directory / "scores_20260104.csv.part")
    simulate_cohort("e").write_csv(directory / "undated.csv")
    simulate_cohort("a").select("id", "label").write_csv(directory / "Outcomes.csv")
    daemon = create_daemon(timed_workspace)
    current_time = time.time()
    monkeypatch.setattr(directory_source, "time", SimpleNamespace(time=lambda: current_time))
    assert daemon.run_once() == []

    current_time += 61
    outcomes = [result.outcome for result in daemon.run_once()]
    assert outcomes == ["accepted", "refused", "accepted", "refused", "accepted"]
    assert (
        list_periods(timed_workspace) == [format_day_period(0), format_day_period(2)]
        and timed_workspace.log.count(kind="labels") == 1
    )
    assert [path.name for path in directory.iterdir()] == ["scores_20260104.csv.part"]
    assert (timed_workspace.home / "refused/scores_20260102.csv").exists()


def test_backfill_splits_a_table_and_can_be_run_again(empty, tmp_path):
    register_device(empty, tmp_path, columns='time = "scored_at"', device='timezone = "Europe/Stockholm"')
    cases = simulate_hourly_cases(120, date(2025, 1, 1)).filter(
        ~pl.col("scored_at").str.starts_with("2025-02")
    )
    cases.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "past.csv")
    for repeated in (False, True):
        exit_code, results = run_json_command(empty.home, "backfill", "icu", tmp_path / "past.csv")
        assert exit_code == 2 and [len(result["entries"]) for result in results] == [1, 0, 1, 1]
        assert results[0]["entries"][0]["repeated"] is repeated
    assert list_periods(empty) == ["2025-01-01/2025-01-31", "2025-03-01/2025-03-31", "2025-04-01/2025-04-30"]
    assert [entry["batch"]["summary"]["rows"] for entry in empty.log.find(kind="iteration")] == [
        744,
        744,
        720,
    ]
    assert empty.log.count(kind="refusal") == 1


@pytest.mark.parametrize(
    ("first_time", "every", "cause"),
    [
        ("2016-01-01", "month", "have no cases"),
        ("2026-01-01", "year", "has not ended"),
        (None, "month", "belongs to no period"),
        ("2026-01-01", "fortnight", "--every must be"),
    ],
)
def test_backfill_refuses_before_it_evaluates_anything(
    timed_workspace, clock, tmp_path, first_time, every, cause
):
    clock.advance(days=60)
    cases = simulate_hourly_cases(31)
    cases.with_columns(cases["scored_at"].scatter(0, first_time)).write_csv(tmp_path / "past.csv")
    with pytest.raises(RefusedError, match=cause):
        list(backfill.backfill_from_table(timed_workspace, "icu", tmp_path / "past.csv", every, None, None))
    assert list_periods(timed_workspace) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[devices.icv]", "did you mean 'icu'"),
        ("[verify]\nschedule = '0 25 * * *'", "verify.schedule: is not a cron expression"),
        ("[verify]\nschedule = '0 0 0 * * *'", "five fields"),
        ("[verify]\ntimezone = 'Stockholm'", "not a time zone"),
        ("[devices.icu.folder]\npath = '.'", "dedicated to this device"),
        ("[devices.icu.folder]\npath = 'evidence/ab'", "dedicated to this device"),
        (SQL_SETTINGS.replace("AND scored_at < :end", ""), ":start and :end"),
        (SQL_SETTINGS.replace("SOURCE_URL", "UNSET"), "UNSET is empty or unset"),
        (SQL_SETTINGS.replace("SOURCE_URL", "BROKEN"), "a SQLAlchemy URL"),
        (SQL_SETTINGS.replace('{ env = "SOURCE_URL" }', '"postgresql://u:s3cret@db/x"'), "cannot be inline"),
        (SQL_SETTINGS.replace("SOURCE_URL", "postgresql://u:s3cret@db/x"), "url.env"),
        ("[receivers.a]\nurl = { env = 'BROKEN' }", "receivers.a: the URL must be"),
        ("[receivers.a]\nurl = { env = 'BROKEN' }\nevents = ['alarms']", "'alarm'"),
    ],
)
def test_settings_are_checked_at_start_without_disclosing_a_secret(timed_workspace, monkeypatch, text, cause):
    monkeypatch.setenv("BROKEN", "nosuch://user:s3cret@127.0.0.1:port")
    write_settings(timed_workspace, text)
    with pytest.raises(RefusedError, match=cause) as excinfo:
        create_daemon(timed_workspace)
    assert "s3cret" not in str(excinfo.value)


def test_the_example_settings_load_and_schedule_lists_the_next_runs(empty, tmp_path):
    for device in ("sepsis", "readmission"):
        register_device(empty, tmp_path, device)
    example = (get_packaged_directory("config") / "daemon.toml").read_text()
    write_settings(empty, example.replace("/srv/exports/readmission", "exports"))
    (empty.home / "exports").mkdir()
    urls = dict.fromkeys(("QUALITY_MAIL_URL", "ICU_TEAMS_URL"), "json://127.0.0.1/unused")
    process = run_command(empty.home, "schedule", "--json", env={"WAREHOUSE_URL": "sqlite://", **urls})
    runs = {run["job"]: run for run in json.loads(process.stdout)}
    assert runs.keys() == {"inbox", "folder/readmission", "verify", "checkpoint"} | {
        f"{job}/sepsis" for job in ("sql", "late-rows", "psur")
    }
    assert runs["sql/sepsis"]["what"] == "batch 2026-01-01/2026-01-31"
    assert runs["sql/sepsis"]["time"] == "2026-02-03T05:00:00Z"
