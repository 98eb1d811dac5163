"""The public Python API. Services are imported on first use, to keep start-up short."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from copy import copy
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Self

from governance.audit.log import Log
from governance.filesystem import FilePath
from governance.services.context import Principal, WorkspaceContext, find_home, get_storage_settings
lazy from governance.audit.bundle import BundleVerification
lazy from governance.audit.verify import Verification
lazy from governance.evidence.store import EvidenceStore, Source
lazy from governance.history.entries import (
    Comparison,
    DeploymentEntry,
    Iteration,
    Registration,
    SignedActionEntry,
)
lazy from governance.history.events import EventPayload
lazy from governance.policy.lifecycle import Gate
lazy from governance.services.accounts import Accounts
lazy from governance.services.audit import Audit, restore_workspace, verify_bundle_file
lazy from governance.services.authentication import (
    TooManyAttemptsError,
    authenticate_password,
    authenticate_token,
)
lazy from governance.services.compare import compare_candidates
lazy from governance.services.deployments import check_gate, record_deployment
lazy from governance.services.erasure import erase_evidence, record_loss
lazy from governance.services.evaluate import SuppliedFigures, evaluate_and_record
lazy from governance.services.labels import add_labels
lazy from governance.services.monitoring import Monitoring
lazy from governance.services.patient_erasure import PatientErasure, erase_patient
lazy from governance.services.policies import register_policy
lazy from governance.services.policy_draft import CONFIRMATION_MARKER, draft_policy, find_unconfirmed_rules
lazy from governance.services.replay import Backtest, Replay, backtest_policy, replay_device
lazy from governance.services.reports import Reports
lazy from governance.services.signed_actions.capa import OpenCapa, preview_capa
lazy from governance.services.signed_actions.registry import get_action, perform_action, preview_action
lazy from governance.services.signed_actions.reviews import Review, preview_review
lazy from governance.services.signed_actions.signing import Preview, Signer, Target
lazy from governance.services.simulate import SimulationResult, simulate_policy
lazy from governance.services.status import (
    FigurePoint,
    Standing,
    Status,
    get_figure_history,
    get_standing,
    get_status,
    list_devices,
)
lazy from governance.services.views import DeviceView, Views

# The interfaces import the types of arguments and results from here, and nothing from the services.
__all__ = [
    "CONFIRMATION_MARKER",
    "BundleVerification",
    "DeviceView",
    "FigurePoint",
    "Location",
    "Preview",
    "Principal",
    "Reports",
    "Review",
    "Signer",
    "SimulationResult",
    "Standing",
    "Status",
    "Target",
    "TooManyAttemptsError",
    "Verification",
    "Workspace",
    "get_action",
]


class Location(NamedTuple):
    """What another process needs to open a workspace. `database_url` may contain a password."""

    home: Path
    database_url: str | None
    key_file: Path


class Workspace:
    """The use cases of one workspace, run as one principal. Threads may share an instance."""

    def __init__(
        self,
        home: FilePath | None = None,
        *,
        database_url: str | None = None,
        log: Log | None = None,
        principal: Principal | None = None,
    ) -> None:
        """Open the existing workspace in `home` (default: GOVERNANCE_HOME), or wrap its open `log`.

        `database_url` overrides GOVERNANCE_DATABASE_URL. `principal` defaults to the operating-system user.
        """
        self._context = WorkspaceContext(home, database_url=database_url, log=log, principal=principal)

    @classmethod
    def create(
        cls,
        home: FilePath | None = None,
        *,
        database_url: str | None = None,
        sample: Source | None = None,
        task: str | None = None,
        threshold: float | None = None,
    ) -> Self:
        """Create a log, an inbox and a policy.toml in `home`. The log is at `database_url` if that is given.

        The policy is drafted from `sample`, or else is the starter for `task`. `threshold` sets its
        threshold.
        """
        directory = find_home(home)
        policy_text = draft_policy(sample, task, threshold)
        workspace = cls(directory, log=Log.create(directory, *get_storage_settings(database_url)))
        (directory / "inbox").mkdir(0o700, exist_ok=True)
        if not (directory / "policy.toml").exists():
            (directory / "policy.toml").write_text(policy_text, encoding="utf-8")
        return workspace

    @classmethod
    def open_location(cls, location: Location) -> Self:
        """Open the workspace at `location`, which `get_location` returned in another process."""
        return cls(location.home, log=Log.open(*location))

    @staticmethod
    def find_unconfirmed_rules(policy_text: str) -> list[str]:
        """Return the ids of the rules in `policy_text` whose drafted limits are not yet confirmed."""
        return find_unconfirmed_rules(policy_text)

    @staticmethod
    def draft_policy(
        sample: Source | None = None, task: str | None = None, threshold: float | None = None
    ) -> str:
        """Return the text of a policy: a draft from `sample` at `threshold`, or the starter for `task`."""
        return draft_policy(sample, task, threshold)

    @staticmethod
    def restore(
        backup: FilePath, home: FilePath | None = None, *, database_url: str | None = None
    ) -> tuple[Verification, str | None]:
        """Create `home` from the directory `backup`, with its log at `database_url` if that is given.

        Return its verification and any advice on the PostgreSQL role.
        """
        return restore_workspace(backup, home, database_url=database_url)

    @staticmethod
    def verify_bundle(
        bundle: FilePath, checkpoint: FilePath | None = None, *, public_key: str | None = None
    ) -> BundleVerification:
        """Verify the exported `bundle`, optionally against a trusted `checkpoint` and `public_key`."""
        return verify_bundle_file(bundle, checkpoint, public_key=public_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database connections."""
        self.log.close()

    def get_location(self) -> Location:
        """Return the argument with which `open_location` opens this workspace."""
        log = self.log
        url = None if log.dialect == "sqlite" else log.engine.url.render_as_string(hide_password=False)
        return Location(log.home, url, log.key_file)

    @property
    def home(self) -> Path:
        """The workspace directory."""
        return self._context.home

    @property
    def log(self) -> Log:
        """The audit log."""
        return self._context.log

    @property
    def store(self) -> EvidenceStore:
        """The evidence store."""
        return self._context.store

    @property
    def principal(self) -> Principal:
        """The identity and roles that this instance acts with."""
        return self._context.principal

    @property
    def actor(self) -> dict[str, Any]:
        """The principal as log entries record it."""
        return self.principal.actor

    @property
    def roles(self) -> frozenset[str] | None:
        """The principal's roles, or None for the operating-system user."""
        return self.principal.roles

    @property
    def permissions(self) -> frozenset[str]:
        """The principal's permissions, among read, submit, sign and manage."""
        return self._context.permissions

    @property
    def progress(self) -> Callable[[str], None]:
        """The callback that receives a description of each step of a long operation."""
        return self._context.progress

    @progress.setter
    def progress(self, callback: Callable[[str], None]) -> None:
        self._context.progress = callback

    @property
    def accounts(self) -> Accounts:
        """The account and token operations."""
        return Accounts(self._context)

    @property
    def audit(self) -> Audit:
        """The audit log operations."""
        return Audit(self._context)

    @property
    def report(self) -> Reports:
        """The report and dossier operations."""
        return Reports(self._context)

    @property
    def monitoring(self) -> Monitoring:
        """The queries and late-row corrections that the daemon uses."""
        return Monitoring(self._context)

    @property
    def views(self) -> Views:
        """The read-only queries of the command line and the console."""
        return Views(self._context)

    # Principals

    def login(self, name: str, password: str, purpose: str = "login") -> Self:
        """Check `password` and return this workspace as the account `name`. A failure logs `purpose`."""
        return self._with_context(authenticate_password(self._context, name, password, purpose))

    def with_token(self, secret: str, *, session: bool = False) -> Self:
        """Return this workspace as the owner of `secret`: an API token, or a console `session`."""
        return self._with_context(authenticate_token(self._context, secret, session=session))

    def with_principal(self, name: str, roles: frozenset[str], *, by_token: bool = False) -> Self:
        """Return this workspace as the account `name` with `roles`.

        The caller has authenticated it, with an API token if `by_token`.
        """
        return self._with_context(self._context.with_principal(name, roles, by_token=by_token))

    def with_submission(self, source: str, key: str) -> Self:
        """Return this workspace for one retryable submission from `source`, with the idempotency `key`."""
        return self._with_context(self._context.with_submission(source, key))

    def require_permission(self, permission: str) -> None:
        """Raise `NotAllowedError` unless the principal has `permission`: read, submit, sign or manage."""
        self._context.require_permission(permission)

    def _with_context(self, context: WorkspaceContext) -> Self:
        workspace = copy(self)
        workspace._context = context
        return workspace

    # Submissions

    def register(
        self,
        policy: FilePath,
        *,
        golden: Source | None = None,
        in_use: str | None = None,
        reason: str | None = None,
        scores: Mapping[str, Source] | None = None,
    ) -> Registration:
        """Register a device from the file `policy`, or change its policy or `golden` set.

        `in_use` names a version that is already deployed, whose scores are in `golden`. A change needs a
        `reason`, and a new golden set needs the `scores` of the reference and the released version.
        """
        return register_policy(
            self._context, policy, golden=golden, in_use=in_use, reason=reason, scores=scores
        )

    def evaluate(
        self,
        device: str,
        *,
        candidate: Source | None = None,
        version: str | None = None,
        threshold: float | None = None,
        training: Source | None = None,
        batch: Source | None = None,
        period: str | None = None,
        scored_by: str | None = None,
        figures: SuppliedFigures | None = None,
        correction: bool = False,
        retest: str | None = None,
    ) -> Iteration:
        """Evaluate a `candidate`, a `batch` or both for `device`, and record one iteration.

        `version`, `threshold` and `training` are the candidate's name, decision threshold and training cases.
        `period` (START/END) and `scored_by` are the batch's period and scoring version.

        A table is a path or a pandas or polars frame, and `figures` is a JSON file or a mapping. A duplicate
        submission returns the existing entry with `repeated` set, unless `retest` gives a reason to evaluate
        it again. With `correction`, `batch` supersedes the batches whose periods it overlaps.
        """
        return evaluate_and_record(
            self._context,
            device,
            candidate=candidate,
            version=version,
            threshold=threshold,
            training=training,
            batch=batch,
            period=period,
            scored_by=scored_by,
            figures=figures,
            correction=correction,
            retest=retest,
        )

    def labels(self, device: str, file: Source, iteration: int | None = None) -> list[Iteration]:
        """Match the outcomes in `file` to `device`'s batches, or only `iteration`'s; return an entry each."""
        return add_labels(self._context, device, file, iteration)

    def deployed(self, device: str, version: str, at: str | date | None = None) -> DeploymentEntry:
        """Record that the released `version` of `device` was deployed, now or at the earlier time `at`."""
        return record_deployment(self._context, device, version, at)

    def append_event(
        self, event: EventPayload, *, device: str | None = None, key: str | None = None
    ) -> dict[str, Any]:
        """Append `event`, which changes no state, to the log of `device`; `key` makes it idempotent."""
        return self._context.append_event(event, device=device, key=key)

    def record_refusals(self, request: str, device: str | None) -> AbstractContextManager[None]:
        """Return a context manager that logs a `RefusedError` of `request` for `device` and re-raises it."""
        return self._context.record_refusals(request, device)

    # Queries

    def gate(self, device: str, version: str) -> Gate:
        """Return whether `version` of `device` may be deployed now, with an explanation."""
        return check_gate(self._context, device, version)

    def status(self, device: str) -> Status:
        """Return the current status of `device`."""
        return get_status(self._context, device)

    def fleet(self) -> list[Status]:
        """Return the status of every device, the most urgent first."""
        return list_devices(self._context)

    def standing(self, device: str, at: str | date) -> Standing:
        """Return the released and the deployed version of `device` at time `at`, and who authorised them."""
        return get_standing(self._context, device, at)

    def figure_history(self, device: str, figure: str, limit: int | None = None) -> list[FigurePoint]:
        """Return the last `limit` values of `figure` for `device`, oldest first."""
        return get_figure_history(self._context, device, figure, limit)

    # Analyses

    def compare(
        self, device: str, candidates: Mapping[str, Source], thresholds: Mapping[str, float] | None = None
    ) -> Comparison:
        """Compare `candidates` at their `thresholds` with `device`'s released version, or with the first."""
        return compare_candidates(self._context, device, candidates, thresholds)

    def simulate(
        self,
        policy: FilePath,
        batch_size: int,
        *,
        drop: float = 0.10,
        metric: str | None = None,
        years: int = 200,
        golden: Source | None = None,
    ) -> SimulationResult:
        """Estimate how often `policy` alarms in `years` simulated years of `batch_size`-row batches.

        The rates are for no change and for a `drop` in `metric`. `golden` replaces the device's golden set.
        """
        return simulate_policy(
            self._context, policy, batch_size, drop=drop, metric=metric, years=years, golden=golden
        )

    def backtest(self, policy: FilePath) -> Backtest:
        """Return the past decisions and alarms that the draft `policy` would have changed."""
        return backtest_policy(self._context, policy)

    def replay(self, device: str) -> Replay:
        """Recompute every iteration of `device` from its evidence, and return the differences."""
        return replay_device(self._context, device)

    # Erasure

    def erase(self, sha256: str, reason: str) -> dict[str, Any]:
        """Delete the evidence file `sha256` (at least its first 12 digits) permanently; log `reason`."""
        return erase_evidence(self._context, sha256, reason)

    def erase_patient(
        self, patient_id: str, reason: str, *, device: str | None = None, dry_run: bool = False
    ) -> PatientErasure:
        """Erase every file that contains `patient_id`, and record `reason`.

        `device` limits the search to that device's files. With `dry_run`, only list the files.
        """
        return erase_patient(self._context, patient_id, reason, device=device, dry_run=dry_run)

    def record_loss(self, reason: str, sha256: str | None = None) -> list[dict[str, Any]]:
        """Log, with `reason`, that the evidence file `sha256` (default: each one) is missing or damaged."""
        return record_loss(self._context, reason, sha256)

    # Signed actions

    def preview_action(self, kind: str, device: str, target: Target | None = "") -> Preview:
        """Return what the action `kind` would sign for `device`. `target` is its version or report."""
        return preview_action(self._context, kind, device, target)

    def perform_action(
        self, kind: str, device: str, by: Signer, target: Target | None = "", /, **values: Any
    ) -> SignedActionEntry:
        """Sign the action `kind` on `target` of `device` with `values`, as `by`.

        It is refused if `device` has changed since its preview.
        """
        return perform_action(self._context, kind, device, by, target, **values)

    def review(self, device: str, version: str) -> Review:
        """Return the review of the held `version`, as a preview of `accept` and `decline` for `device`."""
        return preview_review(self._context, device, version)

    def open_capa(self, device: str) -> OpenCapa:
        """Return the open CAPA of `device`, as a preview of `update_capa` and `close_capa`."""
        return preview_capa(self._context, device)

    def accept(self, device: str, version: str, by: Signer) -> SignedActionEntry:
        """Re-evaluate the held `version` of `device` under the active policy; release it, signed as `by`."""
        return self.perform_action("acceptance", device, by, version)

    def decline(self, device: str, version: str, by: Signer) -> SignedActionEntry:
        """Reject the held `version` of `device`, signed as `by`."""
        return self.perform_action("decline", device, by, version)

    def close_conditions(self, device: str, version: str, by: Signer) -> SignedActionEntry:
        """Close the conditions of the conditional approval of `version` of `device`, signed as `by`."""
        return self.perform_action("conditions_closed", device, by, version)

    def roll_back(self, device: str, version: str, by: Signer) -> SignedActionEntry:
        """Release the earlier cleared `version` of `device` again and withdraw later ones, signed as `by`."""
        return self.perform_action("rollback", device, by, version)

    def approve_policy(self, device: str, by: Signer) -> SignedActionEntry:
        """Sign as `by` and activate the pending policy of `device`; if there is none, sign the active one."""
        return self.perform_action("policy_approval", device, by)

    def acknowledge(self, device: str, by: Signer) -> SignedActionEntry:
        """Acknowledge the open alarm of `device`, signed as `by`. Its CAPA stays open."""
        return self.perform_action("acknowledgement", device, by)

    def suspend(self, device: str, by: Signer) -> SignedActionEntry:
        """Suspend `device`, signed as `by`, so that no version passes the gate."""
        return self.perform_action("suspension", device, by)

    def resume(self, device: str, by: Signer) -> SignedActionEntry:
        """End the suspension of `device`, signed as `by`."""
        return self.perform_action("resumption", device, by)

    def update_capa(
        self,
        device: str,
        by: Signer,
        *,
        cause: str | None = None,
        action: str | None = None,
        owner: str | None = None,
        due: str | date | None = None,
        reportability: str | None = None,
        effectiveness: str | None = None,
    ) -> SignedActionEntry:
        """Set fields of the open CAPA of `device`, signed as `by`.

        For `cause`, `action`, `owner`, `due`, `reportability` and `effectiveness`, None keeps the value and
        an empty string clears it.
        """
        return self.perform_action(
            "capa_update",
            device,
            by,
            cause=cause,
            action=action,
            owner=owner,
            due=due,
            reportability=reportability,
            effectiveness=effectiveness,
        )

    def close_capa(self, device: str, by: Signer) -> SignedActionEntry:
        """Close the open CAPA of `device`, signed as `by`. This ends a release freeze."""
        return self.perform_action("capa_closure", device, by)
