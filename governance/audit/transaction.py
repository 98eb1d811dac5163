"""A fixed, authenticated view of the log, and the write transaction that extends it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection

from governance import __version__
from governance.audit.checkpoint import Checkpoint
from governance.audit.clock import MAX_SKEW
from governance.audit.errors import IntegrityError, UnsignedEntryError
from governance.audit.inclusion import check_inclusion
from governance.audit.merkle import MerkleTree
from governance.audit.queries import LogReader, StoredRows, parse_body
from governance.audit.schema import (
    FORMAT,
    Entry,
    build_rows,
    check_format,
    entries,
    escape_unstorable,
    fired_rules,
    serialize_entry,
)
from governance.audit.signatures import sign_body
from governance.periods import format_timestamp

_INSERT_ENTRY = entries.insert()
_INSERT_RULES = fired_rules.insert()


class Snapshot(LogReader):
    """A view of the entries in the tree `head`. Reading any other row raises an `IntegrityError`."""

    def __init__(self, connection: Connection, head: MerkleTree, leaf_cache: dict[int, bytes]) -> None:
        self.connection = connection
        self.dialect = connection.dialect.name
        self.head = head
        self._leaf_cache = leaf_cache
        self.last_entry = self.get(head.size - 1) if head.size else {}
        check_format(self.last_entry.get("format", FORMAT))

    @property
    def size(self) -> int:
        """The number of entries in `head`."""
        return self.head.size

    def get_state(self, device: str) -> dict[str, Any] | None:
        """Return the latest `state` of `device`, verifying that the query omitted no later one."""
        seq = self._state_seqs.get(escape_unstorable(device))
        return None if seq is None else self.get(seq)["state"]

    @cached_property
    def _state_seqs(self) -> dict[str, int]:
        """The seq of each device's latest state. Inclusion proofs cannot show that a query omitted one."""
        state_seqs = self.find_state_seqs(before=self.size)
        if self.last_entry.get("states_sha256") not in (None, _hash_state_seqs(state_seqs)):
            raise IntegrityError(
                "the entry that holds a device's latest state was removed, or its query columns were "
                "edited; `governance audit verify` names it"
            )
        return state_seqs

    def _connect(self) -> AbstractContextManager[Connection]:
        return nullcontext(self.connection)

    def _authenticate(self, leaves: Mapping[int, bytes], seqs: list[int]) -> None:
        if unsigned_seqs := [seq for seq in seqs if not 0 <= seq < self.size]:
            raise UnsignedEntryError(min(unsigned_seqs))
        check_inclusion(self, self.head, leaves, self._leaf_cache)


class Transaction(Snapshot):
    """Reads and appends under the write lock. All of its appends commit atomically."""

    origin: str
    signer: Ed25519PrivateKey

    def __init__(
        self,
        connection: Connection,
        clock: Callable[[], datetime],
        head: MerkleTree | None = None,
        leaf_cache: dict[int, bytes] | None = None,
    ) -> None:
        """Without an authenticated `head`, the stored hashes are trusted: for a new log or a recovery."""
        if head is None:
            stored = StoredRows.from_connection(connection)
            head = stored.load_tree(stored.size)
        super().__init__(connection, head, {} if leaf_cache is None else leaf_cache)
        # The clock is read once, so that all entries of one transaction have the same time.
        self.clock_time = clock().astimezone(UTC)
        self.last_entry_time = (
            datetime.fromisoformat(self.last_entry["time"]) if head.size else self.clock_time
        )
        self.now = max(self.clock_time, self.last_entry_time)

    @property
    def next_seq(self) -> int:
        """The seq that the next entry gets."""
        return self.head.size

    def append(
        self,
        kind: str,
        payload: Mapping[str, Any],
        *,
        actor: Mapping[str, Any],
        device: str | None = None,
        key: str | None = None,
    ) -> Entry:
        """Append an entry of `kind` with `payload`, `actor` and `device`, and return it as stored.

        If the idempotency key `key` is already in the log, return its entry instead.
        """
        if key is not None and (existing := self.find_by_key(key)):
            return existing
        state_seqs = dict(self._state_seqs)
        if device is not None and payload.get("state") is not None:
            state_seqs[escape_unstorable(device)] = self.next_seq
        envelope = {"format": FORMAT, "seq": self.next_seq, "time": format_timestamp(self.now), "kind": kind}
        envelope |= {"device": device, "actor": dict(actor), "software": __version__, "key": key}
        trailer = {"states_sha256": _hash_state_seqs(state_seqs)}
        if self.now - self.clock_time > MAX_SKEW:
            trailer["clock_time"] = format_timestamp(self.clock_time)
        if reserved_keys := payload.keys() & {*envelope, *trailer, "entry_signature"}:
            raise ValueError(f"payload must not have the keys {sorted(reserved_keys)}, which the log sets")
        body = sign_body(serialize_entry({**envelope, **payload, **trailer}), self.head.root, self.signer)
        entry = parse_body(self.next_seq, body)
        self.store(body, entry)
        self._state_seqs = state_seqs
        return entry

    def store(self, body: str, entry: Entry) -> None:
        """Insert the serialized and signed `body`. `entry` is its parsed value."""
        head = self.head.copy()
        row, rules = build_rows(body, entry, head)
        self.connection.execute(_INSERT_ENTRY, row)
        if rules:
            self.connection.execute(_INSERT_RULES, rules)
        self.head = head
        self.last_entry = entry
        self._leaf_cache[row["seq"]] = row["leaf"]
        vars(self).pop("_state_seqs", None)

    def get_root(self, size: int) -> bytes:
        """Return the root hash of the first `size` entries."""
        return (self.head if size == self.head.size else self.load_tree(size)).root

    def sign_checkpoint(self, *keys: Ed25519PrivateKey) -> Checkpoint:
        """Sign the current head with `keys`, by default `signer`. Publish it only after the commit."""
        return Checkpoint.sign(self.origin, self.next_seq, self.head.root, *keys or [self.signer])


def _hash_state_seqs(state_seqs: Mapping[str, int]) -> str:
    return sha256(",".join(map(str, sorted(state_seqs.values()))).encode()).hexdigest()
