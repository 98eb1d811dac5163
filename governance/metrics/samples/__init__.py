"""The totals of each task type. These modules import NumPy, so the task declarations load them lazily."""
