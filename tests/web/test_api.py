"""The HTTP API: submissions, upload limits, workers and schema conformance."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from schemathesis.python.asgi import get_client
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from governance import Workspace
from governance.audit.files import CHECKPOINT_FILENAME
from governance.web.app import create_app
from governance.web.errors import Problem
from tests.helpers import create_signer, simulate_candidate, simulate_cohort, write_policy
from tests.web.helpers import encode_csv_upload, format_month_period

ITERATIONS_PATH = "/api/devices/icu/iterations"


def list_staged_files(workspace):
    return [*(workspace.home / "evidence/staging").rglob("*")]


def test_a_retry_returns_the_same_entry_with_the_current_gate_result(console):
    client, workspace = console.use_token("submitter"), console.workspace
    request_options = {
        "files": {"candidate": encode_csv_upload(simulate_candidate(0.73, seed=5))},
        "data": {"version": "v3"},
    }
    first_body = client.post(ITERATIONS_PATH, **request_options).json()
    assert (first_body["decision"], first_body["repeated"]) == ("CLINICAL REVIEW", False)
    assert (first_body["gate"]["allowed"], first_body["gate"]["answer"]) == (False, "held")
    assert first_body["actor"] == {"name": "submitter", "authenticated": True}
    assert first_body["figures"]["candidate.sensitivity"]["value"] == 0.73
    assert {key: first_body[key] for key in first_body.keys() - {"gate", "repeated"}} == workspace.log.get(
        first_body["seq"]
    )

    workspace.accept("icu", "v3", create_signer())
    log_size, retry_body = workspace.log.size, client.post(ITERATIONS_PATH, **request_options).json()
    assert (retry_body["seq"], retry_body["repeated"], retry_body["gate"]["allowed"]) == (
        first_body["seq"],
        True,
        True,
    )
    assert workspace.log.size == log_size
    assert client.get("/api/devices/icu").json()["released"] == "v3"

    workspace.roll_back("icu", "v1", create_signer())
    assert client.post(ITERATIONS_PATH, **request_options).json()["gate"]["allowed"] is False
    assert client.get("/api/devices/icu/gate?version=v1").json()["allowed"] is True
    assert client.post("/api/devices/icu/deployments", json={"version": "v1"}).json()["kind"] == "deployment"
    assert list_staged_files(workspace) == []


def test_late_labels_re_evaluate_their_batch(shared_console):
    client, cases = shared_console.use_token("submitter"), simulate_cohort("july", sensitivity=0.5)
    batch = client.post(
        ITERATIONS_PATH,
        files={"batch": encode_csv_upload(cases.drop("label"))},
        data={"period": format_month_period(7)},
    ).json()
    assert (batch["alarm"], batch["gate"]) == ("UNDETERMINED", None)
    [relabelled_entry] = client.post(
        "/api/devices/icu/labels", files={"labels": encode_csv_upload(cases["id", "label"])}
    ).json()
    assert (relabelled_entry["iteration"], relabelled_entry["alarm"]) == (batch["iteration"], "ALARM")
    assert client.get("/api/devices/icu/figures?name=field.sensitivity&limit=1").json()[0]["value"] == 0.5


def test_supplied_figures_are_uploaded_as_a_file(shared_console):
    files = {"figures": ("figures.json", json.dumps({"candidate.dice": 0.4}))}
    response = shared_console.use_token("submitter").post(
        "/api/devices/outlines/iterations", files=files, data={"version": "u3"}
    )
    assert (response.json()["decision"], response.json()["gate"]["answer"]) == ("REJECT", "barred")


def test_a_refused_file_is_identified_by_its_role_and_never_by_its_client_filename(shared_console, tmp_path):
    client, home = shared_console.use_token("submitter"), shared_console.workspace.home
    name = str(tmp_path / "patient-name.csv")
    content = simulate_candidate(seed=9).write_csv().replace("golden-1,0.", "golden-1,high", 1)
    response = client.post(ITERATIONS_PATH, files={"candidate": (name, content)}, data={"version": "bad"})
    assert response.status_code == 422
    assert [response.json()[key] for key in ("file", "column", "row")] == ["candidate", "score", 3]
    refusal_json = json.dumps(shared_console.workspace.log.find_last(kind="refusal"))
    assert (
        "patient-name" not in response.text + refusal_json and str(home) not in response.text + refusal_json
    )
    assert not Path(name).exists() and list_staged_files(shared_console.workspace) == []


@pytest.mark.parametrize("field", ["candidate", "batch", "training", "figures"])
def test_a_path_in_place_of_a_file_is_refused(console, tmp_path, field):
    simulate_candidate(seed=3).write_csv(file := tmp_path / "scores.csv")
    fields = {field: (None, str(file)), "version": (None, "v9")}
    response = console.use_token("submitter").post(ITERATIONS_PATH, files=fields)
    assert response.status_code == 422 and "not its name" in response.text


def test_an_unknown_or_duplicate_field_is_refused(console):
    client, batch = console.use_token("submitter"), ("batch", encode_csv_upload(simulate_cohort("june")))
    assert "scoredby" in client.post(ITERATIONS_PATH, files=[batch], data={"scoredby": "v0"}).json()["error"]
    assert "duplicated" in client.post(ITERATIONS_PATH, files=[batch, batch]).json()["error"]
    assert client.get("/api/audit?devise=icu").status_code == 422
    assert list_staged_files(console.workspace) == []


def stream_endless_upload(app, headers, staged_sizes, path=ITERATIONS_PATH):
    """Post an endless file to `path` of `app` in 1 MB chunks, and return the status code and the body.

    Before each chunk, append the total size of the staged files to `staged_sizes`.
    """
    part_header = b'--x\r\nContent-Disposition: form-data; name="batch"; filename="a.csv"\r\n\r\n'
    headers = {"content-type": "multipart/form-data; boundary=x"} | headers
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    messages = []

    async def receive():
        staged_sizes.append(
            sum(file.stat().st_size for file in list_staged_files(app.state.workspace) if file.is_file())
        )
        assert len(staged_sizes) < 20
        return {
            "type": "http.request",
            "body": b"1" * 10**6 if staged_sizes[1:] else part_header,
            "more_body": True,
        }

    async def send(message):
        messages.append(message)

    asyncio.run(app(scope, receive, send))
    return messages[0]["status"], messages[1]["body"].decode()


@pytest.mark.parametrize(
    ("role", "content_length", "status"),
    [(None, 10, 401), ("viewer", 10, 403), ("submitter", 10**9 + 1, 413)],
)
def test_an_unauthorized_or_oversized_upload_is_refused_before_its_body_is_read(
    console, role, content_length, status
):
    headers = {"content-length": str(content_length)} | (
        {"authorization": f"Bearer {console.create_token(role)}"} if role else {}
    )
    assert stream_endless_upload(console.app, headers, staged_sizes := [])[0] == status
    assert staged_sizes == []


def test_an_upload_without_content_length_is_spooled_in_the_workspace_up_to_the_limit(console, monkeypatch):
    monkeypatch.setenv("GOVERNANCE_MAX_UPLOAD_MB", "4")
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/directory")
    app, headers = (
        create_app(console.workspace),
        {"authorization": f"Bearer {console.create_token('submitter')}"},
    )
    status, body = stream_endless_upload(app, headers, staged_sizes := [])
    assert status == 413 and "limit of 4 MB" in body
    assert len(staged_sizes) == 5 and staged_sizes[-1] > 2 * 10**6
    assert list_staged_files(console.workspace) == []
    assert stream_endless_upload(app, {}, [], "/login")[0] == 413


def test_the_log_is_filtered_and_paged(console):
    client, pages = console.use_token("viewer"), []
    query = {"device": "icu", "kind": "iteration", "limit": 4}
    while page := client.get("/api/audit", params=query).json():
        pages.append([entry["iteration"] for entry in page])
        query["after"] = page[-1]["seq"]
    assert pages == [[0, 1, 2, 3], [4, 5]]
    assert [entry["version"] for entry in client.get("/api/audit?decision=reject").json()] == ["u2"]


def test_an_error_response_contains_no_server_path(console, caplog):
    client = console.use_token("viewer")
    (console.workspace.home / CHECKPOINT_FILENAME).unlink()
    response = client.get("/api/devices/icu/gate?version=v1")
    assert response.status_code == 500 and str(console.workspace.home) not in response.text
    assert str(console.workspace.home) in caplog.text


def abort_process(workspace, started_path):
    while not started_path.exists():
        time.sleep(0.01)
    os.abort()


def wait_for_file(workspace, started_path, done_path):
    started_path.touch()
    while not done_path.exists():
        time.sleep(0.01)
    return workspace.actor["name"]


def test_a_worker_crash_fails_only_its_own_request(console, tmp_path):
    worker_pool, workspace = (
        console.app.state.worker_pool,
        console.workspace.with_principal("viewer", frozenset(["viewer"])),
    )
    started_path, done_path = tmp_path / "started", tmp_path / "done"

    async def run_concurrently():
        surviving_task = asyncio.create_task(
            worker_pool.run_task(wait_for_file, workspace, started_path, done_path)
        )
        try:
            with pytest.raises(Problem, match="Parquet") as excinfo:
                await worker_pool.run_task(abort_process, workspace, started_path)
        finally:
            done_path.touch()
        return (
            excinfo.value.status,
            await surviving_task,
            await worker_pool.run_task(wait_for_file, workspace, started_path, done_path),
        )

    assert asyncio.run(run_concurrently()) == (503, "viewer", "viewer")


def test_a_truncated_upload_is_refused(console):
    client, log_size = console.use_token("submitter"), console.workspace.log.size
    files = {
        "candidate": encode_csv_upload(simulate_candidate(seed=6)),
        "batch": encode_csv_upload(simulate_cohort("june", sensitivity=0.4)),
    }
    full_request = client.build_request("POST", ITERATIONS_PATH, files=files)
    response = client.post(
        ITERATIONS_PATH,
        content=full_request.read()[:-1000],
        headers={"content-type": full_request.headers["content-type"]},
    )
    assert response.status_code == 400 and "truncated" in response.text
    assert console.workspace.log.size == log_size and list_staged_files(console.workspace) == []


@pytest.mark.parametrize(
    ("boundary", "parts", "message"),
    [
        ("", [('name="version"', "v1")], "no multipart boundary"),
        ("; boundary=y", [('name="version"', "v1")], "multipart|truncated"),
        ("; boundary=x", [('filename="a.csv"', "id")], "has no `name`"),
        ("; boundary=x", [(f'name="f{index}"; filename="a.csv"', "id") for index in range(9)], "at most 8"),
        ("; boundary=x", [(f'name="f{index}"', "text") for index in range(17)], "at most 16"),
        ("; boundary=x", [('name="version"', "v" * (2**20 + 1))], "1,048,576 bytes"),
    ],
    ids=["no boundary", "wrong boundary", "no name", "file count", "field count", "field size"],
)
def test_a_malformed_multipart_body_is_refused_with_its_cause(shared_console, boundary, parts, message):
    body = "".join(
        f"--x\r\nContent-Disposition: form-data; {header}\r\n\r\n{data}\r\n" for header, data in parts
    )
    response = shared_console.use_token("submitter").post(
        ITERATIONS_PATH,
        content=f"{body}--x--\r\n",
        headers={"content-type": f"multipart/form-data{boundary}"},
    )
    assert response.status_code == 400 and re.search(message, response.json()["error"])
    assert list_staged_files(shared_console.workspace) == []


@pytest.mark.parametrize("content_type", ["application/json", "application/x-www-form-urlencoded"])
def test_a_body_that_is_not_json_is_refused_with_the_expected_content_type(console, content_type):
    request_options = {"content": "version=v1", "headers": {"content-type": content_type}}
    response = console.use_token("submitter").post("/api/devices/icu/deployments", **request_options)
    assert response.status_code == 400 and "application/json" in response.text


def test_the_documented_script_deploys_only_if_the_gate_allows(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/http-api.md").read_text()
    [script] = [block for block in re.findall(r"```sh\n(.*?)```", manual, re.DOTALL) if "./deploy" in block]
    if not shutil.which("jq"):
        pytest.skip("jq is not installed")
    (tmp_path / "deploy").write_text("#!/bin/sh\necho deployed")
    (tmp_path / "deploy").chmod(0o755)
    # The last case is an unreachable server, with a stale answer.json from an earlier run.
    for allowed, exit_code, expected_output in (("false", 0, ""), ("true", 0, "deployed\n"), ("true", 7, "")):
        (tmp_path / "answer.json").write_text(f'{{"gate": {{"allowed": {allowed}}}}}')
        command = f"curl() {{ return {exit_code}; }}\n{script}"
        process = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, text=True)
        assert process.stdout.removeprefix(f"{allowed}\n") == expected_output


def test_pages_and_workers_use_postgresql_too(postgres_url, tmp_path, open_console):
    with Workspace.create(tmp_path / "home", database_url=postgres_url) as workspace:
        workspace.register(write_policy(tmp_path), golden=simulate_cohort("golden"))
        workspace.evaluate("icu", candidate=simulate_candidate(), version="v0")
        workspace.accounts.add("submitter", "a long test password", roles=["submitter"])
        with open_console(workspace) as console:
            response = console.use_token("submitter").post(
                ITERATIONS_PATH, files={"batch": encode_csv_upload(simulate_cohort("june"))}
            )
            assert response.json()["alarm"] == "CLEAR"
            client = console.use_session("submitter")
            for path in (
                "/",
                "/devices/icu",
                "/devices/icu/figures?figure=field.ppv",
                "/devices/icu/iterations/1",
                "/audit",
            ):
                assert "Clear" in client.get(path).text, path


def test_schemathesis_finds_no_server_error_and_no_schema_violation(console):
    headers = {"authorization": f"Bearer {console.create_token('submitter')}"}
    schema = schemathesis.openapi.from_asgi("/openapi.json", console.app, headers=headers)
    operations = [result.ok() for result in schema.get_all_operations()]
    checks = [schemathesis.checks.not_a_server_error, status_code_conformance, response_schema_conformance]
    statuses = set()

    with get_client(console.app) as client:
        for operation in operations:
            modes = (operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

            @seed(7)
            @settings(max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
            @given(st.one_of(*modes), st.sampled_from(["icu", "outlines", None]))
            def check_operation(case, device):
                # A generated name would always fail with "no such device".
                if device and "device" in (case.path_parameters or {}):
                    case.path_parameters["device"] = device
                statuses.add(
                    case.call_and_validate(session=client, headers=headers, checks=checks).status_code
                )

            check_operation()
    assert len(operations) >= 10 and statuses >= {200, 404, 422}
    assert list_staged_files(console.workspace) == []
