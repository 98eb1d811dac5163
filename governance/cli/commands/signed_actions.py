"""The commands that a reviewer signs. Each requires --user, a password and --reason."""

from typing import Annotated

from governance.cli.context import Context, open_workspace, read_credentials
from governance.cli.output import print_line, print_result
from governance.cli.parameters import (
    DeviceArgument,
    ReasonOption,
    VersionArgument,
    create_group,
    declare_argument,
    declare_option,
)
from governance.errors import RefusedError
lazy from governance.cli.formatters import print_rule_results
lazy from governance.workspace import Preview, Review, Signer, Target, Workspace, get_action

review_group = create_group("Accept or decline a candidate that is held for clinical review.")
conditions_group = create_group("Close a conditional approval.")
capa_group = create_group("Show, update or close a device's open CAPA.")


def preview_and_sign(
    context: Context, kind: str, device: str, reason: str, target: Target = "", /, **values: str | None
) -> None:
    """Print the preview of the action `kind` on `target`, read the password, and sign with `reason`.

    Signing fails if the state of `device` has changed since the preview. `values` go to the action.
    """
    # No login here: signing verifies the password itself, so it is hashed only once.
    workspace = Workspace(context.obj.home)
    preview = workspace.preview_action(kind, device, target)
    if not context.obj.as_json:
        _print_preview(preview)
    signer = Signer(*read_credentials(context), reason, preview.subject.seq, preview.state_token)
    entry = workspace.perform_action(kind, device, signer, target, **values)
    signature = entry.signature
    signed_at = f"{signature.time:%Y-%m-%d %H:%M} UTC"
    message = f"{signature.meaning}. Signed by {signature.full_name} on {signed_at} (entry {entry.seq})."
    print_result(context, entry, message)


def _print_preview(preview: Preview) -> None:
    print_line(f"{preview.title} (entry {preview.subject.seq})", bold=True)
    if "review" in preview.details and not preview.details["assessment_error"]:
        _print_review(preview.details["review"])
    else:
        print_line("\n".join(preview.subject.summary))


def _print_review(review: Review) -> None:
    print_line(f"{review.held.version} was held in iteration {review.held.iteration}:", bold=True)
    print_rule_results([rule for rule in review.entry.rules if rule.then != "ALARM"], review.entry.holds)
    print_line("Under the policy now in force:", bold=True)
    print_rule_results(review.rules, review.holds)
    print_line(f"Alarms with it or since: {', '.join(f'entry {seq}' for seq in review.alarms) or 'none'}.")
    if review.conditions:
        print_line(f"Accepting it carries the conditions of {', '.join(review.conditions)}.")


def sign_action(
    context: Context,
    kind: Annotated[str, declare_argument("KIND", "The entry kind, such as suspension.")],
    device: DeviceArgument,
    reason: ReasonOption,
    target: Annotated[str, declare_argument("[TARGET]", "A version, or a report's entry.")] = "",
) -> None:
    """Sign any action, identified by the KIND of its entry."""
    if not target.strip() and get_action(kind).has_target:
        expected = "a report's entry" if kind == "report_approval" else "a version"
        raise RefusedError(f"TARGET ({expected}) is required: governance sign {kind} DEVICE TARGET")
    preview_and_sign(context, kind, device, reason, target)


@review_group.command("show")
def show_review(context: Context, device: DeviceArgument, version: VersionArgument) -> None:
    """Show why VERSION is held, its results under the active policy, and the alarms since."""
    review = open_workspace(context).review(device, version)
    print_result(context, review, lambda: _print_review(review))


@review_group.command("accept")
def accept_version(
    context: Context, device: DeviceArgument, version: VersionArgument, reason: ReasonOption
) -> None:
    """Release VERSION. Refused while a REJECT rule fires or is undetermined."""
    preview_and_sign(context, "acceptance", device, reason, version)


@review_group.command("decline")
def decline_version(
    context: Context, device: DeviceArgument, version: VersionArgument, reason: ReasonOption
) -> None:
    """Decline VERSION, so that it is not released."""
    preview_and_sign(context, "decline", device, reason, version)


@conditions_group.command("close")
def close_conditions(
    context: Context, device: DeviceArgument, version: VersionArgument, reason: ReasonOption
) -> None:
    """Sign that the conditions of the approval of VERSION are met."""
    preview_and_sign(context, "conditions_closed", device, reason, version)


def acknowledge_alarm(context: Context, device: DeviceArgument, reason: ReasonOption) -> None:
    """Acknowledge the open alarm of DEVICE."""
    preview_and_sign(context, "acknowledgement", device, reason)


def roll_back_release(
    context: Context, device: DeviceArgument, version: VersionArgument, reason: ReasonOption
) -> None:
    """Release the earlier, cleared VERSION again, and withdraw the versions released since."""
    preview_and_sign(context, "rollback", device, reason, version)


def suspend_device(context: Context, device: DeviceArgument, reason: ReasonOption) -> None:
    """Prevent every version of DEVICE from passing the gate."""
    preview_and_sign(context, "suspension", device, reason)


def resume_device(context: Context, device: DeviceArgument, reason: ReasonOption) -> None:
    """End the suspension of DEVICE."""
    preview_and_sign(context, "resumption", device, reason)


@capa_group.command("show")
def show_capa(context: Context, device: DeviceArgument) -> None:
    """Show the open CAPA of DEVICE: the entries that raised it, and its recorded fields."""
    result = open_workspace(context).open_capa(device)

    def print_text() -> None:
        capa = result.capa
        print_line(f"{capa.id}, open since {capa.time:%Y-%m-%d}, due {capa.due:%Y-%m-%d}", bold=True)
        print_line(f"Raised by {', '.join(f'entry {seq}' for seq in result.raised_by)}.")
        for name, text in result.plan.model_dump(exclude={"due"}).items():
            print_line(f"{name.capitalize()}: {text or 'not recorded'}")

    print_result(context, result, print_text)


@capa_group.command("update")
def update_capa(
    context: Context,
    device: DeviceArgument,
    reason: ReasonOption,
    cause: Annotated[str | None, declare_option("--cause TEXT", "The root cause.")] = None,
    action: Annotated[
        str | None, declare_option("--action TEXT", "The corrective or preventive action.")
    ] = None,
    owner: Annotated[str | None, declare_option("--owner NAME", "The person responsible.")] = None,
    due_date: Annotated[str | None, declare_option("--due DATE", "The due date.")] = None,
    reportability: Annotated[
        str | None, declare_option("--reportability TEXT", "Whether it must be reported, where, and why.")
    ] = None,
    effectiveness: Annotated[
        str | None, declare_option("--effectiveness TEXT", "How the action's effectiveness was verified.")
    ] = None,
) -> None:
    """Update the open CAPA of DEVICE. An omitted option keeps its value; an empty string clears it."""
    preview_and_sign(
        context,
        "capa_update",
        device,
        reason,
        owner=owner,
        due=due_date,
        cause=cause,
        action=action,
        reportability=reportability,
        effectiveness=effectiveness,
    )


@capa_group.command("close")
def close_capa(context: Context, device: DeviceArgument, reason: ReasonOption) -> None:
    """Close the open CAPA of DEVICE, which ends a release freeze."""
    preview_and_sign(context, "capa_closure", device, reason)
