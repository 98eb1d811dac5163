"""JSON, line, table and progress output."""

import json
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from typing import Any

import typer
lazy from pydantic_core import to_jsonable_python
lazy from rich.console import Console
lazy from rich.text import Text

lazy from governance.cli.context import Context
lazy from governance.workspace import Workspace

_COLOURS_BY_OUTCOME = {
    "APPROVE": "green",
    "CLEAR": "green",
    "CONDITIONAL APPROVAL": "cyan",
    "CLINICAL REVIEW": "yellow",
    "UNDETERMINED": "yellow",
    "REJECT": "red",
    "ALARM": "red",
}
# Control and bidirectional characters: user-supplied text must not move the cursor or reorder a line.
_ESCAPES_BY_CODE_POINT = {
    code: f"\\u{code:04x}"
    for code in (*range(9), *range(11, 32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
}


def escape_control_characters(value: object) -> str:
    """Return `str(value)` with control characters, except tab and newline, as escape sequences."""
    return str(value).translate(_ESCAPES_BY_CODE_POINT)


def print_line(text: str = "", *, outcome: str | None = None, bold: bool = False) -> None:
    """Print `text` in the colour of `outcome` (a decision or an alarm status), optionally in `bold`."""
    typer.secho(escape_control_characters(text), fg=_COLOURS_BY_OUTCOME.get(outcome or ""), bold=bold or None)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, indent: str = "") -> None:
    """Print `header` and `rows` as aligned columns after `indent`.

    Cells are never truncated or wrapped, so that the output can be piped and searched.
    """
    text_rows = [[_format_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row_index, row in enumerate(text_rows):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print_line(indent + line.rstrip(), bold=row_index == 0)


def _format_cell(value: object) -> str:
    return "" if value is None else " ".join(escape_control_characters(value).split())


def print_result(context: Context, value: Any, text_output: Callable[[], object] | str) -> None:
    """Print `value` as JSON if `context` has --json; otherwise print or call `text_output`."""
    if context.obj.as_json:
        typer.echo(json.dumps(value, allow_nan=False, default=to_jsonable_python))
    elif isinstance(text_output, str):
        print_line(text_output)
    else:
        text_output()


def print_json_array(items: Iterable[object]) -> None:
    """Stream `items` as one JSON array, with one item per line."""
    prefix = "["
    for item in items:
        sys.stdout.write(prefix + json.dumps(item))
        prefix = ",\n"
    sys.stdout.write("[]\n" if prefix == "[" else "]\n")


@contextmanager
def show_progress(workspace: Workspace) -> Generator[None]:
    """Show a spinner with the current step of `workspace`, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    with Console(stderr=True).status("Working") as spinner:
        workspace.progress = lambda step: spinner.update(Text(escape_control_characters(step)))
        yield
