"""Dividing a source's files into pieces, each of which one shard reads."""

import codecs
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.documents import COLUMNAR, JSON, TABLES, Extent
from kilnline.branches.text.sources.listing import size_of
from kilnline.core.json_files import is_json_lines
from kilnline.core.text_files import compression, file_kind, marked_encoding
from kilnline.shards.cache import stable_batches

PIECE_BYTES = 2**24
_SMALL_BYTES = 2**16
_MANY_FILES = 256
_START_BYTES = 2**20  # enough to tell a file's encoding and layout
_BREAKS = {"line": rb"\n", "paragraph": rb"\n[ \t\r]*\n"}
_BETWEEN_JSON_LINES = rb"\n(?=[{\"])"


def pieces(files: list[Extent], settings: DataSettings) -> Iterator[list[Extent]]:
    """Yield a shard's worth at a time: a file, a part of a large one, or many small ones."""
    batched = {extent for extent in files if size_of(extent) < _SMALL_BYTES}
    if len(batched) < _MANY_FILES:
        batched = set()
    for is_batched, group in itertools.groupby(files, lambda extent: extent in batched):
        if is_batched:
            yield from stable_batches(group, lambda extent: extent.name, _MANY_FILES // 2)
        else:
            yield from ([part] for extent in group for part in _parts(extent, settings))


def piece_bytes(piece: list[Extent]) -> int:
    """Return a piece's size, roughly if it is a part of a file."""
    return sum(size_of(extent) if extent.end is None else PIECE_BYTES for extent in piece)


def _parts(extent: Extent, settings: DataSettings) -> list[Extent]:
    bounds = _bounds(extent, settings)
    if len(bounds) <= 2:
        return [extent]
    return [extent._replace(start=start, end=end) for start, end in itertools.pairwise(bounds)]


def _bounds(extent: Extent, settings: DataSettings) -> list[int]:
    """Return where each part starts and where the last ends, or nothing for a file read whole."""
    path = extent.path
    if not isinstance(path, Path) or size_of(extent) <= 2 * PIECE_BYTES or compression(path):
        return []
    kind = file_kind(path)
    if kind == ".parquet":
        return _row_group_bounds(path)
    if kind in (*TABLES, *COLUMNAR):  # these can only be read from their start
        return []
    return _byte_bounds(path, settings)


def _row_group_bounds(path: Path) -> list[int]:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
    except (pyarrow.ArrowException, OSError):  # reading it will say what is wrong
        return []
    starts = [0]
    filled = 0
    for index in range(metadata.num_row_groups):
        if filled >= PIECE_BYTES:
            starts.append(index)
            filled = 0
        filled += metadata.row_group(index).total_byte_size
    return [*starts, metadata.num_row_groups]


def _byte_bounds(path: Path, settings: DataSettings) -> list[int]:
    """Divide a file at the first break between documents after each multiple of PIECE_BYTES."""
    size = path.stat().st_size
    starts = [0]
    with path.open("rb") as file:
        pattern = _break_pattern(file.read(_START_BYTES), file_kind(path), settings)
        if pattern is None:
            return []
        for offset in range(PIECE_BYTES, size - PIECE_BYTES // 2, PIECE_BYTES):
            file.seek(offset)
            found = re.search(pattern, file.read(PIECE_BYTES // 16))
            if found:
                starts.append(offset + found.end())
    return [*starts, size]


def _break_pattern(start: bytes, kind: str, settings: DataSettings) -> bytes | None:
    """Return the bytes between two documents of a file that starts so, if any can be relied on."""
    encoding = codecs.lookup(settings.encoding or marked_encoding(start)).name
    if not encoding.startswith("utf-8"):
        return None
    if kind in JSON:
        return _BETWEEN_JSON_LINES if is_json_lines(start.decode(errors="replace")) else None
    if settings.separator:
        return re.escape(settings.separator.encode())
    return _BREAKS.get(settings.document)
