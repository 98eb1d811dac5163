"""Faults of the feed raise an alarm under the starter before any label arrives, and chance raises none."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from governance.evaluation.feed import Volume, compute_volume_drop
from governance.metrics.dataset import Cases
from governance.metrics.drift import feed
from governance.metrics.settings import DeclaredMetric, Settings
from governance.periods import Period
from tests.benchmarks.feed import DISTRIBUTIONS, measure_false_alarms
from tests.starter.helpers import DEVICE, evaluate_month, register_starter, simulate_cases

FEED_RULES = ("model-output", "input-units", "input-missing", "volume")
SCORE = pl.col("score")
LOGIT = (SCORE / (1 - SCORE)).log()
MONDAY = date(2024, 1, 1)


@pytest.fixture
def workspace(empty, tmp_path):
    register_starter(empty, tmp_path)
    return empty


def get_feed_states(entry):
    return [rule.state for rule in entry.rules if rule.id in FEED_RULES]


def get_fired_texts(entry):
    return {rule.id: rule.why for rule in entry.rules if rule.state == "fired"}


def build_volume(day, row_count, *, day_count=1, source="stated"):
    start = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=day)
    return Volume(Period.from_bounds(start, start + timedelta(days=day_count), UTC, source), row_count, None)


@pytest.mark.parametrize("row_count", [30, 3000])
def test_broken_scores_raise_an_alarm_without_labels(workspace, row_count):
    faults = {"constant": pl.lit(0.23), "percent": SCORE * 100, "flags 99%": 0.49 + SCORE / 2}
    for month, (name, score) in enumerate(faults.items()):
        batch = simulate_cases(name, row_count).drop("label").with_columns(score=score)
        entry = evaluate_month(workspace, month, batch)
        assert entry.alarm == "ALARM" and "model-output" in entry.fired, name


@pytest.mark.parametrize("row_count", [30, 3000])
def test_one_broken_input_raises_an_alarm_that_names_it(workspace, row_count):
    faults = [
        ("input-units", "creatinine", pl.col("creatinine") * 88.4),
        ("input-units", "lactate", pl.col("lactate") * 2.2),
        ("input-units", "heart_rate", pl.col("heart_rate") / 2.2),
        ("input-missing", "lactate", pl.lit(None, pl.Float64)),
        ("input-missing", "lactate", pl.lit(0.0)),
        ("input-missing", "heart_rate", pl.lit(84.0)),
        (
            "input-units",
            "creatinine",
            pl.col("creatinine") * pl.when(pl.row_index() % 5 < 2).then(88.4).otherwise(1),
        ),
    ]
    for month, (rule, name, values) in enumerate(faults):
        batch = simulate_cases(f"month {month}", row_count).drop("label").with_columns(values.alias(name))
        entry = evaluate_month(workspace, month, batch)
        assert (entry.alarm, entry.fired) == ("ALARM", [rule])
        assert f"({name})" in get_fired_texts(entry)[rule]


def test_a_fifth_of_an_input_in_another_unit_raises_an_alarm(workspace):
    factor = pl.when(pl.row_index() % 5 == 0).then(9).otherwise(1)
    entry = evaluate_month(workspace, 0, simulate_cases("january").with_columns(pl.col("lactate") * factor))
    assert "(lactate)" in get_fired_texts(entry)["input-units"]


def test_a_batch_without_alerts_raises_an_alarm(workspace):
    batch = simulate_cases("january", 4000).filter(SCORE < 0.5).drop("label")
    entry = evaluate_month(workspace, 0, batch)
    assert (entry.alarm, entry.fired) == ("ALARM", ["model-output"])
    assert "loss of alerts" in get_fired_texts(entry)["model-output"]


def test_a_case_control_golden_set_causes_no_score_shift(empty, tmp_path):
    register_starter(empty, tmp_path, simulate_cases("golden", 800, prevalence=0.6, sensitivity=0.97))
    batch = simulate_cases("january", 2000, prevalence=0.02, sensitivity=0.97).drop("label")
    assert not evaluate_month(empty, 0, batch).fired


def test_lost_volume_raises_an_alarm_that_names_it(workspace):
    first = evaluate_month(workspace, 0, simulate_cases("january"))
    assert get_feed_states(first) == ["passed", "passed", "passed", "skipped"]
    assert get_feed_states(evaluate_month(workspace, 1, simulate_cases("february", 2000))) == ["passed"] * 4
    entry = evaluate_month(workspace, 2, simulate_cases("march", 40).drop("label"))
    assert entry.alarm == "ALARM"
    assert get_fired_texts(entry)["volume"].startswith("Fall in volume is 0.987")


def test_small_healthy_batches_pass(workspace):
    for day, row_count in enumerate([30, 22, 35, 12, 28]):
        period = f"{MONDAY + timedelta(days=day)}/{MONDAY + timedelta(days=day)}"
        entry = workspace.evaluate(DEVICE, batch=simulate_cases(period, row_count), period=period)
        assert get_feed_states(entry) == ["passed"] * 3 + ["passed" if day else "skipped"]


def test_weekends_holidays_and_a_change_of_cadence_are_no_volume_drop():
    volumes = [build_volume(day, 100 if day % 7 >= 5 or day == 16 else 3000) for day in range(28)]
    assert not any(
        compute_volume_drop(volume, volumes[:day], UTC).value for day, volume in enumerate(volumes)
    )
    assert compute_volume_drop(build_volume(28, 2), volumes, UTC).value == 0.98
    assert compute_volume_drop(build_volume(2, 40), volumes[:2], UTC).value > 0.98
    month = build_volume(0, 3100, day_count=31)
    assert compute_volume_drop(build_volume(31, 100), [month], UTC).value == 0
    extended = build_volume(-700, 3100, day_count=760, source="time column")
    assert compute_volume_drop(extended, [month], UTC).value == 0


def test_batches_without_a_period_are_compared_by_their_rows(workspace):
    workspace.evaluate(DEVICE, batch=simulate_cases("first"))
    assert "volume" not in workspace.evaluate(DEVICE, batch=simulate_cases("smaller", 200)).fired
    assert "volume" in workspace.evaluate(DEVICE, batch=simulate_cases("second", 40)).fired


@pytest.mark.parametrize(
    ("golden_score", "batch_score", "threshold"),
    [(SCORE, SCORE * 100, 0.5), (SCORE * 100, SCORE, 50), (SCORE, LOGIT, 0.5), (LOGIT, SCORE, 0)],
)
def test_scores_on_another_scale_raise_an_alarm_under_any_policy(
    empty, tmp_path, golden_score, batch_score, threshold
):
    policy = tmp_path / "policy.toml"
    policy.write_text(
        f'device = {{ id = "{DEVICE}", threshold = {threshold} }}\n'
        'rules = [{ id = "floor", when = "candidate.sensitivity < 0.5", then = "REJECT" }]'
    )
    empty.register(policy, golden=simulate_cases("golden", 500).with_columns(golden_score), in_use="v1")
    healthy = evaluate_month(empty, 0, simulate_cases("january", 100).with_columns(golden_score))
    assert (healthy.alarm, [rule.id for rule in healthy.rules]) == ("UNDETERMINED", ["floor"])
    entry = evaluate_month(empty, 1, simulate_cases("february", 100).with_columns(batch_score))
    assert (entry.alarm, entry.fired) == ("ALARM", ["score-scale"])


@pytest.mark.parametrize(
    "settings",
    [
        Settings("multiclass", classes=("a", "b", "c")),
        Settings("per_case", measures=dict.fromkeys("abc", DeclaredMetric())),
        Settings("regression"),
    ],
    ids=lambda settings: settings.task,
)
def test_broken_outputs_are_detected_for_every_task(settings):
    golden, batch = np.random.default_rng(0).dirichlet([1, 1, 1], (2, 300))
    if settings.task == "regression":
        golden = golden[:, 0]
        batch = batch[:, 0]

    def compute_figures(scores):
        samples = (Cases(sample_scores, np.zeros(300)) for sample_scores in (golden, scores))
        return feed.compute_output_figures(*samples, settings)

    assert [figure.value for figure in compute_figures(batch).values()] == [0, 0]
    assert compute_figures(np.full_like(batch, 1 / 3))["output_shift"].value > 0.9
    in_percent = compute_figures(batch * 100)["output_scale"]
    assert in_percent.value > 0.9 and (in_percent.group in ("a", "b", "c")) == (batch.ndim == 2)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("row_count", "rows_per_patient"), [(30, 1), (200, 10)])
def test_unchanged_columns_leave_the_figures_neutral(distribution, row_count, rows_per_patient):
    rng = np.random.default_rng(0)
    rate, *counts = measure_false_alarms(rng, DISTRIBUTIONS[distribution], row_count, rows_per_patient, 100)
    assert rate <= 0.01 and counts == [0, 0, 0]


@pytest.mark.parametrize(
    ("case", "alarm", "fired"),
    [
        ("score-scale", "ALARM", ["score-scale"]),
        ("rare-categories-drift", "CLEAR", []),
        ("float-noise-drift", "CLEAR", []),
    ],
)
def test_shared_exports_give_the_expected_alarm(empty, shared, case, alarm, fired):
    directory = shared / "cases/exports" / case
    empty.register(directory / "policy.toml", golden=directory / "golden.csv", in_use="v1")
    entry = empty.evaluate("m", batch=directory / "batch.csv")
    assert (entry.alarm, entry.fired) == (alarm, fired)


def test_the_sepsis_feed_is_healthy_until_its_inputs_are_shifted(empty, shared, tmp_path):
    directory = shared / "cases/sepsis"
    columns = {"patient_id": "id", "sepsis": "label"}
    golden = pl.read_csv(directory / "golden.csv", infer_schema_length=None)
    numeric = golden.columns[4:]
    golden = golden.join(pl.read_csv(directory / "00/candidate.csv"), on="patient_id").rename(columns)
    register_starter(empty, tmp_path, golden, numeric=numeric, subgroups=["sex"])

    def read_batch(name):
        reader = pl.read_parquet if name.endswith("parquet") else pl.read_csv
        options = {} if name.endswith("parquet") else {"infer_schema_length": None}
        return reader(directory / name, **options).rename(columns).drop("label", strict=False)

    for month, name in enumerate(["01/batch.csv", "02/batch.csv", "03/batch.parquet"]):
        assert not evaluate_month(empty, month, read_batch(name)).fired, name
    in_other_units = read_batch("05/batch.csv").with_columns(pl.col("Lactate") * 2.2)
    assert "(Lactate)" in get_fired_texts(evaluate_month(empty, 3, in_other_units))["input-units"]
    assert "model-output" in evaluate_month(empty, 4, read_batch("07/batch.csv")).fired
