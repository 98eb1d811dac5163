"""Roles, credentials and tokens follow the log, and administration needs an admin."""

import time
from datetime import timedelta

import pytest
from sqlalchemy import text

from governance import Signer
from governance.audit.errors import IntegrityError
from governance.errors import NotAllowedError
from governance.services.authentication import hash_secret, hasher
from tests.audit.helpers import insert_unsigned_row, read_bodies, rewrite_log
from tests.helpers import PASSWORD, create_signer

OTHER_PASSWORD = "another long password"


@pytest.fixture
def workspace(icu_on_each_database):
    icu_on_each_database.accounts.add("reviewer", PASSWORD, roles=["reviewer"])
    return icu_on_each_database


@pytest.fixture
def admin(workspace):
    return workspace.with_principal("reviewer", frozenset({"reviewer", "admin"}))


def execute_sql(workspace, statement, **parameters):
    with workspace.log.engine.begin() as connection:
        return connection.execute(text(statement), parameters)


def test_a_role_or_password_edited_in_the_table_cannot_sign(workspace, admin):
    admin.accounts.add("viewer", PASSWORD, roles=["viewer"])
    execute_sql(workspace, "UPDATE accounts SET roles = 'reviewer admin' WHERE name = 'viewer'")
    with pytest.raises(NotAllowedError, match="role reviewer"):
        workspace.suspend("icu", create_signer("viewer"))
    with pytest.raises(IntegrityError, match="account 'viewer'"):
        workspace.audit.verify()

    other_hash = hasher.hash(OTHER_PASSWORD)
    execute_sql(workspace, "UPDATE accounts SET password_hash = :hash WHERE name = 'viewer'", hash=other_hash)
    execute_sql(
        workspace, "INSERT INTO accounts VALUES ('added', '', 'reviewer', :hash, false)", hash=other_hash
    )
    # A later change to the account must not adopt the replaced hash.
    admin.accounts.change("viewer", roles=["reviewer"])
    for name in ("viewer", "added"):
        with pytest.raises(NotAllowedError, match="wrong name or password"):
            workspace.suspend("icu", Signer(name, OTHER_PASSWORD, "Why not."))

    execute_sql(workspace, "DELETE FROM accounts WHERE name = 'added'")
    admin.accounts.set_password("viewer", PASSWORD)
    assert workspace.suspend("icu", create_signer("viewer")).seq == workspace.audit.verify().size - 1


def test_a_token_or_session_edited_in_the_table_grants_no_access(workspace, admin):
    token, revoked = (admin.accounts.create_token("reviewer", "viewer") for _ in range(2))
    admin.accounts.revoke_token(revoked.partition(".")[0])
    insert = "INSERT INTO tokens VALUES (:id, :hash, 'reviewer', :role, '', :expires)"
    for secret, role in ((revoked, "viewer"), ("invented.token", "submitter"), ("session.secret", None)):
        token_id = secret.partition(".")[0]
        execute_sql(
            workspace, insert, id=token_id, hash=hash_secret(secret), role=role, expires=time.time() + 3600
        )
        with pytest.raises(NotAllowedError):
            workspace.with_token(secret, session=role is None)
    with pytest.raises(IntegrityError, match="table tokens"):
        workspace.audit.verify()

    execute_sql(workspace, "UPDATE tokens SET role = 'admin' WHERE role IS NOT NULL")
    assert workspace.with_token(token).roles == {"viewer"}
    replacement = f"{token.partition('.')[0]}.chosen"
    execute_sql(workspace, "UPDATE tokens SET secret_sha256 = :hash", hash=hash_secret(replacement))
    with pytest.raises(NotAllowedError):
        workspace.with_token(replacement)

    admin.accounts.add("viewer", PASSWORD, roles=["viewer"])
    session = workspace.login("viewer", PASSWORD).accounts.start_session(timedelta(hours=1))
    assert workspace.with_token(session, session=True).roles == {"viewer"}
    execute_sql(workspace, "UPDATE tokens SET account = 'reviewer'")
    with pytest.raises(NotAllowedError):
        workspace.with_token(session, session=True)


def test_an_inserted_account_entry_grants_no_role(workspace, admin):
    person = admin.accounts.add("viewer", PASSWORD, roles=["viewer"]).model_dump() | {"roles": ["admin"]}
    insert_unsigned_row(workspace.log, kind="account", change="changed", account=person)
    assert workspace.login("viewer", PASSWORD).roles == {"viewer"}


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_only_an_admin_recovers_and_the_gate_then_waits_for_a_reviewer(workspace, tmp_path, has_checkpoint):
    for operation in (workspace.audit.rotate_key, workspace.audit.backup):
        with pytest.raises(NotAllowedError, match="--user"):
            operation(str(tmp_path / "backup"))
    workspace.suspend("icu", create_signer())
    rewrite_log(workspace.log, read_bodies(workspace.log)[:-1])
    if not has_checkpoint:
        workspace.log.checkpoint_file.unlink()
    with pytest.raises(NotAllowedError, match="--user"):
        workspace.audit.recover("Restored an older dump.")
    workspace.login("reviewer", PASSWORD).audit.recover("Restored an older dump.")

    gate = workspace.gate("icu", "v0")
    assert gate.exit_code == 4 and "recovery" in gate.why and workspace.status("icu").suspended
    workspace.resume("icu", create_signer())
    assert workspace.gate("icu", "v0") and not workspace.replay("icu").differences


def test_a_failed_login_on_a_truncated_log_names_the_password_and_the_remedy(workspace, admin):
    admin.accounts.add("second", PASSWORD, roles=["admin"])
    last_seq = workspace.log.size
    admin.accounts.set_password("reviewer", OTHER_PASSWORD)
    rewrite_log(workspace.log, read_bodies(workspace.log)[:last_seq])
    for name, password in [
        ("second", "a wrong password"),
        ("reviewer", OTHER_PASSWORD),
        ("nobody", PASSWORD),
    ]:
        with pytest.raises(NotAllowedError, match=r"wrong name or password.*another admin's account"):
            workspace.login(name, password)
    assert workspace.login("second", PASSWORD).audit.recover("Entries were lost.")["kind"] == "recovery"
