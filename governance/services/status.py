"""The status of each device, now or at an earlier time, and the history of its figures."""

from datetime import date, datetime
from typing import Any, get_args

from governance.audit.erasures import ErasureRecord, load_erasure_record
from governance.base_models import StoredModel
from governance.errors import RefusedError
from governance.metrics.results import Figure
from governance.periods import MICROSECOND, Period, Timestamp, parse_time
from governance.policy.guards import Guard, find_missing_guards
from governance.policy.metric_names import BATCH_SCOPES, parse_figure_name
from governance.policy.outcomes import Alarm, Decision
from governance.policy.pending_actions import PendingAction, PendingActionKind, list_pending_actions
from governance.policy.state import State
from governance.services.context import WorkspaceContext
lazy from governance.history.repository import DeviceHistory, get_device_state, parse_policy


class Status(StoredModel):
    """The current status of one device."""

    device: str
    name: str
    iterations: int
    reference: str | None
    released: str | None
    # The released version was re-evaluated, and rejected or declined.
    revoked: bool
    deployed: str | None
    held: list[str]
    last_decision: Decision | None
    # ALARM while an alarm is open, regardless of later batches; otherwise that of the latest batch.
    alarm: Alarm | None
    alarm_open: bool
    capa: str | None
    frozen: bool
    suspended: bool
    # The last days, in the policy's timezone, with any field data and with enough labels.
    data_through: date | None
    known_through: date | None
    waiting: list[PendingAction]
    # The golden set was erased or lost, so no file can be evaluated.
    evaluation_blocked: bool = False
    # What erased or lost evidence prevents, and any erasure that is incomplete.
    evidence_warnings: list[str] = []
    # The safeguards of the starter policy that the active policy lacks.
    missing_guards: list[Guard] = []


class Authority(StoredModel):
    """A released or deployed version, with the time, entry and actor that authorised it."""

    version: str
    since: Timestamp | None
    basis: str
    seq: int
    actor: dict[str, Any]


class Standing(StoredModel):
    """The released and the deployed version of a device at one time."""

    device: str
    at: Timestamp
    released: Authority | None
    deployed: Authority | None
    suspended: bool


def get_status(context: WorkspaceContext, device: str) -> Status:
    """Return the current status of `device`."""
    return _build_status(
        context, device, get_device_state(context.log, device), load_erasure_record(context.log)
    )


def list_devices(context: WorkspaceContext) -> list[Status]:
    """Return the status of every device, the most urgent first."""
    erasures = load_erasure_record(context.log)
    kinds_by_urgency = get_args(PendingActionKind)
    statuses = [
        _build_status(context, device, State.model_validate(state), erasures)
        for device, state in context.log.get_states().items()
    ]

    def get_urgency_key(status: Status) -> tuple[list[bool], bool, bool, str]:
        pending_kinds = {action.kind for action in status.waiting}
        return (
            [kind not in pending_kinds for kind in kinds_by_urgency],
            not status.evaluation_blocked,
            status.alarm is Alarm.CLEAR,
            status.device,
        )

    return sorted(statuses, key=get_urgency_key)


def _check_evidence(
    context: WorkspaceContext, device: str, erasures: ErasureRecord
) -> tuple[bool, list[str]]:
    """Return whether erased or lost evidence blocks the evaluation of `device`, and the warnings to show."""
    if not (erasures.erased or erasures.lost):
        return False, []
    history = DeviceHistory(context.log, device)
    warnings = []

    def describe_absence(sha256: str) -> str | None:
        return None if context.store.exists(sha256) else erasures.describe_absence(sha256)

    golden = history.registration.golden
    if golden_absence := golden and describe_absence(golden.file.sha256):
        warnings.append(
            f"Evaluation is blocked: the golden set was {golden_absence}. Register the policy with a new "
            "--golden, and --scores for the reference and the released version."
        )
    for name in filter(None, dict.fromkeys([history.state.reference, history.state.released_version])):
        version = history.find_version(name)
        if (
            not golden_absence
            and version
            and version.scores
            and (absence := describe_absence(version.scores.sha256))
        ):
            warnings.append(
                f"The scores of {name} were {absence}, so rules that need them are undetermined. "
                f"Export them to a different file, and register the policy with --scores {name}=FILE."
            )
    for sha256 in erasures.erased:
        if sha256 in erasures.pending or context.store.exists(sha256):
            warnings.append(
                f"An erasure is incomplete. Run: governance audit erase {sha256[:12]} --reason TEXT"
            )
    return bool(golden_absence), warnings


def _build_status(context: WorkspaceContext, device: str, state: State, erasures: ErasureRecord) -> Status:
    evaluation_blocked, evidence_warnings = _check_evidence(context, device, erasures)

    def get_last_day(end: datetime | None) -> date | None:
        return (end - MICROSECOND).astimezone(state.zone).date() if end else None

    return Status(
        device=device,
        name=state.name,
        iterations=state.iterations,
        reference=state.reference,
        released=state.released_version,
        revoked=bool(state.released and state.released.revoked),
        deployed=state.deployed.version if state.deployed else None,
        held=[held.version for held in state.held],
        last_decision=state.last_decision,
        alarm=Alarm.ALARM if state.alarm else state.last_alarm,
        alarm_open=state.alarm is not None,
        capa=state.capa.id if state.capa else None,
        frozen=state.frozen,
        suspended=state.suspended is not None,
        data_through=get_last_day(state.data_through),
        known_through=get_last_day(state.known_through),
        waiting=list_pending_actions(state, context.log.clock()),
        evaluation_blocked=evaluation_blocked,
        evidence_warnings=evidence_warnings,
        missing_guards=find_missing_guards(parse_policy(context.log.get(state.policy)["text"])),
    )


def get_standing(context: WorkspaceContext, device: str, at: str | date) -> Standing:
    """Return the released and the deployed version of `device` at time `at`, and who authorised them."""
    history = DeviceHistory(context.log, device)
    timestamp = parse_time(at, history.state.zone)
    state = history.get_state_at(timestamp)

    def create_authority(version: str, since: datetime | None, seq: int, basis: str) -> Authority:
        return Authority(
            version=version, since=since, basis=basis, seq=seq, actor=context.log.get(seq)["actor"]
        )

    release = state.released if state else None
    deployment = history.get_deployment_at(timestamp)
    deployment_basis = "recorded" if deployment and deployment.time else "in use"
    return Standing(
        device=device,
        at=timestamp,
        released=create_authority(release.version, release.time, release.seq, release.basis)
        if release
        else None,
        deployed=create_authority(deployment.version, deployment.time, deployment.seq, deployment_basis)
        if deployment
        else None,
        suspended=bool(state and state.suspended),
    )


class FigurePoint(Figure):
    """The value of a figure in one iteration."""

    seq: int
    iteration: int
    time: Timestamp
    version: str | None
    period: Period | None = None


def get_figure_history(
    context: WorkspaceContext, device: str, figure: str, limit: int | None = None
) -> list[FigurePoint]:
    """Return the last `limit` values of `figure` for `device`, oldest first.

    Batches are ordered by period and use their latest labels. Candidates are in submission order.
    """
    history = DeviceHistory(context.log, device)
    try:
        history.policy.get_metric(figure)
    except ValueError as error:
        raise RefusedError(str(error)) from None
    if is_batch_figure := parse_figure_name(figure).scope in BATCH_SCOPES:
        records = history.iter_batch_figures([figure], expected_count=limit or 500)
    else:
        records = iter(history.find_candidate_figures([figure], limit))
    points: list[FigurePoint] = []
    for record in records:
        if len(points) == limit:
            break
        if value := record.figures.get(figure):
            point = FigurePoint(
                **dict(value),
                seq=record.seq,
                iteration=record.iteration,
                time=record.time,
                version=record.scored_by if is_batch_figure else record.version,
                period=record.period if is_batch_figure else None,
            )
            points.append(point)
    return points[::-1]
