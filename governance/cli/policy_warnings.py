"""Terminal warnings about a policy. Separate from `formatters`, which loads NumPy."""

from governance.cli.output import print_line, print_table
lazy from governance.policy.guards import Guard
lazy from governance.workspace import CONFIRMATION_MARKER


def print_missing_guards(guards: list[Guard]) -> None:
    """Print the `guards` that the starter policy has and a policy lacks."""
    if guards:
        print_line("\nThe policy lacks these guards, which the starter has:", bold=True)
        rows = [(guard.id, guard.description) for guard in guards]
        print_table(("Guard", "Missing rule"), rows, indent="  ")


def print_unconfirmed_rules(rule_ids: list[str]) -> None:
    """Print the `rule_ids` whose drafted limits have not been confirmed."""
    if rule_ids:
        print_line(f"Proposed limits are still marked {CONFIRMATION_MARKER}: {', '.join(rule_ids)}.")
