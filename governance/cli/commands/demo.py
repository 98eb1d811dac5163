"""The `demo` command."""

import shutil
from pathlib import Path

from governance.cli.context import Context
from governance.cli.output import print_line, print_result, print_table
from governance.demo.aegis_study import evaluate_study
from governance.demo.scenario import DEVICE, Scenario
from governance.errors import GovernanceError
from governance.history.entries import Iteration, SignedActionEntry
from governance.policy.formatting import format_number

OUTPUT_DIRECTORY = Path("reports")
# The demo deletes a directory only if it contains this file.
MARKER_PATH = OUTPUT_DIRECTORY / "demo" / "SIMULATED.txt"


def run_scenario(context: Context) -> None:
    """Run the demo scenario, write its reports, and print the result in the format of `context`."""

    def print_step(text: str, *, bold: bool = False) -> None:
        if not context.obj.as_json:
            print_line(text, bold=bold)

    home = _reset_demo_directory() / "workspace"
    scenario = Scenario(home)
    iterations = []
    print_step(
        "A simulated ICU sepsis model, sent through the inbox month by month. No patient is real.", bold=True
    )
    for entry in scenario.generate_entries():
        if isinstance(entry, Iteration):
            iterations.append(entry)
        if description := _describe_entry(entry):
            print_step(f"  {entry.time:%Y-%m-%d}  {description}")
    clear_count = sum(not _describe_entry(entry) for entry in iterations)
    print_step(f"  The other {clear_count} monthly batches read CLEAR.")

    study_rows = list(evaluate_study(scenario.engineer))
    print_step("\nThe AEGIS sepsis study (arXiv:2603.22322), judged from its published figures", bold=True)
    if not context.obj.as_json:
        header = ("Iteration", "MLcps", "Published", "Decision", "Published", "Alarm", "Published alarm")
        rows = [(row[0], format_number(row[1]), format_number(row[2]), *row[3:]) for row in study_rows]
        print_table(header, rows, indent="  ")
    print_step(
        "  Where they differ, these rules are stricter: alarms do not wait for drift, nor waive a review."
    )

    verification = scenario.workspace.audit.verify()
    print_step(
        f"\nThe audit log verifies: {verification.size} entries, with root {verification.root[:16]}.",
        bold=True,
    )
    rejected_iteration = next(entry.iteration for entry in iterations if entry.decision == "REJECT")
    report_paths = {name: OUTPUT_DIRECTORY / f"{name}.pdf" for name in ("decision", "psur", "pccp")}
    reports = scenario.engineer.report
    reports.decision(DEVICE, rejected_iteration, report_paths["decision"])
    reports.psur(DEVICE, "2026-01-01/2026-12-31", report_paths["psur"])
    reports.pccp(DEVICE, report_paths["pccp"])
    scenario.workspace.close()

    summary_fields = {"iteration", "version", "decision", "alarm"}
    result = {
        "simulated": [entry.model_dump(include=summary_fields) for entry in iterations],
        "published": [row._asdict() for row in study_rows],
        "reports": list(report_paths.values()),
        "workspace": home,
        "password": scenario.password,
    }
    lines = [
        f"Wrote {', '.join(map(str, report_paths.values()))}.",
        f"\nTo see it in the console, log in as reviewer with the password {scenario.password} after running",
        f"  {_find_executable()} serve --home {home}",
    ]
    print_result(context, result, "\n".join(lines))


def _find_executable() -> str:
    """Return the command to suggest. `make demo` uses a virtual environment that is not on the PATH."""
    return "governance" if shutil.which("governance") else ".venv/bin/governance"


def _reset_demo_directory() -> Path:
    directory = MARKER_PATH.parent
    if MARKER_PATH.exists():
        shutil.rmtree(directory)
    elif directory.exists():
        raise GovernanceError(
            f"{directory} exists and is not a demo directory (it has no {MARKER_PATH.name}); move it, "
            "or run the demo in another directory"
        )
    directory.mkdir(parents=True)
    MARKER_PATH.write_text("Simulated data. `governance demo` deletes this directory each time it runs.\n")
    return directory


def _describe_entry(entry: Iteration | SignedActionEntry) -> str:
    """Return one line about `entry`, or an empty string for a routine CLEAR batch."""
    if isinstance(entry, SignedActionEntry):
        return f"Signed: {entry.signature.meaning}"

    def format_outcome(outcome: str | None) -> str:
        rule_ids = [rule.id for rule in entry.rules if rule.id in entry.fired and rule.then == outcome]
        return f"{outcome} ({', '.join(rule_ids)})" if rule_ids else str(outcome)

    parts = [f"Version {entry.version}: {format_outcome(entry.decision)}"] if entry.decision else []
    if entry.period and (entry.alarm != "CLEAR" or entry.labels):
        prefix = "Late outcomes for " if entry.labels else ""
        parts.append(f"{prefix}{entry.period.start:%B %Y}: {format_outcome(entry.alarm)}")
    return ". ".join(parts)
