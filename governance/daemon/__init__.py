"""The background service. It derives the due tasks from the audit log and runs them through `Workspace`."""
