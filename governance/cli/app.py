"""Command registration, in the order in which --help lists the commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from governance import __version__
from governance.cli.commands import (
    accounts,
    audit,
    compare,
    daemon,
    evaluate,
    evidence,
    init,
    policy,
    report,
    serve,
    signed_actions,
    status,
)
from governance.cli.context import Context
from governance.cli.output import print_result
from governance.cli.parameters import create_group, declare_option
lazy from governance.cli.commands.demo import run_scenario

app = create_group("Govern clinical ML models after they reach the market. Try `governance demo` first.")


@app.callback()
def declare_global_options(
    # `main` has already removed these from the command line; they are declared here for --help.
    home: Annotated[
        Path | None, declare_option("--home DIRECTORY", "The workspace. [env: GOVERNANCE_HOME]")
    ] = None,
    as_json: Annotated[bool, declare_option("--json", "Print one JSON value.")] = False,
    user: Annotated[
        str | None, declare_option("--user NAME", "Act as this account. [env: GOVERNANCE_USER]")
    ] = None,
) -> None:
    """Declare `home`, `as_json` and `user` for --help."""


def print_version(context: Context) -> None:
    """Print the software version."""
    print_result(context, {"version": __version__}, __version__)


def run_demo(context: Context) -> None:
    """Govern a simulated ICU model for two years, and write its reports to ./reports."""
    run_scenario(context)


_COMMANDS: dict[str, Callable[..., None]] = {
    "version": print_version,
    "init": init.create_workspace,
    "demo": run_demo,
    "register": init.register_device,
    "evaluate": evaluate.evaluate_submission,
    "labels": evaluate.add_labels,
    "gate": evaluate.check_gate,
    "deployed": evaluate.record_deployment,
    "status": status.show_status,
    "compare": compare.compare_candidates,
    "acknowledge": signed_actions.acknowledge_alarm,
    "rollback": signed_actions.roll_back_release,
    "suspend": signed_actions.suspend_device,
    "resume": signed_actions.resume_device,
    "sign": signed_actions.sign_action,
    "backup": audit.create_backup,
    "restore": audit.restore_backup,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)

audit.audit_group.add_typer(evidence.commands)

app.add_typer(policy.policy_group, name="policy")
app.add_typer(signed_actions.review_group, name="review")
app.add_typer(signed_actions.conditions_group, name="conditions")
app.add_typer(signed_actions.capa_group, name="capa")
app.add_typer(audit.audit_group, name="audit")
app.add_typer(report.report_group, name="report")
app.add_typer(report.dossier_group, name="dossier")
app.add_typer(daemon.commands)
app.add_typer(serve.commands)
app.add_typer(accounts.account_group, name="account")
app.add_typer(accounts.token_group, name="token")
