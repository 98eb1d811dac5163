"""Rendering of a report's contents to one file. Templates run in a sandbox and cannot fetch URLs."""

import re
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import BaseLoader, ChoiceLoader, DictLoader, FileSystemLoader, PrefixLoader, TemplateSyntaxError
from jinja2.sandbox import SandboxedEnvironment
from pydantic import BaseModel
from pydantic_core import to_json

from governance.audit.verify import Verification
from governance.errors import RefusedError
from governance.filesystem import get_packaged_directory
from governance.history.snapshot import Ledger
from governance.presentation.templating import create_environment
from governance.reports.builders.base import Contents
from governance.reports.template_context import TEMPLATE_FILTERS, TEMPLATE_HELPERS, build_variables
from governance.toml_files import read_text

# Takes the HTML, the attachments by file name and the creation time, and returns the PDF.
PdfRenderer = Callable[[str, Mapping[str, bytes], datetime], bytes]

# Prepended here, so that a user's template cannot omit the content security policy.
_HTML_PREAMBLE = (
    '<!doctype html>\n<meta charset="utf-8">\n<meta http-equiv="Content-Security-Policy" content="'
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; form-action 'none'\">\n"
)
_LOGO_MEDIA_TYPES = {"logo.svg": "image/svg+xml", "logo.png": "image/png", "logo.jpg": "image/jpeg"}
_MAX_LOGO_BYTES = 2_000_000
_BASE_MODEL_ATTRIBUTES = frozenset(dir(BaseModel))


class _Sandbox(SandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Every pydantic model inherits methods that read files and load pickles.
        is_inherited = isinstance(obj, BaseModel) and attr in _BASE_MODEL_ATTRIBUTES
        return not is_inherited and super().is_safe_attribute(obj, attr, value)


def render_report(
    contents: Contents,
    ledger: Ledger,
    verification: Verification,
    template_directory: Path | None,
    render_pdf: PdfRenderer | None,
) -> bytes:
    """Render `contents` and `ledger` as a PDF with `render_pdf`, or as HTML if that is None.

    `template_directory` holds the user's template overrides and logo. The checkpoint of `verification`
    is attached.
    """
    metadata = {"device": ledger.device, **dict(contents.subject), "missing": contents.missing}
    attachments = {
        "data.json": to_json(metadata | contents.data),
        "checkpoint.txt": verification.checkpoint.encode(),
    }
    download_urls = {}
    if not render_pdf:
        download_urls = {name: _encode_data_url(data, "text/plain") for name, data in attachments.items()}
    logo_url = _load_logo(template_directory) if template_directory else None
    variables = build_variables(contents, ledger, verification, download_urls, logo_url)
    html = _HTML_PREAMBLE + _render_html(f"{contents.subject.type}.html", variables, template_directory)
    return render_pdf(_prepare_for_pdf(html), attachments, ledger.now) if render_pdf else html.encode()


def _prepare_for_pdf(html: str) -> str:
    def convert_to_image(chart: re.Match[str]) -> str:
        return f'<img class="chart" src="{_encode_data_url(chart[0].encode(), "image/svg+xml")}">'

    # As an image, a chart bypasses WeasyPrint's slow HTML parser and style cascade.
    html = re.sub(r'(?s)<svg [^<>]*class="chart".*?</svg>', convert_to_image, html)
    # A trailing space on a full line makes WeasyPrint break that line after its first word.
    return re.sub(r"(?<!\s)\s+(?=</(?:p|td|li)>)", "", html)


def _render_html(template_name: str, variables: Mapping[str, Any], template_directory: Path | None) -> str:
    default_loader = FileSystemLoader(get_packaged_directory("templates") / "reports")
    overrides = {
        path.name: read_text(path)
        for pattern in ("*.html", "*.css")
        for path in (template_directory.glob(pattern) if template_directory else ())
    }
    loaders: Sequence[BaseLoader] = [
        DictLoader(overrides),
        PrefixLoader({"default": default_loader}),
        default_loader,
    ]
    environment = create_environment(ChoiceLoader(loaders), _Sandbox)
    # The newline after a tag separates two sentences.
    environment.trim_blocks = False
    environment.filters |= TEMPLATE_FILTERS
    # Imported macros can read globals, but not the render context.
    environment.globals |= {**TEMPLATE_HELPERS, **variables}
    try:
        return environment.get_template(template_name).render()
    except TemplateSyntaxError as error:
        raise RefusedError(f"line {error.lineno}: {error.message}", file=error.name) from None
    except Exception as error:
        if not overrides:
            raise
        raise RefusedError(
            f"the templates in {template_directory} failed: {type(error).__name__}: {error}"
        ) from None


def _load_logo(template_directory: Path) -> str | None:
    for name, media_type in _LOGO_MEDIA_TYPES.items():
        if (path := template_directory / name).is_file():
            if (size := path.stat().st_size) > _MAX_LOGO_BYTES:
                raise RefusedError(
                    f"has {size:,} bytes, which is larger than the limit of {_MAX_LOGO_BYTES:,} bytes",
                    file=name,
                )
            return _encode_data_url(path.read_bytes(), media_type)
    return None


def _encode_data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(data).decode()}"
