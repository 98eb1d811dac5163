"""The repository's typed queries, and their agreement with the ledger that reports use."""

import pytest

from governance.history.records import BatchFileRecord, BatchSizeRecord
from governance.history.repository import DeviceHistory
from governance.history.snapshot import Ledger
from tests.helpers import simulate_candidate
from tests.stored_formats import open_workspace, unpack_fixture


@pytest.fixture(params=[1, 2])
def log(request, tmp_path):
    with open_workspace(unpack_fixture(request.param, tmp_path)) as workspace:
        yield workspace.log


def test_the_repository_and_the_ledger_derive_the_stored_releases_and_deployments(log):
    for device in log.get_states():
        history = DeviceHistory(log, device)
        ledger = Ledger(log, device, log.size, log.clock())
        entries = [entry for entry in log.find(device=device) if entry.get("state")]
        expected_seqs = sorted(
            {release["seq"] for entry in entries if (release := entry["state"]["released"])}
        )
        assert [release.seq for release in ledger.releases] == expected_seqs
        assert list(history.iter_releases()) == ledger.releases[::-1]
        recorded_seqs = {entry["seq"] for entry in entries if entry["kind"] == "deployment"}
        for deployments in (history.deployments, ledger.deployments):
            assert recorded_seqs <= {deployment.seq for deployment in deployments}
        assert set(history.deployments) <= set(ledger.deployments)


def test_a_batch_record_has_the_values_of_its_complete_entry(log):
    histories = [DeviceHistory(log, device) for device in log.get_states()]
    batch_count = 0
    for history in histories:
        size_records = history.iter_batch_records(BatchSizeRecord)
        file_records = history.iter_batch_records(BatchFileRecord)
        for size_record, file_record in zip(size_records, file_records, strict=True):
            entry = history.load_iteration(size_record)
            assert size_record.period == entry.period
            assert size_record.label_coverage == entry.coverage
            assert size_record.row_count == (entry.batch and entry.batch.summary.rows)
            assert file_record.file == entry.evidence.get("batch")
            batch_count += 1
    assert batch_count


def test_a_reordered_candidate_file_returns_its_earlier_iteration(icu):
    scores = simulate_candidate(0.82, seed=3)
    expected = icu.evaluate("icu", candidate=scores, version="v1")
    actual = icu.evaluate("icu", candidate=scores.reverse(), version="v1")
    assert actual.repeated and actual.seq == expected.seq
