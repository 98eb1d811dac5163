"""The daemon process processing a full inbox: its throughput and memory use over time.

python -m tests.benchmarks.daemon [--submissions N] [--devices N] [--rows N] [--features N]
                                  [--daemons N] [--format parquet|csv]

Without --format it runs both. The defaults need 7 GB of disk. Linux only.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from governance import Workspace
from tests.benchmarks.timing import print_header, print_row
from tests.daemon.helpers import DaemonProcess, write_submission
from tests.helpers import FEATURES, simulate_cohort, write_policy

FORMATS = {"parquet": "Parquet", "csv": "CSV"}


def simulate_cases(name, row_count, features):
    rng = np.random.default_rng(list(name.encode()))
    return simulate_cohort(name, rows=row_count).with_columns(
        pl.Series(feature, rng.normal(size=row_count)) for feature in features
    )


def fill_inbox(workspace, directory, options, file_format):
    extra_features = [f"feature_{index}" for index in range(options.features - len(FEATURES))]
    policy = write_policy(directory)
    text = policy.read_text().replace(
        "numeric = [", f"numeric = [{''.join(f'{feature!r}, ' for feature in extra_features)}"
    )
    for device in range(options.devices):
        policy.write_text(text.replace('id = "icu"', f'id = "device-{device}"'))
        workspace.register(
            policy, golden=simulate_cases(f"golden-{device}", options.rows, extra_features), in_use="v0"
        )
    for index in range(options.submissions):
        period, device = divmod(index, options.devices)
        day = date(2025, 1, 1) + timedelta(period)
        name = f"batch.{file_format}"
        submission_directory = write_submission(
            workspace, f"{index:06}", f"device-{device}", batch=name, period=f"{day}/{day}"
        )
        getattr(simulate_cases(f"batch-{index}", options.rows, extra_features), f"write_{file_format}")(
            submission_directory / name
        )
    os.sync()


def read_resource_usage(daemons):
    """Return the total CPU seconds and resident megabytes of `daemons` and their worker processes."""
    daemon_pids = {daemon.popen.pid for daemon in daemons}
    ticks = 0
    pages = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stat = path.read_text().rpartition(")")[2].split()
            if daemon_pids & {int(path.parent.name), int(stat[1])}:
                ticks = ticks + sum(map(int, stat[11:15]))
                pages = pages + int(stat[21])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def main():
    parser = argparse.ArgumentParser()
    for name, default in {
        "submissions": 2000,
        "devices": 100,
        "rows": 5000,
        "features": 34,
        "daemons": 1,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--format", choices=FORMATS)
    options = parser.parse_args()
    for file_format in [options.format] if options.format else FORMATS:
        measure_throughput(options, file_format)


def measure_throughput(options, file_format):
    with tempfile.TemporaryDirectory() as directory, Workspace.create(Path(directory, "home")) as workspace:
        fill_inbox(workspace, Path(directory), options, file_format)
        samples = [(0, 0.0, 0.0, 0.0)]
        start = time.perf_counter()
        daemons = [
            DaemonProcess(workspace.home, Path(directory, f"{index}.log")) for index in range(options.daemons)
        ]
        try:
            for stage in range(1, 6):
                while (
                    processed_count := workspace.log.count(kind="iteration")
                ) < options.submissions * stage // 5:
                    for daemon in daemons:
                        has_stopped = daemon.popen.poll() is not None or (workspace.home / "refused").exists()
                        assert not has_stopped and b'"failed"' not in daemon.output.read_bytes(), (
                            daemon.output.read_text()
                        )
                    time.sleep(0.2)
                samples.append((processed_count, time.perf_counter() - start, *read_resource_usage(daemons)))
        finally:
            for daemon in daemons:
                daemon.stop()

    shape = f"{options.rows:,} rows by {options.features} features in {FORMATS[file_format]}"
    print(f"\n{shape}; devices: {options.devices}; daemons: {options.daemons}\n")
    print_header("Submissions", "A second", "Processor ms each", "Memory at the end, MB")
    for first, last in [*pairwise(samples), (samples[0], samples[-1])]:
        if count := last[0] - first[0]:
            rate = count / (last[1] - first[1])
            cpu_ms = 1000 * (last[2] - first[2]) / count
            print_row(f"{first[0] + 1:,} to {last[0]:,}", f"{rate:.1f}", f"{cpu_ms:.0f}", f"{last[3]:.0f}")


if __name__ == "__main__":
    main()
