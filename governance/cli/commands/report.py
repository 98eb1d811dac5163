"""The `report` and `dossier` commands."""

import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated
lazy from concurrent.futures import ProcessPoolExecutor
lazy from multiprocessing import get_context

import typer

from governance.cli.commands.signed_actions import preview_and_sign
from governance.cli.context import Context, open_workspace
from governance.cli.output import print_line, print_result, show_progress
from governance.cli.parameters import (
    DeviceArgument,
    ReasonOption,
    create_group,
    declare_argument,
    declare_option,
)
lazy from governance.history.dossier import Dossier
lazy from governance.history.entries import Report
lazy from governance.reports import pdf
lazy from governance.toml_files import read_toml
lazy from governance.workspace import Reports

report_group = create_group("Issue, check and approve reports.")
dossier_group = create_group("Record the manufacturer's information for the reports.")

MAX_MISSING_ITEMS_LISTED = 8

FileArgument = Annotated[Path, declare_argument("FILE")]
OutputOption = Annotated[
    Path, declare_option("--out FILE", "A PDF, or one HTML file if the name ends in .html.")
]
TemplatesOption = Annotated[
    Path | None,
    declare_option("--templates DIRECTORY", "Templates and a logo. By default, the workspace's templates/."),
]


def _issue_report(context: Context, output_path: Path, write_report: Callable[[Reports], Report]) -> None:
    """Call `write_report`, which writes `output_path`, and print the entry that it returns."""
    # Layout creates many objects that all live until exit, so garbage collection only costs time.
    gc.disable()
    # Importing WeasyPrint takes as long as everything else, so a second process imports it concurrently.
    # No thread is running yet, so forking is safe, and it avoids starting two more interpreters.
    with ProcessPoolExecutor(1, get_context("fork" if sys.platform == "linux" else None)) as pool:
        if pdf.is_pdf(output_path):
            pool.submit(pdf.warm_up)
        workspace = open_workspace(context)
        reports = workspace.report
        reports.pdf_renderer = lambda *arguments: pool.submit(pdf.render_pdf, *arguments).result()
        with show_progress(workspace):
            entry = write_report(reports)
    gc.freeze()

    def print_text() -> None:
        print_line(f"Wrote {output_path}{', a DRAFT' if entry.draft else ''} (entry {entry.seq}).")
        _print_missing_items(entry.missing, MAX_MISSING_ITEMS_LISTED)

    print_result(context, entry, print_text)


def _print_missing_items(missing_items: list[str], max_count: int) -> None:
    if missing_items:
        print_line("Not supplied:", bold=True)
    for item in missing_items[:max_count]:
        print_line(f"  {item}")
    if len(missing_items) > max_count:
        print_line(f"  and {len(missing_items) - max_count} more, which the report lists")


@report_group.command("decision")
def issue_decision_report(
    context: Context,
    device: DeviceArgument,
    iteration: Annotated[int, declare_option("--iteration N", "The iteration number, from 0.")],
    output_path: OutputOption,
    templates: TemplatesOption = None,
) -> None:
    """Write the record of one iteration: the decision, its reasons and the metric values."""
    _issue_report(
        context,
        output_path,
        lambda reports: reports.decision(device, iteration, output_path, templates=templates),
    )


@report_group.command("psur")
def issue_psur(
    context: Context,
    device: DeviceArgument,
    period: Annotated[str, declare_option("--period START/END", "The report's first and last day.")],
    output_path: OutputOption,
    templates: TemplatesOption = None,
) -> None:
    """Write a periodic safety update report for DEVICE."""
    _issue_report(
        context, output_path, lambda reports: reports.psur(device, period, output_path, templates=templates)
    )


@report_group.command("pccp")
def issue_pccp(
    context: Context, device: DeviceArgument, output_path: OutputOption, templates: TemplatesOption = None
) -> None:
    """Write the change control plan of DEVICE, with the record of every modification."""
    _issue_report(
        context, output_path, lambda reports: reports.pccp(device, output_path, templates=templates)
    )


@report_group.command("comparison")
def issue_comparison_report(
    context: Context,
    device: DeviceArgument,
    output_path: OutputOption,
    seq: Annotated[
        int | None, declare_option("--seq SEQ", "The comparison's entry. By default, the latest.")
    ] = None,
    templates: TemplatesOption = None,
) -> None:
    """Write the report of a recorded comparison of models."""
    _issue_report(
        context,
        output_path,
        lambda reports: reports.comparison(device, output_path, seq, templates=templates),
    )


@report_group.command("check")
def check_report(context: Context, report_path: FileArgument) -> None:
    """Check whether exactly this FILE was issued and approved. Exits 1 if it was not issued."""
    result = open_workspace(context).report.check(report_path)

    def print_text() -> None:
        if not (entry := result.report):
            print_line(
                f"NOT ISSUED. No report in this log has the SHA-256 {result.sha256}.", outcome="REJECT"
            )
            return
        title = f"{'a DRAFT' if entry.draft else 'the'} {entry.type} report of {entry.device}"
        print_line(f"Issued on {entry.time:%Y-%m-%d %H:%M} UTC as {title} (entry {entry.seq}).", bold=True)
        for signature in result.approvals:
            signer = signature.full_name + (", who also issued it" if signature.self_review else "")
            signed_at = f"{signature.time:%Y-%m-%d %H:%M} UTC"
            print_line(f"{signature.meaning} on {signed_at} by {signer}: {signature.reason}")
        if not result.approvals:
            print_line("Nobody has approved it.")
        if result.later:
            print_line(f"It has been issued again since, last as entry {result.later[-1]}.")

    json_value = {"issued": bool(result), "approved": bool(result.approvals), **dict(result)}
    print_result(context, json_value, print_text)
    raise typer.Exit(0 if result else 1)


@report_group.command("approve")
def approve_report(
    context: Context,
    device: DeviceArgument,
    path_or_seq: Annotated[str, declare_argument("FILE", "The report's file, or its entry's number.")],
    reason: ReasonOption,
) -> None:
    """Sign the issued report FILE. A draft cannot be approved."""
    is_seq = path_or_seq.isdecimal() and not Path(path_or_seq).exists()
    preview_and_sign(context, "report_approval", device, reason, path_or_seq if is_seq else Path(path_or_seq))


@dossier_group.command("record")
def record_dossier(
    context: Context,
    dossier_path: FileArgument,
    reason: Annotated[str | None, declare_option("--reason TEXT", "The reason for the change.")] = None,
) -> None:
    """Record the dossier FILE in the log, for the device that it names."""
    entry = open_workspace(context).report.record_dossier(dossier_path, reason)
    predicate = "is unchanged since" if entry.repeated else "is recorded as"
    print_result(context, entry, f"The dossier of {entry.device} {predicate} entry {entry.seq}.")


@dossier_group.command("check")
def check_dossier(
    context: Context,
    dossier_path: FileArgument,
    period: Annotated[
        str | None, declare_option("--period START/END", "The PSUR's period. By default, the latest.")
    ] = None,
) -> None:
    """Validate the dossier FILE, and list what a PSUR and a PCCP would lack. Needs no workspace."""
    dossier = read_toml(dossier_path, Dossier)
    missing_items = dossier.list_missing_keys(period)

    def print_text() -> None:
        suffix = "" if missing_items else ", and nothing is missing"
        print_line(f"The dossier of {dossier.device.id} is valid{suffix}.")
        _print_missing_items(missing_items, len(missing_items))

    print_result(context, {"device": dossier.device.id, "missing": missing_items}, print_text)


@dossier_group.command("show")
def show_dossier(context: Context, device: DeviceArgument) -> None:
    """Print the recorded dossier of DEVICE."""
    entry = open_workspace(context).report.dossier(device)
    print_result(context, entry, entry.text.rstrip())
