"""The log's active public key at each size, and verification of the log against a checkpoint."""

from collections.abc import Callable, Iterable

from governance.audit.checkpoint import Checkpoint, PublicKey
from governance.audit.errors import AlteredEntryError, CheckpointError
from governance.audit.schema import Entry


class KeyChain:
    """A log's public keys, from the entries that have a `public_key`.

    Each key change has a `handover`: a checkpoint of all preceding entries, signed by the new key and, except
    in a recovery, by the previous key. Only a recovery may change the origin.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.keys_by_seq: dict[int, PublicKey] = {}
        self.handovers: list[Checkpoint] = []
        # The keys that have an unbroken signature chain to the active key.
        self.endorsing_keys: list[PublicKey] = []
        for entry in entries:
            self.add_entry(entry)
        if 0 not in self.keys_by_seq:
            raise AlteredEntryError(0, "is missing or has no `public_key`")

    @property
    def current(self) -> PublicKey:
        """The active key."""
        return self.endorsing_keys[-1]

    def add_entry(self, entry: Entry) -> None:
        """Verify the key change in `entry`, and make its key the active one."""
        seq = entry["seq"]
        try:
            key = PublicKey.parse(entry.get("public_key"))
            handover = Checkpoint.parse(entry.get("handover"), "its handover") if self.keys_by_seq else None
        except CheckpointError as error:
            raise AlteredEntryError(seq, f"has an invalid key change: {error}") from error
        if handover:
            previous_key = self.current
            is_recovery = entry.get("kind") == "recovery"
            if handover.size != seq or not handover.is_signed_by(key):
                raise AlteredEntryError(seq, "has a `public_key` that did not sign its `handover`")
            if key.origin != previous_key.origin and not is_recovery:
                raise AlteredEntryError(seq, "changes the origin outside a recovery")
            if not handover.is_signed_by(PublicKey(key.origin, previous_key.raw)):
                if not is_recovery:
                    raise AlteredEntryError(seq, "changes the key without the old key's signature")
                self.endorsing_keys.clear()
            self.handovers.append(handover)
        self.keys_by_seq[seq] = key
        self.endorsing_keys.append(key)

    def check(self, checkpoint: Checkpoint, name: str, size: int, get_root: Callable[[int], bytes]) -> None:
        """Raise unless `checkpoint` is signed by the key active at its size, and the log extends it.

        `size` is the log's entry count, and `get_root` returns its root hash at a size. `name` identifies the
        checkpoint in error messages.
        """
        if checkpoint.origin not in (key.origin for key in self.keys_by_seq.values()):
            raise CheckpointError(
                f"{name} is of another log: its origin is {checkpoint.origin}, expected {self.current.origin}"
            )
        key = self.keys_by_seq[max(seq for seq in self.keys_by_seq if seq < checkpoint.size)]
        if checkpoint.origin != key.origin:
            raise CheckpointError(
                f"the log is inconsistent with {name}: it covers entries that a recovery abandoned, "
                f"after which the origin became {key.origin}"
            )
        if checkpoint.size > size:
            raise CheckpointError(
                f"the log is behind {name}: it has {size} entries where {checkpoint.size} were signed, "
                f"so audit entry {size} is the first one missing. It was truncated, or replaced with an "
                "older copy"
            )
        if not checkpoint.is_signed_by(key):
            raise CheckpointError(f"{name} is not signed by the log's key")
        if get_root(checkpoint.size) != checkpoint.root:
            raise CheckpointError(
                f"the log is inconsistent with {name}: entries 0 to {checkpoint.size - 1} do not match "
                "the signed root hash. At least one was rewritten, together with the stored hashes"
            )

    def check_rotations(self, get_root: Callable[[int], bytes]) -> None:
        """Raise unless each handover matches the root hash that `get_root` returns for its size."""
        for handover in self.handovers:
            if get_root(handover.size) != handover.root:
                raise CheckpointError(
                    f"entries 0 to {handover.size - 1} do not match the `handover` of entry {handover.size}"
                )

    def check_trusted(self, public_key: str | None) -> None:
        """Raise unless `public_key` is None, the active key, or a key from which it derives by rotation."""
        if public_key is not None and PublicKey.parse(public_key.strip()) not in self.endorsing_keys:
            raise CheckpointError(
                f"the log's key {self.current} is not the trusted key (--public-key), and does not "
                "derive from it by rotation"
            )
