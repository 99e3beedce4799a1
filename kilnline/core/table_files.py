"""The rows of a CSV or TSV file, as people and their spreadsheets save it."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kilnline.core.text_files import (
    MAX_LINE_CHARACTERS,
    NOT_TEXT,
    Corrupt,
    Lines,
    Records,
    is_undecoded,
)

SEPARATORS = (",", ";", "\t", "|")
TITLE_LINES = 50  # that may stand above a header
# One line's share of a cell that a CSV writer quoted: any quotation mark inside it is doubled.
_QUOTED_PART = re.compile(r'"?[^"]*(?:""[^"]*)*"?')


class TableHeader(NamedTuple):
    line: int
    separator: str
    columns: list[str]
    is_quoted: bool = False  # which shows that a CSV writer wrote the file


def column_name(cell: str) -> str:
    return cell.strip().strip('"').strip().lower()


def find_header(
    lines: Iterable[tuple[int, str]],
    name_of: Callable[[str], str],
    needed: Sequence[str],
    usual_separator: str = ",",
) -> TableHeader | None:
    """Return the first line that names the needed columns, since a title may stand above it.

    The header also shows the separator, unless it has only one column.
    """
    for number, line in lines:
        separators = [separator for separator in SEPARATORS if separator in line]
        for separator in (*separators, usual_separator):
            columns = [name_of(cell) for cell in line.split(separator)]
            if set(needed) <= set(columns):
                return TableHeader(number, separator, columns, is_quoted='"' in line)
    return None


def table_records(lines: Lines, header: TableHeader) -> Records:
    """Yield the rows below a header that `find_header` took from the same lines, as dicts."""
    texts = (line for _, line in lines)
    if header.separator == "\t" and not header.is_quoted:
        rows = _tsv_rows(texts, header)
    else:
        rows = _quoted_rows(texts, header.separator, header.line + 1)
    width = len(header.columns)
    for number, cells in rows:
        if isinstance(cells, Corrupt):
            yield number, cells
        elif "".join(cells[width:]).strip():
            yield number, Corrupt("more cells than the header has", "Put text in double quotes")
        elif any(map(is_undecoded, cells)):
            yield number, NOT_TEXT
        elif not _is_filler(cells, header):
            yield number, dict(zip(header.columns, cells, strict=False))


def _is_filler(cells: list[str], header: TableHeader) -> bool:
    """Whether a row is empty, or is the header again, as where files were joined."""
    return not "".join(cells).strip() or [column_name(cell) for cell in cells] == header.columns


def _quoted_rows(lines: Iterator[str], separator: str, first: int) -> Records:
    """Yield each row's cells. A cell in quotation marks may hold separators and line breaks."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    ended_lines = (f"{line}\n" for line in lines)
    reader = csv.reader(ended_lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = first + reader.line_num
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, Corrupt(str(error), "Put text in double quotes")


def _tsv_rows(lines: Iterator[str], header: TableHeader) -> Records:
    """Yield each row's cells, in whichever of the two dialects of TSV the file is.

    pandas and Excel quote cells as in CSV. Most other programs join the cells with tabs, and a
    quotation mark is then text. The two agree until the first such mark.
    """
    number = header.line + 1
    for line in lines:
        if '"' in line:
            break
        yield number, _literal_cells(line)
        number += 1
    else:
        return
    ahead = _lines_ahead(itertools.chain([line], lines))
    rest = itertools.chain(ahead, lines)
    if _is_quoted_tsv(ahead, len(header.columns)):
        yield from _quoted_rows(rest, "\t", number)
    else:
        yield from enumerate(map(_literal_cells, rest), number)


def _literal_cells(line: str) -> list[str]:
    return [cell.lstrip(" ") for cell in line.split("\t")]  # as `skipinitialspace` does


def _lines_ahead(lines: Iterator[str]) -> list[str]:
    """Take enough lines to judge a dialect by. If it can, this ends outside any quotation."""
    taken = []
    characters = 0
    marks = 0
    for line in lines:
        taken.append(line)
        characters += len(line) + 1
        marks += line.count('"')
        is_enough = characters > MAX_LINE_CHARACTERS and marks % 2 == 0
        if is_enough or characters > 2 * MAX_LINE_CHARACTERS:
            break
    return taken


def _is_quoted_tsv(lines: list[str], width: int) -> bool:
    """Whether a CSV writer put the quotation marks into these lines."""
    is_open = False
    encloses_a_row = False
    encloses_indentation = False  # as of code, which only seems to have an empty first cell
    for line in lines:
        if is_open and line.startswith("\t"):
            encloses_indentation = True
        elif is_open and "\t" in line and '"' not in line:
            encloses_a_row = True
        is_in_quotation = is_open or '"' in line
        if is_in_quotation and line.strip() and not _has_width(line, width):
            return True  # only a tab or a line break inside a quoted cell explains this line
        is_open ^= line.count('"') % 2 == 1
    # Each line can be a row. It is one, unless the marks stand as only a writer would set them.
    cells = [cell for line in lines for cell in line.split("\t") if '"' in cell]
    if is_open or encloses_a_row or not all(_QUOTED_PART.fullmatch(cell) for cell in cells):
        return False
    if any('""' in cell for cell in cells):
        return True
    if any(cell.count('"') == 1 for cell in cells):  # a quotation runs over several lines
        return width == 1 or encloses_indentation  # one column's cells cannot be miscounted
    return any("," in cell or ";" in cell for cell in cells)  # Excel quotes these too


def _has_width(line: str, width: int) -> bool:
    """Whether the line has that many cells, apart from empty ones at its end."""
    cells = line.split("\t")
    return len(cells) >= width and not "".join(cells[width:]).strip()
