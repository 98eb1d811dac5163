"""Worker processes, for the HTTP server and the daemon alike."""

import multiprocessing
import os
import resource
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from threading import Thread


def create_worker(initializer: Callable[[], object]) -> ProcessPoolExecutor:
    """Return an executor with one process, which runs `initializer` first and exits with its parent.

    A process that crashes fails every task of its executor, so no two workers share one.
    """
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _initialize_worker, (initializer,))


def configure_worker_environment() -> None:
    """Set the environment variables that workers inherit. Call this before any thread starts."""
    # A worker starts as `python -c`, which would import modules from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    # After a SIGKILL, multiprocessing removes the parent's semaphores and would report that on stderr.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")


def _initialize_worker(initializer: Callable[[], object]) -> None:
    # A corrupt file can abort the process, and its core dump would contain patient rows.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Ctrl-C reaches the whole process group, and the parent decides when its workers stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_exit_with_parent, daemon=True).start()
    initializer()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
