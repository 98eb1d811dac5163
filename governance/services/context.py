"""The context of a service call: workspace directory, audit log, evidence store and principal."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, replace
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict, cast

from governance.audit.files import get_system_user
from governance.audit.log import Log, Transaction
from governance.errors import GovernanceError, NotAllowedError, NotFoundError, RefusedError
from governance.filesystem import FilePath, expand_user_path
lazy from governance.audit.erasures import load_erasure_record
lazy from governance.evidence.store import EvidenceStore
lazy from governance.history.entries import Actor, Entry
lazy from governance.history.events import EventPayload, RefusalEvent
lazy from governance.services.credentials import load_access_record

MAX_TEXT_LENGTH = 10_000
ROLES = ("viewer", "submitter", "reviewer", "admin")
# Separation of duties: an admin cannot sign without also having the reviewer role.
ROLES_BY_PERMISSION = {
    "read": ROLES,
    "submit": ("submitter", "reviewer", "admin"),
    "sign": ("reviewer",),
    "manage": ("admin",),
}
_LOG_ASSIGNED_FIELDS = ("format", "software", "states_sha256", "clock_time", "entry_signature")


class Header(TypedDict):
    """The fields that the log assigns to the next entry."""

    seq: int
    time: datetime
    actor: "Actor"  # noqa: UP037  A TypedDict would resolve the lazy import.


@dataclass(frozen=True)
class Principal:
    """The identity that a request runs as, and its roles."""

    name: str
    # None for the operating-system user, who is limited only by the directory's permissions.
    roles: frozenset[str] | None = None
    by_token: bool = False

    @property
    def actor(self) -> dict[str, Any]:
        """The principal as log entries record it."""
        return {"name": self.name, "authenticated": self.roles is not None}


class WorkspaceContext:
    """What every service needs: the audit log, the evidence store and the principal."""

    def __init__(
        self,
        home: FilePath | None = None,
        *,
        database_url: str | None = None,
        log: Log | None = None,
        principal: Principal | None = None,
    ) -> None:
        """Open the existing workspace in `home` (default: GOVERNANCE_HOME), or wrap its open `log`."""
        self.home = find_home(home)
        self.log = log or Log.open(self.home, *get_storage_settings(database_url))
        self.principal = principal or Principal(get_system_user())
        self._refusal_fields: dict[str, str] = {}
        # The idempotency key of a submission that may be retried.
        self.request_key: str | None = None
        # The state tokens of previews, by actor and device and then by page and target. See `signing`.
        self.preview_tokens: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
        # Receives a description of each step of a long operation.
        self.progress: Callable[[str], None] = lambda step: None

    @property
    def actor(self) -> dict[str, Any]:
        """The principal as log entries record it."""
        return self.principal.actor

    @cached_property
    def store(self) -> EvidenceStore:
        """The evidence store."""
        return EvidenceStore(
            self.home,
            find_erasure=lambda sha256: load_erasure_record(self.log).erased.get(sha256),
        )

    def with_principal(self, name: str, roles: frozenset[str], *, by_token: bool = False) -> Self:
        """Return a copy for the account `name` with `roles`.

        The caller has authenticated it, with an API token if `by_token`.
        """
        context = copy(self)
        context.principal = Principal(name, roles, by_token)
        return context

    def with_submission(self, source: str, key: str) -> Self:
        """Return a copy for a retryable submission from `source`, with the idempotency `key`."""
        context = copy(self)
        context._refusal_fields = {"source": source}
        context.request_key = key
        return context

    @property
    def permissions(self) -> frozenset[str]:
        """The keys of `ROLES_BY_PERMISSION` that the principal has."""
        return frozenset(filter(self._has_permission, ROLES_BY_PERMISSION))

    def require_permission(self, permission: str) -> None:
        """Raise `NotAllowedError` unless the principal has `permission`."""
        if self._has_permission(permission):
            return
        if self.principal.roles is None:
            raise NotAllowedError("this operation requires an admin's account: add --user NAME")
        raise NotAllowedError(
            f"this operation requires the role {' or '.join(ROLES_BY_PERMISSION[permission])}"
        )

    def _has_permission(self, permission: str) -> bool:
        if self.principal.roles is None:
            return permission != "manage" or not load_access_record(self.log).accounts
        return not self.principal.roles.isdisjoint(ROLES_BY_PERMISSION[permission])

    def append_event(
        self,
        event: EventPayload,
        *,
        tx: Transaction | None = None,
        device: str | None = None,
        key: str | None = None,
    ) -> dict[str, Any]:
        """Append `event` for `device` in `tx` (default: a new transaction), and return the stored entry.

        If the idempotency `key` is already in the log, return the existing entry.
        """
        writer = self.log if tx is None else tx
        return writer.append(event.kind, event.dump_payload(), actor=self.actor, device=device, key=key)

    def create_header(self, tx: Transaction) -> Header:
        """Return the seq, time and actor of the next entry in `tx`."""
        return {"seq": tx.next_seq, "time": tx.now, "actor": Actor(**self.actor)}

    def append_entry[E: Entry](self, tx: Transaction, entry: E) -> E:
        """Append `entry` in `tx`, and return it with the fields that the log assigned."""
        payload = entry.model_dump(mode="json", exclude=set(Entry.model_fields))
        stored_entry = tx.append(entry.kind, payload, actor=self.actor, device=entry.device, key=entry.key)
        assigned_fields = {name: stored_entry.get(name) for name in _LOG_ASSIGNED_FIELDS}
        return cast(E, replace(entry, **assigned_fields))

    @contextmanager
    def record_refusals(self, request: str, device: str | None) -> Iterator[None]:
        """Log a `RefusedError` of `request` for `device`, without the invalid value, and re-raise it."""
        try:
            yield
        except RefusedError as error:
            is_known_device = device is not None and self.log.get_state(device) is not None
            # An unknown name is arbitrary user input, so it is not logged.
            cause = (
                "unknown device" if isinstance(error, NotFoundError) and not is_known_device else error.cause
            )
            refusal = RefusalEvent(
                request=request,
                cause=cause[:1000],
                file=error.file,
                column=error.column,
                row=error.row,
                **self._refusal_fields,
            )
            self.append_event(refusal, device=device if is_known_device else None, key=self.request_key)
            raise


def find_home(home: FilePath | None) -> Path:
    """Return the absolute workspace directory: `home`, or GOVERNANCE_HOME by default."""
    if not (home := home or os.environ.get("GOVERNANCE_HOME")):
        raise GovernanceError(
            "no workspace was specified: set GOVERNANCE_HOME to its directory, or pass --home"
        )
    return expand_user_path(home).absolute()


def get_storage_settings(database_url: str | None = None) -> tuple[str | None, Path | None]:
    """Return `database_url` or the environment's URL, and its signing key file. None means the default."""
    key_file = os.environ.get("GOVERNANCE_SIGNING_KEY")
    url = database_url or os.environ.get("GOVERNANCE_DATABASE_URL")
    return url or None, Path(key_file) if key_file else None


def validate_reason(reason: str | None, operation: str) -> str:
    """Return `reason` stripped. Raise `RefusedError`, naming `operation`, if it is empty or too long."""
    if not (reason := (reason or "").strip()):
        raise RefusedError(f"{operation} requires a reason, but `reason` is empty")
    if len(reason) > MAX_TEXT_LENGTH:
        raise RefusedError(f"a reason must be at most {MAX_TEXT_LENGTH:,} characters, not {len(reason):,}")
    return reason


def validate_version_name(name: str) -> str:
    """Return `name` stripped. Raise `RefusedError` unless it is a valid version name."""
    if not 0 < len(name := name.strip()) <= 100 or not name.isprintable():
        raise RefusedError("a version name must be 1 to 100 printable characters")
    return name
