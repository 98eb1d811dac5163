"""Mutual exclusion and back-off for jobs, shared by all daemons and preserved across crashes.

Each job has a lock, released when its holder exits, and a state file, which is empty after a success.
"""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import replace
from datetime import timedelta
from functools import partial
from threading import Event

from governance.audit.clock import MAX_SKEW
from governance.audit.errors import IntegrityError
from governance.base_models import StoredModel
from governance.daemon.json_logging import describe_error, log_event
from governance.daemon.locks import create_locks
from governance.errors import GovernanceError
from governance.hashing import hash_values
from governance.periods import Timestamp
from governance.workspace import Workspace

MAX_BACKOFF = timedelta(minutes=15)
STALL_TIMEOUT = timedelta(hours=2)
_CRASH_ERROR = "the daemon process was terminated while this job was running"
_STALL_ERROR = f"the job has been running for more than {STALL_TIMEOUT.seconds // 3600} hours"


class JobFailure(StoredModel):
    """The content of a job's state file. The field names are stored."""

    job: str
    # The input that the job was processing. A different subject resets the attempt count.
    subject: str
    attempts: int
    # The times of the first attempt, the last failed attempt and the next attempt.
    since: Timestamp
    tried: Timestamp
    retry: Timestamp
    # Empty during the first attempt.
    error: str
    # Whether the error is an `IntegrityError`.
    integrity: bool = False
    # Whether the last attempt is still running, or its process was killed.
    unfinished: bool = True


class JobRunner:
    """Runs named jobs under their locks, and records their failures."""

    def __init__(self, workspace: Workspace, *, once: bool = False, stop_event: Event | None = None) -> None:
        """Run jobs for `workspace` until `stop_event` is set.

        With `once` there is no later cycle, so a job waits for its lock and ignores its back-off.
        """
        self.workspace = workspace
        self.once = once
        self.stop_event = stop_event or Event()
        self.state_directory = workspace.home / "daemon"
        self.locks = create_locks(workspace)
        # The error of each job whose last attempt in this process failed.
        self.errors: dict[str, str] = {}
        # State files that could not be written, kept in memory so that a full disk can still be reported.
        self._unwritten_files: dict[str, bytes] = {}

    def attempt_job(
        self,
        job_name: str,
        callback: Callable[[], object],
        subject: str = "",
        *,
        requires_lock: bool = True,
        skip_backoff: bool = False,
    ) -> bool:
        """Call `callback` on `subject`, unless `job_name` is locked or backing off. Return True on success.

        Without `requires_lock`, the job also runs when locking itself fails. `skip_backoff` retries at once.
        """
        if self.stop_event.is_set():
            return False
        file_name = f"{hash_values(job_name)[:32]}.job"
        with ExitStack() as stack:
            try:
                self.state_directory.mkdir(0o700, exist_ok=True)
                stack.enter_context(self.locks.acquire(file_name, blocking=self.once))
            except BlockingIOError:
                return False
            except (OSError, GovernanceError) as error:
                if requires_lock:
                    callback = partial(_raise_error, error)
            return self._run_job(
                file_name, job_name, callback, subject, skip_backoff=skip_backoff or self.once
            )

    def _run_job(
        self,
        file_name: str,
        job_name: str,
        callback: Callable[[], object],
        subject: str,
        *,
        skip_backoff: bool,
    ) -> bool:
        clock = self.workspace.log.clock
        now = clock()
        state = self._read_failure(file_name)
        # A state with a future time was written before the clock was stepped back.
        if state is None or state.subject != subject or state.tried > now + MAX_SKEW:
            state = JobFailure(
                job=job_name, subject=subject, attempts=0, since=now, tried=now, retry=now, error=""
            )
        elif state.unfinished:
            state = replace(state, error=_CRASH_ERROR, tried=now)
        # A job that crashes the process always backs off, or the jobs after it would never run.
        if now < state.retry <= now + MAX_BACKOFF and (state.unfinished or not skip_backoff):
            self.errors[job_name] = state.error
            return False
        attempt_count = state.attempts + 1
        backoff = min(timedelta(seconds=2 ** min(attempt_count, 10)), MAX_BACKOFF)
        # Record the attempt first, in case the process is killed. Two attempts get no backoff.
        retry_time = now if attempt_count <= 2 else now + backoff
        state = replace(state, attempts=attempt_count, retry=retry_time, unfinished=True)
        self.write_state_file(file_name, state.model_dump_json())
        try:
            callback()
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:  # A polars panic does not derive from `Exception`.
            message = describe_error(error)
            log_event(
                "failed",
                logging.ERROR,
                job=job_name,
                subject=subject or None,
                error=message,
                attempts=attempt_count,
            )
            state = replace(
                state,
                tried=now,
                retry=clock() + backoff,
                unfinished=False,
                error=message,
                integrity=isinstance(error, IntegrityError),
            )
            self.write_state_file(file_name, state.model_dump_json())
            self.errors[job_name] = message
            return False
        self.write_state_file(file_name, "")
        self.errors.pop(job_name, None)
        return True

    def list_failures(self) -> list[JobFailure]:
        """Return the failing or stalled jobs of all daemons, except those that no daemon retries."""
        now = self.workspace.log.clock()
        failures = []
        for file_name in {*self._unwritten_files, *(path.name for path in self.state_directory.glob("*"))}:
            if not file_name.endswith(".job") or not (failure := self._read_failure(file_name)):
                continue
            if now - failure.retry >= STALL_TIMEOUT and self.locks.is_held(file_name):
                failures.append(replace(failure, error=_STALL_ERROR, tried=now))
            elif failure.error and (now - failure.retry < MAX_BACKOFF or self.locks.is_held(file_name)):
                failures.append(failure)
        return sorted(failures, key=lambda failure: failure.job)

    def clear_failure(self, job_name: str) -> None:
        """Reset the state of `job_name`, whose subject no longer exists."""
        self.attempt_job(job_name, lambda: None, "/")

    def read_state_file(self, file_name: str) -> bytes:
        """Return the content of `file_name` in the state directory, or no bytes if it is missing."""
        if (content := self._unwritten_files.get(file_name)) is not None:
            return content.strip()
        with suppress(OSError):
            return (self.state_directory / file_name).read_bytes().strip()
        return b""

    def write_state_file(self, file_name: str, text: str) -> None:
        """Write `text` to `file_name`: in place, as it may be a lock, and padded, which avoids truncation."""
        try:
            descriptor = os.open(self.state_directory / file_name, os.O_RDWR | os.O_CREAT, 0o600)
            with os.fdopen(descriptor, "r+b") as file:
                file.write(text.encode().ljust(os.fstat(file.fileno()).st_size))
            self._unwritten_files.pop(file_name, None)
        except OSError:
            self._unwritten_files[file_name] = text.encode()

    def _read_failure(self, file_name: str) -> JobFailure | None:
        if content := self.read_state_file(file_name):
            with suppress(ValueError):
                return JobFailure.model_validate_json(content)
        return None


def _raise_error(error: Exception) -> None:
    raise error
