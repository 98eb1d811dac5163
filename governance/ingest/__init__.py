"""Parsing of submitted files and data frames into typed arrays."""
