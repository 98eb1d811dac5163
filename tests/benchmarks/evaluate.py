"""`governance evaluate` against Evidently, NannyML and a plain scikit-learn script, as whole processes.

The generator and the peers' scripts are in ../shared/bench. Each peer is installed once, in --peers.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.timing import (
    GOVERNANCE,
    SHARED,
    compute_median_costs,
    copy_workspace,
    measure_process,
    print_header,
    print_row,
)

PEERS = {
    "evidently": ["evidently==0.7.23", "pandas<3", "pyarrow"],
    "nannyml": ["nannyml==0.13.1", "statsmodels", "pyarrow"],
}


def install_peer(directory, name, base_python):
    python = directory / name / "bin/python"
    marker_path = directory / name / "installed"
    if not marker_path.exists():
        subprocess.run([base_python, "-m", "venv", "--clear", directory / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[name]], check=True)
        marker_path.touch()
    return python


def compare_tools(directory, row_count, pythons, run_count, seed):
    subprocess.run(
        [sys.executable, SHARED / "bench/generate.py", str(row_count), directory, str(seed)], check=True
    )
    golden = directory / "golden.parquet"
    batch = directory / "batch.parquet"
    home = directory / "home"
    measure_process([*GOVERNANCE, "init"], home)
    measure_process([*GOVERNANCE, "register", directory / "policy.toml", "--golden", golden], home)
    measure_process(
        [*GOVERNANCE, "evaluate", "bench", "--candidate", golden, "--version", "v0"], home, exit_codes=[0]
    )
    governance_command = [
        *GOVERNANCE,
        "evaluate",
        "bench",
        "--candidate",
        directory / "candidate.parquet",
        "--batch",
        batch,
    ]
    jobs = {"governance": lambda: measure_process(governance_command, copy_workspace(home), exit_codes=[0])}
    for name, python in pythons.items():
        command = [python, SHARED / f"bench/peer_{name}.py", golden, batch]
        jobs[name] = lambda command=command: measure_process(command, exit_codes=[0])
    costs = compute_median_costs(jobs, run_count)
    for name, (seconds, megabytes) in costs.items():
        print_row(
            f"{row_count:,}",
            name,
            f"{seconds:.2f}",
            f"{megabytes:,.0f}",
            f"{seconds / costs['governance'].seconds:.1f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[10_000, 1_000_000])
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/governance-peers")
    parser.add_argument("--python", default="python3.12", help="for the peers: NannyML runs on none newer")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=7)
    options = parser.parse_args()
    if not SHARED.is_dir():
        sys.exit(f"{SHARED} is absent")
    pythons = {"plain": sys.executable} | {
        name: install_peer(options.peers, name, options.python) for name in PEERS
    }
    print_header("Rows", "Tool", "Seconds", "Peak MB", "Times as long")
    for row_count in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            compare_tools(Path(directory), row_count, pythons, options.runs, options.seed)


if __name__ == "__main__":
    main()
