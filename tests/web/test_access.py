"""Authentication, authorisation and CSRF protection of every route."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.routing import iter_route_contexts

from governance.services.context import ROLES
from governance.web.auth import SESSION_COOKIE
from tests.helpers import PASSWORD, run_command
from tests.web.helpers import extract_hidden_fields, extract_text

PUBLIC_PATHS = {"/login", "/healthz", "/console.css"}
DOCUMENTATION_PATHS = {"/docs", "/openapi.json"}
PATH_PARAMETERS = {"device": "icu", "number": 0, "seq": 1, "page": "alarm"}
QUERIES_BY_SUFFIX = {"gate": "?version=v1", "api/devices/icu/figures": "?name=field.ppv"}


def list_endpoints(app):
    endpoints = []
    for route in iter_route_contexts(app.routes):
        path = route.path.format(**PATH_PARAMETERS)
        query = next((query for suffix, query in QUERIES_BY_SUFFIX.items() if path.endswith(suffix)), "")
        endpoints += [(method, path + query) for method in route.methods]
    assert len(endpoints) > 30
    return endpoints


def classify_response(response):
    if response.status_code == 401 or response.headers.get("location", "").startswith("/login"):
        return "unauthenticated"
    assert response.status_code < 500, response.text
    return "forbidden" if response.status_code == 403 else "authorized"


def test_an_anonymous_client_can_access_only_public_paths(console):
    client, log_size = console.use_no_credentials(), console.workspace.log.size
    for method, path in list_endpoints(console.app):
        if path not in PUBLIC_PATHS:
            assert classify_response(client.request(method, path)) == "unauthenticated", path
    assert console.workspace.log.size == log_size
    assert client.get("/").headers["location"] == "/login"
    assert client.get("/api/devices").status_code == 401
    assert client.get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize("role", ROLES)
def test_each_role_reads_every_page_and_only_a_reviewer_signs(shared_console, role):
    client = shared_console.use_session(role)
    csrf_token = extract_hidden_fields(client.get("/"))["csrf"]
    for method, path in list_endpoints(shared_console.app):
        if path in PUBLIC_PATHS or path == "/logout":
            continue
        response = client.request(method, path, data={"csrf": csrf_token} if method == "POST" else None)
        if path.startswith("/api/"):
            assert response.status_code == 401, "the API must not accept a session cookie"
        elif method == "GET":
            assert response.status_code == (404 if path == "/reports/1" else 200), path
        else:
            is_allowed = role == "reviewer" or "/sign/" not in path
            assert classify_response(response) == ("authorized" if is_allowed else "forbidden"), path


@pytest.mark.parametrize("role", ["viewer", "submitter"])
def test_a_token_authorizes_only_the_api_and_writing_requires_a_submitter(console, role):
    client = console.use_token(role)
    for method, path in list_endpoints(console.app):
        if path in PUBLIC_PATHS:
            continue
        response = client.request(method, path)
        if not path.startswith("/api/") and path not in DOCUMENTATION_PATHS:
            assert classify_response(response) == "unauthenticated", path
        elif method == "GET":
            assert response.status_code == 200, path
        else:
            assert classify_response(response) == ("authorized" if role == "submitter" else "forbidden"), path


def test_every_form_needs_its_own_sessions_csrf_token(console):
    other_csrf_token = extract_hidden_fields(console.use_session("reviewer").get("/"))["csrf"]
    client = console.use_session("reviewer")
    own_csrf_token = extract_hidden_fields(client.get("/"))["csrf"]
    for method, path in list_endpoints(console.app):
        if method == "POST" and not path.startswith("/api/"):
            for foreign_headers in ({"sec-fetch-site": "same-site"}, {"origin": "https://elsewhere.test"}):
                assert (
                    "another site"
                    in client.post(path, data={"csrf": own_csrf_token}, headers=foreign_headers).text
                ), path
            for data in ({}, {"csrf": other_csrf_token}) if path != "/login" else ():
                assert "another site" in client.post(path, data=data).text, path


def test_login_sets_a_secure_cookie_and_redirects_to_the_requested_page(console):
    client = console.use_no_credentials()
    form = client.get("/audit?device=icu", follow_redirects=True)
    return_url = re.search(r'name="then" value="(.*?)"', form.text)[1]
    response = client.post("/login", data={"name": "Viewer", "password": PASSWORD, "then": return_url})
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(response.headers["set-cookie"].split("; "))
    assert client.get(response.headers["location"]).headers["location"] == "/audit?device=icu"


@pytest.mark.parametrize(
    "return_url", ["https://elsewhere.test", "//elsewhere.test", "/\\elsewhere.test", "/\t/x"]
)
def test_login_never_redirects_to_another_site(console, return_url):
    assert console.use_session("viewer").get("/login", params={"then": return_url}).headers["location"] == "/"


def test_login_explains_a_rejected_cookie(console):
    credentials = {"name": "viewer", "password": PASSWORD}
    response = console.use_no_credentials().post(
        "http://console.test/login", data=credentials, follow_redirects=True
    )
    assert "over HTTPS" in extract_text(response)


def test_failed_logins_are_rate_limited_and_logged(console):
    now = datetime.now(UTC)
    console.workspace.log.clock = lambda: now
    passwords = ["wrong"] * 3 + [PASSWORD]
    responses = [
        console.client.post("/login", data={"name": "viewer", "password": password}) for password in passwords
    ]
    assert [response.status_code for response in responses] == [403, 403, 403, 429]
    assert console.workspace.log.count(kind="failed_login") == 3


def test_a_session_expires(console):
    client = console.use_no_credentials()
    client.post("/login", data={"name": "viewer", "password": PASSWORD})
    for hours, expected in ((7, "authorized"), (9, "unauthenticated")):
        console.workspace.log.clock = lambda hours=hours: datetime.now(UTC) + timedelta(hours=hours)
        assert classify_response(client.get("/")) == expected


def test_signing_with_an_expired_session_records_nothing_and_redirects_to_login(console):
    path, client = "/devices/icu/sign/review?version=v2", console.use_session("reviewer")
    form_page = client.get(path)
    console.workspace.log.clock = lambda: datetime.now(UTC) + timedelta(hours=2)
    response = console.submit_form(path, form_page, verdict="accept", reason="Checked.", password=PASSWORD)
    form = client.get(response.headers["location"]).text
    assert "nothing was signed" in form and f'name="then" value="{path}"' in form
    assert console.workspace.status("icu").held == ["v2"]


def test_logging_out_ends_the_session_on_the_server(console):
    client = console.use_session("viewer")
    secret = client.cookies[SESSION_COOKIE]
    console.submit_form("/logout", client.get("/"))
    assert (
        classify_response(
            console.use_no_credentials().get("/", headers={"cookie": f"{SESSION_COOKIE}={secret}"})
        )
        == "unauthenticated"
    )


def test_a_password_change_requires_the_current_password(console):
    form_page, new_password = console.use_session("viewer").get("/account"), "another long password"
    assert (
        console.submit_form(
            "/account/password", form_page, password="x", new=new_password, again=new_password
        ).status_code
        == 403
    )
    assert (
        "differ"
        in console.submit_form(
            "/account/password", form_page, password=PASSWORD, new=new_password, again="x"
        ).text
    )
    console.submit_form(
        "/account/password", form_page, password=PASSWORD, new=new_password, again=new_password
    )
    assert classify_response(console.client.get("/")) == "unauthenticated"
    assert console.workspace.login("viewer", new_password)


def test_a_token_created_in_the_console_is_valid_until_its_owner_revokes_it(console):
    form_page, form = (
        console.use_session("viewer").get("/account"),
        {"password": PASSWORD, "label": "dashboard"},
    )
    assert console.submit_form("/account/tokens", form_page, role="submitter", **form).status_code == 403
    secret = re.search(
        'id="secret">(.*?)<', console.submit_form("/account/tokens", form_page, role="viewer", **form).text
    )[1]
    for user, status in (("submitter", 200), ("viewer", 401)):
        console.submit_form(
            "/account/tokens/revoke", console.use_session(user).get("/"), token=secret.split(".")[0]
        )
        assert (
            console.client.get("/api/devices", headers={"authorization": f"Bearer {secret}"}).status_code
            == status
        )


def test_with_no_accounts_the_login_page_gives_a_command_that_adds_one(empty, open_console):
    with open_console(empty) as console:
        command = re.search("<pre>governance (.*?)</pre>", console.client.get("/login").text)[1]
        arguments = command.replace("NAME", "reviewer").split()
        assert run_command(empty.home, *arguments, env={"GOVERNANCE_NEW_PASSWORD": PASSWORD}).returncode == 0
        assert "no accounts" not in console.client.get("/login").text
        client = console.use_session("reviewer")
        for path in ("/", "/reports"):
            assert "governance register" in client.get(path).text
        assert "Nothing is waiting" in client.get("/queue").text


@pytest.mark.parametrize("path", ["/", "/login", "/api/devices", "/nowhere", "/devices/nothing"])
def test_every_response_forbids_scripts_framing_and_caching(console, path):
    headers = console.use_session("viewer").get(path).headers
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(
        headers["content-security-policy"].split("; ")
    )
    assert headers["cache-control"] == "no-store"
