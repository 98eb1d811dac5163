"""Read-only queries for the command line and the console's pages."""

from collections.abc import Collection, Iterable
from datetime import datetime
from itertools import islice
from pathlib import Path

from governance.errors import NotFoundError
from governance.history.repository import DeviceHistory
from governance.periods import format_timestamp
from governance.services.context import WorkspaceContext
lazy from governance.history.entries import Iteration, Registration, Report, Version
lazy from governance.history.records import BatchRecord, FiguresRecord, Record, TimeRecord, find_last_record
lazy from governance.policy.schema import Policy
lazy from governance.services.audit import Audit
lazy from governance.services.signed_actions.registry import SIGNED_ACTIONS


class Views:
    """Queries about the workspace as a whole."""

    def __init__(self, context: WorkspaceContext) -> None:
        context.require_permission("read")
        self._context = context
        self._log = context.log

    def get_log_size(self) -> int:
        """Return the number of entries in the log."""
        return self._log.size

    def get_current_time(self) -> datetime:
        """Return the current time, from the clock that dates new entries."""
        return self._log.clock()

    def find_clock_problem(self) -> str | None:
        """Return a description of any inconsistency between the clock and the log's last entry."""
        return self._log.find_clock_problem()

    def get_database_advice(self) -> str | None:
        """Return the advice on database privileges that creating the log produced, if any."""
        return self._log.role_instructions

    def get_device_names(self) -> dict[str, str]:
        """Return the display name of each registered device, by device id."""
        return {device: state["name"] for device, state in self._log.get_states().items()}

    def find_last_verification(self) -> TimeRecord | None:
        """Return the last entry that records a successful verification of the log, or None."""
        return find_last_record(self._log, TimeRecord, kind="verification")

    def get_report_file(self, seq: int) -> tuple[Report, Path]:
        """Return the `report` entry at `seq` and the path of its stored file, after verifying its hash."""
        entry = Audit(self._context).show(seq)
        if entry["kind"] != "report":
            raise NotFoundError(f"entry {seq} is not a report: its kind is {entry['kind']!r}")
        report = Report.model_validate(entry)
        return report, self._context.store.open(report.evidence["report"]).path

    def get_action_kind(self, page: str) -> str:
        """Return the kind of the first registered signed action that uses the signature page `page`."""
        for kind, action in SIGNED_ACTIONS.items():
            if action.page == page:
                return kind
        raise NotFoundError("there is no such signature page", found=page)

    def load_device(self, device: str) -> DeviceView:
        """Return the queries about `device`. Raise `NotFoundError` if it is not registered."""
        return DeviceView(DeviceHistory(self._log, device))


class DeviceView:
    """Queries about one device, with its state and active policy as they were when it was loaded."""

    def __init__(self, history: DeviceHistory) -> None:
        self._history = history
        self.device = history.device
        self.state = history.state
        self.policy = history.policy
        self.registration = history.registration

    def get_policy(self, seq: int) -> Policy:
        """Return the policy registered at `seq`."""
        return self._history.get_policy(seq)

    def find_pending_registration(self) -> Registration | None:
        """Return the policy change that is pending approval, or None."""
        pending = self.state.pending_policy
        return self._history.get_registration(pending.seq) if pending else None

    def get_iteration(self, number: int) -> Iteration:
        """Return iteration `number` as first evaluated."""
        return self._history.get_iteration(number)

    def load_iterations(self, seqs: Iterable[int]) -> list[Iteration]:
        """Return the `iteration` or `labels` entries at `seqs`."""
        return [self._history.load_iteration(Record(seq=seq)) for seq in seqs]

    def get_latest_evaluation(self, entry: Iteration) -> Iteration:
        """Return the last re-evaluation of `entry` with late labels, or `entry` if there is none."""
        record = self._history.find_last_record(Record, kind="labels", iteration=entry.iteration)
        return self._history.load_iteration(record) if record else entry

    def find_latest_batch(self, starts_before: datetime | None = None) -> Iteration | None:
        """Return the batch with the latest period, among those that start before `starts_before`."""
        upper_bound = format_timestamp(starts_before) if starts_before else None
        records = self._history.iter_batch_records(BatchRecord, starts_before=upper_bound)
        return next(map(self._history.load_iteration, records), None)

    def find_released_version(self) -> Version | None:
        """Return the released version, or None."""
        return self._history.find_version(self.state.released.version) if self.state.released else None

    def find_predecessor(self, entry: Iteration) -> Version | None:
        """Return the version that the candidate of `entry` was compared with, as it was at that time."""
        if not (entry.decision and entry.predecessor):
            return None
        earlier_history = DeviceHistory(self._history.reader, self.device, before=entry.seq)
        return earlier_history.find_version(entry.predecessor)

    def list_batch_figures(self, names: Collection[str], limit: int) -> list[FiguresRecord]:
        """Return the latest `limit` batches, oldest first, with only the figures in `names`."""
        return list(islice(self._history.iter_batch_figures(names, limit), limit))[::-1]

    def list_candidate_figures(self, names: Collection[str], limit: int) -> list[FiguresRecord]:
        """Return the latest `limit` candidates, oldest first, with only the figures in `names`."""
        return self._history.find_candidate_figures(names, limit)[::-1]
