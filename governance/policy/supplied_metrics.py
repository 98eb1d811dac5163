"""Parsing and validation of figures that were computed outside the product."""

import json
from collections import Counter
from copy import replace
from typing import Any, Self

from pydantic import StrictFloat, model_validator

from governance.base_models import ConfigModel
from governance.errors import RefusedError
from governance.metrics.intervals import compute_wilson_interval
from governance.metrics.mlcps import derive_mlcps
from governance.metrics.results import Figure, Figures
from governance.policy.metric_names import add_scope, parse_figure_name, strip_scope
from governance.policy.schema import Policy, UnknownFigureError
from governance.toml_files import validate_model


class _SuppliedFigure(ConfigModel):
    value: StrictFloat
    low: StrictFloat | None = None
    high: StrictFloat | None = None

    @model_validator(mode="after")
    def _validate_interval(self) -> Self:
        if (self.low is None) != (self.high is None):
            raise ValueError("an interval requires both `low` and `high`")
        if self.low is not None and self.high is not None and not self.low <= self.value <= self.high:
            raise ValueError("`value` is outside its interval; expected `low` <= `value` <= `high`")
        return self


def parse_figures(text: str, file: str) -> dict[str, Any]:
    """Parse `text` as a JSON object without duplicate keys. `file` names the source in errors."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if duplicates := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise RefusedError(
                "a figure is duplicated; expected unique JSON keys", file=file, found=duplicates[0]
            )
        return dict(pairs)

    try:
        figures = json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"is not valid JSON: {error}", file=file) from None
    if not isinstance(figures, dict):
        raise RefusedError('must be one JSON object, like {"candidate.sensitivity": 0.74}', file=file)
    return figures


def validate_supplied_figures(
    raw_figures: dict[str, Any], policy: Policy, file: str, *, has_golden: bool
) -> Figures:
    """Validate the `raw_figures` from `file` against `policy`, and return those that are not null.

    Each is a number, or has `value`, `low` and `high`. If the device `has_golden`, only the metrics in the
    policy's `[supplied]` table are accepted.
    """
    figures = {}
    for name, raw_figure in raw_figures.items():
        try:
            metric = policy.get_metric(name)
        except ValueError as error:
            # The name may be anything, such as a patient's id, so the logged message omits it.
            suggestion = error.suggestion if isinstance(error, UnknownFigureError) else ""
            raise RefusedError(
                f"a name is not one of this device's figures{suggestion}", file=file, found=name
            ) from None
        if isinstance(raw_figure, dict) and not raw_figure.keys() <= _SuppliedFigure.model_fields.keys():
            raise RefusedError(
                f"{name} must be a number, or an object with only `value`, `low` and `high`", file=file
            )
        if parse_figure_name(name).scope not in ("candidate", "field", "drift"):
            raise RefusedError(
                f"{name} is derived from other figures and cannot be supplied; expected candidate, "
                "field or drift figures",
                file=file,
            )
        if has_golden and not metric.supplied:
            raise RefusedError(
                f"{name} is computed from the submitted data; a device with a golden set accepts only "
                "its [supplied] figures",
                file=file,
            )
        if raw_figure is None:
            continue
        parsed = validate_model(
            raw_figure if isinstance(raw_figure, dict) else {"value": raw_figure},
            _SuppliedFigure,
            f"{file}, {name}",
        )
        low, high = metric.range
        if not all(low <= number <= high for number in parsed.model_dump(exclude_none=True).values()):
            raise RefusedError(
                f"{name} must be between {low:g} and {high:g}", file=file, found=str(raw_figure)
            )
        figures[name] = Figure(**parsed.model_dump(), supplied=True)
    if not figures:
        raise RefusedError("contains no figures; expected at least one that is not null", file=file)
    return figures


def merge_supplied_figures(scope: str, measured: Figures, supplied: Figures, policy: Policy) -> Figures:
    """Merge the unscoped `measured` figures with the `supplied` ones in `scope`, and return them scoped.

    Derive MLcps under `policy` if it needs figures from both.
    """
    unscoped_figures = strip_scope(scope, supplied)
    figures = measured | {name: _add_case_count(name, unscoped_figures, policy) for name in unscoped_figures}
    if unscoped_figures and figures.get("mlcps", Figure()).value is None:
        figures |= derive_mlcps(figures, policy.settings)
    return add_scope(scope, figures)


def _add_case_count(name: str, supplied: Figures, policy: Policy) -> Figure:
    """Return the figure `name` with its sample size, if `cases` and `positives` in `supplied` imply it."""
    figure = supplied[name]
    metric_name = parse_figure_name(f"field.{name}").metric
    metric = policy.metrics[metric_name]
    group_suffix = name.removeprefix(metric_name)
    counts = {
        count_name: count.value
        for count_name in ("cases", "positives")
        if (count := supplied.get(count_name + group_suffix)) and count.value is not None
    }
    if metric.count or figure.value is None or not counts:
        return figure
    if len(counts) == 2:
        counts["negatives"] = counts["cases"] - counts["positives"]
    denominators = [counts[count_name] for count_name in metric.rests_on if count_name in counts]
    min_cases = policy.evidence.min_cases
    if not denominators:
        # The figure's denominator is unknown, but it cannot exceed the number of cases.
        is_small_sample = counts.get("cases", min_cases) < min_cases
        return replace(figure, n=round(counts["cases"]), thin=True) if is_small_sample else figure
    if (case_count := round(min(denominators))) <= 0:
        return Figure(reason="the supplied counts leave it no cases", n=0, supplied=True)
    low = figure.low
    high = figure.high
    if low is None and metric.interval == "wilson":
        bounds = compute_wilson_interval(figure.value, case_count)
        low = max(min(bounds[0], figure.value), 0)
        high = min(max(bounds[1], figure.value), 1)
    return Figure(
        value=figure.value, low=low, high=high, n=case_count, supplied=True, thin=case_count < min_cases
    )
