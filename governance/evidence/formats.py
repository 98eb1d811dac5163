"""Detection of a file's format from its content."""

import re
from pathlib import Path

HEAD_BYTES = 1024
# The first signature that matches decides.
SIGNATURES = {
    "tar": rb"(?s).{257}ustar(?:\x0000|  \0)",
    "parquet": rb"PAR1[\x15\x19]",
    "xlsx": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    # Parallel zstd starts with a skippable frame.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
    "xpt": rb"HEADER RECORD\*{7}LIB",
    "sav": rb"\$FL[23]@\(#\)",
    "dta": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
    "jsonl": rb'[\xef\xbb\xbf\xff\xfe\0\s]*\{[\0\s]*["}]',
}
COMPRESSED_FORMATS = ("gzip", "zstd")
STATISTICAL_FORMATS = ("sas7bdat", "xpt", "sav", "dta")


def detect_format(content: Path | bytes | memoryview) -> str:
    """Return the format of `content`, ignoring any file extension. `csv` stands for any delimited text."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            content = file.read(HEAD_BYTES)
    head = bytes(content[:HEAD_BYTES])
    return next((name for name, signature in SIGNATURES.items() if re.match(signature, head)), "csv")
