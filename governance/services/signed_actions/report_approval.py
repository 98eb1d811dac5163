"""The signed approval of an issued report."""

from hashlib import file_digest
from pathlib import Path

from governance.audit.queries import LogReader
from governance.errors import NotFoundError, RefusedError
from governance.filesystem import FilePath, expand_user_path
from governance.history.entries import Report, SignedActionEntry
from governance.history.records import Record, SignatureRecord, stream_records
from governance.history.repository import DeviceHistory
from governance.services.signed_actions.signing import SignedAction, Signing, Subject, Target


class _HashRecord(Record):
    sha256: str


def _get_report(history: DeviceHistory, target: Target) -> Report:
    """Return the report for `target`: a path object, or a seq as text. Client text is never opened."""
    report = None
    if not isinstance(target, str):
        report = find_report_by_hash(history.reader, hash_file(target))
    elif target.isdecimal() and (entry := history.reader.get(int(target)))["kind"] == "report":
        report = Report.model_validate(entry)
    if report is None or report.device != history.device:
        raise NotFoundError(
            f"the target is not a report that was issued for {history.device}; expected a report's "
            "entry number or file"
        )
    return report


def _get_approval_subject(history: DeviceHistory, target: Target) -> Subject:
    report = _get_report(history, target)
    summary = [f"The {report.type} report {report.file}, with SHA-256 {report.sha256}."]
    return Subject(report.seq, summary, authored_seq=report.seq)


def _apply_approval(signing: Signing) -> SignedActionEntry:
    report = Report.model_validate(signing.tx.get(signing.subject.seq))
    if report.draft:
        raise RefusedError(f"a draft cannot be approved; it lacks {', '.join(report.missing[:5])}")
    name = signing.context.actor["name"]
    for record in signing.history.find_records(SignatureRecord, kind="report_approval", after=report.seq):
        if (record.signature.signed_seq, record.signature.name) == (report.seq, name):
            raise RefusedError(f"{name} has already approved this report, in entry {record.seq}")
    return signing.sign(f"Report approved (SHA-256 {report.sha256[:16]})", signing.history.state)


APPROVE_REPORT: SignedAction = SignedAction(
    kind="report_approval",
    page="report",
    title="Approve the report",
    get_subject=_get_approval_subject,
    get_details=lambda context, history, target: {"report": _get_report(history, target)},
    apply=_apply_approval,
    has_target=True,
)


def find_report_by_hash(reader: LogReader, sha256: str) -> Report | None:
    """Return the first issued report in `reader` whose file has the hash `sha256`."""
    for record in stream_records(reader, _HashRecord, kind="report"):
        if record.sha256 == sha256:
            return Report.model_validate(reader.get(record.seq))
    return None


def hash_file(file: FilePath) -> str:
    """Return the hexadecimal SHA-256 of `file`."""
    try:
        with expand_user_path(file).open("rb") as stream:
            return file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise RefusedError(f"cannot be read: {error.strerror}", file=Path(file).name) from error
