"""RFC 3161 timestamps: an authority's signed statement that a checkpoint existed by a certain time.

A `timestamp` entry holds the checkpoint, the authority's response and the certificates that were trusted.
"""

from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, timedelta
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    VerificationError,
    VerifierBuilder,
    decode_timestamp_response,
)

from governance.audit.checkpoint import Checkpoint
from governance.audit.errors import IntegrityError
from governance.audit.log import Log
from governance.audit.schema import Entry
from governance.errors import GovernanceError, RefusedError
from governance.periods import format_timestamp

TIMEOUT_SECONDS = 30
MAX_RESPONSE_BYTES = 100_000

Certificates = list[x509.Certificate]


@dataclass(frozen=True)
class Timestamp:
    """The first `size` entries existed by `time`, according to `authority`."""

    seq: int  # of the entry that holds the response
    size: int
    time: str  # the authority's time plus its stated accuracy, rounded up to a second
    authority: str  # the subject of the trusted certificate
    certificate_sha256: str

    @property
    def statement(self) -> str:
        """The claim as a sentence."""
        time = self.time[:19].replace("T", " ")
        return f"entries 0 to {self.size - 1} existed by {time} UTC, according to {self.authority}"


class _RejectRedirects(HTTPRedirectHandler):
    """Disables redirects, so that only the configured URL is contacted."""

    def redirect_request(self, *_: Any) -> None:
        return None


def validate_url(url: str) -> str:
    """Return `url` if it is an HTTP or HTTPS URL without credentials, otherwise raise `RefusedError`."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and "@" not in parts.netloc
        ):
            return url
    raise RefusedError(
        "the timestamp authority's URL must have the format https://HOST/PATH, without a password"
    )


def read_certificates(path: Path) -> Certificates:
    """Read the PEM certificates in `path`."""
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except OSError as error:
        raise RefusedError(f"cannot be read: {error.strerror}", file=str(path)) from None
    except ValueError:
        raise RefusedError("contains no certificate in PEM format", file=str(path)) from None


def request_timestamp(checkpoint: Checkpoint, url: str, certificates: Certificates) -> dict[str, Any]:
    """Have the authority at `url` timestamp `checkpoint`, and return the `timestamp` entry's payload.

    The response is verified against `certificates`. The authority receives only a hash and a nonce.
    """
    message = checkpoint.note.encode()
    request = TimestampRequestBuilder().data(message).hash_algorithm(HashAlgorithm.SHA256).build()
    response = _post_request(validate_url(url), request.as_bytes())
    # One certificate is enough unless the response lacks intermediates, and the entry is then smaller.
    for trusted_certificates in (*([certificate] for certificate in certificates), certificates):
        try:
            _verify_response(response, message, trusted_certificates, request.nonce)
        except (VerificationError, ValueError) as error:
            cause = str(error)[:200]
            continue
        return {
            "checkpoint": checkpoint.note,
            "response": b64encode(response).decode(),
            "certificates": b"".join(
                item.public_bytes(Encoding.PEM) for item in trusted_certificates
            ).decode(),
        }
    raise GovernanceError(f"the timestamp authority's response does not verify: {cause}")


def verify_timestamp(entry: Entry, certificates: Certificates | None = None) -> Timestamp:
    """Verify the response in `entry` against `certificates`, by default those stored in `entry`."""
    try:
        trusted_certificates = certificates or x509.load_pem_x509_certificates(entry["certificates"].encode())
        message = entry["checkpoint"].encode()
        response = b64decode(entry["response"])
        time = _verify_response(response, message, trusted_certificates)
        root = _find_root(response, message, trusted_certificates)
    except (VerificationError, ValueError, KeyError) as error:
        raise IntegrityError(
            f"the timestamp in audit entry {entry['seq']} does not verify: {error}"
        ) from None
    return Timestamp(
        seq=entry["seq"],
        size=Checkpoint.parse(entry["checkpoint"]).size,
        time=time,
        authority=root.subject.rfc4514_string(),
        certificate_sha256=root.fingerprint(SHA256()).hex(),
    )


def verify_timestamps(log: Log, seqs: list[int], certificate_path: Path | None) -> list[Timestamp]:
    """Verify the `timestamp` entries at `seqs`, and that their checkpoints match `log`.

    The hashes of `log` must already be verified. `certificate_path` overrides the stored certificates.
    """
    certificates = read_certificates(certificate_path) if certificate_path else None
    timestamps = []
    for entry in map(log.get, seqs):
        result = verify_timestamp(entry, certificates)
        checkpoint = Checkpoint.parse(entry["checkpoint"])
        if checkpoint.size <= result.seq and log.load_tree(checkpoint.size).root == checkpoint.root:
            timestamps.append(result)
        # A recovery may have accepted rewritten entries, of which earlier timestamps prove nothing.
        elif not log.find_last(kind="recovery", after=result.seq, pick=[]):
            raise IntegrityError(
                f"entries 0 to {checkpoint.size - 1} do not match the timestamp in audit entry {result.seq}"
            )
    if certificates and not timestamps:
        raise IntegrityError(f"the log has no timestamp to check against {certificate_path}")
    return timestamps


def _post_request(url: str, body: bytes) -> bytes:
    request = Request(url, body, {"Content-Type": "application/timestamp-query"})
    try:
        with build_opener(_RejectRedirects).open(request, timeout=TIMEOUT_SECONDS) as http_response:
            return bytes(http_response.read(MAX_RESPONSE_BYTES))
    except HTTPError as error:
        raise GovernanceError(f"the timestamp authority responded with HTTP status {error.code}") from None
    except (OSError, HTTPException) as error:
        cause = type(getattr(error, "reason", error)).__name__
        raise GovernanceError(f"the timestamp authority cannot be reached ({cause})") from None


def _verify_response(
    data: bytes, message: bytes, trusted_certificates: Certificates, nonce: int | None = None
) -> str:
    """Return the latest time that the response allows for `message`."""
    response = decode_timestamp_response(data)
    VerifierBuilder(roots=trusted_certificates, nonce=nonce).build().verify_message(response, message)
    time = response.tst_info.gen_time
    time = time.replace(tzinfo=time.tzinfo or UTC)
    if accuracy := response.tst_info.accuracy:
        time += timedelta(0, accuracy.seconds or 0, accuracy.micros or 0, accuracy.millis or 0)
    return format_timestamp(time + timedelta(microseconds=-time.microsecond % 1_000_000))


def _find_root(response: bytes, message: bytes, trusted_certificates: Certificates) -> x509.Certificate:
    """Return the one of `trusted_certificates` that the verification of `response` depends on."""
    for index in range(len(trusted_certificates) - 1, 0, -1):
        try:
            _verify_response(response, message, trusted_certificates[:index])
        except VerificationError:
            return trusted_certificates[index]
    return trusted_certificates[0]
