"""The audit log's pages: listing, verification and export."""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Form, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse
from pydantic_core import to_json

from governance.audit.errors import IntegrityError
from governance.errors import RefusedError
from governance.web.auth import ScratchDirectory, UserWorkspace, create_router
from governance.web.errors import Problem, convert_to_problem
from governance.web.rendering import ENTRY_ROW_FIELDS, build_url, render_page
from governance.web.schemas import EntryFilters
from governance.web.uploads import FormText
from governance.web.worker_pool import WorkerPool
from governance.workspace import Verification, Workspace

router = create_router("read")

PAGE_SIZE = 50
# A short log is verified within this time. For a long one, the page shows that verification is running.
VERIFICATION_WAIT_SECONDS = 3


@dataclass
class VerificationState:
    """The last verification that this server ran. It covers no change after `started_at`."""

    started_at: datetime | None = None
    result: Verification | None = None
    problem: Problem | None = None
    running_task: asyncio.Task[None] | None = None

    async def run_verification(self, worker_pool: WorkerPool, workspace: Workspace) -> None:
        """Verify the log of `workspace` in `worker_pool`, then replace the previous outcome."""
        started_at = workspace.views.get_current_time()
        result = problem = None
        try:
            result = await worker_pool.run_task(_verify_in_worker, workspace)
        except Problem as error:
            problem = error
        finally:
            self.started_at = started_at
            self.result = result
            self.problem = problem
            self.running_task = None


@router.get("/audit")
def list_entries(
    request: Request, workspace: UserWorkspace, filters: Annotated[EntryFilters, Query()]
) -> Response:
    """Render one page of the entries that match `filters`, newest first."""
    query = dict(filters)
    rows = []
    devices = []
    last_verification = problem = None
    # An altered entry must not hide the verification result that locates it.
    try:
        devices = list(workspace.views.get_device_names())
        last_verification = workspace.views.find_last_verification()
        rows = list(
            workspace.audit.list(**query, limit=PAGE_SIZE + 1, newest_first=True, pick=ENTRY_ROW_FIELDS)
        )
    except (IntegrityError, RefusedError) as error:
        problem = convert_to_problem(error, workspace.home)
    older_url = newest_url = None
    if len(rows) > PAGE_SIZE:
        older_url = build_url("/audit", **query | {"before": rows[PAGE_SIZE - 1]["seq"]})
    if filters.before is not None:
        newest_url = build_url("/audit", **query | {"before": None})
    return render_page(
        request,
        "audit",
        problem.status if problem else 200,
        problem=problem,
        filters=filters,
        rows=rows[:PAGE_SIZE],
        older_url=older_url,
        newest_url=newest_url,
        devices=devices,
        log_size=workspace.views.get_log_size(),
        daemon_verification=last_verification,
    )


@router.get("/audit/{seq}")
def show_entry(request: Request, workspace: UserWorkspace, seq: int) -> Response:
    """Render the entry `seq`."""
    entry = workspace.audit.show(seq)
    entry_json = to_json(entry, indent=2).decode()
    return render_page(
        request, "entry", entry=entry, entry_json=entry_json, log_size=workspace.views.get_log_size()
    )


@router.post("/audit/verify")
async def verify_log(request: Request, workspace: UserWorkspace) -> Response:
    """Start a verification unless one is running, and wait briefly for its result."""
    state: VerificationState = request.app.state.verification
    if not state.running_task:
        state.running_task = asyncio.create_task(
            state.run_verification(request.app.state.worker_pool, workspace)
        )
    await asyncio.wait([state.running_task], timeout=VERIFICATION_WAIT_SECONDS)
    return RedirectResponse("/audit", 303)


@router.post("/audit/export")
async def export_log(
    request: Request,
    workspace: UserWorkspace,
    directory: ScratchDirectory,
    export_format: Annotated[Literal["bundle", "jsonl", "csv"], Form(alias="form")],
    device: FormText = "",
) -> Response:
    """Download the log, or only the entries of `device`, in `export_format`."""
    output_path = directory / f"audit-log.{'zip' if export_format == 'bundle' else export_format}"
    await request.app.state.worker_pool.run_task(
        _export_in_worker, workspace, output_path, export_format, device or None
    )
    return FileResponse(output_path, filename=output_path.name)


def _verify_in_worker(workspace: Workspace) -> Verification:
    return workspace.audit.verify()


def _export_in_worker(
    workspace: Workspace, output_path: Path, export_format: str, device: str | None
) -> None:
    workspace.audit.export(output_path, format=export_format, device=device)
