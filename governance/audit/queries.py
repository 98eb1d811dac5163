"""Queries on the log. Every lookup uses an index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import Any, Self, TypedDict, Unpack

from pydantic_core import from_json
from sqlalchemy import (
    Connection,
    Executable,
    LargeBinary,
    Row,
    Select,
    and_,
    cast,
    func,
    literal_column,
    select,
    text,
)

from governance.audit.errors import AlteredEntryError
from governance.audit.filters import MAX_SEQ, build_seq_query, clamp_integer, get_unindexed_column
from governance.audit.merkle import MerkleTree, compute_leaf_hash, compute_subtree_end_seqs
from governance.audit.projection import Projection, Projector
from governance.audit.schema import Entry, entries, escape_unstorable
from governance.errors import NotFoundError

PAGE_SIZE = 200
PAGE_BYTES = 4_000_000
# A skip scan: it seeks from one device to the next in the index, instead of reading every entry.
_STATE_SEQS_QUERY = text("""
    WITH RECURSIVE devices(name) AS (
        SELECT min(device) FROM audit_entries WHERE state IS NOT NULL
        UNION ALL
        SELECT (SELECT min(device) FROM audit_entries WHERE state IS NOT NULL AND device > name)
        FROM devices WHERE name IS NOT NULL)
    SELECT name, (SELECT seq FROM audit_entries WHERE state IS NOT NULL AND device = name AND seq < :before
                  ORDER BY seq DESC LIMIT 1)
    FROM devices WHERE name IS NOT NULL""")
# The leaf hash of the stored body, for reads that fetch only a part of it.
_LEAF_HASH_SQL = {
    "sqlite": "leaf_hash(CAST(body AS BLOB))",
    "postgresql": "sha256(decode('00', 'hex') || convert_to(body, 'UTF8'))",
}


class Filters(TypedDict, total=False):
    """Entry filters. None matches any value. `since` is inclusive; `until`, `after` and `before` are not."""

    device: str | None
    kind: str | Collection[str] | None
    decision: str | Collection[str] | None
    alarm: str | None
    rule: str | None
    version: str | None
    actor: str | None
    iteration: int | None
    fingerprint: str | None
    since: datetime | str | None
    until: datetime | str | None
    after: int | None
    before: int | None


class LogReader(ABC):
    """The queries that the log and an open transaction share."""

    dialect: str

    @abstractmethod
    def _connect(self) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def _authenticate(self, leaves: Mapping[int, bytes], seqs: list[int]) -> None:
        """Raise unless the entries at `seqs` are authentic. `leaves` has the hashes of the bodies read."""

    def fetch_rows(
        self, query: Executable, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        """Run `query` with `parameters`. The rows are not authenticated."""
        with self._connect() as connection:
            return connection.execute(query, parameters).all()

    @property
    def size(self) -> int:
        """The number of entries."""
        return int(self.fetch_rows(select(func.coalesce(func.max(entries.c.seq) + 1, 0)))[0][0])

    def get(self, seq: int) -> Entry:
        """Return the entry `seq`, or raise `NotFoundError`."""
        for entry in self._read_entries(entries.c.seq == clamp_integer(seq)):
            return entry
        raise NotFoundError(f"there is no audit entry {seq}; the last is {self.size - 1}")

    def find_by_key(self, key: str) -> Entry | None:
        """Return the entry with the idempotency key `key`, or None."""
        return next(iter(self._read_entries(entries.c.key == escape_unstorable(key))), None)

    def find(
        self,
        *,
        limit: int | None = None,
        newest_first: bool = False,
        pick: Projection | None = None,
        **filters: Unpack[Filters],
    ) -> list[Entry]:
        """Return up to `limit` entries that match `filters`, oldest first unless `newest_first` is set.

        `pick` projects each entry to `seq` and those of the listed keys or paths that it has.
        """
        seqs = self._build_seq_query(filters, limit, newest_first)
        order = entries.c.seq.desc() if newest_first else entries.c.seq
        return self._read_entries(entries.c.seq.in_(seqs), order, pick=pick)

    def stream(
        self,
        *,
        limit: int | None = None,
        newest_first: bool = False,
        pick: Projection | None = None,
        **filters: Unpack[Filters],
    ) -> Iterator[Entry]:
        """Yield the results of `find` for `filters`, `limit`, `newest_first` and `pick`, page by page.

        Paging bounds memory use and does not block writers.
        """
        size = self.size
        remaining_count = size if limit is None else limit
        before = filters.get("before")
        filters["before"] = size if before is None else min(before, size)
        pick = None if pick is None else list(pick)
        while page := self.find(
            limit=min(remaining_count, PAGE_SIZE), newest_first=newest_first, pick=pick, **filters
        ):
            yield from page
            remaining_count -= len(page)
            filters["before" if newest_first else "after"] = page[-1]["seq"]

    def find_last(self, *, pick: Projection | None = None, **filters: Unpack[Filters]) -> Entry | None:
        """Return the latest entry that matches `filters`, projected to `pick`, or None."""
        return next(iter(self.find(limit=1, newest_first=True, pick=pick, **filters)), None)

    def count(self, **filters: Unpack[Filters]) -> int:
        """Return the number of entries that match `filters`."""
        return int(
            self.fetch_rows(select(func.count()).select_from(self._build_seq_query(filters).subquery()))[0][0]
        )

    def get_state(self, device: str) -> dict[str, Any] | None:
        """Return the latest `state` of `device`, or None if it has none."""
        conditions = entries.c.device == escape_unstorable(device), entries.c.state.is_not(None)
        latest_entries = self._read_entries(and_(*conditions), entries.c.seq.desc(), limit=1)
        return _get_state(latest_entries[0], escape_unstorable(device)) if latest_entries else None

    def get_states(self) -> dict[str, dict[str, Any]]:
        """Return the latest `state` of each device."""
        devices_by_seq = {seq: device for device, seq in self.find_state_seqs().items()}
        latest_entries = self._read_entries(
            entries.c.seq.in_(devices_by_seq), entries.c.device, pick=["device", "state"]
        )
        return {
            devices_by_seq[entry["seq"]]: _get_state(entry, devices_by_seq[entry["seq"]])
            for entry in latest_entries
        }

    def find_state_seqs(self, before: int = MAX_SEQ) -> dict[str, int]:
        """Return the seq of each device's last entry below `before` that has a state."""
        return {
            device: seq
            for device, seq in self.fetch_rows(_STATE_SEQS_QUERY, {"before": before})
            if seq is not None
        }

    def find_batches(
        self,
        device: str,
        *,
        starts_before: str | None = None,
        ends_after: str | None = None,
        ends_by: str | None = None,
        version: str | None = None,
        before: int | None = None,
        limit: int | None = None,
        pick: Projection | None = None,
    ) -> list[Entry]:
        """Return up to `limit` entries of `device` with a `period`, by descending period end and seq.

        `starts_before`, `ends_after` and `ends_by` filter on the period, `version` on `scored_by` and
        `before` on the seq. `pick` is as in `find`.
        """
        start = entries.c.period_start
        end = entries.c.period_end
        conditions = [entries.c.device == escape_unstorable(device), end.is_not(None)]
        if starts_before is not None:
            conditions.append(start < starts_before)
        if ends_after is not None:
            conditions.append(end > ends_after)
        if ends_by is not None:
            conditions.append(end <= ends_by)
        if before is not None:
            conditions.append(get_unindexed_column(self.dialect, "seq") < before)
        if version is not None:
            conditions.append(get_unindexed_column(self.dialect, "scored_by") == escape_unstorable(version))
        return self._read_entries(and_(*conditions), end.desc(), entries.c.seq.desc(), limit=limit, pick=pick)

    def find_key_entries(self, before: int = MAX_SEQ) -> list[Entry]:
        """Return the entries with a seq below `before` that activate a signing key, oldest first."""
        return self._read_entries(
            entries.c.public_key.is_not(None) & (entries.c.seq < clamp_integer(before)), entries.c.seq
        )

    def load_tree(self, size: int) -> MerkleTree:
        """Return the tree of the first `size` entries, from the stored hashes."""
        seqs = compute_subtree_end_seqs(size)
        rows = self.fetch_rows(select(entries.c.seq, entries.c.subtree).where(entries.c.seq.in_(seqs)))
        peaks = {seq: peak for seq, peak in rows if isinstance(peak, bytes)}
        if missing := set(seqs) - set(peaks):
            raise AlteredEntryError(min(missing), "is missing or has no stored subtree hash")
        return MerkleTree(size, (peaks[seq] for seq in seqs))

    def iter_bodies(self, size: int, *conditions: Any) -> Iterator[Sequence[Row[int, bytes, bytes, bytes]]]:
        """Yield pages of (seq, leaf, subtree, body) for the rows below `size` that match `conditions`."""
        is_sqlite = self.dialect == "sqlite"
        body = cast(entries.c.body, LargeBinary) if is_sqlite else func.convert_to(entries.c.body, "UTF8")
        query = select(entries.c.seq, entries.c.leaf, entries.c.subtree, body).order_by(entries.c.seq)
        query = query.where(entries.c.seq < size, *conditions)
        limit = 16
        page = self.fetch_rows(query.limit(limit))
        while page:
            yield page
            mean_body_size = sum(len(row[-1]) for row in page) // len(page) + 1
            limit = min(1024, PAGE_BYTES // mean_body_size + 1)
            page = self.fetch_rows(query.where(entries.c.seq > page[-1][0]).limit(limit))

    def _read_entries(
        self, condition: Any, *order: Any, limit: int | None = None, pick: Projection | None = None
    ) -> list[Entry]:
        query = select(entries.c.seq).where(condition).order_by(*order).limit(limit)
        if pick is None:
            rows = self.fetch_rows(query.add_columns(entries.c.body))
            leaves = {
                seq: compute_leaf_hash(body.encode() if isinstance(body, str) else body) for seq, body in rows
            }
            self._authenticate(leaves, list(leaves))
            return [parse_body(seq, body) for seq, body in rows]
        if not (pick := list(pick)):
            self._authenticate({}, seqs := [seq for (seq,) in self.fetch_rows(query)])
            return [{"seq": seq} for seq in seqs]
        projector = Projector(pick, self.dialect)
        rows = self.fetch_rows(
            query.add_columns(literal_column(_LEAF_HASH_SQL[self.dialect]), *projector.columns)
        )
        leaves = {seq: leaf for seq, leaf, *_ in rows}
        self._authenticate(leaves, list(leaves))
        return [projector.build_entry(seq, values) for seq, _, *values in rows]

    def _build_seq_query(
        self, filters: Filters, limit: int | None = None, newest_first: bool = False
    ) -> Select[Any]:
        if unknown_names := filters.keys() - Filters.__optional_keys__:
            raise TypeError(f"unknown filters: {sorted(unknown_names)}")
        return build_seq_query(self.dialect, filters, limit, newest_first)


class StoredRows(LogReader):
    """Unauthenticated access to the stored rows, for verification and recovery."""

    def __init__(self, dialect: str, connect: Callable[[], AbstractContextManager[Connection]]) -> None:
        self.dialect = dialect
        self._open_connection = connect

    @classmethod
    def from_connection(cls, connection: Connection) -> Self:
        """Return a reader on the open `connection`."""
        return cls(connection.dialect.name, lambda: nullcontext(connection))

    def _connect(self) -> AbstractContextManager[Connection]:
        return self._open_connection()

    def _authenticate(self, leaves: Mapping[int, bytes], seqs: list[int]) -> None:
        pass


def _get_state(entry: Entry, device: str) -> dict[str, Any]:
    if entry.get("device") != device or entry.get("state") is None:
        raise AlteredEntryError(entry["seq"], "is inconsistent with its query column `device` or `state`")
    return dict(entry["state"])


def parse_body(seq: int, body: str | bytes) -> Entry:
    """Parse the JSON `body` of entry `seq`, or raise `AlteredEntryError`."""
    try:
        entry = from_json(body, allow_inf_nan=False)
    except ValueError, TypeError:
        entry = None
    if not isinstance(entry, dict) or entry.get("seq") != seq:
        raise AlteredEntryError(seq, "is not a JSON object with that sequence number")
    return entry
