"""Running a server process on loopback for the duration of a fixture."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

STARTUP_TIMEOUT_SECONDS = 120


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def run_server(command, directory, is_ready):
    """Run `command` in `directory`, and enter the block once `is_ready()` is true."""
    log_path, deadline = directory / "server.log", time.monotonic() + STARTUP_TIMEOUT_SECONDS
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            while not is_ready():
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.1)
            yield
        finally:
            process.kill()
