"""CSV and TSV. polars parses regular files; a record parser handles irregular ones and locates errors."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import polars as pl

from governance.errors import RefusedError
from governance.evidence.limits import check_limit
from governance.ingest.metadata import MAX_HEADER_ROW, MAX_ROWS, ParseMetadata
from governance.ingest.readers.base import Grid
from governance.ingest.readers.header import ColumnSelection
from governance.ingest.readers.non_case_rows import check_last_row_label, find_repeated_headers, is_total_word
from governance.ingest.readers.records import (
    QuoteError,
    convert_backslash_escapes,
    has_rows_inside_quotes,
    iterate_lines,
    parse_line_records,
    parse_quoted_records,
)

SEPARATORS = ",;\t|"
# The footers of sqlcmd, psql, SQL*Plus and mysql.
ROW_COUNT_FOOTER_PATTERN = r"\(?([0-9]{1,12}) (?:rows?|row\(s\))(?: affected| selected| in set \(.*)?[.)]"
# Horizontal rules and footers. The syntax is common to polars and the re module.
DECORATION_PATTERN = (
    rf"\s*(?:[+|:, ;\t]*-[-+|:, ;\t]*-[-+|:, ;\t]*|{ROW_COUNT_FOOTER_PATTERN}|Completion time: \S+)\s*"
)
UNCLOSED_QUOTE_CAUSE = (
    "a quoted value is not closed, or has text after its closing quote; the row may be truncated"
)
STRAY_QUOTE_CAUSE = (
    "a quote opens in this row and encloses lines that look like further rows; "
    "remove the stray quote, or export with every text value quoted"
)

# The selected columns, and each row's line number after the header: null for a line without a case.
ParsedBody = tuple[pl.DataFrame, pl.Series]


def read_delimited(data: bytes, file_name: str, selection: ColumnSelection) -> Grid:
    """Parse the columns in `selection` from `data`, the delimited text of `file_name`.

    `data` is UTF-8 with a line feed after every line.
    """
    first_lines = list(islice(iterate_lines(data), MAX_HEADER_ROW))
    separator, header, header_row = _find_header(first_lines, selection)
    if not selection.is_complete(header):
        _check_is_delimited(first_lines, file_name)
        if _has_row_names(first_lines[header_row:], separator, len(header)) and selection.id_column:
            header = ["", *header]
    column_indices = selection.locate_columns(header, file_name)
    body = data[sum(map(len, first_lines[:header_row])) :]
    del data
    if b"\xef" in body:  # Concatenated files keep their byte order marks.
        body = body.replace(b"\n\xef\xbb\xbf", b"\n")
    parser = _BodyParser(file_name, selection, separator, header, header_row, column_indices)
    cells, row_numbers = parser.parse_body(body)
    row_numbers += header_row
    if repeated_headers := find_repeated_headers(cells, row_numbers, header, column_indices, file_name):
        row_numbers.scatter(repeated_headers, None)
    metadata = ParseMetadata(
        format="tsv" if separator == "\t" else "csv",
        separator=separator,
        header_row=header_row,
        blank_rows=row_numbers.null_count(),
    )
    if row_numbers.has_nulls():
        cells = cells.filter(row_numbers.is_not_null())
        row_numbers = row_numbers.drop_nulls()
    if selection.is_submission and cells.height:
        _check_end_of_file(body, separator, file_name, row_numbers)
    return Grid(cells, row_numbers, metadata)


def _find_header(first_lines: list[bytes], selection: ColumnSelection) -> tuple[str, list[str], int]:
    """Return the separator, the header's fields and the number of its last line."""

    def split_line(index: int, separator: str) -> tuple[str, list[str], int]:
        """Parse the record that starts at line `index`; a heading may contain a line break.

        Every line is tried as a start, so an unbalanced quote cannot hide the header.
        """
        lines = (line[: 2**21].decode(errors="ignore") for line in first_lines[index:])
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            return separator, next(reader), index + reader.line_num
        except csv.Error:
            line = first_lines[index][: 2**21].decode(errors="ignore")
            return separator, line.replace('"', "").split(separator), index + 1

    def select_header(candidates: list[tuple[int, str]]) -> tuple[str, list[str], int]:
        return split_line(
            *candidates[selection.find_header_row(split_line(*candidate)[1] for candidate in candidates)[1]]
        )

    candidates = [
        (index, separator)
        for index, line in enumerate(first_lines)
        for separator in [candidate for candidate in SEPARATORS if candidate.encode() in line]
        or SEPARATORS[0]
    ]
    result = select_header(candidates)
    if selection.required and not selection.score_header(result[1]):
        # NumPy and R separate with spaces by default. Titles have spaces too, so this comes last.
        space_separated = select_header([(index, " ") for index in range(len(first_lines))])
        if selection.is_complete(space_separated[1]):
            result = space_separated
    separator, header, last_line = result
    if header and header[0].partition(" ")[0] == "#":  # numpy.savetxt writes its header as a comment.
        uncommented_header = header[1:] if separator == " " else [header[0][2:], *header[1:]]
        if separator == " " or selection.score_header(uncommented_header) > selection.score_header(header):
            header = uncommented_header
    return separator, header, last_line


def _check_is_delimited(first_lines: list[bytes], file_name: str) -> None:
    """Raise `RefusedError` if `first_lines`, which contain no header, are HTML, XML or JSON Lines."""
    lines = [(number, line.strip()) for number, line in enumerate(first_lines, 1) if line.strip()]
    row, first_line = lines[0]
    if first_line.startswith(b"<") and re.search(rb"(?i)<(\?xml|!doctype|html|table)", first_line):
        raise RefusedError("is HTML or XML, not a table; save it as xlsx or CSV", file=file_name)
    if any(re.fullmatch(rb'\{\s*".*\}', line) for _, line in lines):
        cause = "the line is a comment or title, which JSON Lines does not allow; remove it"
        raise RefusedError(cause, file=file_name, row=row, found=first_line[:80].decode(errors="replace"))


def _has_row_names(lines: list[bytes], separator: str, header_width: int) -> bool:
    """Return whether `lines` start with row names that have no heading, as R's write.table writes them."""
    line = next((line for line in lines if line.strip()), b"")
    with suppress(QuoteError):
        for _, fields in parse_quoted_records(line, separator):
            return _starts_with_row_name(line, fields, separator, header_width)
    return False


def _starts_with_row_name(text: bytes, fields: list[str], separator: str, header_width: int) -> bool:
    is_row_name = text.lstrip(b"\n").startswith(b'"') or (separator != "," and fields[0] == "1")
    return is_row_name and len(fields) == header_width + 1 and bool(fields[-1].strip())


def _check_end_of_file(body: bytes, separator: str, file_name: str, row_numbers: pl.Series) -> None:
    """Refuse a total in the last row, and a footer that counts more rows than the file has."""
    tail = body[-(2**16) :].decode(errors="ignore").split("\n")
    for line in reversed(tail):
        if (footer := re.fullmatch(ROW_COUNT_FOOTER_PATTERN, line.strip())) and int(footer[1]) > len(
            row_numbers
        ):
            cause = f"the footer counts {int(footer[1]):,} rows, but the file has {len(row_numbers):,}"
            raise RefusedError(cause, file=file_name)
        if line.strip(f'{separator} "') and not re.fullmatch(DECORATION_PATTERN, line):
            if is_total_word(label := line.partition(separator)[0].strip('" ')):
                first_field = pl.col("line").str.split(separator).list.first().str.strip_chars('" ')
                labels = pl.scan_lines(body).select(first_field).collect().to_series()
                check_last_row_label(labels.filter(labels == label), file_name, row_numbers[-1])
            return


@dataclass(frozen=True)
class _BodyParser:
    """Parses the lines after the header."""

    file_name: str
    selection: ColumnSelection
    separator: str
    header: list[str]
    header_row: int
    column_indices: dict[str, int]

    def parse_body(self, body: bytes) -> ParsedBody:
        """Parse `body` with the first quoting convention under which every row has the header's width."""
        line_count = pl.scan_lines(body).select(pl.len()).collect().item() if body else 0
        check_limit(MAX_ROWS, line_count, "rows", self.file_name)
        try:
            return self._parse_quoted(body)
        except RefusedError as error:
            if b'\\"' in body:
                with suppress(RefusedError):
                    return self._parse_quoted(convert_backslash_escapes(body))
            # Except in TSV, rows inside quotes could also be the lines of a multi-line value.
            is_ambiguous = error.cause == STRAY_QUOTE_CAUSE and self.separator != "\t"
            is_truncated = error.row == self.header_row + line_count
            if b'"' in body and not is_ambiguous and not is_truncated:
                with suppress(RefusedError):
                    return self._collect_records(body, parse_line_records(body, self.separator))
            if error.cause == STRAY_QUOTE_CAUSE and not self.selection.is_submission:
                return self._collect_records(body, parse_quoted_records(body, self.separator))
            raise

    def _parse_quoted(self, body: bytes) -> ParsedBody:
        return self._parse_regular(body) or self._collect_records(body, self._iterate_checked_records(body))

    def _iterate_checked_records(self, body: bytes) -> Iterable[tuple[int, list[str]]]:
        try:
            for line_number, fields in parse_quoted_records(body, self.separator):
                if "\n" in "".join(fields) and has_rows_inside_quotes(fields, self.separator):
                    raise RefusedError(
                        STRAY_QUOTE_CAUSE, file=self.file_name, row=self.header_row + line_number
                    )
                yield line_number, fields
        except QuoteError as error:
            raise RefusedError(
                UNCLOSED_QUOTE_CAUSE, file=self.file_name, row=self.header_row + error.line_number
            ) from None

    def _parse_regular(self, body: bytes) -> ParsedBody | None:
        """Parse `body` with polars. Return None unless each line is a complete row or can be skipped."""
        if not body:
            return None
        separator = self.separator
        column_indices = self.column_indices
        width = len(self.header)
        line = pl.col("line")
        escaped_separator = re.escape(separator).replace("\\ ", " ")
        is_skipped = line.str.contains(rf'^(?:(?:[\s{escaped_separator}]|"")*|{DECORATION_PATTERN})$')
        # polars pads short rows without an error, so the fields are counted here.
        field_pattern = rf'(?:"(?:[^"]|"")*"|[^"{escaped_separator}]*)'
        if b'"' in body:
            unquoted_line = line.str.replace_all('"[^"]*"', "")
            is_complete = line.str.contains(rf"^{field_pattern}(?:{escaped_separator}{field_pattern})*$")
        else:
            unquoted_line = line
            is_complete = pl.lit(True)
        is_complete &= unquoted_line.str.count_matches(separator, literal=True) == width - 1
        lines = pl.scan_lines(body).select(skipped=is_skipped, valid=is_skipped | is_complete).collect()
        if not lines["valid"].all():
            return None
        row_numbers = lines.select(
            pl.when(~pl.col("skipped")).then(pl.int_range(1, pl.len() + 1))
        ).to_series()
        # In comma-separated text, a number that polars parses is unambiguous. Parsing it now saves memory.
        numeric_indices = set(column_indices.values()) - {
            index for name, index in column_indices.items() if not self.selection.is_numeric(name)
        }
        for float_indices in (numeric_indices, set()) if separator == "," else (set(),):
            schema = {
                str(index): pl.Float64 if index in float_indices else pl.String for index in range(width)
            }
            with suppress(pl.exceptions.ComputeError):
                cells = (
                    pl.scan_csv(
                        body,
                        has_header=False,
                        separator=separator,
                        schema=schema,
                        null_values="NA",
                        truncate_ragged_lines=True,
                        missing_columns="insert",
                        extra_columns="ignore",
                    )
                    .select(pl.col(str(index)).alias(name) for name, index in column_indices.items())
                    .collect()
                )
                if cells.height == len(row_numbers):
                    return cells, row_numbers
        return None

    def _collect_records(self, body: bytes, records: Iterable[tuple[int, list[str]]]) -> ParsedBody:
        """Select the columns of `records`, allowing for trailing separators and R's row names."""
        header = self.header
        column_indices = self.column_indices
        named_width = max((index + 1 for index, heading in enumerate(header) if heading.strip()), default=0)
        schema = dict.fromkeys(column_indices, pl.String)
        is_decoration = re.compile(DECORATION_PATTERN).fullmatch
        chunks = []
        rows = []
        row_numbers: list[int | None] = []
        width = offset = 0
        for line_number, fields in records:
            text = "".join(fields)
            is_short_header = len(fields) != width and fields == header[not header[0] :]
            if not text.strip() or is_decoration(text) or is_short_header:
                row_numbers.append(None)
                rows.append([""] * len(column_indices))
                continue
            if not width:
                offset = int(_starts_with_row_name(body, fields, self.separator, len(header)))
                width = len(fields)
            expected_width = len(header) + offset
            # Require the first row's width, or a separator inside a value could silently shift cells.
            if (
                len(fields) != width
                or width < named_width + offset
                or "".join(fields[expected_width:]).strip()
            ):
                if named_width + offset <= width and len(fields) != width:
                    expected_width = width
                raise self._create_width_error(fields, expected_width, line_number)
            row_numbers.append(line_number)
            rows.append([fields[index + offset] for index in column_indices.values()])
            if len(rows) * len(column_indices) > 2**20:
                chunks.append(pl.DataFrame(rows, schema, orient="row"))
                rows = []
        chunks.append(pl.DataFrame(rows, schema, orient="row"))
        return pl.concat(chunks), pl.Series(row_numbers, dtype=pl.Int64)

    def _create_width_error(self, fields: list[str], expected_width: int, line_number: int) -> RefusedError:
        if fields[0].startswith(("#", "//", "--")):
            hint = "it looks like a comment, which is allowed only above the header"
        elif len(fields) > expected_width:
            hint = "a value may contain an unquoted separator"
        else:
            hint = "it may be truncated, or be a note or a total"
        cause = f"the row has {len(fields)} fields where {expected_width} are expected; {hint}"
        row = self.header_row + line_number
        return RefusedError(cause, file=self.file_name, row=row, found=self.separator.join(fields))
