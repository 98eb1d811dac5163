"""Every directory of the shared export cases, through the public interface."""

import tomllib

import pytest

from governance import RefusedError
from tests.helpers import run_command

PERIOD = "2026-01-01/2026-01-31"


@pytest.fixture
def exports_directory(shared):
    return shared / "cases/exports"


@pytest.fixture
def register(exports_directory, empty):
    def register_case(name, policy=None):
        directory = exports_directory / name
        return empty.register(
            policy or directory / "policy.toml", golden=directory / "golden.csv", in_use="v1"
        )

    return register_case


@pytest.fixture
def evaluate(exports_directory, empty, register):
    """Return a function that registers a case, evaluates its batch and checks that the entry replays."""

    def evaluate_case(name, policy=None):
        register(name, policy)
        entry = empty.evaluate("m", batch=next((exports_directory / name).glob("batch.*")), period=PERIOD)
        assert empty.replay("m").differences == []
        return entry

    return evaluate_case


@pytest.mark.parametrize(
    "name", ["stray-quote-drops-rows", "quotes-in-unused-text", "export-furniture", "label-in-exponent-form"]
)
def test_an_export_gives_all_of_its_cases(evaluate, name):
    entry = evaluate(name)
    assert (entry.batch.summary.rows, entry.figures["field.sensitivity"].value) == (100, 0.75)


@pytest.mark.parametrize(
    ("name", "cause", "column", "row"),
    [
        ("xlsx-uncalculated-formulas", "never calculated", "score", 2),
        ("total-row", "total or subtotal", "score", 102),
        ("misleading-refusal", "comment", None, 1),
    ],
)
def test_an_export_is_refused_with_its_real_cause(evaluate, empty, name, cause, column, row):
    with pytest.raises(RefusedError, match=cause) as excinfo:
        evaluate(name)
    assert (excinfo.value.column, excinfo.value.row, empty.status("m").iterations) == (column, row, 0)


@pytest.mark.parametrize("name", ["unnamed-id-column", "identical-duplicate-column"])
def test_a_golden_set_with_an_unusual_header_is_registered(register, name):
    assert register(name).golden.rows == 100


def test_a_graded_label_takes_a_list_of_positive_values(register):
    assert register("graded-label").golden.positives == 37


def test_merged_cells_give_the_figures_of_the_clean_file(evaluate, exports_directory, empty):
    merged = evaluate("xlsx-merged-cells")
    clean = empty.evaluate(
        "m", batch=exports_directory / "xlsx-merged-cells/clean.csv", period=PERIOD, correction=True
    )
    assert merged.alarm == clean.alarm == "ALARM"
    names = [name for name in clean.figures if name.startswith("field.")]
    assert [merged.figures[name] for name in names] == [clean.figures[name] for name in names]


@pytest.mark.parametrize("name", ["category-spelling", "rare-categories-drift", "float-noise-drift"])
def test_equal_distributions_show_no_drift(evaluate, name):
    assert evaluate(name).figures["drift.score"].value == 0


def test_low_scores_for_positive_cases_need_the_direction_setting(evaluate, exports_directory, tmp_path):
    with pytest.raises(RefusedError, match='score_direction = "lower"'):
        evaluate("low-score-is-positive")
    text = (exports_directory / "low-score-is-positive/policy.toml").read_text()
    (policy := tmp_path / "policy.toml").write_text(
        text.replace("[device]", '[device]\nscore_direction = "lower"')
    )
    entry = evaluate("low-score-is-positive", policy)
    assert (entry.figures["field.sensitivity"].value, entry.batch.threshold) == (0.75, 0.5)


def test_a_blank_subgroup_column_is_undetermined(evaluate):
    assert evaluate("worst-without-evidence").alarm == "UNDETERMINED"


def test_scores_on_another_scale_are_not_cleared(evaluate):
    assert evaluate("score-scale").alarm == "ALARM"


def test_the_summary_names_a_feature_that_is_wholly_missing(register, exports_directory, empty):
    register("summary-hides-missing")
    batch = exports_directory / "summary-hides-missing/batch.csv"
    output = run_command(empty.home, "evaluate", "m", "--batch", batch, "--period", PERIOD).stdout
    assert any("lactate" in line and "missing" in line for line in output.splitlines()), output


def test_a_draft_finds_the_label_and_the_column_types(exports_directory, empty):
    text = run_command(empty.home, "policy", "draft", exports_directory / "draft-guesses/golden.csv").stdout
    columns = tomllib.loads(text)["columns"]
    assert columns["label"] == "labels"
    assert "vessels" in columns["numeric"] and "score_text" in columns["categorical"]
    missing = columns["missing"]
    assert "?" in (missing if isinstance(missing, list) else missing["vessels"])
