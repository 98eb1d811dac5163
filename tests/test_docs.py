"""The manual's examples run, and it names nothing that does not exist."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from pydantic import BaseModel
from typer.main import get_command

from governance import Workspace
from governance.cli.app import app
from governance.policy.schema import Policy
from governance.toml_files import parse_toml
from tests.helpers import simulate_cohort, write_policy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GLOBAL_OPTIONS = {"--home", "--json", "--user", "--help"}


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def iter_commands(command=None, path=()):
    command = command or get_command(app)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_commands(subcommand, (*path, name))
    if not hasattr(command, "commands"):
        yield " ".join(path), command


def list_options(command):
    return {
        parameter.secondary_opts[0] if parameter.secondary_opts else parameter.opts[0]
        for parameter in command.params
        if parameter.param_type_name == "option"
    }


@pytest.fixture
def directory(tmp_path):
    """A newcomer's directory, with the simulated files that the examples name."""
    simulate_cohort("golden").write_csv(tmp_path / "golden.csv")
    simulate_cohort("golden", seed=1).select("id", "score").write_csv(tmp_path / "candidate.csv")
    simulate_cohort("jan").write_csv(tmp_path / "batch.csv")
    simulate_cohort("jan").drop("label").write_csv(tmp_path / "unlabelled.csv")
    simulate_cohort("jan").select("id", "label").write_csv(tmp_path / "outcomes.csv")
    policy = write_policy(tmp_path, deployment="recorded").read_text()
    for file, device in (("policy.toml", "my-model"), ("vendor.toml", "vendor")):
        (tmp_path / file).write_text(policy.replace('"icu"', f'"{device}"'))
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "deploy.sh").symlink_to(shutil.which("true"))
    return tmp_path


def run_in_directory(directory, *command, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GOVERNANCE_")}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(directory)}
    process = subprocess.run(
        command, cwd=directory, env=environment | variables, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_readme_gets_a_newcomer_from_two_files_to_a_pdf(directory):
    (script,) = find_code_blocks("README.md", "sh")
    output = run_in_directory(directory, "bash", "-ec", script, EDITOR="sed -i.bak s/#.CONFIRM.*//")
    assert "APPROVE: my-model v1" in output and "CLEAR: my-model v1" in output
    assert (directory / "decision.pdf").read_bytes().startswith(b"%PDF")


def test_the_shell_recipes_run(directory):
    Workspace.create(directory / "home").register(directory / "policy.toml", golden=directory / "golden.csv")
    script = "\n".join(find_code_blocks("docs/recipes.md", "sh"))
    output = run_in_directory(directory, "bash", "-ec", script, GOVERNANCE_HOME="home", GIT_COMMIT="4f2a9c1")
    for expected_output in (
        "4f2a9c1 has been live",
        "UNDETERMINED, so far",
        "CLEAR: vendor 4.2",
        "no difference",
    ):
        assert expected_output in output


@pytest.mark.parametrize(
    ("page", "expected_output"), [("python", "APPROVE"), ("recipes", "v3 APPROVE CLEAR"), ("methods", "")]
)
def test_the_python_examples_run(directory, page, expected_output):
    assert expected_output in run_in_directory(
        directory, sys.executable, "-c", "\n".join(find_code_blocks(f"docs/{page}.md", "python"))
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_line_shown_is_accepted(page):
    commands_by_name = dict(iter_commands())
    for block in find_code_blocks(page, "(?:sh|console)"):
        for line in re.findall(r"(?m)(?:^|[ (])governance ([a-z].*)", block.replace("\\\n", " ")):
            words = shlex.split(re.split(r" [>|&#]", line)[0])
            name = next(name for name in (" ".join(words[:2]), words[0]) if name in commands_by_name)
            used = {word for word in words if word.startswith("--")}
            assert used <= list_options(commands_by_name[name]) | GLOBAL_OPTIONS, line


def test_the_reference_has_every_command_with_exactly_its_options():
    usages = re.findall(
        r"`([a-z][^`]*)`", "\n".join(re.findall(r"(?m)^\| `.*?` \|", (ROOT / "docs/commands.md").read_text()))
    )
    documented = {
        re.match(r"[a-z-]+( [a-z][a-z-]+)?", usage)[0]: set(re.findall(r"--[a-z-]+", usage))
        for usage in usages
    }
    assert documented == {name: list_options(command) for name, command in iter_commands()}


def test_the_manual_has_every_policy_key_and_its_examples_are_valid():
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("policy", "files", "methods"))
    tables = [field.annotation for field in Policy.model_fields.values()]
    for table in (model for model in tables if isinstance(model, type) and issubclass(model, BaseModel)):
        assert [key for key in table.model_fields if f"`{key}`" not in manual] == []
    (example,) = find_code_blocks("docs/policy.md", "toml")
    assert parse_toml(example, Policy, "policy.md").device.id == "sepsis"
    for part in (*find_code_blocks("docs/files.md", "toml"), *find_code_blocks("docs/methods.md", "toml")):
        Policy.model_validate(tomllib.loads(example) | tomllib.loads(part))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_named_tests_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
    for name in re.findall(r"`(test_\w+)`", text):
        assert any(f"def {name}(" in file.read_text() for file in (ROOT / "tests").rglob("test_*.py")), name
