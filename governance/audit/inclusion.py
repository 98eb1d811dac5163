"""Verification, from the stored hashes, that entries are leaves of an authenticated tree."""

from collections.abc import Iterable, Mapping
from itertools import batched

from sqlalchemy import bindparam, select

from governance.audit.errors import AlteredEntryError
from governance.audit.merkle import MerkleTree, compute_node_hash
from governance.audit.queries import LogReader
from governance.audit.schema import entries

MAX_CACHED_LEAVES = 100_000
_MAX_QUERY_PARAMETERS = 10_000
_SELECT_HASHES = select(entries.c.seq, entries.c.leaf, entries.c.subtree).where(
    entries.c.seq.in_(bindparam("seqs", expanding=True))
)

# A complete subtree: its height, and its index among the subtrees of that height.
type Node = tuple[int, int]


def check_inclusion(
    reader: LogReader, tree: MerkleTree, leaves: Mapping[int, bytes], cache: dict[int, bytes]
) -> None:
    """Raise `AlteredEntryError` unless each of `leaves` is the leaf of `tree` at its seq.

    `reader` supplies the sibling hashes. `cache` holds the leaves that are already verified.
    """
    unproven = {seq: leaf for seq, leaf in leaves.items() if cache.get(seq) != leaf}
    if unproven and not _are_included(reader, tree, unproven):
        failures = (seq for seq in sorted(unproven) if not _are_included(reader, tree, {seq: unproven[seq]}))
        raise AlteredEntryError(
            next(failures, min(unproven)),
            "does not match the signed root hash: it or a stored sibling hash was edited",
        )
    if len(cache) > MAX_CACHED_LEAVES:
        cache.clear()
    cache.update(unproven)


def _are_included(reader: LogReader, tree: MerkleTree, leaves: Mapping[int, bytes]) -> bool:
    heights = [height for height in reversed(range(tree.size.bit_length())) if tree.size >> height & 1]
    peaks = {
        (height, (tree.size >> height) - 1): peak for height, peak in zip(heights, tree.peaks, strict=True)
    }
    ancestors: set[Node] = set()
    for seq in leaves:
        height = 0
        index = seq
        while (height, index) not in ancestors and index < tree.size >> height:
            ancestors.add((height, index))
            height += 1
            index >>= 1
    siblings = {(height, index ^ 1) for height, index in ancestors - peaks.keys()} - ancestors
    seqs = {seq for sibling in siblings for seq in _list_stored_seqs(*sibling)}
    stored_hashes = {
        seq: (leaf, subtree)
        for chunk in batched(seqs, _MAX_QUERY_PARAMETERS, strict=False)
        for seq, leaf, subtree in reader.fetch_rows(_SELECT_HASHES, {"seqs": chunk})
        if isinstance(leaf, bytes) and isinstance(subtree, bytes)
    }

    def compute_hash(height: int, index: int) -> bytes:
        if height == 0:
            return leaves[index] if index in leaves else stored_hashes[index][0]
        if index % 2 == 0 and (height, index) not in ancestors:
            return stored_hashes[((index + 1) << height) - 1][1]
        return compute_node_hash(compute_hash(height - 1, 2 * index), compute_hash(height - 1, 2 * index + 1))

    return len(stored_hashes) == len(seqs) and all(
        compute_hash(*node) == peaks[node] for node in ancestors & peaks.keys()
    )


def _list_stored_seqs(height: int, index: int) -> Iterable[int]:
    """Return the rows that give a subtree's hash. Only a left child's hash is stored, in its last row."""
    last_seq = ((index + 1) << height) - 1
    return [last_seq, *(last_seq - (1 << level) for level in range(height if index % 2 else 0))]
