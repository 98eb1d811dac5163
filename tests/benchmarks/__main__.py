"""Run every benchmark, one after the other, and print their tables."""

import subprocess
import sys

BENCHMARKS = [
    "evaluate",
    "shapes",
    "commands",
    "commands 1000000 --small",
    "features",
    "audit",
    "audit 100000 --real",
    "reports",
    "daemon",
    "backup",
    "labels",
    "console",
    "utility",
    "coverage",
    "starter",
    "retraining",
    "estimate",
    "feed",
]

failed_benchmarks = []
for benchmark in BENCHMARKS:
    name, *arguments = benchmark.split()
    print(f"\n## {benchmark}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}", *arguments]).returncode:
        failed_benchmarks.append(benchmark)
sys.exit(f"failed: {', '.join(failed_benchmarks)}" if failed_benchmarks else 0)
