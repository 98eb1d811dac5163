"""Helpers for the daemon's tests: submissions, a fake clock, the daemon process and loopback receivers."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from aiosmtpd.controller import Controller

from governance import Workspace
from governance.audit.log import Log
from governance.daemon.job_runner import JobRunner
from governance.daemon.service import Daemon
from governance.daemon.settings import load_settings
from tests.helpers import simulate_cohort, write_policy

TIMEOUT_SECONDS = 240
WEBHOOK_SETTINGS = '[receivers.hook]\nurl = { env = "HOOK_URL" }\n'
MAIL_SETTINGS = '[receivers.mail]\nurl = { env = "MAIL_URL" }\n'


class FakeClock:
    """A clock that starts at the ISO time `text` and changes only through `advance`."""

    def __init__(self, text):
        self.now = datetime.fromisoformat(text)

    def __call__(self):
        return self.now

    def advance(self, **duration):
        self.now += timedelta(**duration)


def create_workspace(directory, clock):
    """Create a workspace under `directory` whose log uses `clock`."""
    return Workspace(directory / "home", log=Log.create(directory / "home", clock=clock))


def register_device(workspace, directory, name="icu", **policy_options):
    """Register the device `name`, whose vendor model is already in use."""
    path = write_policy(directory, **policy_options)
    path.write_text(path.read_text().replace('id = "icu"', f'id = "{name}"'))
    workspace.register(path, golden=simulate_cohort("golden"), in_use="vendor-1")


def write_submission(workspace, name, device="icu", **arguments):
    """Create the inbox directory `name` with a manifest of `arguments`. Write each frame as a CSV file."""
    directory = workspace.home / "inbox" / name
    directory.mkdir(parents=True)
    for key, value in arguments.items():
        if hasattr(value, "write_csv"):
            value.write_csv(directory / f"{key}.csv")
            arguments[key] = f"{key}.csv"
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in {"device": device, **arguments}.items()]
    (directory / "draft").write_text("".join(lines))
    (directory / "draft").rename(directory / "submission.toml")
    return directory


def write_settings(workspace, text):
    """Write `text` to the daemon.toml of `workspace`."""
    (workspace.home / "daemon.toml").write_text(text)


def create_daemon(workspace):
    """Return an in-process daemon for `workspace`. Each `run_once` is one cycle, with normal back-off."""
    return Daemon(JobRunner(workspace), load_settings(workspace))


def list_periods(workspace, device="icu"):
    """Return the period labels of the iterations of `device`, in log order."""
    entries = workspace.log.find(device=device, kind="iteration", pick=[("period", "label")])
    return [entry["period"]["label"] for entry in entries if "period" in entry]


def wait_until(predicate):
    """Return the first truthy result of `predicate`, or fail after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate} timed out after {TIMEOUT_SECONDS} s"
        time.sleep(0.05)
    return result


def find_free_port():
    """Return an unused loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]


def fetch_url(port, path):
    """Return the status and body for `path` on the loopback `port`. The status is None if it is closed."""
    try:
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=60) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def create_environment(home, env=None):
    """Return the environment for a subprocess in the workspace `home`, with the overrides in `env`."""
    base_environment = {
        name: value for name, value in os.environ.items() if not name.startswith("GOVERNANCE_")
    }
    return base_environment | {"GOVERNANCE_HOME": str(home), "NO_PROXY": "127.0.0.1"} | (env or {})


class DaemonProcess:
    """A `governance daemon` process that writes its output to the file `output`."""

    def __init__(self, home, output, env=None, command=(sys.executable, "-m", "governance", "daemon")):
        self.output = output
        with output.open("wb") as file:
            self.popen = subprocess.Popen(
                command, env=create_environment(home, env), stdout=file, stderr=file
            )

    def read_events(self, name):
        lines = [json.loads(line) for line in self.output.read_text().split("\n")[:-1]]
        return [line for line in lines if line["event"] == name]

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(TIMEOUT_SECONDS)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


@contextmanager
def serve_webhook(tls_context=None):
    """Run a webhook that records notifications. While `is_down`, it responds 500 with the request path."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            length = int(self.headers["Content-Length"])
            if len(body := self.rfile.read(length)) < length:
                return
            server.request_count += 1
            if not (
                is_rejected := server.is_down or any(text.encode() in body for text in server.rejected_texts)
            ):
                server.notifications.append(json.loads(body))
            time.sleep(server.delay_seconds)
            self.send_response(500 if is_rejected else 200)
            self.end_headers()
            self.wfile.write(server.response_body or self.path.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.notifications = []
        server.request_count = 0
        server.is_down = False
        server.rejected_texts = []
        server.delay_seconds = 0
        server.response_body = None
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.url = f"json://127.0.0.1:{server.server_port}/hook-s3cret"
        server.list_titles = lambda: [
            notification["title"].removeprefix("[governance] ") for notification in server.notifications
        ]
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def serve_mailbox():
    """Run an SMTP server on loopback that records messages and rejects `rejected_addresses`."""

    class Mailbox:
        def __init__(self):
            self.messages = []
            self.recipients = []
            self.rejected_addresses = set()

        async def handle_RCPT(self, server, session, envelope, address, options):
            if address in self.rejected_addresses:
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            self.recipients += envelope.rcpt_tos
            self.messages.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    handler = Mailbox()
    port = find_free_port()
    handler.url = f"mailto://127.0.0.1:{port}?from=daemon@example.org&to=quality@example.org"
    server = Controller(
        handler, hostname="127.0.0.1", port=port, ready_timeout=TIMEOUT_SECONDS, server_hostname="test"
    )
    server.start()
    try:
        yield handler
    finally:
        server.stop()
