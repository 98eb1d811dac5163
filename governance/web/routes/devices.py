"""The pages of the device list, the work queue, a device and an iteration."""

from typing import Annotated, Any

from fastapi import Query, Request, Response

from governance.errors import RefusedError
from governance.history.registry import TIMELINE_KINDS
from governance.metrics.registry import DRIFT
from governance.policy.metric_names import add_scope
from governance.presentation.metric_selection import select_headline_figures
from governance.web.auth import UserWorkspace, create_router
from governance.web.rendering import ENTRY_ROW_FIELDS, render_page
from governance.web.trends import load_series, render_subgroup_plots
from governance.workspace import DeviceView, Workspace

router = create_router("read")

PAGE_SIZE = 20
MAX_CHART_COUNT = 12
MAX_CHART_POINTS = 36
MAX_SINGLE_CHART_POINTS = 120
MAX_POLICY_CHANGES = 50
_TIMELINE_FIELDS = (*ENTRY_ROW_FIELDS, "period")
_POLICY_CHANGE_FIELDS = ("time", "kind", "actor", "reason", "diff", "in_force", "replaces", "signature")


def render_device_page(
    request: Request,
    workspace: Workspace,
    view: DeviceView,
    template_name: str,
    status_code: int = 200,
    **variables: Any,
) -> Response:
    """Render `template_name` with `variables` as the response to `request`, with `status_code`.

    Add the state and policy of the device in `view`, and its status in `workspace`, to `variables`.
    """
    device_variables = {"status": workspace.status(view.device), "state": view.state, "policy": view.policy}
    return render_page(request, template_name, status_code, **device_variables | variables)


@router.get("/")
def list_devices(request: Request, workspace: UserWorkspace) -> Response:
    """Render the status and trend of every device."""
    statuses = workspace.fleet()
    trends = request.app.state.trend_cache.get_trends(workspace, [status.device for status in statuses])
    return render_page(request, "fleet", statuses=statuses, trends=trends)


@router.get("/queue")
def show_queue(request: Request, workspace: UserWorkspace) -> Response:
    """Render the pending actions of every device."""
    return render_page(request, "queue", statuses=[status for status in workspace.fleet() if status.waiting])


@router.get("/devices/{device}")
def show_overview(
    request: Request,
    workspace: UserWorkspace,
    device: str,
    before: int | None = None,
    signed_seq: Annotated[int | None, Query(alias="signed")] = None,
) -> Response:
    """Render `device` with its timeline below the seq `before`, and confirm the signature `signed_seq`."""
    view = workspace.views.load_device(device)
    rows = _list_timeline_rows(workspace, PAGE_SIZE + 1, device=device, kind=TIMELINE_KINDS, before=before)
    return render_device_page(
        request,
        workspace,
        view,
        "device",
        series_list=load_series(view, select_headline_figures(view.policy), MAX_CHART_POINTS),
        rows=rows[:PAGE_SIZE],
        next_page_seq=rows[PAGE_SIZE - 1]["seq"] if len(rows) > PAGE_SIZE else None,
        signed_entry=next((row for row in rows if row["seq"] == signed_seq and "signature" in row), None),
    )


@router.get("/devices/{device}/figures")
def show_figures(request: Request, workspace: UserWorkspace, device: str, figure: str = "") -> Response:
    """Render the chart of `figure`, or else of each figure that the rules of `device` use."""
    view = workspace.views.load_device(device)
    policy = view.policy
    rule_figures = [rule.comparison.figure for rule in policy.rules]
    default_figures = list(dict.fromkeys([*select_headline_figures(policy), *rule_figures]))
    metric_figures = [f"{scope}.{name}" for scope in ("field", "candidate") for name in policy.metrics]
    choices = list(dict.fromkeys([*default_figures, *metric_figures, *(f"drift.{name}" for name in DRIFT)]))
    if not figure:
        series_list = load_series(view, default_figures[:MAX_CHART_COUNT], MAX_CHART_POINTS)
    elif figure in choices:
        series_list = load_series(view, [figure], MAX_SINGLE_CHART_POINTS)
    else:
        raise RefusedError(f"{device} has no such figure", found=figure)
    return render_device_page(
        request,
        workspace,
        view,
        "figures",
        series_list=series_list,
        choices=choices,
        selected_figure=figure,
        omitted_count=len(default_figures[MAX_CHART_COUNT:]),
    )


@router.get("/devices/{device}/subgroups")
def show_subgroups(request: Request, workspace: UserWorkspace, device: str) -> Response:
    """Render the subgroup results of the latest labelled batch and the released version of `device`."""
    view = workspace.views.load_device(device)
    field_plots = []
    if batch_entry := view.find_latest_batch(starts_before=view.state.known_through):
        field_plots = render_subgroup_plots("field", batch_entry.figures, view.policy)
    golden_plots = []
    if released := view.find_released_version():
        golden_plots = render_subgroup_plots(
            "candidate", add_scope("candidate", released.figures), view.policy
        )
    return render_device_page(
        request,
        workspace,
        view,
        "subgroups",
        batch_entry=batch_entry,
        field_plots=field_plots,
        golden_plots=golden_plots,
    )


@router.get("/devices/{device}/drift")
def show_drift(request: Request, workspace: UserWorkspace, device: str) -> Response:
    """Render the drift of `device` over time, and by feature for its latest batch."""
    view = workspace.views.load_device(device)
    series_list = load_series(view, ["drift.score", "drift.missing", "drift.model_score"], MAX_CHART_POINTS)
    return render_device_page(
        request, workspace, view, "drift", series_list=series_list, batch_entry=view.find_latest_batch()
    )


@router.get("/devices/{device}/policy")
def show_policy(request: Request, workspace: UserWorkspace, device: str) -> Response:
    """Render the active policy of `device`, and its changes and approvals."""
    view = workspace.views.load_device(device)
    changes = list(
        workspace.audit.list(
            device=device,
            kind=("policy", "policy_approval"),
            newest_first=True,
            limit=MAX_POLICY_CHANGES,
            pick=_POLICY_CHANGE_FIELDS,
        )
    )
    return render_device_page(
        request,
        workspace,
        view,
        "policy",
        registration=view.registration,
        changes=changes,
        approved_seqs={change["signature"]["signed_seq"] for change in changes if "signature" in change},
    )


@router.get("/devices/{device}/iterations/{number}")
def show_iteration(request: Request, workspace: UserWorkspace, device: str, number: int) -> Response:
    """Render iteration `number` of `device`, with its latest labels and the later entries about it."""
    view = workspace.views.load_device(device)
    entry = view.get_iteration(number)
    latest_entry = view.get_latest_evaluation(entry)
    policy = view.get_policy(entry.policy)
    return render_device_page(
        request,
        workspace,
        view,
        "iteration",
        entry=entry,
        latest_entry=latest_entry,
        rows=_list_timeline_rows(workspace, PAGE_SIZE, device=device, iteration=number, after=entry.seq),
        policy=policy,
        released=view.find_predecessor(entry),
        golden_plots=render_subgroup_plots("candidate", entry.figures, policy),
        field_plots=render_subgroup_plots("field", latest_entry.figures, policy),
    )


def _list_timeline_rows(workspace: Workspace, limit: int, **filters: Any) -> list[dict[str, Any]]:
    return list(workspace.audit.list(limit=limit, newest_first=True, pick=_TIMELINE_FIELDS, **filters))
