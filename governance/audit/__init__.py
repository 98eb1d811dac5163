"""The append-only audit log: storage, Merkle tree, checkpoints and queries."""
