"""Projection of entries to selected key paths in the database, so that Python parses only those values."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import from_json
from sqlalchemy import text

from governance.audit.schema import Entry, entries, escape_unstorable

Projection = Iterable[str | tuple[str, ...]]
# Maps a key to the keys selected inside its value, or to None to select the entire value.
type Shape = dict[str, Shape | None]


class Projector:
    """The SQL columns that select the paths in `pick`, and their conversion back to an entry."""

    def __init__(self, pick: Projection, dialect: str) -> None:
        self.shape: Shape = {}
        paths = [(path,) if isinstance(path, str) else path for path in pick]
        for *parents, name in sorted(paths, key=len, reverse=True):
            shape: Any = self.shape
            for parent in parents:
                shape = shape.setdefault(escape_unstorable(parent), {})
            shape[escape_unstorable(name)] = None
        self.columns: list[Any]
        if dialect == "sqlite":
            self.paths = _list_sqlite_paths(self.shape, ())
            json_paths = ("$" + "".join(f'."{name}"' for name in path) for path in self.paths)
            self.columns = [entries.c.body.op("->")(json_path) for json_path in json_paths]
        else:
            parameters: dict[str, str] = {}
            self.paths = [()]
            self.columns = [
                text(f"{_build_postgres_projection('body::json', self.shape, parameters)}::text").bindparams(
                    **parameters
                )
            ]

    def build_entry(self, seq: int, values: Sequence[str | None]) -> Entry:
        """Return the entry `seq` from the JSON `values` of `columns`."""
        root: Entry = {}
        for path, value in zip(self.paths, values, strict=True):
            if value is not None:
                parent = root
                for name in ("", *path)[:-1]:
                    parent = parent.setdefault(name, {})
                parent[("", *path)[-1]] = from_json(value)
        return {"seq": seq, **_project(root.get("", {}), self.shape)}


def _project(value: Entry, shape: Shape) -> Entry:
    """Return the parts of `value` that `shape` selects. Paths that do not exist are omitted."""
    result = {}
    for name, nested_shape in shape.items():
        if nested_shape is None and name in value:
            result[name] = value[name]
        elif (
            nested_shape
            and isinstance(value.get(name), dict)
            and (nested_result := _project(value[name], nested_shape))
        ):
            result[name] = nested_result
    return result


def _list_sqlite_paths(shape: Shape | None, path: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return the leaf paths of `shape`, stopping at an object with a key that SQLite cannot quote."""
    if shape is None or not all(re.fullmatch(r'[^"\\\x00-\x1f]+', name) for name in shape):
        return [path]
    return [
        leaf_path
        for name, nested_shape in shape.items()
        for leaf_path in _list_sqlite_paths(nested_shape, (*path, name))
    ]


def _build_postgres_projection(source: str, shape: Shape | None, parameters: dict[str, str]) -> str:
    """Return SQL that projects `source` in one pass. A `#>` for each path would reparse the body."""
    if shape is None:
        return source
    alias = f"e{len(parameters)}"
    cases = {}
    for name, nested_shape in shape.items():
        parameters[parameter := f"name{len(parameters)}"] = name
        cases[f":{parameter}"] = _build_postgres_projection(f"{alias}.value", nested_shape, parameters)
    if not cases:
        return "NULL"
    if source.endswith(".value"):
        source = f"CASE json_typeof({source}) WHEN 'object' THEN {source} END"
    when_clauses = " ".join(f"WHEN {name} THEN {value}" for name, value in cases.items())
    return (
        f"(SELECT json_object_agg({alias}.key, CASE {alias}.key {when_clauses} END)"
        f" FROM json_each({source}) {alias} WHERE {alias}.key IN ({', '.join(cases)}))"
    )
