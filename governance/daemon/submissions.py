"""Submit one input, then archive its file or directory in `accepted/` or `refused/`."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import file_digest
from itertools import count
from pathlib import Path
from typing import Literal

from governance.base_models import StoredModel
from governance.daemon.json_logging import log_event
from governance.daemon.locks import create_locks
from governance.errors import GovernanceError, RefusedError
from governance.evidence.directories import delete_if_archived
from governance.filesystem import write_atomically
from governance.hashing import hash_values
from governance.history.entries import Iteration
from governance.workspace import Workspace

# An accepted input has this prefix until its stored files are deleted, so that a crash leaves no copy.
ACCEPTED_PREFIX = ".accepted."
# Refuse a submission after this many process crashes, which restarts and power failures do not explain.
MAX_CRASH_COUNT = 5

SubmitCallback = Callable[[Workspace], Sequence[Iteration]]


class EntryOutcome(StoredModel):
    """The decision and alarm status of one entry that a submission produced."""

    seq: int
    iteration: int
    decision: str | None
    alarm: str | None
    repeated: bool


class SubmissionResult(StoredModel):
    """The outcome of one submission."""

    name: str
    device: str | None
    outcome: Literal["accepted", "refused"]
    entries: list[EntryOutcome] = []
    reason: str | None = None


def submit_input(
    workspace: Workspace, name: str, device: str | None, callback: SubmitCallback, key: str
) -> tuple[SubmissionResult, RefusedError | None]:
    """Call `callback` in `workspace` for the input `name` of `device`. Return the result and any refusal.

    A refusal is logged once under the idempotency key `key`. Other errors propagate.
    """
    keyed_workspace = workspace.with_submission(name, key)
    try:
        with keyed_workspace.record_refusals("daemon", device), _track_crashes(workspace, key):
            entries = callback(keyed_workspace)
    except RefusedError as error:
        log_event("refused", logging.WARNING, name=name, device=device, reason=error.loggable)
        return SubmissionResult(name=name, device=device, outcome="refused", reason=error.loggable), error
    outcomes = [EntryOutcome.model_validate(entry, from_attributes=True) for entry in entries]
    for outcome in outcomes:
        log_event("accepted", name=name, device=device, **outcome.model_dump())
    return SubmissionResult(name=name, device=device, outcome="accepted", entries=outcomes), None


@contextmanager
def _track_crashes(workspace: Workspace, key: str) -> Iterator[None]:
    """Append one byte to `<key>.tries` per attempt and delete the file on exit.

    The file size is the crash count. Raise `RefusedError` when it reaches `MAX_CRASH_COUNT`.
    """
    counter_path = workspace.home / "daemon" / f"{key}.tries"
    counter_path.parent.mkdir(0o700, exist_ok=True)
    with ExitStack() as stack:
        file = stack.enter_context(counter_path.open("ab", buffering=0))
        stack.callback(counter_path.unlink, missing_ok=True)
        if (crash_count := file.tell()) >= MAX_CRASH_COUNT:
            raise RefusedError(
                f"the daemon process crashed {crash_count} times while processing this input; the data "
                "may be damaged, or too large for the available memory"
            )
        if crash_count:
            # Retry these one at a time, so that a valid input does not accumulate another input's crashes.
            stack.enter_context(create_locks(workspace).acquire("suspect.lock"))
        file.write(b".")
        yield


def process_path(
    workspace: Workspace, path: Path, device: str | None, callback: SubmitCallback
) -> SubmissionResult:
    """Submit the file or directory `path` to `workspace` for `device` through `callback`, and archive it."""
    result, refusal = submit_path(workspace, path, device, callback)
    if refusal:
        archive_refused(workspace, path, refusal)
    else:
        archive_accepted(workspace, path.rename(_find_unused_path(path.parent, ACCEPTED_PREFIX + path.name)))
    return result


def submit_path(
    workspace: Workspace, path: Path, device: str | None, callback: SubmitCallback
) -> tuple[SubmissionResult, RefusedError | None]:
    """Check that `path` is movable, then submit it to `workspace` for `device` through `callback`."""
    file_status = path.lstat()
    is_directory = path.is_dir() and not path.is_symlink()
    if is_directory and file_status.st_uid == os.getuid() and not os.access(path, os.W_OK):
        path.chmod(file_status.st_mode | 0o700)
    for directory in [path.parent, path] if is_directory else [path.parent]:
        if not os.access(directory, os.W_OK):
            raise GovernanceError(f"the daemon's user needs write permission for {directory}")
    key = hash_values("refusal", path.name, file_status.st_ino, file_status.st_ctime_ns)
    return submit_input(workspace, escape_surrogates(path.name), device, callback, key)


def archive_refused(
    workspace: Workspace, path: Path, refusal: RefusedError, *, keep_original: bool = False
) -> None:
    """Move `path` to refused/ in `workspace`, or copy it if `keep_original`.

    Write `refusal` to a reason file beside it. Omit erased files.
    """
    target_path = _find_unused_path(workspace.home / "refused", path.name)
    with write_atomically(target_path.with_name(f"{target_path.name}.reason.txt")) as file:
        file.write(f"{refusal}\n".encode(errors="backslashreplace"))
    erased_hashes = workspace.monitoring.get_erased_hashes()
    if not keep_original:
        _move_path(path, target_path)
        if erased_hashes:
            _delete_files(target_path, erased_hashes.__contains__)
    elif not erased_hashes or hash_file(path) not in erased_hashes:
        with path.open("rb") as source_file, write_atomically(target_path) as target_file:
            shutil.copyfileobj(source_file, target_file)


def archive_accepted(workspace: Workspace, path: Path) -> None:
    """Delete the files under `path` that `workspace` has stored or erased. Move the rest to accepted/."""
    erased_hashes = workspace.monitoring.get_erased_hashes()
    _delete_files(path, lambda sha256: sha256 in erased_hashes or workspace.store.exists(sha256))
    if path.exists():
        archive_path = _find_unused_path(workspace.home / "accepted", path.name.removeprefix(ACCEPTED_PREFIX))
        _move_path(path, archive_path)
        if archive_path.is_file() or any(
            file.suffix not in (".toml", ".json") for file in archive_path.iterdir()
        ):
            log_event(
                "kept files that are not evidence", logging.WARNING, path=escape_surrogates(str(archive_path))
            )


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def escape_surrogates(name: str) -> str:
    """Return the file name `name` with backslash escapes for bytes that are not valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _delete_files(path: Path, predicate: Callable[[str], bool]) -> None:
    """Delete each file, or directory of parts, at or below `path` whose SHA-256 satisfies `predicate`."""
    if path.is_symlink():
        return
    for directory in [path, *path.rglob("*/")]:
        if directory.is_dir(follow_symlinks=False) and not (directory / "submission.toml").exists():
            delete_if_archived(directory, predicate)
    for file in [path, *path.rglob("*")]:
        if file.is_file() and not file.is_symlink():
            with suppress(PermissionError):
                if predicate(hash_file(file)):
                    file.unlink()


def _move_path(path: Path, target_path: Path) -> None:
    try:
        shutil.move(path, target_path)
    except shutil.Error:
        # A move between file systems copies first, so each retry would leave another partial copy.
        shutil.rmtree(target_path, ignore_errors=True)
        raise GovernanceError(
            f"{escape_surrogates(str(path))} cannot be copied to {target_path.parent}"
        ) from None


def _find_unused_path(directory: Path, name: str) -> Path:
    directory.mkdir(0o700, exist_ok=True)
    # Truncated so that a suffix fits within the file name limit.
    name = os.fsdecode(os.fsencode(name)[:200])
    paths = (directory / (f"{name}.{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))
