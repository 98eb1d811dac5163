"""Response times of the console's pages on a long log: idle, during a large evaluation, and during a PSUR.

python -m tests.benchmarks.console [--entries N] [--devices N] [--rows N] [--rounds N]

The log holds copies of a simulated device's real entries, about 25 KB each.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import httpx
import numpy as np

from governance import Workspace
from governance.web.auth import SESSION_COOKIE
from tests.benchmarks.audit import fill_log
from tests.helpers import simulate_cohort
from tests.web.helpers import build_fleet, extract_hidden_fields, format_month_period, run_server

PAGES = {
    "Fleet": "/",
    "Work queue": "/queue",
    "Device": "/devices/{device}",
    "Figures": "/devices/{device}/figures",
    "Subgroups": "/devices/{device}/subgroups",
    "Drift": "/devices/{device}/drift",
    "Policy": "/devices/{device}/policy",
    "Iteration": "/devices/{device}/iterations/{iteration}",
    "Review": "/devices/icu/sign/review?version=v2",
    "Audit log": "/audit",
    "Audit log, filtered": "/audit?device={device}&alarm=alarm",
    "Audit entry": "/audit/{seq}",
    "Reports": "/reports",
}


def time_request(send_request, *arguments, **options):
    start = time.perf_counter()
    response = send_request(*arguments, **options)
    assert response.status_code in (200, 303), response.text
    return time.perf_counter() - start


def time_pages(client, options, should_stop):
    """Return each page's milliseconds for random devices and entries, until `should_stop(round_count)`."""
    rng = np.random.default_rng()
    times = {name: [] for name in PAGES}
    while True:
        for name, path in PAGES.items():
            limits = options.devices, options.entries // options.devices, options.entries
            # A filler's first iteration has no registration before it, as a real one would.
            device, iteration, seq = rng.integers((0, 1, 0), limits)
            url_path = path.format(device=f"filler-{device}", iteration=iteration, seq=seq)
            times[name].append(1000 * time_request(client.get, url_path))
        if should_stop(len(times["Fleet"])):
            return times


def time_pages_during(task, client, options):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(task)
        return time_pages(client, options, lambda _: future.done()), future.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--devices", type=int, default=100)
    parser.add_argument("--rows", type=int, default=5_000_000, help="in the large batch")
    parser.add_argument("--rounds", type=int, default=40, help="through all the pages, while idle")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory, "home")
        batch = Path(directory, "batch.parquet")
        with Workspace.create(home) as workspace:
            build_fleet(workspace, directory)
            fill_log(
                workspace.log,
                options.entries,
                workspace.log.find(device="icu", kind="iteration"),
                options.devices,
            )
            accounts = workspace.with_principal("reviewer", frozenset(["reviewer"])).accounts
            headers = {"cookie": f"{SESSION_COOKIE}={accounts.start_session(timedelta(days=1))}"}
            headers["authorization"] = f"Bearer {accounts.create_token('reviewer', 'submitter')}"
        simulate_cohort("large", rows=options.rows).write_parquet(batch)

        with (
            run_server(home) as url,
            httpx.Client(base_url=url, headers=headers, timeout=None) as client,
            httpx.Client(base_url=url, headers=headers, timeout=None) as background_client,
            batch.open("rb") as file,
        ):
            cold_times = time_pages(client, options, lambda _: True)
            idle_times = time_pages(client, options, lambda rounds: rounds == options.rounds)
            request_options = {"files": {"batch": file}, "data": {"period": format_month_period(9)}}
            evaluation_times, evaluation_seconds = time_pages_during(
                lambda: time_request(
                    background_client.post, "/api/devices/icu/iterations", **request_options
                ),
                client,
                options,
            )
            form = {"kind": "psur", "device": "icu", "start": "2026-01-01", "end": "2026-12-31"}
            form |= extract_hidden_fields(client.get("/reports"))
            report_times, report_seconds = time_pages_during(
                lambda: time_request(background_client.post, "/reports", data=form), client, options
            )

    print(f"{options.devices} devices and {options.entries:,} entries; milliseconds.\n")
    print("| Page | First request | Median | p95 | p95 in an evaluation | p95 in a PSUR |")
    print("|---|---|---|---|---|---|")
    for name in (*PAGES, None):
        cold_run, *runs = (
            run[name] if name else np.concatenate([*run.values()])
            for run in (cold_times, idle_times, evaluation_times, report_times)
        )
        cells = max(cold_run), np.median(runs[0]), *(np.percentile(run, 95) for run in runs)
        print(f"| {name or 'All pages'} | " + " | ".join(f"{cell:.0f}" for cell in cells) + " |")
    for description, seconds, run in (
        (f"evaluation of {options.rows:,} rows", evaluation_seconds, evaluation_times),
        ("PSUR", report_seconds, report_times),
    ):
        times = np.concatenate([*run.values()])
        print(
            f"\nThe {description} took {seconds:.1f} s. "
            f"The slowest of {len(times)} pages took {times.max():.0f} ms."
        )


if __name__ == "__main__":
    main()
