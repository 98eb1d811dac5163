"""How often the 95% intervals contain the true value, from a simulated population of 3 million rows.

Usage: python -m tests.benchmarks.coverage [RUNS]
"""

import sys
from collections import defaultdict

import numpy as np

from governance.metrics.dataset import Cases, Categories
from governance.metrics.differences import compute_paired_differences, compute_unpaired_difference
from governance.metrics.label_free_estimation import estimate_performance, fit_calibration
from governance.metrics.performance import Performance
from governance.metrics.settings import DeclaredMetric, Settings
from governance.metrics.utility.costs import MixtureComponent, UtilitySettings

POPULATION_SIZE = 3_000_000
ROW_COUNT = 2000
THRESHOLD = 0.2
MIXTURE = [MixtureComponent(weight=0.3, point=0.5), MixtureComponent(uniform=(0, 2))]
TASKS = {
    "binary": Settings(utility=UtilitySettings(strategy="max_profit", fp_cost=0.25, tp_benefit=MIXTURE)),
    "multiclass": Settings("multiclass", classes=("a", "b", "c")),
    "regression": Settings("regression"),
    "per_case": Settings("per_case", measures={"dice": DeclaredMetric(range=(0, 1))}),
}


def compute_logistic(x):
    return 1 / (1 + np.exp(-x))


def draw_versions(rng, task, row_count, is_clustered):
    """Return two versions' cases. If `is_clustered`, patients average 5 rows, which share 60% variance."""
    patient = rng.integers(0, row_count // 5, row_count) if is_clustered else None

    def draw_noise(*shape):
        row_noise = rng.normal(size=(row_count, *shape))
        return (
            0.4**0.5 * row_noise + 0.6**0.5 * rng.normal(size=(row_count // 5, *shape))[patient]
            if is_clustered
            else row_noise
        )

    groups = {}
    if task == "binary":
        # The subgroup is a trait of the patient, as sex and site are.
        label = draw_noise() > 1.04
        is_second_group = (rng.random(row_count) < 0.5)[patient if is_clustered else slice(None)]
        signal = draw_noise() + label * np.where(is_second_group, 1.8, 0.9)
        scores = (
            compute_logistic(1.2 * signal - 2.5),
            compute_logistic(1.1 * (signal + 0.5 * draw_noise()) - 2.4),
        )
        groups = {"g": Categories(is_second_group.astype(np.int8), ("a", "b"))}
    elif task == "multiclass":
        label = np.digitize(draw_noise(), [0, 0.8])
        signal = draw_noise(3) + 1.5 * np.eye(3)[label]
        scores = signal, signal + 0.5 * draw_noise(3)
    elif task == "regression":
        label = 100 + 20 * draw_noise()
        error = 1 + 8 * draw_noise()
        scores = label + error, label + error + 4 * draw_noise()
    else:
        label = np.zeros(row_count)
        signal = 1.5 + draw_noise(1)
        scores = compute_logistic(signal), compute_logistic(signal - 0.1 + 0.5 * draw_noise(1))
    return [Cases(score, label.astype(float), groups, patient) for score in scores]


def measure_versions(rng, task, row_count, is_clustered):
    candidate, baseline = (
        Performance(cases, THRESHOLD, TASKS[task])
        for cases in draw_versions(rng, task, row_count, is_clustered)
    )
    return candidate, {
        "one sample": candidate.figures,
        "paired": compute_paired_differences(candidate, baseline),
    }


def estimate_coverage(task, is_clustered, run_count):
    rng = np.random.default_rng(0)
    population_figures = measure_versions(rng, task, POPULATION_SIZE, False)[1]
    is_covered = defaultdict(list)
    previous = None
    for _ in range(run_count):
        performance, sample_figures = measure_versions(rng, task, ROW_COUNT, is_clustered)
        checks = [
            (kind, name, figure, population_figures[kind][name].value)
            for kind in sample_figures
            for name, figure in sample_figures[kind].items()
        ]
        if previous:
            current = performance.figures
            overall = (name for name in current if "." not in name)
            checks += [
                ("two samples", name, compute_unpaired_difference(current[name], previous.figures[name]), 0)
                for name in overall
            ]
        if previous and task == "binary":
            calibration = fit_calibration(previous.cases, THRESHOLD)
            estimates = estimate_performance(calibration, performance.cases.score, THRESHOLD, TASKS[task])
            checks += [("estimated", name, figure, current[name].value) for name, figure in estimates.items()]
        for kind, name, figure, value in checks:
            is_reported = name.endswith((".gap", "[class=c]")) or not set(name) & set(".[")
            if is_reported and figure.low is not None and figure.low < figure.high:
                is_covered[name, kind].append(figure.low <= value <= figure.high)
        previous = performance
    return {key: np.mean(outcomes) for key, outcomes in is_covered.items()}


def main():
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    kinds = ("one sample", "paired", "two samples", "estimated")
    print(f"{run_count} samples of {ROW_COUNT} rows; each cell is independent rows / clustered rows.\n")
    print(f"| Task | Figure | {' | '.join(kind.capitalize() for kind in kinds)} |\n" + "|---" * 6 + "|")
    rates = []
    for task in TASKS:
        results = [estimate_coverage(task, is_clustered, run_count) for is_clustered in (False, True)]
        for name in dict.fromkeys(name for name, _ in results[0]):
            cells = [
                " / ".join(f"{result[name, kind]:.1%}" for result in results if (name, kind) in result)
                for kind in kinds
            ]
            print(f"| {task} | `{name}` | {' | '.join(cells)} |")
        rates += [rate for result in results for rate in result.values()]
    in_range_count = sum(0.93 <= rate <= 0.97 for rate in rates)
    print(
        f"\n{in_range_count} of {len(rates)} lie in 93 to 97%; "
        f"all lie in {min(rates):.1%} to {max(rates):.1%}."
    )


if __name__ == "__main__":
    main()
