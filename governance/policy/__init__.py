"""Policies, rules and the life cycle of a device, as pure functions."""
