"""The label-free estimate compared with the observed value, for every labelled batch of the sepsis case."""

import sys
import tempfile

from governance import Workspace
from tests.benchmarks.timing import SHARED, print_header, print_row
from tests.helpers import iter_sepsis_submissions

METRICS = ("sensitivity", "specificity", "ppv", "roc_auc")


def main():
    case_directory = SHARED / "cases/sepsis"
    if not case_directory.is_dir():
        sys.exit(f"{case_directory} is absent")
    with tempfile.TemporaryDirectory() as home, Workspace.create(home) as workspace:
        workspace.register(case_directory / "policy.toml", golden=case_directory / "golden.csv")
        entries = [workspace.evaluate(**options) for options in iter_sepsis_submissions(SHARED)]
        entries += workspace.labels("sepsis", case_directory / "late-labels-06.csv")
    print_header("Iteration", *(f"{name}: estimate, truth" for name in METRICS))
    for entry in sorted((entry for entry in entries if entry.coverage), key=lambda entry: entry.iteration):
        cells = []
        for name in METRICS:
            estimate = entry.figures[f"estimated.{name}"]
            observed = entry.figures[f"field.{name}"].value
            emphasis = "" if estimate.low <= observed <= estimate.high else "**"
            cells.append(f"{emphasis}{estimate.value:.3f}, {observed:.3f}{emphasis}")
        print_row(entry.iteration, *cells)


if __name__ == "__main__":
    main()
