"""A damaged file in evidence/derived changes no result."""

import shutil

import numpy as np
import pytest

from governance import Workspace
from governance.evidence.array_cache import ArrayFile, Arrays, write_arrays
from tests.helpers import simulate_candidate, simulate_cohort


def write_zero_block(path, offset, size):
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(size))


@pytest.mark.parametrize("relative_offset", [0.1, 0.3, 0.5, 0.7])
def test_a_zeroed_block_in_each_cache_file_changes_no_figure(icu, tmp_path, relative_offset):
    shutil.copytree(icu.home, tmp_path / "intact")
    original_contents = {path: path.read_bytes() for path in (icu.home / "evidence/derived").iterdir()}
    for path, content in original_contents.items():
        write_zero_block(path, int(len(content) * relative_offset), len(content) // 10)
    submission = {"candidate": simulate_candidate(seed=1), "batch": simulate_cohort("jan")}
    with Workspace(tmp_path / "intact") as intact:
        assert icu.evaluate("icu", **submission).figures == intact.evaluate("icu", **submission).figures
    assert {path: path.read_bytes() for path in original_contents} == original_contents


def test_no_changed_byte_of_a_cache_file_reaches_a_reader(tmp_path):
    path, items = tmp_path / "arrays", {"values": np.arange(1.0, 5), "counts": {"a": 12}}

    def rebuild_cache_file():
        path.unlink(missing_ok=True)
        write_arrays(path, items.items())
        return ArrayFile(path)

    rebuild_cache_file()
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        arrays = Arrays(path, rebuild_cache_file)
        assert (arrays["values"].tolist(), arrays.read_json("counts")) == ([1, 2, 3, 4], {"a": 12})
