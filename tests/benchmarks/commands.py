"""Common commands as whole processes, on a new log and on one with many iteration entries.

python -m tests.benchmarks.commands [ENTRIES] [--small]
"""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path

from governance import Workspace
from tests.benchmarks.audit import fill_log
from tests.benchmarks.timing import GOVERNANCE, compute_median_costs, measure_process, print_header, print_row
from tests.helpers import simulate_candidate, simulate_cohort, write_policy

RETAINED_FIGURES = ("field.sensitivity", "field.specificity", "field.ppv", "field.roc_auc")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", type=int, nargs="?", default=100_000)
    parser.add_argument("--small", action="store_true", help="cut the real entry down to about 2 KB")
    options = parser.parse_args()
    entry_count = options.entries
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        new_home = directory / "new"
        long_home = directory / "long"
        with Workspace.create(new_home) as workspace:
            # The filler's devices are filler-0 onward, so this one gets part of the long history.
            policy = write_policy(directory)
            policy.write_text(policy.read_text().replace('"icu"', '"filler-0"'))
            workspace.register(policy, golden=simulate_cohort("golden"))
            workspace.evaluate("filler-0", candidate=simulate_candidate(), version="first")
            template = workspace.log.get(workspace.evaluate("filler-0", batch=simulate_cohort("jan")).seq)
        if options.small:
            figures = {
                name: figure for name, figure in template["figures"].items() if name in RETAINED_FIGURES
            }
            template |= {"figures": figures, "batch": None, "rules": []}
        shutil.copytree(new_home, long_home)
        with Workspace(long_home) as workspace:
            fill_log(workspace.log, entry_count, [template])
        batch_numbers = itertools.count(1)

        def prepare_evaluation():
            number = next(batch_numbers)
            simulate_cohort(f"batch-{number}").write_csv(directory / "batch.csv")
            simulate_candidate(seed=number).write_csv(directory / "scores.csv")
            return [
                "evaluate",
                "filler-0",
                "--candidate",
                directory / "scores.csv",
                "--batch",
                directory / "batch.csv",
            ]

        commands = {
            "--help": lambda: ["--help"],
            "status": lambda: ["status"],
            "status DEVICE": lambda: ["status", "filler-0"],
            "audit list --limit 50": lambda: ["audit", "list", "--newest-first", "--limit", "50"],
            "gate": lambda: ["gate", "filler-0", "first"],
            "evaluate, 600 cases": prepare_evaluation,
        }
        print_header("Command", "New log, s", f"{entry_count:,} entries, s", "Ratio")
        for name, arguments in commands.items():
            jobs = {
                home: lambda home=home, get_arguments=arguments: measure_process(
                    [*GOVERNANCE, *get_arguments()], home
                )
                for home in (new_home, long_home)
            }
            new_log_seconds, long_log_seconds = (
                cost.seconds for cost in compute_median_costs(jobs, 7).values()
            )
            print_row(
                f"`{name}`",
                f"{new_log_seconds:.2f}",
                f"{long_log_seconds:.2f}",
                f"{long_log_seconds / new_log_seconds:.2f}",
            )
        print_row("`demo`", f"{measure_process([*GOVERNANCE, 'demo'], cwd=directory).seconds:.1f}", "", "")


if __name__ == "__main__":
    main()
