"""The title and text of the notification for a log entry."""

import re
from typing import Any, NamedTuple

from governance.errors import RefusedError
from governance.history.registry import ENTRY_KINDS

_WATCHDOG_HEADINGS = {
    "overdue": "Overdue",
    "late_rows": "Late rows",
    "failure": "The daemon is failing",
    "verification": "THE LOG DOES NOT VERIFY",
}
_MAX_LINE_LENGTH = 1000


class Notification(NamedTuple):
    """A message, and the notification events that it reports."""

    events: set[str]
    # Contains fixed text and a device id, and no other user input.
    title: str
    lines: list[str]


def get_notification_events(entry: dict[str, Any]) -> set[str]:
    """Return the notification events of the stored `entry`."""
    return ENTRY_KINDS[entry["kind"]].get_notification_events(entry)


def compose_notification(entry: dict[str, Any]) -> Notification:
    """Return the notification for `entry`. It omits users' reasons and plans, which might name a patient."""
    kind = entry["kind"]
    if kind in ("iteration", "labels"):
        heading = ", ".join(filter(None, (entry["alarm"], entry["decision"])))
        lines = _describe_iteration(entry)
    elif kind == "refusal":
        error = RefusedError(entry["cause"], file=entry["file"], column=entry["column"], row=entry["row"])
        heading = "Refused"
        lines = [f"Not accepted: {entry.get('source') or entry['request']}.", error.loggable]
    elif kind == "recovery_suspension":
        heading = "Suspended"
        lines = ["A recovery abandoned log entries. A reviewer must resume the device."]
    elif kind == "watchdog":
        heading = _WATCHDOG_HEADINGS[entry["event"]]
        lines = [entry["message"]]
    else:
        action = kind.replace("_", " ")
        heading = action.capitalize()
        lines = [f"Recorded by {entry['actor']['name']}: {action} {entry.get('version') or ''}".strip()]
    if "seq" in entry:
        lines.append(f"To see the entry, run: governance audit show {entry['seq']}")
    title = f"{entry['device']}: {heading}" if entry["device"] else heading
    return Notification(get_notification_events(entry), title, lines)


def sanitize_notification_text(line: str) -> str:
    """Return `line` as one printable line with no active mention, tag or link in any chat markup."""
    printable_line = "".join(char if char.isprintable() else " " for char in line[:_MAX_LINE_LENGTH])
    return re.sub(r"@|<(?=[^\s=])|\](?=\()", "\\g<0>\u200b", printable_line)


def _describe_iteration(entry: dict[str, Any]) -> list[str]:
    lines = [f"Iteration {entry['iteration']}{', with later labels' if entry['kind'] == 'labels' else ''}."]
    if entry["decision"]:
        lines.append(f"Candidate {entry['version']}: {entry['decision']}.")
    if entry["alarm"]:
        lines.append(f"Batch {entry['period']['label']}: {entry['alarm']}.")
    # Fired rules come first, because some services truncate a long message.
    rules = [rule for state in ("fired", "undetermined") for rule in entry["rules"] if rule["state"] == state]
    lines += [line for rule in rules for line in _describe_rule(rule)]
    lines += entry["holds"]
    if entry["capa"]:
        lines.append(f"It belongs to {entry['capa']}.")
    return lines


def _describe_rule(rule: dict[str, Any]) -> list[str]:
    lines = [f"{rule['id']} ({rule['state']}): {rule['why']}"]
    if rule["state"] == "fired":
        lines += [f"{name.capitalize()}: {rule[name]}" for name in ("rationale", "hazard") if rule[name]]
    return lines
