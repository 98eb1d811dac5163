import json

import numpy as np
import polars as pl
import pytest

from governance import GovernanceError, RefusedError
from governance.filesystem import get_packaged_directory
from tests.helpers import simulate_candidate, simulate_cohort, write_policy

JAN, FEB, MAR = "2026-01-01/2026-01-31", "2026-02-01/2026-02-28", "2026-03-01/2026-03-31"


def format_rule(id, when, then="ALARM"):
    return f'[[rules]]\nid = "{id}"\nwhen = "{when}"\nthen = "{then}"\n'


def test_paths_pandas_and_polars_give_the_same_figures(icu, tmp_path):
    cases = simulate_cohort("jan")
    cases.write_csv(tmp_path / "batch.csv")
    sources = cases, cases.to_pandas(), tmp_path / "batch.csv"
    results = [icu.evaluate("icu", batch=source, period=JAN, correction=True) for source in sources]
    batch_figures = [
        {name: figure for name, figure in result.figures.items() if name.startswith(("field.", "drift."))}
        for result in results
    ]
    assert batch_figures[0] == batch_figures[1] == batch_figures[2]
    assert batch_figures[0]["field.sensitivity"].value == 0.8


def test_a_duplicate_returns_its_entry_after_a_policy_change_until_it_is_retested(icu, tmp_path):
    submission = {
        "candidate": simulate_candidate(0.78),
        "version": "v1",
        "batch": simulate_cohort("jan"),
        "period": JAN,
    }
    first = icu.evaluate("icu", **submission)
    icu.register(write_policy(tmp_path, floor=0.79), reason="A stricter floor.")
    duplicate = icu.evaluate("icu", **submission)
    assert (duplicate.seq, duplicate.decision, duplicate.repeated) == (first.seq, "APPROVE", True)
    assert icu.evaluate("icu", candidate=simulate_candidate(0.78).reverse(), version="v1").seq == first.seq

    retest = icu.evaluate("icu", **submission, retest="Under the new floor.")
    assert (retest.decision, retest.corrects, retest.retest) == ("REJECT", [1], "Under the new floor.")
    assert not icu.gate("icu", "v1")


@pytest.mark.parametrize("change", [{"candidate": simulate_candidate(seed=1)}, {"threshold": 0.4999}])
def test_a_name_cannot_be_used_for_another_model(icu, change):
    with pytest.raises(RefusedError, match="pass a new name"):
        icu.evaluate("icu", **{"candidate": simulate_candidate(), "version": "v0", **change})


def test_a_refusal_is_logged_without_its_value_and_leaves_no_iteration_or_file(icu):
    expected_files = set((icu.home / "evidence").glob("??/*"))
    bad = simulate_cohort("jan").with_columns(
        lactate=pl.when(pl.col("id") == "jan-4").then(pl.lit("secret")).otherwise(pl.lit("1"))
    )
    with pytest.raises(RefusedError, match=r"column 'lactate', row 5.*secret"):
        icu.evaluate("icu", candidate=simulate_candidate(seed=1), batch=bad)
    refusal = icu.log.find_last()
    assert (refusal["kind"], refusal["column"], refusal["row"]) == ("refusal", "lactate", 5)
    assert "secret" not in json.dumps(refusal)
    assert icu.status("icu").iterations == 1
    assert set((icu.home / "evidence").glob("??/*")) == expected_files


@pytest.mark.parametrize(
    ("submission", "message"),
    [
        ({}, "nothing to evaluate"),
        ({"batch": simulate_cohort("jan"), "version": "v0"}, "--scored-by"),
        ({"candidate": simulate_candidate(), "period": JAN}, "describe a batch"),
        ({"batch": simulate_cohort("jan"), "scored_by": "v9"}, "no version of that name"),
        ({"candidate": simulate_candidate(), "threshold": float("nan")}, "finite"),
        ({"candidate": simulate_candidate(), "version": "a\nb"}, "printable"),
        ({"figures": {"candidate.sensitivity": 0.99}}, "is computed from the submitted data"),
        ({"batch": "no/such/file.csv"}, "cannot be read"),
    ],
)
def test_an_invalid_submission_is_refused(icu, submission, message):
    with pytest.raises(RefusedError, match=message):
        icu.evaluate("icu", **submission)


def test_periods_may_not_overlap_unless_the_later_is_a_correction(icu):
    icu.evaluate("icu", batch=simulate_cohort("jan", shift=1), period=JAN)
    with pytest.raises(RefusedError, match=r"overlaps 2026-01-01/2026-01-31 \(iteration 1\)"):
        icu.evaluate("icu", batch=simulate_cohort("feb"), period="2026-01-31/2026-02-28")
    assert icu.evaluate("icu", batch=simulate_cohort("jan"), period=JAN, correction=True).corrects == [1]
    assert [point.iteration for point in icu.figure_history("icu", "drift.score")] == [2]
    assert icu.evaluate("icu", candidate=simulate_candidate(seed=1)).decision == "APPROVE"
    assert icu.replay("icu").differences == []


def test_batches_are_ordered_by_period_and_every_candidate_gets_the_latest_drift(icu):
    icu.evaluate("icu", batch=simulate_cohort("mar", shift=1), period=MAR)
    icu.evaluate("icu", batch=simulate_cohort("jan", sensitivity=0.9), period=JAN)
    candidate_only = icu.evaluate("icu", candidate=simulate_candidate(seed=1))
    assert (candidate_only.decision, candidate_only.latest_batch, candidate_only.alarm) == (
        "CONDITIONAL APPROVAL",
        1,
        None,
    )
    with_old_batch = icu.evaluate(
        "icu", candidate=simulate_candidate(seed=2), batch=simulate_cohort("feb"), period=FEB
    )
    assert (with_old_batch.decision, with_old_batch.previous_batch) == ("CONDITIONAL APPROVAL", 2)
    assert with_old_batch.figures["field_vs_previous.sensitivity"].value == pytest.approx(-0.1)
    assert icu.replay("icu").differences == []


def test_a_time_column_gives_the_period_in_the_policy_timezone(empty, tmp_path):
    policy = write_policy(tmp_path, device='timezone = "Asia/Tokyo"', columns='time = "admitted"')
    empty.register(policy, golden=simulate_cohort("golden"), in_use="v0")
    batch = simulate_cohort("jan").with_columns(
        admitted=pl.Series(["2026-01-02 01:00", "2026-01-30 23:00"] * 300)
    )
    period = empty.evaluate("icu", batch=batch).period
    assert (period.label, period.source, period.start.hour) == ("2026-01-02/2026-01-30", "time column", 15)


@pytest.mark.parametrize(
    "batch",
    [
        simulate_cohort("jan").filter(label=0),
        simulate_cohort("jan", sensitivity=1).slice(1, 5),
        simulate_cohort("jan").drop("label"),
        simulate_cohort("jan").with_columns(label=pl.when(pl.int_range(600) < 300).then("label")),
        simulate_cohort("jan").with_columns(label=pl.when(pl.col("score") >= 0.5).then("label")),
        simulate_cohort("jan").with_columns(
            score=pl.when(pl.int_range(600) < 300).then("score").otherwise(np.inf)
        ),
    ],
    ids=["no positives", "five rows", "no labels", "half pending", "only flagged reviewed", "half unscored"],
)
def test_missing_evidence_never_gives_clear(icu, batch):
    assert icu.evaluate("icu", batch=batch).alarm == "UNDETERMINED"


def test_a_model_without_positive_predictions_is_rejected_and_undefined_figures_have_reasons(icu):
    entry = icu.evaluate("icu", candidate=simulate_candidate().with_columns(score=0.1))
    assert (entry.decision, entry.figures["candidate.roc_auc"].value) == ("REJECT", 0.5)
    assert entry.figures["candidate.ppv"].reason and entry.figures["candidate.msd_score"].reason


def test_one_bad_site_fires_a_rule_on_the_worst_group(icu, tmp_path):
    icu.register(
        write_policy(tmp_path, extra=format_rule("worst", "field.sensitivity.worst < 0.6")), reason="By site."
    )
    good, bad = (
        simulate_cohort("a", rows=3000).with_columns(site=pl.lit("north")),
        simulate_cohort("b", sensitivity=0.4),
    )
    entry = icu.evaluate("icu", batch=pl.concat([good, bad.with_columns(site=pl.lit("south"))]))
    assert entry.fired == ["worst"]
    assert "site: south" in entry.rules[-1].why


def test_entry_size_is_bounded_for_many_rows_and_columns(empty, tmp_path):
    names, rng = [f"x{number}" for number in range(61)], np.random.default_rng(0)
    policy = write_policy(tmp_path)
    policy.write_text(
        policy.read_text().replace('["heart_rate", "lactate", "creatinine"]', json.dumps(names))
    )

    def create_wide_cohort(name, rows):
        return simulate_cohort(name, rows=rows).with_columns(**{column: rng.random(rows) for column in names})

    empty.register(policy, golden=create_wide_cohort("golden", 600), in_use="v0")
    entry = empty.evaluate("icu", batch=create_wide_cohort("jan", 150_000))
    assert (entry.batch.summary.rows, len(entry.batch.features)) == (150_000, 61)
    assert len(json.dumps(empty.log.get(entry.seq))) < 60_000


def test_training_overlap_rejects_a_candidate_even_if_resubmitted_without_training_ids(icu):
    clean = icu.evaluate(
        "icu", candidate=simulate_candidate(seed=1), training=simulate_cohort("train").select("id")
    )
    assert (clean.decision, clean.candidate.training_cases, "training" in clean.evidence) == (
        "APPROVE",
        600,
        True,
    )
    overlapping_ids = pl.concat([simulate_cohort("train"), simulate_cohort("golden").head(2)]).select("id")
    entry = icu.evaluate("icu", candidate=simulate_candidate(seed=2), version="v2", training=overlapping_ids)
    assert (entry.decision, entry.fired, entry.figures["golden.overlap"].value) == (
        "REJECT",
        ["training-overlap"],
        2,
    )
    assert icu.evaluate("icu", candidate=simulate_candidate(seed=2), version="renamed").decision == "REJECT"
    assert (
        icu.evaluate(
            "icu", batch=pl.concat([simulate_cohort("jan"), simulate_cohort("golden").head(7)])
        ).batch.golden_overlap
        == 7
    )


def test_labels_for_a_case_in_two_batches_need_their_iteration_and_corrections_are_counted(icu):
    for seed, period in enumerate((JAN, FEB)):
        icu.evaluate("icu", batch=simulate_cohort("same", seed=seed).drop("label"), period=period)
    outcomes = simulate_cohort("same").select("id", "label")
    with pytest.raises(RefusedError, match="--iteration"):
        icu.labels("icu", outcomes)
    with pytest.raises(RefusedError, match="no id is in any batch"):
        icu.labels("icu", simulate_cohort("other"))
    (first,) = icu.labels("icu", outcomes, 2)
    (flipped,) = icu.labels("icu", outcomes.head(10).with_columns(label=1 - pl.col("label")), 2)
    assert (first.iteration, flipped.labels.corrected, flipped.batch.summary.labelled) == (2, 10, 600)
    assert icu.labels("icu", outcomes, 2)[0].labels.corrected == 10


def test_slow_decay_accumulates_to_an_alarm_that_no_single_batch_raises(empty, tmp_path):
    policy = write_policy(tmp_path, extra=format_rule("decay", "decay.sensitivity >= 1"))
    empty.register(policy, golden=simulate_cohort("golden", rows=3000), in_use="v0")
    fired = [
        empty.evaluate("icu", batch=simulate_cohort(f"m{n}", rows=450, sensitivity=0.73)).fired
        for n in range(6)
    ]
    assert (fired[0], fired[-1]) == ([], ["decay"])
    assert empty.replay("icu").differences == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"candidate.sensitivity": 72.3}', "between 0 and 1"),
        ('{"candidate.sensitivity": NaN}', "finite"),
        ('{"candidate.sensitivity": true}', "valid number"),
        ('{"candidate.sensitivty": 0.7}', "did you mean"),
        ('{"candidate.sensitivity": 0.5, "candidate.sensitivity": 0.9}', "is duplicated"),
        ('{"candidate_vs_reference.sensitivity": 0}', "derived from other figures"),
        ('{"candidate.sensitivity": {"value": 0.7, "low": 0.8, "high": 0.9}}', "outside its interval"),
        ("[0.7]", "one JSON object"),
        ("{}", "no figures"),
        ("{", "not valid JSON"),
    ],
)
def test_invalid_supplied_figures_are_refused(empty, tmp_path, text, message):
    empty.register(get_packaged_directory("config") / "examples/aegis-sepsis.toml")
    (tmp_path / "figures.json").write_text(text)
    with pytest.raises(RefusedError, match=f"figures.json.*{message}"):
        empty.evaluate("aegis-sepsis", figures=tmp_path / "figures.json")


def test_a_declared_figure_is_supplied_beside_the_measured_ones_and_its_absence_never_approves(icu, tmp_path):
    declared = "[supplied.explainability]\nrange = [0, 1]\n" + format_rule(
        "x", "candidate.explainability < 0.5", "REJECT"
    )
    icu.register(write_policy(tmp_path, extra=declared), reason="Explanations matter.")
    assert icu.evaluate("icu", candidate=simulate_candidate(seed=1)).decision == "CLINICAL REVIEW"
    entry = icu.evaluate(
        "icu", candidate=simulate_candidate(seed=2), figures={"candidate.explainability": 0.7}
    )
    assert (entry.decision, entry.figures["candidate.explainability"].supplied) == ("APPROVE", True)
    assert not entry.figures["candidate.sensitivity"].supplied


def test_a_truncated_log_fails_the_gate(icu):
    database = icu.home / "audit.db"
    old_database = database.read_bytes()
    icu.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    icu.log.close()
    database.write_bytes(old_database)
    with pytest.raises(GovernanceError, match="checkpoint"):
        icu.gate("icu", "v0")
