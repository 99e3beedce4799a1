"""The records of a JSON file: one a line, in an array, or each spread over several lines.

Records are parsed one at a time. So a key may change its type from one to the next, a bad record
is named by its line, and a file of any size needs memory for one record only.
"""

import itertools
import json
import re
from typing import IO, Any

from kilnline.core.text_files import (
    BOM,
    MAX_LINE_CHARACTERS,
    NOT_TEXT,
    Corrupt,
    Lines,
    Records,
    is_undecoded,
    line_too_long,
    numbered_lines,
)

_START_CHARACTERS = 2**16  # enough to get past any blank lines at the top
_BLOCK_CHARACTERS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


def json_records(text: IO[str], place: object) -> Records:
    start = text.read(_START_CHARACTERS) + text.readline(MAX_LINE_CHARACTERS + 1)
    if not is_json_lines(start):
        return _JsonStream(start, text, place).records()
    first_lines = start.removesuffix("\n").split("\n")
    if len(first_lines[-1]) > MAX_LINE_CHARACTERS:
        raise line_too_long(place, len(first_lines))
    later_lines = numbered_lines(text, place, len(first_lines) + 1)
    return _line_records(itertools.chain(enumerate(first_lines, 1), later_lines))


def is_json_lines(start: str) -> bool:
    """Whether a file that starts so has a record on each line. Its ending is no guide to that."""
    first_line = start.lstrip(f"{BOM} \t\r\n").partition("\n")[0].rstrip()
    opens_array = first_line.startswith("[")
    is_unfinished = first_line.endswith(("{", "[", ","))
    return not (opens_array or is_unfinished)


def _line_records(lines: Lines) -> Records:
    for number, line in lines:
        if is_undecoded(line):
            yield number, NOT_TEXT
            continue
        content = line.lstrip(BOM).strip()
        if not content:
            continue
        try:
            yield number, json.loads(content)
        except (ValueError, RecursionError) as error:
            yield number, _not_json(error)


class _JsonStream:
    """Reads values that follow one another. The items of an outermost array count as such."""

    def __init__(self, start: str, rest: IO[str], place: object) -> None:
        self._buffer = start
        self._rest = rest
        self._place = place
        self._position = 0  # in the buffer
        self._line = 1  # of that position

    def records(self) -> Records:
        is_in_array = False
        while True:
            sign = self._next_sign()
            if not sign and not is_in_array:
                return
            punctuation = ("]", ",") if is_in_array else ("[",)
            if sign in punctuation:
                is_in_array = sign != "]"
                self._move_to(self._position + 1)
                continue
            value, end = self._decode()
            if is_undecoded(self._buffer[self._position : end]):
                value = NOT_TEXT
            yield self._line, value
            self._move_to(end)

    def _next_sign(self) -> str:
        """Move past white space, and return the next character, or "" at the file's end."""
        while True:
            self._move_to(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            has_grown = self._read_more()
            if not has_grown:
                return ""

    def _decode(self) -> tuple[Any, int]:
        """Return the value at the position, and where it ends in the buffer."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError as error:
                raise self._failure(error) from None
            except ValueError as error:
                # The value may only be cut short by the buffer's end.
                is_full = len(self._buffer) - self._position > MAX_LINE_CHARACTERS
                if is_full and "Unterminated" in str(error):
                    raise line_too_long(self._place, self._line) from None
                if is_full:
                    raise self._failure(error) from None
                has_grown = self._read_more()
                if not has_grown:
                    raise self._failure(error) from None

    def _read_more(self) -> bool:
        """Drop what was parsed, and at least double the rest. Return False at the file's end."""
        unparsed = self._buffer[self._position :]
        more = self._rest.read(max(_BLOCK_CHARACTERS, len(unparsed)))
        if more:
            self._buffer = unparsed + more
            self._position = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _failure(self, error: Exception) -> Exception:
        """Return the error that ends the file, since nothing shows where the next value starts."""
        opening = self._buffer[self._position : self._position + 80]
        fault = NOT_TEXT if is_undecoded(opening) else _not_json(error)
        self._move_to(getattr(error, "pos", self._position))
        return fault.at(f"{self._place}, line {self._line}")


def _not_json(error: Exception) -> Corrupt:
    return Corrupt(f"not JSON ({getattr(error, 'msg', error)})", "Correct it")
