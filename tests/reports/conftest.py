import pytest

from governance import Workspace
from tests.helpers import iter_sepsis_submissions


@pytest.fixture(scope="module")
def sepsis(shared, tmp_path_factory):
    """The sepsis case, with its late labels."""
    case_directory = shared / "cases/sepsis"
    with Workspace.create(tmp_path_factory.mktemp("sepsis") / "home") as workspace:
        workspace.register(case_directory / "policy.toml", golden=case_directory / "golden.csv")
        for arguments in iter_sepsis_submissions(shared):
            workspace.evaluate(**arguments)
        workspace.labels("sepsis", case_directory / "late-labels-06.csv")
        yield workspace
