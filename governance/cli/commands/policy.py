"""The `policy` commands."""

from typing import Annotated

from governance.cli.commands.signed_actions import preview_and_sign
from governance.cli.context import Context, open_workspace
from governance.cli.output import print_line, print_result, print_table, show_progress
from governance.cli.parameters import (
    DeviceArgument,
    PolicyArgument,
    ReasonOption,
    TaskOption,
    ThresholdOption,
    create_group,
    declare_argument,
    declare_option,
)
from governance.cli.policy_warnings import print_missing_guards, print_unconfirmed_rules
lazy from governance.policy.guards import find_missing_guards
lazy from governance.policy.schema import Policy
lazy from governance.toml_files import parse_toml, read_text
lazy from governance.workspace import SimulationResult, Workspace

policy_group = create_group("Check, simulate and approve policies.")


@policy_group.command("draft")
def draft_policy(
    context: Context,
    sample: Annotated[str, declare_argument("FILE", "Labelled cases.")],
    task: TaskOption = None,
    threshold: ThresholdOption = None,
) -> None:
    """Print a policy drafted from the columns of FILE, with limits proposed from its results."""
    text = Workspace.draft_policy(sample, task, threshold)
    print_result(context, {"policy": text}, text)


@policy_group.command("check")
def check_policy(context: Context, policy_path: PolicyArgument) -> None:
    """Validate POLICY, and list its rules and the guards that it lacks. Needs no workspace."""
    text = read_text(policy_path)
    policy = parse_toml(text, Policy, policy_path.name)
    missing_guards = find_missing_guards(policy)
    unconfirmed_rules = Workspace.find_unconfirmed_rules(text)

    def print_text() -> None:
        device = policy.device
        print_line(f"{policy_path.name} is a valid policy for {device.id} ({device.task}).", bold=True)
        rows = [(rule.id, rule.when, rule.evidence, rule.then, rule.hazard) for rule in policy.rules]
        print_table(("Rule", "When", "Evidence", "Then", "Hazard"), rows)
        if not any(rule.then == "ALARM" for rule in policy.rules):
            print_line("It has no ALARM rule, so every batch will read UNDETERMINED.")
        if any(map(policy.lacks_subgroups_for, policy.rules)):
            print_line("It declares no `subgroups` under [columns], so its subgroup rules are skipped.")
        print_unconfirmed_rules(unconfirmed_rules)
        print_missing_guards(missing_guards)

    result = {
        "valid": True,
        "device": policy.device.id,
        "rules": policy.rules,
        "missing_guards": missing_guards,
        "unconfirmed_rules": unconfirmed_rules,
    }
    print_result(context, result, print_text)


@policy_group.command("show")
def show_policy(context: Context, device: DeviceArgument) -> None:
    """Print the active policy of DEVICE, and any change that is pending approval."""
    view = open_workspace(context).views.load_device(device)
    active = view.registration
    pending_change = view.find_pending_registration()

    def print_text() -> None:
        print_line(active.text)
        if pending_change:
            lines = [f"Waiting for approval (entry {pending_change.seq}): {pending_change.reason}"]
            lines += pending_change.diff.splitlines()
            if pending_change.golden != active.golden:
                lines.append("The golden set changes too.")
            print_line("\n".join(f"# {line}" for line in lines))

    print_result(context, {"in_force": active, "pending": pending_change}, print_text)


@policy_group.command("approve")
def approve_policy(context: Context, device: DeviceArgument, reason: ReasonOption) -> None:
    """Sign the pending policy change of DEVICE, which activates it; or else sign the active policy."""
    preview_and_sign(context, "policy_approval", device, reason)


@policy_group.command("simulate")
def simulate_policy(
    context: Context,
    policy_path: PolicyArgument,
    batch_size: Annotated[int, declare_option("--batch-size N", "Cases per batch.")],
    drop: Annotated[
        float, declare_option("--drop SIZE", "The performance loss to detect.", show_default=True)
    ] = 0.10,
    metric: Annotated[
        str | None, declare_option("--metric NAME", "The metric that drops; by default sensitivity.")
    ] = None,
    year_count: Annotated[
        int, declare_option("--years N", "The number of years to simulate.", show_default=True)
    ] = 200,
    golden: Annotated[
        str | None, declare_option("--golden FILE", "Labelled cases with scores, for an unregistered device.")
    ] = None,
) -> None:
    """Estimate the false-alarm rate and the power of POLICY and of each rule. Records nothing."""
    workspace = open_workspace(context)
    with show_progress(workspace):
        result = workspace.simulate(
            policy_path, batch_size, drop=drop, metric=metric, years=year_count, golden=golden
        )
    print_result(context, result, lambda: _print_simulation(result))


def _format_percentages(*proportions: float | None) -> list[str]:
    return ["" if proportion is None else f"{proportion:.1%}" for proportion in proportions]


def _print_simulation(result: SimulationResult) -> None:
    schedule = f"{result.batches_per_year} batches of {result.batch_size:,} cases"
    degradation = f"{result.metric} worse by {result.drop:g}"
    print_line(f"The whole policy, over {result.years} simulated years of {schedule}", bold=True)
    rates_by_outcome = {
        "Unchanged model: years with a false ALARM": result.false_alarm_rate,
        "Unchanged model: batches that read UNDETERMINED": result.undetermined_share,
        f"Model with {degradation}: ALARM within a quarter": result.power_within_quarter,
        f"Model with {degradation}: ALARM within a year": result.power_within_year,
        "Equally good candidates that are held or rejected": result.equal_candidates_held,
        f"Candidates with {degradation} that are held or rejected": result.worse_candidates_held,
    }
    rows = [[outcome, *_format_percentages(rate)] for outcome, rate in rates_by_outcome.items()]
    print_table(("Outcome", "Share"), rows)

    print_line("\nEach rule, for an unchanged model and an equally good candidate", bold=True)
    rows = [
        [rule.id, rule.then, *_format_percentages(rule.fires, rule.undetermined, rule.years)]
        for rule in result.rules
    ]
    print_table(("Rule", "Then", "Fires", "Undetermined", "Years with a firing"), rows)

    print_line(f"\nA model whose {result.metric} is worse by {result.drop:g}", bold=True)
    rows = [
        [rule.id, *_format_percentages(rule.at_once, rule.within_3, rule.within_year)]
        for rule in result.rules
    ]
    print_table(("Rule", "Caught at once", "Within 3 batches", "Within a year"), rows)

    print_line("\nDrift limits that no random split of the golden set reached", bold=True)
    for figure_name, max_value in result.drift_limits.items():
        print_line(f'  when = "{figure_name} > {max_value + 0.005:.2f}"')
    print_line("Real batches differ by season and site too, so treat these as the lowest sensible limits.")


@policy_group.command("backtest")
def backtest_policy(context: Context, policy_path: PolicyArgument) -> None:
    """Show which past decisions and alarms the draft POLICY would have changed. Records nothing."""
    workspace = open_workspace(context)
    with show_progress(workspace):
        result = workspace.backtest(policy_path)

    def print_text() -> None:
        print_line(
            f"The draft would have changed {len(result.changes)} of {result.judged} results.", bold=True
        )
        for change in result.changes:
            outcome_pairs = [(change.decision, change.draft_decision), (change.alarm, change.draft_alarm)]
            transitions = "; ".join(f"{old} becomes {new}" for old, new in outcome_pairs if old != new)
            print_line(f"Iteration {change.iteration} (entry {change.seq}): {transitions}")
            for reason in change.reasons:
                print_line(f"  {reason}")

    print_result(context, result, print_text)
