"""The contents of a decision record."""

from governance.errors import NotFoundError
from governance.history.entries import Subject
from governance.history.snapshot import Ledger
from governance.reports.builders.base import Contents


def build_decision_record(ledger: Ledger, iteration: int) -> Contents:
    """Return the contents of the record of `iteration` in `ledger`."""
    entries = [
        ledger.load_iteration(event)
        for event in ledger.find_events("iteration", "labels")
        if event.iteration == iteration
    ]
    if not entries:
        iteration_count = ledger.state.iterations
        hint = f"the last is {iteration_count - 1}" if iteration_count else "it has none yet"
        raise NotFoundError(f"{ledger.device} has no iteration {iteration}; {hint}")
    original = entries[0]
    entry_seqs = [entry.seq for entry in entries]
    capas = [ledger.capas[capa_id] for capa_id in dict.fromkeys(entry.capa for entry in entries) if capa_id]
    capa_ids = {capa.id for capa in capas}
    signed_actions = [
        action
        for action in ledger.acts
        if action.signature.signed_seq in (original.policy, *entry_seqs)
        or action.iteration == iteration
        or action.capa in capa_ids
        or original.version in action.withdrawn
    ]
    is_pending_review = any(review.seq == original.seq for review in ledger.state.held)
    missing = [
        *ledger.dossier.select_empty_keys("manufacturer.name", "device.reference_standard"),
        *([f"the clinical review of {original.version}"] if is_pending_review else []),
        *(item for capa in capas for item in capa.missing),
    ]
    incidents = [
        incident for psur in ledger.dossier.psur for incident in psur.incidents if incident.capa in capa_ids
    ]
    context = {
        "entry": original,
        # The latest evaluation of the batch: late labels supersede its figures.
        "field": entries[-1],
        "judged": entries,
        "policy": ledger.policy_at(original.policy),
        "capas": capas,
        "incidents": incidents,
        "acts": signed_actions,
        "held": is_pending_review,
    }
    data = {"entries": [*entries, *signed_actions], "policy": ledger.registrations[original.policy].text}
    return Contents(Subject(type="decision", iteration=iteration), context, data, missing)
