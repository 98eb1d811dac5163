"""The data sources that the daemon polls."""
