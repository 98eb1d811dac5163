"""The simulated device's submissions and signed actions, month by month."""

import json
import secrets
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import polars as pl

from governance.audit.log import Log
from governance.daemon.inbox import drain
from governance.demo.synthetic_data import score_stays, simulate_stays
from governance.filesystem import get_packaged_directory
from governance.history.entries import Iteration, SignedActionEntry
from governance.services.signed_actions.signing import Signer
from governance.workspace import Principal, Workspace

DEVICE = "icu-sepsis"
# Each version's noise and threshold.
MODELS = {
    "1.0": (0.9, 0.115),
    "1.1": (0.7, 0.115),
    "2.0": (0.5, 0.115),
    "2.1": (0.5, 0.175),
    "2.2": (0.5, 0.33),
    "2.3": (0.3, 0.115),
    "2.4": (0.1, 0.18),
}
# Version names, by the month of the batch that they are submitted with.
CANDIDATES = {
    "2025-06": "1.1",
    "2026-03": "2.0",
    "2026-05": "2.1",
    "2026-08": "2.2",
    "2026-09": "2.3",
    "2026-11": "2.4",
}
# Version names, by the month in which they go live. Deployment lags approval.
DEPLOYMENTS = {"2025-01": "1.0", "2025-08": "1.1", "2026-05": "2.0", "2026-11": "2.3"}


class Scenario:
    """Creates a workspace in `home`, with simulated accounts and a simulated clock."""

    def __init__(self, home: Path) -> None:
        self.now = datetime(2024, 12, 9, 9, tzinfo=UTC)
        # Create the log explicitly, so that no environment variable can select a real workspace.
        log = Log.create(home, actor={"name": "demo", "authenticated": False}, clock=lambda: self.now)
        self.workspace = Workspace(home, log=log, principal=Principal("demo"))
        self.password = secrets.token_urlsafe(12)
        self.golden = simulate_stays("golden", 6000)

        self.workspace.accounts.add("admin", self.password, roles=["admin"], full_name="Demo Administrator")
        accounts = self.workspace.login("admin", self.password).accounts
        accounts.add("ml-engineer", self.password, roles=["submitter"], full_name="Demo ML Engineer")
        accounts.add("reviewer", self.password, roles=["reviewer"], full_name="Demo Clinical Reviewer")
        self.engineer = self.workspace.login("ml-engineer", self.password)

    def generate_entries(self) -> Iterator[Iteration | SignedActionEntry]:
        """Run the 24 months, and yield each iteration and signed action as it is recorded."""
        workspace = self.workspace
        config_directory = get_packaged_directory("config")
        self.engineer.register(config_directory / "examples/icu-sepsis.toml", golden=self.golden)
        yield workspace.approve_policy(
            DEVICE, self._create_signer("The limits follow from the hazard analysis.")
        )
        yield self._submit("first-version", **self._build_candidate_options("1.0"))

        live_version = ""
        for month_index in range(24):
            month_start, next_month_start = (
                date(2025 + index // 12, index % 12 + 1, 1) for index in (month_index, month_index + 1)
            )
            month = f"{month_start:%Y-%m}"
            self.now = datetime(next_month_start.year, next_month_start.month, 1, 6, tzinfo=UTC)
            if month in DEPLOYMENTS:
                live_version = DEPLOYMENTS[month]
                self.engineer.deployed(DEVICE, live_version, month_start)
            cases = simulate_stays(
                month, 2500, second_hospital="2026-03" <= month < "2026-06", faulty=month == "2026-08"
            )
            batch = score_stays(cases, MODELS[live_version][0])
            # October's outcomes arrive late, and December's have not arrived yet.
            batch = batch.drop("sepsis") if month in ("2026-10", "2026-12") else batch
            candidate = self._build_candidate_options(CANDIDATES[month]) if month in CANDIDATES else {}
            yield self._submit(
                month, batch=batch, period=f"{month_start}/{next_month_start - timedelta(1)}", **candidate
            )
            yield from self._run_follow_up(month, cases)
        self.now += timedelta(hours=4)
        self.engineer.report.record_dossier(config_directory / "dossier.toml")
        workspace.log.clock = lambda: datetime.now(UTC)

    def _run_follow_up(self, month: str, cases: pl.DataFrame) -> Iterator[Iteration | SignedActionEntry]:
        workspace = self.workspace
        if month == "2026-05":
            reason = "The higher threshold saves alerts, but misses more sepsis than that is worth."
            yield workspace.decline(DEVICE, "2.1", self._create_signer(reason))
        elif month == "2026-06":
            reason = "Two months of field data, from both hospitals, agree with the golden set."
            yield workspace.close_conditions(DEVICE, "2.0", self._create_signer(reason))
        elif month == "2026-08":
            yield workspace.acknowledge(
                DEVICE, self._create_signer("Wards were told that alerts are unreliable.")
            )
            yield workspace.update_capa(
                DEVICE,
                self._create_signer("The investigation is complete."),
                cause="An interface update sent every value too high, and 2.2 was tuned on those values.",
                action="The interface was repaired, and now checks values against a test message.",
                owner="Quality lead",
                due="2026-10-31",
                reportability="Not reportable: a chart review found no patient harmed.",
            )
            self.now += timedelta(days=18)
            effectiveness = (
                "Three weeks of messages match the source systems, and the alert rate is back to normal."
            )
            yield workspace.update_capa(
                DEVICE, self._create_signer("Effectiveness was checked."), effectiveness=effectiveness
            )
            yield workspace.close_capa(DEVICE, self._create_signer("The action was effective."))
        elif month == "2026-10":
            self.now += timedelta(days=25)
            yield self._submit("late-outcomes", labels=cases.select("stay", "sepsis"))

    def _build_candidate_options(self, version: str) -> dict[str, object]:
        noise, threshold = MODELS[version]
        scores = score_stays(self.golden, noise).select("stay", "risk")
        return {"candidate": scores, "version": version, "threshold": threshold}

    def _create_signer(self, reason: str) -> Signer:
        self.now += timedelta(days=2, hours=1)
        return Signer("reviewer", self.password, reason)

    def _submit(self, name: str, **options: object) -> Iteration:
        """Submit `options` through the inbox directory `name`, as a pipeline would."""
        directory = self.workspace.home / "inbox" / name
        directory.mkdir(parents=True)
        lines = []
        for key, value in {"device": DEVICE, **options}.items():
            toml_value = value
            if isinstance(value, pl.DataFrame):
                toml_value = f"{key}.csv"
                value.write_csv(directory / toml_value)
            lines.append(f"{key} = {json.dumps(toml_value)}\n")
        (directory / "submission.toml").write_text("".join(lines))
        drain(self.engineer)
        return Iteration.model_validate(self.workspace.log.find_last(device=DEVICE))
