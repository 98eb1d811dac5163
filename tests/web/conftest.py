import shutil
import warnings
from contextlib import contextmanager
from datetime import timedelta

import pytest
from argon2 import PasswordHasher, profiles

from governance import Workspace
from governance.web.app import create_app
from governance.web.auth import SESSION_COOKIE
from tests.web.helpers import build_fleet, extract_hidden_fields

with warnings.catch_warnings(action="ignore"):  # Starlette warns that it prefers httpx2.
    from fastapi.testclient import TestClient


class Console:
    """An in-process application for `workspace`, and one test `client` whose credentials can be switched."""

    def __init__(self, workspace, client):
        self.workspace = workspace
        self.app = client.app
        self.client = client

    def _get_accounts(self, role):
        return self.workspace.with_principal(role, frozenset([role])).accounts

    def use_no_credentials(self):
        """Return the client, without a session or a token."""
        self.client.cookies.clear()
        self.client.headers.pop("authorization", None)
        return self.client

    def use_session(self, role):
        """Return the client, logged in as the account named `role`."""
        self.use_no_credentials().cookies.set(
            SESSION_COOKIE, self._get_accounts(role).start_session(timedelta(hours=1))
        )
        return self.client

    def create_token(self, role):
        """Return a new API token of the account named `role`."""
        return self._get_accounts(role).create_token(role, role)

    def use_token(self, role):
        """Return the client, with an API token of the account named `role`."""
        self.use_no_credentials().headers["authorization"] = f"Bearer {self.create_token(role)}"
        return self.client

    def submit_form(self, path, form_page=None, **fields):
        """Post `fields` to `path`, with the hidden fields of `form_page` (default: the page at `path`)."""
        return self.client.post(path, data=extract_hidden_fields(form_page or self.client.get(path)) | fields)


@contextmanager
def start_console(workspace):
    """Yield a `Console` for `workspace`."""
    app = create_app(workspace)
    with TestClient(app, base_url="https://console.test", follow_redirects=False) as client:
        yield Console(workspace, client)


@pytest.fixture(scope="session")
def fleet_home(tmp_path_factory):
    """The directory of the simulated fleet's workspace. Tests work on a copy."""
    directory = tmp_path_factory.mktemp("fleet")
    with pytest.MonkeyPatch.context() as patch:
        for variable_name in ("GOVERNANCE_DATABASE_URL", "GOVERNANCE_SIGNING_KEY"):
            patch.delenv(variable_name, raising=False)
        # A hash stores its cost parameters, so these accounts log in quickly in any process.
        patch.setattr(
            "governance.services.accounts.hasher", PasswordHasher.from_parameters(profiles.CHEAPEST)
        )
        with Workspace.create(directory / "home") as workspace:
            build_fleet(workspace, directory)
    return directory / "home"


@pytest.fixture
def console(fleet_home, tmp_path):
    with (
        Workspace(shutil.copytree(fleet_home, tmp_path / "fleet")) as workspace,
        start_console(workspace) as console,
    ):
        yield console


@pytest.fixture(scope="session")
def shared_console(fleet_home, tmp_path_factory):
    """One console for the tests that need a worker, which is slow to start. They may append to its log."""
    home = shutil.copytree(fleet_home, tmp_path_factory.mktemp("lasting") / "home")
    with Workspace(home) as workspace, start_console(workspace) as console:
        yield console


@pytest.fixture
def open_console():
    return start_console
