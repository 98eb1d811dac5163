"""Label files that are resubmitted, erased, span many batches, or are matched against a long history."""

import polars as pl
import pytest

from governance.daemon.inbox import drain
from governance.errors import RefusedError
from governance.evaluation.relabelling import IndexedOutcomes
from governance.evidence.store import EvidenceStore
from governance.ingest import batch as batch_module
from governance.services import id_index, labels
from tests.daemon.helpers import write_submission
from tests.helpers import simulate_cohort

CASES = simulate_cohort("jan", sensitivity=0.5)
TRUE_LABELS = CASES.select("id", "label")
INCORRECT_LABELS = CASES.select("id", label=(pl.col("score") >= 0.5).cast(int))


def evaluate_days(workspace, days):
    """Evaluate one unlabelled batch for each of these days of January, and return their labelled cases."""
    batches = {day: simulate_cohort(f"day{day}", rows=30) for day in days}
    for day, cases in batches.items():
        workspace.evaluate("icu", batch=cases.drop("label"), period=f"2026-01-{day:02}/2026-01-{day:02}")
    return batches


def test_resubmitted_labels_replace_incorrect_labels(icu_on_each_database):
    workspace = icu_on_each_database
    workspace.evaluate("icu", batch=CASES.drop("label"))
    files = [TRUE_LABELS, INCORRECT_LABELS, TRUE_LABELS, TRUE_LABELS, INCORRECT_LABELS]
    entries = [workspace.labels("icu", file)[0] for file in files]
    assert [entry.figures["field.sensitivity"].value for entry in entries] == [0.5, 1, 0.5, 0.5, 1]
    assert [entry.alarm for entry in entries] == ["ALARM", "CLEAR", "ALARM", "ALARM", "CLEAR"]
    assert [entry.repeated for entry in entries] == [False, False, False, True, False]
    assert workspace.replay("icu").differences == []


def test_labels_resubmitted_through_the_inbox_replace_incorrect_labels(icu):
    icu.evaluate("icu", batch=CASES.drop("label"))
    for file in (TRUE_LABELS, INCORRECT_LABELS, TRUE_LABELS):
        write_submission(icu, "labels", labels=file)
        drain(icu)
    assert [entry["alarm"] for entry in icu.log.find(kind="labels")] == ["ALARM", "CLEAR", "ALARM"]


def test_resubmitted_labels_replace_erased_incorrect_labels(icu):
    icu.evaluate("icu", batch=CASES.drop("label"))
    icu.labels("icu", TRUE_LABELS)
    icu.erase(icu.labels("icu", INCORRECT_LABELS)[0].evidence["labels"].sha256, "The wrong file.")
    entries = [icu.labels("icu", TRUE_LABELS)[0] for _ in range(2)]
    assert [(entry.alarm, entry.repeated) for entry in entries] == [("ALARM", False), ("ALARM", True)]


def test_a_retried_submission_does_not_undo_later_labels(icu):
    icu.evaluate("icu", batch=CASES.drop("label"))
    sender = icu.with_submission("inbox", "one-submission")
    sender.labels("icu", INCORRECT_LABELS)
    icu.labels("icu", TRUE_LABELS)
    (entry,) = sender.labels("icu", INCORRECT_LABELS)
    assert (entry.alarm, entry.repeated) == ("ALARM", True)


def test_labels_read_only_the_batches_that_they_match(icu_on_each_database, monkeypatch):
    workspace = icu_on_each_database
    monkeypatch.setattr(id_index, "MAX_SEGMENT_BATCHES", 5)
    batches = evaluate_days(workspace, range(1, 13))
    opened_hashes, open_evidence = set(), EvidenceStore.open

    def record_open(store, evidence):
        opened_hashes.add(evidence.sha256)
        return open_evidence(store, evidence)

    monkeypatch.setattr(EvidenceStore, "open", record_open)
    entries = workspace.labels(
        "icu", pl.concat([batches[12], batches[3].head(2), simulate_cohort("other", rows=3)])
    )
    assert [(entry.iteration, entry.labels.matched, entry.labels.unmatched) for entry in entries] == [
        (3, 2, 3),
        (12, 30, 3),
    ]
    assert opened_hashes == {entry.evidence["batch"].sha256 for entry in entries}


def test_the_id_index_is_rebuilt_after_an_erasure_and_finds_a_case_in_two_batches(icu, monkeypatch):
    monkeypatch.setattr(id_index, "MAX_SEGMENT_BATCHES", 6)
    batches = evaluate_days(icu, range(1, 4))
    icu.evaluate("icu", batch=batches[2].head(20).drop("label"), period="2026-01-04/2026-01-04")
    evaluate_days(icu, range(5, 9))
    with pytest.raises(RefusedError, match="both iteration 2 and iteration 4"):
        icu.labels("icu", batches[2])
    assert list((icu.home / "evidence/derived").glob("merged-*"))
    icu.erase(icu.log.find_last(iteration=4)["evidence"]["batch"]["sha256"], "A duplicate.")
    assert not list((icu.home / "evidence/derived").glob("merged-*"))
    for path in (icu.home / "evidence/derived").iterdir():
        path.unlink()
    assert [entry.iteration for entry in icu.labels("icu", batches[2])] == [2]


def test_a_file_over_many_batches_commits_in_groups_and_resumes(icu_on_each_database, monkeypatch):
    workspace = icu_on_each_database
    monkeypatch.setattr(labels, "BATCHES_PER_TRANSACTION", 2)
    file = pl.concat([*evaluate_days(workspace, [5, 4, 3, 2, 1]).values(), simulate_cohort("other")])

    def interrupt(step):
        if "iteration 3" in step:
            raise KeyboardInterrupt

    workspace.progress = interrupt
    with pytest.raises(KeyboardInterrupt):
        workspace.labels("icu", file)
    workspace.progress = lambda step: None
    entries = workspace.labels("icu", file)
    assert [entry.iteration for entry in entries] == [5, 4, 3, 2, 1]
    assert [entry.repeated for entry in entries] == [True, True, False, False, False]
    assert {entry.batch.summary.labelled for entry in entries} == {30}


@pytest.mark.parametrize("query_ids", [[7, 1000, -1, 99], ["7", "zz", "007", "99"]])
def test_indexed_outcomes_match_the_rows_that_a_join_matches(query_ids):
    outcomes = batch_module.Outcomes(pl.Series(range(99, -1, -1)), None, None)
    actual = IndexedOutcomes.from_outcomes(outcomes).find_row_indices(pl.Series(query_ids))
    assert actual.tolist() == outcomes.find_row_indices(pl.Series(query_ids)).tolist() == [92, -1, -1, 0]


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("is_mistake_in_batch", [False, True])
def test_erasing_a_correction_does_not_restore_the_mistaken_labels(icu, is_mistake_in_batch, is_lost):
    if is_mistake_in_batch:
        assert icu.evaluate("icu", batch=CASES.with_columns(INCORRECT_LABELS["label"])).alarm == "CLEAR"
    else:
        icu.evaluate("icu", batch=CASES.drop("label"))
        assert icu.labels("icu", INCORRECT_LABELS)[0].alarm == "CLEAR"
    sha256 = icu.labels("icu", TRUE_LABELS)[0].evidence["labels"].sha256
    if is_lost:
        icu.store.get_path(sha256).unlink()
        icu.record_loss("A disk failed.")
    else:
        icu.erase(sha256, "A patient asked.")

    (entry,) = icu.labels("icu", TRUE_LABELS.filter(label=1).head(1))
    assert entry.alarm == "UNDETERMINED"
    (entry,) = icu.labels("icu", TRUE_LABELS.filter(label=1).head(20))
    assert entry.figures["field.sensitivity"].n == 20
    (entry,) = icu.labels("icu", TRUE_LABELS.reverse())
    assert (entry.alarm, entry.figures["field.sensitivity"].value) == ("ALARM", 0.5)
    assert icu.replay("icu").differences == []


def test_erasing_a_file_that_corrected_nothing_keeps_the_earlier_labels(icu):
    positives = TRUE_LABELS.filter(label=1)
    icu.evaluate("icu", batch=CASES.drop("label"))
    icu.labels("icu", positives[:40])
    icu.erase(icu.labels("icu", positives[40:60])[0].evidence["labels"].sha256, "A patient asked.")
    assert icu.labels("icu", positives[60:70])[0].figures["field.sensitivity"].n == 50
