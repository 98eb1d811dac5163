"""Password and token authentication. Failed logins are logged and throttled with exponential back-off."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError
from sqlmodel import Session

from governance.audit.database import open_connection
from governance.audit.errors import ClockError, IntegrityError
from governance.audit.mutable_tables import Account, Throttle, Token
from governance.errors import NotAllowedError
from governance.history.events import FailedLoginEvent
from governance.services.context import WorkspaceContext
from governance.services.credentials import compute_session_mac, load_access_record

UNTHROTTLED_ATTEMPT_COUNT = 3
MAX_LOGIN_DELAY_SECONDS = 300

# The same for every cause, so that it does not reveal which accounts exist.
_DIVERGED_LOG_MESSAGE = (
    "wrong name or password. The audit log also fails its integrity check, so recent account and password "
    "changes may be missing from it. Use the password that was valid at its last intact entry, or another "
    "admin's account; if neither works, restore a backup with `governance restore`"
)

hasher = PasswordHasher()


class TooManyAttemptsError(NotAllowedError):
    """The account is throttled, so the password was not checked."""


def hash_secret(secret: str) -> str:
    """Return the hexadecimal SHA-256 of `secret`."""
    return sha256(encode_secret(secret)).hexdigest()


def encode_secret(text: str) -> bytes:
    """Encode `text` as UTF-8, replacing lone surrogates."""
    return text.encode(errors="replace")


@contextmanager
def open_read_session(context: WorkspaceContext) -> Iterator[Session]:
    """Yield a session for reading the account and token tables."""
    with open_connection(context.log.engine) as connection, Session(connection) as session:
        yield session


def authenticate_password(
    context: WorkspaceContext, name: str, password: str, purpose: str = "login"
) -> WorkspaceContext:
    """Check `password` and return a context for the account `name`. A failure is logged with `purpose`."""
    name = name.strip().casefold()
    now = context.log.clock().timestamp()
    # Count the attempt before checking it, so that concurrent attempts are throttled too.
    with context.log.acquire_write_lock() as connection, Session(connection) as session:
        throttle = session.get(Throttle, hash_secret(name)) or Throttle(name_sha256=hash_secret(name))
        # Ignore a longer delay, which was set under an incorrect clock.
        if now < throttle.until <= now + MAX_LOGIN_DELAY_SECONDS:
            raise TooManyAttemptsError(f"too many wrong passwords; wait {throttle.until - now + 0.5:.0f} s")
        throttle.failures += 1
        if throttle.failures >= UNTHROTTLED_ATTEMPT_COUNT:
            throttle.until = now + min(
                2 ** (throttle.failures - UNTHROTTLED_ATTEMPT_COUNT + 1), MAX_LOGIN_DELAY_SECONDS
            )
        session.add(throttle)
        session.flush()
        account_row = session.get(Account, name) if name.isprintable() else None
        password_hash = account_row.password_hash if account_row else ""

    access_record = load_access_record(context.log)
    account = access_record.accounts.get(name)
    is_recorded = access_record.is_password_recorded(name, password_hash)
    is_correct = _verify_password(password_hash if is_recorded else _create_decoy_hash(), password)
    if not (is_correct and is_recorded) or not account or account.disabled:
        # An unknown name may be a password, so omit it, and log such attempts once a minute.
        key = None if account else f"unknown account:{now // 60:.0f}"
        event = FailedLoginEvent(account=name if account else None, purpose=purpose)
        try:
            context.append_event(event, key=key)
        except IntegrityError as error:
            raise NotAllowedError(_DIVERGED_LOG_MESSAGE) from error
        except ClockError as error:
            raise NotAllowedError(f"wrong name or password; the attempt was not logged: {error}") from error
        raise NotAllowedError("wrong name or password")

    with context.log.acquire_write_lock() as connection, Session(connection) as session:
        if stored_throttle := session.get(Throttle, hash_secret(name)):
            session.delete(stored_throttle)
            session.flush()
    return context.with_principal(account.name, frozenset(account.roles))


def authenticate_token(context: WorkspaceContext, secret: str, *, session: bool = False) -> WorkspaceContext:
    """Return a context for the owner of `secret`: an API token or, with `session`, a console session."""
    with open_read_session(context) as database_session:
        token_id = secret.partition(".")[0]
        token_row = database_session.get(Token, token_id) if token_id.isalnum() else None
    access_record = load_access_record(context.log)
    now = context.log.clock().timestamp()
    if token_row and session:
        account = access_record.accounts.get(token_row.account)
        if account and not account.disabled and now < token_row.expires:
            mac = compute_session_mac(
                context.log, secret, access_record.account_seqs[account.name], token_row.expires
            )
            if hmac.compare_digest(encode_secret(token_row.secret_sha256), encode_secret(mac)):
                return context.with_principal(account.name, frozenset(account.roles))
    elif token_row and hmac.compare_digest(
        encode_secret(token_row.secret_sha256), encode_secret(hash_secret(secret))
    ):
        token = (
            access_record.tokens[token_row.id]
            if access_record.is_token_recorded(token_row.id, token_row.secret_sha256)
            else None
        )
        if token and now < token.expires.timestamp() and not access_record.accounts[token.account].disabled:
            return context.with_principal(token.account, frozenset([token.role]), by_token=True)
    raise NotAllowedError("the token is unknown, expired or revoked")


def _verify_password(password_hash: str, password: str) -> bool:
    with suppress(VerificationError, InvalidHashError):
        return hasher.verify(password_hash, encode_secret(password))
    return False


@cache
def _create_decoy_hash() -> str:
    """Return a hash to verify for an unknown account, so that timing does not reveal which exist."""
    return hasher.hash("no such account")
