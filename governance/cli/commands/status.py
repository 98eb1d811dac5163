"""The `status` command."""

from typing import Annotated

from governance.cli.context import Context, open_workspace
from governance.cli.output import print_line, print_result, print_table
from governance.cli.parameters import declare_argument, declare_option
from governance.cli.policy_warnings import print_missing_guards
from governance.errors import RefusedError
lazy from governance.workspace import Standing, Status


def show_status(
    context: Context,
    device: Annotated[str | None, declare_argument("[DEVICE]", "One device; by default, all.")] = None,
    timestamp: Annotated[
        str | None, declare_option("--at TIME", "Show the released and deployed versions at this time.")
    ] = None,
) -> None:
    """Show the status and the pending actions of DEVICE, or of every device."""
    workspace = open_workspace(context)
    if device and timestamp:
        past_status = workspace.standing(device, timestamp)
        print_result(context, past_status, lambda: _print_past_status(past_status))
    elif device:
        status = workspace.status(device)
        print_result(context, status, lambda: _print_device_status(status))
    elif timestamp:
        raise RefusedError("--at requires a device; pass the DEVICE argument")
    else:
        statuses = workspace.fleet()
        print_result(context, statuses, lambda: _print_device_list(statuses))


def _print_device_list(statuses: list[Status]) -> None:
    if not statuses:
        print_line("No device is registered yet. Run: governance register POLICY --golden FILE")
        return
    header = ("Device", "Released", "Deployed", "Alarm", "Data through", "Performance known through")
    rows = [
        (
            status.device,
            status.released,
            status.deployed,
            status.alarm,
            status.data_through,
            status.known_through,
        )
        for status in statuses
    ]
    print_table(header, [[cell or "-" for cell in row] for row in rows])
    for status in statuses:
        _print_pending_actions(status)
    for status in statuses:
        if guard_ids := [guard.id for guard in status.missing_guards]:
            print_line(f"\nThe policy of {status.device} lacks these guards: {', '.join(guard_ids)}.")


def _print_device_status(status: Status) -> None:
    print_line(f"{status.name} ({status.device})" if status.name else status.device, bold=True)
    print_line(f"Released: {status.released or 'none'}. Deployed: {status.deployed or 'none recorded'}.")
    if status.revoked:
        print_line(f"{status.released} has been rejected or declined since its release.", outcome="REJECT")
    print_line(f"Reference: {status.reference or 'none'}. Iterations: {status.iterations}.")
    print_line(f"Alarm: {status.alarm or 'no batch yet'}.", outcome=status.alarm)
    if status.data_through:
        coverage = f"known through {status.known_through}" if status.known_through else "not known yet"
        print_line(f"Field data runs through {status.data_through}; field performance is {coverage}.")
    _print_pending_actions(status)
    if not (status.waiting or status.evidence_warnings):
        print_line("Nothing is waiting.")
    print_missing_guards(status.missing_guards)


def _print_pending_actions(status: Status) -> None:
    if status.waiting or status.evidence_warnings:
        print_line(f"\nWaiting on {status.device}", bold=True)
    for warning in status.evidence_warnings:
        print_line(f"  {warning}", outcome="UNDETERMINED")
    for action in status.waiting:
        dates = f"since {action.since:%Y-%m-%d}"
        if action.due:
            dates += f", {'OVERDUE since' if action.overdue else 'due'} {action.due:%Y-%m-%d}"
        print_line(f"  {action.what} ({dates}; entry {action.seq})")


def _print_past_status(status: Standing) -> None:
    suffix = ", suspended" if status.suspended else ""
    print_line(f"{status.device} at {status.at:%Y-%m-%d %H:%M} UTC{suffix}", bold=True)
    for title, record in (("Released", status.released), ("Live", status.deployed)):
        if record is None:
            print_line(f"{title}: none on record.")
            continue
        since = f" since {record.since:%Y-%m-%d %H:%M} UTC" if record.since else ""
        actor = record.actor["name"] + ("" if record.actor["authenticated"] else ", unauthenticated")
        print_line(f"{title}: {record.version}{since} ({record.basis}; entry {record.seq}, by {actor}).")
