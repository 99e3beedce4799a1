"""Dividing text into documents: at lines, paragraphs or a separator, and then to a length."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO

from kilnline.branches.text.data.settings import DataSettings
from kilnline.core.text_files import BOM, NOT_TEXT, Records, is_undecoded

# What ends a document, for each value of text.data.document. The last never matches.
_BREAKS = {"line": r"\n", "paragraph": r"\n(?:[^\S\n]*\n)+", "file": r"(?!)"}
_BLANK_LINES = re.compile(r"(?:[^\S\n]*\n)*")
_UP_TO_LAST_SPACE = re.compile(r"(?s).*\s")
_BLOCK = 2**20  # characters


def plain_documents(text: IO[str], settings: DataSettings) -> Records:
    """Yield the documents of a plain text file.

    It is read a block at a time, so that neither a long line nor a long document is held whole.
    """
    ending = re.escape(settings.separator) if settings.separator else _BREAKS[settings.document]
    breaks = re.compile(f"({ending})")
    longest = settings.max_characters
    pending = ""  # the start of a document whose end has not been read
    line = 1  # on which `pending` starts
    is_continued = False  # whether `pending` follows a cut, rather than a break
    for block in itertools.chain(iter(lambda: text.read(_BLOCK), ""), [""]):
        parts = breaks.split(pending + block)  # a document, a break, a document, and so on
        pending = parts.pop() if block else ""
        for part, gap in itertools.zip_longest(parts[::2], parts[1::2], fillvalue=""):
            document = _without_blank_end(part) if is_continued else _trimmed(part)
            if document:
                yield from _numbered(cut_to_length(document, longest), part, line)
            line += part.count("\n") + gap.count("\n")
            is_continued = False
        # What stays pending leaves room for a break that the next block completes.
        while len(pending) > 2 * longest + len(ending):
            start = 0 if is_continued else _first_filled_line(pending)
            document, end = _next_cut(pending, start, longest)
            yield from _numbered([document], pending[:end], line)
            line += pending.count("\n", 0, end)
            pending = pending[end:]
            is_continued = True


def cell_documents(text: str, settings: DataSettings) -> Iterator[str]:
    """Yield the documents in one row's text. Only a separator and the length divide it."""
    parts = [text]
    if settings.separator:
        parts = [_trimmed(part) for part in text.split(settings.separator)]
    for part in parts:
        yield from cut_to_length(part, settings.max_characters)


def cut_to_length(text: str, longest: int) -> Iterator[str]:
    start = 0
    while len(text) - start > longest:
        document, start = _next_cut(text, start, longest)
        yield document
    yield text[start:]


def _next_cut(text: str, start: int, longest: int) -> tuple[str, int]:
    """Return at most `longest` characters from `start`, and where the text goes on after them.

    The cut is at the last space in their second half, if there is one. That space is dropped,
    since the end of the document stands for it.
    """
    found = _UP_TO_LAST_SPACE.match(text, start + longest // 2, start + longest + 1)
    if found:
        return text[start : found.end() - 1], found.end()
    return text[start : start + longest], start + longest


def _numbered(documents: Iterable[str], raw: str, line: int) -> Records:
    """Give each its line. They were made from `raw`, which starts on `line`."""
    for document in documents:
        if is_undecoded(document):
            bad_lines = (index for index, text in enumerate(raw.split("\n")) if is_undecoded(text))
            yield line + next(bad_lines, 0), NOT_TEXT
        else:
            yield line, document.replace(BOM, "")  # joining files leaves these marks


def _trimmed(text: str) -> str:
    """Remove blank lines at both ends. The spaces of the first and the last line stay."""
    if text[:1].isspace():
        text = text[_first_filled_line(text) :]
    return _without_blank_end(text)


def _first_filled_line(text: str) -> int:
    """Return where the first line starts that is not blank."""
    return _BLANK_LINES.match(text).end()  # type: ignore[union-attr]


def _without_blank_end(text: str) -> str:
    if not text[-1:].isspace():
        return text
    body = text.rstrip()
    if not body:
        return ""
    spaces_of_last_line = text[len(body) :].partition("\n")[0]
    return body + spaces_of_last_line
