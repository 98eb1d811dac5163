"""Checks that two files format their ids alike, since otherwise an empty intersection is meaningless."""

from string import ascii_lowercase

import polars as pl

from governance.errors import RefusedError
from governance.ingest.parsers.ids import CANONICAL_UUID, Ids

SPREADSHEET_DIGITS = 15
# An id has the first kind that matches it, and is otherwise text.
KIND_PATTERNS = {
    "integers": r"^-?[0-9]+$",
    "fractions": r"^-?[0-9]*[.,][0-9]+$",
    "UUIDs": CANONICAL_UUID,
    "hashes": r"^[0-9a-f]{33,}$",
}


def find_id_kinds(ids: Ids) -> set[str]:
    """Return the keys of `KIND_PATTERNS` that match some of `ids`, plus "text" if any id matches none."""
    if ids.dtype == pl.Int64:
        return {"integers"}
    kinds = set()
    for kind, pattern in KIND_PATTERNS.items():
        if (matches := ids.str.contains(pattern)).any():
            kinds.add(kind)
            ids = ids.filter(~matches)
    return kinds | {"text"} if len(ids) else kinds


def check_id_kinds(ids: Ids, reference_ids: Ids, file_name: str, reference_name: str) -> None:
    """Refuse `ids` if none of them is of a kind that occurs in `reference_ids`.

    `file_name` and `reference_name` name their sources in the error.
    """
    kinds, reference_kinds = find_id_kinds(ids), find_id_kinds(reference_ids)
    if kinds.isdisjoint(reference_kinds):
        raise RefusedError(
            f"the ids are {' and '.join(sorted(kinds))}, but those of {reference_name} are "
            f"{' and '.join(sorted(reference_kinds))}, so none can match; export the same identifier",
            file=file_name,
            column=ids.name,
            found=str(ids[0]),
        )


def check_id_spelling(ids: Ids, reference_ids: Ids, file_name: str, reference_name: str) -> None:
    """Refuse `ids` if one is absent from `reference_ids` only because of its formatting or rounding.

    `file_name` and `reference_name` name their sources in the error.
    """
    if _is_rounded_copy(ids, reference_ids) or _is_rounded_copy(reference_ids, ids):
        raise RefusedError(
            f"these ids or those of {reference_name} were rounded to {SPREADSHEET_DIGITS} digits, as "
            "spreadsheets do; export the column as text, unchanged",
            file=file_name,
            column=ids.name,
        )
    if ids.dtype == reference_ids.dtype == pl.Int64:
        return
    strip_letters = pl.Int64 in (ids.dtype, reference_ids.dtype)
    ids, reference_ids = ids.cast(pl.String), reference_ids.cast(pl.String)
    # Where `ids` has both 7 and 007, they are two cases.
    unmatched_ids = ids.filter(~ids.is_in(reference_ids.implode()))
    unmatched_references = reference_ids.filter(~reference_ids.is_in(ids.implode()))
    if unmatched_ids.is_empty() or unmatched_references.is_empty():
        return
    keys = _fold_ids(unmatched_ids, strip_letters)
    reference_keys = _fold_ids(unmatched_references, strip_letters)
    # Separators are removed from one side at a time, because 1-23 and 12-3 are different ids.
    is_near_match = keys.is_in(pl.concat([reference_keys, _remove_separators(reference_keys)]).implode())
    is_near_match |= _remove_separators(keys).is_in(reference_keys.implode())
    if is_near_match.any():
        raise RefusedError(
            f"{is_near_match.sum():,} ids differ from those of {reference_name} only in leading zeros, "
            "letter case, punctuation or a prefix; export the column as text, unchanged",
            file=file_name,
            column=ids.name,
            found=unmatched_ids.filter(is_near_match)[0],
        )


def _fold_ids(ids: Ids, strip_letters: bool) -> Ids:
    """Return `ids` in lower case, without wrappers or leading zeros, and with `-` for all punctuation."""
    keys = ids.str.to_lowercase()
    if strip_letters:
        keys = keys.str.strip_chars_start(ascii_lowercase)
    if keys.str.contains(r"[^a-z0-9-]").any():
        keys = keys.str.replace(r"^[bnu]?'(.*)'$", "$1").str.replace_all(r"[\W_]+", "-")
    return keys.str.strip_chars("-").str.strip_chars_start("0")


def _remove_separators(keys: Ids) -> Ids:
    return keys.str.replace_all("-", "", literal=True)


def _is_rounded_copy(ids: Ids, exact_ids: Ids) -> bool:
    """Return whether all long integers in `ids` are round, and one is a rounded value of `exact_ids`."""
    long_ids = _select_long_integers(ids)
    if long_ids.is_empty() or long_ids.str.slice(SPREADSHEET_DIGITS).str.contains("[1-9]").any():
        return False
    exact_ids = _select_long_integers(exact_ids)
    exact_ids = exact_ids.filter(exact_ids.str.slice(SPREADSHEET_DIGITS).str.contains("[1-9]"))
    prefixes = long_ids.str.head(SPREADSHEET_DIGITS).cast(pl.Int64)
    exact_prefixes = exact_ids.str.head(SPREADSHEET_DIGITS).cast(pl.Int64)
    return prefixes.is_in(pl.concat([exact_prefixes, exact_prefixes + 1]).implode()).any()


def _select_long_integers(ids: Ids) -> Ids:
    if ids.dtype == pl.Int64:
        return ids.filter(ids >= 10**SPREADSHEET_DIGITS).cast(pl.String)
    return ids.filter(ids.str.contains(rf"^[1-9][0-9]{{{SPREADSHEET_DIGITS},}}$"))
