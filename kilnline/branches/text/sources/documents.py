"""The documents in a file, or in a range of its bytes."""

import io
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from kilnline.branches.text.data.corpus import Conversation
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.conversations import (
    CHAT_KEYS,
    as_document,
    listed_turns,
    missing_half,
    pair_keys,
    paired_turns,
)
from kilnline.core.errors import KilnlineError
from kilnline.core.text_files import (
    BOM,
    NOT_TEXT,
    Corrupt,
    Records,
    as_text,
    column_name,
    compression,
    file_kind,
    find_header,
    is_undecoded,
    json_records,
    naming_damage,
    numbered_lines,
    open_unpacked,
    table_records,
    whole_characters,
)

PLAIN = (".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".tokens")
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow", ".feather")
KINDS = (*PLAIN, *JSON, *TABLES, *COLUMNAR)
_BREAKS = {"line": r"\n", "paragraph": r"\n(?:[^\S\n]*\n)+", "file": r"\Z."}
_LEADING_BLANKS = re.compile(r"(?:[^\S\n]*\n)*")
_LAST_SPACE = re.compile(r"(?s).*\s")
_OR_A_PAIR = " (for prompts and their responses, text.data.prompt_field and response_field)"
_TITLE_LINES = 50  # that may stand above a table's header
_BLOCK = 2**20


class Extent(NamedTuple):
    """A file, or a part of it that starts and ends between documents."""

    path: Path
    name: str  # as the user would type it
    start: int = 0  # in bytes, or for Parquet in row groups
    end: int | None = None

    def place(self, number: int, *, exact: bool = True) -> str:
        """Counting the lines before a part means reading them, so only a final error does."""
        unit = "row" if file_kind(self.path) in COLUMNAR else "line"
        if self.start and unit == "line" and not exact:
            return f"{self.name}, line {number} after byte {self.start}"
        if self.start and unit == "line":
            with _Range(self.path, 0, self.start) as before:
                number += sum(one.count(b"\n") for one in iter(lambda: before.read(_BLOCK), b""))
        return f"{self.name}, {unit} {number}"


class _Range(io.FileIO):
    def __init__(self, path: Path, start: int, end: int) -> None:
        super().__init__(path)
        self.seek(start)
        self._end = end

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: self._end - self.tell()]) or 0

    def read(self, size: int | None = -1) -> bytes:
        return io.RawIOBase.read(self, size if size is not None and size >= 0 else self._end)


def read_extent(extent: Extent, settings: DataSettings) -> Records:
    """Texts, None for a null, and `Corrupt`. A fault that ends the file is an error."""
    kind = file_kind(extent.path)
    with naming_damage(extent.name):
        if kind in COLUMNAR:
            needed = "" if settings.prompt_field else settings.field
            yield from texts_of(columnar_records(extent, needed), settings)
            return
        if extent.end is None:
            stream = open_unpacked(extent.path)
        else:
            stream = io.BufferedReader(_Range(extent.path, extent.start, extent.end))
        with stream:
            text = as_text(stream, settings.encoding)
            if kind in JSON:
                yield from texts_of(json_records(text, extent.name), settings)
            elif kind in TABLES:
                yield from texts_of(_table_records(text, extent.name, settings), settings)
            else:
                yield from _plain_texts(text, settings)


def texts_of(records: Records, settings: DataSettings) -> Records:
    """The text under `field` in each record, parted at separators and cut to length."""
    for number, record in records:
        for text in [record] if isinstance(record, Corrupt) else _row_texts(record, settings):
            if not isinstance(text, str) or isinstance(text, Conversation):
                yield number, text
                continue
            parts = map(_trimmed, text.split(settings.separator)) if settings.separator else [text]
            for part in parts:
                yield from ((number, piece) for piece in _cut(part, settings.max_characters))


def _row_texts(record: Any, settings: DataSettings) -> Iterator[str | Corrupt | None]:
    path = field = settings.field
    if not isinstance(record, dict):  # a bare text, or a bare conversation
        path = field if isinstance(record, list) and not listed_turns(record) else ""
    elif settings.prompt_field or (field == "text" and field not in record):
        path = next((key for key in CHAT_KEYS if record.get(key) is not None), field)
        if (settings.prompt_field or path == field) and (turns := paired_turns(record, settings)):
            yield as_document(turns, settings)
            return
        if settings.prompt_field:
            names = f"{settings.prompt_field!r} and {settings.response_field!r}"
            fix = f"Set text.data.prompt_field and response_field to two of {', '.join(record)}"
            yield Corrupt(f"no text under {names}", fix)
            return
        path = next((key for key in (path, *CHAT_KEYS) if key in record), field)
    for value in _values_at(record, path):
        if turns := listed_turns(value):
            yield as_document(turns, settings)
        elif isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
            yield (
                Corrupt("its bytes are not UTF-8", "Store them so")
                if is_undecoded(value)
                else value
            )
        elif value is None or value != value:  # pandas writes a null as NaN
            yield None
        elif type(value) in (str, int, float):
            yield whole_characters(str(value))
        else:
            yield _no_text(record, settings)


def _values_at(value: Any, path: str) -> Iterator[Any]:
    """Follow a dotted path. Where it passes through a list, each item gives a value."""
    if isinstance(value, list):
        if not path and listed_turns(value):
            yield value
        else:
            yield from (found for item in value or [None] for found in _values_at(item, path))
    elif not path or value is None:
        yield value
    elif (
        isinstance(value, dict)
        and (key := path if path in value else path.partition(".")[0]) in value
    ):
        yield from _values_at(value[key], path[len(key) + 1 :])
    else:
        yield {}  # which is no text


def _no_text(record: Any, settings: DataSettings) -> Corrupt:
    fields = list(dict.fromkeys(_text_fields(record, "")))[:10]
    fix = f"Set text.data.field to one of {', '.join(fields)}" if fields else "Correct it"
    half = missing_half(record, settings)
    problem = f"no text under {settings.field!r}" + f", and no {half!r}" * bool(half)
    return Corrupt(problem, fix + _OR_A_PAIR * (len(fields) > 1) + ", or add that" * bool(half))


def _text_fields(value: Any, prefix: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _text_fields(item, f"{prefix}.{key}".removeprefix("."))
    elif isinstance(value, list) and not listed_turns(value):
        yield from _text_fields(value[0], prefix) if value else ()
    elif prefix and isinstance(value, str | bytes | list):
        yield prefix


def _plain_texts(text: IO[str], settings: DataSettings) -> Records:
    """A block at a time, so that neither a long line nor a long document is held whole."""
    ending = re.escape(settings.separator) if settings.separator else _BREAKS[settings.document]
    breaks, longest = re.compile(f"({ending})"), settings.max_characters
    line, rest, is_begun = 1, "", False
    for block in itertools.chain(iter(lambda: text.read(_BLOCK), ""), [None]):
        parts = breaks.split(rest + (block or ""))
        rest = parts.pop() if block else ""
        for part, gap in itertools.zip_longest(parts[::2], parts[1::2], fillvalue=""):
            document = _trimmed(part, start=not is_begun)
            yield from _checked(_cut(document, longest) if document else (), line, part)
            line, is_begun = line + part.count("\n") + gap.count("\n"), False
        # What is kept back leaves room for a break that the next block completes.
        while len(rest) > 2 * longest + len(ending):
            skipped = 0 if is_begun else _LEADING_BLANKS.match(rest).end()  # type: ignore[union-attr]
            piece, taken = _first_piece(rest, skipped, longest)
            yield from _checked([piece], line, rest[:taken])
            line, rest, is_begun = line + rest.count("\n", 0, taken), rest[taken:], True


def _checked(texts: Any, line: int, raw: str) -> Records:
    for text in texts:
        if is_undecoded(text):
            bad = (at for at, one in enumerate(raw.split("\n")) if is_undecoded(one))
            yield line + next(bad, 0), NOT_TEXT
        else:
            yield line, text.replace(BOM, "")  # where files were joined


def _trimmed(text: str, *, start: bool = True) -> str:
    """Without blank lines at either end. The spaces of its first and last line stay."""
    if text[:1].isspace() and start:
        text = text[_LEADING_BLANKS.match(text).end() :]  # type: ignore[union-attr]
    if text[-1:].isspace():
        body = len(text.rstrip())
        text = text[:body] + text[body:].partition("\n")[0] if body else ""
    return text


def _cut(text: str, longest: int) -> Iterator[str]:
    at = 0
    while len(text) - at > longest:
        piece, at = _first_piece(text, at, longest)
        yield piece
    yield text[at:]


def _first_piece(text: str, start: int, longest: int) -> tuple[str, int]:
    """And where the next one starts. A space at the cut gives way to the document's end."""
    found = _LAST_SPACE.match(text, start + longest // 2, start + longest + 1)
    end = found.end() - 1 if found else start + longest
    return text[start:end], end + bool(found)


def _table_records(text: IO[str], name: str, settings: DataSettings) -> Records:
    lines = numbered_lines(text, name)
    top = list(itertools.islice(lines, _TITLE_LINES))
    wanted = [*[(column_name(settings.field),)] * (not settings.prompt_field), *pair_keys(settings)]
    headers = ((keys, find_header(top, column_name, keys)) for keys in wanted)
    keys, header = next((pair for pair in headers if pair[1]), (wanted[0], None))
    if header is None:
        number, first = next((one for one in top if one[1].strip()), (0, ""))
        if is_undecoded(first):
            raise KilnlineError(f"{name}, line {number}: {NOT_TEXT.problem}. {NOT_TEXT.fix}.")
        names = ", ".join(cell.strip(' "') for cell in re.split("[,;\t|]", first[:300]))
        if number:
            raise KilnlineError(
                f"{name}: no header names the column {' and '.join(map(repr, keys))}. Set "
                f"text.data.field to one of {names}{_OR_A_PAIR}, or add a header if that line is "
                "none."
            )
        return
    if twice := [key for key in keys if header.columns.count(key) > 1]:
        raise KilnlineError(
            f"{name}, line {header.line}: two columns are {twice[0]!r}. Rename one."
        )
    for number, row in table_records(itertools.chain(top[header.line :], lines), header):
        if isinstance(row, dict) and not set(keys) <= set(row):
            row = Corrupt("fewer cells than the header has", "Correct it")
        is_text = isinstance(row, dict) and len(keys) == 1
        yield number, {settings.field: row[keys[0]]} if is_text else row


def columnar_records(extent: Extent, field: str = "") -> Records:
    import pyarrow
    import pyarrow.parquet

    is_parquet = file_kind(extent.path) == ".parquet"
    with ExitStack() as stack:
        stream = stack.enter_context(open_unpacked(extent.path))
        if compression(extent.path):  # both formats are read from their end
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            (stream := unpacked).seek(0)
        try:
            number = 0
            if is_parquet:
                file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_BLOCK)
                groups = range(file.num_row_groups)[extent.start : extent.end]
                number = sum(file.metadata.row_group(at).num_rows for at in range(extent.start))
                columns = _columns(file.schema_arrow.names, field)
                batches = (
                    file.iter_batches(256, groups, columns, use_threads=False) if groups else ()
                )
            elif stream.read(6) == b"ARROW1" or stream.seek(0):
                reader = pyarrow.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(stream)
            for batch in batches:
                batch = batch.select(_columns(batch.schema.names, field))
                for start in range(0, len(batch), 256):
                    for row in batch.slice(start, 256).to_pylist():
                        yield (number := number + 1), row
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            name = "Parquet" if is_parquet else "Arrow"
            raise KilnlineError(
                f"{extent.name}: not readable as {name} ({error}). Copy the file again."
            ) from None


def _columns(names: list[str], field: str) -> list[str]:
    """Only the one that is needed. Without it, all, so that an error can list them."""
    return [name for name in (field, field.partition(".")[0]) if name in names][:1] or names
