"""Record-by-record parsing of delimited text, for files that polars cannot parse or diagnose."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO

_NUMBER_PATTERN = re.compile(r"\s*[-+]?[\d.,]*\d(?:[eE][-+]?\d+)?\s*")
_QUOTED_FIELD_PATTERN = re.compile(r'\s*"((?:[^"]|"")*)"\s*')


@dataclass
class QuoteError(Exception):
    """The quotes from `line_number` on do not follow RFC 4180."""

    line_number: int


def iterate_lines(data: bytes) -> Iterator[bytes]:
    """Yield each line of `data`, including its line feed."""
    return (line[0] for line in re.finditer(rb".*\n", data))


def parse_quoted_records(body: bytes, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the fields, split at `separator`, of each RFC 4180 record in `body`."""
    stream = BytesIO(body)
    reader = csv.reader(map(bytes.decode, stream), delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    while (offset := stream.tell()) < len(body):
        try:
            fields = next(reader)
        except csv.Error:
            fields, end_offset = _parse_long_record(body, offset, separator, line_number)
            stream.seek(end_offset)
        yield line_number, fields
        line_number += body.count(b"\n", offset, stream.tell())


def _parse_long_record(body: bytes, offset: int, separator: str, line_number: int) -> tuple[list[str], int]:
    """Return the fields and the end offset of the record at `offset`, or raise `QuoteError`.

    The csv module is faster, but rejects a field as long as some clinical notes. Its limit is process-wide,
    so a library must not raise it.
    """
    pattern = re.compile(rf' *+(?:"((?:[^"]++|"")*+)"|(?!")([^{separator}\n]*+))([{separator}\n])'.encode())
    fields = []
    while match := pattern.match(body, offset):
        quoted, unquoted, terminator = match.groups()
        fields.append((unquoted if quoted is None else quoted.replace(b'""', b'"')).decode())
        offset = match.end()
        if terminator == b"\n":
            return fields, offset
    raise QuoteError(line_number)


def parse_line_records(body: bytes, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each line of `body` and its fields, split at `separator`.

    Quotes are literal unless they enclose a field.
    """
    for line_number, line in enumerate(iterate_lines(body), 1):
        fields = line[:-1].decode().split(separator)
        yield line_number, [_unquote_field(field) for field in fields] if b'"' in line else fields


def _unquote_field(field: str) -> str:
    match = _QUOTED_FIELD_PATTERN.fullmatch(field)
    return match[1].replace('""', '"') if match else field


def convert_backslash_escapes(body: bytes) -> bytes:
    """Rewrite the escaped quotes of Spark and MySQL in `body` as the doubled quotes of RFC 4180."""
    return re.sub(rb'\\[\\"]', lambda match: b'""' if match[0] == b'\\"' else b"\\", body)


def has_rows_inside_quotes(fields: list[str], separator: str) -> bool:
    """Return whether unbalanced quotes appear to enclose `separator`-delimited rows in one of `fields`."""
    multiline_indices = [index for index, field in enumerate(fields) if "\n" in field]
    if not multiline_indices:
        return False
    numeric_indices = [index for index, field in enumerate(fields) if _NUMBER_PATTERN.fullmatch(field)]
    for index in multiline_indices:
        first_line, *rows, last_line = (line.split(separator) for line in fields[index].split("\n"))
        # The end of the first line and the start of the last line add up to one more row.
        if len(last_line) == index + 1:
            rows.append(last_line + first_line[1:])
        for row in rows:
            if len(row) == len(fields) and (
                not numeric_indices
                or any(_NUMBER_PATTERN.fullmatch(row[column]) for column in numeric_indices)
            ):
                return True
    return False
