"""`labels` against a growing history, and how long one file over many batches holds the write lock.

python -m tests.benchmarks.labels [--batches N] [--span N]

The history is one evaluated entry, copied for each day with a stored and indexed batch of its own.
"""

import argparse
import tempfile
import time
from contextlib import contextmanager
from copy import replace
from datetime import date, timedelta
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import polars as pl

from governance import Workspace
from governance.evidence.store import Evidence
from governance.history.entries import Entry
from governance.periods import parse_period
from governance.services.id_index import index_batch
from tests.benchmarks.timing import print_header, print_row
from tests.daemon.helpers import register_device
from tests.helpers import simulate_cohort

CASES = simulate_cohort("case", rows=60)


def create_cases(iteration):
    return CASES.with_columns(id=pl.col("id") + f"-{iteration}")


def append_batches(workspace, template, iterations):
    with workspace.log.transaction() as tx:
        for iteration in iterations:
            cases = create_cases(iteration).drop("label")
            day = date(2015, 1, 1) + timedelta(iteration)
            content = cases.write_csv().encode()
            file = Evidence(sha256=sha256(content).hexdigest(), bytes=len(content), format="csv")
            (path := workspace.store.get_path(file.sha256)).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
            index_batch(workspace.store, "icu", iteration, file, cases["id"])
            update = {
                "iteration": iteration,
                "period": parse_period(f"{day}/{day}", template.state.zone),
                "evidence": {"batch": file},
                "state": replace(template.state, iterations=iteration + 1),
            }
            payload = replace(template, **update).model_dump(mode="json", exclude=set(Entry.model_fields))
            tx.append("iteration", payload, actor=template.actor.model_dump(), device="icu")


def create_labels(*iterations):
    return pl.concat(map(create_cases, iterations)).select("id", "label")


def time_labels(workspace, file):
    """Return the elapsed time, the processor time and the longest transaction, in seconds."""
    transaction = type(workspace.log).transaction
    durations = []

    @contextmanager
    def time_transaction():
        with transaction(workspace.log) as tx:
            start = time.perf_counter()
            yield tx
        durations.append(time.perf_counter() - start)

    workspace.log.transaction = time_transaction
    start = time.perf_counter()
    processor_start = time.process_time()
    workspace.labels("icu", file)
    del workspace.log.transaction
    seconds = time.perf_counter() - start, time.process_time() - processor_start, max(durations)
    return [f"{value:.2f}" for value in seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=3650)
    parser.add_argument("--span", type=int, default=3000, help="batches that the last file labels")
    options = parser.parse_args()
    print_header("Past batches", "Label file", "Seconds", "Processor seconds", "Longest transaction, seconds")
    with tempfile.TemporaryDirectory() as directory, Workspace.create(Path(directory, "home")) as workspace:
        register_device(workspace, directory)
        template = workspace.evaluate("icu", batch=CASES.drop("label"), period="2015-01-01/2015-01-01")
        for previous_count, count in pairwise((0, 30, 365, options.batches)):
            append_batches(workspace, template, range(previous_count + 1, count + 1))
            print_row(count, "One batch, first file", *time_labels(workspace, create_labels(count)))
            print_row(count, "One batch, next file", *time_labels(workspace, create_labels(count // 2)))
        file = create_labels(*range(1, options.span + 1))
        print_row(options.batches, f"{options.span} batches", *time_labels(workspace, file))


if __name__ == "__main__":
    main()
