import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governance.metrics.results import Figure
from governance.policy.rule_inputs import RuleInputs
from governance.policy.rules import (
    apply_rules,
    compute_alarm_status,
    compute_decision,
    evaluate_rule,
)
from governance.policy.schema import Policy

FLOOR_RULE = {"id": "floor", "when": "candidate.sensitivity < 0.65", "then": "REJECT"}
SCOPES = frozenset({"candidate", "candidate_vs_reference", "field", "drift", "estimated"})


def create_policy(*rules):
    numbered_rules = [{"id": f"r{number}", **rule} for number, rule in enumerate(rules)]
    return Policy.model_validate({"device": {"id": "d"}, "rules": [*numbered_rules, FLOOR_RULE]})


def evaluate_state(when, figure, *, then="ALARM", evidence="estimate", other_figures=(), **inputs):
    policy = create_policy({"when": when, "then": then, "evidence": evidence})
    rule = policy.rules[0]
    figures = dict(other_figures) | ({rule.comparison.figure: figure} if figure else {})
    return evaluate_rule(rule, RuleInputs(figures, SCOPES, **inputs), policy).state


def create_figure(low, value, high, n=100):
    return Figure(value=value, low=low, high=high, n=n)


@pytest.mark.parametrize(
    ("operator", "expected"), [("<", "passed"), ("<=", "fired"), (">", "passed"), (">=", "fired")]
)
def test_a_rounding_error_does_not_cross_a_limit(operator, expected):
    when = f"candidate_vs_reference.sensitivity {operator} -0.015"
    assert evaluate_state(when, Figure(value=0.708 - 0.723), then="REJECT") == expected


@pytest.mark.parametrize(
    ("figure", "estimate", "confident", "cautious"),
    [
        (create_figure(0.70, 0.75, 0.80), "passed", "passed", "passed"),
        (create_figure(0.62, 0.67, 0.72), "passed", "passed", "fired"),
        (create_figure(0.58, 0.63, 0.68), "fired", "passed", "fired"),
        (create_figure(0.50, 0.55, 0.60), "fired", "fired", "fired"),
        (Figure(value=0.9, supplied=True), "passed", "undetermined", "undetermined"),
        (Figure(reason="no positives"), *["undetermined"] * 3),
        (None, *["undetermined"] * 3),
        (create_figure(0.70, 0.95, 0.99, n=29), *["passed"] * 3),
        (create_figure(0.60, 0.90, 0.99, n=29), *["undetermined"] * 3),
        (create_figure(0.10, 0.30, 0.60, n=29), *["fired"] * 3),
    ],
)
def test_each_evidence_mode_uses_its_part_of_the_interval(figure, estimate, confident, cautious):
    modes = ("estimate", "confident", "cautious")
    assert [evaluate_state("field.sensitivity < 0.65", figure, evidence=mode) for mode in modes] == [
        estimate,
        confident,
        cautious,
    ]


def test_with_too_few_labels_a_rule_can_fire_but_not_pass():
    when = "field.sensitivity < 0.65"
    low_coverage = {"field": 0.79}
    assert evaluate_state(when, create_figure(0.7, 0.8, 0.9), coverage=low_coverage) == "undetermined"
    assert evaluate_state(when, create_figure(0.4, 0.5, 0.6), coverage=low_coverage) == "fired"
    assert evaluate_state(when, create_figure(0.7, 0.8, 0.9), coverage={"field": 0.8}) == "passed"


def test_the_alert_rate_needs_scores_but_no_labels():
    when = "field.alert_rate > 0.5"
    rate = create_figure(0.2, 0.3, 0.4)
    assert evaluate_state(when, rate, coverage={"field": 0}) == "passed"
    assert evaluate_state(when, rate, coverage={"field": 0}, scored=0.5) == "undetermined"


def test_an_estimate_can_fire_but_never_passes_and_is_skipped_once_labels_arrive():
    when = "estimated.sensitivity < 0.65"
    above_limit = create_figure(0.7, 0.8, 0.9)
    below_limit = create_figure(0.4, 0.5, 0.6)
    assert evaluate_state(when, below_limit, coverage={"field": 0}) == "fired"
    assert evaluate_state(when, above_limit, coverage={"field": 0}) == "undetermined"
    assert evaluate_state(when, below_limit, coverage={"field": 1}) == "skipped"


def test_a_small_worst_group_does_not_hide_a_large_one_below_the_limit():
    large_groups = {"field.sensitivity[site=b]": create_figure(0.55, 0.6, 0.64, n=400)}
    small_group = create_figure(0.1, 0.3, 0.7, n=10)
    assert evaluate_state("field.sensitivity.worst < 0.65", small_group) == "undetermined"
    assert (
        evaluate_state("field.sensitivity.worst < 0.65", small_group, other_figures=large_groups) == "fired"
    )


def test_a_scope_that_does_not_exist_yet_is_skipped():
    assert evaluate_state("field_vs_previous.sensitivity < 0", None) == "skipped"


def test_when_no_rule_applies_nothing_is_approved_or_cleared():
    policy = Policy.model_validate(
        {"device": {"id": "d"}, "rules": [{**FLOOR_RULE, "when": "candidate_vs_released.sensitivity < 0"}]}
    )
    inputs = RuleInputs({}, SCOPES)
    results = apply_rules(policy, [inputs], inputs)
    assert (compute_decision(results)[0], compute_alarm_status(results)) == (
        "CLINICAL REVIEW",
        "UNDETERMINED",
    )


METRICS = ("sensitivity", "specificity", "roc_auc")
proportions = st.integers(0, 100).map(lambda percent: percent / 100)
floor_rules = st.fixed_dictionaries(
    {
        "when": st.builds(
            "candidate.{} {} {}".format, st.sampled_from(METRICS), st.sampled_from(["<", "<="]), proportions
        ),
        "then": st.sampled_from(["REJECT", "CLINICAL REVIEW", "CONDITIONAL APPROVAL"]),
        "evidence": st.sampled_from(["estimate", "confident", "cautious"]),
    }
)
intervals = st.tuples(st.lists(proportions, min_size=3, max_size=3).map(sorted), st.integers(5, 60))


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(st.lists(floor_rules, max_size=5), st.tuples(*[intervals] * 3), st.sampled_from(METRICS), proportions)
def test_making_a_figure_worse_never_improves_a_decision(rules, values, metric, loss):
    policy = create_policy(*rules)

    def compute_severity(loss):
        figures = {
            f"candidate.{name}": create_figure(*(bound - loss * (name == metric) for bound in bounds), n)
            for name, (bounds, n) in zip(METRICS, values, strict=True)
        }
        return compute_decision(apply_rules(policy, [RuleInputs(figures, SCOPES)], None))[0].severity

    assert compute_severity(loss) >= compute_severity(0)
