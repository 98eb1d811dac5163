"""A temporary MariaDB server on loopback, as a pytest plugin."""

import os
import secrets
import shutil
import subprocess
from contextlib import suppress

import pymysql
import pytest

from tests.postgres import skip_unavailable
from tests.servers import find_free_ports, run_server

# The server's time zone tables hold only this zone, so that tests cover servers with and without them.
LOADED_TIMEZONE = "Europe/Oslo"


@pytest.fixture(scope="session")
def mariadb_url(tmp_path_factory):
    """The URL of an empty database on a server whose time zone is UTC."""
    server = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not server:
        skip_unavailable("no MariaDB server is installed")
    directory, password, (port,) = (
        tmp_path_factory.mktemp("mariadb"),
        secrets.token_hex(16),
        find_free_ports(1),
    )
    options = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=4M"]
    if os.getuid() == 0:
        options.append("--user=root")
    subprocess.run(["mariadb-install-db", *options, "--skip-test-db"], check=True, capture_output=True)
    (directory / "init.sql").write_text(
        f"CREATE DATABASE source;\nGRANT ALL ON *.* TO owner@'127.0.0.1' IDENTIFIED BY '{password}';\n"
    )
    options += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=server.sock", "--skip-name-resolve"]
    options += ["--default-time-zone=+00:00", f"--init-file={directory}/init.sql"]
    account = {"host": "127.0.0.1", "port": port, "user": "owner", "password": password}

    def is_ready():
        with suppress(pymysql.OperationalError), pymysql.connect(**account):
            return True
        return False

    with run_server([server, *options], directory, is_ready):
        command = ["mariadb-tzinfo-to-sql", f"/usr/share/zoneinfo/{LOADED_TIMEZONE}", LOADED_TIMEZONE]
        client = [
            "mariadb",
            "--no-defaults",
            *(f"--{key}={value}" for key, value in account.items()),
            "mysql",
        ]
        subprocess.run(client, input=subprocess.check_output(command), check=True, capture_output=True)
        yield f"mysql+pymysql://owner:{password}@127.0.0.1:{port}/source"
