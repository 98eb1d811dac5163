"""The `account` and `token` commands."""

from typing import Annotated

from governance.cli.context import Context, open_workspace, read_secret
from governance.cli.output import print_line, print_result, print_table
from governance.cli.parameters import create_group, declare_argument, declare_option
lazy from governance.history.events import Person

account_group = create_group("Manage accounts. After the first, this requires an admin: --user NAME.")
token_group = create_group("Manage the API tokens with which pipelines read and submit.")

NameArgument = Annotated[str, declare_argument("NAME", "The account name.")]
RolesOption = Annotated[
    list[str], declare_option("--role ROLE", "viewer, submitter, reviewer or admin. Repeatable.")
]


def _read_new_password(name: str) -> str:
    return read_secret(f"New password for {name}", "GOVERNANCE_NEW_PASSWORD", confirm=True)


def _print_account(context: Context, account: Person) -> None:
    access = "disabled" if account.disabled else ", ".join(account.roles)
    print_result(context, account, f"{account.name} ({account.full_name}): {access}.")


@account_group.command("add")
def add_account(
    context: Context,
    name: NameArgument,
    roles: RolesOption,
    full_name: Annotated[str, declare_option("--full-name TEXT", "The name that signatures show.")] = "",
) -> None:
    """Add the account NAME. The first account is also an admin."""
    accounts = open_workspace(context).accounts
    _print_account(context, accounts.add(name, _read_new_password(name), roles=roles, full_name=full_name))


@account_group.command("list")
def list_accounts(context: Context) -> None:
    """List the accounts."""
    accounts = open_workspace(context).accounts.all()
    rows = [
        (account.name, account.full_name, ", ".join(account.roles), "disabled" if account.disabled else "")
        for account in accounts
    ]

    def print_text() -> None:
        if rows:
            print_table(("Name", "Full name", "Roles", ""), rows)
        else:
            print_line("There are no accounts.")

    print_result(context, accounts, print_text)


@account_group.command("roles")
def set_roles(context: Context, name: NameArgument, roles: RolesOption) -> None:
    """Set the roles of NAME, and revoke its tokens and sessions."""
    _print_account(context, open_workspace(context).accounts.change(name, roles=roles))


@account_group.command("disable")
def disable_account(context: Context, name: NameArgument) -> None:
    """Prevent NAME from logging in and signing, and revoke its tokens and sessions."""
    _print_account(context, open_workspace(context).accounts.change(name, disabled=True))


@account_group.command("enable")
def enable_account(context: Context, name: NameArgument) -> None:
    """Enable the disabled account NAME."""
    _print_account(context, open_workspace(context).accounts.change(name, disabled=False))


@account_group.command("password")
def set_password(context: Context, name: NameArgument) -> None:
    """Set the password of NAME: your own account, or any account if you are an admin."""
    _print_account(context, open_workspace(context).accounts.set_password(name, _read_new_password(name)))


@token_group.command("create")
def create_token(
    context: Context,
    name: NameArgument,
    role: Annotated[str, declare_option("--role ROLE", "viewer or submitter.")],
    label: Annotated[str, declare_option("--label TEXT", "The purpose of the token.")] = "",
    lifetime_days: Annotated[
        int, declare_option("--days N", "Days until it expires.", show_default=True, ge=1, le=3650)
    ] = 365,
) -> None:
    """Print a new token for the account NAME. It cannot be shown again."""
    secret = open_workspace(context).accounts.create_token(name, role, label=label, days=lifetime_days)
    print_result(context, {"token": secret}, secret)


@token_group.command("list")
def list_tokens(context: Context) -> None:
    """List the tokens, without their secrets."""
    tokens = open_workspace(context).accounts.tokens()
    rows = [
        (token.id, token.account, token.role, f"{token.expires:%Y-%m-%d}", token.label) for token in tokens
    ]

    def print_text() -> None:
        if rows:
            print_table(("Id", "Account", "Role", "Expires", "Label"), rows)
        else:
            print_line("No tokens.")

    print_result(context, tokens, print_text)


@token_group.command("revoke")
def revoke_token(
    context: Context, token_id: Annotated[str, declare_argument("ID", "The id that `token list` shows.")]
) -> None:
    """Revoke the token ID."""
    print_result(context, open_workspace(context).accounts.revoke_token(token_id), f"Revoked {token_id}.")
