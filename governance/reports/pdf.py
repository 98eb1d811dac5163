"""Conversion of HTML to PDF/A-3. This module has few imports, so that a worker process loads it quickly."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from datetime import datetime
from functools import cache
from importlib import import_module
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any

lazy from weasyprint import HTML, Attachment
lazy from weasyprint.css.targets import TargetCollector
lazy from weasyprint.text.fonts import FontConfiguration
lazy from weasyprint.urls import FatalURLFetchingError, URLFetcher

from governance.errors import GovernanceError, RefusedError

_PDF_VARIANT = "pdf/a-3u"
# WeasyPrint is not thread-safe.
_RENDER_LOCK = Lock()
# Each configuration is used for one report only, since a template may add its own fonts to it.
_PRELOADED_FONT_CONFIGS: list[Any] = []
_WARM_UP_HTML = """<body style='font-family: Inter, "DejaVu Sans", sans-serif'>a
<b style="font-weight: 600">b</b>
<code style='font-family: "DejaVu Sans Mono", monospace'>c</code><svg><text>d</text></svg>"""


def is_pdf(path: Path) -> bool:
    """Return whether a report written to `path` is a PDF rather than HTML."""
    return path.suffix.lower() not in (".html", ".htm")


@cache
def _import_weasyprint() -> None:
    try:
        # Without Pango, the import prints installation help to stdout, which would corrupt --json output.
        with redirect_stdout(sys.stderr):
            version = import_module("weasyprint").__version__
    except OSError as error:
        raise GovernanceError(
            "PDF output requires Pango: `apt install libpango-1.0-0 libpangoft2-1.0-0 "
            "libharfbuzz-subset0` or `brew install pango`. An output file that ends in .html does not "
            "require it."
        ) from error
    if version.startswith("71."):
        _patch_counter_collection()


def _patch_counter_collection() -> None:
    """Stop WeasyPrint 71 from resetting resolved page references, which repeats the page layout 8 times."""
    collect_missing_counters = TargetCollector.collect_missing_counters

    def collect_once(collector: Any, box: Any, token: str, *arguments: Any) -> None:
        if (box, token) not in collector.counters:
            collect_missing_counters(collector, box, token, *arguments)

    TargetCollector.collect_missing_counters = collect_once


def warm_up() -> None:
    """Import WeasyPrint and load the fonts, so that the first `render_pdf` in this process is faster."""
    _import_weasyprint()
    font_config = FontConfiguration()
    HTML(string=_WARM_UP_HTML).write_pdf(pdf_variant=_PDF_VARIANT, font_config=font_config)
    _PRELOADED_FONT_CONFIGS.append(font_config)


def render_pdf(html: str, attachments: Mapping[str, bytes], creation_time: datetime) -> bytes:
    """Convert `html` to a PDF that embeds `attachments`, keyed by file name and dated `creation_time`."""
    with _RENDER_LOCK:
        _import_weasyprint()
        metadata = {"created": creation_time, "modified": creation_time, "relationship": "Data"}
        files = [
            Attachment(file_obj=BytesIO(data), name=name, description=name, **metadata)
            for name, data in attachments.items()
        ]
        fetcher = URLFetcher(allowed_protocols={"data"}, fail_on_errors=True)
        try:
            # With a `base_url`, the fetcher rejects a relative URL. Without one, it is silently ignored.
            document = HTML(string=html, url_fetcher=fetcher, base_url="file:///")
            font_config = _PRELOADED_FONT_CONFIGS.pop() if _PRELOADED_FONT_CONFIGS else None
            return bytes(
                document.write_pdf(pdf_variant=_PDF_VARIANT, attachments=files, font_config=font_config)
            )
        except FatalURLFetchingError as error:
            raise RefusedError(f"a report template cannot fetch URLs; use a data: URL. {error}") from None
