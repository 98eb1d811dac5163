"""Querying, verifying, exporting, backing up and recovering the audit log."""

from collections.abc import Collection, Iterator
from datetime import date, datetime
from enum import StrEnum
from functools import partial
from pathlib import Path

from governance.audit.checkpoint import Checkpoint
from governance.audit.log import Entry
from governance.audit.projection import Projection
from governance.errors import NotFoundError, RefusedError, suggest_nearest
from governance.filesystem import FilePath, expand_user_path
from governance.history.events import TimestampEvent
from governance.history.records import Record, find_last_record
from governance.policy.outcomes import Alarm, Decision
from governance.services.context import WorkspaceContext, find_home, get_storage_settings, validate_reason
lazy from governance.audit.backup import create_backup, restore_backup
lazy from governance.audit.bundle import BundleVerification, verify_bundle
lazy from governance.audit.export import EXPORT_FORMATS, export_log
lazy from governance.audit.key_management import rotate_key
lazy from governance.audit.recovery import correct_clock, recover
lazy from governance.audit.timestamps import Timestamp, read_certificates, request_timestamp, verify_timestamp
lazy from governance.audit.verify import Verification, verify_log
lazy from governance.periods import parse_time
lazy from governance.services import corrections
lazy from governance.services.accounts import check_access_tables


class Audit:
    """Audit log operations."""

    def __init__(self, context: WorkspaceContext) -> None:
        self._context = context
        self.log = context.log

    def list(
        self,
        *,
        device: str | None = None,
        kind: str | Collection[str] | None = None,
        decision: str | None = None,
        alarm: str | None = None,
        rule: str | None = None,
        version: str | None = None,
        actor: str | None = None,
        iteration: int | None = None,
        since: str | date | None = None,
        until: str | date | None = None,
        after: int | None = None,
        before: int | None = None,
        limit: int | None = None,
        newest_first: bool = False,
        pick: Projection | None = None,
    ) -> Iterator[Entry]:
        """Yield up to `limit` entries that match every given filter, projected to the keys in `pick`.

        The filters are `device`, `kind`, `decision`, `alarm`, a fired `rule`, `version`, `actor`,
        `iteration`, `since` and `until`. Naive times are UTC, and a date in `until` is inclusive. For the
        next page, pass the last `seq` as `after`, or as `before` with `newest_first`.
        """
        self._context.require_permission("read")
        return self.log.stream(
            device=device,
            kind=kind,
            decision=_parse_enum_value(decision, Decision),
            alarm=_parse_enum_value(alarm, Alarm),
            rule=rule,
            version=version,
            actor=actor,
            iteration=iteration,
            since=_parse_optional_time(since),
            until=_parse_optional_time(until, end=True),
            after=after,
            before=before,
            limit=limit,
            newest_first=newest_first,
            pick=pick,
        )

    def show(self, seq: int) -> Entry:
        """Return the entry at `seq`."""
        self._context.require_permission("read")
        return self.log.get(seq)

    def verify(
        self,
        checkpoint: FilePath | None = None,
        *,
        evidence: bool = True,
        indexes: bool = False,
        public_key: str | None = None,
        timestamp_certificate: FilePath | None = None,
    ) -> Verification:
        """Verify the log, the account tables and, if requested, the `evidence` files and the `indexes`.

        `checkpoint`, `public_key` and `timestamp_certificate` are trust anchors from outside the workspace.
        """
        self._context.require_permission("read")
        self._context.progress("Checking the log")
        result = verify_log(
            self.log,
            _expand_optional_path(checkpoint),
            evidence,
            public_key,
            indexes=indexes,
            timestamp_certificate=_expand_optional_path(timestamp_certificate),
        )
        check_access_tables(self._context)
        return result

    def checkpoint(self) -> Checkpoint:
        """Return the signed checkpoint, whose `note` should be stored by a third party."""
        self._context.require_permission("read")
        head = self.log.check_head()
        if head.checkpoint.size < head.tree.size:
            # An empty transaction publishes the checkpoint that a killed writer left unpublished.
            with self.log.transaction():
                pass
        return Checkpoint.read(self.log.checkpoint_file)

    def create_timestamp(self, url: str, certificate: FilePath) -> Timestamp:
        """Have the RFC 3161 authority at `url` timestamp the checkpoint. `certificate` is its PEM root."""
        self._context.require_permission("submit")
        payload = request_timestamp(self.checkpoint(), url, read_certificates(expand_user_path(certificate)))
        return verify_timestamp(self._context.append_event(TimestampEvent(**payload)))

    def export(self, out: FilePath, *, format: str | None = None, device: str | None = None) -> Entry:
        """Export the log, or only `device`, to `out` as `format` (default: by suffix); return its entry."""
        self._context.require_permission("read")
        if device is not None and not find_last_record(self.log, Record, device=device):
            raise NotFoundError(
                f"there is no device {device!r}{suggest_nearest(device, self.log.get_states())}"
            )
        path = expand_user_path(out)
        suffix = path.suffix[1:].lower()
        default_format = suffix if suffix in EXPORT_FORMATS else "bundle"
        export_format = format.lower() if format else default_format
        self._context.progress("Exporting the log")
        return export_log(self.log, path, export_format, device, self._context.actor)

    def rotate_key(self, reason: str) -> Entry:
        """Replace the signing key, and log `reason`."""
        self._context.require_permission("manage")
        return rotate_key(self.log, validate_reason(reason, "a new key"), self._context.actor)

    def recover(self, reason: str, *, new_key: bool = False) -> Entry:
        """Accept a log that has diverged from its checkpoint, key or triggers, and log `reason`.

        `new_key` replaces a lost key. If entries are abandoned, every device is suspended until resumed.
        """
        self._context.require_permission("manage")
        reason = validate_reason(reason, "a recovery")
        suspend_devices = partial(corrections.append_device_corrections, corrections.RECOVERY_SUSPENSION)
        return recover(
            self.log, reason, self._context.actor, new_key=new_key, on_abandoned_entries=suspend_devices
        )

    def correct_clock(self, reason: str) -> Entry:
        """Record with `reason` that the last entry's time is incorrect, and correct the open deadlines."""
        self._context.require_permission("manage")
        reason = validate_reason(reason, "a clock correction")
        correct_deadlines = partial(corrections.append_device_corrections, corrections.DEADLINE_CORRECTION)
        return correct_clock(self.log, reason, self._context.actor, on_correction=correct_deadlines)

    def backup(self, folder: FilePath) -> Verification:
        """Copy the workspace to the new directory `folder`, and return the verification of the copy."""
        self._context.require_permission("manage")
        self._context.progress("Copying the workspace")
        return create_backup(self.log, expand_user_path(folder))


def restore_workspace(
    backup: FilePath, home: FilePath | None = None, *, database_url: str | None = None
) -> tuple[Verification, str | None]:
    """Create `home` from `backup`, with its log at `database_url` if that is given.

    Return its verification and any advice on the PostgreSQL role.
    """
    return restore_backup(expand_user_path(backup), find_home(home), *get_storage_settings(database_url))


def verify_bundle_file(
    bundle: FilePath, checkpoint: FilePath | None = None, *, public_key: str | None = None
) -> BundleVerification:
    """Verify the exported `bundle`, optionally against a trusted `checkpoint` and `public_key`."""
    return verify_bundle(expand_user_path(bundle), _expand_optional_path(checkpoint), public_key)


def _expand_optional_path(file: FilePath | None) -> Path | None:
    return None if file is None else expand_user_path(file)


def _parse_optional_time(text: str | date | None, *, end: bool = False) -> datetime | None:
    if text is None:
        return None
    return parse_time(text, end=end)


def _parse_enum_value(text: str | None, enum_type: type[StrEnum]) -> str | None:
    if text is None:
        return None
    value = " ".join(text.upper().replace("_", " ").replace("-", " ").split())
    valid_values = [*map(str, enum_type)]
    if value not in valid_values:
        raise RefusedError(
            f"the {enum_type.__name__.lower()} must be one of {', '.join(valid_values)}", found=text
        )
    return value
