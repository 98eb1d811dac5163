import subprocess
import sys
from pathlib import Path

import pytest

from governance.metrics.registry import DRIFT, build_metric_catalog
from governance.metrics.settings import DeclaredMetric, MLcpsSettings, Settings, UtilitySettings

INTERVALS = {"wilson": "Wilson", "delong": "DeLong", "delta": "Delta", "log": "Log", "logit": "Logit"}


def format_metric_table(metrics):
    lines = ["| Figure | Meaning | Better | Interval |", "|---|---|---|---|"]
    for metric in metrics.values():
        better = (metric.better or "neither").capitalize()
        interval = "Exact" if metric.count else INTERVALS.get(metric.interval, "None")
        lines.append(f"| `{metric.name}` | {metric.meaning} | {better} | {interval} |")
    return "\n".join(lines) + "\n\n"


TABLES = {
    "binary": format_metric_table(build_metric_catalog(Settings(utility=UtilitySettings(fp_cost=1)))),
    "multiclass": format_metric_table(build_metric_catalog(Settings("multiclass", classes=("a", "b")))),
    "regression": format_metric_table(build_metric_catalog(Settings("regression"))),
    "drift": format_metric_table(DRIFT),
}


@pytest.mark.parametrize("name", TABLES)
def test_the_manual_lists_the_metrics_as_declared(name):
    manual = (Path(__file__).parents[2] / "docs/methods.md").read_text(encoding="utf-8")
    assert TABLES[name] in manual, f"docs/methods.md must contain:\n{TABLES[name]}"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mlcps": MLcpsSettings(weights={"sensitivty": 1})}, "did you mean 'sensitivity'"),
        ({"mlcps": MLcpsSettings(weights={"fnr": 1})}, "higher-is-better"),
        ({"mlcps": MLcpsSettings(weights={"mcc": 1})}, "in 0..1"),
        ({"task": "regression", "by_group": {"sensitivity"}}, "no metric 'sensitivity'"),
        ({"task": "regression", "utility": UtilitySettings(fp_cost=1)}, "only a binary task"),
        ({"task": "multiclass", "classes": ("a", "a")}, "unique names"),
        ({"task": "per_case"}, "at least one measure"),
        ({"supplied": {"roc_auc": DeclaredMetric()}}, "built-in metric"),
        ({"supplied": {"a.b": DeclaredMetric()}}, "not a valid metric name"),
    ],
)
def test_inconsistent_settings_are_refused_with_cause(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(**settings)


def test_declared_metrics_are_in_catalog_and_can_be_mlcps_axes():
    unit_metric = DeclaredMetric(range=(0, 1))
    mlcps_settings = MLcpsSettings(weights={"dice": 1, "clarity": 1})
    metrics = build_metric_catalog(
        Settings(
            "per_case", mlcps_settings, measures={"dice": unit_metric}, supplied={"clarity": unit_metric}
        )
    )
    assert list(metrics) == ["dice", "cases", "unscored_rate", "clarity", "mlcps"]
    assert [name for name, metric in metrics.items() if metric.supplied] == ["clarity"]


def test_reading_a_policy_or_an_entry_needs_no_numpy():
    code = """
import sys
import governance.metrics.summary
from governance.metrics.tasks.registry import TASK_MODULES
from governance.services.policy_draft import read_starter
from governance.policy.schema import Policy
from governance.toml_files import parse_toml
for task in TASK_MODULES:
    text = read_starter(task).replace('?"', '0"')
    assert parse_toml(text, Policy, "policy.toml").settings.task == task
print("numpy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
