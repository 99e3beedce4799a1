"""What a worker does with one piece of a source: it stores the documents, with their hashes."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.text.data.corpus import ENDING, Conversation, create_part, scored_text
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.documents import Extent, read_extent, texts_of
from kilnline.branches.text.sources.standard_library import standard_library_prose
from kilnline.core.errors import KilnlineError
from kilnline.core.hub import stream_rows
from kilnline.core.locations import HubDataset
from kilnline.core.text_files import NOT_TEXT, Corrupt, Records
from kilnline.scoring.seen_text import passages_of

INDEX = np.dtype([("hash", "<u8"), ("bytes", "<u4")])  # a row for each document of a part
INDEX_ENDING = ".index"
PASSAGES_ENDING = ".passages"  # hashes, by which held-out text that repeats a part is found
USUAL_SEPARATOR = "<|endoftext|>"
PART_BYTES = 2**24
MOST_LISTED = 20
_ENCODE = json.JSONEncoder(ensure_ascii=False).encode
_LOOKED_AHEAD = 50
_NOT_ITS_ENCODING = Corrupt(
    "not text in this encoding",
    "Set text.data.encoding to the one that it has, such as cp1252, gbk or utf-16-le",
)


class HubPiece(NamedTuple):
    dataset: HubDataset
    split: str
    shard: int


class Piece(NamedTuple):
    source: list[Extent] | HubPiece | None  # None: the builtin corpus
    settings: DataSettings
    role: str  # "train", "val", or "both" if some documents are to be held out
    one_in: int  # of so many
    limit: int | None  # the most documents to read
    is_alone: bool  # the source has no other piece


def store_piece(piece: Piece, folder: Path) -> dict[str, Any]:
    """Parts named `held` are candidates for validation, and those named `train` are not."""
    writers = {name: _Parts(folder, name) for name in ("train", "held")}
    notes, faults, read = Counter[str](), _Faults(piece), 0
    with closing(_texts(piece, faults)) as texts:  # type: ignore[type-var]
        for read, text in enumerate(itertools.islice(texts, piece.limit), 1):  # noqa: B007
            if text is None or not (stripped := text.strip()):
                notes["blank" if text is not None else "null"] += 1
                continue
            notes["separator"] += USUAL_SEPARATOR in text
            notes["conversation"] += isinstance(text, Conversation)
            # Repeats of a document land on one side, whatever the files' order.
            digest = int.from_bytes(hashlib.blake2b(stripped.encode(), digest_size=8).digest())
            is_held = piece.role == "val" or (piece.role == "both" and digest % piece.one_in == 0)
            writers["held" if is_held else "train"].add(text, digest)
    parts = [part for writer in writers.values() for part in writer.close()]
    notes["corrupt"] = faults.count
    found = {"parts": parts, "read": read, "notes": +notes, "skipped": faults.listed}
    return found | {"suspect": faults.first if faults.count > read else None}


class _Parts:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._names: list[str] = []
        self._lines: list[bytes] = []
        self._learned: list[str] = []
        self._index: list[tuple[int, int]] = []
        self._bytes = 0

    def add(self, text: str, digest: int) -> None:
        stored = text.turns if isinstance(text, Conversation) else text
        self._lines.append(line := f"{_ENCODE(stored)}\n".encode())
        self._learned.append(scored_text(text))
        self._index.append((digest, len(line)))
        self._bytes += len(line)
        if self._bytes >= PART_BYTES:
            self._flush()

    def close(self) -> list[str]:
        self._flush()
        return self._names

    def _flush(self) -> None:
        if self._lines:
            self._names.append(name := f"{self._name}-{len(self._names)}")
            with create_part(self._folder / f"{name}{ENDING}") as file:
                file.write(b"".join(self._lines))
            (self._folder / f"{name}{INDEX_ENDING}").write_bytes(
                np.array(self._index, INDEX).tobytes()
            )
            passages = passages_of(self._learned).astype("<u8")
            (self._folder / f"{name}{PASSAGES_ENDING}").write_bytes(passages.tobytes())
            self._lines, self._learned, self._index, self._bytes = [], [], [], 0


def read_texts(files: list[Extent], settings: DataSettings, notes: Counter[str]) -> Iterator[str]:
    """The documents of some files, without storing them."""
    piece = Piece(files, settings, "val", 1, None, is_alone=True)
    faults = _Faults(piece)
    texts = (text for text in _texts(piece, faults) if text and text.strip())
    yield from itertools.islice(texts, settings.max_documents)
    notes["corrupt documents skipped"] += faults.count


def _texts(piece: Piece, faults: "_Faults") -> Iterator[str | None]:
    source, settings = piece.source, piece.settings
    if source is None:
        readers = [(texts_of(enumerate(standard_library_prose()), settings), lambda *_, **__: "")]
    elif isinstance(source, HubPiece):
        readers = [_hub_reader(source, settings)]
    else:
        readers = [(read_extent(extent, settings), extent.place) for extent in source]
    for records, place in readers:
        yield from faults.without(records, place)


def _hub_reader(piece: HubPiece, settings: DataSettings) -> tuple[Records, Any]:
    rows = stream_rows(piece.dataset, piece.split, shard=piece.shard, name=settings.hub_config)
    name = f"hf://{piece.dataset.name}, {piece.split} file {piece.shard + 1}"
    return texts_of(enumerate(rows, 1), settings), lambda number, **_: f"{name}, row {number}"


class _Faults:
    """Stops at a corrupt document, or counts it."""

    def __init__(self, piece: Piece) -> None:
        self.count, self.first, self.listed = 0, "", list[str]()
        self._piece = piece

    def without(self, records: Records, place: Callable[..., str]) -> Iterator[str | None]:
        try:
            for good, (number, text) in enumerate(records):
                if isinstance(text, Corrupt):
                    self._meet(text, partial(place, number), records, good)
                else:
                    yield text
        except KilnlineError as error:
            raise KilnlineError(str(error).replace(NOT_TEXT.fix, _NOT_ITS_ENCODING.fix)) from None

    def _meet(self, fault: Corrupt, place: Callable[..., str], rest: Records, good: int) -> None:
        problem, fix = _NOT_ITS_ENCODING if fault is NOT_TEXT else fault
        if not self._piece.settings.skip_corrupt:
            if self._would_skipping_help(rest, good):
                fix += ", or set text.data.skip_corrupt to true to go on without such documents"
            raise KilnlineError(f"{place()}: {problem}. {fix}.")
        self.count += 1
        if self.count <= MOST_LISTED:
            self.listed.append(f"{place(exact=False)}: {problem}")
            self.first = self.first or f"{self.listed[0]}. {fix}."

    def _would_skipping_help(self, rest: Records, good: int) -> bool:
        bad = 1
        with suppress(KilnlineError):
            for _, text in itertools.islice(rest, _LOOKED_AHEAD):
                bad, good = (bad + 1, good) if isinstance(text, Corrupt) else (bad, good + 1)
        return bad <= good or not (self._piece.is_alone or good + bad > _LOOKED_AHEAD)
