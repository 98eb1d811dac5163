"""A multipart/form-data parser that writes files to a chosen directory.

Starlette's parser spools to the system's temporary directory, which must not receive patient data, and it
silently drops a truncated last part.
"""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, UploadFile

MAX_FILE_COUNT = 8
MAX_FIELD_COUNT = 16
MAX_FIELD_BYTES = 2**20


async def parse_multipart(content_type: str, chunks: AsyncIterator[bytes], directory: Path) -> FormData:
    """Parse the body in `chunks`, with the boundary in `content_type`, and write its files to `directory`.

    The files are closed on return: open each one by its `file.name`.
    """
    if (boundary := parse_options_header(content_type)[1].get(b"boundary")) is None:
        raise HTTPException(400, "the Content-Type header has no multipart boundary")
    with ExitStack() as open_files:
        collector = _PartCollector(directory, open_files)
        try:
            parser = collector.create_parser(boundary)
            async for chunk in chunks:
                await run_in_threadpool(parser.write, chunk)
        except FormParserError:
            raise HTTPException(400, "the body is not valid multipart/form-data") from None
    if not collector.is_complete:
        raise HTTPException(400, "the upload is truncated before its closing boundary; retry the request")
    return FormData([*collector.fields, *collector.files])


class _PartCollector:
    """The parser's callbacks, which collect text fields in memory and files on disk."""

    def __init__(self, directory: Path, open_files: ExitStack) -> None:
        self.fields: list[tuple[str, str]] = []
        self.files: list[tuple[str, UploadFile]] = []
        self.is_complete = False
        self._directory = directory
        self._open_files = open_files
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._begin_part()

    def create_parser(self, boundary: bytes) -> MultipartParser:
        """Return a parser for `boundary` that passes its parts to this collector."""
        return MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_content,
                "on_part_data": self._write_content,
                "on_part_end": self._end_part,
                "on_end": self._end_body,
            },
        )

    def _begin_part(self) -> None:
        self._disposition: dict[bytes, bytes] = {}
        self._field_value = bytearray()
        self._file: Any = None

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = parse_options_header(bytes(self._header_value))[1]
        self._header_name.clear()
        self._header_value.clear()

    def _begin_content(self) -> None:
        if b"name" not in self._disposition:
            raise HTTPException(400, "a part has no `name` in its Content-Disposition header")
        if b"filename" in self._disposition:
            if len(self.files) == MAX_FILE_COUNT:
                raise HTTPException(400, f"too many files: expected at most {MAX_FILE_COUNT}")
            self._file = self._open_files.enter_context(
                NamedTemporaryFile(dir=self._directory, delete=False)  # noqa: SIM115  The stack closes it.
            )
        elif len(self.fields) == MAX_FIELD_COUNT:
            raise HTTPException(400, f"too many fields: expected at most {MAX_FIELD_COUNT}")

    def _write_content(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(data[start:end])
            return
        self._field_value.extend(data[start:end])
        if len(self._field_value) > MAX_FIELD_BYTES:
            raise HTTPException(400, f"a text field is larger than the limit of {MAX_FIELD_BYTES:,} bytes")

    def _end_part(self) -> None:
        name = _decode_text(self._disposition[b"name"])
        if self._file:
            self.files.append((name, UploadFile(self._file)))
        else:
            self.fields.append((name, _decode_text(self._field_value)))

    def _end_body(self) -> None:
        self.is_complete = True


def _decode_text(data: bytes | bytearray) -> str:
    """Decode `data` as Starlette decodes form fields: as UTF-8, or else as Latin-1."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")
