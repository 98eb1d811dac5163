import hashlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

from governance.errors import GovernanceError, RefusedError
from governance.evidence.store import ErasedError, EvidenceStore
from tests.ingest.helpers import assert_arrays_equal

DATA = b"id,score\n1,0.5\n"


@pytest.fixture
def store(tmp_path):
    return EvidenceStore(tmp_path)


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "batch.csv").write_bytes(DATA)
    return path


def list_files(store):
    return [path for path in store._root.rglob("*") if path.is_file()]


def persist_file(store, source):
    with store.stage(source, "batch") as file:
        return file.persist()


def test_a_persisted_file_is_stored_once_by_hash_with_owner_read_only_permissions(store, source):
    sha256 = hashlib.sha256(DATA).hexdigest()
    evidence = persist_file(store, source)
    assert persist_file(store, source) == evidence
    assert evidence.model_dump() == {"sha256": sha256, "bytes": len(DATA), "format": "csv"}
    assert list_files(store) == [stored_path := store._root / sha256[:2] / sha256]
    assert store.open(evidence).path.read_bytes() == DATA
    assert [path.stat().st_mode & 0o777 for path in (stored_path, stored_path.parent, store._root)] == [
        0o400,
        0o700,
        0o700,
    ]


def test_an_unpersisted_file_and_its_cache_are_deleted(store, source):
    with store.stage(source, "batch") as file:
        store.load_derived("ids", [file.evidence.sha256], lambda: [("ids", np.arange(3))])
        assert len(list_files(store)) == 2
    assert list_files(store) == []


def test_refusing_a_file_that_is_already_stored_keeps_it_and_its_cache(store, source):
    store.load_derived("ids", [persist_file(store, source).sha256], lambda: [("ids", np.arange(3))])
    with store.stage(source, "batch"):
        pass
    assert len(list_files(store)) == 2


def test_modifying_the_source_does_not_affect_the_staged_copy(store, source):
    with store.stage(source, "batch") as file:
        path = file.path
        source.write_bytes(b"other")
        assert path.read_bytes() == DATA
        assert file.persist().sha256 == hashlib.sha256(DATA).hexdigest()


def test_a_file_that_is_still_being_written_is_refused(store, source, monkeypatch):
    def copy_and_append(source, target, copy=shutil.copyfile):
        copy(source, target)
        source.write_bytes(DATA + b"2,0.7\n")

    monkeypatch.setattr(shutil, "copyfile", copy_and_append)
    with pytest.raises(RefusedError, match="changed while"):
        persist_file(store, source)
    assert list_files(store) == []


def test_invalid_sources_are_refused(store, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as oversized_file:
        oversized_file.truncate(17 * 2**30)
    (tmp_path / "empty").mkdir()
    for source, cause in [
        (tmp_path / "no.csv", "No such"),
        (tmp_path / "empty", "directory without data files"),
        (oversized_file.name, "limit"),
        ([1], "list"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            persist_file(store, source)
    assert list_files(store) == []


def test_staged_files_are_deleted_only_after_their_process_is_killed(store, source, tmp_path):
    script = """if True:
        import sys, pathlib
        from governance.evidence.store import EvidenceStore
        store = EvidenceStore(pathlib.Path(sys.argv[1]))
        file = store.stage(sys.argv[2], "batch")
        is_numpy_unloaded = not {"numpy", "polars"} & set(sys.modules)
        store.load_derived("ids", [file.evidence.sha256], lambda: [("ids", [1])])
        print(is_numpy_unloaded, flush=True)
        input()
    """
    (other_file := tmp_path / "other.csv").write_text("other")
    command = [sys.executable, "-c", script, store._root.parent, source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"True\n"
        persist_file(store, other_file)
        assert len(list_files(store)) == 3
        process.kill()
    assert [persist_file(store, other_file).sha256] == [path.name for path in list_files(store)]


def test_erase_deletes_the_file_and_its_derived_arrays(store, source):
    evidence, other_file = persist_file(store, source), persist_file(store, pl.DataFrame({"id": [1]}))
    for sources in ([evidence], [other_file, evidence], [other_file]):
        store.load_derived(
            "ids", [source_evidence.sha256 for source_evidence in sources], lambda: [("ids", np.arange(3))]
        )
    for _ in range(2):
        store.erase(evidence.sha256)
        assert not store.exists(evidence.sha256)
    assert len(list_files(store)) == 2
    with pytest.raises(ErasedError):
        store.open(evidence)
    with pytest.raises(RefusedError):
        store.erase("../audit.db")


def test_a_cache_file_built_during_an_erasure_is_deleted(store, source):
    sha256 = persist_file(store, source).sha256
    store.load_derived("ids", [sha256], lambda: [("erased", store.erase(sha256))])
    assert list_files(store) == []


def test_an_altered_stored_file_is_not_opened(store, source):
    path = store.open(evidence := persist_file(store, source)).path
    path.chmod(0o600)
    path.write_bytes(DATA.replace(b"5", b"9"))
    with pytest.raises(GovernanceError, match="no longer matches"):
        store.open(evidence)


def test_derived_arrays_are_rebuilt_only_on_corruption_or_a_cache_miss(store, source, tmp_path):
    sources, build_calls = [persist_file(store, source).sha256], []

    def build_arrays():
        build_calls.append(1)
        return {"grid": np.eye(3)[:, :2], "none": np.empty(0), "ids": pl.Series(["a"]), "n": {"a": 1}}.items()

    store.load_derived("all", sources, build_arrays)
    arrays = store.load_derived("all", sources, build_arrays)
    assert_arrays_equal(arrays["grid"], np.eye(3)[:, :2])
    assert (len(arrays["none"]), arrays.read_series("ids").to_list(), arrays.read_json("n")) == (
        0,
        ["a"],
        {"a": 1},
    )
    assert len(build_calls) == 1
    (cache_path,) = store._cache_directory.glob("*-*")
    cache_path.chmod(0o600)
    cache_path.write_bytes(cache_path.read_bytes()[:100])
    store.load_derived("all", sources, build_arrays)
    EvidenceStore(store._root.parent, tmp_path / "fresh").load_derived("all", sources, build_arrays)
    assert len(build_calls) == 3


def test_concurrent_writers_store_one_file_and_one_cache_file(store, source):
    def load_and_sum(_):
        thread_store = EvidenceStore(store._root.parent)
        return thread_store.load_derived(
            "n", [persist_file(thread_store, source).sha256], lambda: [("n", np.arange(10_000))]
        )["n"].sum()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(load_and_sum, range(64))) == {49_995_000}
    assert len(list_files(store)) == 2


def test_equal_frames_have_equal_hashes(store):
    frame = pl.DataFrame({"id": range(1000), "site": ["b", "a"] * 500}).cast({"site": pl.Categorical})
    assert (
        persist_file(store, frame)
        == persist_file(store, pl.concat([frame[:7], frame[7:]], rechunk=False))
        == persist_file(store, frame.lazy())
    )
    assert (
        persist_file(store, frame)
        == persist_file(store, pd.DataFrame(frame.to_dict(as_series=False)))
        != persist_file(store, frame[1:])
    )
