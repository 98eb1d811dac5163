"""The routes of the console and the HTTP API."""
