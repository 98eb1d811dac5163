"""The signature in each entry. It covers the entry and the root hash of all preceding entries."""

import re
from base64 import b64decode, b64encode

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

# Domain separation: a checkpoint's first line has no spaces, so it cannot equal this prefix.
_DOMAIN = b"governance audit entry\n"
_SUFFIX = re.compile(rb',"entry_signature":"([A-Za-z0-9+/]{86}==)"\}')
_SUFFIX_LENGTH = len(',"entry_signature":""}') + 88


def sign_body(unsigned_body: str, previous_root: bytes, key: Ed25519PrivateKey) -> str:
    """Return the JSON object `unsigned_body` with a final `entry_signature` by `key`.

    The signature also covers `previous_root`.
    """
    prefix = unsigned_body.removesuffix("}")
    signature = b64encode(key.sign(_DOMAIN + previous_root + prefix.encode())).decode()
    return f'{prefix},"entry_signature":"{signature}"}}'


def is_body_signed(body: bytes, previous_root: bytes, public_key: bytes) -> bool:
    """Return whether `body` ends with a valid signature by `public_key` that covers `previous_root`."""
    if not (match := _SUFFIX.fullmatch(body[-_SUFFIX_LENGTH:])):
        return False
    signature = b64decode(match[1])
    message = _DOMAIN + previous_root + body[:-_SUFFIX_LENGTH]
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature:
        return False
    # The last base64 digit has unused bits, which the signature does not cover.
    return b64encode(signature) == match[1]
