"""Expected benefit, optimal rate and optimal threshold, against empulse's credit-scoring mixture."""

import time

import numpy as np
from empulse.metrics import empcs_score

from governance.metrics.utility.api import Utility

MIXTURE = [{"weight": 0.55, "point": 0}, {"weight": 0.1, "point": 1}, {"uniform": [0, 1]}]


def time_function(function, *arguments):
    times = []
    for _ in range(5):
        start = time.process_time()
        value = function(*arguments)
        times.append(time.process_time() - start)
    return value, min(times)


def main():
    utility = Utility("max_profit", fp_cost=0.2644, tp_benefit=MIXTURE)
    peer_functions = {
        "expected_benefit": empcs_score,
        "optimal_rate": empcs_score.optimal_rate,
        "optimal_threshold": empcs_score.optimal_threshold,
    }
    rng = np.random.default_rng(0)
    print(
        "| Rows | Positive | Figure | governance | empulse | Times as fast | Difference |\n"
        + "|---" * 7
        + "|"
    )
    for row_count, prevalence in ((10_000, 0.1), (1_000_000, 0.1), (1_000_000, 0.5)):
        labels = (rng.random(row_count) < prevalence).astype(int)
        scores = 1 / (1 + np.exp(2 - 1.3 * labels - rng.normal(size=row_count)))
        for name, peer_function in peer_functions.items():
            (value, seconds), (peer_value, peer_seconds) = (
                time_function(function, labels, scores)
                for function in (getattr(utility, name), peer_function)
            )
            print(
                f"| {row_count:,} | {prevalence:.0%} | `{name}` "
                f"| {seconds * 1e3:.1f} ms | {peer_seconds * 1e3:.1f} ms "
                f"| {peer_seconds / seconds:.1f} | {abs(value - peer_value):.0e} |"
            )


if __name__ == "__main__":
    main()
