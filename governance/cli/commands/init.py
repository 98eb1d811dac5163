"""The `init` and `register` commands."""

from typing import Annotated

from governance.cli.context import Context, open_workspace
from governance.cli.output import print_line, print_result, show_progress
from governance.cli.parameters import (
    PolicyArgument,
    TaskOption,
    ThresholdOption,
    declare_option,
    parse_assignments,
)
from governance.cli.policy_warnings import print_unconfirmed_rules
lazy from governance.history.entries import Registration
lazy from governance.workspace import Workspace


def create_workspace(
    context: Context,
    sample: Annotated[
        str | None, declare_option("--from FILE", "Draft the policy from this file's columns.")
    ] = None,
    task: TaskOption = None,
    threshold: ThresholdOption = None,
) -> None:
    """Create a workspace, with a starter policy to edit."""
    workspace = Workspace.create(context.obj.home, sample=sample, task=task, threshold=threshold)
    policy_path = workspace.home / "policy.toml"
    advice = workspace.views.get_database_advice()
    lines = [f"Started a workspace in {workspace.home}."]
    if advice:
        lines.append(advice)
    lines.append(
        f"Next, edit {policy_path} and run: governance register {policy_path} --golden {sample or 'FILE'}"
    )
    print_result(context, {"home": workspace.home, "policy": policy_path, "advice": advice}, "\n".join(lines))


def register_device(
    context: Context,
    policy_path: PolicyArgument,
    golden: Annotated[
        str | None, declare_option("--golden FILE", "The labelled cases that candidates are tested on.")
    ] = None,
    deployed_version: Annotated[
        str | None,
        declare_option("--in-use VERSION", "The deployed version; the golden file has its scores."),
    ] = None,
    reason: Annotated[
        str | None, declare_option("--reason TEXT", "The reason for changing the policy or the golden set.")
    ] = None,
    scores: Annotated[
        list[str] | None,
        declare_option("--scores VERSION=FILE", "A version's scores on a new golden set. Repeatable."),
    ] = None,
) -> None:
    """Register the device in POLICY, or change its policy or golden set."""
    files_by_version = parse_assignments(scores, "--scores VERSION=FILE")
    workspace = open_workspace(context)
    with show_progress(workspace):
        entry = workspace.register(
            policy_path, golden=golden, in_use=deployed_version, reason=reason, scores=files_by_version
        )
    print_result(context, entry, lambda: _print_registration(entry))


def _print_registration(entry: Registration) -> None:
    device = entry.device
    if not entry.in_force:
        print_line(
            f"The change to {device} is recorded (entry {entry.seq}), and is NOT in force yet.", bold=True
        )
        print_line(f"A reviewer must sign it: governance policy approve {device} --user NAME --reason TEXT")
    elif entry.repeated:
        print_line(f"Nothing changed: this is the policy in force for {device} (entry {entry.seq}).")
    else:
        print_line(
            f"{'Changed' if entry.replaces else 'Registered'} {device} (entry {entry.seq}).", bold=True
        )
    if entry.diff and not entry.repeated:
        print_line(entry.diff)
    print_unconfirmed_rules(Workspace.find_unconfirmed_rules(entry.text))
    if not (golden := entry.golden):
        print_line("It has no golden set, so it takes --figures only.")
        return
    positives = "" if golden.positives is None else f", {golden.positives:,} of them positive"
    print_line(f"Golden set: {golden.rows:,} cases{positives}, locked as {golden.file.sha256[:12]}.")
    if golden.unwatched:
        print_line(f"Too few values to watch for drift: {', '.join(golden.unwatched)}.")
    if entry.version:
        print_line(f"{entry.version} is in use and is the reference. No approval is implied.")
