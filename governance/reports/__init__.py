"""Reports built from the audit log, and their rendering to HTML and PDF."""
