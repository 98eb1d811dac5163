"""The inbox. Each directory with a submission.toml is one submission, processed in name order."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from governance.base_models import ConfigModel
from governance.daemon.file_activity import WRITER_TIMEOUT_SECONDS, is_open_for_writing
from governance.daemon.job_runner import JobRunner
from governance.daemon.submissions import (
    ACCEPTED_PREFIX,
    SubmissionResult,
    archive_accepted,
    escape_surrogates,
    process_path,
)
from governance.errors import GovernanceError, RefusedError
from governance.evidence.sources import is_uri
from governance.history.entries import Iteration
from governance.toml_files import read_toml
from governance.workspace import Workspace

MANIFEST_NAME = "submission.toml"
# The time without changes before a directory is processed (valid manifest) or refused (invalid).
QUIET_SECONDS = 0.25
INVALID_QUIET_SECONDS = 2.0
# An inbox item that has no manifest after this long is reported.
STALE_SECONDS = 86_400
_MAX_NAME_BYTES = 255
_PATH_KEYS = ("candidate", "training", "batch", "figures", "labels")


class Manifest(ConfigModel):
    """The schema of submission.toml: the arguments of `Workspace.evaluate` or of `Workspace.labels`."""

    device: str
    candidate: str | None = None
    version: str | None = None
    threshold: float | None = Field(None, strict=True)
    training: str | None = None
    batch: str | None = None
    period: str | None = None
    scored_by: str | None = None
    figures: str | None = None
    correction: bool = False
    retest: str | None = None

    labels: str | None = None
    iteration: int | None = Field(None, strict=True)

    @model_validator(mode="after")
    def _validate_label_keys(self) -> Self:
        if self.labels is None and self.iteration is not None:
            raise ValueError("`iteration` requires `labels`")
        extra_keys = self.model_fields_set - {"device", "labels", "iteration"}
        if self.labels is not None and extra_keys:
            raise ValueError(
                "`labels` accepts only `device` and `iteration`; "
                f"submit {', '.join(sorted(extra_keys))} in a separate directory"
            )
        return self


def drain(workspace: Workspace) -> list[SubmissionResult]:
    """Process every pending submission in the inbox of `workspace`.

    Raise `GovernanceError` if one fails for a reason other than a refusal. It then stays in the inbox.
    """
    runner = JobRunner(workspace, once=True)
    results = list(process_submissions(runner))
    for job_name, error in runner.errors.items():
        raise GovernanceError(f"{job_name}: {error}")
    return results


def process_submissions(runner: JobRunner) -> Iterator[SubmissionResult]:
    """Make one pass under the locks of `runner`. A skipped submission blocks later ones of its device."""
    workspace = runner.workspace
    blocked_devices = set()
    directories: list[Path] = []

    def scan_inbox() -> None:
        unarchived_paths = (workspace.home / "inbox").glob(f"{ACCEPTED_PREFIX}*")
        directories.extend([*unarchived_paths, *list_pending_submissions(workspace.home)])

    if runner.attempt_job("inbox", scan_inbox) and not directories:
        for job_name in list(runner.errors):
            if job_name.startswith("inbox/"):
                runner.clear_failure(job_name)
    for directory in directories:
        if runner.stop_event.is_set():
            return
        if not os.path.lexists(directory) or (device := read_device_id(directory)) in blocked_devices:
            continue
        results: list[SubmissionResult | None] = []
        callback = partial(_process_directory, workspace, directory, device, results)
        runner.attempt_job(f"inbox/{device or '?'}", callback, escape_surrogates(directory.name))
        if not results:
            blocked_devices.add(device)
        yield from filter(None, results)


def list_pending_submissions(home: Path) -> list[Path]:
    """Return the directories that have a manifest in the inbox of the workspace `home`, in name order."""
    inbox_directory = home / "inbox"
    inbox_directory.mkdir(0o700, exist_ok=True)

    def list_names() -> list[str]:
        with os.scandir(inbox_directory) as entries:
            return sorted(
                entry.name for entry in entries if entry.name[0] != "." and _has_manifest(entry.path)
            )

    # One listing can include a new directory and omit one created just before it. A second listing cannot.
    last_name = max(list_names(), default="")
    return [inbox_directory / name for name in list_names() if name <= last_name] if last_name else []


def iter_stale_items(home: Path) -> Iterator[tuple[str, float]]:
    """Yield the name and ctime of each inbox item under `home` with no manifest after `STALE_SECONDS`."""
    for path in (home / "inbox").glob("[!.]*"):
        with suppress(OSError):  # It was processed concurrently.
            change_time = path.lstat().st_ctime
            if time.time() - change_time > STALE_SECONDS and not _has_manifest(str(path)):
                yield escape_surrogates(path.name), change_time


def read_device_id(directory: Path) -> str | None:
    """Return the device that the manifest in `directory` names, or None if it is invalid."""
    with suppress(Exception):  # The error is reported when the directory is processed.
        return _read_manifest(directory).device
    return None


def _has_manifest(directory: str) -> bool:
    try:
        Path(directory, MANIFEST_NAME).lstat()
    except OSError as error:
        # An unreadable directory counts as a submission, so that it is reported.
        return isinstance(error, PermissionError)
    return True


def _read_manifest(directory: Path) -> Manifest:
    return read_toml(_resolve_path(directory, MANIFEST_NAME), Manifest)


def _process_directory(
    workspace: Workspace, directory: Path, device: str | None, results: list[SubmissionResult | None]
) -> None:
    """Append the result to `results`: None if `directory` was already processed, nothing while it changes."""
    if directory.name.startswith(ACCEPTED_PREFIX):
        archive_accepted(workspace, directory)
    if not _has_manifest(str(directory)):
        results.append(None)
        return
    if _is_stable(directory) and read_device_id(directory) == device:
        results.append(process_path(workspace, directory, device, partial(_submit_directory, directory)))


def _submit_directory(directory: Path, workspace: Workspace) -> list[Iteration]:
    arguments = _read_arguments(directory)
    if "labels" in arguments:
        return workspace.labels(arguments["device"], arguments["labels"], arguments.get("iteration"))
    return [workspace.evaluate(**arguments)]


def _read_arguments(directory: Path) -> dict[str, Any]:
    return {
        key: _resolve_path(directory, value, allow_directory=key != "figures") if key in _PATH_KEYS else value
        for key, value in _read_manifest(directory).model_dump(exclude_unset=True).items()
    }


def _resolve_path(directory: Path, name: str, *, allow_directory: bool = False) -> Path:
    """Return the path `name` in `directory`. A sender must not make the daemon read or delete any other."""
    path = directory / name
    if is_uri(name):
        raise RefusedError(
            "a URI is not fetched; put the file in the submission directory", file=MANIFEST_NAME
        )
    if "\0" in name or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        raise RefusedError(
            f"contains an invalid file name: expected at most {_MAX_NAME_BYTES} bytes and no NUL character",
            file=MANIFEST_NAME,
        )
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise RefusedError(
            "a path must be relative and inside the submission directory", file=MANIFEST_NAME, found=name
        )
    if Path(os.path.realpath(path)) != directory.parent.resolve() / directory.name / name:
        raise RefusedError("the path contains a symbolic link; submit a regular file", file=path.name)
    if not (path.is_file() or (allow_directory and path != directory and path.is_dir())):
        raise RefusedError("is not a file in the submission directory", file=name)
    return path


def _is_stable(directory: Path) -> bool:
    """Wait for the quiet interval, and return whether `directory` stayed unchanged and has no writer."""

    def list_descendants() -> list[Path]:
        return [] if directory.is_symlink() else list(directory.rglob("*"))

    def get_change_time() -> float:
        return max(path.lstat().st_ctime for path in (directory, *list_descendants()))

    # File times follow the system clock, not the log's clock.
    change_time = get_change_time()
    idle_seconds = time.time() - change_time
    files = filter(Path.is_file, list_descendants())
    if idle_seconds < WRITER_TIMEOUT_SECONDS and any(map(is_open_for_writing, files)):
        return False
    if idle_seconds > INVALID_QUIET_SECONDS:
        return True
    try:
        _read_arguments(directory)
        quiet_seconds = QUIET_SECONDS
    except RefusedError:
        quiet_seconds = INVALID_QUIET_SECONDS
    time.sleep(min(quiet_seconds, max(0, change_time + quiet_seconds - time.time())))
    return get_change_time() == change_time
