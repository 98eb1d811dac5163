"""A throw-away PostgreSQL cluster on loopback: a pytest plugin, and a context manager for benchmarks."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest


def skip_unavailable(reason):
    """Skip, except where every test has to run."""
    if os.environ.get("GOVERNANCE_TEST_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


def find_server_programs():
    """The directory that holds initdb and pg_ctl, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Cluster:
    def __init__(self, port, password):
        self.port, self.password = port, password

    def format_url(self, database):
        return f"postgresql://owner:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """The owner's URL of a new, empty database."""
        name = f"log_{secrets.token_hex(6)}"
        with psycopg.connect(self.format_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.format_url(name)


@contextmanager
def start_cluster(durable=False):
    """Run a cluster for the length of the block. Benchmarks ask for a `durable` one, which syncs."""
    programs, password = find_server_programs(), secrets.token_hex(16)
    # The server refuses to run as root.
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="governance-postgres-") as directory:
        if user:
            shutil.chown(directory, user)
        Path(directory, "password").write_text(password)
        Path(directory, "password").chmod(0o644)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        run(
            "initdb",
            "-U",
            "owner",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--locale=C",
            "-N",
        )
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync={durable}"
        run("pg_ctl", "-w", "-l", f"{directory}/server.log", "-o", options, "start")
        try:
            yield Cluster(port, password)
        finally:
            run("pg_ctl", "-w", "-m", "immediate", "stop")


@pytest.fixture(scope="session")
def postgres_cluster():
    if not find_server_programs():
        skip_unavailable("no PostgreSQL server is installed")
    with start_cluster() as running:
        yield running


@pytest.fixture
def postgres_url(postgres_cluster):
    """The owner's URL of an empty database."""
    return postgres_cluster.create_database()
