"""A temporary S3 server on loopback, as a pytest plugin."""

import json
import secrets
import shutil
from contextlib import suppress
from datetime import timedelta

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.postgres import skip_unavailable
from tests.servers import find_free_ports, run_server

BUCKET, ACCESS_KEY, SECRET_KEY = "exports", "dummy-access-key", "dummy-secret-key"
PORT_OPTIONS = [
    f"{service}.port{suffix}" for service in ("s3", "master", "volume", "filer") for suffix in ("", ".grpc")
]


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    """The environment variables with which a client reaches the server."""
    if not shutil.which("weed"):
        skip_unavailable("SeaweedFS is not installed")
    directory, ports = tmp_path_factory.mktemp("s3"), find_free_ports(len(PORT_OPTIONS))
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += [
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=50",
    ]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{option}={port}" for option, port in zip(PORT_OPTIONS, ports, strict=True)]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
    }

    def is_ready():
        # The server creates the bucket on the first write.
        with suppress(BaseError, OSError):
            return bool(open_store(environment, "ready").put("probe", b"1"))
        return False

    with run_server(command, directory, is_ready):
        yield environment


def open_store(environment, prefix):
    return S3Store(
        BUCKET,
        prefix=prefix,
        endpoint=environment["AWS_ENDPOINT_URL"],
        access_key_id=ACCESS_KEY,
        secret_access_key=SECRET_KEY,
        client_options={"allow_http": True, "timeout": timedelta(seconds=30)},
        retry_config={"max_retries": 0},
    )


@pytest.fixture
def s3_store(s3_environment, monkeypatch):
    """A client for an empty prefix. The product reaches the same server through the environment."""
    for name, value in (s3_environment | {"NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    return open_store(s3_environment, secrets.token_hex(4))


@pytest.fixture
def s3_uri(s3_store):
    return f"s3://{BUCKET}/{s3_store.prefix}"
