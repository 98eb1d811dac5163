"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from governance.cli.context import Context, open_workspace
from governance.cli.output import print_line, print_result, print_table, show_progress
from governance.cli.parameters import DeviceArgument, declare_argument, declare_option, parse_assignments
from governance.errors import RefusedError
lazy from governance.cli.formatters import format_figure
lazy from governance.evidence.sources import get_source_name
lazy from governance.presentation.metric_selection import select_terminal_metrics


def compare_candidates(
    context: Context,
    device: DeviceArgument,
    candidates: Annotated[list[str], declare_argument("NAME=FILE...", "Scores on the golden set.")],
    thresholds: Annotated[
        list[str] | None, declare_option("--threshold NAME=T", "If not the policy's. Repeatable.")
    ] = None,
    output_path: Annotated[
        Path | None, declare_option("--out FILE", "Also write a report, as PDF or HTML.")
    ] = None,
) -> None:
    """Compare candidates. This makes no decision, but is logged as a use of the golden set."""
    files_by_name = parse_assignments([_add_default_name(argument) for argument in candidates], "NAME=FILE")
    thresholds_by_name = _parse_thresholds(thresholds)
    workspace = open_workspace(context)
    with show_progress(workspace):
        entry = workspace.compare(device, files_by_name, thresholds_by_name)
        if output_path:
            workspace.report.comparison(device, output_path, entry.seq)

    def print_text() -> None:
        metrics = select_terminal_metrics(workspace.views.load_device(device).get_policy(entry.policy))
        rows = [
            [metric.title, *(format_figure(model.figures.get(metric.name)) for model in entry.models)]
            for metric in metrics
        ]
        print_table(["With 95% intervals", *(model.name for model in entry.models)], rows)
        print_line()
        other_models = entry.models[1:]
        rows = [
            [metric.title, *(format_figure(model.differences.get(metric.name)) for model in other_models)]
            for metric in metrics
        ]
        print_table([f"Minus {entry.baseline}", *(model.name for model in other_models)], rows)
        print_line(f"\nRecorded as entry {entry.seq}. Uses of the golden set: {entry.state.golden_uses}.")

    print_result(context, entry, print_text)


def _add_default_name(argument: str) -> str:
    """Return `argument` as NAME=FILE. An equals sign after a slash is part of a path or a URI."""
    if "=" in argument.partition("/")[0]:
        return argument
    return f"{Path(get_source_name(argument, 'candidate')).stem.replace('=', '-')}={argument}"


def _parse_thresholds(arguments: list[str] | None) -> dict[str, float]:
    thresholds = {}
    for name, value in parse_assignments(arguments, "--threshold NAME=T").items():
        try:
            thresholds[name] = float(value)
        except ValueError:
            raise RefusedError("--threshold must be a number, as in forest=0.12", found=value) from None
    return thresholds
