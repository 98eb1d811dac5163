"""A drop directory or bucket prefix as a data source: batch files in name order, then label files."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path

from governance.daemon.cron import find_period
from governance.daemon.file_activity import WRITER_TIMEOUT_SECONDS, get_idle_seconds, is_open_for_writing
from governance.daemon.job_runner import JobRunner
from governance.daemon.jobs import Job, UpcomingRun
from governance.daemon.json_logging import log_late_rows
from governance.daemon.settings import DirectorySettings
from governance.daemon.sources import bucket
from governance.daemon.submissions import (
    ACCEPTED_PREFIX,
    SubmissionResult,
    archive_accepted,
    archive_refused,
    hash_file,
    process_path,
    submit_path,
)
from governance.errors import GovernanceError, RefusedError
from governance.evidence.directories import SUCCESS_MARKER
from governance.evidence.remote import Location
from governance.evidence.sources import copy_source, get_source_name, is_uri
from governance.history.entries import Iteration
from governance.periods import Period, parse_time
from governance.workspace import Workspace

# A file that may still have a writer moves to `.retained/SIGNATURE/`, and is resubmitted if it changes.
RETAINED_DIRECTORY = ".retained"
RETENTION_SECONDS = 7 * 86_400
MAX_POLL_SECONDS = 60
MAX_FILES_PER_ATTEMPT = 20

# Conventional names of incomplete files, and of files that contain no data.
_IGNORED_NAME_PATTERN = re.compile(
    r"(?i)^(\.|~\$|thumbs\.db$|desktop\.ini$)|\.(tmp|temp|part|partial|filepart|crdownload)$"
)
_DATE_PATTERN = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)(?:[-_.]?(\d\d))?(?!\d)")


class DirectorySource:
    """The `Source` for `[devices.ID.folder]`, which is also its only `Job`."""

    def __init__(self, runner: JobRunner, device: str, settings: DirectorySettings) -> None:
        """Poll the location in `settings` for `device`, through `runner`."""
        self._runner = runner
        self._workspace = runner.workspace
        self._device = device
        self._settings = settings
        self._job_name = f"folder/{device}"
        self._is_bucket = is_uri(settings.path)
        self._directory = runner.workspace.home / settings.path
        self._next_poll_time = 0.0

    def list_jobs(self) -> list[Job]:
        """Return the job that polls the location."""
        return [self]

    def has_pending_data(self) -> bool:
        """Return whether the location has a batch or label file."""
        return self._count_pending_inputs() > 0

    def get_upcoming_run(self) -> UpcomingRun:
        """Return the number of pending files. Raise `RefusedError` if the directory does not exist."""
        if not self._is_bucket and not self._directory.is_dir():
            raise RefusedError(
                f"devices.{self._device}.folder.path: the directory {self._directory} does not exist"
            )
        return UpcomingRun(self._job_name, None, "files", self._count_pending_inputs())

    def run(self) -> list[SubmissionResult]:
        """Submit each complete file. A bucket is polled less often, since each request has a cost."""
        results = list[SubmissionResult]()
        if self._is_bucket:
            if time.time() >= self._next_poll_time:
                self._runner.attempt_job(self._job_name, partial(self._process_objects, results))
                self._next_poll_time = time.time() + min(self._settings.quiet_seconds, MAX_POLL_SECONDS)
            return results
        while True:
            previous_count = len(results)
            is_successful = self._runner.attempt_job(self._job_name, partial(self._process_files, results))
            if not is_successful or len(results) == previous_count:
                return results

    def _count_pending_inputs(self) -> int:
        if self._is_bucket:
            return len(self._list_objects(bucket.open_location(str(self._settings.path))))
        return len(self._list_files())

    def _list_objects(self, location: Location) -> list[bucket.RemoteSubmission]:
        submissions = {
            Path(submission.name): submission
            for submission in bucket.list_submissions(location)
            if not _IGNORED_NAME_PATTERN.search(submission.name)
        }
        return [submissions[path] for path in self._select_paths(submissions)]

    def _list_files(self) -> list[Path]:
        paths = [path for path in self._directory.iterdir() if not _IGNORED_NAME_PATTERN.search(path.name)]
        paths += filter(_has_changed, _list_retained_files(self._directory))
        # A subdirectory without the marker is incomplete, or is not an export.
        return [
            path for path in self._select_paths(paths) if path.is_file() or (path / SUCCESS_MARKER).is_file()
        ]

    def _select_paths(self, paths: Iterable[Path]) -> list[Path]:
        """Return the batch files among `paths` in name order, then the label files."""
        is_label_file = partial(_matches_pattern, pattern=self._settings.labels)
        matches = [
            path for path in paths if _matches_pattern(path, self._settings.batches) or is_label_file(path)
        ]
        return sorted(matches, key=lambda path: (is_label_file(path), path.name))

    def _process_objects(self, results: list[SubmissionResult]) -> None:
        location = bucket.open_location(str(self._settings.path))
        for submission in self._list_objects(location):
            idle_seconds = time.time() - submission.modified_time
            if self._runner.stop_event.is_set() or idle_seconds < self._settings.quiet_seconds:
                break
            results.append(
                bucket.process_submission(
                    self._workspace, self._device, location, submission, self._submit_file
                )
            )

    def _process_files(self, results: list[SubmissionResult]) -> None:
        for unarchived_path in self._directory.glob(f"{ACCEPTED_PREFIX}*"):
            archive_accepted(self._workspace, unarchived_path)
        for path in self._list_files()[:MAX_FILES_PER_ATTEMPT]:
            if self._runner.stop_event.is_set() or not _is_complete(path, self._settings.quiet_seconds):
                break
            results.append(self._process_file(path))
        _delete_retained_files(self._workspace, self._directory)

    def _process_file(self, path: Path) -> SubmissionResult:
        """Submit `path` and retain it. A rename keeps the inode, to which a writer may still append rows."""
        callback = partial(self._submit_file, path)
        # A directory is complete once it has its marker. A link or unreadable file is refused, not copied.
        if path.is_dir() or path.is_symlink() or not os.access(path, os.R_OK):
            return process_path(self._workspace, path, self._device, callback)
        target_directory = self._directory / RETAINED_DIRECTORY / _get_signature(path)
        result, refusal = submit_path(self._workspace, path, self._device, callback)
        if refusal:
            archive_refused(self._workspace, path, refusal, keep_original=True)
        for directory in (target_directory.parent, target_directory):
            directory.mkdir(0o700, exist_ok=True)
        _reject_symlinks(target_directory.parent, target_directory)
        path.rename(target_directory / path.name)
        return result

    def _submit_file(self, path: Path, workspace: Workspace) -> list[Iteration]:
        if path.is_symlink():
            raise RefusedError("is a symbolic link; expected a regular file", file=path.name)
        if _matches_pattern(path, self._settings.labels):
            return workspace.labels(self._device, path)
        if path.is_dir():
            # Late rows are detected by comparing files, so the directory is packed into one file first.
            with workspace.store.create_scratch_directory() as directory:
                copy_source(path, directory / path.name, get_source_name(path, "batch"))
                return self._submit_file(directory / path.name, workspace)
        return workspace.monitoring.evaluate_file(self._device, path, self._parse_period(path), log_late_rows)

    def _parse_period(self, path: Path) -> Period | None:
        """Return the period that contains the date in the name of `path`, or None if `every` is unset."""
        if not self._settings.every:
            return None
        timezone = self._workspace.monitoring.get_timezone(self._device)
        if not (match := _DATE_PATTERN.search(path.name)):
            raise RefusedError(
                "the file name must contain a date in the batch's period, such as 2026-03-31 or 2026-03",
                file=path.name,
            )
        timestamp = parse_time(f"{match[1]}-{match[2]}-{match[3] or '01'}", timezone)
        return find_period(self._settings.every, timestamp, timezone)


def _matches_pattern(path: Path, pattern: str | None) -> bool:
    return pattern is not None and fnmatchcase(path.name.lower(), pattern.lower())


def _is_complete(path: Path, quiet_seconds: float) -> bool:
    idle_seconds = get_idle_seconds(path.lstat().st_ctime, time.time())
    if idle_seconds < quiet_seconds:
        return False
    return path.is_dir() or idle_seconds >= WRITER_TIMEOUT_SECONDS or not is_open_for_writing(path)


def _reject_symlinks(*directories: Path) -> None:
    """Raise if any of `directories` is a link, through which a sender could redirect moves and deletions."""
    for directory in directories:
        if directory.is_symlink():
            raise GovernanceError(f"{directory} is a symbolic link; remove it")


def _get_signature(path: Path) -> str:
    file_status = path.lstat()
    return f"{file_status.st_size}-{file_status.st_mtime_ns}"


def _list_retained_files(directory: Path) -> list[Path]:
    root = directory / RETAINED_DIRECTORY
    _reject_symlinks(root, *root.glob("*"))
    return list(root.glob("*/*"))


def _has_changed(retained_path: Path) -> bool:
    return _get_signature(retained_path) != retained_path.parent.name


def _delete_retained_files(workspace: Workspace, directory: Path) -> None:
    """Delete each unchanged file that cannot grow or was erased. Its rows are stored, or in refused/."""
    paths = _list_retained_files(directory)
    erased_hashes = workspace.monitoring.get_erased_hashes() if paths else set()
    for path in paths:
        is_open = is_open_for_writing(path)
        is_expired = not is_open and time.time() - path.lstat().st_ctime > RETENTION_SECONDS
        is_final = is_open is False or is_expired or path.is_symlink()
        is_deletable = is_final or (erased_hashes and _hash_retained_file(path) in erased_hashes)
        if is_deletable and not _has_changed(path):
            path.unlink()
    for subdirectory in (*(directory / RETAINED_DIRECTORY).glob("*"), directory / RETAINED_DIRECTORY):
        with suppress(OSError):  # It is absent, or not empty.
            subdirectory.rmdir()


# The path contains the file's signature, so a cached hash stays valid while the file is unchanged.
_hash_retained_file = lru_cache(maxsize=4096)(hash_file)
