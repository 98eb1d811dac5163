"""Backups taken while the daemon process processes an inbox: does a restore lose a submission?

python -m tests.benchmarks.backup [--tries N] [--postgresql]
"""

import argparse
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import date, timedelta
from itertools import count
from pathlib import Path

from governance import Workspace
from governance.audit.backup import restore_backup
from governance.daemon.inbox import drain
from tests.benchmarks.timing import print_header, print_row
from tests.daemon.helpers import DaemonProcess, register_device, wait_until, write_submission
from tests.helpers import simulate_cohort
from tests.postgres import start_cluster

SUBMISSIONS_PER_ATTEMPT = 3


def check_restore(backup, home, expected_count):
    """Count the submissions that are lost, duplicated or refused, and restored to the inbox."""
    restore_backup(backup, home)
    with Workspace(home) as restored:
        queued_count = len(drain(restored))
        entries = restored.log.find(kind="iteration", pick=["period"])
        period_count = len({entry["period"]["start"] for entry in entries})
        extra_count = len(entries) - period_count + restored.log.count(kind="refusal")
    shutil.rmtree(backup)
    shutil.rmtree(home)
    return expected_count - period_count, extra_count, queued_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=50)
    parser.add_argument("--postgresql", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(start_cluster()).create_database() if options.postgresql else None
        workspace = stack.enter_context(Workspace.create(directory / "home", database_url=url))
        register_device(workspace, directory)
        daemon = DaemonProcess(
            workspace.home, directory / "daemon.log", {"GOVERNANCE_DATABASE_URL": url or ""}
        )
        stack.callback(daemon.stop)
        day_offsets = count(1)
        results = []
        overlap_count = 0
        for attempt in range(options.tries):
            for _ in range(SUBMISSIONS_PER_ATTEMPT):
                day = date(2020, 1, 1) + timedelta(submitted_count := next(day_offsets))
                write_submission(
                    workspace, str(day), batch=simulate_cohort(str(day), rows=60), period=f"{day}/{day}"
                )
            # The backup starts once the daemon is processing these submissions, at a varying offset.
            first_count = submitted_count - SUBMISSIONS_PER_ATTEMPT
            wait_until(lambda: workspace.log.count(kind="iteration") > first_count)  # noqa: B023
            time.sleep(attempt % 5 / 100)
            size_before = workspace.log.size
            workspace.audit.backup(directory / "backup")
            overlap_count += workspace.log.size > size_before
            results.append(check_restore(directory / "backup", directory / "restored", submitted_count))
            print(attempt, results[-1], overlap_count, file=sys.stderr, flush=True)
    lost_count, extra_count, queued_count = map(sum, zip(*results, strict=True))
    print_header(
        "Tries", "With commits during the backup", "Restored to the inbox", "Lost", "Duplicated or refused"
    )
    print_row(options.tries, overlap_count, queued_count, lost_count, extra_count)
    sys.exit(bool(lost_count or extra_count))


if __name__ == "__main__":
    main()
