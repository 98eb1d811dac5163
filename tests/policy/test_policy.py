import random
from zoneinfo import ZoneInfo

import pytest

from governance import RefusedError
from governance.filesystem import get_packaged_directory
from governance.periods import parse_period
from governance.policy.schema import Policy, parse_condition
from governance.toml_files import parse_toml, read_toml

STARTER_POLICY = (get_packaged_directory("config") / "policy.toml").read_text()


@pytest.mark.parametrize(
    "path",
    [
        get_packaged_directory("config") / "policy.toml",
        *get_packaged_directory("config").glob("examples/*.toml"),
    ],
)
def test_every_shipped_policy_is_valid_and_none_gates_on_mlcps(path):
    policy = read_toml(path, Policy)
    assert policy.mlcps.method == "sector"
    assert not [rule for rule in policy.rules if "mlcps" in rule.when]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threshold = 0.5", "treshold = 0.5", "device.treshold: unknown key; did you mean 'threshold'"),
        ("[columns]", "[colums]", "did you mean 'columns'"),
        ('hazard = "H-02"', 'hazzard = "H-02"', r"rules\[specificity\].hazzard: .*did you mean 'hazard'"),
        ("candidate.specificity", "candidate.specifity", "did you mean 'candidate.specificity'"),
        ("candidate.specificity", "canddate.specificity", "did you mean 'candidate'"),
        ("candidate.specificity", "candidate.mae", "a binary device has no figure candidate.mae"),
        ("candidate.specificity <", "candidate.specificity[sex=F] <", "'sex' is not among the subgroups"),
        ("< 0.60", "< 60", "between 0 and 1"),
        ("< 0.60", "< 0,60", "not a decimal number"),
        ("< 0.60", "< nan", "not a decimal number"),
        ("< 0.60", "== 0.60", "FIGURE OP NUMBER"),
        ("< 0.60", "< __import__('os')", "not a decimal number"),
        ('then = "REJECT"', 'then = "CLINICAL REVIEW"', "at least one REJECT rule"),
        ('id = "floor-interval"', 'id = "floor"', "two rules have the id 'floor'"),
        ("field.specificity", "candidate.specificity", "ALARM applies to the deployed version"),
        ("candidate.specificity", "estimated.specificity", "not valid in a candidate rule"),
        (
            'when = "drift.score >= 0.30"',
            'when = "drift.score >= 0.30"\nevidence = "confident"',
            "no interval",
        ),
        ('method = "sector"', "", "radius"),
        ('"UTC"', '"Mars/Olympus"', "not a time zone"),
        ('id = "my-model"', 'id = "../elsewhere"', "device.id"),
        ("\n[decay]", "\n[reference]\nspecificity = 0.9\n[decay]", "has no key sensitivity"),
        ("\n[decay]", "\n[reference]\nsensitivity = 1.2\n[decay]", "outside 0 to 1"),
        ('"UTC"', "“UTC”", "line 13, column 12.*found a left double quotation mark"),
        ("[decay]", "[decay", "not valid TOML.*line"),
    ],
)
def test_an_invalid_policy_is_refused_with_its_cause(old, new, message):
    assert old in STARTER_POLICY
    with pytest.raises(RefusedError, match=message):
        parse_toml(STARTER_POLICY.replace(old, new), Policy, "policy.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_policy_parses_identically_in_any_encoding_and_line_ending(tmp_path, encoding, newline):
    text = STARTER_POLICY.replace("My clinical model", "Modèle de Malmö – 38 °C")
    (tmp_path / "policy.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert (
        read_toml(tmp_path / "policy.toml", Policy).model_dump() == parse_toml(text, Policy, "").model_dump()
    )


def test_the_last_operator_is_used_because_a_group_name_may_contain_one():
    assert parse_condition("field.sensitivity[age=<=20]<=.5") == ("field.sensitivity[age=<=20]", "<=", 0.5)
    assert parse_condition("field.ppv[age=≥70] ≥ −1e-2") == ("field.ppv[age=≥70]", ">=", -0.01)


def test_a_mutated_condition_is_rejected_or_parsed_correctly():
    rng = random.Random(0)
    parsed_count = 0
    for _ in range(20_000):
        text = list("candidate.sensitivity[age=<=20] <= -0.015")
        for _ in range(rng.randint(1, 4)):
            index = rng.randrange(len(text))
            text[index : index + rng.randint(0, 2)] = rng.choice(["", *"<>=[].e-_ 9\n\0é٣"])
        try:
            figure, operator, limit = parse_condition(when := "".join(text))
        except ValueError:
            continue
        before, _, after = when.rpartition(operator)
        assert (before.strip(), float(after)) == (figure, limit)
        parsed_count += 1
    assert parsed_count > 1000


def test_a_period_includes_its_last_day_in_the_policy_timezone():
    period = parse_period("2026-03-01/2026-03-31", ZoneInfo("Europe/Stockholm"))
    assert (period.start.isoformat(), period.end.isoformat(), period.label) == (
        "2026-02-28T23:00:00+00:00",
        "2026-03-31T22:00:00+00:00",
        "2026-03-01/2026-03-31",
    )


@pytest.mark.parametrize(
    "text", ["2026-03", "2026-03-31/2026-03-01", "2026-02-01/2026-02-30", "03/04/2026", "/"]
)
def test_an_invalid_period_is_refused(text):
    with pytest.raises(RefusedError):
        parse_period(text)
