"""A worker process for a long inbox, since evaluation in one interpreter uses only one core.

The worker shares devices through the job locks, as another daemon would, and exits when it is idle.
"""

import logging
import os
import signal
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from threading import Event, Thread

from governance.daemon import inbox, json_logging
from governance.daemon.job_runner import JobRunner
from governance.daemon.submissions import SubmissionResult
from governance.workspace import Principal, Workspace
lazy from governance.workers import create_worker

# Fewer submissions than this are processed before a worker would have started.
MIN_SUBMISSION_COUNT = 30
# Bounds the list of results while submissions keep arriving.
MAX_PASS_COUNT = 10


def process_inbox(runner: JobRunner) -> list[SubmissionResult]:
    """Process the inbox under the locks of `runner`, with a worker process if that is faster."""
    workspace = runner.workspace
    remaining_results = inbox.process_submissions(runner)
    # Start a worker only after one result, since every submission may be blocked.
    results = list(islice(remaining_results, 1))
    if not (results and _is_parallelizable(workspace)):
        return [*results, *remaining_results]
    with create_worker(json_logging.configure_logging) as worker:
        future = worker.submit(_run_worker, workspace.home, workspace.principal)
        Thread(target=_forward_stop, args=[runner.stop_event, worker, future], daemon=True).start()
        results += _process_until_idle(JobRunner(workspace, stop_event=runner.stop_event))
        try:
            results += future.result()
        except Exception as error:  # The worker's submissions are still in the inbox, or are recorded.
            if not runner.stop_event.is_set():
                json_logging.log_event(
                    "the worker process failed", logging.WARNING, error=type(error).__name__
                )
    results += inbox.process_submissions(runner)
    return sorted(results, key=lambda result: result.name)


def _is_parallelizable(workspace: Workspace) -> bool:
    directories = inbox.list_pending_submissions(workspace.home)
    if len(directories) < MIN_SUBMISSION_COUNT or (os.cpu_count() or 1) < 2:
        return False
    first_device = inbox.read_device_id(directories[0])
    return any(inbox.read_device_id(directory) != first_device for directory in directories)


def _process_until_idle(runner: JobRunner) -> list[SubmissionResult]:
    """Make several passes, to reach the devices that the other process had locked."""
    results = list[SubmissionResult]()
    for _ in range(MAX_PASS_COUNT):
        if not (pass_results := list(inbox.process_submissions(runner))):
            break
        results += pass_results
    return results


def _forward_stop(
    stop_event: Event, worker: ProcessPoolExecutor, future: Future[list[SubmissionResult]]
) -> None:
    while not future.done():
        if stop_event.wait(0.1):
            worker.terminate_workers()
            return


def _run_worker(home: Path, principal: Principal) -> list[SubmissionResult]:
    """Run in the worker process. After SIGTERM, finish the current submission and return."""
    stop_event = Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    with Workspace(home, principal=principal) as workspace:
        return _process_until_idle(JobRunner(workspace, stop_event=stop_event))
