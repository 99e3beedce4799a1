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
_IN_NAME = re.compile(
    r"(?<!\d)(?P<year>19[6-9]\d|20\d\d)"
    r"(?:(?P<gap>[-_.]?)(?P<month>\d\d)(?P=gap)(?P<day>\d\d)(?:\d{6})?|(?P<ordinal>\d{3}))(?!\d)"
)


def year_and_day(day: date | None) -> tuple[float, float]:
    """1 January is day 1. An unknown date is NaN, which the model leaves out."""
    return (day.year, day.timetuple().tm_yday) if day else (float("nan"), float("nan"))


def date_in_name(name: str) -> date | None:
    """The first of 2018-08-04, 2018_08_04, 20180804 or 2018216 (day of the year) in a name."""
    for match in _IN_NAME.finditer(name):
        year = int(match["year"])
        if match["ordinal"] is None:
            with suppress(ValueError):
                return date(year, int(match["month"]), int(match["day"]))
        elif 1 <= int(match["ordinal"]) <= 365 + calendar.isleap(year):
            return date(year, 1, 1) + timedelta(int(match["ordinal"]) - 1)
    return None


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
