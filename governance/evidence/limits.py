"""Limits on the size of an input file or directory."""

from governance.errors import RefusedError

MAX_BYTES = 16 * 2**30
# Text and workbooks are loaded into memory in full, unlike Parquet.
MAX_TEXT_BYTES = 2**30
MAX_DECOMPRESSED_BYTES = 2**30
MAX_PARTS = 10_000


def check_limit(limit: int, count: int, unit: str, file_name: str, column: str | None = None) -> None:
    """Raise `RefusedError` for `file_name` and `column` if `count`, measured in `unit`, exceeds `limit`."""
    if count > limit:
        raise RefusedError(f"has {count:,} {unit}, and the limit is {limit:,}", file=file_name, column=column)
