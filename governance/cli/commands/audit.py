"""The `audit` commands that read, verify and repair the log, and `backup` and `restore`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from governance.cli.context import Context, open_workspace
from governance.cli.output import print_json_array, print_line, print_result, print_table, show_progress
from governance.cli.parameters import ReasonOption, create_group, declare_argument, declare_option
from governance.errors import RefusedError
lazy from governance.daemon.settings import load_timestamp_authority
lazy from governance.workspace import BundleVerification, Verification, Workspace

audit_group = create_group("Read, verify and export the audit log.")

_LISTED_FIELDS = ("time", "kind", "device", "iteration", "version", "decision", "alarm")


@audit_group.command("list")
def list_entries(
    context: Context,
    device: Annotated[str | None, declare_option("--device DEVICE", "Of this device.")] = None,
    kinds: Annotated[
        list[str] | None, declare_option("--kind KIND", "Of this kind, such as iteration. Repeatable.")
    ] = None,
    decision: Annotated[
        str | None, declare_option("--decision DECISION", "With this decision, such as reject.")
    ] = None,
    alarm: Annotated[
        str | None, declare_option("--alarm STATUS", "With this alarm status: alarm, clear, undetermined.")
    ] = None,
    rule_id: Annotated[str | None, declare_option("--rule ID", "In which this rule fired.")] = None,
    version: Annotated[
        str | None, declare_option("--version NAME", "About this version, or a batch that it scored.")
    ] = None,
    actor: Annotated[str | None, declare_option("--actor NAME", "By this account or system user.")] = None,
    iteration: Annotated[int | None, declare_option("--iteration N", "About this iteration.")] = None,
    since: Annotated[
        str | None, declare_option("--since TIME", "From this date or time; UTC by default.")
    ] = None,
    until: Annotated[
        str | None, declare_option("--until TIME", "Before this time, or through this date.")
    ] = None,
    after_seq: Annotated[
        int | None, declare_option("--after SEQ", "After this entry: the next page.")
    ] = None,
    before_seq: Annotated[int | None, declare_option("--before SEQ", "Before this entry.")] = None,
    limit: Annotated[int | None, declare_option("--limit N", "At most N entries.", ge=0)] = None,
    newest_first: Annotated[bool, declare_option("--newest-first", "Start from the latest entry.")] = False,
) -> None:
    """List entries, oldest first."""
    entries = open_workspace(context).audit.list(
        device=device,
        kind=kinds or None,
        decision=decision,
        alarm=alarm,
        rule=rule_id,
        version=version,
        actor=actor,
        iteration=iteration,
        since=since,
        until=until,
        after=after_seq,
        before=before_seq,
        limit=limit,
        newest_first=newest_first,
        pick=None if context.obj.as_json else [*_LISTED_FIELDS, "scored_by", "actor"],
    )
    if context.obj.as_json:
        print_json_array(entries)
    elif rows := [_format_row(entry) for entry in entries]:
        print_table(("seq", "time (UTC)", *_LISTED_FIELDS[1:], "actor"), rows)
    else:
        print_line("No entries match.")


def _format_row(entry: dict[str, Any]) -> list[object]:
    actor = entry.get("actor", {})
    cells = entry | {
        "time": entry.get("time", "")[:19].replace("T", " "),
        "version": entry.get("version") or entry.get("scored_by"),
    }
    actor_label = f"{actor.get('name')}{'' if actor.get('authenticated') else ' (unauthenticated)'}"
    return [entry["seq"], *map(cells.get, _LISTED_FIELDS), actor_label]


@audit_group.command("show")
def show_entry(
    context: Context, seq: Annotated[int, declare_argument("SEQ", "The sequence number of the entry.")]
) -> None:
    """Print the entry SEQ in full."""
    entry = open_workspace(context).audit.show(seq)
    print_result(context, entry, lambda: print_line(json.dumps(entry, indent=2, ensure_ascii=False)))


@audit_group.command("verify")
def verify_log(
    context: Context,
    checkpoint_path: Annotated[
        Path | None, declare_option("--checkpoint FILE", "Also prove that the log extends this checkpoint.")
    ] = None,
    public_key: Annotated[
        str | None, declare_option("--public-key KEY", "Also prove that the log has this key.")
    ] = None,
    bundle_path: Annotated[
        Path | None, declare_option("--bundle FILE", "Verify this bundle instead; needs no workspace.")
    ] = None,
    check_evidence: Annotated[
        bool, declare_option("--evidence/--no-evidence", "Also hash the evidence files.", show_default=True)
    ] = True,
    check_indexes: Annotated[
        bool, declare_option("--indexes", "Check SQLite's indexes even if the log is long.")
    ] = False,
    certificate_path: Annotated[
        Path | None, declare_option("--timestamp-certificate FILE", "Trust only this timestamp authority.")
    ] = None,
) -> None:
    """Verify every entry, the checkpoint, the triggers and the evidence. Exits 1 at the first failure."""
    if bundle_path and certificate_path:
        raise RefusedError("--timestamp-certificate requires a workspace or a backup, not --bundle")
    if bundle_path:
        _verify_bundle(context, bundle_path, checkpoint_path, public_key)
        return
    workspace = open_workspace(context)
    with show_progress(workspace):
        result = workspace.audit.verify(
            checkpoint_path,
            evidence=check_evidence,
            indexes=check_indexes,
            public_key=public_key,
            timestamp_certificate=certificate_path,
        )
    _print_verification(context, "The log verifies", result)
    if clock_problem := workspace.views.find_clock_problem():
        typer.echo(f"Warning: {clock_problem}.", err=True)


def _verify_bundle(
    context: Context, bundle_path: Path, checkpoint_path: Path | None, public_key: str | None
) -> None:
    result = Workspace.verify_bundle(bundle_path, checkpoint_path, public_key=public_key)
    scope = "" if result.device is None else f" for {result.device}, from a log of {result.size:,}"
    lines = [f"The bundle verifies: {result.entries:,} entries{scope}.", *_describe_log(result)]
    if not (checkpoint_path or public_key):
        lines.append("Compare that key with one that you trust, or pass it as --public-key.")
    print_result(context, {"verified": True, **asdict(result)}, "\n".join(lines))


def _describe_log(result: Verification | BundleVerification) -> list[str]:
    lines = [f"  Root hash   {result.root}", f"  Public key  {result.public_key}"]
    if result.kept_size:
        lines.append(f"  Extends     the given checkpoint, of {result.kept_size:,} entries")
    if result.recoveries:
        lines.append(f"  Recovered   at entry {', '.join(map(str, result.recoveries))}: read why")
    return lines


def _print_verification(
    context: Context, heading: str, result: Verification, advice: str | None = None
) -> None:
    lines = [f"{heading}: {result.size:,} entries.", *_describe_log(result)]
    if result.signed_size < result.size:
        lines.append(f"  Checkpoint  covers {result.signed_size:,} entries; the next write renews it")
    timestamps = list(dict.fromkeys(filter(None, (result.first_timestamp, result.latest_timestamp))))
    lines += [f"  Timestamp   {timestamp.statement}" for timestamp in timestamps]
    for fingerprint in dict.fromkeys(timestamp.certificate_sha256 for timestamp in timestamps):
        lines.append(f"  Authority   certificate SHA-256 {fingerprint}")
    if not result.indexes_checked:
        lines.append("  Indexes     not checked, as the log is long: add --indexes")
    if result.evidence_files is None:
        lines.append("  Evidence    not checked")
    else:
        lines.append(f"  Evidence    {result.evidence_files} files intact, {result.erased_files} erased")
    json_value = {"verified": True, **asdict(result)}
    if advice:
        json_value["advice"] = advice
        lines.append(advice)
    print_result(context, json_value, "\n".join(lines))


@audit_group.command("checkpoint")
def print_checkpoint(context: Context) -> None:
    """Print the signed checkpoint, to be stored by a third party."""
    checkpoint = open_workspace(context).audit.checkpoint()
    json_value = {
        "origin": checkpoint.origin,
        "size": checkpoint.size,
        "root": checkpoint.root.hex(),
        "checkpoint": checkpoint.note,
    }
    print_result(context, json_value, checkpoint.note.rstrip("\n"))


@audit_group.command("timestamp")
def create_timestamp(
    context: Context,
    url: Annotated[
        str | None, declare_option("--url URL", "An RFC 3161 authority, if not the one in daemon.toml.")
    ] = None,
    certificate_path: Annotated[
        Path | None, declare_option("--certificate FILE", "That authority's root certificate, as PEM.")
    ] = None,
) -> None:
    """Request a timestamp for the checkpoint from an authority, and record its response."""
    workspace = open_workspace(context)
    if not url and not certificate_path and (authority := load_timestamp_authority(workspace.home)):
        url = authority.url
        certificate_path = workspace.home / authority.certificate
    if not url or not certificate_path:
        raise RefusedError("pass --url and --certificate, or set both under [timestamps] in daemon.toml")
    timestamp = workspace.audit.create_timestamp(url, certificate_path)
    print_result(context, asdict(timestamp), f"Recorded as entry {timestamp.seq}: {timestamp.statement}.")


@audit_group.command("export")
def export_log(
    context: Context,
    output_path: Annotated[
        Path | None, declare_option("--out FILE", "The output file; by default audit.FORMAT.")
    ] = None,
    export_format: Annotated[
        str | None, declare_option("--format FORMAT", "bundle, jsonl or csv; by default the suffix of --out.")
    ] = None,
    device: Annotated[str | None, declare_option("--device DEVICE", "Only this device's entries.")] = None,
) -> None:
    """Write a bundle that verifies without a database, or the entries as JSON Lines or CSV."""
    workspace = open_workspace(context)
    output_path = output_path or Path(f"audit.{(export_format or 'bundle').lower()}")
    with show_progress(workspace):
        entry = workspace.audit.export(output_path, format=export_format, device=device)
    message = f"Wrote {entry['entries']:,} entries to {output_path} ({entry['form']})."
    print_result(context, entry | {"out": str(output_path)}, message)


@audit_group.command("rotate-key")
def rotate_key(context: Context, reason: ReasonOption) -> None:
    """Replace the signing key. The old key signs the new one."""
    entry = open_workspace(context).audit.rotate_key(reason)
    message = f"From entry {entry['seq']} on, the log's public key is\n  {entry['public_key']}"
    print_result(context, entry, message)


@audit_group.command("recover")
def recover_log(
    context: Context,
    reason: ReasonOption,
    new_key: Annotated[bool, declare_option("--new-key", "The signing key is permanently lost.")] = False,
) -> None:
    """Accept a log that has diverged from its checkpoint, key or triggers, and record that permanently."""
    entry = open_workspace(context).audit.recover(reason, new_key=new_key)
    lines = [f"Recorded as entry {entry['seq']}; the log takes entries again. It was: {entry['problem']}"]
    if quarantine := entry["quarantine"]:
        lines.append(
            f"Moved {quarantine['row_count']} unsigned row(s) to {quarantine['file']} in the workspace."
        )
    if "public_key" in entry:
        lines.append(f"The log's public key is now\n  {entry['public_key']}")
    if entry["abandons_entries"]:
        lines.append("Every device is suspended until a reviewer signs `governance resume DEVICE`.")
    print_result(context, entry, "\n".join(lines))


@audit_group.command("correct-clock")
def correct_clock(context: Context, reason: ReasonOption) -> None:
    """Record that the system clock is correct, and that the time of the log's last entry is not."""
    entry = open_workspace(context).audit.correct_clock(reason)
    message = f"Recorded as entry {entry['seq']}; entries are dated from {entry['time']} on."
    print_result(context, entry, message)


def create_backup(
    context: Context, directory: Annotated[Path, declare_argument("DIRECTORY", "A new or empty directory.")]
) -> None:
    """Write a consistent, verified copy of the workspace to DIRECTORY, even while it is in use."""
    workspace = open_workspace(context)
    with show_progress(workspace):
        result = workspace.audit.backup(directory)
    _print_verification(context, f"Backed up to {directory}", result)


def restore_backup(
    context: Context, directory: Annotated[Path, declare_argument("DIRECTORY", "A backup.")]
) -> None:
    """Create a workspace from a backup, in SQLite or in the empty database at GOVERNANCE_DATABASE_URL."""
    _print_verification(context, "Restored", *Workspace.restore(directory, context.obj.home))
