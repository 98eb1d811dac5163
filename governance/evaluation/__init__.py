"""The pipeline from a submission to its entry. It never appends to the log."""
