"""Upgrading a log from format 1. No entry or table changes: the first write appends an `upgrade` entry."""

from hashlib import sha256

from sqlalchemy import text

from governance.audit.files import get_system_user
from governance.audit.transaction import Transaction


def hash_credential(stored_hash: str) -> str:
    """Return the log's commitment to `stored_hash`, a password or token hash. It reveals no salt."""
    return sha256(stored_hash.encode(errors="replace")).hexdigest()


def append_upgrade(tx: Transaction) -> None:
    """Append to `tx` a commitment to the stored credentials, since format 1 entries record none."""
    queries = {
        "passwords": "SELECT name, password_hash FROM accounts",
        "tokens": "SELECT id, secret_sha256 FROM tokens WHERE role IS NOT NULL",
    }
    payload = {
        group: {name: hash_credential(stored_hash) for name, stored_hash in tx.fetch_rows(text(query))}
        for group, query in queries.items()
    }
    tx.append("upgrade", payload, actor={"name": get_system_user(), "authenticated": False})
