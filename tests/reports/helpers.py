"""Helpers that parse rendered reports, and that write a dossier for the test device."""

import html
import json
import re
from base64 import b64decode

from pypdf import PdfReader

from governance.filesystem import get_packaged_directory

YEAR = "2026-01-01/2026-12-31"


class Text(str):
    """A string whose substring tests ignore whitespace, which PDF text extraction does not preserve."""

    def __contains__(self, phrase):
        return "".join(phrase.split()) in "".join(self.split())

    def has_in_order(self, *phrases):
        return re.search(
            ".*".join(re.escape("".join(phrase.split())) for phrase in phrases), "".join(self.split())
        )


def read_report_text(file, pages=slice(None)):
    if file.suffix == ".pdf":
        return Text(" ".join(page.extract_text() for page in PdfReader(file).pages[pages]))
    return Text(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", file.read_text())))


def read_report_data(file):
    if file.suffix == ".pdf":
        return json.loads(PdfReader(file).attachments["data.json"][0])
    return json.loads(b64decode(re.search(r'download="data.json" href="[^,]*,([^"]*)"', file.read_text())[1]))


def format_figure(figure, sign=""):
    """Format the stored `figure` as a report's table does."""
    text = f"{figure['value']:{sign}.3f} {figure['low']:.3f} to {figure['high']:.3f}"
    return text.replace("-", "−")


def write_dossier(directory, *changes):
    """Write the example dossier for `icu` to `directory`, applying the (old, new) text `changes`."""
    text = (get_packaged_directory("config") / "dossier.toml").read_text()
    for old, new in (('id = "icu-sepsis"', 'id = "icu"'), *changes):
        assert old in text, old
        text = text.replace(old, new)
    (path := directory / "dossier.toml").write_text(text)
    return path
