"""Stable hashes of plain values, used as idempotency keys and concurrency tokens."""

import hashlib
import json


def hash_values(*values: object) -> str:
    """Return the hexadecimal SHA-256 of `values` as JSON. Results are stored, so the encoding is fixed."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()
