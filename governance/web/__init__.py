"""The console and the HTTP API. Both reach the use cases only through `Workspace`."""
