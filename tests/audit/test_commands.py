import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from governance.cli import main
from governance.errors import NotAllowedError
from governance.services.audit import Audit
from governance.services.context import WorkspaceContext
from tests.audit.helpers import append_entries, read_bodies, rewrite_log


@pytest.fixture
def run_cli(sqlite_log, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GOVERNANCE_HOME", str(sqlite_log.home))
    monkeypatch.chdir(tmp_path)

    def run_cli(command_line, *extra_arguments, code=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*command_line.split(), *map(str, extra_arguments)])
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == code, stderr
        return json.loads(stdout) if "--json" in command_line else stdout + stderr

    return run_cli


def test_list_returns_every_entry_and_accepts_common_filter_spellings(run_cli, sqlite_log):
    year = sqlite_log.clock().year + 1
    for day, decision in ((1, "REJECT"), (2, "CLINICAL REVIEW"), (3, "REJECT")):
        sqlite_log.clock = lambda day=day: datetime(year, 1, day, 12, tzinfo=UTC)
        append_entries(sqlite_log, decision=decision, version="v\x1b[2J")
    assert run_cli("audit list --json") == sqlite_log.find()
    for filters, seqs in {
        "--decision reject": [1, 3],
        "--decision Clinical-Review": [2],
        f"--since {year}-01-02 --until {year}-01-02": [2],
        f"--until {year}-01-02T13:00+02:00 --kind iteration": [1],
        "--after 1 --limit 1": [2],
        "--newest-first --limit 2": [3, 2],
        "--device none": [],
    }.items():
        assert [entry["seq"] for entry in run_cli(f"audit list --json {filters}")] == seqs
    assert "CLINICAL REVIEW" in run_cli("audit list") and "\x1b" not in run_cli("audit list") + run_cli(
        "audit show 1"
    )
    assert "must be one of" in run_cli("audit list --decision maybe", code=2)
    assert "2026-01-31" in run_cli("audit list --since yesterday", code=2)
    assert run_cli("audit show 2 --json") == sqlite_log.get(2)
    assert "the last is 3" in run_cli("audit show 4", code=2)


def test_a_truncated_log_fails_until_a_recovery_and_always_against_a_trusted_checkpoint(run_cli, sqlite_log):
    append_entries(sqlite_log, 3, state=None)
    Path("trusted").write_text(run_cli("audit checkpoint"))
    assert run_cli("audit verify --json --checkpoint trusted")["kept_size"] == 4
    rewrite_log(sqlite_log, read_bodies(sqlite_log)[:2])
    for command in ("audit verify", "audit checkpoint", "audit export", "backup copy"):
        assert "behind" in run_cli(command, code=1)
    run_cli("audit recover --reason", " ", code=2)
    run_cli("audit recover --reason", "the disk was lost")
    assert "Recovered   at entry 2" in run_cli("audit verify")
    run_cli("audit verify --checkpoint trusted", code=1)


def test_a_bundle_and_a_backup_need_no_workspace(run_cli, sqlite_log, monkeypatch):
    append_entries(sqlite_log, 2)
    run_cli("audit rotate-key --reason yearly")
    assert run_cli("audit export --json --out log.CSV")["form"] == "csv"
    assert "no device" in run_cli("audit export --device c", code=2)
    run_cli("audit export --device a")
    root = run_cli("backup copy --json")["root"]
    monkeypatch.delenv("GOVERNANCE_HOME")
    key = sqlite_log.get(0)["public_key"]
    assert run_cli("audit verify --json --bundle audit.bundle --public-key", key)["root"] == root
    assert run_cli("restore copy --home new --json")["root"] == root
    run_cli("audit verify --bundle log.CSV", code=1)


def test_only_an_admin_recovers_rotates_or_backs_up(sqlite_log):
    audit = Audit(
        WorkspaceContext(sqlite_log.home, log=sqlite_log).with_principal("reviewer", frozenset({"reviewer"}))
    )
    for operation in (audit.recover, audit.rotate_key, audit.backup):
        with pytest.raises(NotAllowedError):
            operation("why")
    assert audit.verify().size == 1
