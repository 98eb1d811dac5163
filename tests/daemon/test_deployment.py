"""The files in docker/. No image is built: their commands are run outside a container."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from governance import Workspace
from tests.daemon.helpers import (
    create_environment,
    fetch_url,
    find_free_port,
    list_periods,
    register_device,
    wait_until,
    write_submission,
)
from tests.helpers import simulate_cohort
from tests.postgres import find_server_programs, skip_unavailable

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def run_compose_config(**passwords):
    for command in (["docker-compose"], ["docker", "compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            arguments = [
                "-f",
                DOCKER / "compose.yaml",
                "--env-file",
                "/dev/null",
                "config",
                "--format",
                "json",
            ]
            env = create_environment("", {"OWNER_PASSWORD": "", "APP_PASSWORD": "", **passwords})
            return subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)
    return skip_unavailable("Docker Compose is not on PATH")


@pytest.mark.parametrize("variable", ["OWNER_PASSWORD", "APP_PASSWORD"])
def test_there_is_no_default_password(variable):
    process = run_compose_config(**{variable: "x"})
    assert process.returncode and "openssl rand" in process.stderr


def test_only_the_console_is_published_and_only_init_is_the_owner():
    services = json.loads(run_compose_config(OWNER_PASSWORD="owner-word", APP_PASSWORD="app-word").stdout)[
        "services"
    ]
    ports = [
        (name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])
    ]
    assert ports == [("console", "127.0.0.1")]
    assert {name for name, service in services.items() if "owner-word" in str(service)} == {"db", "init"}
    assert {name for name, service in services.items() if "healthcheck" in service} == {
        "db",
        "daemon",
        "console",
    }


def test_the_compose_files_commands_work_outside_a_container(postgres_cluster, tmp_path, launch_daemon):
    process = run_compose_config(OWNER_PASSWORD=postgres_cluster.password, APP_PASSWORD="app-word")
    port = find_free_port()
    home = tmp_path / "home"
    # Bind to loopback, on unused ports.
    text = process.stdout.replace("@db:5432", f"@127.0.0.1:{postgres_cluster.port}").replace(
        "0.0.0.0", "127.0.0.1"
    )
    text = text.replace(":8000/", f":{port}/").replace('"8000"', f'"{port}"').replace("$$", "$")
    services = json.loads(text)["services"]
    bin_directory = Path(sys.executable).parent

    def get_service_environment(service):
        return services[service]["environment"] | {"PATH": f"{bin_directory}:/usr/bin:/bin"}

    def run_in_service(service, command):
        return subprocess.run(
            command, env=create_environment(home, get_service_environment(service)), capture_output=True
        ).returncode

    with psycopg.connect(postgres_cluster.format_url("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {get_service_environment('db')['POSTGRES_DB']}")
    script = [
        "-v",
        "ON_ERROR_STOP=1",
        "-f",
        DOCKER / "app-role.sql",
        postgres_cluster.format_url("governance"),
    ]
    assert run_in_service("db", [find_server_programs() / "psql", *script]) == 0
    assert [run_in_service("init", services["init"]["entrypoint"]) for _ in range(2)] == [0, 0]

    assert run_in_service("daemon", services["daemon"]["healthcheck"]["test"][1:]) == 1
    processes = {
        name: launch_daemon(
            home,
            env=get_service_environment(name),
            command=[bin_directory / "governance", *services[name]["command"]],
        )
        for name in ("daemon", "console")
    }
    with Workspace(
        home, database_url=get_service_environment("daemon")["GOVERNANCE_DATABASE_URL"]
    ) as workspace:
        register_device(workspace, tmp_path)
        write_submission(workspace, "1", batch=simulate_cohort("a"))
        wait_until(lambda: list_periods(workspace))
    wait_until(lambda: fetch_url(port, "/healthz")[0] or processes["console"].popen.poll() is not None)
    for name, process in processes.items():
        assert run_in_service(name, services[name]["healthcheck"]["test"][1:]) == 0, (
            process.output.read_text()
        )
    assert processes["daemon"].stop() == 0


def test_the_image_is_not_root_and_gets_every_file_that_it_copies():
    dockerfile = (DOCKER / "Dockerfile").read_text()
    copied_paths = {
        name for line in re.findall(r"^COPY (?!--)(.*) \S+$", dockerfile, re.M) for name in line.split()
    }
    assert copied_paths == set(re.findall(r"^!(.*)", (DOCKER / "Dockerfile.dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied_paths)
    assert re.findall(r"^USER (\d+)", dockerfile, re.M) == ["10001"]


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        skip_unavailable("systemd-analyze is not installed")
    unit = tmp_path / "governance.service"
    bin_directory = str(Path(sys.executable).parent)
    unit.write_text((DOCKER / unit.name).read_text().replace("/opt/governance/bin", bin_directory))
    process = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert process.returncode == 0 and unit.name not in process.stderr, process.stderr
