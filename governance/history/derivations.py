"""The derivation of releases, deployments and CAPA plans, shared by `DeviceHistory` and `Ledger`."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from governance.history.entries import CapaPlan, SignedActionEntry
from governance.history.records import CapaPlanRecord, DeploymentRecord
from governance.policy.state import Deployment, Release, State


def derive_releases(state: State, find_release_before: Callable[[int], Release | None]) -> Iterator[Release]:
    """Yield each release up to `state`, the latest first, as it was last recorded.

    `find_release_before` returns the release that was active just before a seq.
    """
    release = state.released
    while release:
        yield release
        release = find_release_before(release.seq)


def derive_deployments(records: Iterable[DeploymentRecord]) -> list[Deployment]:
    """Return the deployments in `records` (oldest first), ordered by seq.

    A version that was in use at registration, or went live on release, has no `deployment` entry and appears
    only in the state. A deployment that was recorded late appears only in its entry.
    """
    deployments: dict[int, Deployment] = {}
    originating_seqs = set()
    for record in records:
        originating_seqs.add(record.seq)
        if record.at and record.version:
            deployments[record.seq] = Deployment(seq=record.seq, version=record.version, time=record.at)
        elif (live := record.live_deployment) and (
            live.seq == record.seq or live.seq not in originating_seqs
        ):
            deployments[live.seq] = live
    return sorted(deployments.values(), key=attrgetter("seq"))


def derive_capa_plan(state: State, actions: Iterable[CapaPlanRecord | SignedActionEntry]) -> CapaPlan:
    """Return the first plan in `actions` (latest first), or one with only the CAPA deadline of `state`."""
    default_plan = CapaPlan(due=state.capa.due if state.capa else None)
    return next((action.plan for action in actions if action.plan), default_plan)
