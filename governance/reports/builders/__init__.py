"""The content of each kind of report."""
