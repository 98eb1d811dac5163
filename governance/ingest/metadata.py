"""Parse metadata, and limits on a table's dimensions."""

from governance.base_models import StoredModel

MAX_SHEET_CELLS = 50_000_000
MAX_ROWS = 50_000_000
MAX_COLUMNS = 20_000
MAX_CATEGORIES = 100_000
MAX_GROUPS = 1_000
MAX_TEXT_LENGTH = 256
MAX_HEADER_ROW = 200


class ParseMetadata(StoredModel):
    """The options detected while parsing a file. It is logged, so it contains no cell values."""

    format: str
    compression: str | None = None
    # The number of data files in a directory.
    parts: int | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    date_format: str | None = None
    rows: int = 0
    # Blank rows, horizontal rules, footers and repeated headers.
    blank_rows: int = 0
    has_unnamed_id: bool = False
