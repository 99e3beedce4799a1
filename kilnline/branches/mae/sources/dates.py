"""Dates as manifests and file names spell them."""

import calendar
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta

from kilnline.core.errors import KilnlineError

_CLOCK = re.compile(r"(?:T|,? +)\d{1,2}:\d\d.*|T\d{6}Z?$", re.IGNORECASE)
_SEPARATORS = re.compile(r"[-/._,\s]+")
_PLAIN = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")
_ORDERS = ("%d %m %Y", "%m %d %Y")
_YEAR = r"(?P<year>19[6-9]\d|20\d\d)"
_COMPACT, _ORDINAL = rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)", rf"{_YEAR}(?P<ordinal>\d{{3}})"
# From the surest to those that any serial number may resemble.
_IN_NAME = (
    rf"{_YEAR}(?P<gap>[-_./])(?P<month>\d\d)(?P=gap)(?P<day>\d\d)(?:\d{{6}})?",
    rf"{_COMPACT}T?\d{{6}}",
    rf"L[CEMOT]\d{{7}}{_ORDINAL}(?=[A-Z]{{3}}\d\d)",  # a Landsat scene before the collections
    rf"{_ORDINAL}T\d{{6}}",
    _COMPACT,
    _ORDINAL,
)


def year_and_day(day: date | None) -> tuple[float, float]:
    """1 January is day 1. An unknown date is NaN, which the model leaves out."""
    return (day.year, day.timetuple().tm_yday) if day else (float("nan"), float("nan"))


def date_in_name(name: str) -> date | None:
    """Such as 2018-08-04, 2018_08_04, 20180804 or 2018216 (day of the year)."""
    return next((day for day, _ in _dates_in(name)), None)


def without_date(name: str) -> str:
    return next((name.replace(text, "") for _, text in _dates_in(name)), name)


def _dates_in(name: str) -> Iterator[tuple[date, str]]:
    for pattern in _IN_NAME:
        for match in re.finditer(rf"(?<!\d){pattern}(?!\d)", name):
            year, ordinal = int(match["year"]), match.groupdict().get("ordinal")
            if ordinal is None:
                with suppress(ValueError):
                    yield date(year, int(match["month"]), int(match["day"])), match[0]
            elif 1 <= int(ordinal) <= 365 + calendar.isleap(year):
                yield date(year, 1, 1) + timedelta(int(ordinal) - 1), match[0]


def read_dates(cells: Mapping[str, str]) -> list[date]:
    """A column of dates, keyed by where each stands. The column decides what 01/02/2024 means."""
    readings = {place: dict(_readings(text)) for place, text in cells.items()}
    orders = set(_ORDERS)
    for place, found in readings.items():
        orders &= found.keys()
        if not orders:
            problem = "orders day and month unlike the rows above" if found else "is no full date"
            raise KilnlineError(f"{place}: {cells[place]!r} {problem}. Write it as YYYY-MM-DD.")
    for place, found in readings.items():
        if len({found[order] for order in orders}) > 1:
            raise KilnlineError(
                f"{place}: {cells[place]!r} could have the day or the month first. "
                "Write it as YYYY-MM-DD."
            )
    return [found[min(orders)] for found in readings.values()]


def _readings(text: str) -> Iterator[tuple[str, date]]:
    """What the text means under each order of day and month."""
    bare = _CLOCK.sub("", text).strip()
    words = _SEPARATORS.sub(" ", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", bare)).strip()
    for order in _ORDERS:
        # Nobody puts the month first between dots.
        own = _ORDERS[0] if bare.count(".") >= 2 else order
        for pattern in (*_PLAIN, own):
            with suppress(ValueError):
                yield order, datetime.strptime(words, pattern).date()
                break
