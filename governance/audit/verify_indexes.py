"""Verification that the query columns, the rule index and the SQL indexes match the entries' bodies."""

from operator import add
from threading import Event

from pydantic_core import from_json
from sqlalchemy import func, select, text

from governance.audit.errors import AlteredEntryError, IntegrityError, RuleIndexError
from governance.audit.log import Log
from governance.audit.merkle import MerkleTree
from governance.audit.queries import LogReader, parse_body
from governance.audit.schema import (
    CLOCK_CORRECTION,
    FORMAT,
    INDEXES,
    JSON_COLUMNS,
    TEXT_COLUMN_PATHS,
    Index,
    build_rows,
    check_format,
    entries,
    fired_rules,
)
from governance.errors import GovernanceError

# Entries per statement. In SQLite, a running statement blocks writers.
CHUNK_SIZE = 4096


def _build_mismatch_query(dialect: str) -> str:
    """Return SQL that counts a chunk's fired rules and lists possibly inconsistent rows in one pass."""
    paths = {"seq": ("seq",), "iteration": ("iteration",), **TEXT_COLUMN_PATHS}
    if dialect == "sqlite":
        json_paths = ", ".join(f"'$.{'.'.join(path)}'" for path in paths.values())
        is_consistent = f"json_extract(body, {json_paths}) = json_array({', '.join(paths)})"
        is_consistent += f" AND json_extract(body, '$.format') BETWEEN 1 AND {FORMAT}"
        is_consistent += "".join(f" AND json_extract(body, '$.{name}') IS {name}" for name in JSON_COLUMNS)
        join_clause = ""
        concat_function = "group_concat"
        fired_json = "e.fired"
        array_function = "json_each"
    else:
        field_types = {path[0]: "json" if path[1:] else "text" for path in paths.values()}
        fields = ", ".join(
            f'"{name}" {sql_type}'
            for name, sql_type in (field_types | dict.fromkeys(JSON_COLUMNS, "json")).items()
        )
        values = {
            name: f"b.{field_name}" + "".join(f" ->> '{key}'" for key in nested_keys)
            for name, (field_name, *nested_keys) in paths.items()
        }
        values |= {name: f"b.{name}::text" for name in JSON_COLUMNS}
        is_consistent = " AND ".join(
            f"e.{name}::text IS NOT DISTINCT FROM ({value})" for name, value in values.items()
        )
        is_consistent += f" AND b.format::integer BETWEEN 1 AND {FORMAT}"
        join_clause = f", json_to_record(body::json) AS b(format text, {fields})"
        concat_function = "string_agg"
        fired_json = "e.fired::json"
        array_function = "json_array_elements_text"
    return f"""
        SELECT coalesce(sum(json_array_length({fired_json})), 0), {concat_function}(CASE WHEN ({is_consistent}
            AND e.time >= coalesce((SELECT time FROM audit_entries WHERE seq = e.seq - 1), '')
            AND (e.fired IS NULL OR NOT EXISTS (SELECT 1 FROM {array_function}({fired_json}) f WHERE
                (SELECT coalesce(device, '') FROM audit_fired_rules WHERE rule = f.value AND seq = e.seq)
                {"IS NOT" if dialect == "sqlite" else "IS DISTINCT FROM"} coalesce(e.device, '')))
            ) IS NOT TRUE THEN CAST(e.seq AS text) END, ',')
        FROM audit_entries e {join_clause} WHERE e.seq >= :start AND e.seq < :stop"""


def check_columns(log: Log, size: int, stop_event: Event) -> None:
    """Check the query columns and rule index of the first `size` entries of `log`, until `stop_event` is set.

    SQL quickly finds possible mismatches, and `build_rows` then confirms each one.
    """
    query = text(_build_mismatch_query(log.dialect))
    rule_count = 0
    for start in range(0, size, CHUNK_SIZE):
        if stop_event.is_set():
            return
        end = min(size, start + CHUNK_SIZE)
        try:
            chunk_rule_count, seq_list = log.fetch_rows(query.bindparams(start=start, stop=end))[0]
            mismatched_seqs = sorted(map(int, seq_list.split(","))) if seq_list else []
        except GovernanceError:
            # Some value is so malformed that the query failed for the entire chunk.
            for seq in range(start, end):
                _check_row(log, seq)
            raise
        for seq in mismatched_seqs:
            _check_row(log, seq)
        rule_count += chunk_rule_count
    index_count_query = select(func.count()).select_from(fired_rules).where(fired_rules.c.seq < size)
    if log.fetch_rows(index_count_query)[0][0] != rule_count:
        for seq, _ in find_orphaned_rules(log, size):
            raise RuleIndexError(seq, "is inconsistent with the index of fired rules")


def find_orphaned_rules(reader: LogReader, size: int) -> list[tuple[int, str]]:
    """Return each (seq, rule) below `size` in the rule index of `reader` that its entry does not list."""
    query = select(fired_rules.c.seq, fired_rules.c.rule, entries.c.fired).order_by(fired_rules.c.seq)
    query = query.outerjoin(entries, entries.c.seq == fired_rules.c.seq).where(fired_rules.c.seq < size)
    return [
        (seq, rule) for seq, rule, fired in reader.fetch_rows(query) if rule not in from_json(fired or "[]")
    ]


def _check_row(log: Log, seq: int) -> None:
    rows = log.fetch_rows(select(entries).where(entries.c.seq == seq))
    if not rows:
        raise AlteredEntryError(seq, "is missing")
    stored_row = rows[0]._mapping
    entry = parse_body(seq, stored_row["body"])
    try:
        check_format(entry["format"])
        expected_row, expected_rules = build_rows(stored_row["body"], entry, MerkleTree())
    except TypeError, KeyError, AttributeError:
        raise AlteredEntryError(seq, "is not a well-formed entry") from None
    for name in (*TEXT_COLUMN_PATHS, *JSON_COLUMNS, "iteration"):
        if expected_row[name] != stored_row[name]:
            raise AlteredEntryError(seq, f"is inconsistent with its query column `{name}`")
    later_predecessor = select(entries.c.seq).where(
        entries.c.seq == seq - 1, entries.c.time > (expected_row["time"] or "")
    )
    if not expected_row["time"] or (
        expected_row["kind"] != CLOCK_CORRECTION and log.fetch_rows(later_predecessor)
    ):
        raise AlteredEntryError(seq, "is dated before the entry that precedes it")
    indexed_rules = log.fetch_rows(
        select(fired_rules.c.rule, fired_rules.c.device).where(fired_rules.c.seq == seq)
    )
    if not set(map(tuple, indexed_rules)) >= {(rule["rule"], rule["device"]) for rule in expected_rules}:
        raise AlteredEntryError(seq, "is inconsistent with the index of fired rules")


def check_indexes(log: Log, size: int) -> None:
    """Check the SQLite indexes for the first `size` entries of `log`, since any writer can edit them.

    An index is correct if it reaches every row that it should contain, and contains no others. SQLite's
    `integrity_check` is a single statement, which would block writers until it finished. PostgreSQL's indexes
    are not accessible to a client.
    """
    count_columns = ", ".join(
        f"count(e.{index.required_column or 'seq'}), count({_build_index_lookup(index)})" for index in INDEXES
    )
    query = text(f"SELECT {count_columns} FROM audit_entries e WHERE e.seq >= :start AND e.seq < :stop")
    totals = [0] * 2 * len(INDEXES)
    for start in range(0, size, CHUNK_SIZE):
        chunk_counts = log.fetch_rows(query.bindparams(start=start, stop=min(size, start + CHUNK_SIZE)))[0]
        totals = list(map(add, totals, chunk_counts, strict=True))
    for index, row_count, reachable_count in zip(INDEXES, totals[::2], totals[1::2], strict=True):
        # The only other rows that the index may contain are those appended concurrently.
        is_countable = "+seq < :size OR +seq > (SELECT max(seq) FROM audit_entries)"
        count_query = text(f"SELECT count(*) {_build_index_scan(index)} AND ({is_countable})")
        index_row_count = log.fetch_rows(count_query.bindparams(size=size))[0][0]
        if not row_count == reachable_count == index_row_count:
            raise IntegrityError(
                f"the database file is damaged, or an index was edited: audit_by_{index.name}"
            )


def _build_index_scan(index: Index) -> str:
    condition = f"{index.required_column} IS NOT NULL" if index.required_column else "TRUE"
    return f"FROM audit_entries INDEXED BY audit_by_{index.name} WHERE {condition}"


def _build_index_lookup(index: Index) -> str:
    """Return SQL that is not null if the row `e` is reachable through `index`."""
    equalities = [
        f"{column} IS e.{column}" for column in (*index.columns.split(", "), "seq") if column.isidentifier()
    ]
    subquery = f"(SELECT 1 {_build_index_scan(index)} AND {' AND '.join(equalities)})"
    return f"CASE WHEN e.{index.required_column or 'seq'} IS NOT NULL THEN {subquery} END"
