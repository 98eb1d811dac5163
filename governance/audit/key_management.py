"""Rotation of the signing key."""

from collections.abc import Mapping
from typing import Any

from governance.audit.checkpoint import PublicKey, write_new_key
from governance.audit.log import Log
from governance.audit.schema import Entry
from governance.filesystem import write_atomically


def rotate_key(log: Log, reason: str, actor: Mapping[str, Any]) -> Entry:
    """Activate a new key for `log`, endorsed by the old one, and record `reason` and `actor`.

    No key is lost if the process is killed at any point.
    """
    with log.transaction() as tx:
        # Older backups, and any other log that shares the file, still need the old key.
        retired_key_file = log.key_file.with_name(f"{log.key_file.name}.until-{tx.next_seq}")
        with write_atomically(retired_key_file) as file:
            file.write(log.key_file.read_bytes())
        new_key = write_new_key(log.next_key_file)
        key_change = {
            "public_key": str(PublicKey.from_private_key(tx.origin, new_key)),
            "handover": tx.sign_checkpoint(tx.signer, new_key).note,
        }
        entry = tx.append("key_rotation", {"reason": reason, **key_change}, actor=actor)
        tx.signer = new_key
    with log.transaction():  # Starting a transaction renames the new key file.
        return entry
