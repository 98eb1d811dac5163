"""Header detection, which matches the policy's column names instead of guessing the layout."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from governance.errors import RefusedError, suggest_nearest
from governance.evidence.limits import check_limit
from governance.ingest.metadata import MAX_COLUMNS, MAX_TEXT_LENGTH
from governance.policy.columns import normalize_column_name

Row = Sequence[str | None]
# A plausible heading contains a letter, is not a number, and contains no separator.
HEADING_PATTERN = r"(?![\d.,+-]+[eE][\d+-]+$)[^;\t|]*?[^\W\d_][^;\t|]*"
# The table's name for an id column that has no heading.
UNNAMED_ID = "(unnamed first column)"
# A duplicate of a selected column is read as `name + DUPLICATE_SUFFIX + index`, for comparison.
DUPLICATE_SUFFIX = "\x1f"


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read. If `required` is empty, every column is read."""

    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    numeric: Collection[str] = ()
    # If the header lacks this column, an unnamed first column is read as UNNAMED_ID.
    id_column: str | None = None
    # False for stored evidence, which must stay readable when a later release adds a check.
    is_submission: bool = True

    def is_numeric(self, name: str) -> bool:
        """Return whether the column `name`, or the column that it duplicates, is numeric."""
        return name.partition(DUPLICATE_SUFFIX)[0] in self.numeric

    @cached_property
    def _normalized_names(self) -> set[str]:
        return set(map(normalize_column_name, [*self.required, *self.optional]))

    def score_header(self, row: Row) -> int:
        """Return the number of selected names in `row`, or of plausible headings if none are required."""
        if not self.required:
            return len(
                {
                    cell
                    for cell in row
                    if cell and len(cell) <= MAX_TEXT_LENGTH and re.fullmatch(HEADING_PATTERN, cell)
                }
            )
        return len(
            self._normalized_names.intersection(
                normalize_column_name(cell) for cell in row[: MAX_COLUMNS + 1] if cell
            )
        )

    def find_header_row(self, rows: Iterable[Row]) -> tuple[int, int]:
        """Return the score and index of the first complete header in `rows`, else of the best-scoring row."""
        best_match = (0, 0)
        for index, row in enumerate(rows):
            if (score := self.score_header(row)) and self.is_complete(row):
                return score, index
            if score > best_match[0]:
                best_match = (score, index)
        return best_match

    def is_complete(self, row: Row, *, allow_unnamed_id: bool = False) -> bool:
        """Return whether `row` has every required name.

        With `allow_unnamed_id`, an unnamed index column counts as the id column.
        """
        names = {normalize_column_name(cell) for cell in row if cell}
        if allow_unnamed_id and self.id_column and self._find_unnamed_column(row) is not None:
            names.add(normalize_column_name(self.id_column))
        return bool(self.required) and set(map(normalize_column_name, self.required)) <= names

    def _find_unnamed_column(self, header: Row) -> int | None:
        if not self.score_header(header):
            return None
        other_headings = {normalize_column_name(cell) for cell in header if cell} - self._normalized_names
        if any(
            re.search(rf"\b(id|{re.escape(normalize_column_name(self.id_column or 'id'))})\b", name)
            for name in other_headings
        ):
            return None  # The id column was probably renamed.
        # pandas and readr generate these headings when they read an unnamed column.
        if (header[0] or "").strip() in ("", "Unnamed: 0", "...1"):
            return 0
        # pandas stores an unnamed index last in Parquet.
        return len(header) - 1 if header[-1] == "__index_level_0__" else None

    def locate_columns(self, header: Row, file_name: str) -> dict[str, int]:
        """Return the index in `header` of each selected column. Errors name `file_name`."""
        check_limit(MAX_COLUMNS, len(header), "columns", file_name)
        indices_by_name = defaultdict(list)
        for index, cell in enumerate(header):
            if cell and normalize_column_name(cell):
                indices_by_name[normalize_column_name(cell)].append(index)
        if not self.required:
            if self.score_header(header) <= len(indices_by_name) * 2 / 3:
                raise RefusedError(
                    "no header row was detected; expected a row of column names", file=file_name
                )
            return {
                str(header[indices[0]]).strip(): indices[0]
                for key, indices in indices_by_name.items()
                if key[0] not in "*^"
            }
        names = list(dict.fromkeys((*self.required, *self.optional)))
        missing_names = [
            name
            for name in dict.fromkeys(self.required)
            if normalize_column_name(name) not in indices_by_name
        ]
        column_indices = {}
        unnamed_index = self._find_unnamed_column(header) if self.id_column in missing_names else None
        if self.id_column and unnamed_index is not None:
            missing_names.remove(self.id_column)
            column_indices[UNNAMED_ID] = unnamed_index
        if missing_names:
            raise self._create_missing_column_error(missing_names, header, file_name)
        for name in names:
            for occurrence, index in enumerate(indices_by_name.get(normalize_column_name(name), ())):
                column_indices[f"{name}{DUPLICATE_SUFFIX}{index}" if occurrence else name] = index
        return column_indices

    def _create_missing_column_error(
        self, missing_names: list[str], header: Row, file_name: str
    ) -> RefusedError:
        cause = "the policy requires this column, but the file does not have it"
        if other_names := missing_names[1:]:
            cause += f" (nor {', '.join(map(repr, other_names[:5]))}{' and more' * (len(other_names) > 5)})"
        if not self.score_header(header):
            cause += "; no row names any of the policy's columns, so the header may be missing"
            cause += " or use a separator other than comma, semicolon, tab, `|` or space"
        # The presumed header may be a data row, so its cells go in `found`, which is not logged.
        unused_headings = [
            cell[:80] for cell in header if cell and normalize_column_name(cell) not in self._normalized_names
        ]
        similar_headings = [
            cell for cell in unused_headings[:500] if suggest_nearest(missing_names[0], [cell])
        ]
        if unused_headings and self.score_header(header):
            cause += "; is it among the unused headings?"
        return RefusedError(
            cause,
            file=file_name,
            column=missing_names[0],
            found=", ".join(similar_headings or unused_headings) or None,
        )
