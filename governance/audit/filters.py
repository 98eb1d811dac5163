"""Translation of entry filters to SQL that uses the most selective index."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Select, exists, func, literal_column, select, union

from governance.audit.schema import CLOCK_CORRECTION, entries, escape_unstorable, fired_rules
from governance.periods import format_timestamp

# Filters from the most selective to the least. SQLite keeps no statistics, so the first selects the index.
_FILTERS_BY_SELECTIVITY = ("fingerprint", "iteration", "version", "scored_by", "rule", "decision", "alarm")
MAX_SEQ = 2**31 - 1


def get_unindexed_column(dialect: str, name: str) -> Any:
    """Return the column `name`. If `dialect` is SQLite, return a form for which it uses no index."""
    return literal_column(f"+audit_entries.{name}") if dialect == "sqlite" else entries.c[name]


def build_seq_query(
    dialect: str, filters: Mapping[str, Any], limit: int | None = None, newest_first: bool = False
) -> Select[Any]:
    """Return a query in `dialect` for up to `limit` seqs that match `filters`, oldest or `newest_first`."""
    active_filters = {name: value for name, value in filters.items() if value is not None}

    def apply_limit(query: Select[Any]) -> Select[Any]:
        seq = query.selected_columns[0]
        ordered_query = query.order_by(seq.desc() if newest_first else seq)
        return query if limit is None else ordered_query.limit(max(0, clamp_integer(limit)))

    if "version" not in active_filters:
        return apply_limit(_build_filter_query(dialect, active_filters))
    scored_by_filters = {
        "scored_by" if name == "version" else name: value for name, value in active_filters.items()
    }
    union_query = union(
        *(
            select(apply_limit(_build_filter_query(dialect, alternative)).subquery())
            for alternative in (active_filters, scored_by_filters)
        )
    )
    return apply_limit(select(union_query.subquery()))


def _build_filter_query(dialect: str, filters: dict[str, Any]) -> Select[Any]:
    leading_filter = next((name for name in _FILTERS_BY_SELECTIVITY if name in filters), None)
    indexed_filters = {leading_filter} if leading_filter else {"device", "kind"} & filters.keys() or {"actor"}
    if leading_filter in ("decision", "alarm"):
        indexed_filters.add("device")
    table = fired_rules if leading_filter == "rule" else entries
    seq = table.c.seq
    query = select(seq)
    if table is fired_rules and filters.keys() & {"kind", "decision", "alarm", "actor"}:
        query = query.join_from(fired_rules, entries, entries.c.seq == seq)
    for name, value in filters.items():
        if name in ("since", "until"):
            first_seq = _build_first_seq_query(value)
            query = query.where(seq >= first_seq if name == "since" else seq < first_seq)
        elif name in ("after", "before"):
            query = query.where(seq > clamp_integer(value) if name == "after" else seq < clamp_integer(value))
        elif name == "rule" and table is entries:
            query = query.where(
                exists().where(fired_rules.c.rule == escape_unstorable(value), fired_rules.c.seq == seq)
            )
        else:
            uses_index = name in indexed_filters or (name == "device" and table is fired_rules)
            column = table.c[name] if uses_index else get_unindexed_column(dialect, name)
            if isinstance(value, str | int):
                query = query.where(
                    column == (escape_unstorable(value) if isinstance(value, str) else clamp_integer(value))
                )
            else:
                query = query.where(column.in_([escape_unstorable(item) for item in value]))
    return query.correlate(None)


def clamp_integer(number: int) -> int:
    """Clamp `number` to the range that both databases can compare."""
    return max(-1, min(number, MAX_SEQ))


def _build_first_seq_query(timestamp: datetime | str) -> Any:
    """Return SQL for the first seq at or after `timestamp`, which is in UTC if it has no timezone.

    A misdated entry is treated as having the time of its clock correction.
    """
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    time = format_timestamp(timestamp.replace(tzinfo=timestamp.tzinfo or UTC))
    is_earlier = entries.c.time < time
    # `+ 0` and `|| ''` keep each subquery on the index that serves it.
    corrections = select(func.coalesce(func.max(entries.c.seq + 0), 0)).where(
        entries.c.kind == CLOCK_CORRECTION, entries.c.time.concat("") < time
    )
    is_uncorrected = entries.c.seq + 0 >= corrections.correlate(None).scalar_subquery()
    query = select(entries.c.seq + 1).where(is_earlier, is_uncorrected)
    query = query.order_by(entries.c.time.desc(), entries.c.seq.desc()).limit(1)
    return func.coalesce(query.correlate(None).scalar_subquery(), 0)
