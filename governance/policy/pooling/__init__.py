"""Evidence pooled across batches."""
