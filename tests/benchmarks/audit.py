"""Queries, appends and `verify` on a long audit log.

python -m tests.benchmarks.audit [ENTRIES] [--bytes N | --real] [--postgres]
"""

import argparse
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

from governance import __version__
from governance.audit.log import Log
from governance.audit.schema import FORMAT, serialize_entry
from governance.audit.verify import verify_log
from governance.periods import format_timestamp
from tests.postgres import start_cluster

ACTOR = {"name": "ml-engineer", "authenticated": True}
HEADER_FIELDS = ("format", "seq", "time", "kind", "device", "actor", "software", "key")
PER_ENTRY_FIELDS = ("iteration", "version", "fingerprint", "period")


def fill_log(log, entry_count, templates, device_count=100):
    """Append `entry_count` copies of `templates` to `log`, for `device_count` devices from `filler-0`."""
    rng = random.Random(0)
    prepared = []
    for template in templates:
        # The shared body is serialised once: doing so for each copy would dominate the run time.
        shared_body = {
            name: value for name, value in template.items() if name not in (*HEADER_FIELDS, *PER_ENTRY_FIELDS)
        }
        prepared.append((template, serialize_entry(shared_body)[1:]))
    for start in range(0, entry_count, 2000):
        with log.transaction() as tx:
            for index in range(start, min(entry_count, start + 2000)):
                (template, shared_body) = rng.choice(prepared)
                (iteration, device) = divmod(index, device_count)
                digest = sha256(f"{tx.next_seq}".encode()).hexdigest()
                day = datetime(2000, 1, 1, tzinfo=UTC) + timedelta(days=iteration)
                period = template.get("period") or {}
                period = period | {
                    "start": format_timestamp(day),
                    "end": format_timestamp(day + timedelta(days=1)),
                }
                header_values = (
                    FORMAT,
                    tx.next_seq,
                    format_timestamp(tx.now),
                    template["kind"],
                    f"filler-{device}",
                )
                header = dict(zip(HEADER_FIELDS, (*header_values, ACTOR, __version__, digest), strict=True))
                for name, value in zip(
                    PER_ENTRY_FIELDS, (iteration, f"v{iteration}", digest, period), strict=True
                ):
                    header[name] = None if template.get(name) is None else value
                tx.store(f"{serialize_entry(header)[:-1]},{shared_body}", template | header)


def simulate_templates(size):
    """Return entries of about `size` bytes once stored, with every indexed key."""
    rng = random.Random(0)
    templates = []
    for index in range(50):
        entry = {
            "kind": "iteration",
            "iteration": 0,
            "version": "v0",
            "scored_by": "live",
            "fingerprint": "0" * 64,
            "decision": rng.choices(["APPROVE", "CLINICAL REVIEW"], [4, 1])[0] if index else "REJECT",
            "alarm": "CLEAR" if index % 10 else "ALARM",
            "fired": [] if index % 5 else ["drift"],
            "period": {"start": "0" * 27, "end": "0" * 27},
            "state": {"released": "live", "iterations": index},
            "figures": {},
        }
        while len(serialize_entry(entry)) < size - 280:
            figure = {name: rng.random() for name in ("value", "low", "high")}
            entry["figures"][f"field.metric_{len(entry['figures'])}"] = figure
        templates.append(entry)
    return templates


def load_sepsis_templates(home):
    from governance import Workspace
    from tests.benchmarks.timing import SHARED
    from tests.helpers import iter_sepsis_submissions

    with Workspace.create(home) as workspace:
        workspace.register(SHARED / "cases/sepsis/policy.toml", golden=SHARED / "cases/sepsis/golden.csv")
        return [
            workspace.log.get(workspace.evaluate(**options).seq)
            for options in iter_sepsis_submissions(SHARED)
        ]


def time_calls(*calls, run_count=25):
    """Return the median milliseconds of each of `calls`, interleaved so that load affects all equally."""
    times = [[] for _ in calls]
    for _ in range(run_count):
        for call, durations in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            durations.append(1000 * (time.perf_counter() - start))
    return [statistics.median(durations) for durations in times]


def time_verify(home, url, indexes):
    """Return the wall seconds, CPU seconds and peak megabytes of `verify_log`. Run it in a new process."""
    log = Log.open(home, url)
    wall_seconds = time.perf_counter()
    cpu_seconds = time.process_time()
    verify_log(log, evidence=False, indexes=indexes)
    wall_seconds = time.perf_counter() - wall_seconds
    cpu_seconds = time.process_time() - cpu_seconds
    return wall_seconds, cpu_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def time_hashing(log):
    """Return the seconds to hash the bodies of `log`, the seconds including reading, and their size."""
    hash_seconds = 0
    size = 0
    total_start = time.perf_counter()
    for page in log.iter_bodies(log.size):
        bodies = [row[-1] for row in page]
        start = time.perf_counter()
        for body in bodies:
            sha256(body).digest()
        hash_seconds += time.perf_counter() - start
        size += sum(map(len, bodies))
    return hash_seconds, time.perf_counter() - total_start, size


def print_results(log, new_log, url, template):
    middle_entry = log.get(log.size // 2)
    queries = {
        "device": {"device": "filler-7"},
        "device and decision": {"device": "filler-7", "decision": "REJECT"},
        "kind and alarm": {"kind": "iteration", "alarm": "ALARM"},
        "fired rule and device": {"rule": template["fired"][0], "device": "filler-7"},
        "version": {"version": middle_entry.get("scored_by") or middle_entry["version"]},
        "actor and time": {"actor": ACTOR["name"], "since": middle_entry["time"]},
        "common decision, no match": {"device": "new", "decision": "APPROVE"},
        "no match": {"device": "filler-7", "kind": "export"},
    }
    print("| Measure | Result |\n|---|---|")
    for name, filters in queries.items():
        full_ms, projected_ms = time_calls(
            *(
                lambda pick=pick, filters=filters: log.find(limit=50, newest_first=True, pick=pick, **filters)
                for pick in (None, ["time", "device", "decision", "alarm"])
            )
        )
        print(f"| Page of 50 by {name} | {full_ms:.1f} ms whole, {projected_ms:.1f} ms for four keys |")
    state_ms, all_states_ms, batch_ms = time_calls(
        lambda: log.get_state("filler-7"),
        log.get_states,
        lambda: log.find_batches("filler-7", limit=1, pick=["period"]),
    )
    print(
        f"| One state; all states; latest batch "
        f"| {state_ms:.1f} ms; {all_states_ms:.1f} ms; {batch_ms:.1f} ms |"
    )
    payload = {name: value for name, value in template.items() if name not in HEADER_FIELDS}
    long_log_ms, new_log_ms = time_calls(
        *(
            lambda target_log=target_log: target_log.append(
                "iteration", payload, actor=ACTOR, device="filler-7"
            )
            for target_log in (log, new_log)
        ),
        run_count=100,
    )
    print(f"| Append | {long_log_ms:.1f} ms, {long_log_ms / new_log_ms:.2f} times a new log's |")
    time_hashing(log)  # Loads the file into the page cache, as it will be for `verify`.
    hash_seconds, read_seconds, size = time_hashing(log)
    print(f"| SHA-256 of {log.size:,} entries, {size / 1e6:,.0f} MB | {hash_seconds:.2f} s |")
    print(f"| Reading them, and SHA-256 | {read_seconds:.2f} s |")
    for name, indexes in (("Verify", False), ("Verify --indexes", True)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            wall_seconds, cpu_seconds, memory = pool.submit(time_verify, log.home, url, indexes).result()
        ratios = (
            f"{wall_seconds / hash_seconds:.1f} times SHA-256, "
            f"{wall_seconds / read_seconds:.1f} times reading and SHA-256"
        )
        print(f"| {name} | {wall_seconds:.2f} s ({cpu_seconds:.2f} s CPU), {memory:.0f} MB; {ratios} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--bytes", type=int, default=2000, help="the size of each simulated entry")
    parser.add_argument(
        "--real", action="store_true", help="copy the sepsis case's iteration entries instead"
    )
    parser.add_argument("--postgres", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = [None, None]
        if options.postgres:
            postgres = stack.enter_context(start_cluster(durable=True))
            urls = [postgres.create_database() for _ in urls]
        templates = (
            load_sepsis_templates(directory / "real") if options.real else simulate_templates(options.bytes)
        )
        log, new_log = (
            stack.enter_context(closing(Log.create(directory / str(index), urls[index])))
            for index in range(2)
        )
        fill_log(log, options.entries, templates)
        if options.postgres:
            with log.engine.begin() as connection:
                connection.exec_driver_sql("ANALYZE")  # as autovacuum would have, over the log's life
        print_results(log, new_log, urls[0], next(template for template in templates if template["fired"]))


if __name__ == "__main__":
    main()
