import json
from datetime import timedelta

import pytest

from governance import RefusedError, Signer
from governance.errors import NotAllowedError
from tests.helpers import PASSWORD, create_signer, simulate_cohort, write_policy


@pytest.fixture
def admin(reviewed):
    return reviewed.login("reviewer", PASSWORD)


def advance_clock(workspace, **duration):
    new_time = workspace.log.clock() + timedelta(**duration)
    workspace.log.clock = lambda: new_time


def test_after_the_first_account_only_an_admin_adds_more(reviewed, admin):
    with pytest.raises(NotAllowedError):
        reviewed.accounts.add("intruder", PASSWORD, roles=["reviewer"])
    admin.accounts.add("Engineer", PASSWORD, roles=["submitter"])
    with pytest.raises(NotAllowedError):
        reviewed.login("engineer", PASSWORD).accounts.change("engineer", roles=["reviewer"])
    with pytest.raises(RefusedError, match="no admin"):
        admin.accounts.change("reviewer", disabled=True)
    assert [entry["account"]["name"] for entry in reviewed.log.find(kind="account")] == [
        "reviewer",
        "engineer",
    ]


def test_failed_logins_are_logged_and_throttled_without_logging_secrets(reviewed, admin):
    advance_clock(reviewed, seconds=0)
    token = admin.accounts.create_token("reviewer", "viewer")
    for user in ("reviewer", "reviewer", "reviewer", "typed-password"):
        with pytest.raises(NotAllowedError, match="wrong name or password"):
            reviewed.suspend("icu", Signer(user, "a wrong guess", "Why not."))
    with pytest.raises(NotAllowedError, match="too many"):
        reviewed.suspend("icu", create_signer())
    assert [entry["account"] for entry in reviewed.log.find(kind="failed_login")] == [*["reviewer"] * 3, None]

    advance_clock(reviewed, seconds=3)
    reviewed.suspend("icu", create_signer())
    log_text = json.dumps(reviewed.log.find())
    assert not [
        secret
        for secret in (PASSWORD, "a wrong guess", "typed-password", "argon2", token)
        if secret in log_text
    ]
    assert token.encode() not in (reviewed.home / "audit.db").read_bytes()


@pytest.mark.parametrize("invalidation", ["revoked", "expired", "disabled"])
def test_a_token_is_bound_to_its_role_and_can_be_invalidated(reviewed, admin, invalidation):
    admin.accounts.add("pipeline", PASSWORD, roles=["submitter"])
    token = admin.accounts.create_token("pipeline", "viewer", days=1)
    with pytest.raises(NotAllowedError, match="submitter"):
        reviewed.with_token(token).evaluate("icu", batch=simulate_cohort("jan"))
    with pytest.raises(NotAllowedError):
        reviewed.with_token(token).accounts.create_token("pipeline", "submitter")
    with pytest.raises(NotAllowedError):
        reviewed.with_token(token).accounts.set_password("pipeline", "a password of my own")
    with pytest.raises(NotAllowedError):
        reviewed.with_token(token, session=True)
    if invalidation == "revoked":
        admin.accounts.revoke_token(admin.accounts.tokens()[0].id)
    elif invalidation == "expired":
        advance_clock(reviewed, days=2)
    else:
        admin.accounts.change("pipeline", disabled=True)
    with pytest.raises(NotAllowedError, match="unknown, expired or revoked"):
        reviewed.with_token(token)


def test_removing_the_last_reviewer_does_not_skip_policy_approval(reviewed, admin, tmp_path):
    admin.accounts.change("reviewer", roles=["admin"])
    assert not reviewed.register(write_policy(tmp_path, floor=0.1), reason="Looser.").in_force
