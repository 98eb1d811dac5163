"""The JSON API, for pipelines. The docstrings are the OpenAPI descriptions; operation ids are public."""

from typing import Annotated, Any

from fastapi import Depends, File, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer

from governance.history.entries import DeploymentEntry, Iteration
from governance.policy.lifecycle import Gate
from governance.web.auth import UserWorkspace, create_router
from governance.web.errors import Problem
from governance.web.schemas import (
    DeploymentRequest,
    EntryQuery,
    GateResponse,
    IterationResponse,
    LabelsRequest,
    Submission,
)
from governance.web.uploads import rename_upload
from governance.workspace import FigurePoint, Status, Workspace

_ERROR_DESCRIPTIONS = {
    400: "The body cannot be parsed",
    401: "No token, or one that is unknown, expired or revoked",
    403: "The token's role does not allow this",
    404: "No such device, version, iteration or entry",
    410: "A required file has been erased",
    413: "The body is larger than the limit",
    415: "Files were not sent as multipart/form-data",
    422: "Refused input; nothing was decided",
}
_ROUTER_OPTIONS: dict[str, Any] = {
    "prefix": "/api",
    # Only for the schema: the route class verifies the token before dependencies run.
    "dependencies": [Depends(HTTPBearer(auto_error=False, description="From `governance token create`."))],
    "responses": {
        code: {"model": Problem, "description": text} for code, text in _ERROR_DESCRIPTIONS.items()
    },
}
read_router = create_router("read", "token", tags=["viewer"], **_ROUTER_OPTIONS)
write_router = create_router("submit", "token", tags=["submitter"], **_ROUTER_OPTIONS)
upload_router = create_router("submit", "token", accepts_uploads=True, tags=["submitter"], **_ROUTER_OPTIONS)

DeviceId = Annotated[str, Path(description="The device id, as in its policy.")]


def _build_gate_response(gate: Gate) -> GateResponse:
    return GateResponse(allowed=gate.allowed, **dict(gate))


@read_router.get("/devices", operation_id="list_devices")
def list_devices(workspace: UserWorkspace) -> list[Status]:
    """List the status of every device, the most urgent first."""
    return workspace.fleet()


@read_router.get("/devices/{device}", operation_id="device_status")
def get_device_status(workspace: UserWorkspace, device: DeviceId) -> Status:
    """Return the released and deployed versions, the alarm status and the pending actions of `device`."""
    return workspace.status(device)


@read_router.get("/devices/{device}/gate", operation_id="ask_the_gate")
def check_gate(
    workspace: UserWorkspace,
    device: DeviceId,
    version: Annotated[str, Query(description="The version name.")],
) -> GateResponse:
    """Return whether `version` may be deployed now. Deploy only if `allowed` is true."""
    return _build_gate_response(workspace.gate(device, version))


@read_router.get("/devices/{device}/figures", operation_id="figure_history")
def get_figure_history(
    workspace: UserWorkspace,
    device: DeviceId,
    name: Annotated[str, Query(description="A figure, such as field.sensitivity.")],
    limit: Annotated[
        int, Query(ge=1, le=1000, description="At most this many values, ending with the latest.")
    ] = 50,
) -> list[FigurePoint]:
    """Return the last `limit` values of the figure `name`, with their confidence intervals."""
    return workspace.figure_history(device, name, limit)


@read_router.get("/devices/{device}/iterations/{number}", operation_id="show_iteration")
def get_iteration(
    workspace: UserWorkspace,
    device: DeviceId,
    number: Annotated[int, Path(description="The iteration number, from 0.")],
) -> Iteration:
    """Return iteration `number` of `device`, as first evaluated."""
    return workspace.views.load_device(device).get_iteration(number)


@upload_router.post("/devices/{device}/iterations", operation_id="submit_iteration")
async def submit_iteration(
    request: Request, workspace: UserWorkspace, device: DeviceId, submission: Annotated[Submission, File()]
) -> IterationResponse:
    """Evaluate a `candidate`, a `batch` or both, and record the result. A retry returns the same entry.

    The status is 200 whatever was decided: deploy only if `gate.allowed` is true.
    """
    arguments = {
        name: rename_upload(value, name) if hasattr(value, "file") else value for name, value in submission
    }
    entry = await request.app.state.worker_pool.run_task(Workspace.evaluate, workspace, device, **arguments)
    gate = None
    if entry.version:
        gate = _build_gate_response(await run_in_threadpool(workspace.gate, device, entry.version))
    return IterationResponse(**dict(entry), gate=gate)


@upload_router.post("/devices/{device}/labels", operation_id="send_labels")
async def add_labels(
    request: Request, workspace: UserWorkspace, device: DeviceId, body: Annotated[LabelsRequest, File()]
) -> list[IterationResponse]:
    """Add late `labels` and re-evaluate their batches. Return one entry for each batch."""
    labels_path = rename_upload(body.labels, "labels")
    entries = await request.app.state.worker_pool.run_task(
        Workspace.labels, workspace, device, labels_path, body.iteration
    )
    return [IterationResponse(**dict(entry)) for entry in entries]


@write_router.post("/devices/{device}/deployments", operation_id="record_deployment")
def record_deployment(workspace: UserWorkspace, device: DeviceId, body: DeploymentRequest) -> DeploymentEntry:
    """Record that the released `version` of `device` was deployed."""
    return workspace.deployed(device, body.version, body.at)


@read_router.get("/audit", operation_id="list_entries")
def list_entries(workspace: UserWorkspace, query: Annotated[EntryQuery, Query()]) -> list[dict[str, Any]]:
    """List audit entries, oldest first. For the next page, pass the last `seq` as `after`."""
    return list(workspace.audit.list(**dict(query)))


@read_router.get("/audit/{seq}", operation_id="show_entry")
def get_entry(
    workspace: UserWorkspace, seq: Annotated[int, Path(description="The entry's sequence number.")]
) -> dict[str, Any]:
    """Return the complete audit entry `seq`."""
    return workspace.audit.show(seq)
