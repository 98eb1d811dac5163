"""Managing accounts and tokens. The log records each change, and the tables hold the credentials' hashes."""

import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlmodel import Session, col, delete, select

from governance.audit.errors import IntegrityError
from governance.audit.log import Transaction
from governance.audit.mutable_tables import Account, Token
from governance.audit.upgrade import hash_credential
from governance.errors import NotAllowedError, NotFoundError, RefusedError, suggest_nearest
from governance.history.events import AccountEvent, Person, TokenEvent, TokenInfo
from governance.services.authentication import encode_secret, hash_secret, hasher, open_read_session
from governance.services.context import ROLES, ROLES_BY_PERMISSION, WorkspaceContext
from governance.services.credentials import (
    AccessRecord,
    compute_session_mac,
    load_access_record,
    read_access_record,
)

__all__ = ["MIN_PASSWORD_LENGTH", "Accounts", "Person", "TokenInfo"]

MIN_PASSWORD_LENGTH = 12


class Accounts:
    """Account, token and session operations."""

    def __init__(self, context: WorkspaceContext) -> None:
        self._context = context

    def all(self) -> list[Person]:
        """Return every account, sorted by name."""
        return [person for _, person in sorted(load_access_record(self._context.log).accounts.items())]

    def get(self, name: str) -> Person:
        """Return the account `name`."""
        return _get_person(load_access_record(self._context.log), name)

    def add(self, name: str, password: str, *, roles: Iterable[str], full_name: str = "") -> Person:
        """Add the account `name` with `password`, `roles` and `full_name` (default: `name`).

        The first account needs no credentials, and is also an admin.
        """
        name = name.strip().casefold()
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
            raise RefusedError("name must be at most 64 letters, digits, dots, hyphens, underscores or @")
        password_hash = _hash_password(password)
        with self._begin_change() as (tx, session, record):
            if record.accounts:
                self._require_admin()
            else:
                roles = [*roles, "admin"]
            if name in record.accounts:
                raise RefusedError(f"the account {name} already exists; names cannot be reused")
            person = Person(
                name=name, full_name=full_name.strip() or name, roles=_parse_roles(roles), disabled=False
            )
            return self._save_account(tx, session, person, "added", password_hash)

    def change(
        self, name: str, *, roles: Iterable[str] | None = None, disabled: bool | None = None
    ) -> Person:
        """Set the `roles` or the `disabled` flag of the account `name`, and end its tokens and sessions."""
        self._require_admin()
        with self._begin_change() as (tx, session, record):
            person = _get_person(record, name)
            person = Person(
                name=person.name,
                full_name=person.full_name,
                roles=person.roles if roles is None else _parse_roles(roles),
                disabled=person.disabled if disabled is None else disabled,
            )
            accounts = (record.accounts | {person.name: person}).values()
            if not any("admin" in account.roles and not account.disabled for account in accounts):
                raise RefusedError(
                    "the change would leave no admin; at least one enabled account must have the role admin"
                )
            session.exec(delete(Token).where(col(Token.account) == person.name))
            return self._save_account(tx, session, person, "changed")

    def set_password(self, name: str, password: str) -> Person:
        """Set the `password` of the account `name` and end its sessions. Another's needs an admin."""
        self._require_self_or_admin(name)
        password_hash = _hash_password(password)
        with self._begin_change() as (tx, session, record):
            person = _get_person(record, name)
            session.exec(delete(Token).where(col(Token.account) == person.name, col(Token.role).is_(None)))
            return self._save_account(tx, session, person, "password set", password_hash)

    def tokens(self) -> list[TokenInfo]:
        """Return the API tokens that have not been revoked."""
        return list(load_access_record(self._context.log).tokens.values())

    def create_token(self, name: str, role: str, *, label: str = "", days: int = 365) -> str:
        """Return the secret of a new token with `role` and `label` for account `name`, valid for `days`."""
        self._require_self_or_admin(name)
        if role not in ("viewer", "submitter"):
            raise RefusedError("a token's role must be viewer or submitter")
        token_id, secret = _generate_secret()
        with self._begin_change() as (tx, session, record):
            person = _get_person(record, name)
            if role == "submitter" and set(person.roles).isdisjoint(ROLES_BY_PERMISSION["submit"]):
                raise NotAllowedError(
                    f"{person.name} has no submit permission, which a token with the role submitter requires"
                )
            expires = tx.now + timedelta(days)
            token = TokenInfo(id=token_id, account=person.name, role=role, label=label, expires=expires)
            columns = token.model_dump(exclude={"expires"})
            session.add(Token(**columns, secret_sha256=hash_secret(secret), expires=expires.timestamp()))
            self._append_change(tx, "created", token, hash_secret(secret))
        return secret

    def revoke_token(self, token_id: str) -> TokenInfo:
        """Revoke and return the token `token_id`."""
        with self._begin_change() as (tx, session, record):
            if not (token := record.tokens.get(token_id)):
                raise NotFoundError("there is no token with that id")
            self._require_self_or_admin(token.account)
            session.exec(delete(Token).where(col(Token.id) == token_id))
            self._append_change(tx, "revoked", token)
        return token

    def start_session(self, duration: timedelta) -> str:
        """Start a console session of `duration` for the current account, and return its secret."""
        self._require_self_or_admin(name := self._context.actor["name"])
        log = self._context.log
        session_id, secret = _generate_secret()
        now = log.clock().timestamp()
        expires = round(now + duration.total_seconds())
        mac = compute_session_mac(log, secret, load_access_record(log).account_seqs[name], expires)
        # Not a log transaction: users can still log in to inspect a log that refuses appends.
        with log.acquire_write_lock() as connection, Session(connection) as session:
            session.exec(delete(Token).where(col(Token.role).is_(None), col(Token.expires) < now))
            session.add(Token(id=session_id, secret_sha256=mac, account=name, role=None, expires=expires))
            session.flush()
        return secret

    def end_session(self, secret: str) -> None:
        """End the console session that has `secret`."""
        with self._context.log.acquire_write_lock() as connection:
            session_filters = col(Token.id) == secret.partition(".")[0], col(Token.role).is_(None)
            connection.execute(delete(Token).where(*session_filters))

    @contextmanager
    def _begin_change(self) -> Iterator[tuple[Transaction, Session, AccessRecord]]:
        with self._context.log.transaction() as tx, Session(tx.connection) as session:
            yield tx, session, read_access_record(tx)
            session.flush()

    def _require_admin(self) -> None:
        if self._context.principal.roles is None:
            raise NotAllowedError("this operation requires an admin's account: add --user NAME")
        self._context.require_permission("manage")

    def _require_self_or_admin(self, name: str) -> None:
        # A token must not be able to escalate its privileges.
        if (
            self._context.principal.roles is None
            or self._context.principal.by_token
            or self._context.actor["name"] != name.strip().casefold()
        ):
            self._require_admin()

    def _save_account(
        self, tx: Transaction, session: Session, person: Person, change: str, password_hash: str | None = None
    ) -> Person:
        """Store and log `person`. Commit only to a new `password_hash`: the table's may have been altered."""
        row = session.get(Account, person.name)
        stored_hash = password_hash or (row.password_hash if row else "")
        columns = person.model_dump() | {"roles": " ".join(person.roles), "password_hash": stored_hash}
        session.merge(Account.model_validate(columns))
        self._append_change(tx, change, person, password_hash)
        return person

    def _append_change(
        self, tx: Transaction, change: str, subject: Person | TokenInfo, stored_hash: str | None = None
    ) -> None:
        commitment = hash_credential(stored_hash) if stored_hash else None
        event = (
            AccountEvent(change=change, account=subject, credential_sha256=commitment)
            if isinstance(subject, Person)
            else TokenEvent(change=change, token=subject, credential_sha256=commitment)
        )
        self._context.append_event(event, tx=tx)


def check_access_tables(context: WorkspaceContext) -> None:
    """Raise an `IntegrityError` if the table of accounts or of tokens differs from the log."""
    record = load_access_record(context.log)
    with open_read_session(context) as session:
        accounts = {account_row.name: account_row for account_row in session.exec(select(Account))}
        tokens = {
            account_row.id: account_row
            for account_row in session.exec(select(Token).where(col(Token.role).is_not(None)))
        }
    if record != load_access_record(context.log):
        return check_access_tables(context)  # The record changed concurrently.
    for name in sorted(accounts.keys() | record.accounts.keys()):
        account_row = accounts.get(name)
        person = record.accounts.get(name)
        if not (
            account_row
            and person
            and (account_row.full_name, account_row.roles.split(), account_row.disabled)
            == (person.full_name, person.roles, person.disabled)
            and record.is_password_recorded(name, account_row.password_hash)
        ):
            remedy = "run `governance account password NAME`" if person else "delete the row"
            raise IntegrityError(f"the account {name!r} in table accounts differs from the log; {remedy}")
    for token_id in sorted(tokens.keys() | record.tokens.keys()):
        token_row = tokens.get(token_id)
        token = record.tokens.get(token_id)
        if not (
            token_row
            and token
            and (token_row.account, token_row.role) == (token.account, token.role)
            and abs(token_row.expires - token.expires.timestamp()) < 1
            and record.is_token_recorded(token_id, token_row.secret_sha256)
        ):
            remedy = "run `governance token revoke ID`" if token else "delete the row"
            raise IntegrityError(f"the token {token_id!r} in table tokens differs from the log; {remedy}")
    return None


def _get_person(record: AccessRecord, name: str) -> Person:
    if person := record.accounts.get(name.strip().casefold()):
        return person
    raise NotFoundError(f"there is no account {name!r}" + suggest_nearest(name, record.accounts))


def _parse_roles(roles: Iterable[str]) -> list[str]:
    requested_roles = {role.strip().lower() for role in roles}
    if not requested_roles or not requested_roles <= set(ROLES):
        raise RefusedError(f"roles must be one or more of {', '.join(ROLES)}")
    return [role for role in ROLES if role in requested_roles]


def _hash_password(password: str) -> str:
    if len(password) < MIN_PASSWORD_LENGTH:
        raise RefusedError(f"password must have at least {MIN_PASSWORD_LENGTH} characters")
    return hasher.hash(encode_secret(password))


def _generate_secret() -> tuple[str, str]:
    """Return an id, and a secret that starts with it."""
    token_id = secrets.token_hex(6)
    return token_id, f"{token_id}.{secrets.token_urlsafe(32)}"
