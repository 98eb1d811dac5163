import os
from pathlib import Path

import pytest

from governance import Workspace
from tests.helpers import PASSWORD, simulate_candidate, simulate_cohort, write_policy

pytest_plugins = ["tests.postgres", "tests.mariadb", "tests.seaweedfs", "tests.databases"]

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of real cases beside the checkout. It holds other people's data, so it is not in git."""
    if not (SHARED / "cases").is_dir():
        if os.environ.get("GOVERNANCE_TEST_NO_SKIPS"):
            pytest.fail(f"the real cases are missing from {SHARED}")
        pytest.skip("the real cases are not beside this checkout")
    return SHARED


@pytest.fixture
def empty(tmp_path, monkeypatch):
    """A new SQLite workspace."""
    for name in ("GOVERNANCE_DATABASE_URL", "GOVERNANCE_SIGNING_KEY", "GOVERNANCE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with Workspace.create(tmp_path / "home") as workspace:
        yield workspace


@pytest.fixture
def icu(empty, tmp_path):
    """A workspace whose simulated device `icu` has released v0, at a sensitivity of 0.8."""
    empty.register(write_policy(tmp_path), golden=simulate_cohort("golden"))
    empty.evaluate("icu", candidate=simulate_candidate(), version="v0")
    return empty


@pytest.fixture
def reviewed(icu):
    """The same, with the account `reviewer`, which is an admin too."""
    icu.accounts.add("reviewer", PASSWORD, roles=["reviewer"], full_name="Clinical Reviewer")
    return icu
