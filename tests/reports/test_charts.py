import re
import shutil
import tempfile
from copy import replace
from datetime import UTC, date, datetime, timedelta
from xml.etree import ElementTree

import pytest
from jinja2 import DictLoader

from governance.metrics.results import Figure
from governance.metrics.tasks.binary import BINARY_METRICS
from governance.periods import parse_period
from governance.policy.metric_names import strip_scope
from governance.presentation import axes, charts, trend_charts
from governance.presentation.templating import create_environment
from tests.helpers import simulate_candidate, simulate_cohort

LONG_NAME = "<b>Æ</b> & {{7*7}} " + "W" * 200
NOW = datetime(2026, 1, 1, tzinfo=UTC)


def parse_and_check_svg(svg):
    """Parse `svg`, and assert that it has a title, is scalable, has no styles and contains its text."""
    root = ElementTree.fromstring(svg)
    assert root[0].tag.endswith("title") and root[0].text and "width" not in root.attrib
    assert not re.search(r"style|\bnan\b|\bNone\b", svg)
    _, _, width, height = map(float, root.get("viewBox").split())
    for text in root.findall("{*}text"):
        length = axes.estimate_text_width(text.text) * float(text.get("font-size")) / 10
        left = float(text.get("x")) - length * {"end": 1, "middle": 0.5}.get(text.get("text-anchor"), 0)
        assert left >= -1 and left + length <= width + 1 and 0 < float(text.get("y")) <= height, text.text
    return root


def build_daily_points(values):
    days = (date(2026, 1, 1) + timedelta(offset) for offset in range(len(values)))
    return [
        trend_charts.Point(Figure(value=value), NOW, parse_period(f"{day}/{day}"), "ALARM", LONG_NAME)
        for day, value in zip(days, values, strict=True)
    ]


def test_every_chart_of_an_iteration_is_clean_svg_even_with_long_names(icu):
    entry = icu.evaluate(
        "icu", candidate=simulate_candidate(seed=1), version="v1", batch=simulate_cohort("a", shift=1)
    )
    summaries = {LONG_NAME: entry.candidate.summary, "In use": entry.batch.summary}
    features = [replace(entry.batch.features[0], name=f"{LONG_NAME}{index}") for index in range(200)]
    for svg in (
        charts.draw_mlcps_polygon(
            entry.mlcps, {LONG_NAME: strip_scope("candidate", entry.figures)}, BINARY_METRICS
        ),
        charts.draw_msda(entry.candidate.summary.msda, 0.5),
        charts.draw_drift(features, 0.05),
        charts.draw_forest_plot(
            LONG_NAME, {LONG_NAME: entry.figures["field.ppv"], "none": Figure()}, Figure(value=0.5)
        ),
        *(
            draw(summaries)
            for draw in (charts.draw_roc_curves, charts.draw_calibration_curves, charts.draw_decision_curves)
        ),
    ):
        parse_and_check_svg(svg)


@pytest.mark.parametrize(
    "values",
    [[0.5], [None], [0, 0], [0.8, None, 0.7], [-3e7, 2e9], [1e-9, 2e-9], [index % 7 for index in range(500)]],
)
def test_trends_take_any_number_of_points_of_any_size(values):
    parse_and_check_svg(
        trend_charts.draw_trend_over_time(LONG_NAME, build_daily_points(values), {0.65: "ALARM"})
    )
    parse_and_check_svg(trend_charts.draw_trend_by_version(LONG_NAME, build_daily_points(values)))
    if values != [None]:
        parse_and_check_svg(trend_charts.draw_sparkline(LONG_NAME, values))


def test_a_value_is_drawn_against_its_limit_and_the_line_breaks_where_it_is_undefined():
    paths = parse_and_check_svg(
        trend_charts.draw_trend_over_time("t", build_daily_points([0.9, 0.65, None, 0.5]), {0.65: "ALARM"})
    ).findall("{*}path")
    limit = next(float(re.split("[ H]", path.get("d"))[1]) for path in paths if path.get("stroke-dasharray"))
    line = next(path.get("d") for path in paths if "L" in path.get("d"))
    high, at_limit, low = (float(y) for y in re.findall(r" ([\d.]+)", line))
    assert high < at_limit == limit < low and line.count("M") == 2


def test_gaps_are_the_days_that_no_batch_covers():
    periods = map(parse_period, ["2026-03-01/2026-03-31", "2026-01-01/2026-01-31", "2026-01-05/2026-01-06"])
    actual = trend_charts.find_gaps(periods, parse_period("2026-01-01/2026-04-01"))
    assert [(f"{start:%m-%d}", f"{end:%m-%d}") for start, end in actual] == [
        ("02-01", "03-01"),
        ("04-01", "04-02"),
    ]


def test_a_chart_without_data_is_empty():
    assert (
        charts.draw_roc_curves({})
        == charts.draw_drift([])
        == trend_charts.draw_trend_over_time("t", [])
        == charts.draw_msda(None, 0.5)
        == ""
    )


def test_templates_load_after_the_temporary_directory_is_emptied_or_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    environment = create_environment(
        DictLoader(dict.fromkeys(("first", "cleaned", "deleted"), "{{ 6 * 7 }}"))
    )
    assert environment.get_template("first").render() == "42"
    (cache_directory,) = tmp_path.iterdir()
    shutil.rmtree(cache_directory)
    assert environment.get_template("cleaned").render() == "42" and len(list(cache_directory.iterdir())) == 1
    shutil.rmtree(tmp_path)
    assert environment.get_template("deleted").render() == "42"
