"""Export of the log. Each export is recorded as an entry, which is the last one in the file."""

import csv
import json
import re
from codecs import getwriter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from governance.audit.bundle import write_bundle
from governance.audit.log import Log
from governance.audit.schema import Entry, entries, get_value_at
from governance.audit.verify import verify_log
from governance.errors import RefusedError
from governance.filesystem import write_atomically

EXPORT_FORMATS = ("bundle", "jsonl", "csv")
_CSV_COLUMN_PATHS = {
    **{name: (name,) for name in ("seq", "time", "kind", "device")},
    "actor": ("actor", "name"),
    "authenticated": ("actor", "authenticated"),
    **{
        name: (name,)
        for name in ("iteration", "version", "scored_by", "decision", "alarm", "released", "fired")
    },
    "period_start": ("period", "start"),
    "period_end": ("period", "end"),
    **{name: (name,) for name in ("reason", "cause", "software")},
}


def export_log(
    log: Log, path: Path, export_format: str, device: str | None, actor: Mapping[str, Any]
) -> Entry:
    """Verify `log`, record an export by `actor`, and write it to `path` in `export_format`.

    If `device` is set, only its entries are written.
    """
    if export_format not in EXPORT_FORMATS:
        raise RefusedError(f"the format must be one of {', '.join(EXPORT_FORMATS)}", found=export_format)
    path = path.resolve()
    is_workspace_file = path.is_relative_to(log.home.resolve()) or path == log.key_file.resolve()
    if path.exists() and (is_workspace_file or not path.is_file()):
        raise RefusedError(
            "an export can overwrite only a regular file outside the workspace", file=str(path)
        )
    verify_log(log, evidence=False)
    with write_atomically(path) as file:
        with log.transaction() as tx:
            counts = {"entries": tx.count(device=device) + 1, "recoveries": tx.count(kind="recovery")}
            entry = tx.append(
                "export", {"form": export_format, "file": path.name, **counts}, actor=actor, device=device
            )
        if export_format == "bundle":
            write_bundle(log, tx.sign_checkpoint(), device, file)
        elif export_format == "jsonl":
            conditions = [] if device is None else [entries.c.device == device]
            for page in log.iter_bodies(tx.next_seq, *conditions):
                file.writelines(body + b"\n" for *_, body in page)
        else:
            _write_csv(log, tx.next_seq, device, file)
    return entry


def _write_csv(log: Log, size: int, device: str | None, file: BinaryIO) -> None:
    # Excel needs the byte-order mark to detect UTF-8.
    writer = csv.writer(getwriter("utf-8-sig")(file), quoting=csv.QUOTE_ALL)
    writer.writerow(_CSV_COLUMN_PATHS)
    for entry in log.stream(device=device, before=size, pick=_CSV_COLUMN_PATHS.values()):
        writer.writerow(_format_cell(get_value_at(entry, path)) for path in _CSV_COLUMN_PATHS.values())


def _format_cell(value: object) -> str:
    """Return `value` as text that no spreadsheet evaluates as a formula, even if it splits at `;` or tab."""
    if value is None:
        return ""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r'(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])', r"\1'", text)
