"""Names of the log's files in a workspace, and the name of the system user."""

import getpass
import os

DATABASE_FILENAME = "audit.db"
CHECKPOINT_FILENAME = "checkpoint"
SIGNING_KEY_FILENAME = "signing.key"


def get_system_user() -> str:
    """Return the operating system's name for the current user, or the uid if it has none."""
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        return f"uid {os.getuid()}"
