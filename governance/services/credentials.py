"""Accounts and tokens as the log records them. The tables only store the hashes that it commits to."""

import hmac
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache

from governance.audit.checkpoint import read_key
from governance.audit.log import Log
from governance.audit.queries import LogReader
from governance.audit.upgrade import hash_credential
from governance.history.events import Person, TokenInfo
from governance.history.records import TimeRecord, find_last_record

_KINDS = ("account", "token", "upgrade")


@dataclass
class AccessRecord:
    """The accounts, tokens and credential commitments that the log records."""

    accounts: dict[str, Person] = field(default_factory=dict)
    # The tokens that were neither revoked nor invalidated by a change to their account.
    tokens: dict[str, TokenInfo] = field(default_factory=dict)
    # The seq of each account's last change, which invalidates its earlier sessions.
    account_seqs: dict[str, int] = field(default_factory=dict)
    password_commitments: dict[str, str] = field(default_factory=dict)
    token_commitments: dict[str, str] = field(default_factory=dict)
    # False until the first write to a format 1 log, whose entries commit to no credentials.
    has_commitments: bool = False

    def is_password_recorded(self, name: str, password_hash: str) -> bool:
        """Return whether the log commits to `password_hash` for the account `name`."""
        return name in self.accounts and self._matches_commitment(
            self.password_commitments.get(name), password_hash
        )

    def is_token_recorded(self, token_id: str, secret_sha256: str) -> bool:
        """Return whether the log commits to `secret_sha256` for the active token `token_id`."""
        return token_id in self.tokens and self._matches_commitment(
            self.token_commitments.get(token_id), secret_sha256
        )

    def _matches_commitment(self, commitment: str | None, stored_hash: str) -> bool:
        return not self.has_commitments or commitment == hash_credential(stored_hash)


def read_access_record(reader: LogReader, before: int | None = None) -> AccessRecord:
    """Build the access record from the entries of `reader` with a seq below `before`."""
    record = AccessRecord()
    for entry in reader.find(kind=_KINDS, before=before):
        record.has_commitments |= entry["format"] > 1
        if entry["kind"] == "upgrade":
            record.password_commitments |= entry["passwords"]
            record.token_commitments |= entry["tokens"]
        elif entry["kind"] == "account":
            person = Person.model_validate(entry["account"])
            name = person.name
            record.accounts[name] = person
            record.account_seqs[name] = entry["seq"]
            if "credential_sha256" in entry:
                record.password_commitments[name] = entry["credential_sha256"]
            if entry["change"] == "changed":
                record.tokens = {key: token for key, token in record.tokens.items() if token.account != name}
        elif entry["change"] == "created":
            record.tokens[entry["token"]["id"]] = TokenInfo.model_validate(entry["token"])
            if "credential_sha256" in entry:
                record.token_commitments[entry["token"]["id"]] = entry["credential_sha256"]
        else:
            record.tokens.pop(entry["token"]["id"], None)
    return record


def load_access_record(log: Log) -> AccessRecord:
    """Return the access record of the authentic entries of `log`, so an admin can log in to recover it."""
    tree = log.read_authentic_tree()
    if not tree.size:
        # A login then permits only a recovery: every other read and write of this log raises.
        return read_access_record(log.stored)
    last_entry = find_last_record(log, TimeRecord, kind=_KINDS, before=tree.size)
    return _read_cached_record(log, last_entry.seq, last_entry.time) if last_entry else AccessRecord()


@lru_cache(maxsize=4)
def _read_cached_record(log: Log, last_seq: int, last_time: datetime) -> AccessRecord:
    """Read the record up to `last_seq`. `last_time` is in the cache key, since a recovery reuses seqs."""
    return read_access_record(log, before=last_seq + 1)


def compute_session_mac(log: Log, secret: str, account_seq: int, expires: float) -> str:
    """Return the MAC of a session's `secret`, `account_seq` and `expires` under the signing key of `log`.

    Sessions are not logged.
    """
    message = f"governance session\n{account_seq}\n{expires:.0f}\n{secret}".encode(errors="replace")
    return hmac.digest(read_key(log.key_file).private_bytes_raw(), message, "sha256").hex()
