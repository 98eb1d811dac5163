"""Parsing of categories, labels and subgroups into names that do not depend on the exporting program."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from governance.errors import RefusedError
from governance.evidence.limits import check_limit
from governance.ingest.metadata import MAX_CATEGORIES, MAX_TEXT_LENGTH
from governance.ingest.table import Table
from governance.metrics.dataset import Categories, Floats
from governance.policy.columns import MISSING_MARKERS, Cell

BOOLEAN_WORDS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
# PostgreSQL writes t and f. Initials count only where a flag is expected, since F is also a sex.
FLAGS = BOOLEAN_WORDS | {"1": "1", "t": "1", "y": "1", "0": "0", "f": "0", "n": "0"}


def format_category(value: object) -> str:
    """Return the canonical name of `value`, with whitespace, booleans and numbers normalized."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    if text.casefold() in ("true", "false"):
        return text.casefold()
    # The exponent needs its sign, since 2E3 may be a ward.
    if re.fullmatch(r"-?[0-9]([.,][0-9]+)?[eE][+-][0-9]{1,3}", text):
        text = repr(float(text.replace(",", ".")))
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+|,(?!\d{3}$)\d+)", text):
        return text.replace(",", ".").rstrip("0").removesuffix(".")
    return text


def normalize_label(value: object) -> str:
    """Return the case-folded name of the label `value`, with yes/no and true/false mapped to 1/0."""
    name = format_category(value).casefold()
    return BOOLEAN_WORDS.get(name, name)


def parse_categories(table: Table, column: pl.Series) -> Categories:
    """Encode `column` of `table` as categories. Names are sorted, so codes do not depend on row order."""
    if column.dtype.is_temporal():
        column = column.cast(pl.String)
    distinct_values = column.unique().drop_nulls().sort()
    check_limit(MAX_CATEGORIES, len(distinct_values), "different values", table.file.name, column.name)
    if column.dtype == pl.String and (distinct_values.str.len_chars() > MAX_TEXT_LENGTH).any():
        reject_long_text(table, column)
    missing_markers = {
        *MISSING_MARKERS,
        *(format_category(cell).casefold() for cell in table.columns.get_missing_markers(column.name)),
    }
    formatted_names = [format_category(value) for value in distinct_values]
    names = sorted({name for name in formatted_names if name.casefold() not in missing_markers})
    codes_by_name = {name: index for index, name in enumerate(names)}
    if not names:
        return Categories(np.full(len(column), -1, np.int32), ())
    filled_column = column.fill_null(distinct_values[0]) if column.has_nulls() else column
    if column.dtype == pl.String:
        value_indices = filled_column.cast(pl.Enum(distinct_values)).to_physical().to_numpy()
    else:
        value_indices = np.searchsorted(distinct_values.to_numpy(), filled_column.to_numpy())
    codes = np.array([codes_by_name.get(name, -1) for name in formatted_names], np.int32).take(value_indices)
    if column.has_nulls():
        codes[column.is_null().to_numpy()] = -1
    return Categories(codes, tuple(names))


def align_spelling(values: Categories, reference_names: Sequence[str]) -> Categories:
    """Respell categories of `values` that match `reference_names` except in letter case or flag notation.

    Distinctions within `reference_names`, such as the antigens K and k, are kept.
    """
    exact_names = set(reference_names)
    if exact_names.issuperset(values.names):
        return values
    is_flag = all(name.casefold() in FLAGS for name in reference_names) and len(exact_names) > 1
    synonyms = FLAGS if is_flag else BOOLEAN_WORDS

    def get_key(name: str) -> str:
        return synonyms.get(name.casefold(), name.casefold())

    names_by_key: dict[str, list[str]] = {}
    for name in reference_names:
        names_by_key.setdefault(get_key(name), []).append(name)
    matches = (names_by_key.get(get_key(name), ()) for name in values.names)
    renamed = [
        match[0] if len(match) == 1 else name for name, match in zip(values.names, matches, strict=True)
    ]
    codes = {name: code for code, name in enumerate(sorted(set(renamed)))}
    new_codes = np.array([*(codes[name] for name in renamed), -1], np.int32)
    return Categories(new_codes.take(values.codes), tuple(codes))


def reject_long_text(table: Table, column: pl.Series) -> None:
    """Raise `RefusedError` if a value in `column` of `table` is longer than `MAX_TEXT_LENGTH`."""
    cause = f"the value is longer than the limit of {MAX_TEXT_LENGTH} characters"
    table.reject_rows(column.str.len_chars() > MAX_TEXT_LENGTH, cause, column)


def parse_class_indices(table: Table, column: pl.Series, classes: Sequence[object], cause: str) -> Floats:
    """Return the index in `classes` of each value in `column` of `table`, or NaN if it is missing.

    Raise `RefusedError` with `cause` for any other value.
    """
    indices = {normalize_label(name): index for index, name in enumerate(classes)}
    return _encode_labels(table, column, parse_categories(table, column), indices, cause)


def parse_binary_labels(table: Table, column: pl.Series) -> tuple[Floats, list[str]]:
    """Return `column` of `table` as 0, 1 and NaN, and the labels that were treated as negative."""
    values = parse_categories(table, column)
    positives = _list_labels(table.columns.positive)
    negatives = _list_labels(table.columns.negative)
    if not positives:
        positives, negatives = ([name for name in FLAGS if FLAGS[name] == flag] for flag in "10")
        cause = "the label is not 1/0, yes/no or true/false; set `positive`, or list it in `missing`"
    else:
        cause = "the label is in neither `positive` nor `negative`; list it in one of them, or in `missing`"
        if not negatives:
            # Only one value is inferred, so that a code for "unknown" is not treated as negative.
            counts = np.bincount(values.codes + 1)[1:]
            non_positive_counts = [
                (count, name)
                for count, name in zip(counts, values.names, strict=True)
                if normalize_label(name) not in positives
            ]
            negatives = [normalize_label(max(non_positive_counts, default=(0, ""))[1])]
    if set(positives) & set(negatives):
        raise RefusedError("the policy's `positive` and `negative` have the same label", file=table.file.name)
    indices = dict.fromkeys(negatives, 0) | dict.fromkeys(positives, 1)
    return _encode_labels(table, column, values, indices, cause), negatives


def _list_labels(setting: Cell | list[Cell] | None) -> list[str]:
    if setting is None:
        return []
    return [normalize_label(value) for value in (setting if isinstance(setting, list) else [setting])]


def _encode_labels(
    table: Table, column: pl.Series, values: Categories, indices: Mapping[str, int], cause: str
) -> Floats:
    """Map each row's label through `indices`; refuse an unknown label with `cause`."""
    index_by_code = np.array([*(indices.get(normalize_label(name), -1) for name in values.names), np.nan])
    encoded: Floats = index_by_code.take(values.codes)
    if (index_by_code == -1).any():
        table.reject_rows(encoded == -1, cause, column)
    return encoded


def cut_into_bands(values: Floats, cut_points: Sequence[float]) -> Categories:
    """Bin `values` at `cut_points`, lower bound included: [50, 70] gives `<50`, `50-70` and `>=70`."""
    edges = [format_category(float(cut_point)) for cut_point in cut_points]
    names = (f"<{edges[0]}", *(f"{low}-{high}" for low, high in pairwise(edges)), f">={edges[-1]}")
    codes = np.where(np.isnan(values), -1, np.searchsorted(cut_points, values, side="right"))
    return Categories(codes.astype(np.int32), names)


def cross_categories(first: Categories, second: Categories) -> Categories:
    """Return the observed pairs of `first` and `second`, named like `F*>=70`; missing if either is."""
    width = len(second.names)
    non_null_mask = (first.codes >= 0) & (second.codes >= 0)
    pairs = np.where(non_null_mask, first.codes.astype(np.int64) * width + second.codes, -1)
    observed_pairs = np.flatnonzero(np.bincount(pairs[non_null_mask]))
    names = tuple(f"{first.names[pair // width]}*{second.names[pair % width]}" for pair in observed_pairs)
    return Categories(
        np.where(non_null_mask, np.searchsorted(observed_pairs, pairs), -1).astype(np.int32), names
    )
