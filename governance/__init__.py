"""Post-market governance for clinical ML models."""

from governance.errors import GovernanceError, RefusedError
lazy from governance.metrics.mlcps import mlcps
lazy from governance.metrics.msd import msd_score
lazy from governance.metrics.utility.api import Utility
lazy from governance.services.signed_actions.signing import Signer
lazy from governance.workspace import Workspace

__version__ = "0.1.0"
__all__ = ["GovernanceError", "RefusedError", "Signer", "Utility", "Workspace", "mlcps", "msd_score"]
