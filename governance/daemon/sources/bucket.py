"""List the submissions under a bucket prefix, and remove them after evaluation."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from governance.daemon.submissions import SubmissionResult, submit_input
from governance.errors import RefusedError
from governance.evidence.directories import SUCCESS_MARKER, Part, is_disposable
from governance.evidence.remote import Location
from governance.evidence.sources import download_location
from governance.hashing import hash_values
from governance.history.entries import Iteration
from governance.workspace import Workspace

REFUSED_PREFIX = "refused"
MAX_NAME_BYTES = 255


class RemoteSubmission(NamedTuple):
    """One object, or the objects of a directory of parts. Their paths are relative to the drop location."""

    name: str
    objects: list[Part]
    modified_time: float


def open_location(uri: str) -> Location:
    """Return the drop location at `uri`."""
    return Location(uri, "the drop location")


def list_submissions(location: Location) -> list[RemoteSubmission]:
    """Return each object in `location`, and each directory of parts that has its success marker."""
    groups = defaultdict(list)
    with location.translate_errors():
        for metadata in location.list_objects():
            groups[metadata["path"].partition("/")[0]].append(metadata)
    submissions = []
    for name, group in groups.items():
        objects = sorted(Part(item["path"], item["size"], item["e_tag"] or "") for item in group)
        # An empty object can be a directory placeholder.
        is_file = [(part.path, part.size > 0) for part in objects] == [(name, True)]
        if is_file or any(part.path == f"{name}/{SUCCESS_MARKER}" for part in objects):
            modified_time = max(item["last_modified"] for item in group).timestamp()
            submissions.append(RemoteSubmission(name, objects, modified_time))
    return submissions


def process_submission(
    workspace: Workspace,
    device: str,
    location: Location,
    submission: RemoteSubmission,
    evaluate_path: Callable[[Path, Workspace], list[Iteration]],
) -> SubmissionResult:
    """Evaluate `submission` for `device` in `workspace` with `evaluate_path`.

    Then delete its objects from `location`, or move them under refused/ if it is refused.
    """
    name = submission.name
    source = location.join(name)

    def download_and_evaluate(keyed_workspace: Workspace) -> list[Iteration]:
        if len(name.encode()) > MAX_NAME_BYTES:
            raise RefusedError(f"the object's name is longer than {MAX_NAME_BYTES} bytes")
        with workspace.store.create_scratch_directory() as directory:
            download_location(source, path := directory / name)
            return evaluate_path(path, keyed_workspace)

    key = hash_values(
        "refusal", device, name, submission.modified_time, [part.version for part in submission.objects]
    )
    result, refusal = submit_input(workspace, name, device, download_and_evaluate, key)
    if submission not in list_submissions(location):
        return result  # It was overwritten concurrently, and the next poll processes the new version.
    # The marker is removed first, so that a crash cannot leave a partial directory that appears complete.
    paths = sorted(
        (part.path for part in submission.objects), key=lambda path: path != f"{name}/{SUCCESS_MARKER}"
    )
    with location.translate_errors():
        if refusal:
            target = location.get_key(f"{REFUSED_PREFIX}/{key[:12]}")
            location.store.put(
                f"{target}/{name}.reason.txt", f"{refusal}\n".encode(errors="backslashreplace")
            )
            for path in paths:
                if path != name or len(paths) == 1:
                    location.store.rename(location.get_key(path), f"{target}/{path}")
        else:
            for path in paths:
                if path == name or is_disposable(path.removeprefix(f"{name}/")):
                    location.store.delete(location.get_key(path))
    return result
