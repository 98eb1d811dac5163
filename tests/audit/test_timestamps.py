"""RFC 3161 timestamps, from `openssl ts` as an authority on loopback."""

import subprocess
from base64 import b64decode
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from governance import GovernanceError, RefusedError
from governance.audit.checkpoint import Checkpoint
from governance.audit.errors import IntegrityError
from governance.audit.timestamps import read_certificates, request_timestamp
from governance.daemon import monitoring
from tests.daemon.helpers import FakeClock, create_daemon, write_settings
from tests.helpers import run_command, run_json_command, simulate_cohort

OPENSSL_CONFIG = """
[tsa]
default_tsa = authority
[authority]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
accuracy = secs:2
"""


def run_openssl(directory, command, data=None):
    arguments = ["openssl", *command.split()]
    return subprocess.run(arguments, cwd=directory, input=data, capture_output=True, check=True).stdout


@contextmanager
def serve_authority(directory):
    directory.mkdir()
    (directory / "tsa.conf").write_text(OPENSSL_CONFIG)
    request_command = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    run_openssl(directory, f"{request_command} -subj /CN={directory.name} -keyout root.key -out root.pem")
    run_openssl(
        directory,
        f"{request_command} -subj /CN=signer -keyout signer.key -out signer.pem -CA root.pem -CAkey root.key"
        " -addext extendedKeyUsage=critical,timeStamping -addext basicConstraints=CA:FALSE",
    )

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.queries.append(self.rfile.read(int(self.headers["Content-Length"])))
            command = "ts -reply -config tsa.conf -queryfile /dev/stdin"
            self.send_response(server.status)
            self.send_header("Location", "/moved")
            self.end_headers()
            self.wfile.write(server.fixed_response or run_openssl(directory, command, server.queries[-1]))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.queries, server.status, server.fixed_response = [], 200, None
        server.url, server.certificate = f"http://127.0.0.1:{server.server_port}/", directory / "root.pem"
        server.settings = f'[timestamps]\nurl = "{server.url}"\ncertificate = "{server.certificate}"\n'
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def authority(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serve_authority(tmp_path / "test-authority") as server:
        yield server


@pytest.fixture
def other_authority(tmp_path):
    with serve_authority(tmp_path / "other-authority") as server:
        yield server


def test_the_command_records_a_timestamp_that_openssl_verify_and_reports_accept(icu, authority, tmp_path):
    assert "[timestamps]" in run_command(icu.home, "audit", "timestamp").stderr
    write_settings(icu, authority.settings)
    size, start_time = icu.log.size, datetime.now(UTC).replace(microsecond=0)
    exit_code, result = run_json_command(icu.home, "audit", "timestamp")
    assert (exit_code, result["size"], result["authority"]) == (0, size, "CN=test-authority")
    assert start_time <= datetime.fromisoformat(result["time"]) - timedelta(seconds=2) <= datetime.now(UTC)

    entry = icu.log.get(result["seq"])
    (tmp_path / "checkpoint").write_text(entry["checkpoint"])
    (tmp_path / "response.tsr").write_bytes(b64decode(entry["response"]))
    command = f"ts -verify -data checkpoint -in response.tsr -CAfile {authority.certificate}"
    assert b"Verification: OK" in run_openssl(tmp_path, command)

    statement = f"0 to {size - 1} existed by {result['time'][:19].replace('T', ' ')} UTC"
    assert (
        statement
        in run_command(icu.home, "audit", "verify", "--timestamp-certificate", authority.certificate).stdout
    )
    icu.report.decision("icu", 0, tmp_path / "report.html")
    assert statement in (tmp_path / "report.html").read_text()


def test_the_daemon_takes_timestamps_on_schedule_and_reports_an_authority_that_is_down(icu, authority):
    icu.log.clock = clock = FakeClock(datetime.now(UTC).isoformat())
    write_settings(icu, authority.settings)
    daemon = create_daemon(icu)
    for authority.status in (200, 200, 503):
        clock.advance(days=1)
        for _ in range(2):
            daemon.run_once()
    assert "HTTP status 503" in monitoring.check_health(daemon.runner).problems["timestamp"]
    result = icu.audit.verify()
    assert result.timestamp_count == 2 and result.first_timestamp.size < result.latest_timestamp.size


def test_no_response_is_recorded_unless_it_verifies(icu, authority, other_authority):
    with pytest.raises(GovernanceError, match="does not verify"):
        icu.audit.create_timestamp(other_authority.url, authority.certificate)
    # The same checkpoint, but the nonce of an earlier request.
    payload = request_timestamp(
        icu.audit.checkpoint(), authority.url, read_certificates(authority.certificate)
    )
    for authority.fixed_response in (b64decode(payload["response"]), b"<html>Sign in</html>"):
        with pytest.raises(GovernanceError, match="does not verify"):
            icu.audit.create_timestamp(authority.url, authority.certificate)
    authority.status = 302
    with pytest.raises(GovernanceError, match="HTTP status 302"):
        icu.audit.create_timestamp(authority.url, authority.certificate)
    with pytest.raises(RefusedError, match="must have the format https"):
        icu.audit.create_timestamp(authority.certificate.as_uri(), authority.certificate)
    assert icu.audit.verify().timestamp_count == 0


def test_verify_checks_timestamps_against_the_supplied_certificates(
    icu, authority, other_authority, tmp_path
):
    with pytest.raises(IntegrityError, match="has no timestamp"):
        icu.audit.verify(timestamp_certificate=authority.certificate)
    for signing_authority in (other_authority, authority):
        icu.audit.create_timestamp(signing_authority.url, signing_authority.certificate)
    with pytest.raises(IntegrityError, match="does not verify"):
        icu.audit.verify(timestamp_certificate=authority.certificate)
    (tmp_path / "both.pem").write_text(
        authority.certificate.read_text() + other_authority.certificate.read_text()
    )
    result = icu.audit.verify(timestamp_certificate=tmp_path / "both.pem")
    assert result.first_timestamp.authority == "CN=other-authority"
    assert result.latest_timestamp.authority == "CN=test-authority"


@pytest.mark.parametrize("fault", ["later checkpoint", "other entries"])
def test_the_key_holder_cannot_attach_a_timestamp_to_other_entries(icu, authority, fault):
    checkpoint = icu.audit.checkpoint()
    if fault == "other entries":
        checkpoint = Checkpoint.parse(checkpoint.note.replace(f"\n{checkpoint.size}\n", "\n1\n"))
    payload = request_timestamp(checkpoint, authority.url, read_certificates(authority.certificate))
    if fault == "later checkpoint":
        icu.evaluate("icu", batch=simulate_cohort("a"))
        payload["checkpoint"] = icu.audit.checkpoint().note
    seq = icu.log.append("timestamp", payload, actor=icu.actor)["seq"]
    with pytest.raises(IntegrityError, match=f"timestamp.* in audit entry {seq}"):
        icu.audit.verify()
