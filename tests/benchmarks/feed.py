"""False alarms of the feed figures, on simulated columns: `python -m tests.benchmarks.feed`.

The figures' own level, 5e-7, is too small to count, so their tests are also run at larger levels.
"""

import numpy as np

from governance.metrics.dataset import Categories
from governance.metrics.drift import feed, univariate
from governance.metrics.settings import Settings

GOLDEN_ROW_COUNT = 2000
DISTRIBUTIONS = {
    "normal": lambda z: z,
    "log-normal": lambda z: np.exp(1.5 * z),
    "counts": lambda z: np.round(np.exp(z)),
    "mostly zero": lambda z: np.where(z > 1, np.exp(z), 0),
}


def draw_column(rng, row_count, rows_per_patient):
    """Return standard normal values whose correlation within a patient is 0.8, and the patient codes."""
    patient = np.arange(row_count) // rows_per_patient
    values = 0.8**0.5 * rng.normal(size=patient[-1] + 1)[patient] + 0.2**0.5 * rng.normal(size=row_count)
    return values, patient


def measure_false_alarms(rng, transform, row_count, rows_per_patient, run_count):
    """Return how often the shift test rejects at 0.01, and the counts of non-neutral figures."""
    rejection_count = shift_count = scale_count = loss_count = 0
    cluster_sizes = (rows_per_patient, rows_per_patient)
    for _ in range(run_count):
        samples = []
        for sample_size in (GOLDEN_ROW_COUNT, row_count):
            values, patient = draw_column(rng, sample_size, rows_per_patient)
            is_missing = draw_column(rng, sample_size, rows_per_patient)[0] > 0.5
            samples.append((np.where(is_missing, np.nan, transform(values)), patient))
        golden, batch = (
            feed.Column.from_sorted(univariate.sort_present(column), rows_per_patient)
            for column, _ in samples
        )
        design_effect = univariate.compute_design_effect(*samples[0])
        feature = univariate.compute_numeric_drift(
            "x", golden.sorted_values, GOLDEN_ROW_COUNT, samples[1][0], design_effect, samples[1][1]
        )
        if len(batch.sorted_values):
            rejection_count += feed.compute_shift(golden, batch, 0.01) > 0
            shift_count += feed.compute_shift(golden, batch, feed.ALPHA) > 0
        scale_count += feed.compute_scale_factor(golden, batch, feature, 1) > 1
        loss_count += (
            feed.compute_input_loss(
                feature, (GOLDEN_ROW_COUNT, row_count), cluster_sizes, design_effect.missing, 1
            )
            > 0
        )
    return rejection_count / run_count, shift_count, scale_count, loss_count


def measure_sparse_level(rng, row_count, run_count):
    """Return the proportion of unchanged columns of 2,000 Zipf-distributed codes with p below 0.05."""
    names = tuple(map(str, range(2000)))
    weights = 1 / np.arange(1, 2001)
    rejection_count = 0
    for _ in range(run_count):
        counts = dict(zip(names, rng.multinomial(1000, weights / weights.sum()), strict=True))
        batch = Categories(rng.choice(2000, row_count, p=weights / weights.sum()), names)
        rejection_count += univariate.compute_categorical_drift("x", counts, 1000, batch, Settings()).p < 0.05
    return rejection_count / run_count


def main(run_count=1000):
    rng = np.random.default_rng(0)
    print("| Values | Rows | Rows per patient | Rejected at 0.01 | Shift | Scale | Loss |")
    for name, transform in DISTRIBUTIONS.items():
        for row_count, rows_per_patient in ((30, 1), (200, 1), (30, 10), (200, 10)):
            result = measure_false_alarms(rng, transform, row_count, rows_per_patient, run_count)
            print("|", " | ".join(map(str, (name, row_count, rows_per_patient, *result))), "|")
    for row_count in (30, 60, 200, 1000):
        print(f"2,000 codes, {row_count} rows: {measure_sparse_level(rng, row_count, run_count):.1%} moved")


if __name__ == "__main__":
    main()
