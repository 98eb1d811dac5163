"""Wall-clock time and peak memory of whole processes."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
GOVERNANCE = [str(Path(sys.executable).with_name("governance"))]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure_process(command, home=None, exit_codes=(0, 3, 4, 5, 6), cwd=None):
    """Return the cost of `command` in the workspace `home`. Exit unless it returns one of `exit_codes`."""
    compileall.compile_dir(ROOT / "governance", quiet=1)
    environment = os.environ | ({"GOVERNANCE_HOME": str(home)} if home else {})
    # A child's peak memory starts from its parent's, so a minimal launcher process spawns it.
    launcher_code = (
        "import os,sys,time;t=time.perf_counter();p=os.spawnv(os.P_NOWAIT,sys.argv[1],sys.argv[1:])"
    )
    launcher_code += (
        ";_,s,u=os.wait4(p,0);print();print(os.waitstatus_to_exitcode(s),time.perf_counter()-t,u.ru_maxrss)"
    )
    result = subprocess.run(
        [sys.executable, "-S", "-c", launcher_code, *map(str, command)],
        env=environment,
        capture_output=True,
        text=True,
        cwd=cwd,
    )
    exit_code, seconds, kilobytes = result.stdout.splitlines()[-1].split()
    if int(exit_code) not in exit_codes:
        sys.exit(f"{command} exited {exit_code}:\n{result.stderr}")
    return Cost(float(seconds), int(kilobytes) / 1024)


def compute_median_costs(jobs, run_count):
    """Run `jobs` interleaved, so that background load affects all equally, and return each one's median."""
    rounds = [[job() for job in jobs.values()] for _ in range(run_count)]
    costs_by_job = zip(*rounds, strict=True)
    return {
        name: Cost(*map(statistics.median, zip(*costs, strict=True)))
        for name, costs in zip(jobs, costs_by_job, strict=True)
    }


def copy_workspace(workspace):
    """Copy `workspace`, since a repeated submission only returns its entry. Evidence is hard-linked."""
    copy_path = workspace.with_name("copy")
    shutil.rmtree(copy_path, ignore_errors=True)
    shutil.copytree(
        workspace,
        copy_path,
        copy_function=lambda source, target: (os.link if "evidence" in source else shutil.copy2)(
            source, target
        ),
    )
    os.sync()
    time.sleep(0.2)
    return copy_path


def print_header(*columns):
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
