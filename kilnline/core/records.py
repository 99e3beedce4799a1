"""Users' files of records: JSON lines, and tables with any usual separator."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kilnline.core.errors import KilnlineError
from kilnline.core.lines import read_lines


class Header(NamedTuple):
    line: int
    separator: str
    columns: list[str]


def file_kind(path: Path) -> str:
    """The suffix, whatever its case and whether or not the file is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with its place."""
    for number, line in read_lines(path):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise KilnlineError(f"{place}: not JSON ({error}). Put one object a line.") from None
        yield place, record


def find_header(
    lines: Iterator[tuple[int, str]], name_of: Callable[[str], str], needed: tuple[str, ...]
) -> Header | None:
    """The first line that names the needed columns, since a title may stand above it."""
    for number, line in lines:
        for separator in ",;\t|":
            columns = [name_of(cell) for cell in line.split(separator)]
            if set(needed) <= set(columns):
                return Header(number, separator, columns)
    return None


def require_whole_characters(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise KilnlineError(f"{place}: the text holds half a surrogate pair. Remove it.") from None
    return text
