"""The log's record of erased and lost evidence files.

An `erasure_request` is committed before its files are deleted, and an `erasure` for each file afterwards. So
no file is deleted without a record, and no file that still exists is recorded as erased.
"""

from dataclasses import dataclass, field

from governance.audit.log import Entry
from governance.audit.queries import LogReader


@dataclass(frozen=True)
class ErasureRecord:
    """The evidence files whose absence the log explains."""

    # The seq of the latest request or erasure, by SHA-256.
    erased: dict[str, int] = field(default_factory=dict)
    # The request that no erasure has followed yet, by SHA-256.
    pending: dict[str, Entry] = field(default_factory=dict)
    # The seq of the `evidence_loss` entry, by SHA-256.
    lost: dict[str, int] = field(default_factory=dict)

    def describe_absence(self, sha256: str) -> str | None:
        """Return "erased" or "lost" if the log explains the absence of the file `sha256`, otherwise None."""
        if sha256 in self.erased:
            return "erased"
        return "lost" if sha256 in self.lost else None


def load_erasure_record(reader: LogReader) -> ErasureRecord:
    """Collect the erasure requests, erasures and losses from `reader`."""
    record = ErasureRecord()
    for entry in reader.find(kind=("erasure_request", "erasure", "evidence_loss")):
        if entry["kind"] == "erasure_request":
            record.erased.update(dict.fromkeys(entry["files"], entry["seq"]))
            record.pending.update(dict.fromkeys(entry["files"], entry))
        elif entry["kind"] == "erasure":
            record.erased[entry["erased"]] = entry["seq"]
            record.pending.pop(entry["erased"], None)
        else:
            record.lost[entry["sha256"]] = entry["seq"]
    return record
