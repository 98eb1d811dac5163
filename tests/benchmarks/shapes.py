"""`evaluate` on simulated batches of other formats and shapes, as a whole process and from Python."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from governance import Workspace
from tests.benchmarks.timing import GOVERNANCE, copy_workspace, measure_process, print_header, print_row

# Format, rows, features, and variant. The golden set has as many rows, up to 100,000.
SHAPES = [
    ("csv", 5_000, 34, ""),
    ("xlsx", 20_000, 34, ""),
    ("jsonl", 200_000, 34, ""),
    ("csv", 1_000_000, 34, ""),
    ("parquet", 1_000_000, 34, ""),
    ("parquet", 1_000_000, 34, "heavy ties"),
    ("parquet", 1_000_000, 34, "text ids"),
    ("parquet", 1_000_000, 34, "patients"),
    ("parquet", 1_000_000, 34, "500 subgroups"),
    ("parquet", 1_000_000, 34, "50,000 categories"),
    ("parquet", 10_000_000, 34, ""),
    ("parquet", 20_000, 2_000, ""),
]


def simulate_cases(row_count, feature_count, variant, seed):
    rng = np.random.default_rng(seed)
    label = rng.random(row_count) < 0.1
    columns = {"id": rng.permutation(row_count) + seed * 10**8, "label": label.astype(np.int8)}
    columns["score"] = 1 / (1 + np.exp(-rng.normal(1.8 * label - 1)))
    columns |= {f"x{index}": rng.normal(0, 1, row_count).round(4) for index in range(feature_count)}
    frame = pl.DataFrame(columns).with_columns(
        site=pl.Series(rng.integers(500 if "subgroups" in variant else 4, size=row_count)).cast(str),
        code=pl.Series(rng.integers(50_000 if "categories" in variant else 8, size=row_count)).cast(str)
        + "c",
        patient=pl.Series(rng.integers(row_count // 5, size=row_count) + seed * 10**8),
    )
    if variant == "heavy ties":
        return frame.with_columns(pl.col("^x.*$").round(0), pl.col("score").round(1))
    return frame.with_columns(id="stay-" + pl.col("id").hash().cast(str)) if variant == "text ids" else frame


def format_policy(feature_count, variant):
    patient = 'patient = "patient"' if variant == "patients" else ""
    return f"""
rules = [
  {{ id = "floor", when = "candidate.sensitivity < 0.6", then = "REJECT" }},
  {{ id = "decay", when = "decay.sensitivity >= 1", then = "ALARM" }},
]
device = {{ id = "d", threshold = 0.5 }}
[columns]
numeric = {json.dumps([f"x{index}" for index in range(feature_count)])}
categorical = ["code"]
subgroups = ["site"]
{patient}
"""


def measure_shape(directory, file_format, row_count, feature_count, variant):
    file = directory / f"batch.{file_format}"
    home = directory / "home"
    batch = simulate_cases(row_count, feature_count, variant, 2)
    getattr(batch, {"xlsx": "write_excel", "jsonl": "write_ndjson"}.get(file_format, f"write_{file_format}"))(
        file
    )
    del batch
    (directory / "policy.toml").write_text(format_policy(feature_count, variant))
    with Workspace.create(home) as workspace:
        workspace.register(
            directory / "policy.toml",
            golden=simulate_cases(min(row_count, 100_000), feature_count, variant, 1),
            in_use="v0",
        )
    process_cost = measure_process([*GOVERNANCE, "evaluate", "d", "--batch", file], copy_workspace(home))
    with Workspace(copy_workspace(home)) as workspace:
        start = time.perf_counter()
        workspace.evaluate("d", batch=file)
        in_process_seconds = time.perf_counter() - start
    shape = f"{file_format}, {row_count:,} × {feature_count:,}" + (f", {variant}" if variant else "")
    print_row(
        shape, f"{process_cost.seconds:.2f}", f"{process_cost.megabytes:,.0f}", f"{in_process_seconds:.2f}"
    )


def main():
    print_header("Batch", "Command, s", "Peak MB", "From Python, s")
    for shape in [SHAPES[int(index)] for index in sys.argv[1:]] or SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            measure_shape(Path(directory), *shape)


if __name__ == "__main__":
    main()
