"""Issuing, checking and approving reports, and recording the dossier. Rendering is imported on use."""

from collections.abc import Callable
from copy import replace
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from governance.errors import GovernanceError, NotFoundError, RefusedError
from governance.filesystem import FilePath, expand_user_path, write_atomically
from governance.history.entries import DossierEntry, Issue, Report, SignedActionEntry, Subject
from governance.history.records import Record, SignatureRecord
from governance.history.repository import DeviceHistory, get_device_state
from governance.periods import parse_period
from governance.reports.pdf import is_pdf, render_pdf
from governance.services.context import WorkspaceContext, validate_reason
from governance.services.signed_actions.report_approval import APPROVE_REPORT, find_report_by_hash, hash_file
from governance.services.signed_actions.signing import Signer, sign_action
from governance.toml_files import diff_texts, parse_toml, read_text
lazy from governance.audit.verify import Verification, verify_log
lazy from governance.history.dossier import Dossier
lazy from governance.history.snapshot import Ledger
lazy from governance.reports.builders.base import Contents
lazy from governance.reports.builders.comparison import build_comparison_report
lazy from governance.reports.builders.decision import build_decision_record
lazy from governance.reports.builders.pccp import build_pccp
lazy from governance.reports.builders.psur import build_psur
lazy from governance.reports.renderer import PdfRenderer, render_report


class _SubjectRecord(Record, Subject):
    pass


class Reports:
    """Report and dossier operations.

    `out` is written as one HTML file if it ends in .html, otherwise as a PDF. `templates` is a directory of
    overrides. With an idempotency `key`, a repeated call writes the same file and returns the same entry.
    """

    def __init__(self, context: WorkspaceContext) -> None:
        self._context = context
        self.pdf_renderer: PdfRenderer = render_pdf

    def decision(
        self,
        device: str,
        iteration: int,
        out: FilePath,
        *,
        templates: FilePath | None = None,
        key: str | None = None,
    ) -> Report:
        """Write the decision report for `iteration` of `device` to `out`.

        `templates` is a directory of template overrides, and `key` is an idempotency key.
        """
        return self._issue_report(
            device, lambda snapshot: build_decision_record(snapshot, iteration), out, templates, key
        )

    def psur(
        self,
        device: str,
        period: str,
        out: FilePath,
        *,
        templates: FilePath | None = None,
        key: str | None = None,
    ) -> Report:
        """Write the periodic safety update report of `device` for `period` (START/END) to `out`.

        `templates` is a directory of template overrides, and `key` is an idempotency key.
        """
        return self._issue_report(
            device,
            lambda snapshot: build_psur(snapshot, parse_period(period, snapshot.zone)),
            out,
            templates,
            key,
        )

    def pccp(
        self, device: str, out: FilePath, *, templates: FilePath | None = None, key: str | None = None
    ) -> Report:
        """Write the predetermined change control plan of `device`, with every modification, to `out`.

        `templates` is a directory of template overrides, and `key` is an idempotency key.
        """
        return self._issue_report(device, build_pccp, out, templates, key)

    def comparison(
        self,
        device: str,
        out: FilePath,
        seq: int | None = None,
        *,
        templates: FilePath | None = None,
        key: str | None = None,
    ) -> Report:
        """Write the report of the comparison in entry `seq` (default: the latest of `device`) to `out`.

        `templates` is a directory of template overrides, and `key` is an idempotency key.
        """
        return self._issue_report(
            device, lambda snapshot: build_comparison_report(snapshot, seq), out, templates, key
        )

    def check(self, file: FilePath) -> Issue:
        """Return whether exactly `file` was issued, with its approvals and any later issues."""
        self._context.require_permission("read")
        log = self._context.log
        signed_size = self._verify_log().signed_size
        file_sha256 = hash_file(file)
        if (report := find_report_by_hash(log, file_sha256)) is None or report.seq >= signed_size:
            return Issue(sha256=file_sha256)
        history = DeviceHistory(log, report.device)
        approvals = history.find_records(SignatureRecord, kind="report_approval", before=signed_size)
        later_reports = history.find_records(
            _SubjectRecord, kind="report", after=report.seq, before=signed_size
        )
        return Issue(
            sha256=file_sha256,
            report=report,
            approvals=[record.signature for record in approvals if record.signature.signed_seq == report.seq],
            later=[
                record.seq for record in later_reports if Subject(**dict(record)) == Subject(**dict(report))
            ],
        )

    def approve(self, device: str, report: FilePath | int, by: Signer) -> SignedActionEntry:
        """Sign the issued `report` (file or entry seq) of `device` as `by`. A draft cannot be approved."""
        target = str(report) if isinstance(report, int) else Path(report)
        return sign_action(self._context, APPROVE_REPORT, device, by, target)

    def record_dossier(self, path: FilePath, reason: str | None = None) -> DossierEntry:
        """Record the dossier at `path` for the device that it names. A change needs a `reason`."""
        context = self._context
        context.require_permission("submit")
        text = read_text(path)
        device = parse_toml(text, Dossier, Path(path).name).device.id
        with context.record_refusals("dossier", device), context.log.transaction() as tx:
            get_device_state(tx, device)
            stored_entry = tx.find_last(device=device, kind="dossier")
            previous_dossier = DossierEntry.model_validate(stored_entry) if stored_entry else None
            if previous_dossier and previous_dossier.text == text:
                return replace(previous_dossier, repeated=True)
            entry = DossierEntry(
                **context.create_header(tx),
                device=device,
                text=text,
                sha256=sha256(text.encode()).hexdigest(),
                reason=validate_reason(reason, "a change of dossier (--reason)")
                if previous_dossier or reason
                else "",
                replaces=previous_dossier.seq if previous_dossier else None,
                diff=diff_texts(previous_dossier.text, text) if previous_dossier else "",
            )
            return context.append_entry(tx, entry)

    def dossier(self, device: str) -> DossierEntry:
        """Return the current dossier of `device`."""
        self._context.require_permission("read")
        get_device_state(self._context.log, device)
        if not (entry := self._context.log.find_last(device=device, kind="dossier")):
            raise NotFoundError(f"{device} has no dossier; record one with `governance dossier record FILE`")
        return DossierEntry.model_validate(entry)

    def _issue_report(
        self,
        device: str,
        build_contents: Callable[[Ledger], Contents],
        out: FilePath,
        templates: FilePath | None,
        key: str | None,
    ) -> Report:
        context = self._context
        context.require_permission("read")
        output_path = self._resolve_output_path(out)
        template_directory = self._resolve_template_directory(templates)
        verification = self._verify_log()
        if key is not None and (existing_entry := context.log.find_by_key(key)):
            return self._write_output(Report.model_validate(existing_entry | {"repeated": True}), output_path)
        get_device_state(context.log, device)
        context.progress("Writing the report")
        snapshot = Ledger(context.log, device, verification.signed_size, context.log.clock())
        contents = build_contents(snapshot)
        is_pdf_output = is_pdf(output_path)
        data = render_report(
            contents, snapshot, verification, template_directory, self.pdf_renderer if is_pdf_output else None
        )
        with TemporaryDirectory() as temporary_directory:
            (temporary_path := Path(temporary_directory) / "report").write_bytes(data)
            with (
                context.store.stage(temporary_path, "report") as staged_file,
                context.log.transaction() as tx,
            ):
                entry = Report(
                    **context.create_header(tx),
                    **dict(contents.subject),
                    device=device,
                    key=key,
                    file=output_path.name,
                    sha256=staged_file.evidence.sha256,
                    draft=bool(contents.missing),
                    missing=contents.missing,
                    log_size=verification.signed_size,
                    log_root=tx.get_root(verification.signed_size).hex(),
                    evidence={
                        "report": replace(staged_file.evidence, format="pdf" if is_pdf_output else "html")
                    },
                )
                # Another process may have issued it concurrently.
                if key is not None and (existing_entry := tx.find_by_key(key)):
                    entry = Report.model_validate(existing_entry | {"repeated": True})
                else:
                    staged_file.persist()
                    entry = context.append_entry(tx, entry)
        return self._write_output(entry, output_path)

    def _write_output(self, report: Report, path: Path) -> Report:
        """Copy `report` from the evidence store to `path`, so that no file exists without its entry."""
        stored_path = self._context.store.open(report.evidence["report"]).path
        try:
            with write_atomically(path) as file:
                file.write(stored_path.read_bytes())
        except GovernanceError as error:
            raise GovernanceError(
                f"{error}. The report is issued as entry {report.seq}, and stored as {stored_path}"
            ) from error
        return report

    def _verify_log(self) -> Verification:
        self._context.progress("Checking the log")
        verification = verify_log(self._context.log, evidence=False)
        if verification.signed_size < verification.size:
            # An empty transaction signs the entries that a killed writer left unsigned.
            with self._context.log.transaction():
                pass
            verification = verify_log(self._context.log, evidence=False)
        return verification

    def _resolve_output_path(self, out: FilePath) -> Path:
        path = expand_user_path(out).resolve()
        is_in_workspace = (
            path.is_relative_to(self._context.home.resolve()) or path == self._context.log.key_file.resolve()
        )
        if path.is_dir() or (path.exists() and not path.is_file()):
            raise RefusedError(
                "is not a regular file; expected an output path such as report.pdf", file=str(path)
            )
        if is_in_workspace and path.suffix.lower() not in (".pdf", ".html", ".htm"):
            raise RefusedError(
                "inside the workspace, a report's name must end in .pdf or .html", file=str(path)
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise GovernanceError(f"cannot write {path}: {error.strerror}") from error
        return path

    def _resolve_template_directory(self, templates: FilePath | None) -> Path | None:
        directory = expand_user_path(templates or self._context.home / "templates")
        if templates and not directory.is_dir():
            raise RefusedError("is not a directory of templates", file=str(directory))
        return directory if directory.is_dir() else None
