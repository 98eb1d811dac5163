"""The contents of a model comparison report."""

from governance.errors import NotFoundError
from governance.history.entries import Subject
from governance.history.snapshot import Ledger
from governance.reports.builders.base import Contents


def build_comparison_report(ledger: Ledger, seq: int | None) -> Contents:
    """Return the contents for the comparison in entry `seq` of `ledger`, or the latest if `seq` is None."""
    matches = [event for event in ledger.find_events("comparison") if seq in (None, event.seq)]
    if not matches:
        detail = "yet; run `governance compare` first" if seq is None else f"in entry {seq}"
        raise NotFoundError(f"{ledger.device} has no comparison {detail}")
    entry = ledger.load_comparison(matches[-1])
    context = {"entry": entry, "policy": ledger.policy_at(entry.policy), "acts": []}
    return Contents(Subject(type="comparison", comparison=entry.seq), context, {"entries": [entry]}, [])
