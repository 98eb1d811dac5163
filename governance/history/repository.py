"""The repository of one device's history. Every query uses an index of the log."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import count, islice
from operator import attrgetter
from typing import TypedDict, Unpack

from governance.audit.log import Entry
from governance.audit.projection import Projection
from governance.audit.queries import Filters, LogReader
from governance.errors import NotFoundError, suggest_nearest
from governance.hashing import hash_values
from governance.periods import MICROSECOND, Period, format_timestamp
from governance.policy.outcomes import Decision
from governance.policy.state import Deployment, Release, State
lazy from governance.history.derivations import derive_capa_plan, derive_deployments, derive_releases
lazy from governance.history.entries import CapaPlan, Iteration, Registration, Version
lazy from governance.history.records import (
    BatchRecord,
    CapaPlanRecord,
    DeploymentRecord,
    FiguresRecord,
    KeyPath,
    Record,
    VersionRecord,
    list_key_paths,
)
lazy from governance.policy.metric_names import strip_scope
lazy from governance.policy.schema import Policy
lazy from governance.toml_files import parse_toml

# Most entries store a state, so one small page usually finds the latest.
_STATE_PAGE_SIZE = 4


class BatchFilters(TypedDict, total=False):
    """Conditions on a batch's period, as formatted timestamps, and on the `version` that scored it."""

    starts_before: str | None
    ends_after: str | None
    version: str | None


@lru_cache(maxsize=512)
def parse_policy(text: str) -> Policy:
    """Parse the `text` of a registered policy."""
    return parse_toml(text, Policy, "the registered policy")


def get_device_state(reader: LogReader, device: str) -> State:
    """Return the current state of `device` in `reader`. Raise `NotFoundError` if it is not registered."""
    if (state := reader.get_state(device)) is None:
        hint = suggest_nearest(device, reader.get_states()) or "; register its policy first"
        raise NotFoundError(f"there is no device {device!r}{hint}")
    return State.model_validate(state)


class DeviceHistory:
    """The history of `device`: all of it or, for replay, the entries with a seq below `before`.

    If `draft` is given, it replaces the active policy.
    """

    def __init__(
        self, reader: LogReader, device: str, before: int | None = None, draft: Policy | None = None
    ) -> None:
        self.reader = reader
        self.device = device
        self.before = before
        self.state = (
            get_device_state(reader, device) if before is None else next(self._iter_states(before=before))
        )
        self.registration = self.get_registration(self.state.policy)
        self.policy = draft or parse_policy(self.registration.text)
        self.is_draft = draft is not None
        self._policy_texts = {self.state.policy: self.registration.text}
        self._versions: dict[str, Version | None] = dict(self.registration.versions)

    # Entries

    def _find_entries(
        self,
        *,
        limit: int | None = None,
        newest_first: bool = False,
        pick: Projection | None = None,
        **filters: Unpack[Filters],
    ) -> list[Entry]:
        """Return up to `limit` of the device's stored entries that match `filters`."""
        filters = {"before": self.before, **filters, "device": self.device}
        return self.reader.find(limit=limit, newest_first=newest_first, pick=pick, **filters)

    def find_records[R: Record](
        self,
        record_type: type[R],
        *,
        limit: int | None = None,
        newest_first: bool = False,
        **filters: Unpack[Filters],
    ) -> list[R]:
        """Return up to `limit` of the device's entries that match `filters`, projected to `record_type`.

        The order is oldest first, unless `newest_first`.
        """
        key_paths = list_key_paths(record_type)
        entries = self._find_entries(limit=limit, newest_first=newest_first, pick=key_paths, **filters)
        return [record_type.model_validate(entry) for entry in entries]

    def find_last_record[R: Record](self, record_type: type[R], **filters: Unpack[Filters]) -> R | None:
        """Return the device's last entry that matches `filters`, projected to `record_type`, or None."""
        return next(iter(self.find_records(record_type, limit=1, newest_first=True, **filters)), None)

    def find_seqs(self, **filters: Unpack[Filters]) -> list[int]:
        """Return the seqs of the device's entries that match `filters`, in ascending order."""
        return [entry["seq"] for entry in self._find_entries(pick=[], **filters)]

    def has_entry(self, **filters: Unpack[Filters]) -> bool:
        """Return whether any of the device's entries matches `filters`."""
        return bool(self._find_entries(limit=1, pick=[], **filters))

    def get_registration(self, seq: int) -> Registration:
        """Return the `policy` entry at `seq`."""
        return Registration.model_validate(self.reader.get(seq))

    def get_policy(self, seq: int) -> Policy:
        """Return the policy registered at `seq`. A file is always parsed by the policy of its submission."""
        if seq not in self._policy_texts:
            self._policy_texts[seq] = self.get_registration(seq).text
        return parse_policy(self._policy_texts[seq])

    def get_iteration(self, number: int) -> Iteration:
        """Return iteration `number` as first evaluated. Raise `NotFoundError` if it does not exist."""
        for entry in self._find_entries(kind="iteration", iteration=number, limit=1):
            return Iteration.model_validate(entry)
        last_number = self.state.iterations - 1
        hint = f"the last is {last_number}" if last_number >= 0 else "it has none yet"
        raise NotFoundError(f"{self.device} has no iteration {number}; {hint}")

    def find_label_entries(self, number: int) -> list[Iteration]:
        """Return the `labels` entries of iteration `number`, oldest first."""
        return [
            Iteration.model_validate(entry) for entry in self._find_entries(kind="labels", iteration=number)
        ]

    def load_iteration(self, record: Record) -> Iteration:
        """Return the complete `iteration` or `labels` entry of which `record` is a projection."""
        return Iteration.model_validate(self.reader.get(record.seq))

    # States

    def get_state_at(self, timestamp: datetime) -> State | None:
        """Return the state at `timestamp`, or None if the device was not yet registered."""
        return next(self._iter_states(until=timestamp + MICROSECOND), None)

    def compute_state_token(self, log_size: int) -> str:
        """Hash the device's last entry that stores a state, among the first `log_size` entries of the log.

        Idempotency keys include the token, so it covers the stored JSON and not the parsed model.
        """
        return hash_values(self.device, *islice(self._iter_state_entries(before=log_size), 1))

    def _iter_states(self, *, until: datetime | None = None, before: int | None = None) -> Iterator[State]:
        entries = self._iter_state_entries(until=until, before=before)
        return (State.model_validate(entry["state"]) for entry in entries)

    def _iter_state_entries(
        self, *, until: datetime | None = None, before: int | None = None
    ) -> Iterator[Entry]:
        while page := self._find_entries(
            until=until, before=before, newest_first=True, limit=_STATE_PAGE_SIZE, pick=["time", "state"]
        ):
            yield from (entry for entry in page if "state" in entry)
            before = page[-1]["seq"]

    def get_capa_plan(self) -> CapaPlan:
        """Return the latest plan of the open CAPA."""
        assert self.state.capa
        updates = self.find_records(
            CapaPlanRecord, kind="capa_update", after=self.state.capa.seq, newest_first=True, limit=1
        )
        return derive_capa_plan(self.state, updates)

    # Versions

    def find_version(self, name: str) -> Version | None:
        """Return the version `name` or None, with its results on the current golden set if it has any."""
        if name not in self._versions:
            self._versions[name] = self._load_version(name)
        return self._versions[name]

    def _load_version(self, name: str) -> Version | None:
        # The first entry that has the name is the one that introduced the version.
        for entry in self._find_entries(version=name, limit=1):
            if entry["kind"] == "policy":
                return Registration.model_validate(entry).versions[name]
            return create_version(Iteration.model_validate(entry))
        return None

    def get_version(self, name: str) -> Version:
        """Return the version `name`. Raise `NotFoundError` if it does not exist."""
        if version := self.find_version(name):
            return version
        hint = f"; the released version is {self.state.released_version}" if self.state.released else ""
        raise NotFoundError(f"{self.device} has no version of that name{hint}", found=name)

    def find_candidate_figures(self, names: Collection[str], limit: int | None = None) -> list[FiguresRecord]:
        """Return the latest `limit` iterations that have a candidate, with only the figures in `names`."""
        entries = self._find_entries(
            decision=[*map(str, Decision)], newest_first=True, limit=limit, pick=_list_figure_paths(names)
        )
        return [FiguresRecord.model_validate(entry) for entry in entries]

    def is_cleared(self, version: Version, at: datetime | None = None) -> bool:
        """Return whether `version` was released, and not rejected or rolled back by `at` (default: now)."""
        records = [
            record
            for fingerprint in version.fingerprints
            for record in self.find_records(VersionRecord, fingerprint=fingerprint)
            if record.version == version.name
        ]
        is_cleared = False
        for record in sorted(records, key=attrgetter("seq")):
            if record.kind in ("policy", "acceptance") or (record.decision and record.decision.releases):
                is_cleared = True
            elif record.rejection:
                is_cleared &= at is not None and at < record.time
        return is_cleared

    def iter_releases(self) -> Iterator[Release]:
        """Yield each release, the latest first."""
        return derive_releases(self.state, self._find_release_before)

    def _find_release_before(self, seq: int) -> Release | None:
        return next((state.released for state in self._iter_states(before=seq)), None)

    # Deployments

    @cached_property
    def deployments(self) -> list[Deployment]:
        """The recorded deployments, in the order in which they went live."""
        records = self.find_records(DeploymentRecord, kind=("policy", "policy_approval", "deployment"))
        recorded_seqs = {record.seq for record in records if record.at}
        deployments = derive_deployments(records)
        recorded = [deployment for deployment in deployments if deployment.seq in recorded_seqs]
        implied = [deployment for deployment in deployments if deployment.seq not in recorded_seqs]
        # Iterations are not read, so implied deployments may be missing between those found.
        # Only the last one is known to have lasted until the next recorded deployment.
        return sorted([*recorded, *implied[-1:]], key=_get_deployment_sort_key)

    def get_deployment_at(self, timestamp: datetime) -> Deployment | None:
        """Return the deployment that was live at `timestamp`, or None."""
        deployments = list(self.deployments)
        # A version that went live on release has no `deployment` entry, and appears only in the state.
        if (state := self.get_state_at(timestamp)) and state.deployed:
            deployments.append(state.deployed)
        started = [
            deployment
            for deployment in deployments
            if deployment.time is None or deployment.time <= timestamp
        ]
        return max(started, key=_get_deployment_sort_key, default=None)

    # Batches

    def iter_batch_records[R: BatchRecord](
        self, record_type: type[R], *, expected_count: int = 1, **filters: Unpack[BatchFilters]
    ) -> Iterator[R]:
        """Yield the latest evaluation of each batch that matches `filters`, projected to `record_type`.

        The latest period comes first, and superseded batches are omitted. `expected_count` is the number of
        batches that the caller expects to consume, and sets the size of the first page.
        """
        entries = self._iter_batch_entries(list_key_paths(record_type), expected_count, **filters)
        return map(record_type.model_validate, entries)

    def iter_batch_records_before[R: BatchRecord](
        self,
        record_type: type[R],
        period: Period,
        iteration: int,
        *,
        expected_count: int = 1,
        **filters: Unpack[BatchFilters],
    ) -> Iterator[R]:
        """Yield the batches that match `filters` and precede the batch of `period` and `iteration`.

        See `iter_batch_records` for `record_type`, `expected_count` and the order.
        """
        entries = self._iter_batch_entries(
            list_key_paths(record_type), expected_count, ends_by=format_timestamp(period.end), **filters
        )
        records = map(record_type.model_validate, entries)
        return (
            record for record in records if (record.period.end, record.iteration) < (period.end, iteration)
        )

    def iter_batch_figures(self, names: Collection[str], expected_count: int = 1) -> Iterator[FiguresRecord]:
        """Yield each batch with only the figures in `names`; `expected_count` sizes the first page."""
        entries = self._iter_batch_entries(_list_figure_paths(names), expected_count)
        return map(FiguresRecord.model_validate, entries)

    def _iter_batch_entries(
        self,
        key_paths: Sequence[KeyPath],
        expected_count: int,
        ends_by: str | None = None,
        **filters: Unpack[BatchFilters],
    ) -> Iterator[Entry]:
        skipped_iterations = set(self.state.superseded)
        read_count = 0
        # A fixed upper bound keeps the pages consistent while the log grows.
        before = self.reader.size if self.before is None else self.before
        for exponent in count():
            limit = (expected_count + 1) << exponent
            page = self.reader.find_batches(
                self.device, before=before, limit=limit, pick=key_paths, ends_by=ends_by, **filters
            )
            for entry in page[read_count:]:
                if entry["iteration"] not in skipped_iterations:
                    skipped_iterations.add(entry["iteration"])
                    yield entry
            if (read_count := len(page)) < limit:
                return


def _list_figure_paths(names: Collection[str]) -> list[KeyPath]:
    paths = [path for path in list_key_paths(FiguresRecord) if path != ("figures",)]
    return [*paths, *(("figures", name) for name in names)]


def _get_deployment_sort_key(deployment: Deployment) -> tuple[str, int]:
    return format_timestamp(deployment.time) if deployment.time else "", deployment.seq


def create_version(entry: Iteration) -> Version:
    """Return the version that the candidate of `entry` introduces."""
    return Version(
        name=str(entry.version),
        threshold=entry.threshold,
        fingerprints=[str(entry.fingerprint)],
        figures=strip_scope("candidate", entry.figures),
        scores=entry.evidence.get("candidate"),
        golden=entry.golden_sha256,
        policy=entry.policy,
    )
