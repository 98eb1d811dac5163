"""The `charts` variable of report and console templates. Users' templates depend on these names."""

from types import SimpleNamespace

from governance.presentation import charts, trend_charts

TEMPLATE_CHARTS = SimpleNamespace(
    by_version=trend_charts.draw_trend_by_version,
    calibration=charts.draw_calibration_curves,
    decision_curve=charts.draw_decision_curves,
    drift=charts.draw_drift,
    forest=charts.draw_forest_plot,
    limits=charts.collect_limits,
    mlcps_polar=charts.draw_mlcps_polygon,
    msda=charts.draw_msda,
    over_time=trend_charts.draw_trend_over_time,
    roc=charts.draw_roc_curves,
)
