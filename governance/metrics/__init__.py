"""Metric values and their confidence intervals, in pure NumPy. No module reads a file or applies a rule."""
