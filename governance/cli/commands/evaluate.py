"""The commands that pipelines run: `evaluate`, `labels`, `gate` and `deployed`."""

from pathlib import Path
from typing import Annotated

import typer

from governance.cli.context import Context, open_workspace
from governance.cli.output import print_line, print_result, show_progress
from governance.cli.parameters import DeviceArgument, VersionArgument, declare_argument, declare_option
lazy from governance.cli.formatters import print_iteration

_EXIT_CODES_BY_ALARM = {"CLEAR": 0, "ALARM": 5, "UNDETERMINED": 6}


def evaluate_submission(
    context: Context,
    device: DeviceArgument,
    candidate: Annotated[
        str | None, declare_option("--candidate FILE", "A new version's scores on the golden set.")
    ] = None,
    version: Annotated[str | None, declare_option("--version NAME", "The candidate's name.")] = None,
    threshold: Annotated[
        float | None, declare_option("--threshold T", "The score at which a case is flagged.")
    ] = None,
    training: Annotated[
        str | None, declare_option("--training FILE", "The ids of the candidate's training cases.")
    ] = None,
    batch: Annotated[
        str | None, declare_option("--batch FILE", "Field cases, scored by the deployed version.")
    ] = None,
    period: Annotated[
        str | None, declare_option("--period START/END", "The batch's first and last day.")
    ] = None,
    scored_by: Annotated[
        str | None, declare_option("--scored-by VERSION", "The version that scored the batch.")
    ] = None,
    figures: Annotated[
        Path | None, declare_option("--figures FILE", "Metric values computed externally, as JSON.")
    ] = None,
    is_correction: Annotated[bool, declare_option("--correction", "Replace overlapping batches.")] = False,
    retest_reason: Annotated[
        str | None, declare_option("--retest REASON", "Re-evaluate a repeated submission.")
    ] = None,
) -> None:
    """Evaluate a candidate, a batch or both, and record the result.

    With a candidate, exits 0 if it may be deployed now, 3 if it is held for review, and otherwise 4.
    With a batch alone, exits 0 for CLEAR, 5 for ALARM and 6 for UNDETERMINED. Refused input exits 2.
    """
    workspace = open_workspace(context)
    with show_progress(workspace):
        entry = workspace.evaluate(
            device,
            candidate=candidate,
            version=version,
            threshold=threshold,
            training=training,
            batch=batch,
            period=period,
            scored_by=scored_by,
            figures=figures,
            correction=is_correction,
            retest=retest_reason,
        )
    gate = workspace.gate(device, entry.version) if entry.version else None
    print_result(
        context,
        entry,
        lambda: print_iteration(entry, workspace.views.load_device(device).get_policy(entry.policy), gate),
    )
    raise typer.Exit(_EXIT_CODES_BY_ALARM[str(entry.alarm)] if gate is None else gate.exit_code)


def add_labels(
    context: Context,
    device: DeviceArgument,
    labels_file: Annotated[str, declare_argument("FILE", "Ids and labels.")],
    iteration: Annotated[
        int | None, declare_option("--iteration N", "Only for this iteration's batch.")
    ] = None,
) -> None:
    """Add the late labels in FILE, and re-evaluate their batches.

    Exits 5 if any batch is ALARM, else 6 if any is UNDETERMINED, else 0.
    """
    workspace = open_workspace(context)
    with show_progress(workspace):
        entries = workspace.labels(device, labels_file, iteration)

    def print_text() -> None:
        for entry in entries:
            print_iteration(entry, workspace.views.load_device(device).get_policy(entry.policy))

    print_result(context, entries[0] if len(entries) == 1 else entries, print_text)
    exit_codes = {_EXIT_CODES_BY_ALARM[str(entry.alarm)] for entry in entries}
    raise typer.Exit(min(exit_codes - {0}, default=0))


def check_gate(context: Context, device: DeviceArgument, version: VersionArgument) -> None:
    """Check whether VERSION may be deployed now. Exits 0 if so, 3 if it is held for review, else 4."""
    gate = open_workspace(context).gate(device, version)

    def print_text() -> None:
        if gate.allowed:
            print_line(f"Yes: {version} may be deployed. {gate.why}", outcome="APPROVE")
        else:
            print_line(f"No: {version} may not be deployed. {gate.why}", outcome="REJECT")

    print_result(context, {**gate.model_dump(), "allowed": gate.allowed}, print_text)
    raise typer.Exit(gate.exit_code)


def record_deployment(
    context: Context,
    device: DeviceArgument,
    version: VersionArgument,
    deployed_at: Annotated[
        str | None, declare_option("--at TIME", "The deployment time, if not now.")
    ] = None,
) -> None:
    """Record that the released VERSION was deployed."""
    entry = open_workspace(context).deployed(device, version, deployed_at)
    message = f"{version} has been live since {entry.at:%Y-%m-%d %H:%M} UTC (entry {entry.seq})."
    print_result(context, entry, message)
