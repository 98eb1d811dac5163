"""Electronic signatures: a reviewer's password, a meaning and a reason, bound to one entry by its hash."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from sqlalchemy import select

from governance.audit.log import Transaction
from governance.audit.schema import entries
from governance.errors import NotAllowedError, RefusedError
from governance.hashing import hash_values
from governance.history.entries import Signature, SignedActionEntry
from governance.history.repository import DeviceHistory
from governance.policy.state import EntryRef, State
from governance.services.context import WorkspaceContext, validate_reason
lazy from governance.services.accounts import Accounts
lazy from governance.services.authentication import authenticate_password

# What an action applies to within a device: a version's name, or a report's seq or path. Often empty.
Target = str | os.PathLike[str]


@dataclass(frozen=True)
class Signer:
    """The signer's credentials and reason."""

    user: str
    password: str = field(repr=False)
    reason: str
    # The seq of the entry that the signer expects to sign.
    seen: int | None = None
    # From the `Preview` that the signer was shown. The action is refused if the device has changed since.
    state_token: str | None = None


@dataclass(frozen=True)
class Subject:
    """The entry that an action signs."""

    seq: int
    # Lines of plain text that tell the signer what is signed.
    summary: list[str]
    # The seq of a submission or change whose author may not sign this action.
    authored_seq: int | None = None


def _keep_state(history: DeviceHistory, entry: SignedActionEntry) -> State:
    return history.state


@dataclass(frozen=True)
class SignedAction:
    """The declaration of one signed action. `registry` registers it for every interface."""

    kind: str
    # The console shows it at /devices/DEVICE/sign/PAGE, with sign-PAGE.html if that template exists.
    page: str
    title: str
    # Raises `RefusedError` if there is nothing to sign.
    get_subject: Callable[[DeviceHistory, Target], Subject]
    # Takes a `Signing` and the signer's values as keywords, and returns the result of `Signing.sign`.
    apply: Callable[..., SignedActionEntry]
    # Recomputes the state of a recorded entry for replay, or returns None if the previous state forbids it.
    replay_state: Callable[[DeviceHistory, SignedActionEntry], State | None] = _keep_state
    # Whether the action applies to a version or a report. Any other action ignores its target.
    has_target: bool = False
    # Records for display beyond the summary. It runs outside the write lock, so it may be slow.
    get_details: Callable[[WorkspaceContext, DeviceHistory, Target], dict[str, Any]] = (
        lambda context, history, target: {}
    )


@dataclass(frozen=True)
class Preview:
    """What a signer is shown, and the token that binds a signature to it."""

    title: str
    subject: Subject
    details: dict[str, Any]
    state_token: str


@dataclass
class Signing:
    """One action in progress, under the write lock."""

    context: WorkspaceContext
    tx: Transaction
    history: DeviceHistory
    kind: str
    target: Target
    subject: Subject
    full_name: str
    reason: str
    idempotency_key: str | None

    @property
    def at(self) -> EntryRef:
        """The seq and time that the signed entry will have."""
        return EntryRef(seq=self.tx.next_seq, time=self.tx.now)

    def sign(self, meaning: str, state: State, **fields: Any) -> SignedActionEntry:
        """Append an entry signed with `meaning`, with the device's new `state` and any other `fields`."""
        name = self.context.actor["name"]
        authored_seq = self.subject.authored_seq
        is_author = authored_seq is not None and self.tx.get(authored_seq)["actor"]["name"].casefold() == name
        if is_author and not self.history.policy.device.self_review:
            raise NotAllowedError(
                f"{name} authored entry {authored_seq}, so another reviewer must sign for it, unless "
                "the active policy sets self_review = true"
            )
        body = self.tx.fetch_rows(select(entries.c.body).where(entries.c.seq == self.subject.seq))[0][0]
        signature = Signature(
            name=name,
            full_name=self.full_name,
            time=self.tx.now,
            meaning=meaning,
            reason=validate_reason(self.reason, "a signature"),
            signed_seq=self.subject.seq,
            signed_sha256=sha256(body.encode()).hexdigest(),
            self_review=is_author,
        )
        signed_entry = SignedActionEntry(
            **self.context.create_header(self.tx),
            kind=self.kind,
            device=self.history.device,
            key=self.idempotency_key,
            signature=signature,
            state=state,
            **fields,
        )
        return self.context.append_entry(self.tx, signed_entry)


def create_preview(
    context: WorkspaceContext, action: SignedAction, device: str, target: Target | None = ""
) -> Preview:
    """Return a preview of `action` on `target` of `device`.

    By default, a later `sign_action` through `context` is refused if `device` has changed since.
    """
    target = _normalize_target(action, target)
    # Read first, so that a concurrent change makes the token stale, never newer than what is shown.
    log_size = context.log.size
    history = DeviceHistory(context.log, device)
    subject = action.get_subject(history, target)
    state_token = history.compute_state_token(log_size)
    details = action.get_details(context, history, target)
    _get_preview_tokens(context, device)[action.page, str(target)] = state_token
    return Preview(action.title, subject, details, state_token)


def sign_action(
    context: WorkspaceContext,
    action: SignedAction,
    device: str,
    by: Signer,
    target: Target | None = "",
    /,
    **values: Any,
) -> SignedActionEntry:
    """Authenticate `by`, then apply `action` with `values` to `target` of `device` under the write lock.

    A refusal is logged. A repeat of a request that has a state token returns the first request's entry,
    marked `repeated`.
    """
    signer_context = authenticate_password(context, by.user, by.password, "signature")
    full_name = Accounts(signer_context).get(by.user).full_name
    preview_tokens = _get_preview_tokens(context, device)
    target = _normalize_target(action, target)
    # A rollback is previewed without a target, since the preview lists the versions to choose from.
    preview_token = preview_tokens.get((action.page, str(target))) or preview_tokens.get((action.page, ""))
    state_token = by.state_token or preview_token
    reason = normalize_line_breaks(by.reason or "")
    key = state_token and hash_values(
        action.kind, state_token, signer_context.actor["name"], reason, target, values
    )
    with signer_context.record_refusals("signature", device):
        signer_context.require_permission("sign")
        with signer_context.log.transaction() as tx:
            if key and (existing_entry := tx.find_by_key(key)):
                return SignedActionEntry.model_validate(existing_entry | {"repeated": True})
            history = DeviceHistory(tx, device)
            subject = action.get_subject(history, target)
            current_token = history.compute_state_token(tx.size)
            if by.seen not in (None, subject.seq) or state_token not in (None, current_token):
                raise RefusedError("the device has changed since it was shown; review it again and then sign")
            signing = Signing(
                signer_context, tx, history, action.kind, target, subject, full_name, reason, key
            )
            signed_entry = action.apply(signing, **values)
    # The signer's own change must not make their other previews stale.
    for preview_key, token in list(preview_tokens.items()):
        if token == current_token:
            preview_tokens.pop(preview_key, None)
    return signed_entry


def normalize_line_breaks(text: str) -> str:
    """Return `text` with LF for CRLF, which browsers submit."""
    return text.replace("\r\n", "\n")


def _normalize_target(action: SignedAction, target: Target | None) -> Target:
    """Return one spelling of `target`, so that a signature finds the state token of its preview."""
    if target is None or not action.has_target:
        return ""
    return target if isinstance(target, os.PathLike) else str(target)


def _get_preview_tokens(context: WorkspaceContext, device: str) -> dict[tuple[str, str], str]:
    return context.preview_tokens.setdefault((context.actor["name"], device), {})
