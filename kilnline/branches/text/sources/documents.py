"""The documents in a file, or in a part of one. Each kind of file has a reader here."""

import io
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import IO, Any, NamedTuple

from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.conversations import CHAT_KEYS, chat_columns, pair_keys
from kilnline.branches.text.sources.plain_text import plain_documents
from kilnline.branches.text.sources.rows import OR_A_PAIR, column_notes, documents_of
from kilnline.branches.text.sources.tool_use import TOOL_KEYS, has_merged_keys, without_merged_keys
from kilnline.core.columnar_files import columnar_records, readable_columns
from kilnline.core.errors import KilnlineError
from kilnline.core.json_files import json_records
from kilnline.core.row_files import COLUMNAR, JSON, TABLES
from kilnline.core.table_files import (
    TITLE_LINES,
    TableHeader,
    column_name,
    find_header,
    table_records,
)
from kilnline.core.text_files import (
    NOT_TEXT,
    Corrupt,
    DataFile,
    Records,
    as_text,
    file_kind,
    is_undecoded,
    naming_damage,
    numbered_lines,
    open_unpacked,
)

PLAIN = (".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".tokens")
KINDS = (*PLAIN, *JSON, *TABLES, *COLUMNAR)
_BLOCK_BYTES = 2**20
_JOINED_LINES = "rows of a TSV that run over several lines, since a quotation mark opens a cell"


class Extent(NamedTuple):
    """A file on disk or on the Hub, or a part of it that starts and ends between documents."""

    path: DataFile
    name: str  # as the user would type it
    start: int = 0  # in bytes, or for Parquet in row groups
    end: int | None = None

    def place(self, number: int, *, exact: bool = True) -> str:
        """Name a line or row for a message.

        A part's lines are numbered from its start. Counting those before it means reading them,
        so only an error that ends the stage is `exact`.
        """
        if file_kind(self.path) in COLUMNAR:
            return f"{self.name}, row {number}"
        if self.start and not exact:
            return f"{self.name}, line {number} after byte {self.start}"
        if self.start:
            with _open_range(self.path, 0, self.start) as before:
                for block in iter(lambda: before.read(_BLOCK_BYTES), b""):
                    number += block.count(b"\n")
        return f"{self.name}, line {number}"


def read_extent(extent: Extent, settings: DataSettings, notes: Counter[str]) -> Records:
    """Yield each document, None for a null, and `Corrupt` for a record that cannot be read.

    A fault that ends the file is an error. `notes` counts what else the user should hear of.
    """
    kind = file_kind(extent.path)
    with naming_damage(extent.name):
        if kind in COLUMNAR:
            yield from documents_of(_columnar_rows(extent, settings, notes), settings, notes)
            return
        with _open(extent) as stream:
            text = as_text(stream, settings.encoding)
            if kind in JSON:
                yield from documents_of(json_records(text, extent.name), settings, notes)
            elif kind in TABLES:
                yield from documents_of(_table_rows(text, extent, settings, notes), settings, notes)
            else:
                yield from plain_documents(text, settings)


def _open(extent: Extent) -> IO[bytes]:
    if extent.end is None:
        return open_unpacked(extent.path)
    return _open_range(extent.path, extent.start, extent.end)


def _open_range(path: DataFile, start: int, end: int) -> IO[bytes]:
    assert isinstance(path, Path)  # a file on the Hub is never divided
    return io.BufferedReader(_ByteRange(path, start, end))


class _ByteRange(io.FileIO):
    """A file that seems to end at `end`, to a `BufferedReader` that reads it in blocks."""

    def __init__(self, path: Path, start: int, end: int) -> None:
        super().__init__(path)
        self.seek(start)
        self._end = end

    def readinto(self, buffer: Any) -> int:
        left = self._end - self.tell()
        return super().readinto(memoryview(buffer)[:left]) or 0


def _columnar_rows(extent: Extent, settings: DataSettings, notes: Counter[str]) -> Records:
    merged: set[str] = set()

    def choose(schema: Any) -> list[str]:
        merged.update(field.name for field in schema if has_merged_keys(field.type))
        return _needed_columns(schema, settings)

    unread = Counter[str]()
    row_groups = slice(extent.start, extent.end)
    for number, row in columnar_records(extent.path, extent.name, choose, row_groups, unread):
        while unread:  # as each batch begins, since reading may stop at any row
            name, count = unread.popitem()
            notes.update(dict.fromkeys(column_notes(name), count))
        for name in merged.intersection(row):
            row[name] = without_merged_keys(row[name], is_inside=name in TOOL_KEYS)
        yield number, row


def _needed_columns(schema: Any, settings: DataSettings) -> list[str]:
    """Return the column of the text. Without it, conversations or an error may need any other."""
    from pyarrow import types

    column = settings.field if settings.field in schema.names else settings.field.partition(".")[0]
    if settings.prompt_field or column not in schema.names:
        return readable_columns(schema)
    if types.is_nested(schema.field(column).type):  # it may hold a conversation's turns
        return list(dict.fromkeys([column, *chat_columns(schema.names, settings)]))
    return [column]


def _table_rows(
    text: IO[str], extent: Extent, settings: DataSettings, notes: Counter[str]
) -> Records:
    lines = numbered_lines(text, extent.name)
    top = list(itertools.islice(lines, TITLE_LINES))
    if not any(line.strip() for _, line in top):
        return
    header, keys = _choose_header(top, extent, settings)
    for number, row in table_records(itertools.chain(top[header.line :], lines), header):
        if isinstance(row, Corrupt):
            yield number, row
            continue
        if not set(keys) <= set(row):
            yield number, Corrupt("fewer cells than the header has", "Correct it")
            continue
        if keys == (column_name(settings.field),):  # in small letters, as the field may not be
            row[settings.field] = row.pop(keys[0])
        if header.separator == "\t" and _may_be_several_rows(row):
            notes[_JOINED_LINES] += 1
        yield number, row


def _may_be_several_rows(row: dict[str, str]) -> bool:
    """Whether a quoted cell of a TSV holds lines that could just as well be rows of their own."""
    return any("\n" in cell and ("\t" in cell or len(row) == 1) for cell in row.values())


def _choose_header(
    top: list[tuple[int, str]], extent: Extent, settings: DataSettings
) -> tuple[TableHeader, tuple[str, ...]]:
    """Find the header among a table's first lines, and say which of its columns are read."""
    choices: list[tuple[str, ...]] = list(pair_keys(settings))
    if not settings.prompt_field:
        choices.insert(0, (column_name(settings.field),))
    separator = "\t" if file_kind(extent.path) == ".tsv" else ","
    found = []
    for keys in choices:
        header = find_header(top, column_name, keys, separator)
        if header:
            found.append((header, keys))
    if not found and settings.field == "text" and not settings.prompt_field:
        for key in CHAT_KEYS:  # a column of turns, as JSON
            header = find_header(top, column_name, (key,), separator)
            if header:
                found.append((header, (key,)))
    if not found:
        raise _no_header(top, extent.name, choices[0])
    # The topmost, since a cell further down may just happen to read "text".
    header, keys = min(found, key=lambda pair: pair[0].line)
    for key in keys:
        if header.columns.count(key) > 1:
            raise KilnlineError(
                f"{extent.name}, line {header.line}: two columns are {key!r}. Rename one."
            )
    return header, keys


def _no_header(top: list[tuple[int, str]], name: str, keys: tuple[str, ...]) -> KilnlineError:
    number, first_line = next((number, line) for number, line in top if line.strip())
    if is_undecoded(first_line):
        return NOT_TEXT.at(f"{name}, line {number}")
    columns = ", ".join(cell.strip(' "') for cell in re.split("[,;\t|]", first_line[:300]))
    return KilnlineError(
        f"{name}: no header names the column {' and '.join(map(repr, keys))}. Set text.data.field "
        f"to one of {columns}{OR_A_PAIR}, or add a header if that line is none."
    )
