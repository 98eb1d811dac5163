import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256

import pytest
from sqlalchemy import text

from governance import RefusedError
from governance.errors import NotAllowedError
from governance.history.registry import SIGNED_ACTION_KINDS
from governance.services.signed_actions.registry import SIGNED_ACTIONS
from tests.helpers import (
    PASSWORD,
    create_signer,
    run_command,
    simulate_candidate,
    simulate_cohort,
    write_policy,
)

PLAN = {
    "cause": "A feed.",
    "action": "Repaired.",
    "owner": "Quality",
    "reportability": "No.",
    "effectiveness": "Yes.",
}


def submit_held_candidate(workspace, version="held", seed=0):
    entry = workspace.evaluate("icu", candidate=simulate_candidate(0.7, seed), version=version)
    assert (entry.decision, workspace.gate("icu", version).exit_code) == ("CLINICAL REVIEW", 3)
    return entry


def test_accepting_releases_a_held_version_with_a_signature_bound_to_its_entry(reviewed):
    held = submit_held_candidate(reviewed)
    alarm = reviewed.evaluate("icu", batch=simulate_cohort("jan", sensitivity=0.5, shift=1))
    signed_entry = reviewed.accept("icu", "held", create_signer(reason="Fewer false alerts."))
    assert reviewed.gate("icu", "held")
    assert (signed_entry.alarms, signed_entry.conditions) == ([alarm.seq], ["drift"])
    ((body,),) = reviewed.log.fetch_rows(text(f"SELECT body FROM audit_entries WHERE seq = {held.seq}"))
    signature = signed_entry.signature
    assert (signature.signed_seq, signature.signed_sha256) == (held.seq, sha256(body.encode()).hexdigest())
    assert (signature.full_name, signature.reason, signed_entry.actor.authenticated) == (
        "Clinical Reviewer",
        "Fewer false alerts.",
        True,
    )
    assert reviewed.standing("icu", signed_entry.time).released.actor["name"] == "reviewer"

    reviewed.close_conditions("icu", "held", create_signer())
    assert [item.kind for item in reviewed.status("icu").waiting] == ["alarm", "capa"]


def test_a_held_version_expires_when_a_later_one_is_released(reviewed):
    submit_held_candidate(reviewed)
    reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="later")
    with pytest.raises(RefusedError, match="not held"):
        reviewed.accept("icu", "held", create_signer())


@pytest.mark.parametrize(
    "change",
    [{"floor": 0.75}, {"extra": '[supplied.x]\n[[rules]]\nid="x"\nwhen="candidate.x < 1"\nthen="REJECT"'}],
)
def test_no_signature_overrides_a_fired_or_undetermined_reject_rule(reviewed, tmp_path, change):
    submit_held_candidate(reviewed)
    reviewed.register(write_policy(tmp_path, **change), reason="Stricter.")
    reviewed.approve_policy("icu", create_signer())
    with pytest.raises(RefusedError, match="cannot be accepted"):
        reviewed.accept("icu", "held", create_signer())
    assert (reviewed.log.find_last()["kind"], reviewed.gate("icu", "held").allowed) == ("refusal", False)


def reject_candidate(workspace, rejection):
    """Submit version `bad`, have it rejected, declined or rolled back, and return its scores."""
    scores = simulate_candidate({"rejected": 0.6, "declined": 0.7, "rolled back": 0.85}[rejection])
    workspace.evaluate(
        "icu", candidate=scores, version="bad", batch=simulate_cohort("jan"), period="2026-01-01/2026-01-31"
    )
    if rejection == "declined":
        workspace.decline("icu", "bad", create_signer())
    elif rejection == "rolled back":
        workspace.roll_back("icu", "v0", create_signer())
    return scores


@pytest.mark.parametrize("rejection", ["rejected", "declined", "rolled back"])
@pytest.mark.parametrize("policy", ["the same", "loosened unsigned", "loosened and signed"])
def test_no_resubmission_of_a_rejected_version_passes_the_gate(reviewed, tmp_path, rejection, policy):
    scores = reject_candidate(reviewed, rejection)
    if policy != "the same":
        relaxed_policy = write_policy(tmp_path, floor=0.1)
        relaxed_policy.write_text(relaxed_policy.read_text().replace("-0.05", "-0.9"))
        assert not reviewed.register(relaxed_policy, reason="Looser.").in_force
    if policy == "loosened and signed":
        reviewed.approve_policy("icu", create_signer())
    scores.write_csv(tmp_path / "scores.csv")
    attempts = [
        {
            "candidate": scores,
            "version": "bad",
            "batch": simulate_cohort("jan"),
            "period": "2026-01-01/2026-01-31",
        },
        {"candidate": scores, "version": "bad"},
        {"candidate": scores, "version": "bad", "retest": "Once more."},
        {"candidate": scores, "version": "bad", "batch": simulate_cohort("feb")},
        {"candidate": scores, "version": "renamed"},
        {"candidate": scores.reverse(), "version": "reordered"},
        {"candidate": tmp_path / "scores.csv", "version": "saved again"},
        {"candidate": scores, "version": "perturbed", "threshold": 0.49999},
        {"candidate": scores},
    ]
    for attempt in attempts:
        entry = reviewed.evaluate("icu", **attempt)
        assert not reviewed.gate("icu", entry.version), attempt
    assert reviewed.gate("icu", "v0")
    with pytest.raises(RefusedError):
        reviewed.roll_back("icu", "bad", create_signer())
    with pytest.raises(RefusedError):
        reviewed.deployed("icu", "bad")
    with pytest.raises(RefusedError, match="--in-use applies only to a new device"):
        reviewed.register(write_policy(tmp_path), in_use="bad", reason="It is live.")


def test_a_rollback_withdraws_every_version_released_since(reviewed):
    for number in (1, 2):
        reviewed.evaluate("icu", candidate=simulate_candidate(seed=number), version=f"v{number}")
    assert reviewed.roll_back("icu", "v0", create_signer()).withdrawn == ["v2", "v1"]
    resubmitted = reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1 again")
    assert (resubmitted.decision, "rolled back as v1" in resubmitted.holds[0]) == ("CLINICAL REVIEW", True)


def test_only_a_signed_action_ends_a_suspension(reviewed):
    reviewed.suspend("icu", create_signer())
    assert reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1").decision == "APPROVE"
    reviewed.roll_back("icu", "v0", create_signer())
    assert (reviewed.gate("icu", "v0").exit_code, reviewed.gate("icu", "v1").exit_code) == (4, 4)
    reviewed.resume("icu", create_signer())
    assert reviewed.gate("icu", "v0")


def test_a_reject_during_an_alarm_freezes_releases_until_the_capa_is_closed(reviewed):
    alarm = reviewed.evaluate("icu", batch=simulate_cohort("jan", sensitivity=0.5))
    assert reviewed.evaluate("icu", batch=simulate_cohort("feb")).alarm == "CLEAR"
    assert reviewed.status("icu").alarm == "ALARM"
    rejected = reviewed.evaluate("icu", candidate=simulate_candidate(0.5))
    assert (alarm.capa, rejected.capa) == ("CAPA-1", "CAPA-1")
    assert reviewed.open_capa("icu").raised_by == [alarm.seq, rejected.seq]

    with pytest.raises(RefusedError, match="cause, action, owner, reportability, effectiveness"):
        reviewed.close_capa("icu", create_signer())
    for field_name, field_text in PLAN.items():
        reviewed.update_capa("icu", create_signer(), **{field_name: field_text})
    with pytest.raises(RefusedError, match="acknowledge it first"):
        reviewed.close_capa("icu", create_signer())
    assert reviewed.acknowledge("icu", create_signer()).alarms == [alarm.seq]
    assert reviewed.evaluate("icu", candidate=simulate_candidate(seed=1)).decision == "CLINICAL REVIEW"

    assert reviewed.close_capa("icu", create_signer()).plan.model_dump(exclude={"due"}) == PLAN
    assert reviewed.evaluate("icu", candidate=simulate_candidate(seed=2)).decision == "APPROVE"
    assert reviewed.status("icu").waiting == []
    assert reviewed.evaluate("icu", candidate=simulate_candidate(0.4)).capa == "CAPA-2"
    assert reviewed.open_capa("icu").plan.cause == ""
    assert reviewed.replay("icu").differences == []


def test_an_alarm_after_the_expected_entry_is_not_acknowledged(reviewed):
    expected_seq = reviewed.evaluate("icu", batch=simulate_cohort("jan", sensitivity=0.5)).seq
    reviewed.evaluate("icu", batch=simulate_cohort("feb", sensitivity=0.1))
    with pytest.raises(RefusedError, match="changed since it was shown"):
        reviewed.acknowledge("icu", replace(create_signer(), seen=expected_seq))


def test_self_review_is_refused_unless_the_active_policy_allows_it(reviewed, tmp_path):
    author_workspace = reviewed.login("reviewer", PASSWORD)
    submit_held_candidate(author_workspace)
    author_workspace.register(
        write_policy(tmp_path, device="self_review = true"), reason="One person does both."
    )
    for sign_own_entry in (
        lambda: author_workspace.accept("icu", "held", create_signer()),
        lambda: author_workspace.approve_policy("icu", create_signer()),
    ):
        with pytest.raises(NotAllowedError, match="another reviewer"):
            sign_own_entry()
    author_workspace.accounts.add("second-reviewer", PASSWORD, roles=["reviewer"])
    author_workspace.approve_policy("icu", create_signer("second-reviewer"))
    assert author_workspace.accept("icu", "held", create_signer()).signature.self_review


@pytest.mark.parametrize("role", ["viewer", "submitter", "admin"])
def test_only_reviewers_sign(reviewed, role):
    reviewed.login("reviewer", PASSWORD).accounts.add(role, PASSWORD, roles=[role])
    with pytest.raises(NotAllowedError, match="reviewer"):
        reviewed.suspend("icu", create_signer(role))


def test_a_signature_needs_a_reason(reviewed):
    with pytest.raises(RefusedError, match="requires a reason"):
        reviewed.suspend("icu", create_signer(reason=" "))
    assert not reviewed.status("icu").suspended


def raise_alarm(workspace, name="late"):
    entry = workspace.evaluate("icu", batch=simulate_cohort(name, sensitivity=0.4))
    assert entry.alarm == "ALARM"
    return entry


def test_an_acceptance_is_refused_after_an_alarm_that_the_review_did_not_show(reviewed):
    submit_held_candidate(reviewed)
    assert reviewed.review("icu", "held").alarms == []
    alarm = raise_alarm(reviewed)
    reviewed.update_capa("icu", create_signer(), cause="An unrelated signature does not refresh the review.")
    with pytest.raises(RefusedError, match="changed since it was shown"):
        reviewed.accept("icu", "held", create_signer())
    assert not reviewed.gate("icu", "held")
    assert reviewed.review("icu", "held").alarms == [alarm.seq]
    assert reviewed.accept("icu", "held", create_signer()).alarms == [alarm.seq]


@pytest.mark.parametrize("command", [["review", "accept", "icu", "held"], ["suspend", "icu"]])
def test_a_command_is_refused_if_an_alarm_arrives_while_it_waits_for_the_password(reviewed, command):
    submit_held_candidate(reviewed)
    arguments = ["--home", str(reviewed.home), *command, "--user", "reviewer", "--reason", "Checked."]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "governance", *arguments], text=True, **pipes) as process:
        assert process.stdout.readline()
        raise_alarm(reviewed)
        _, stderr = process.communicate(PASSWORD + "\n", timeout=300)
    assert (process.returncode, "changed since it was shown" in stderr) == (2, True)
    assert (reviewed.status("icu").held, reviewed.status("icu").suspended) == (["held"], False)


def test_a_capa_field_is_cleared_by_empty_text_and_an_unchanged_plan_is_not_signed(reviewed):
    raise_alarm(reviewed)
    reviewed.update_capa("icu", create_signer(), **PLAN)
    with pytest.raises(RefusedError, match="would not change"):
        reviewed.update_capa("icu", create_signer(), **PLAN)
    signed_entry = reviewed.update_capa("icu", create_signer(reason="a\r\nb"), cause="", action="c\r\nd")
    assert signed_entry.plan.model_dump(exclude={"due"}) == PLAN | {"cause": "", "action": "c\nd"}
    assert signed_entry.signature.reason == "a\nb"


def test_concurrent_repeats_of_a_request_sign_once(reviewed):
    token = reviewed.preview_action("suspension", "icu").state_token
    with ThreadPoolExecutor(2) as pool:
        signed_entries = list(
            pool.map(reviewed.suspend, ["icu"] * 2, [replace(create_signer(), state_token=token)] * 2)
        )
    assert sorted(signed_entry.repeated for signed_entry in signed_entries) == [False, True]
    assert signed_entries[0].seq == signed_entries[1].seq and reviewed.log.count(kind="suspension") == 1


def test_every_signed_action_is_registered_and_can_be_signed_by_its_kind(reviewed):
    assert set(SIGNED_ACTIONS) == set(SIGNED_ACTION_KINDS)
    arguments = ["icu", "--user", "reviewer", "--reason", "Checked."]
    assert run_command(reviewed.home, "sign", "suspension", *arguments, input=PASSWORD).returncode == 0
    assert reviewed.status("icu").suspended
    with pytest.raises(RefusedError, match="expected one of acceptance"):
        reviewed.preview_action("approval", "icu")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("rollback", "a version"), ("acceptance", "a version"), ("report_approval", "a report's entry")],
)
def test_sign_refuses_a_missing_target_before_it_opens_the_workspace(tmp_path, kind, expected):
    result = run_command(tmp_path, "sign", kind, "icu", "--user", "reviewer", "--reason", "Checked.")
    assert result.returncode == 2
    assert f"TARGET ({expected}) is required" in result.stderr


@pytest.mark.parametrize("target", [None, "", "v0"])
def test_a_preview_binds_an_action_without_a_target_whatever_target_it_was_given(reviewed, target):
    reviewed.suspend("icu", create_signer())
    reviewed.preview_action("resumption", "icu", target)
    raise_alarm(reviewed)
    with pytest.raises(RefusedError, match="has changed"):
        reviewed.resume("icu", create_signer())


def test_a_preview_without_a_version_binds_a_rollback(reviewed):
    reviewed.evaluate("icu", candidate=simulate_candidate(seed=1), version="v1")
    reviewed.preview_action("rollback", "icu")
    reviewed.evaluate("icu", candidate=simulate_candidate(seed=2), version="v2")
    with pytest.raises(RefusedError, match="has changed"):
        reviewed.roll_back("icu", "v0", create_signer())
    reviewed.preview_action("rollback", "icu")
    assert reviewed.roll_back("icu", "v0", create_signer()).withdrawn == ["v2", "v1"]
