"""The AEGIS sepsis study (Afdideh et al., arXiv:2603.22322), re-evaluated from its published figures."""

import csv
from collections.abc import Iterator
from typing import NamedTuple

from governance.filesystem import get_packaged_directory
from governance.workspace import Workspace


class StudyRow(NamedTuple):
    """One iteration's results, and those that the study published."""

    iteration: int
    mlcps: float | None
    published_mlcps: float
    decision: str | None
    published_decision: str
    alarm: str | None
    published_alarm: str


def evaluate_study(workspace: Workspace) -> Iterator[StudyRow]:
    """Register the study's policy in `workspace`, and evaluate each published iteration."""
    examples_directory = get_packaged_directory("config") / "examples"
    device = workspace.register(examples_directory / "aegis-sepsis.toml").device
    for row in csv.DictReader((examples_directory / "aegis-sepsis.csv").read_text().splitlines()):
        figures = {name: float(value) for name, value in row.items() if "." in name and value}
        entry = workspace.evaluate(device, figures=figures, version=f"iteration-{row['iteration']}")
        yield StudyRow(
            entry.iteration,
            entry.figures["candidate.mlcps"].value,
            float(row["published_mlcps"]),
            entry.decision,
            row["published_decision"],
            entry.alarm,
            row["published_alarm"],
        )
