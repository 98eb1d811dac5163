"""The log's tables and indexes, and the conversion of an entry to rows."""

import json
import re
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Integer, LargeBinary, MetaData, Table, Text

from governance.audit.merkle import MerkleTree, compute_leaf_hash
from governance.errors import GovernanceError, RefusedError

Entry = dict[str, Any]

FORMAT = 2
# The one kind of entry that may be dated before its predecessor.
CLOCK_CORRECTION = "clock_correction"
# Under PostgreSQL's limit on an index row, which holds up to two such names.
MAX_NAME_BYTES = 1000

# Query columns: copies of the value at a path in the body. `verify` compares them with the bodies.
TEXT_COLUMN_PATHS = {
    **{name: (name,) for name in ("time", "kind", "device", "key", "version", "scored_by")},
    **{name: (name,) for name in ("decision", "alarm", "fingerprint", "public_key")},
    "actor": ("actor", "name"),
    "period_start": ("period", "start"),
    "period_end": ("period", "end"),
}
JSON_COLUMNS = ("fired", "state", "evidence")

_SEQ_TYPE = BigInteger().with_variant(Integer, "sqlite")
_NAME_TYPE = Text().with_variant(Text(collation="C"), "postgresql")
metadata = MetaData()

entries = Table(
    "audit_entries",
    metadata,
    Column("seq", _SEQ_TYPE, primary_key=True, autoincrement=False),
    Column("leaf", LargeBinary),
    # The hash of the largest complete subtree that ends here: any root needs log2(size) of these.
    Column("subtree", LargeBinary),
    *(Column(name, _NAME_TYPE) for name in TEXT_COLUMN_PATHS),
    Column("iteration", BigInteger),
    *(Column(name, Text) for name in JSON_COLUMNS),
    # Last, so that SQLite reads the other columns without scanning its overflow pages.
    Column("body", Text, nullable=False),
)

fired_rules = Table(
    "audit_fired_rules",
    metadata,
    Column("rule", _NAME_TYPE, primary_key=True),
    Column("seq", _SEQ_TYPE, primary_key=True),
    Column("device", _NAME_TYPE),
    sqlite_with_rowid=False,
)


class Index(NamedTuple):
    """An index on `audit_entries`."""

    name: str
    columns: str
    # For a partial index: the column that must not be null.
    required_column: str = ""

    @property
    def statement(self) -> str:
        """The CREATE INDEX statement."""
        where = f" WHERE {self.required_column} IS NOT NULL" if self.required_column else ""
        unique = "UNIQUE " if self.name == "key" else ""
        return f"CREATE {unique}INDEX audit_by_{self.name} ON audit_entries ({self.columns}){where}"


_INDEXED_VALUE_COLUMNS = ("version", "scored_by", "decision", "alarm", "fingerprint", "iteration")
# Some end in `device`, to filter by it without reading rows.
INDEXES = [
    *(Index(name, f"{name}, seq, device", name) for name in _INDEXED_VALUE_COLUMNS),
    *(Index(f"device_{name}", f"device, {name}, seq", name) for name in ("decision", "alarm")),
    Index("key", "key", "key"),
    Index("time", "time, seq"),
    Index("kind", "kind, seq"),
    Index("actor", "actor, seq"),
    Index("device", "device, seq"),
    Index("device_kind", "device, kind, seq"),
    Index("period", "device, period_end, seq, period_start", "period_end"),
    Index("state", "device, seq", "state"),
    # SQLite refuses incremental blob writes, which no trigger sees, on a table with an expression index.
    Index("public_key", "seq, length(public_key)", "public_key"),
]


def escape_unstorable(name: str) -> str:
    """Escape NUL and lone surrogates in `name`, which databases reject, as `\\x00` and `\\udc80`."""
    return name.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def serialize_entry(entry: Entry) -> str:
    """Return the body of `entry`: the exact text that is stored and hashed."""
    body = _dump_json(entry)
    try:
        body.encode()
    except UnicodeEncodeError:
        body = re.sub("[\ud800-\udfff]", lambda match: "\\" + escape_unstorable(match[0]), body)
    if "\\u0000" in body:
        body = re.sub(r"\\(?:(u0000)|.)", lambda match: r"\\x00" if match[1] else match[0], body)
    return body


def get_value_at(value: Any, path: tuple[str, ...]) -> Any:
    """Return the value at the key `path` in the nested dict `value`, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def build_rows(body: str, entry: Entry, tree: MerkleTree) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the `audit_entries` and `audit_fired_rules` rows for `entry`, and append `body` to `tree`."""
    row = {name: get_value_at(entry, path) for name, path in TEXT_COLUMN_PATHS.items()}
    rules = entry.get("fired") or []
    if not isinstance(rules, list) or type(entry.get("iteration")) not in (int, type(None)):
        raise TypeError("an entry's `fired` must be a list and its `iteration` an integer")
    for name, value in [*row.items(), *(("rule", rule) for rule in rules)]:
        if not isinstance(value, str | None):
            raise TypeError(f"an entry's `{name}` must be a string, got {type(value).__name__}")
        if value and (byte_count := len(value.encode())) > MAX_NAME_BYTES:
            raise RefusedError(f"the {name} is longer than {MAX_NAME_BYTES} bytes: it has {byte_count}")
    row |= {name: None if entry.get(name) is None else _dump_json(entry[name]) for name in JSON_COLUMNS}
    seq = tree.size
    leaf = compute_leaf_hash(body.encode())
    row.update(seq=seq, leaf=leaf, subtree=tree.add(leaf), iteration=entry.get("iteration"), body=body)
    return row, [{"rule": rule, "seq": seq, "device": row["device"]} for rule in dict.fromkeys(rules)]


def check_format(version: int, max_version: int = FORMAT) -> None:
    """Raise `GovernanceError` if the format `version` is newer than `max_version`."""
    if version > max_version:
        raise GovernanceError(
            f"this log is stored in format {version}, but this version of governance reads formats up to "
            f"{max_version}. Upgrade governance."
        )
