"""The reports' pages: listing, issuing and downloading."""

from typing import Annotated, Literal

from fastapi import Form, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from governance.history.entries import Subject
from governance.web.auth import ScratchDirectory, UserWorkspace, create_router
from governance.web.rendering import build_url, render_page
from governance.web.uploads import FormText
from governance.workspace import Workspace

router = create_router("read")

PAGE_SIZE = 20
_ROW_FIELDS = ("time", "device", "actor", "draft", *Subject.model_fields)


@router.get("/reports")
def list_reports(
    request: Request, workspace: UserWorkspace, device: str = "", before: int | None = None
) -> Response:
    """Render one page of the reports of `device` (default: all) with a seq below `before`."""
    rows = list(
        workspace.audit.list(
            kind="report",
            device=device or None,
            before=before,
            limit=PAGE_SIZE + 1,
            newest_first=True,
            pick=_ROW_FIELDS,
        )
    )
    approvals = workspace.audit.list(
        kind="report_approval",
        device=device or None,
        after=rows[-1]["seq"] if rows else None,
        pick=["signature"],
    )
    signatures = [approval["signature"] for approval in approvals]
    older_url = None
    if len(rows) > PAGE_SIZE:
        older_url = build_url("/reports", device=device, before=rows[PAGE_SIZE - 1]["seq"])
    return render_page(
        request,
        "reports",
        devices=workspace.views.get_device_names(),
        selected_device=device,
        rows=rows[:PAGE_SIZE],
        older_url=older_url,
        approvers_by_seq={signature["signed_seq"]: signature["full_name"] for signature in signatures},
        today=workspace.views.get_current_time().date(),
    )


@router.post("/reports")
async def issue_report(
    request: Request,
    workspace: UserWorkspace,
    directory: ScratchDirectory,
    kind: Annotated[Literal["decision", "psur", "pccp"], Form()],
    device: FormText,
    iteration: Annotated[int, Form()] = -1,
    start: FormText = "",
    end: FormText = "",
) -> Response:
    """Issue the `kind` report of `device`, for `iteration` or from `start` to `end`, and download it."""
    scope_arguments = {"decision": (iteration,), "psur": (f"{start}/{end}",), "pccp": ()}[kind]
    seq = await request.app.state.worker_pool.run_task(
        _issue_in_worker, workspace, kind, device, *scope_arguments, directory / f"{kind}.pdf"
    )
    return RedirectResponse(f"/reports/{seq}", 303)


@router.get("/reports/{seq}")
def download_report(workspace: UserWorkspace, seq: int) -> Response:
    """Return the file that entry `seq` issued, after verifying its hash."""
    report, path = workspace.views.get_report_file(seq)
    name_parts = (report.device, report.type, report.period or report.iteration)
    stem = "-".join(str(part) for part in name_parts if part is not None).replace("/", "-to-")
    return FileResponse(path, filename=f"{stem}.{report.evidence['report'].format}")


def _issue_in_worker(workspace: Workspace, kind: str, *arguments: object) -> int:
    return int(getattr(workspace.report, kind)(*arguments).seq)
