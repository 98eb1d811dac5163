"""A pytest plugin: the simulated device `icu` on SQLite and on PostgreSQL."""

import pytest

from governance import Workspace
from tests.helpers import simulate_candidate, simulate_cohort, write_policy


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None


@pytest.fixture
def icu_on_each_database(tmp_path, database_url):
    with Workspace.create(tmp_path / "home", database_url=database_url) as workspace:
        workspace.register(write_policy(tmp_path), golden=simulate_cohort("golden"))
        workspace.evaluate("icu", candidate=simulate_candidate(), version="v0")
        yield workspace
