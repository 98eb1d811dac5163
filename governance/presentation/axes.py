"""Chart geometry: scales with round ticks, SVG paths, and label layout."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import accumulate

Coordinates = tuple[float, float]

_MONTH_STEPS = (1, 2, 3, 6, 12, 24, 60, 120, 600, 12000)
_MAX_DAYS_FOR_DAILY_TICKS = 80


@dataclass
class Scale:
    """A linear map from the values `low`..`high` to the SVG coordinates `start`..`end`."""

    low: float
    high: float
    start: float
    end: float
    ticks: list[tuple[float, str]] = field(default_factory=list)

    def __call__(self, value: float) -> float:
        """Return the coordinate of `value`, clamped to the range of the scale."""
        proportion = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(self.start + proportion * (self.end - self.start), 1)


def create_numeric_scale(
    values: Iterable[float | None], start: float, end: float, tick_count: int = 5, *, tight: bool = False
) -> Scale:
    """Return the narrowest scale from `start` to `end` that covers `values`, with about `tick_count` ticks.

    Its bounds are rounded outwards to a tick, unless `tight` is set.
    """
    defined_values = [value for value in values if value is not None] or [0.0, 1.0]
    low = min(defined_values)
    high = max(defined_values)
    if high - low <= 1e-9 * max(1, abs(high)):
        low, high = (0, 1) if 0 <= low <= 1 else (low - abs(low) / 10, high + abs(high) / 10)
    magnitude = 10 ** math.floor(math.log10((high - low) / tick_count))
    candidate_steps = (magnitude * multiplier for multiplier in (1, 2, 5, 10))
    step = next(step for step in candidate_steps if step * tick_count >= (high - low) * 0.999)
    first_index = math.floor(low / step + 1e-9)
    last_index = math.ceil(high / step - 1e-9)
    decimal_count = max(0, -math.floor(math.log10(step)))
    format_spec = ".3g" if max(-low, high) >= 1e5 or decimal_count > 4 else f"z,.{decimal_count}f"
    ticks = [
        (index * step, format(index * step, format_spec).replace("-", "−"))
        for index in range(first_index, last_index + 1)
    ]
    if tight:
        return Scale(low, high, start, end, [tick for tick in ticks if low <= tick[0] <= high + step / 1e9])
    return Scale(first_index * step, last_index * step, start, end, ticks)


def create_time_scale(min_time: datetime, max_time: datetime, start: float, end: float) -> Scale:
    """Return a scale from the Unix times `min_time`..`max_time` to the coordinates `start`..`end`.

    Its ticks are on days, months or years in the timezone of `min_time`.
    """
    if max_time - min_time < timedelta(days=1):
        min_time -= timedelta(days=1)
        max_time += timedelta(days=1)
    day_count = (max_time - min_time).days + 1
    max_tick_count = int((end - start) / 70)
    midnight = min_time.replace(hour=0, minute=0, second=0, microsecond=0)
    if day_count <= _MAX_DAYS_FOR_DAILY_TICKS:
        date_format = "%Y-%m-%d"
        day_step = math.ceil(day_count / max_tick_count)
        tick_times = [midnight + timedelta(offset) for offset in range(0, day_count + 1, day_step)]
    else:
        month_step = next(step for step in _MONTH_STEPS if day_count / 30.5 / step <= max_tick_count)
        months = range(min_time.year * 12, max_time.year * 12 + max_time.month, month_step)
        date_format = "%b %Y" if month_step < 12 else "%Y"
        tick_times = [midnight.replace(year=month // 12, month=month % 12 + 1, day=1) for month in months]
    ticks = [
        (time.timestamp(), format(time, date_format)) for time in tick_times if min_time <= time < max_time
    ]
    return Scale(min_time.timestamp(), max_time.timestamp(), start, end, ticks)


def build_path(*polylines: Iterable[Coordinates]) -> str:
    """Return one SVG path for all `polylines`, since PDF rendering time grows with the element count."""
    return "".join(
        "M" + "L".join(vertices)
        for polyline in polylines
        if (vertices := [f"{x:.1f} {y:.1f}" for x, y in polyline])
    )


def build_rectangle(left: float, right: float, bottom: float, top: float) -> list[Coordinates]:
    """Return the closed polyline with the edges `left`, `right`, `bottom` and `top`."""
    return [(left, bottom), (left, top), (right, top), (right, bottom), (left, bottom)]


def estimate_text_width(text: str) -> float:
    """Return an upper bound on the width of `text` in DejaVu Sans, the widest font that charts use."""
    return sum(map(_estimate_character_width, text))


def _estimate_character_width(character: str) -> float:
    if character in "MWmw@%" or character > "\u024f":
        return 10.2
    if character in " .,:;Iijl":
        return 3.1
    if character in "frt()-":
        return 4.0
    if character.isupper():
        return 7.4
    return 5.4 if character in "cs" else 6.3


def truncate_text(text: str, max_width: float) -> str:
    """Shorten `text` to `max_width` by eliding its middle, since long names often differ at their ends."""
    if estimate_text_width(text) <= max_width:
        return text
    prefix_length, suffix_length = (
        sum(width <= (max_width - 10) / 2 for width in accumulate(map(_estimate_character_width, characters)))
        for characters in (text, text[::-1])
    )
    return f"{text[:prefix_length]}…{text[len(text) - suffix_length :]}"


def layout_legend(labels: Sequence[str], max_width: float) -> list[tuple[float, int, str]]:
    """Return the x offset, line index and text of each of `labels`, wrapped at `max_width`."""
    items = []
    x = 0.0
    line_index = 0
    for label in labels:
        text = truncate_text(label, max_width - 22)
        if x and x + 20 + estimate_text_width(text) > max_width:
            x = 0
            line_index += 1
        items.append((round(x, 1), line_index, text))
        # Inter is narrower than the estimate. With DejaVu Sans, the padding absorbs the difference.
        x += 30 + 0.92 * estimate_text_width(text)
    return items
