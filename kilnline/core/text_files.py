"""Users' files as text and as numbered lines: compressed or not, and with any line ending.

`json_files`, `table_files` and `columnar_files` read rows out of the same files.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.hub_files import HubFile

MAX_LINE_CHARACTERS = 16 * 2**20
COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
BOM = "\ufeff"
# How each compressed format begins. Zstandard may also begin with a frame that is to be skipped.
_MAGIC_NUMBERS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "zstd": re.compile(rb"\(\xb5/\xfd|[P-_]\*M\x18"),
    "lz4": re.compile(rb"\x04\"M\x18"),
}
_MAGIC_BYTES = 10
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a bad byte

DataFile = Path | HubFile
Lines = Iterator[tuple[int, str]]  # each line, after its number
Records = Iterator[tuple[int, Any]]  # each record or `Corrupt`, after the number of its line or row


class Corrupt(NamedTuple):
    """Stands in for one record that cannot be read. The rest of its file still can be.

    Its words are in no fingerprint, so they may be shown but never stored in an output.
    """

    problem: str
    fix: str

    def at(self, place: str) -> KilnlineError:
        """Return the error that stops at this record."""
        return KilnlineError(f"{place}: {self.problem}. {self.fix}.")


NOT_TEXT = Corrupt("not UTF-8 text", "Save the file as UTF-8")


def file_kind(file: DataFile) -> str:
    """Return the file's ending in small letters, without that of its compression."""
    name = PurePath(file.name.lower())
    if name.suffix in COMPRESSIONS:
        name = name.with_suffix("")
    return name.suffix


def compression(file: DataFile) -> str | None:
    """Name the compression by the first bytes, since a download may be unpacked yet end in .gz."""
    with file.open("rb", buffering=0) as stream:
        start = stream.read(_MAGIC_BYTES)
    for name, magic in _MAGIC_NUMBERS.items():
        if magic.match(start):
            return name
    return None


def open_unpacked(file: DataFile, open_gzip: Callable[..., Any] = gzip.open) -> IO[bytes]:
    kind = compression(file)
    if kind is None:
        return file.open("rb")
    if kind in ("zstd", "lz4"):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(file.open("rb"), kind))
    openers: dict[str, Any] = {"gzip": open_gzip, "bz2": bz2.open, "xz": lzma.open}
    # These close only a file that they opened themselves. One on the Hub has nothing to close.
    source = file if isinstance(file, Path) else file.open("rb")
    return openers[kind](source, "rb")


def marked_encoding(start: bytes) -> str:
    """Return the encoding that a byte-order mark declares, or else UTF-8."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # it begins as UTF-16's does
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def as_text(stream: Any, encoding: str | None = None) -> IO[str]:
    """Decode a stream. Bad bytes are escaped, so that `is_undecoded` can find their line."""
    encoding = encoding or marked_encoding(stream.peek(4))
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def is_undecoded(text: str) -> bool:
    """Whether text from `as_text` was not in the encoding that it was read in.

    A quarter of nulls counts too, since UTF-16 without its mark is otherwise valid UTF-8.
    """
    if "\0" in text and 4 * text.count("\0") >= len(text):
        return True
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


def whole_characters(text: str) -> str | Corrupt:
    """Return the text, unless it holds half a surrogate pair, which only JSON allows."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeError:
            return Corrupt("the text holds half a surrogate pair", "Remove it")
    return text


@contextmanager
def naming_damage(place: object) -> Iterator[None]:
    """Turn a failure to unpack or decode a file into an error that names it."""
    try:
        yield
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise KilnlineError(f"{place}: it cannot be decoded ({reason}). {NOT_TEXT.fix}.") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise KilnlineError(
            f"{place}: the compressed data is cut short or corrupt ({error}). {damage_fix(place)}"
        ) from None


def damage_fix(place: object) -> Wording:
    if str(place).startswith("hf://"):
        return "It is damaged on the Hub, so name another revision, as in hf://OWNER/NAME@COMMIT."
    return "Copy the file again."


def read_lines(path: Path) -> Lines:
    """Yield a file's lines, and stop with an error at one that is not text."""
    with open_unpacked(path) as stream:
        yield from _decoded_lines(stream, str(path))


def split_lines(content: bytes, place: str) -> Lines:
    """Like `read_lines` for bytes, and several times quicker on the ASCII that programs write."""
    is_plain = content.isascii() and b"\r" not in content and b"\0" not in content[:4]
    if is_plain and len(content) <= MAX_LINE_CHARACTERS:
        lines = (line.decode().removesuffix("\n") for line in io.BytesIO(content))
        return enumerate(lines, 1)
    return _decoded_lines(io.BufferedReader(io.BytesIO(content)), place)  # type: ignore[type-var]


def numbered_lines(text: IO[str], place: object, first: int = 1) -> Lines:
    """Yield each line without its ending, or the byte-order mark that joining files leaves."""
    lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), "")
    for number, line in enumerate(lines, first):
        if len(line) > MAX_LINE_CHARACTERS:
            raise line_too_long(place, number)
        yield number, line.removesuffix("\n").lstrip(BOM)


def line_too_long(place: object, number: int) -> KilnlineError:
    return KilnlineError(
        f"{place}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
        "Split it into several records."
    )


def _decoded_lines(stream: IO[bytes], place: str) -> Lines:
    with naming_damage(place):
        for number, line in numbered_lines(as_text(stream), place):
            if is_undecoded(line):
                raise NOT_TEXT.at(f"{place}, line {number}")
            yield number, line
