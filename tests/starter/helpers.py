"""A simulated binary model under the shipped starter policy."""

from datetime import date, timedelta
from statistics import NormalDist

import numpy as np
import polars as pl

from governance.filesystem import get_packaged_directory

DEVICE = "my-model"
FEATURES = ["heart_rate", "lactate", "creatinine"]
WARDS = ["north", "south", "east", "west", "central"]


def format_starter(*, numeric=FEATURES, subgroups=("ward",), columns=""):
    """Return the shipped starter with its two lists filled in; `columns` adds keys to [columns]."""
    text = (get_packaged_directory("config") / "policy.toml").read_text()
    text = text.replace("numeric = []", f"numeric = {list(numeric)}", 1)
    return text.replace("subgroups = []", f"subgroups = {list(subgroups)}\n{columns}", 1)


def write_starter(directory, **policy_options):
    path = directory / "starter.toml"
    path.write_text(format_starter(**policy_options))
    return path


def simulate_scores(rng, label, sensitivity, specificity):
    """Return binormal scores in 0..1 with this expected performance at the threshold 0.5."""
    quantile = np.vectorize(NormalDist().inv_cdf)
    mean = np.where(label == 1, quantile(sensitivity), -quantile(specificity))
    return 1 / (1 + np.exp(-rng.normal(mean)))


def simulate_cases(
    name, row_count=3000, *, prevalence=0.1, sensitivity=0.8, specificity=0.9, ward_sensitivity=None
):
    """Return simulated cases, seeded by `name`. `ward_sensitivity` maps wards to their own sensitivity."""
    rng = np.random.default_rng([*name.encode()])
    label = (rng.random(row_count) < prevalence).astype(int)
    ward = rng.choice(WARDS, row_count)
    score = simulate_scores(rng, label, sensitivity, specificity)
    for ward_name, value in (ward_sensitivity or {}).items():
        score = np.where(ward == ward_name, simulate_scores(rng, label, value, specificity), score)
    columns = {"id": [f"{name}-{row}" for row in range(row_count)], "label": label, "score": score}
    features = zip(FEATURES, (84, 2.2, 1.3), (14, 0.6, 0.3), strict=True)
    inputs = {feature: rng.normal(mean, deviation, row_count) for feature, mean, deviation in features}
    return pl.DataFrame(columns | {"ward": ward} | inputs)


def register_starter(workspace, directory, golden=None, **policy_options):
    """Register the starter with version v1 in use."""
    golden = simulate_cases("golden", 4000) if golden is None else golden
    return workspace.register(write_starter(directory, **policy_options), golden=golden, in_use="v1")


def format_month(index):
    """Return the period of the month `index`, counted from January 2024."""
    start, next_start = (date(2024 + month // 12, month % 12 + 1, 1) for month in (index, index + 1))
    return f"{start}/{next_start - timedelta(days=1)}"


def evaluate_month(workspace, index, batch):
    return workspace.evaluate(DEVICE, batch=batch, period=format_month(index))


def get_rule(entry, rule_id):
    return next(rule for rule in entry.rules if rule.id == rule_id)
