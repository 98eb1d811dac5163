"""The deployment gate, and the record of deployments."""

from copy import replace
from datetime import date

from governance.errors import RefusedError
from governance.history.entries import DeploymentEntry
from governance.history.repository import DeviceHistory, get_device_state
from governance.periods import parse_time
from governance.policy import lifecycle
from governance.policy.lifecycle import Gate
from governance.services.context import WorkspaceContext, validate_version_name
from governance.services.corrections import RECOVERY_SUSPENSION


def check_gate(context: WorkspaceContext, device: str, version: str) -> Gate:
    """Return whether `version` of `device` may be deployed now."""
    version = validate_version_name(version)
    with context.log.open_snapshot() as snapshot:
        state = get_device_state(snapshot, device)
        gate = lifecycle.evaluate_gate(state, device, version)
        if state.suspended and snapshot.get(state.suspended.seq)["kind"] == RECOVERY_SUSPENSION:
            explanation = "A recovery abandoned log entries, so a reviewer has to resume the device."
            return replace(gate, why=f"{gate.why} {explanation}")
        return gate


def record_deployment(
    context: WorkspaceContext, device: str, version: str, at: str | date | None = None
) -> DeploymentEntry:
    """Record that the released `version` of `device` was deployed, now or at the earlier time `at`."""
    context.require_permission("submit")
    with context.record_refusals("deployed", device), context.log.transaction() as tx:
        history = DeviceHistory(tx, device)
        state = history.state
        timestamp = parse_time(at, state.zone) if at else tx.now
        if timestamp > tx.now:
            raise RefusedError(f"the deployment time {timestamp:%Y-%m-%dT%H:%M}Z is in the future")
        if not history.is_cleared(history.get_version(version), timestamp):
            raise RefusedError(
                f"{version} was never released, or was rejected or rolled back before "
                f"{timestamp:%Y-%m-%dT%H:%M%z}"
            )
        if state.suspended and timestamp >= state.suspended.time:
            raise RefusedError(f"{device} is suspended")
        deployments = (
            [deployment for deployment in history.deployments if deployment.time == timestamp]
            if at
            else history.deployments
        )
        if (
            deployments
            and deployments[-1].version == version
            and (entry := tx.get(deployments[-1].seq))["kind"] == "deployment"
        ):
            return DeploymentEntry.model_validate(entry | {"repeated": True})
        state = lifecycle.deploy_version(state, tx.next_seq, version, timestamp)
        return context.append_entry(
            tx,
            DeploymentEntry(
                **context.create_header(tx), device=device, version=version, at=timestamp, state=state
            ),
        )
