"""The `audit` commands about evidence: `replay`, `history`, `erase`, `erase-patient` and `record-loss`."""

from typing import Annotated

import typer

from governance.cli.context import Context, open_workspace, read_secret
from governance.cli.output import print_line, print_result, print_table, show_progress
from governance.cli.parameters import (
    DeviceArgument,
    ReasonOption,
    create_group,
    declare_argument,
    declare_option,
)
lazy from governance.cli.formatters import format_figure

commands = create_group()


@commands.command("replay")
def replay_device(context: Context, device: DeviceArgument) -> None:
    """Recompute every iteration of DEVICE from the stored evidence. Exits 1 if any result differs."""
    workspace = open_workspace(context)
    with show_progress(workspace):
        result = workspace.replay(device)

    def print_text() -> None:
        summary = f"{len(result.differences)} differences" if result.differences else "no difference"
        print_line(f"Recomputed {result.recomputed} entries of {device}: {summary}.", bold=True)
        for finding in result.differences:
            label = "State" if finding.iteration is None else f"Iteration {finding.iteration}"
            print_line(f"  {label} (entry {finding.seq}): {finding.what}")
        for finding in result.not_recomputed:
            label = f"Iteration {finding.iteration}"
            print_line(f"  {label} (entry {finding.seq}) can no longer be recomputed: {finding.what}")
        if result.method_changes:
            print_line("\nEarlier results that a corrected method changes (not differences)", bold=True)
        for change in result.method_changes:
            print_line(f"  Iteration {change.iteration} (entry {change.seq}): {change.what}")

    print_result(context, result, print_text)
    raise typer.Exit(1 if result.differences else 0)


@commands.command("history")
def show_figure_history(
    context: Context,
    device: DeviceArgument,
    figure_name: Annotated[str, declare_argument("FIGURE", "Such as field.sensitivity.")],
    limit: Annotated[int | None, declare_option("--limit N", "Only the last N values.", ge=1)] = None,
) -> None:
    """Print FIGURE over time: batches by period with their latest labels, candidates in submission order."""
    points = open_workspace(context).figure_history(device, figure_name, limit)

    def print_text() -> None:
        rows = []
        for point in points:
            time_label = point.period.label if point.period else f"{point.time:%Y-%m-%d}"
            rows.append((point.iteration, time_label, point.version, format_figure(point), point.n))
        if rows:
            print_table(("Iteration", "When", "Version", figure_name, "Cases"), rows)
        else:
            print_line("None yet.")

    print_result(context, points, print_text)


@commands.command("erase")
def erase_file(
    context: Context,
    sha256: Annotated[str, declare_argument("SHA256", "The file's hash, as recorded in its entry.")],
    reason: ReasonOption,
) -> None:
    """Erase the evidence file SHA256 permanently. The log records the erasure, and still verifies."""
    entry = open_workspace(context).erase(sha256, reason)
    message = (
        f"Erased {entry['erased']} (entry {entry['seq']}). Backups and the sender's copies still hold it."
    )
    print_result(context, entry, message)


@commands.command("erase-patient")
def erase_patient(
    context: Context,
    reason: ReasonOption,
    patient_id: Annotated[
        str | None,
        declare_argument("[ID]", "Omit it to be prompted, which keeps it out of the shell history."),
    ] = None,
    device: Annotated[
        str | None, declare_option("--device DEVICE", "Search only this device's files.")
    ] = None,
    dry_run: Annotated[bool, declare_option("--dry-run", "List the files and erase nothing.")] = False,
) -> None:
    """Erase every file that contains the patient ID, and record the erasure without the id."""
    workspace = open_workspace(context)
    if patient_id is None:
        patient_id = read_secret("The patient's id", "GOVERNANCE_PATIENT_ID", confirm=True)
    with show_progress(workspace):
        result = workspace.erase_patient(patient_id, reason, device=device, dry_run=dry_run)

    def print_text() -> None:
        if not result.erased:
            print_line("No file to erase holds that id.", bold=True)
        else:
            print_line("Would erase:" if dry_run else f"Erased (entry {result.seq}):", bold=True)
        for file in result.erased:
            if file.sha256 and file.roles:
                print_line(f"  {file.sha256[:12]}: {', '.join(file.roles)} of {', '.join(file.devices)}")
            else:
                print_line(f"  {file.path}")
        print_line("Not erased:", bold=True)
        for remaining_copy in result.remaining:
            print_line(f"  {remaining_copy.location}: {remaining_copy.explanation}.")
        for status in workspace.fleet():
            for warning in status.evidence_warnings:
                print_line(f"{status.device}: {warning}", outcome="UNDETERMINED")

    print_result(context, result, print_text)


@commands.command("record-loss")
def record_loss(
    context: Context,
    reason: ReasonOption,
    sha256: Annotated[
        str | None, declare_argument("[SHA256]", "One file; by default, every missing or damaged file.")
    ] = None,
) -> None:
    """Record that evidence is missing or damaged, so that verification and backups succeed again."""
    entries = open_workspace(context).record_loss(reason, sha256)

    def print_text() -> None:
        for entry in entries:
            print_line(f"Recorded that {entry['sha256']} is {entry['problem']} (entry {entry['seq']}).")

    print_result(context, entries, print_text)
