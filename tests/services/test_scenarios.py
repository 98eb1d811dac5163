"""End-to-end scenarios of a hospital and a manufacturer, on simulated patients."""

import polars as pl
import pytest

from governance import RefusedError
from tests.helpers import simulate_candidate, simulate_cohort, write_policy

MONTHS = {"jan": "2026-01-01/2026-01-31", "feb": "2026-02-01/2026-02-28", "mar": "2026-03-01/2026-03-31"}


def test_a_hospital_monitors_a_locked_vendor_model_with_labels_six_weeks_late(empty, tmp_path):
    empty.register(
        write_policy(tmp_path, deployment="recorded"), golden=simulate_cohort("2025"), in_use="vendor 4.2"
    )
    status = empty.status("icu")
    assert (status.reference, status.released, status.deployed) == ("vendor 4.2",) * 3
    assert (status.iterations, status.last_decision) == (0, None)

    cases_by_month = {
        "jan": simulate_cohort("jan"),
        "feb": simulate_cohort("feb", sensitivity=0.5),
        "mar": simulate_cohort("mar"),
    }
    for month, cases in cases_by_month.items():
        entry = empty.evaluate("icu", batch=cases.drop("label"), period=MONTHS[month])
        assert (entry.decision, entry.alarm, entry.scored_by) == (None, "UNDETERMINED", "vendor 4.2")
    assert empty.status("icu").known_through is None

    # Six weeks after January's end, half of February's outcomes are known too.
    outcomes = pl.concat(
        [cases_by_month["jan"], cases_by_month["feb"].head(300), simulate_cohort("other", rows=3)]
    ).select("id", "label")
    january, february = empty.labels("icu", outcomes)
    assert (january.alarm, january.labels.new, january.labels.unmatched) == ("CLEAR", 600, 3)
    assert (february.alarm, february.coverage < 0.8) == ("UNDETERMINED", True)
    assert str(empty.status("icu").known_through) == "2026-01-31"

    january, february, march = empty.labels("icu", pl.concat(cases_by_month.values()).select("id", "label"))
    assert january.repeated
    assert (february.alarm, february.figures["field.sensitivity"].value, february.labels.new) == (
        "ALARM",
        0.5,
        300,
    )
    assert march.alarm == "CLEAR"
    assert march.figures["field_vs_previous.sensitivity"].value == pytest.approx(0.3)
    status = empty.status("icu")
    assert (status.alarm, status.capa, str(status.known_through)) == ("ALARM", "CAPA-1", "2026-03-31")
    assert [point.value for point in empty.figure_history("icu", "field.sensitivity")] == [0.8, 0.5, 0.8]
    assert empty.replay("icu").differences == []


def test_lagging_deployments_evaluate_each_batch_at_the_deployed_threshold(empty, tmp_path):
    empty.register(write_policy(tmp_path, deployment="recorded"), golden=simulate_cohort("golden"))
    empty.evaluate("icu", candidate=simulate_candidate(), version="v1")
    # The same predictions on another scale: at v1's threshold, every case would be positive.
    rescaled = pl.col("score") * 100
    assert (
        empty.evaluate(
            "icu", candidate=simulate_candidate(0.85).with_columns(rescaled), version="v2", threshold=50
        ).released
        == "v2"
    )

    with pytest.raises(RefusedError, match=r"no version is recorded as deployed.*--scored-by"):
        empty.evaluate("icu", batch=simulate_cohort("jan"), period=MONTHS["jan"])
    empty.deployed("icu", "v2", "2026-02-10")
    empty.deployed("icu", "v1", "2025-12-01")
    assert empty.status("icu").deployed == "v2"

    january = empty.evaluate("icu", batch=simulate_cohort("jan"), period=MONTHS["jan"])
    with pytest.raises(RefusedError, match="the live version changed during 2026-02-01/2026-02-28"):
        empty.evaluate("icu", batch=simulate_cohort("feb"), period=MONTHS["feb"])
    february = empty.evaluate("icu", batch=simulate_cohort("feb"), period=MONTHS["feb"], scored_by="v1")
    march = empty.evaluate("icu", batch=simulate_cohort("mar").with_columns(rescaled), period=MONTHS["mar"])

    for entry, version, difference in ((january, "v1", 0), (february, "v1", 0), (march, "v2", -0.05)):
        assert (entry.scored_by, entry.alarm) == (version, "CLEAR")
        assert entry.figures["field.specificity"].value == 0.85
        assert entry.figures["field_vs_released.sensitivity"].value == pytest.approx(difference)
    assert empty.standing("icu", "2026-01-15").deployed.version == "v1"
    assert empty.standing("icu", "2026-01-15").released is None
    standing = empty.standing("icu", empty.log.clock())
    assert (standing.released.version, standing.released.basis, standing.deployed.version) == (
        "v2",
        "decision",
        "v2",
    )
    assert empty.replay("icu").differences == []
