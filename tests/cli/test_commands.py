"""End-to-end tests of the command line."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

from governance.cli import main
from tests.helpers import (
    PASSWORD,
    run_command,
    run_json_command,
    simulate_candidate,
    simulate_cohort,
    write_policy,
)

SIGNATURE_OPTIONS = ("--user", "reviewer", "--reason", "Checked.")


@pytest.fixture
def cli(reviewed, tmp_path, monkeypatch, capsys):
    """A function that runs a command in this process, for speed, and returns its exit code and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GOVERNANCE_HOME", str(reviewed.home))
    monkeypatch.setenv("GOVERNANCE_PASSWORD", PASSWORD)
    monkeypatch.setenv("GOVERNANCE_NEW_PASSWORD", PASSWORD)

    def run_main(command_line, *extra_arguments):
        with pytest.raises(SystemExit) as excinfo:
            main([*command_line.split(), *map(str, extra_arguments)])
        stdout, stderr = capsys.readouterr()
        return excinfo.value.code, json.loads(stdout) if "--json" in command_line else stdout + stderr

    return run_main


def test_only_init_creates_a_workspace(tmp_path):
    process = run_command(tmp_path / "mistyped", "evaluate", "icu", "--batch", __file__)
    assert (process.returncode, "governance init" in process.stderr) == (1, True)
    assert not (tmp_path / "mistyped").exists()
    assert "GOVERNANCE_HOME" in run_command(None, "status").stderr
    assert run_command(None, "--home", tmp_path / "new", "init").returncode == 0
    assert run_json_command(None, "status", "--home", tmp_path / "new") == (0, [])
    assert run_command(tmp_path / "new", "init").returncode == 2


def test_bad_input_exits_2_with_file_column_row_and_cause(icu, tmp_path):
    file = tmp_path / "scores.csv"
    file.write_text(simulate_candidate().write_csv().replace("golden-2,0", "golden-2,high0"))
    process = run_command(icu.home, "evaluate", "icu", "--candidate", file, "--json")
    assert process.returncode == 2
    assert "scores.csv, column 'score', row 4: the value is not a number" in process.stderr
    assert list(json.loads(process.stdout)) == ["error"]
    assert icu.status("icu").iterations == 1


def test_evaluate_prints_the_decision_first_and_a_retry_exits_with_the_current_gate_result(cli):
    simulate_candidate(0.7).write_csv("held.csv")
    evaluate_command = "evaluate icu --candidate held.csv --version v1"
    exit_code, text = cli(evaluate_command)
    assert (exit_code, text.splitlines()[0]) == (3, "CLINICAL REVIEW: icu v1")
    assert "is −0.100" in text.splitlines()[1]
    assert "v1 is held for clinical review" in cli("status")[1]

    assert "regression fired" in cli("review accept icu v1", *SIGNATURE_OPTIONS)[1]
    assert (cli(evaluate_command)[0], cli("gate icu v1")[0], cli("gate icu v0")[0]) == (0, 0, 4)
    assert cli("rollback icu v0", *SIGNATURE_OPTIONS)[0] == 0
    exit_code, entry = cli(f"{evaluate_command} --json")
    assert (exit_code, entry["iteration"], entry["decision"]) == (4, 1, "CLINICAL REVIEW")
    assert "Released: v0" in cli("status icu --at 2100-01-01")[1]


def test_an_alarm_and_its_capa_can_be_signed_and_closed(cli):
    simulate_cohort("jan", sensitivity=0.5, shift=1).write_csv("jan.csv")
    simulate_candidate(seed=1).write_csv("v1.csv")
    assert cli("evaluate icu --batch jan.csv")[0] == 5
    assert cli("evaluate icu --candidate v1.csv --version v1")[1].startswith("CONDITIONAL APPROVAL")
    assert cli("acknowledge icu --reason Seen")[0] == 2
    for command_line in (
        "suspend icu",
        "acknowledge icu",
        "capa update icu --cause a --action b --owner c --due 2100-01-31 --reportability d --effectiveness e",
    ):
        assert cli(command_line, *SIGNATURE_OPTIONS)[0] == 0
    assert "due 2100-01-31" in cli("capa show icu")[1]
    for command_line in ("capa close icu", "conditions close icu v1", "resume icu"):
        assert cli(command_line, *SIGNATURE_OPTIONS)[0] == 0
    assert cli("status icu --json")[1]["waiting"] == []
    assert "0.500 (0.431 to 0.569)" in cli("audit history icu field.sensitivity")[1]


def test_a_policy_change_prints_its_diff_and_is_pending_until_approved(cli, tmp_path):
    policy = write_policy(tmp_path, floor=0.85)
    assert "APPROVE becomes REJECT" in cli("policy backtest", policy)[1]
    assert "NOT in force" in cli("register", policy, "--reason", "Stricter.")[1]
    assert '# +when = "candidate.sensitivity < 0.85"' in cli("policy show icu")[1]
    assert cli("policy approve icu", *SIGNATURE_OPTIONS)[0] == 0
    assert cli("policy show icu --json")[1]["pending"] is None


def test_a_token_records_its_account_as_the_actor(cli, monkeypatch):
    assert cli("account add pipeline --role submitter")[0] == 2
    assert cli("account add pipeline --role submitter --user reviewer")[0] == 0
    monkeypatch.setenv(
        "GOVERNANCE_TOKEN", cli("token create pipeline --role submitter --user reviewer")[1].strip()
    )
    simulate_cohort("jan").write_csv("jan.csv")
    assert cli("evaluate icu --batch jan.csv --json")[1]["actor"] == {
        "name": "pipeline",
        "authenticated": True,
    }
    assert cli("account disable pipeline --user reviewer")[0] == 0
    assert cli("status")[0] == 2


def test_compare_prints_a_table_and_writes_a_report(cli, tmp_path):
    simulate_candidate(0.9).write_csv("forest.csv")
    exit_code, text = cli("compare icu forest.csv --threshold forest=0.5 --out comparison.html")
    assert (exit_code, "Minus v0 (released)" in text, "0.100 (" in text) == (0, True, True)
    assert "forest" in (tmp_path / "comparison.html").read_text()


def test_control_characters_in_user_text_are_escaped(cli, tmp_path):
    policy = tmp_path / "other.toml"
    policy.write_text(
        write_policy(tmp_path).read_text().replace('"icu"', '"b"').replace("Simulated", "\\u001b[2J[red]")
    )
    cli("register", policy)
    assert "\\u001b[2J[red] ICU model" in cli("status b")[1]


def test_recording_is_the_last_progress_step(icu):
    steps = []
    icu.progress = steps.append
    icu.evaluate("icu", batch=simulate_cohort("jan"))
    assert (steps.count("Reading the batch"), steps[-1]) == (1, "Recording")


def test_progress_is_shown_on_a_terminal_but_not_in_the_json(icu, tmp_path):
    simulate_cohort("jan").write_csv(tmp_path / "jan.csv")
    controller_fd, terminal_fd = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "governance",
        "evaluate",
        "icu",
        "--batch",
        tmp_path / "jan.csv",
        "--json",
    ]
    environment = os.environ | {"GOVERNANCE_HOME": str(icu.home), "TERM": "xterm"}
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=terminal_fd, check=True)
    assert json.loads(process.stdout)["alarm"] == "CLEAR"
    # One read returns at most 4 KB, which the spinner exceeds on a busy machine.
    terminal_output = b""
    poller = select.poll()
    poller.register(controller_fd, select.POLLIN)
    while poller.poll(200):
        terminal_output += os.read(controller_fd, 65536)
    assert b"Recording" in terminal_output
    os.close(controller_fd)
    os.close(terminal_fd)


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], ["sqlalchemy", "numpy", "rich"]),
        (["status"], ["numpy", "polars", "sqlmodel"]),
        (["audit", "list"], ["numpy", "polars", "sqlmodel"]),
        (["evaluate", "icu", "--batch", "jan.parquet"], ["scipy", "sqlmodel", "weasyprint", "jinja2"]),
    ],
)
def test_commands_import_only_what_they_use(icu, tmp_path, arguments, forbidden_modules):
    simulate_cohort("jan").write_parquet(tmp_path / "jan.parquet")
    process = run_command(icu.home, *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert (process.returncode, "typer" in imported, imported & set(forbidden_modules)) == (0, True, set())
