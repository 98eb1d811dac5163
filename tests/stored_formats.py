"""Workspaces of each stored format, on simulated patients.

`python -m tests.stored_formats` writes the fixture of the current format. A released one is never rewritten.
"""

import shutil
import tarfile
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from governance import Workspace
from governance.audit.schema import FORMAT
from tests.helpers import PASSWORD, create_signer, simulate_candidate, simulate_cohort, write_policy


def get_fixture_path(format_version):
    return Path(__file__).parent / f"fixtures/format-{format_version}.tar.xz"


def unpack_fixture(format_version, directory):
    shutil.unpack_archive(get_fixture_path(format_version), directory, filter="data")
    return directory / "workspace"


def open_workspace(home, database_url=None):
    """Open `home` with the clock a day after its last entry, however old the fixture is."""
    workspace = Workspace(home, database_url=database_url)
    now = datetime.fromisoformat(workspace.log.get(workspace.log.size - 1)["time"]) + timedelta(days=1)
    workspace.log.clock = lambda: now
    return workspace


def record_history(workspace, directory):
    """Give the device `icu` an entry of each kind that changes its state. It ends with v2 held."""
    workspace.accounts.add("reviewer", PASSWORD, roles=["reviewer"], full_name="Clinical Reviewer")
    admin = workspace.login("reviewer", PASSWORD)
    admin.accounts.create_token("reviewer", "viewer")
    workspace.register(write_policy(directory), golden=simulate_cohort("golden"))
    workspace.evaluate("icu", candidate=simulate_candidate(), version="v0")
    january = simulate_cohort("jan", sensitivity=0.4)
    workspace.evaluate("icu", batch=january.drop("label"), period="2026-01-01/2026-01-31")
    workspace.labels("icu", january.select("id", "label"))
    workspace.acknowledge("icu", create_signer())
    workspace.suspend("icu", create_signer())
    workspace.resume("icu", create_signer())
    plan = dict.fromkeys(("cause", "action", "owner", "reportability", "effectiveness"), "Simulated.")
    workspace.update_capa("icu", create_signer(), **plan)
    workspace.close_capa("icu", create_signer())
    workspace.compare("icu", {"a": simulate_candidate(0.82, seed=3), "b": simulate_candidate(0.84, seed=4)})
    workspace.evaluate("icu", candidate=simulate_candidate(0.7, seed=1), version="v1")
    workspace.accept("icu", "v1", create_signer())
    workspace.roll_back("icu", "v0", create_signer())
    workspace.deployed("icu", "v0", workspace.log.clock())
    workspace.register(write_policy(directory, floor=0.6), reason="A lower floor.")
    workspace.approve_policy("icu", create_signer())
    workspace.evaluate("icu", candidate=simulate_candidate(0.7, seed=2), version="v2")
    workspace.report.decision("icu", 0, directory / "decision.html")
    admin.audit.rotate_key("Yearly rotation.")


def write_fixture():
    def filter_member(member):
        if "signing.key" in member.name or "evidence/derived" in member.name:
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with TemporaryDirectory() as directory:
        with Workspace.create(Path(directory, "workspace")) as workspace:
            record_history(workspace, Path(directory))
        with tarfile.open(get_fixture_path(FORMAT), "w:xz") as archive:
            archive.add(workspace.home, "workspace", filter=filter_member)


if __name__ == "__main__":
    write_fixture()
