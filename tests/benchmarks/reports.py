"""Reports as whole processes, on a simulated device with a year of daily batches."""

import resource
import sys
import time
from datetime import date, timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from governance import Workspace
from governance.filesystem import get_packaged_directory
from tests.helpers import run_command, simulate_candidate, simulate_cohort

FEATURES = [f"feature_{index}" for index in range(34)]
RUN_COUNT = 5


def simulate_cases(name, row_count, **options):
    rng = np.random.default_rng([*name.encode()])
    columns = {feature: pl.Series(rng.normal(size=row_count)) for feature in FEATURES}
    return simulate_cohort(name, rows=row_count, **options).with_columns(
        sex=rng.choice(["F", "M"], row_count), **columns
    )


def build_workspace(directory, day_count):
    """Record `day_count` daily batches, one week of them degraded, and a monthly candidate."""
    text = (
        (get_packaged_directory("config") / "policy.toml")
        .read_text()
        .replace('= "recorded"', '= "on_release"')
    )
    text = text.replace("numeric = []", f"numeric = {FEATURES}")
    (policy := directory / "policy.toml").write_text(
        text.replace("subgroups = []", "subgroups = ['site', 'sex']")
    )
    with Workspace.create(directory / "home") as workspace:
        workspace.register(policy, golden=simulate_cases("golden", 600))
        workspace.evaluate("my-model", candidate=simulate_candidate(), version="v0")
        for index in range(day_count):
            day = date(2026, 1, 1) + timedelta(index)
            sensitivity = 0.6 if 200 <= index < 207 else 0.8 + 0.03 * np.sin(index)
            candidate_options = (
                {"candidate": simulate_candidate(seed=index + 1), "version": f"v{day:%y.%m}"}
                if day.day == 1
                else {}
            )
            batch = simulate_cases(str(day), 600, sensitivity=sensitivity)
            workspace.evaluate("my-model", batch=batch, period=f"{day}/{day}", **candidate_options)
    return directory / "home"


def time_report(home, *arguments):
    def read_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = time.perf_counter()
    cpu_start = read_cpu_seconds()
    result = run_command(home, "report", *arguments)
    assert result.returncode == 0, result.stderr
    return time.perf_counter() - start, read_cpu_seconds() - cpu_start


def main(day_count=365):
    with TemporaryDirectory() as directory:
        home = build_workspace(Path(directory), day_count)
        print(
            f"| Report, from a log of {day_count} daily batches | Seconds | CPU seconds | MB |\n"
            "|---|---|---|---|"
        )
        for title, file, *arguments in (
            ("Decision record, candidate and batch", "out.pdf", "decision", "--iteration", 32),
            ("Decision record, batch alone", "out.pdf", "decision", "--iteration", 2),
            ("Decision record as HTML", "out.html", "decision", "--iteration", 32),
            ("PSUR", "out.pdf", "psur", "--period", "2026-01-01/2026-12-31"),
            ("PCCP", "out.pdf", "pccp"),
        ):
            output_path = Path(directory) / file
            runs = [time_report(home, *arguments, "my-model", "--out", output_path) for _ in range(RUN_COUNT)]
            wall_seconds, cpu_seconds = map(median, zip(*runs, strict=True))
            print(
                f"| {title} | {wall_seconds:.2f} | {cpu_seconds:.2f} "
                f"| {output_path.stat().st_size / 1e6:.2f} |"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
