"""Tests for changes in inputs, scores and performance."""
