"""How often the starter policy holds a retrained sepsis model: one equally good, and one that lost 0.05.

Every model is gradient boosting, trained on its own 80% of the sepsis case's labelled batches and scored on
the golden set. Its threshold comes from cross-validation on its training rows, never from the golden set.
"""

from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import brentq
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold

from governance.filesystem import get_packaged_directory
from governance.metrics.dataset import Cases, Categories
from governance.metrics.differences import compute_paired_differences
from governance.metrics.performance import Performance
from governance.policy.metric_names import add_scope
from governance.policy.rule_inputs import RuleInputs
from governance.policy.rules import apply_rules, compute_decision
from governance.policy.schema import Policy
from governance.toml_files import read_toml
from tests.conftest import SHARED

CASE = SHARED / "cases/sepsis"
MODEL_COUNT = 24
FOLD_COUNT = 5
SENSITIVITY_LOSS = 0.05
THRESHOLD_SELECTIONS = [("alert rate", 0.25), ("sensitivity", 0.75), ("sensitivity", 0.70)]


class Model(NamedTuple):
    golden_scores: np.ndarray
    validation_scores: np.ndarray
    validation_label: np.ndarray


def load_training_rows():
    """Return the labelled batches, except 07, whose interface fault changes every value."""
    paths = [path for number in range(1, 7) for path in (CASE / f"0{number}").glob("batch.*")]
    frames = [pl.read_parquet(path) if path.suffix == ".parquet" else read_csv(path) for path in paths]
    frames[-1] = frames[-1].drop("sepsis", strict=False)
    frames[-1] = frames[-1].join(read_csv(CASE / "late-labels-06.csv"), on="patient_id")
    return pl.concat(frames, how="diagonal_relaxed").drop_nulls("sepsis")


def read_csv(path):
    return pl.read_csv(path, infer_schema_length=None)


def train_model(seed, rows, golden, features):
    """Train one classifier for each fold; the model is their mean."""
    rows = rows.sample(fraction=0.8, shuffle=True, seed=seed)
    inputs = rows.select(features).cast(pl.Float64).to_numpy()
    label = rows["sepsis"].to_numpy()
    golden_inputs = golden.select(features).cast(pl.Float64).to_numpy()
    golden_scores = []
    validation_scores = np.empty(len(rows))
    for train, test in StratifiedKFold(FOLD_COUNT).split(inputs, label):
        model = HistGradientBoostingClassifier(
            learning_rate=0.06, max_depth=4, max_features=0.5, early_stopping=False, random_state=seed
        ).fit(inputs[train], label[train])
        validation_scores[test] = model.predict_proba(inputs[test])[:, 1]
        golden_scores.append(model.predict_proba(golden_inputs)[:, 1])
    return Model(np.mean(golden_scores, axis=0), validation_scores, label)


def select_threshold(model, selection, target):
    """Return the threshold that meets `target`, an alert rate or a sensitivity, on out-of-fold scores."""
    scores = model.validation_scores
    return np.quantile(
        scores if selection == "alert rate" else scores[model.validation_label == 1], 1 - target
    )


def compute_mean_sensitivity(models, golden_label, selection, target):
    return np.mean(
        [
            model.golden_scores[golden_label == 1] >= select_threshold(model, selection, target)
            for model in models
        ]
    )


def compute_differences(candidates, baselines):
    return {
        (i, j): compute_paired_differences(candidates[i], baselines[j])
        for i, j in permutations(range(MODEL_COUNT), 2)
    }


def is_candidate_held(policy, candidates, differences, index, reference_index, released_index):
    figures_by_scope = {
        "candidate": candidates[index].figures,
        "candidate_vs_reference": differences[index, reference_index],
        "candidate_vs_released": differences[index, released_index],
    }
    figures = {
        name: figure
        for scope in figures_by_scope
        for name, figure in add_scope(scope, figures_by_scope[scope]).items()
    }
    decision, _ = compute_decision(
        apply_rules(policy, [RuleInputs(figures, frozenset(figures_by_scope))], None)
    )
    return decision != "APPROVE"


def measure_row(policy, golden, models, selection, target):
    def measure_models(target):
        return [
            Performance(
                Cases(model.golden_scores, golden.label, golden.groups, None),
                float(select_threshold(model, selection, target)),
                policy.settings,
            )
            for model in models
        ]

    sensitivity = partial(compute_mean_sensitivity, models, golden.label, selection)
    degraded_target = brentq(
        lambda value: sensitivity(target) - sensitivity(value) - SENSITIVITY_LOSS, 0.05, target
    )
    baselines = measure_models(target)
    degraded = measure_models(degraded_target)
    is_equal_held, is_degraded_held = (
        partial(is_candidate_held, policy, candidates, compute_differences(candidates, baselines))
        for candidates in (baselines, degraded)
    )
    second_versions = [(i, j, j) for i, j in permutations(range(MODEL_COUNT), 2)]
    # A later version has two baselines, of which the released one was approved against the reference.
    approved_pairs = {(i, j) for i, j, _ in second_versions if not is_equal_held(i, j, j)}
    later_versions = [
        (i, j, k) for i, j, k in permutations(range(MODEL_COUNT), 3) if (k, j) in approved_pairs
    ]
    rates = [
        np.mean([predicate(*trial) for trial in trials])
        for predicate in (is_equal_held, is_degraded_held)
        for trials in (second_versions, later_versions[::5])
    ]
    deviation = np.std([baseline.figures["sensitivity"].value for baseline in baselines], ddof=1)
    description = [
        f"{selection.capitalize()} {target:.2f}",
        f"{sensitivity(target):.3f} (SD {deviation:.3f})",
    ]
    return description + [f"{rate:.1%}" for rate in rates]


def main():
    golden_rows = read_csv(CASE / "golden.csv")
    training_rows = load_training_rows()
    columns = read_toml(CASE / "policy.toml", Policy).columns
    policy = read_toml(get_packaged_directory("config") / "policy.toml", Policy)
    policy = Policy.model_validate(policy.model_dump(exclude_unset=True) | {"columns": columns})
    models = [train_model(seed, training_rows, golden_rows, columns.numeric) for seed in range(MODEL_COUNT)]
    print(
        "| Threshold set for | Golden sensitivity | Equally good, held: second version | Later version "
        "| Lost 0.05, held: second version | Later version |"
    )
    print("|---" * 6 + "|")
    groups = {}
    for name in columns.subgroups:
        group_names, codes = np.unique(golden_rows[name].to_numpy(), return_inverse=True)
        groups[name] = Categories(codes, tuple(group_names))
    golden = Cases(np.empty(0), golden_rows["sepsis"].cast(pl.Float64).to_numpy(), groups)
    for selection, target in THRESHOLD_SELECTIONS:
        print("|", " | ".join(measure_row(policy, golden, models, selection, target)), "|", flush=True)


if __name__ == "__main__":
    main()
