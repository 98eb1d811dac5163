"""`policy check` and `status` name the guards that a policy lacks."""

import pytest
import tomlkit

from governance.policy.guards import find_missing_guards
from governance.policy.schema import Policy
from governance.services.policy_draft import read_starter
from tests.helpers import run_command, run_json_command, write_policy
from tests.starter.helpers import DEVICE, register_starter


def find_missing_ids(rule_id, **changes):
    """Return the guards that the starter lacks once `rule_id` has `changes` or, without any, is deleted."""
    data = tomlkit.parse(read_starter("binary")).unwrap()
    (rule,) = [rule for rule in data["rules"] if rule["id"] == rule_id]
    rule.update(changes)
    if not changes:
        data["rules"].remove(rule)
    return [guard.id for guard in find_missing_guards(Policy.model_validate(data))]


@pytest.mark.parametrize(
    ("rule_id", "guard_id"),
    [
        ("floor", "candidate-sensitivity"),
        ("floor-interval", "candidate-interval"),
        ("specificity-floor", "candidate-specificity"),
        ("sensitivity-vs-released", "sensitivity-vs-released"),
        ("roc-auc-vs-reference", "roc-auc-vs-reference"),
        ("golden-reuse", "golden-reuse"),
        ("field-specificity", "field-specificity"),
        ("input-units", "input-units"),
    ],
)
def test_deleting_a_rule_names_its_guard(rule_id, guard_id):
    assert find_missing_ids(rule_id) == [guard_id]


def test_a_guard_is_matched_by_the_condition_and_outcome_of_a_rule():
    rule_id = "sensitivity-vs-released"
    assert find_missing_ids(rule_id, id="other", when="candidate_vs_released.fnr > 0.05") == []
    assert find_missing_ids(rule_id, when="candidate_vs_released.sensitivity > 0.03") == [rule_id]
    assert find_missing_ids(rule_id, then="CONDITIONAL APPROVAL") == [rule_id]
    assert find_missing_ids("unscored", when="field.sensitivity < 0.65") == ["alarm-budget", "unscored-cases"]


def test_policy_check_and_status_name_the_same_missing_guards(icu, tmp_path):
    register_starter(icu, tmp_path)
    path = write_policy(tmp_path)
    exit_code, result = run_json_command(None, "policy", "check", path)
    guard_ids = {guard["id"] for guard in result["missing_guards"]}
    assert exit_code == 0 and {"candidate-specificity", "alarm-budget", "field-subgroups"} <= guard_ids
    assert not guard_ids & {"candidate-sensitivity", "sensitivity-vs-reference", "field-sensitivity"}
    guards_by_device = {
        status["device"]: status["missing_guards"] for status in run_json_command(icu.home, "status")[1]
    }
    assert guards_by_device == {"icu": result["missing_guards"], DEVICE: []}
    for arguments in (("policy", "check", path), ("status", "icu"), ("status",)):
        output = run_command(icu.home, *arguments).stdout
        assert [guard_id for guard_id in guard_ids if guard_id not in output] == []


def test_either_calibration_rule_covers_the_guard():
    assert find_missing_ids("calibration-vs-released") == []
    assert find_missing_ids("brier-vs-released") == []
