"""One declaration for each task type."""
