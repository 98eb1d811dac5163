"""Training and label files whose ids are stored differently from the golden set's and the batches'."""

from uuid import UUID

import polars as pl
import pytest

from governance import RefusedError
from tests.helpers import simulate_cohort, write_policy

PERIOD = "2026-01-01/2026-01-31"
NUMBERS = range(1, 601)
PADDED_IDS = [f"{number:03}" for number in NUMBERS]
UUIDS = [str(UUID(int=number * 0xABCDEF)) for number in NUMBERS]
DECIMAL_IDS = pl.Series(NUMBERS).cast(pl.Decimal(38, 10))


def create_cases(name, ids):
    return simulate_cohort(name).with_columns(id=pl.Series(ids))


@pytest.fixture
def evaluate_with_training(empty, tmp_path):
    def evaluate_with_training(golden_ids, training_ids):
        golden = create_cases("golden", golden_ids)
        empty.register(write_policy(tmp_path), golden=golden)
        return empty.evaluate(
            "icu", candidate=golden, version="v1", training=pl.DataFrame({"id": training_ids})
        )

    return evaluate_with_training


@pytest.mark.parametrize(
    ("golden_ids", "training_ids"), [(NUMBERS, DECIMAL_IDS), (UUIDS, [UUID(text).bytes for text in UUIDS])]
)
def test_an_overlap_is_found_however_the_ids_are_stored(evaluate_with_training, golden_ids, training_ids):
    entry = evaluate_with_training(golden_ids, training_ids[:100])
    assert (entry.figures["golden.overlap"].value, entry.decision == "APPROVE") == (100, False)


@pytest.mark.parametrize(
    ("golden_ids", "training_ids", "cause"),
    [
        (NUMBERS, ["MRN-1", "MRN-2"], "the ids are text, but those of the golden set are integers"),
        (NUMBERS, [0.25, 0.75], "are fractions"),
        (UUIDS, NUMBERS, "are integers, but those of the golden set are UUIDs"),
        (PADDED_IDS, [7, 900], "leading zeros"),
        ([f"MRN-{number}" for number in NUMBERS], ["mrn-7"], "letter case"),
    ],
)
def test_training_ids_in_another_format_are_refused(evaluate_with_training, golden_ids, training_ids, cause):
    with pytest.raises(RefusedError, match=cause):
        evaluate_with_training(golden_ids, training_ids)


def test_disjoint_training_ids_of_the_same_kind_are_accepted(evaluate_with_training):
    assert evaluate_with_training(PADDED_IDS, range(700, 800)).decision == "APPROVE"


def test_labels_with_decimal_ids_match_their_batch(icu):
    icu.evaluate("icu", batch=create_cases("a", NUMBERS).drop("label"), period=PERIOD)
    (entry,) = icu.labels("icu", create_cases("a", DECIMAL_IDS))
    assert (entry.labels.matched, entry.labels.unmatched) == (600, 0)


def test_labels_with_ids_in_another_format_are_refused(icu):
    icu.evaluate("icu", batch=create_cases("a", PADDED_IDS).drop("label"), period=PERIOD)
    # Without the check, ids from 100 would match and the other 99 labels would be dropped.
    with pytest.raises(RefusedError, match=r"99 ids differ .* only in leading zeros"):
        icu.labels("icu", create_cases("a", NUMBERS))
    with pytest.raises(RefusedError, match="are UUIDs, but those of the latest batch are integers"):
        icu.labels("icu", create_cases("a", UUIDS))


def test_a_patient_is_found_by_a_uuid_in_upper_case(icu):
    entry = icu.evaluate("icu", batch=create_cases("a", [UUID(text).bytes for text in UUIDS]), period=PERIOD)
    icu.erase_patient(UUIDS[6].upper(), "The patient asked for erasure.")
    assert not icu.store.exists(entry.evidence["batch"].sha256)
