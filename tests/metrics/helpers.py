"""Helpers for the metric tests."""

from governance.metrics.performance import Performance


def compute_performance(cases, threshold, settings):
    """Return the performance of `cases` with its figures and summary computed, so that their errors raise."""
    performance = Performance(cases, threshold, settings)
    assert performance.figures and performance.summary
    return performance
