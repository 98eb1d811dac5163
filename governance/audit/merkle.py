"""The RFC 6962 Merkle tree over the entries' bodies.

Hashes detect edits. Only a checkpoint detects truncation, or a rewrite of all entries after an edit.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256


def compute_leaf_hash(body: bytes) -> bytes:
    """Return the RFC 6962 leaf hash: SHA-256 of a zero byte and `body`."""
    return sha256(b"\x00" + body).digest()


def compute_node_hash(left: bytes, right: bytes) -> bytes:
    """Return the RFC 6962 interior node hash: SHA-256 of a one byte, `left` and `right`."""
    return sha256(b"\x01" + left + right).digest()


def compute_subtree_end_seqs(size: int) -> list[int]:
    """Return the last seq of each complete subtree in a tree of `size` leaves, from left to right."""
    return [(size >> bit << bit) - 1 for bit in reversed(range(size.bit_length())) if size >> bit & 1]


class MerkleTree:
    """An append-only tree, stored as the root hashes (`peaks`) of its complete subtrees."""

    def __init__(self, size: int = 0, peaks: Iterable[bytes] = ()) -> None:
        self.size = size
        self.peaks = list(peaks)

    def copy(self) -> MerkleTree:
        """Return an independent copy."""
        return MerkleTree(self.size, self.peaks)

    def add(self, node: bytes) -> bytes:
        """Append the leaf hash `node`, and return the hash of the largest complete subtree that it ends."""
        carry = self.size
        while carry & 1:
            node = compute_node_hash(self.peaks.pop(), node)
            carry >>= 1
        self.peaks.append(node)
        self.size += 1
        return node

    @property
    def root(self) -> bytes:
        """The root hash."""
        root = self.peaks[-1] if self.peaks else sha256().digest()
        for peak in reversed(self.peaks[:-1]):
            root = compute_node_hash(peak, root)
        return root


class Prover:
    """All levels of a tree, packed at 64 bytes per entry, for generating many inclusion proofs."""

    def __init__(self, leaves: bytes) -> None:
        self.levels = [leaves]
        while len(level := self.levels[-1]) > 32:
            parent_level = bytearray()
            for offset in range(0, len(level), 64):
                left = level[offset : offset + 32]
                right = level[offset + 32 : offset + 64]
                parent_level += compute_node_hash(left, right) if right else left
            self.levels.append(bytes(parent_level))

    def get_proof(self, seq: int) -> list[bytes]:
        """Return the inclusion proof of leaf `seq`: the sibling hashes from the leaf to the root."""
        offsets = (32 * (seq >> height ^ 1) for height in range(len(self.levels)))
        return [
            level[offset : offset + 32]
            for level, offset in zip(self.levels, offsets, strict=True)
            if offset < len(level)
        ]


def verify_inclusion(node: bytes, seq: int, proof: Sequence[bytes], size: int, root: bytes) -> bool:
    """Return whether `proof` shows that `node` is leaf `seq` of the tree with `size` and `root`."""
    heights = [height for height in range(size.bit_length()) if (seq >> height ^ 1) << height < size]
    if not 0 <= seq < size or len(proof) != len(heights):
        return False
    for height, sibling in zip(heights, proof, strict=True):
        node = compute_node_hash(sibling, node) if seq >> height & 1 else compute_node_hash(node, sibling)
    return node == root
