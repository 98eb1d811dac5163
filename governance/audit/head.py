"""The log's authenticated head: the count and root hash of the entries signed with its key.

Only the checkpoint and the signing key are trusted, since they are outside the database. The checkpoint
authenticates the entries below its size, and each later entry must have a valid signature.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import func, select

from governance.audit.checkpoint import Checkpoint, PublicKey, read_key
from governance.audit.errors import CheckpointError, IntegrityError, UnsignedEntryError
from governance.audit.key_chain import KeyChain
from governance.audit.merkle import MerkleTree, compute_leaf_hash
from governance.audit.queries import LogReader, parse_body
from governance.audit.schema import check_format, entries
from governance.audit.signatures import is_body_signed


@dataclass(frozen=True)
class Head:
    """The tree and keys of a log that extends its checkpoint and contains only authenticated entries."""

    tree: MerkleTree
    keys: KeyChain
    checkpoint: Checkpoint


def read_head(reader: LogReader, checkpoint_file: Path, key_file: Path) -> Head:
    """Authenticate the rows of `reader` against `checkpoint_file` and `key_file`, and return the head.

    Raise an `IntegrityError` on failure. This needs no lock, and `key_file` may be absent.
    """
    # In this order, a concurrent writer cannot cause a false key mismatch or truncation error.
    local_key = _read_public_key(key_file)
    checkpoint = Checkpoint.read(checkpoint_file)
    size = reader.size
    tree, keys = _check_checkpoint(reader, checkpoint, size)
    _add_signed_entries(reader, tree, keys, size, local_key)
    if tree.size < size:
        raise UnsignedEntryError(tree.size)
    # Whoever can write the checkpoint can sign it with another key, which only the key file reveals.
    if local_key and local_key not in (key.raw for key in keys.endorsing_keys):
        raise CheckpointError(f"the log is signed with a key other than the one in {key_file}")
    return Head(tree, keys, checkpoint)


def find_authentic_prefix(reader: LogReader, checkpoint_file: Path, key_file: Path) -> MerkleTree:
    """Return the tree of the longest prefix of `reader` that `checkpoint_file` or `key_file` authenticates.

    Unlike `read_head`, this accepts a truncated log and unsigned trailing rows. The tree may be empty.
    """
    local_key = _read_public_key(key_file)
    checkpoint = None
    with suppress(IntegrityError):
        checkpoint = Checkpoint.read(checkpoint_file)
        size = reader.size
        tree, keys = _check_checkpoint(reader, checkpoint, size)
        _add_signed_entries(reader, tree, keys, size, local_key)
        return tree
    trusted_keys = {local_key} if local_key else set()
    for (text,) in reader.fetch_rows(select(entries.c.public_key).where(entries.c.public_key.is_not(None))):
        with suppress(CheckpointError):
            if checkpoint and checkpoint.is_signed_by(key := PublicKey.parse(text)):
                trusted_keys.add(key.raw)
    tree = _find_last_signed_tree(reader, trusted_keys)
    return tree if tree.size else _find_rotated_tree(reader, local_key)


def list_signed_format_seqs(reader: LogReader) -> list[int]:
    """Return, in descending order, the seqs in `reader` that are not in format 1, which has no signatures."""
    query = select(entries.c.seq).where(func.substr(entries.c.body, 1, 12) != '{"format":1,')
    return [
        seq for (seq,) in reader.fetch_rows(query.where(entries.c.seq >= 0).order_by(entries.c.seq.desc()))
    ]


def _read_public_key(key_file: Path) -> bytes | None:
    try:
        return read_key(key_file).public_key().public_bytes_raw()
    except CheckpointError:
        return None


def _check_checkpoint(reader: LogReader, checkpoint: Checkpoint, size: int) -> tuple[MerkleTree, KeyChain]:
    keys = KeyChain(reader.find_key_entries(before=checkpoint.size))
    tree = reader.load_tree(min(checkpoint.size, size))
    keys.check(checkpoint, "the workspace's checkpoint", size, lambda _: tree.root)
    return tree, keys


def _add_signed_entries(
    reader: LogReader, tree: MerkleTree, keys: KeyChain, size: int, local_key: bytes | None
) -> None:
    """Extend `tree` and `keys` with the entries below `size`, up to the first without a valid signature."""
    if tree.size >= size:
        return
    for page in reader.iter_bodies(size, entries.c.seq >= tree.size):
        for seq, leaf, subtree, body in page:
            candidate_keys = [keys.current.raw]
            # A recovery with a new key is signed with that key, so only the key file can authenticate it.
            if local_key and local_key not in (key.raw for key in keys.endorsing_keys):
                candidate_keys.append(local_key)
            if seq != tree.size or not any(is_body_signed(body, tree.root, key) for key in candidate_keys):
                return
            if leaf != compute_leaf_hash(body) or subtree != tree.copy().add(leaf):
                return
            entry = parse_body(seq, body)
            check_format(entry["format"])
            if entry.get("public_key") is not None:
                keys.add_entry(entry)
            tree.add(leaf)


def _find_last_signed_tree(reader: LogReader, trusted_keys: set[bytes]) -> MerkleTree:
    for seq in list_signed_format_seqs(reader) if trusted_keys else ():
        with suppress(IntegrityError):
            tree = reader.load_tree(seq)
            body = next(reader.iter_bodies(seq + 1, entries.c.seq == seq))[0][-1]
            if any(is_body_signed(body, tree.root, key) for key in trusted_keys):
                tree.add(compute_leaf_hash(body))
                return tree
    return MerkleTree()


def _find_rotated_tree(reader: LogReader, local_key: bytes | None) -> MerkleTree:
    """Return the tree through the rotation to `local_key`, which has signed only its checkpoint."""
    with suppress(IntegrityError):
        for entry in reader.find_key_entries():
            public_key = PublicKey.parse(entry["public_key"])
            if entry["kind"] != "key_rotation" or public_key.raw != local_key:
                continue
            if (checkpoint := Checkpoint.parse(entry["handover"])).is_signed_by(public_key):
                tree, keys = _check_checkpoint(reader, checkpoint, reader.size)
                _add_signed_entries(reader, tree, keys, reader.size, local_key)
                return tree
    return MerkleTree()
