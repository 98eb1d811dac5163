from contextlib import closing

import pytest

from governance.audit.log import Log


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None


@pytest.fixture
def log(tmp_path, url):
    with closing(Log.create(tmp_path / "home", url)) as log:
        yield log


@pytest.fixture
def sqlite_log(tmp_path):
    with closing(Log.create(tmp_path / "home")) as log:
        yield log
