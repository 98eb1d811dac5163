"""Decoding of text formats to UTF-8."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE

from governance.errors import RefusedError
from governance.toml_files import decode_text

UNSUPPORTED_SIGNATURES = {
    rb"\xd0\xcf\x11\xe0": "is an old Excel file or has a password; save it as xlsx without one",
    rb"BZh\d1AY|\xfd7zXZ": "is compressed with bzip2 or xz; use gzip or zstd",
    rb"ARROW1|%PDF|SQLite format|HEADER RECORD\*|\x80[\2-\5]": (
        "is not CSV, TSV, Parquet, xlsx, JSON Lines, or a SAS, SPSS or Stata data set"
    ),
    rb"(?:\xef\xbb\xbf)?\s*\[\s*\{": "is a JSON array; write JSON Lines, with one object on each line",
}


def convert_to_utf8(
    data: bytes, file_name: str, policy_encoding: str | None = None, *, allow_mixed: bool = False
) -> tuple[bytes, str]:
    """Return `data` of `file_name` as UTF-8 with a line feed after every line, and its original encoding.

    `policy_encoding` applies to text that is not Unicode. `allow_mixed` accepts UTF-8 sequences in
    Windows-1252 text.
    """
    for signature, cause in UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data):
            raise RefusedError(cause, file=file_name)
    try:
        raw_data, data = data, decode_text(data, file_name, policy_encoding).encode()
    except RefusedError as error:
        raise RefusedError(f"{error.cause}; check `encoding` under [columns]", file=file_name) from None
    if raw_data.endswith(data):
        encoding = "utf-8"
    elif raw_data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = policy_encoding or "windows-1252"
    # These bytes are accented Latin letters and punctuation in UTF-8, and implausible in Windows-1252.
    is_default_code_page = encoding == "windows-1252" and not policy_encoding
    if is_default_code_page and not allow_mixed and re.search(rb"[\xc2-\xc5\xe2][\x80-\xbf]", raw_data):
        cause = "mixes UTF-8 with another encoding; save it as UTF-8, or set `encoding` under [columns]"
        raise RefusedError(cause, file=file_name)
    del raw_data
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.removesuffix(b"\x1a")
    if not data or data.isspace():
        raise RefusedError("is empty", file=file_name)
    if (nul_offset := data.find(b"\0")) >= 0:
        raise RefusedError(
            "contains a NUL byte, so it is corrupt or not text",
            file=file_name,
            row=data.count(b"\n", 0, nul_offset) + 1,
        )
    return data if data.endswith(b"\n") else data + b"\n", encoding
