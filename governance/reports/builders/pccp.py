"""The contents of a predetermined change control plan (PCCP)."""

from collections.abc import Iterable, Iterator

from governance.history.entries import Iteration, Subject
from governance.history.snapshot import CapaRecord, Ledger
from governance.policy.metric_names import CANDIDATE_SCOPES, FigureName
from governance.policy.outcomes import Decision
from governance.reports.builders.base import Contents, summarize_iterations


def build_pccp(ledger: Ledger) -> Contents:
    """Return the contents of the PCCP, with every candidate in `ledger`."""
    plan = ledger.dossier.pccp
    candidates = [
        ledger.load_partial_iteration(event, _is_golden_set_figure)
        for event in ledger.events
        if event.decision
    ]
    capa_ids = dict.fromkeys(
        entry.capa for entry in candidates if entry.decision is Decision.REJECT and entry.capa
    )
    capas = [ledger.capas[capa_id] for capa_id in capa_ids]
    signed_actions = [
        action
        for action in ledger.acts
        if action.version or action.signature.signed_seq in ledger.registrations or action.capa in capa_ids
    ]
    context = {
        "plan": plan,
        "policy": ledger.policy,
        "attempts": candidates,
        "capas": capas,
        "acts": signed_actions,
    }
    data = {
        "plan": plan,
        "attempts": summarize_iterations(candidates),
        "capas": [capa.summarize() for capa in capas],
        "acts": signed_actions,
        "policies": [*ledger.registrations.values()],
    }
    return Contents(Subject(type="pccp"), context, data, list(_find_missing_items(ledger, candidates, capas)))


def _is_golden_set_figure(name: FigureName) -> bool:
    return name.scope in (*CANDIDATE_SCOPES, "golden") and name.column is None


def _find_missing_items(
    ledger: Ledger, candidates: Iterable[Iteration], capas: Iterable[CapaRecord]
) -> Iterator[str]:
    dossier = ledger.dossier
    yield from dossier.iter_missing_pccp_keys()
    hazard_ids = dict.fromkeys(rule.hazard for rule in ledger.policy.rules if rule.hazard)
    yield from (f"hazards.{hazard_id}" for hazard_id in hazard_ids if not dossier.hazards.get(hazard_id))
    released_versions = {release.version for release in ledger.releases}
    for version in dict.fromkeys(entry.version for entry in candidates if ledger.is_modification(entry)):
        if not (record := dossier.pccp.record_of(version)):
            yield f"pccp.records[{version}]"
        elif version in released_versions and not record.release:
            yield f"pccp.records[{version}].release"
    yield from (f"{capa.id}: cause" for capa in capas if not capa.plan.cause)
    if ledger.policy.mlcps.weights and not ledger.policy.mlcps.rationale:
        yield "the policy's mlcps.rationale"
