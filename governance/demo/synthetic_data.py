"""Simulated ICU stays, and simulated models that score them. No real patient is behind any row."""

import numpy as np
import polars as pl

PREVALENCE = 0.12
# Mean, standard deviation, and the effect of sepsis in standard deviations.
VITALS = {
    "heart_rate": (84, 14, 0.65),
    "respiratory_rate": (18, 3.5, 0.6),
    "temperature": (36.9, 0.6, 0.5),
    "mean_arterial_pressure": (82, 12, -0.45),
    "oxygen_saturation": (95, 1.5, -0.25),
    "lactate": (2.2, 0.6, 0.7),
    "white_cells": (11, 3, 0.5),
    "creatinine": (1.3, 0.3, 0.35),
    "platelets": (210, 55, -0.3),
    "bilirubin": (1.1, 0.3, 0.25),
}
# Shifts in standard deviations, which nearly cancel in the score.
SECOND_HOSPITAL_SHIFTS = {
    "temperature": 0.5,
    "mean_arterial_pressure": 0.6,
    "platelets": 0.7,
    "creatinine": 0.6,
}


def simulate_stays(
    name: str, row_count: int, *, second_hospital: bool = False, faulty: bool = False
) -> pl.DataFrame:
    """Return `row_count` simulated stays, seeded by `name`.

    With `second_hospital`, half come from another population. With `faulty`, every vital sign is too high.
    """
    rng = np.random.default_rng([2, *name.encode()])
    sepsis = rng.random(row_count) < PREVALENCE
    columns = {
        "stay": [f"simulated-{name}-{index}" for index in range(row_count)],
        "sepsis": sepsis.astype(int),
        "sex": rng.choice(["F", "M"], row_count, p=[0.44, 0.56]),
        "age": rng.normal(63, 15, row_count).clip(18, 99).round(),
    }
    is_second_hospital = second_hospital & (rng.random(row_count) < 0.5)
    for vital, (mean, deviation, effect) in VITALS.items():
        z_score = rng.normal(effect * sepsis + SECOND_HOSPITAL_SHIFTS.get(vital, 0) * is_second_hospital)
        columns[vital] = (mean + deviation * (z_score + faulty)).round(2)
    return pl.DataFrame(columns)


def score_stays(cases: pl.DataFrame, noise: float) -> pl.DataFrame:
    """Return `cases` with the `risk` score of a model whose error has the standard deviation `noise`."""
    log_likelihood_ratio = sum(
        effect * ((cases[vital].to_numpy() - mean) / deviation - effect / 2)
        for vital, (mean, deviation, effect) in VITALS.items()
    )
    signal_variance = sum(effect**2 for _, _, effect in VITALS.values())
    error = np.random.default_rng([*cases["stay"][0].encode()]).normal(0, noise, len(cases))
    logit = (log_likelihood_ratio + error) * signal_variance / (signal_variance + noise**2) + np.log(
        PREVALENCE / (1 - PREVALENCE)
    )
    return cases.with_columns(risk=(1 / (1 + np.exp(-logit))).round(5))
