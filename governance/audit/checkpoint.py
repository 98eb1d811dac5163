"""Checkpoints in the C2SP `tlog-checkpoint` format, as notes signed with Ed25519 (C2SP `signed-note`)."""

import re
import secrets
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from governance.audit.errors import CheckpointError
from governance.filesystem import TEMPORARY_FILE_PREFIX, write_atomically

# C2SP requires 16 signatures to be accepted, and a post-quantum one can take 5 kB before base64.
MAX_NOTE_LENGTH = 1_000_000
_NAME_PATTERN = r"[!-*,-~]+"
_NOTE_PATTERN = re.compile(
    rf"(?P<text>(?P<origin>{_NAME_PATTERN})\n(?P<size>[1-9][0-9]{{0,17}})\n(?P<root>[A-Za-z0-9+/]{{43}}=)\n)"
    r"\n(?P<signatures>(?:— [^\s+]+ [A-Za-z0-9+/]+={0,2}\n)+)"
)
_PEM_KEY_HEADER = b"BEGIN PRIVATE KEY"
# `mkstemp` appends this many random characters.
_TEMPORARY_SUFFIX_LENGTH = 8
_PUBLIC_KEY_PATTERN = re.compile(rf"({_NAME_PATTERN})\+[0-9a-f]{{8}}\+([A-Za-z0-9+/]{{44}})")


@dataclass(frozen=True)
class PublicKey:
    """The key that verifies one log's checkpoints. Its string form is a `signed-note` verifier key."""

    origin: str
    raw: bytes

    @classmethod
    def from_private_key(cls, origin: str, private_key: Ed25519PrivateKey) -> Self:
        """Return the public key of `private_key` for the log `origin`."""
        return cls(origin, private_key.public_key().public_bytes_raw())

    @classmethod
    def parse(cls, text: object) -> Self:
        """Parse the verifier key `text`, or raise `CheckpointError`."""
        match = _PUBLIC_KEY_PATTERN.fullmatch(str(text))
        if match and str(key := cls(match[1], b64decode(match[2])[1:])) == text:
            return key
        raise CheckpointError(
            "the public key is not in the format ORIGIN+ID+KEY, or its ID does not match the key's hash"
        )

    @property
    def id(self) -> bytes:
        """The 4-byte `signed-note` key hash."""
        return sha256(self.origin.encode() + b"\n\x01" + self.raw).digest()[:4]

    def __str__(self) -> str:
        return "+".join((self.origin, self.id.hex(), b64encode(b"\x01" + self.raw).decode()))


@dataclass(frozen=True)
class Checkpoint:
    """A log's size and root hash. It is untrusted until `is_signed_by` accepts a trusted key."""

    origin: str
    size: int
    root: bytes
    note: str

    @classmethod
    def sign(cls, origin: str, size: int, root: bytes, *keys: Ed25519PrivateKey) -> Self:
        """Return a checkpoint of `origin`, `size` and `root`, signed with each of `keys`."""
        text = f"{origin}\n{size}\n{b64encode(root).decode()}\n"
        signatures = (PublicKey.from_private_key(origin, key).id + key.sign(text.encode()) for key in keys)
        lines = "".join(f"— {origin} {b64encode(signature).decode()}\n" for signature in signatures)
        return cls(origin, size, root, f"{text}\n{lines}")

    @classmethod
    def parse(cls, note: object, name: str = "the text") -> Self:
        """Parse `note` without verifying its signatures. `name` identifies it in the error message."""
        match = isinstance(note, str) and len(note) <= MAX_NOTE_LENGTH and _NOTE_PATTERN.fullmatch(note)
        if not match:
            raise CheckpointError(f"{name} is not a signed checkpoint")
        return cls(match["origin"], int(match["size"]), b64decode(match["root"]), match[0])

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the checkpoint at `path`, tolerating a byte-order mark, CRLF and surrounding whitespace."""
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return cls.parse(file.read(MAX_NOTE_LENGTH).strip() + "\n", str(path))
        except OSError as error:
            raise CheckpointError(f"cannot read the checkpoint {path}: {error.strerror}") from error

    def is_signed_by(self, key: PublicKey) -> bool:
        """Return whether the note has a valid signature by `key`."""
        text, lines = self.note.split("\n\n")
        for _, name, encoded in map(str.split, lines.splitlines()):
            with suppress(ValueError, InvalidSignature):
                signature = b64decode(encoded)
                if name == self.origin == key.origin and signature[:4] == key.id:
                    Ed25519PublicKey.from_public_bytes(key.raw).verify(signature[4:], f"{text}\n".encode())
                    return True
        return False


def create_origin() -> str:
    """Return a random, unique log identifier."""
    return f"governance/{secrets.token_hex(16)}"


def write_new_key(path: Path) -> Ed25519PrivateKey:
    """Generate a private key, write it to `path` in PEM format and return it."""
    key = Ed25519PrivateKey.generate()
    encoding_options = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
    with write_atomically(path) as file:
        file.write(key.private_bytes(*encoding_options))
    return key


def remove_temporary_keys(directory: Path) -> None:
    """Delete the private keys that a killed `write_atomically` left in `directory`.

    Other temporary files stay, since a concurrent process may be writing them.
    """
    for path in directory.glob(TEMPORARY_FILE_PREFIX + "?" * _TEMPORARY_SUFFIX_LENGTH):
        # The file may be renamed concurrently, and the directory may be a read-only mount.
        with suppress(OSError), path.open("rb") as file:
            if _PEM_KEY_HEADER in file.read(1024):
                path.unlink()


def read_key(path: Path) -> Ed25519PrivateKey:
    """Read the private key at `path`, or raise `CheckpointError`."""
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise CheckpointError(
            f"cannot read the signing key {path}: {error.strerror} (GOVERNANCE_SIGNING_KEY sets its path)"
        ) from error
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise CheckpointError(f"the signing key {path} is not an unencrypted Ed25519 key in PEM format")
    return key
