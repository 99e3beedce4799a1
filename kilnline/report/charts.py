"""Where a chart's marks go, in percent of the plot, so that it fits a page of any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kilnline.scoring.evaluation import Chart
from kilnline.scoring.tables import format_cell

_TICKS = 5
_LOG_RATIO = 300  # values that span more than this factor get a logarithmic axis
_MOST_DOTS = 24


class Tick(NamedTuple):
    place: float
    label: str


class Line(NamedTuple):
    series: int
    points: list[tuple[float, float]]
    has_dots: bool


class Bar(NamedTuple):
    start: float
    length: float
    label: str


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    marks: list[float]
    is_log: bool = False

    def place(self, value: float) -> float:
        scaled = math.log10(value) if self.is_log else value
        return round(100 * (scaled - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(self.place(mark), _tick_label(mark)) for mark in self.marks]


@dataclass(frozen=True)
class LinePlot:
    x: Axis
    y: Axis
    lines: list[Line]
    readings: list[list[Any]]  # for the pointer: a place, its x and each series' value


def has_bars(chart: Chart) -> bool:
    return any(isinstance(x, str) for x in chart.x)


def line_plot(chart: Chart) -> LinePlot:
    """A series that lacks a value at some x is drawn through its neighbours."""
    x_axis, y_axis = _linear_axis(chart.x, snap=False), _value_axis(_known_values(chart))
    lines = []
    for series, values in enumerate(chart.series.values()):
        pairs = sorted((x, y) for x, y in zip(chart.x, values, strict=True) if _is_known(y))
        points = [(x_axis.place(x), round(100 - y_axis.place(y), 2)) for x, y in pairs]
        lines.append(Line(series, points, len(points) <= _MOST_DOTS))
    lines.sort(key=lambda line: (line.has_dots, -line.series))  # sparse and first ones on top
    readings = [
        [x_axis.place(row[0]), *map(format_cell, row)]
        for row in zip(chart.x, *chart.series.values(), strict=True)
    ]
    return LinePlot(x_axis, y_axis, lines, readings)


def bar_groups(chart: Chart) -> list[tuple[str, list[Bar]]]:
    """For each name, a bar for each series. Bars start at zero."""
    values = [0.0, *_known_values(chart)]
    axis = Axis(min(values), max(values) if any(values) else 1, [])

    def bar(value: float | None) -> Bar:
        start, end = sorted(map(axis.place, (0, value if value and _is_known(value) else 0)))
        return Bar(start, round(end - start, 2), format_cell(value))

    rows = zip(chart.x, *chart.series.values(), strict=True)
    return [(format_cell(name), [bar(value) for value in row]) for name, *row in rows]


def _is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _known_values(chart: Chart) -> list[float]:
    return [value for values in chart.series.values() for value in values if _is_known(value)]


def _value_axis(values: Sequence[float]) -> Axis:
    if not values or min(values) <= 0 or max(values) < _LOG_RATIO * min(values):
        return _linear_axis(values, snap=True)
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    powers = range(high, low - 1, -math.ceil((high - low) / _TICKS))
    return Axis(low, high, [10.0**power for power in powers], is_log=True)


def _linear_axis(values: Sequence[float], *, snap: bool) -> Axis:
    """Ticks at round numbers. `snap` extends the axis to the next tick at each end."""
    low, high = min(values, default=0), max(values, default=1)
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12):
        margin = max(abs(low) / 2, 1e-6) if low else 1
        low, high = low - margin, high + margin
    rough = (high - low) / _TICKS
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    if snap:
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        low, high = first * step, last * step
    else:
        if all(isinstance(value, int) for value in values):
            step = max(step, 1)
        first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    return Axis(low, high, [index * step for index in range(first, last + 1)])


def _tick_label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M")):
        if abs(value) >= size:
            return f"{value / size:.8g}{suffix}"
    return f"{value:,.8g}"
