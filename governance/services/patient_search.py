"""Finding the files that contain one patient, in the evidence store and the rest of the workspace."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from governance.audit import files
from governance.evidence.store import is_stored_or_cached
from governance.history.records import EvidenceOriginRecord, stream_records
from governance.history.repository import DeviceHistory
from governance.ingest.id_search import read_id_columns, search_content
from governance.ingest.parsers.ids import normalize_id
from governance.policy.columns import Columns
from governance.services.context import WorkspaceContext

# A shorter id occurs by chance among a file's other values.
MIN_DISTINCTIVE_LENGTH = 5
# Submissions that the daemon has processed.
ARCHIVE_DIRECTORIES = ("refused", "accepted")


@dataclass
class SearchedFile:
    """A file and the result of searching it."""

    path: Path
    # The column names by which it may be read, each with its device.
    layouts: list[tuple[str, Columns]] = field(default_factory=list)
    # Only for a file in the evidence store.
    sha256: str | None = None
    roles: set[str] = field(default_factory=set)
    # The hashes of the batches or golden sets to whose cases it refers.
    parent_hashes: set[str] = field(default_factory=set)
    is_table: bool = False
    is_match: bool = False
    # Why it may contain the patient, although `is_match` is false.
    warning: str | None = None


class PatientSearch:
    """Searches for the value of the policy's `patient` column or, if it has none, of its `id` column."""

    def __init__(self, context: WorkspaceContext, patient_id: str, device: str | None) -> None:
        self._context = context
        self._patient_id = patient_id
        self._device = device
        self.is_distinctive = len(patient_id) >= MIN_DISTINCTIVE_LENGTH
        self._histories = {
            name: DeviceHistory(context.log, name)
            for name in ([device] if device else context.log.get_states())
        }
        self._drop_directories = _list_drop_directories(context.home)
        self._archive_directories = [context.home / name for name in ARCHIVE_DIRECTORIES]
        self._archive_directories.append(context.store.quarantine_directory)
        self._archive_directories += [directory / ".retained" for directory in self._drop_directories]
        self.matched_devices: set[str] = set()
        self._case_ids_by_device: dict[str, set[str]] = defaultdict(set)
        self._case_ids_by_hash: dict[str | None, set[str]] = defaultdict(set)
        self.files = [*self._list_evidence(), *self._list_other_files()]
        self._search_columns()
        case_ids = {case_id for matches in self._case_ids_by_device.values() for case_id in matches}
        self._distinctive_ids = {
            text for text in (patient_id, *case_ids) if len(text) >= MIN_DISTINCTIVE_LENGTH
        }
        for file in self.files:
            if not file.is_match:
                self._search_text(file)

    def is_named_in(self, text: str) -> bool:
        """Return whether `text` contains the patient id or one of its case ids."""
        return contains_id(text, self._distinctive_ids)

    def is_archived(self, path: Path) -> bool:
        """Return whether `path` is in a directory of processed or quarantined files."""
        return any(map(path.is_relative_to, self._archive_directories))

    def list_archived_paths(self, path: Path) -> list[Path]:
        """Return `path` and those of its parents that lie inside an archive directory, innermost first."""
        return [ancestor for ancestor in (path, *path.parents) if self.is_archived(ancestor.parent)]

    def _list_evidence(self) -> Iterator[SearchedFile]:
        store = self._context.store
        files_by_hash: dict[str, SearchedFile] = {}
        for entry in stream_records(self._context.log, EvidenceOriginRecord):
            for role, evidence in entry.evidence.items():
                sha256 = evidence.sha256
                file = files_by_hash.setdefault(sha256, SearchedFile(store.get_path(sha256), sha256=sha256))
                # A report contains no rows, so no policy describes its columns.
                if entry.kind != "report" and (history := self._histories.get(entry.device or "")):
                    policy = history.get_policy(entry.seq if entry.policy is None else entry.policy)
                    if (layout := (history.device, policy.columns)) not in file.layouts:
                        file.layouts.append(layout)
                    file.roles.add(role)
                    file.parent_hashes.update(filter(None, [_get_parent_hash(entry, role)]))
        for sha256 in sorted(store.list_hashes()):
            # A writer that was killed before its commit leaves a file that no entry names.
            orphan = SearchedFile(store.get_path(sha256), self._list_current_layouts(), sha256)
            if (file := files_by_hash.get(sha256, orphan)).layouts:
                yield file

    def _list_other_files(self) -> Iterator[SearchedFile]:
        home = self._context.home
        # Each is listed, because `rglob` does not enter one that is a symbolic link.
        roots = [home, home / "inbox", *self._archive_directories, *self._drop_directories]
        audit_filenames = (files.DATABASE_FILENAME, files.SIGNING_KEY_FILENAME)
        for path in sorted({path for root in roots for path in root.rglob("*")}):
            relative_path = path.relative_to(home).as_posix() if path.is_relative_to(home) else ""
            is_excluded = is_stored_or_cached(relative_path) or relative_path.startswith(audit_filenames)
            if path.is_file() and not path.is_symlink() and not is_excluded:
                device = _read_toml(path.with_name("submission.toml")).get("device")
                if self._device is None or device in (None, self._device):
                    yield SearchedFile(path, self._list_current_layouts(device))

    def _list_current_layouts(self, device: object = None) -> list[tuple[str, Columns]]:
        layouts = [(name, history.policy.columns) for name, history in self._histories.items()]
        return [layout for layout in layouts if layout[0] == device] or layouts

    def _search_columns(self) -> None:
        """Search the id columns. Labels and scores have no patient column, so go last, by case id."""
        deferred = []
        for file in self.files:
            self._context.progress(f"Searching {file.sha256[:12] if file.sha256 else 'the other files'}")
            for device, columns in file.layouts:
                if (frame := read_id_columns(file.path, columns)) is None:
                    continue
                file.is_table = True
                if (key := "patient" if columns.patient else "case") not in frame:
                    deferred.append((file, device, columns))
                elif len(rows := frame.filter(frame[key] == normalize_id(self._patient_id))):
                    file.is_match = True
                    self.matched_devices.update([device] if file.roles else [])
                    for case_id in rows.get_column("case", default=[]):
                        self._case_ids_by_device[device].add(case_id)
                        self._case_ids_by_hash[file.sha256].add(case_id)
        for file, device, columns in deferred:
            case_ids = self._case_ids_by_device[device]
            if not all(self._context.store.exists(sha256) for sha256 in file.parent_hashes):
                file.warning = (
                    "it has case ids only, and the file that links them to patients is erased or lost"
                )
            elif file.parent_hashes:  # Another batch may use the same case id for another patient.
                case_ids = set().union(*(self._case_ids_by_hash[sha256] for sha256 in file.parent_hashes))
            if case_ids and (frame := read_id_columns(file.path, columns)) is not None:
                file.is_match |= frame["case"].is_in(list(case_ids)).any()

    def _search_text(self, file: SearchedFile) -> None:
        is_archived = self.is_archived(file.path)
        if is_archived and any(self.is_named_in(path.name) for path in self.list_archived_paths(file.path)):
            file.is_match = True
            return
        query_ids = set() if file.is_table and not self.is_distinctive else {self._patient_id}
        if not file.is_table:
            query_ids |= self._distinctive_ids
        has_id = search_content(file.path, query_ids) if query_ids else False
        if has_id is None:
            file.warning = "it cannot be decoded, so it was not searched"
        elif has_id and (is_archived or (self.is_distinctive and not self._patient_id.isdecimal())):
            file.is_match = True
        elif has_id and (self.is_distinctive or file.path.suffix not in (".toml", ".json")):
            file.warning = "the id occurs in it, but not in an id column, so it may be another value"


def contains_id(text: str, query_ids: set[str]) -> bool:
    """Return whether `text` contains one of `query_ids` as a whole token, ignoring case."""
    alternatives = "|".join(map(re.escape, query_ids))
    pattern = rf"(?i)(?<![^\W_])(?<!\d\.)(?:{alternatives})(?![^\W_]|\.\d)"
    return bool(query_ids and re.search(pattern, text))


def _get_parent_hash(entry: EvidenceOriginRecord, role: str) -> str | None:
    if role == "labels":
        return entry.evidence["batch"].sha256
    if role.startswith("candidate") or (entry.kind == "policy" and role != "golden"):
        return entry.golden_file.sha256 if entry.golden_file else entry.golden_sha256
    return None


def _list_drop_directories(home: Path) -> list[Path]:
    devices = _read_toml(home / "daemon.toml").get("devices", {})
    paths = [settings.get("folder", {}).get("path") for settings in devices.values()]
    return [home / Path(path).expanduser() for path in paths if path]


def _read_toml(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if path.is_file():
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return {}
