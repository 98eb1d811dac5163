"""Directories of parts and URIs, through each interface that can reach them."""

import gzip
import json
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import obstore
import pytest

from governance import GovernanceError, RefusedError
from governance.daemon import inbox
from governance.daemon.sources import directory as directory_source
from governance.evidence import sources
from tests.daemon.helpers import create_daemon, list_periods, write_settings, write_submission
from tests.helpers import run_command, run_json_command, simulate_cohort
from tests.seaweedfs import ACCESS_KEY

DAY = "2026-01-01/2026-01-01"


@pytest.fixture(autouse=True)
def clock_after_periods(clock):
    clock.advance(days=10)


@pytest.fixture
def advance_drop_time(monkeypatch):
    offsets = []
    monkeypatch.setattr(directory_source, "time", SimpleNamespace(time=lambda: time.time() + sum(offsets)))
    return offsets.append


def write_parts(directory, cases):
    cases.write_parquet(directory, partition_by="site", mkdir=True)
    (directory / "_SUCCESS").touch()
    return directory


def upload_directory(store, directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        store.put(str(path.relative_to(directory.parent)), path)


def list_keys(store):
    return sorted(item["path"] for item in store.list().collect())


def dump_log(workspace):
    return json.dumps(workspace.log.find())


def test_a_directory_in_the_inbox_is_stored_and_its_parts_are_deleted(timed_workspace):
    submission = write_submission(timed_workspace, "a", batch="export", period=DAY)
    write_parts(submission / "export", simulate_cohort("a"))
    assert [result.outcome for result in inbox.drain(timed_workspace)] == ["accepted"]
    (entry,) = [entry for entry in timed_workspace.log.find(kind="iteration") if "batch" in entry]
    assert (entry["batch"]["summary"]["rows"], entry["batch"]["reading"]["parts"]) == (600, 2)
    assert [path.name for path in (timed_workspace.home / "accepted/a").iterdir()] == ["submission.toml"]


def test_the_inbox_reads_nothing_outside_the_submission(timed_workspace, tmp_path, s3_store, s3_uri):
    external_directory = write_parts(tmp_path / "outside", simulate_cohort("a"))
    upload_directory(s3_store, external_directory)
    presigned_url = obstore.sign(s3_store, "GET", "outside/_SUCCESS", timedelta(minutes=5))
    for index, name in enumerate([f"{s3_uri}/outside", presigned_url[:250], str(external_directory), "."]):
        write_submission(timed_workspace, f"{index}", batch=name, period=DAY)
    (write_submission(timed_workspace, "link", batch="export", period=DAY) / "export").symlink_to(
        external_directory
    )
    (nested := write_submission(timed_workspace, "nested", batch="export", period=DAY) / "export").mkdir()
    (nested / "site=north").symlink_to(external_directory / "site=north")
    assert [result.outcome for result in inbox.drain(timed_workspace)] == ["refused"] * 6
    assert ACCESS_KEY not in dump_log(timed_workspace)


def test_a_dropped_directory_is_processed_once_it_has_a_success_marker(
    timed_workspace, tmp_path, advance_drop_time
):
    export = write_parts(tmp_path / "drop/day=2026-01-01", simulate_cohort("a"))
    (export / "_SUCCESS").unlink()
    write_settings(timed_workspace, f'[devices.icu.folder]\npath = "{export.parent}"\nevery = "day"')
    advance_drop_time(61)
    assert (daemon := create_daemon(timed_workspace)).run_once() == []
    (export / "_SUCCESS").touch()
    assert [result.outcome for result in daemon.run_once()] == ["accepted"]
    assert list_periods(timed_workspace) == [DAY]
    assert not [*export.parent.iterdir(), *timed_workspace.home.glob("accepted/*")]


def test_a_directory_is_the_same_evidence_on_disk_and_in_a_bucket(icu, tmp_path, s3_store, s3_uri):
    upload_directory(s3_store, directory := write_parts(tmp_path / "export", simulate_cohort("a")))
    first = icu.evaluate("icu", batch=directory, period=DAY)
    exit_code, second = run_json_command(
        icu.home, "evaluate", "icu", "--batch", f"{s3_uri}/export/", "--period", DAY
    )
    assert (exit_code, second["seq"]) == (0, first.seq)


def test_objects_and_presigned_urls_are_stored_byte_for_byte(icu, s3_store, s3_uri):
    content = gzip.compress(simulate_cohort("a").drop("label").write_csv().encode())
    s3_store.put("scores #1.csv.gz", content)
    s3_store.put("labels.csv", simulate_cohort("a").select("id", "label").write_csv().encode())
    entry = icu.evaluate("icu", batch=f"{s3_uri}/scores #1.csv.gz", period=DAY)
    assert icu.store.get_path(entry.evidence["batch"].sha256).read_bytes() == content
    presigned_url = obstore.sign(s3_store, "GET", "labels.csv", timedelta(minutes=5))
    exit_code, labelled = run_json_command(icu.home, "labels", "icu", presigned_url)
    assert (exit_code, labelled["labels"]["matched"]) == (0, 600)
    assert run_command(icu.home, "policy", "draft", f"{s3_uri}/scores #1.csv.gz").returncode == 0
    assert ACCESS_KEY not in dump_log(icu)


def test_credentials_in_a_uri_reach_neither_the_log_nor_the_error(icu, s3_store, s3_uri, s3_environment):
    endpoint = s3_environment["AWS_ENDPOINT_URL"]
    for uri in (
        s3_uri.replace("//", "//key:s3c/ret@") + "/a.csv",
        "s3://key:a/s3cret@exports",
        f"{s3_uri}/a.csv?secret_access_key=s3cret",
        endpoint.replace("//", "//key:s3cret@") + "/exports/a.csv",
        f"{endpoint}/exports/a.csv?X-Amz-Signature=a/s3cret",
    ):
        for arguments in ({"batch": uri}, {"figures": uri}):
            with pytest.raises(GovernanceError) as excinfo:
                icu.evaluate("icu", period=DAY, **arguments)
            assert "s3c" not in str(excinfo.value)
    with pytest.raises(RefusedError, match="cannot be read"):
        icu.evaluate("icu", batch=Path(uri), period=DAY)
    assert icu.log.count(kind="refusal") and "s3c" not in dump_log(icu)


def test_a_uri_that_cannot_be_read_names_the_cause(icu, s3_store, s3_uri, monkeypatch):
    s3_store.put("a.csv", simulate_cohort("a").write_csv().encode())
    monkeypatch.setattr(sources, "MAX_TEXT_BYTES", 1000)
    for uri, cause in (
        (f"{s3_uri}/a", "does not exist"),
        (f"{s3_uri}/a.csv", "limit is 1,000"),
        ("ftp://127.0.0.1/a", "scheme"),
    ):
        with pytest.raises(RefusedError, match=cause):
            icu.evaluate("icu", batch=uri, period=DAY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy-key")
    with pytest.raises(GovernanceError, match="access was denied"):
        icu.evaluate("icu", batch=f"{s3_uri}/a.csv", period=DAY)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(RefusedError, match=r"pip install 'governance\[remote\]'"):
        icu.evaluate("icu", batch=f"{s3_uri}/a.csv", period=DAY)


def test_a_bucket_is_a_drop_location(timed_workspace, tmp_path, s3_store, s3_uri, advance_drop_time):
    write_settings(
        timed_workspace, f'[devices.icu.folder]\npath = "{s3_uri}"\nlabels = "outcomes*"\nevery = "day"'
    )
    objects = {
        "outcomes.csv": simulate_cohort("a").select("id", "label"),
        "scores-20260101.csv": simulate_cohort("a").drop("label"),
        "scores-20260102.csv": simulate_cohort("b").drop("score"),
        "scores-20260104/part-0.csv": simulate_cohort("d"),
    }
    for key, cases in objects.items():
        s3_store.put(key, cases.write_csv().encode())
    upload_directory(s3_store, write_parts(tmp_path / "scores-20260103", simulate_cohort("c")))
    assert (daemon := create_daemon(timed_workspace)).run_once() == []
    exit_code, schedule = run_json_command(timed_workspace.home, "schedule")
    assert (exit_code, [job["due"] for job in schedule if job["job"] == "folder/icu"]) == (0, [4])

    advance_drop_time(62)
    assert [result.outcome for result in daemon.run_once()] == ["accepted", "refused", "accepted", "accepted"]
    assert list_periods(timed_workspace) == [DAY, "2026-01-03/2026-01-03"]
    assert timed_workspace.log.count(kind="labels") == 1
    refused_key, reason_key, unfinished_key = list_keys(s3_store)
    assert (refused_key.split("/")[::2], unfinished_key) == (
        ["refused", "scores-20260102.csv"],
        "scores-20260104/part-0.csv",
    )
    assert b"column 'score'" in bytes(s3_store.get(reason_key).bytes())
    advance_drop_time(62)
    assert daemon.run_once() == [] and not daemon.runner.errors
