"""Where a chart's marks go, in percent of the plot, so that it fits a page of any width."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from kilnline.scoring.evaluation import Chart
from kilnline.scoring.tables import format_cell

_TICKS = 5
_LOG_RATIO = 300  # values that span more than this factor get a logarithmic axis
_ROUNDING = 1e-9  # of a step between ticks, so that a value on a tick counts as on it
# Ticks such as 100,000 and 200,000 would run into each other on a phone.
_SUFFIXES = ((1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_MOST_DOTS = 24
_MOST_READINGS = 250
COLOURS = 8  # in style.css
DASHES = ("none", "7 5", "1 4", "10 4 1 4")
STYLES = COLOURS * len(DASHES)  # as many lines as a chart can tell apart
_MINUTE = 60
_HOUR = 3600
_DAY = 24 * _HOUR
_TIME_STEPS = [  # between ticks, in seconds
    *(count * _MINUTE for count in (1, 2, 5, 10, 15, 30)),
    *(count * _HOUR for count in (1, 2, 3, 6, 12)),
    *(count * _DAY for count in (1, 2, 4, 7, 14, 28, 56, 112, 182, 364)),
]
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Series:
    """One entry of a legend."""

    name: str
    style: int  # counts through the colours, and then again with each dash
    line: Points = field(default_factory=list)
    dots: Points = field(default_factory=list)
    band: list[tuple[float, float, float]] = field(default_factory=list)  # x, low and high

    @property
    def colour(self) -> int:
        return self.style % COLOURS

    @property
    def dash(self) -> str:
        return DASHES[self.style // COLOURS % len(DASHES)]

    @property
    def is_dashed(self) -> bool:
        """Whether it shares its colour with a solid line. Its dots are then square."""
        return self.dash != DASHES[0]


@dataclass(frozen=True)
class Figure:
    """A line chart whose series need not share their x."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False
    x_is_time: bool = False  # in seconds since 1970
    breaks: Sequence[float] = ()  # rising x, at which lines are cut and a rule is drawn
    break_label: str = ""  # what happened there


class Tick(NamedTuple):
    place: float
    label: str


class Drawn(NamedTuple):
    """A series, in percent from the top left."""

    at: int  # its place in the legend
    series: Series
    line: Points
    dots: Points
    band: Points  # its outline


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
    time_format: str | None = None  # of its labels, if the values are times

    def place(self, value: float) -> float:
        """Return where a value lies along the axis, in percent."""
        scaled = math.log10(value) if self.is_log else value
        return round(100 * (scaled - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(self.place(mark), self._label(mark)) for mark in self.marks]

    def _label(self, mark: float) -> str:
        return _time_label(mark, self.time_format) if self.time_format else _tick_label(mark)


@dataclass(frozen=True)
class LinePlot:
    x: Axis
    y: Axis
    drawn: list[Drawn]  # from the back to the front
    readings: list[list[Any]]  # for the pointer: a place, its x and each series' value


def has_bars(chart: Chart | Figure) -> bool:
    return isinstance(chart, Chart) and any(isinstance(x, str) for x in chart.x)


def as_figure(chart: Chart | Figure) -> Figure:
    """Convert a stored chart. A series that lacks a value is drawn through its neighbours."""
    if isinstance(chart, Figure):
        return chart
    series = []
    for at, (name, values) in enumerate(chart.series.items()):
        points = sorted((x, y) for x, y in zip(chart.x, values, strict=True) if _is_known(y))
        series.append(Series(name, at, points, points if len(points) <= _MOST_DOTS else []))
    return Figure(chart.title, chart.x_label, chart.y_label, series)


def line_plot(figure: Figure) -> LinePlot:
    """Choose the axes of a figure, and place its marks on them."""
    points = [
        point for series in figure.series for point in series.line + series.dots + _outline(series)
    ]
    xs = [x for x, _ in points]
    ys = [y for _, y in points]
    x_axis = _x_axis(figure, xs)
    y_axis = _log_axis(ys) if figure.log_y and ys else _value_axis(ys)

    def placed(points: Points) -> Points:
        return [(x_axis.place(x), round(100 - y_axis.place(y), 2)) for x, y in points]

    drawn = [
        Drawn(at, series, placed(part.line), placed(part.dots), placed(_outline(part)))
        for at, series in enumerate(figure.series)
        for part in _between_breaks(series, figure.breaks)
    ]
    drawn.sort(key=lambda marks: (bool(marks.dots), -marks.at))  # sparse and first ones on top

    stops = sorted(set(xs))
    stride = max(1, math.ceil(len(stops) / _MOST_READINGS))
    stops = stops[::-stride]  # from the end, so that the last value is among them
    columns = [_readings(series, stops) for series in figure.series]
    readings = []
    for x, *values in zip(stops, *columns, strict=True):
        label = _time_label(x, "%Y-%m-%d %H:%M") if figure.x_is_time else format_cell(x)
        readings.append([x_axis.place(x), label, *values])
    return LinePlot(x_axis, y_axis, drawn, readings)


def _between_breaks(series: Series, breaks: Sequence[float]) -> list[Series]:
    """Cut a series into the parts that are drawn as lines of their own."""

    def within(marks: list[Any], start: float, end: float) -> list[Any]:
        return [mark for mark in marks if start <= mark[0] < end]

    return [
        replace(
            series,
            line=within(series.line, start, end),
            dots=within(series.dots, start, end),
            band=within(series.band, start, end),
        )
        for start, end in itertools.pairwise([-math.inf, *breaks, math.inf])
    ]


def _outline(series: Series) -> Points:
    """Trace a series' band, forwards along its lower edge and back along its upper one."""
    lower = [(x, low) for x, low, _ in series.band]
    upper = [(x, high) for x, _, high in series.band]
    return lower + upper[::-1]


def _readings(series: Series, stops: list[float]) -> list[str]:
    """Return the value that the legend shows at each x. A ~ marks one between two points."""
    known = dict(series.line)
    between = np.full(len(stops), np.nan)
    if known:
        between = np.interp(stops, list(known), list(known.values()), left=np.nan, right=np.nan)
    readings = []
    for x, on_line in zip(stops, between.tolist(), strict=True):
        dots = [y for dot_x, y in series.dots if dot_x == x]
        if dots:
            readings.append(format_cell(fmean(dots)))
        elif math.isnan(on_line):
            readings.append("-")
        elif x in known:
            readings.append(format_cell(on_line))
        else:
            readings.append(f"~{format_cell(on_line)}")
    return readings


def bar_groups(chart: Chart) -> list[tuple[str, list[Bar]]]:
    """Return each of the chart's names with a bar for each series. Bars start at zero."""
    values = [0.0, *_known_values(chart)]
    axis = Axis(min(values), max(values) if any(values) else 1, [])

    def bar(value: float | None) -> Bar:
        shown = value if value and _is_known(value) else 0
        start, end = sorted([axis.place(0), axis.place(shown)])
        return Bar(start, round(end - start, 2), format_cell(value))

    rows = zip(chart.x, *chart.series.values(), strict=True)
    return [(format_cell(name), [bar(value) for value in row]) for name, *row in rows]


def _is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _known_values(chart: Chart) -> list[float]:
    return [value for values in chart.series.values() for value in values if _is_known(value)]


def _x_axis(figure: Figure, values: Sequence[float]) -> Axis:
    if values and figure.x_is_time:
        return _time_axis(values)
    if values and figure.log_x:
        return _log_axis(values)
    return _linear_axis(values, snap=False)


def _time_axis(times: Sequence[float]) -> Axis:
    """Return an axis with ticks at whole minutes, hours or days, few enough for a phone."""
    margin = max(0.03 * (max(times) - min(times)), _MINUTE)
    low = min(times) - margin
    high = max(times) + margin
    rough = (high - low) / (_TICKS - 1)
    step = next((step for step in _TIME_STEPS if step >= rough), rough)
    marks = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    if step < _DAY:
        return Axis(low, high, marks, time_format="%a %H:%M")
    return Axis(low, high, marks, time_format="%d %b" if step < 100 * _DAY else "%b %Y")


def _time_label(time: float, pattern: str) -> str:
    return datetime.fromtimestamp(time, UTC).strftime(pattern)


def _value_axis(values: Sequence[float]) -> Axis:
    """Return a linear axis, or one of whole powers of ten if the values span many of those."""
    if not values or min(values) <= 0 or max(values) < _LOG_RATIO * min(values):
        return _linear_axis(values, snap=True)
    low = math.floor(math.log10(min(values)))
    high = math.ceil(math.log10(max(values)))
    powers = range(high, low - 1, -math.ceil((high - low) / _TICKS))
    return Axis(low, high, [10.0**power for power in powers], is_log=True)


def _log_axis(values: Sequence[float]) -> Axis:
    """Return a logarithmic axis just wide enough for the values, with ticks at round numbers."""
    low = math.log10(min(values))
    high = math.log10(max(values))
    margin = max(0.03 * (high - low), 0.02)
    low -= margin
    high += margin
    decades = high - low
    if decades < 0.8:  # too narrow to hold enough multiples of a power of ten
        marks = _linear_axis([10**low, 10**high], snap=False).marks
        return Axis(low, high, marks, is_log=True)
    if decades < 1.9:
        factors = [1, 2, 5]
    elif decades < 3:
        factors = [1, 3]
    else:
        factors = [1]
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil(decades / _TICKS))
    marks = [factor * 10.0**power for power in powers for factor in factors]
    return Axis(low, high, [mark for mark in marks if low <= math.log10(mark) <= high], is_log=True)


def _linear_axis(values: Sequence[float], *, snap: bool) -> Axis:
    """Return an axis with ticks at round numbers. `snap` extends it to a tick at each end."""
    low = min(values, default=0)
    high = max(values, default=1)
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12):
        margin = max(abs(low) / 2, 1e-6) if low else 1
        low -= margin
        high += margin
    rough = (high - low) / _TICKS
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    if snap:
        first = math.floor(low / step + _ROUNDING)
        last = math.ceil(high / step - _ROUNDING)
        low = first * step
        high = last * step
    else:
        if all(isinstance(value, int) for value in values):
            step = max(step, 1)
        first = math.ceil(low / step - _ROUNDING)
        last = math.floor(high / step + _ROUNDING)
    return Axis(low, high, [index * step for index in range(first, last + 1)])


def _tick_label(value: float) -> str:
    for size, suffix in _SUFFIXES:
        if abs(value) >= size:
            return f"{value / size:.10g}{suffix}"
    return f"{value:.8g}"
