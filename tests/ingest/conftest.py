from contextlib import ExitStack

import pytest

from governance.evidence.store import EvidenceStore
from governance.ingest.batch import read_batch
from tests.ingest.helpers import FORMATS, build_policy, write_table


@pytest.fixture
def store(tmp_path):
    return EvidenceStore(tmp_path)


@pytest.fixture(params=FORMATS)
def file_format(request):
    return request.param


@pytest.fixture
def stage_file(store, tmp_path):
    """Return a function that stages a dict of columns, text, bytes, a path or a frame."""
    with ExitStack() as stack:

        def stage_file(content, file_format="csv"):
            path = tmp_path / f"cases.{file_format}"
            if isinstance(content, dict):
                write_table(content, path)
            elif isinstance(content, str | bytes):
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            else:
                path = content
            file = stack.enter_context(store.stage(path, "batch"))
            assert file.path.exists()
            return file

        yield stage_file


@pytest.fixture
def parse_batch(stage_file):
    """Return a function that parses a batch and stores its features in `values`."""

    def parse_batch(content, file_format="csv", **settings):
        batch = read_batch(stage_file(content, file_format), build_policy(**settings))
        batch.values = dict(batch.iter_features())
        return batch

    return parse_batch
