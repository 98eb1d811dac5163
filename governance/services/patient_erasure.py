"""Erasing every file that contains one patient. The patient id is never written anywhere."""

from collections.abc import Iterator
from contextlib import suppress
from copy import replace
from pathlib import Path

from governance.audit.erasures import load_erasure_record
from governance.base_models import StoredModel
from governance.errors import RefusedError
from governance.history.events import ErasureRequestEvent
from governance.services.context import WorkspaceContext, validate_reason
from governance.services.erasure import erase_files
lazy from governance.services.patient_search import PatientSearch, SearchedFile, contains_id

_EXTERNAL_COPIES = "Backups, senders' copies, source databases and object storage"


class ErasedFile(StoredModel):
    """A file that a patient erasure deletes."""

    # Relative to the workspace.
    path: str
    # For an evidence file: its hash, its roles in the log, and its devices.
    sha256: str | None
    roles: list[str]
    devices: list[str]


class RemainingCopy(StoredModel):
    """A location that may still contain the patient after an erasure."""

    location: str
    explanation: str


class PatientErasure(StoredModel):
    """The result of `erase_patient`."""

    # The `erasure_request` entry. None in a dry run, and when there was nothing to erase.
    seq: int | None
    erased: list[ErasedFile]
    remaining: list[RemainingCopy]


def erase_patient(
    context: WorkspaceContext,
    patient_id: str,
    reason: str,
    *,
    device: str | None = None,
    dry_run: bool = False,
) -> PatientErasure:
    """Erase every file that contains `patient_id`, and record `reason`.

    `device` limits the search to that device's files. With `dry_run`, only list the files.
    """
    context.require_permission("manage")
    reason = validate_reason(reason, "an erasure")
    if not (patient_id := str(patient_id).strip()):
        raise RefusedError("patient_id must not be empty")
    search = PatientSearch(context, patient_id, device)
    if contains_id(reason, {patient_id}) or search.is_named_in(reason):
        raise RefusedError("the reason is recorded permanently, so it must not contain the patient's id")
    if len(search.matched_devices) > 1 and not search.is_distinctive:
        names = ", ".join(sorted(search.matched_devices))
        raise RefusedError(
            f"patient_id is ambiguous: a short id may belong to different patients in {names}; pass --device"
        )

    targets = {
        file.path: file for file in search.files if file.is_match and _is_erasable(context, search, file)
    }
    # A reason file quotes a cell or a row of the refused file or directory beside it.
    reason_paths = {Path(f"{refused}.reason.txt") for path in targets for refused in (path, *path.parents)}
    targets |= {
        file.path: file
        for file in search.files
        if file.path in reason_paths and search.is_archived(file.path)
    }
    result = PatientErasure(
        seq=None,
        erased=[_describe_file(context, file) for file in targets.values()],
        remaining=list(_list_remaining_copies(context, search, targets)),
    )
    if dry_run or not (targets or load_erasure_record(context.log).pending):
        return result
    hashes = [file.sha256 for file in targets.values() if file.sha256]
    copies = [path for path, file in targets.items() if not file.sha256]

    def delete_copies() -> None:
        for path in sorted(copies, key=lambda path: path not in reason_paths):
            path.unlink(missing_ok=True)
            for directory in search.list_archived_paths(path.parent):
                with suppress(OSError):  # The directory is not empty.
                    directory.rmdir()
        context.store.delete_orphaned_caches()

    event = ErasureRequestEvent(
        files=sorted(hashes), reason=reason, scope="patient", other_file_count=len(copies)
    )
    request, _ = erase_files(context, event, delete_copies)
    return replace(result, seq=request["seq"])


def _is_erasable(context: WorkspaceContext, search: PatientSearch, file: SearchedFile) -> bool:
    # An inbox submission with a missing file is refused; a deleted drop file would go unreported.
    return (
        bool(file.sha256) or search.is_archived(file.path) or file.path.is_relative_to(context.home / "inbox")
    )


def _describe_file(context: WorkspaceContext, file: SearchedFile) -> ErasedFile:
    devices = sorted({device for device, _ in file.layouts}) if file.roles else []
    return ErasedFile(
        path=_format_path(context, file.path), sha256=file.sha256, roles=sorted(file.roles), devices=devices
    )


def _list_remaining_copies(
    context: WorkspaceContext, search: PatientSearch, targets: dict[Path, SearchedFile]
) -> Iterator[RemainingCopy]:
    for file in search.files:
        location, explanation = _format_path(context, file.path), file.warning
        if file.is_match:
            explanation = "it contains the patient, but is not a submitted file; delete it or remove the rows"
        elif not file.sha256 and search.is_named_in(location):
            explanation = "its name contains the id"
        if explanation and file.path not in targets:
            yield RemainingCopy(location=location, explanation=explanation)
    for page in context.log.iter_bodies(context.log.size):
        for row in page:
            if search.is_named_in(row[-1].decode()):
                explanation = "the id is in a reason or a file name, and entries are never rewritten"
                yield RemainingCopy(location=f"Audit entry {row[0]}", explanation=explanation)
    yield RemainingCopy(location=_EXTERNAL_COPIES, explanation="they are outside the workspace")


def _format_path(context: WorkspaceContext, path: Path) -> str:
    relative_path = path.relative_to(context.home) if path.is_relative_to(context.home) else path
    return str(relative_path).encode(errors="backslashreplace").decode()
