"""Rows of an export that are not cases: totals and repeated headers."""

import re

import polars as pl

from governance.errors import RefusedError
from governance.ingest.readers.header import Row
from governance.policy.columns import normalize_column_name

# The labels of spreadsheets, pandas and SQL reports, in several European languages.
_TOTAL_WORD_PATTERN = (
    r"(?:(?:sub-?|grand ?)?total(?:s|e|t|en|es)?|totaal|sum|summe|summa|somme|suma|gesamt\w*|ergebnis"
    r"|average|avg|mean|median|count|overall|итого|всего|razem|celkem|yhteensä|toplam|合計|合计|总计)"
)
TOTAL_LABEL = rf"(?i)^(?:all|(?:.* )?{_TOTAL_WORD_PATTERN}:?|{_TOTAL_WORD_PATTERN}:? [^0-9].*)$"
# Matches every total label and every phrase, so that one pass finds the ids that need further checks.
LABEL_OR_PHRASE_PATTERN = rf"(?i)[\s:]|^(?:all|{_TOTAL_WORD_PATTERN})$"
# Totals are refused rather than skipped, because a file with one may also have unlabelled subtotals.
TOTAL_ROW_CAUSE = "the row is a total or subtotal, not a case; remove all such rows"


def is_total_word(text: str) -> bool:
    """Return whether `text` is a word that labels a total, such as `Sum`."""
    return bool(re.fullmatch(rf"(?i)\s*{_TOTAL_WORD_PATTERN}:?\s*", text))


def check_last_row_label(first_column: pl.Series, file_name: str, row: int) -> None:
    """Refuse the last `row` of `file_name` if `first_column` labels it as a total, even if it has an id.

    A label that also occurs in an earlier row is a category, such as a `Total` gastrectomy.
    """
    label = first_column[-1] or ""
    if is_total_word(label) and (first_column == label).sum() == 1:
        raise RefusedError(TOTAL_ROW_CAUSE, file=file_name, row=row, found=label)


def find_repeated_headers(
    cells: pl.DataFrame, row_numbers: pl.Series, header: Row, column_indices: dict[str, int], file_name: str
) -> list[int]:
    """Return the indices of the rows of `cells` that repeat `header`, as concatenated files do.

    `column_indices` maps each column to its index in `header`. A different header raises `RefusedError` with
    `file_name` and its number in `row_numbers`.
    """
    headings = {name: header[index] or "" for name, index in column_indices.items()}
    key_column = next((name for name, heading in headings.items() if heading.strip()), None)
    if key_column is None or cells[key_column].dtype != pl.String:
        return []
    indices = []
    normalized_headings = [normalize_column_name(heading) for heading in headings.values()]
    for index in (cells[key_column] == headings[key_column]).arg_true():
        values = [normalize_column_name(str(value or "")) for value in cells.row(index)]
        if values == normalized_headings:
            indices.append(index)
        elif len(set(values) & set(normalized_headings) - {""}) > 1:
            cause = "the row is a second header with other columns or another column order"
            raise RefusedError(cause, file=file_name, row=row_numbers[index])
    return indices
