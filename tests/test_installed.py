"""The product as others get it: built, and run outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pypdf import PdfReader

from governance import Workspace

ROOT = Path(__file__).parents[1]


def install_package(source, target):
    """Only the product itself: its dependencies are the pinned ones of this environment."""
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)


def run_installed(target, directory, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(target), **variables}
    run = [sys.executable, *arguments]
    return subprocess.run(
        run, cwd=directory, env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_the_demo_runs_twice_from_a_wheel_and_touches_no_real_workspace(tmp_path, empty):
    # By way of the source distribution, so that this is checked too.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    install_package(next((tmp_path / "dist").glob("*.whl")), site := tmp_path / "site")
    script = "from governance.filesystem import get_packaged_directory as get; print(get('templates'))"
    assert run_installed(site, tmp_path, "-c", script).strip() == str(site / "governance/_data/templates")

    real_settings = {"GOVERNANCE_HOME": str(empty.home), "GOVERNANCE_DATABASE_URL": "not a database"}
    real_settings["GOVERNANCE_SIGNING_KEY"] = str(tmp_path / "real.key")
    assert "serve --home reports/demo/workspace" in run_installed(
        site, tmp_path, "-m", "governance", "demo", **real_settings
    )
    result = json.loads(run_installed(site, tmp_path, "-m", "governance", "demo", "--json", **real_settings))
    assert (empty.log.size, (tmp_path / "real.key").exists()) == (1, False)

    decisions = {entry["decision"] for entry in result["simulated"]}
    assert decisions == {None, "APPROVE", "CONDITIONAL APPROVAL", "CLINICAL REVIEW", "REJECT"}
    assert [entry["alarm"] for entry in result["simulated"]].count("ALARM") == 1
    assert [row["mlcps"] for row in result["published"]] == pytest.approx(
        [row["published_mlcps"] for row in result["published"]], abs=0.001
    )
    for file in result["reports"]:
        assert "Simulated" in PdfReader(tmp_path / file).pages[0].extract_text()
    with Workspace(tmp_path / result["workspace"]) as demo:
        assert demo.log.count(kind=("decline", "capa_closure")) == 2
        assert demo.replay("icu-sepsis").differences == []


def test_an_install_from_a_git_url_has_its_templates_and_config(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    install_package(f"git+{ROOT.as_uri()}", site := tmp_path / "site")
    result = json.loads(run_installed(site, tmp_path, "-m", "governance", "demo", "--json"))
    assert (site / "governance/_data/config/policy.toml").exists()
    assert [(tmp_path / file).stat().st_size > 0 for file in result["reports"]] == [True] * 3
