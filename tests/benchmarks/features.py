"""The remaining commands as whole processes, on a small and a large simulated device."""

import tempfile
from pathlib import Path

from governance import Workspace
from tests.benchmarks.shapes import format_policy, simulate_cases
from tests.benchmarks.timing import GOVERNANCE, copy_workspace, measure_process, print_header, print_row

ROW_COUNTS = (5_000, 500_000)
FEATURE_COUNT = 34
COMMANDS = {
    "`labels`, for one batch": "labels d labels.parquet",
    "`compare`, two candidates": "compare d a=a.parquet b=b.parquet",
    "`policy simulate`": "policy simulate policy.toml --batch-size 2000",
    "`policy backtest`": "policy backtest policy.toml",
    "`audit replay`": "audit replay d",
    "`audit verify`, with evidence": "audit verify",
    "`audit export`": "audit export --out log.zip",
    "`backup`": "backup backup",
}


def measure_commands(directory, row_count):
    """Return the cost of each command on three batches of `row_count` rows, the last without labels."""
    home = directory / "home"
    golden = simulate_cases(row_count, FEATURE_COUNT, "", 1)
    (directory / "policy.toml").write_text(format_policy(FEATURE_COUNT, ""))
    for name, power in (("a", 1.1), ("b", 0.9)):
        golden.select("id", golden["score"] ** power).write_parquet(directory / f"{name}.parquet")
    with Workspace.create(home) as workspace:
        workspace.register(directory / "policy.toml", golden=golden, in_use="v0")
        for day in (1, 2, 3):
            batch = simulate_cases(row_count, FEATURE_COUNT, "", day + 1)
            submitted_batch = batch.drop("label") if day == 3 else batch
            workspace.evaluate("d", batch=submitted_batch, period=f"2026-01-0{day}/2026-01-0{day}")
    batch.select("id", "label").write_parquet(directory / "labels.parquet")
    return [
        measure_process([*GOVERNANCE, *line.split()], copy_workspace(home), cwd=directory)
        for line in COMMANDS.values()
    ]


def main():
    columns = []
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            columns.append(measure_commands(Path(directory), row_count))
    print_header("Command", *(f"{row_count:,} rows" for row_count in ROW_COUNTS))
    for name, *costs in zip(COMMANDS, *columns, strict=True):
        print_row(name, *(f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in costs))


if __name__ == "__main__":
    main()
