"""Dates as manifests and file names write them."""

import calendar
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path

from kilnline.core.errors import KilnlineError

_CLOCK = re.compile(r"(?:T|,? +)\d{1,2}:\d\d.*|T\d{6}Z?$", re.IGNORECASE)
_SEPARATORS = re.compile(r"[-/._,\s]+")
_UNAMBIGUOUS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")
_DAY_FIRST = "%d %m %Y"
_MONTH_FIRST = "%m %d %Y"
_YEAR = r"(?P<year>19[6-9]\d|20\d\d)"
_COMPACT = rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)"
_ORDINAL = rf"{_YEAR}(?P<ordinal>\d{{3}})"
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
    """Return the year and its day, from 1. An unknown date is NaN, which the model leaves out."""
    if day is None:
        return float("nan"), float("nan")
    return day.year, day.timetuple().tm_yday


def date_in_name(name: str) -> date | None:
    """Find a date such as 2018-08-04, 2018_08_04, 20180804 or 2018216 (day of the year)."""
    return next((day for day, _ in _dates_in(name)), None)


def without_date(name: str) -> str:
    return next((name.replace(text, "") for _, text in _dates_in(name)), name)


def folders_below(source: Path, file: Path) -> tuple[str, ...]:
    """Return the folders that lead from the source to the file; none if it lies outside."""
    return file.parent.relative_to(source).parts if source in file.parents else ()


def date_of_file(file: Path, source: Path) -> date | None:
    """Find the date in the file's name, the nearest folder's, or folders such as 2018/08/04."""
    folders = folders_below(source, file)
    for name in (file.name, *reversed(folders), "/".join(folders)):
        if day := date_in_name(name):
            return day
    return None


def _dates_in(name: str) -> Iterator[tuple[date, str]]:
    """Yield each date in a name with its text, the surest first."""
    for pattern in _IN_NAME:
        for match in re.finditer(rf"(?<!\d){pattern}(?!\d)", name):
            year = int(match["year"])
            ordinal = match.groupdict().get("ordinal")
            if ordinal is None:
                with suppress(ValueError):
                    yield date(year, int(match["month"]), int(match["day"])), match[0]
            elif 1 <= int(ordinal) <= 365 + calendar.isleap(year):
                yield date(year, 1, 1) + timedelta(int(ordinal) - 1), match[0]


def read_dates(cells: Mapping[str, str]) -> list[date]:
    """Read a column of dates, whose keys say where each cell stands.

    The whole column decides what 01/02/2024 means: only an order that fits every row is taken.
    """
    readings = {place: _readings(text) for place, text in cells.items()}
    orders = {_DAY_FIRST, _MONTH_FIRST}
    for place, by_order in readings.items():
        orders &= by_order.keys()
        if not orders:
            problem = (
                "orders day and month unlike the rows above" if by_order else "is no full date"
            )
            raise KilnlineError(f"{place}: {cells[place]!r} {problem}. Write it as YYYY-MM-DD.")
    for place, by_order in readings.items():
        if len({by_order[order] for order in orders}) > 1:
            raise KilnlineError(
                f"{place}: {cells[place]!r} could have the day or the month first. "
                "Write it as YYYY-MM-DD."
            )
    return [by_order[min(orders)] for by_order in readings.values()]


def _readings(text: str) -> dict[str, date]:
    """Return what the text means under each order of day and month that can read it."""
    bare = _CLOCK.sub("", text).strip()
    separated = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", bare)
    words = _SEPARATORS.sub(" ", separated).strip()
    is_dotted = bare.count(".") >= 2  # nobody puts the month first between dots
    readings = {}
    for order in (_DAY_FIRST, _MONTH_FIRST):
        for pattern in (*_UNAMBIGUOUS, _DAY_FIRST if is_dotted else order):
            with suppress(ValueError):
                readings[order] = datetime.strptime(words, pattern).date()
                break
    return readings
