"""The typed model of the log's entries, and each device's history."""
