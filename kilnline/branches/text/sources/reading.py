"""What a worker does with one piece of a source: it stores the documents, with their hashes."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kilnline.branches.text.data.corpus import Conversation
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources import notes as noted
from kilnline.branches.text.sources.documents import Extent, read_extent
from kilnline.branches.text.sources.inputs import HubRows
from kilnline.branches.text.sources.parts import PartWriter
from kilnline.branches.text.sources.rows import documents_of
from kilnline.branches.text.sources.standard_library import standard_library_prose
from kilnline.core.errors import KilnlineError
from kilnline.core.hub_datasets import stream_rows
from kilnline.core.text_files import NOT_TEXT, Corrupt, Records

MOST_LISTED = 20  # skipped documents
_LOOKED_AHEAD = 50  # documents after a corrupt one, to see whether it is the exception
_NOT_ITS_ENCODING = Corrupt(
    "not text in this encoding",
    "Set text.data.encoding to the one that it has, such as cp1252, gbk or utf-16-le",
)

Role = Literal["train", "val", "both"]  # "both": some documents are to be held out
Place = Callable[..., str]  # names a line or a row, as `Extent.place` does


class Piece(NamedTuple):
    source: list[Extent] | HubRows | None  # None: the builtin corpus
    settings: DataSettings
    role: Role
    one_in: int  # for "both", one document in so many is held out
    limit: int | None  # the most documents to read
    is_alone: bool  # the source has no other file


def store_piece(piece: Piece, folder: Path) -> dict[str, Any]:
    """Write parts named `held`, which are candidates for validation, and parts named `train`."""
    train = PartWriter(folder, "train")
    held = PartWriter(folder, "held")
    reader = _Reader(piece)
    notes = reader.notes
    read = 0
    with closing(reader.texts()) as texts:  # type: ignore[type-var]
        for text in itertools.islice(texts, piece.limit):
            read += 1
            if text is None:
                notes[noted.NULL] += 1
                continue
            if not text.strip():
                notes[noted.BLANK] += 1
                continue
            notes[noted.SEPARATOR_AS_TEXT] += noted.USUAL_SEPARATOR in text
            notes[noted.CONVERSATIONS] += isinstance(text, Conversation)
            digest = _digest(text)
            is_drawn = piece.role == "both" and digest % piece.one_in == 0
            writer = held if is_drawn or piece.role == "val" else train
            writer.add(text, digest)
    is_mostly_corrupt = notes[noted.CORRUPT] > read
    return {
        "parts": train.close() + held.close(),
        "read": read,
        "notes": +notes,  # without the zeros
        "skipped": reader.skipped,
        "suspect": reader.first_fault if is_mostly_corrupt else None,
    }


def read_texts(files: list[Extent], settings: DataSettings, notes: Counter[str]) -> Iterator[str]:
    """Yield the documents of some files, without storing them."""
    reader = _Reader(Piece(files, settings, "val", 1, None, is_alone=True))
    texts = (text for text in reader.texts() if text and text.strip())
    yield from itertools.islice(texts, settings.max_documents)
    notes.update(reader.notes)


def _digest(text: str) -> int:
    """This hash decides a document's split, so its repeats land on one side in any order."""
    return int.from_bytes(hashlib.blake2b(text.strip().encode(), digest_size=8).digest())


class _Reader:
    """Reads a piece. At a corrupt document it stops, or with `skip_corrupt` counts it."""

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self.notes = Counter[str]()
        self.skipped: list[tuple[str, str]] = []  # the place and the problem of the first few
        self.first_fault = ""  # with its fix

    def texts(self) -> Iterator[str | None]:
        """Yield each document, and None for each null."""
        try:
            for records, place in self._files():
                for earlier, (number, text) in enumerate(records):
                    if not isinstance(text, Corrupt):
                        yield text
                        continue
                    fault = _NOT_ITS_ENCODING if text is NOT_TEXT else text
                    if not self._piece.settings.skip_corrupt:
                        raise self._with_advice(fault, records, earlier).at(place(number))
                    self._skip(fault, place(number, exact=False))
        except KilnlineError as error:
            # The shared readers advise UTF-8, but here there is a setting for other encodings.
            raise KilnlineError(str(error).replace(NOT_TEXT.fix, _NOT_ITS_ENCODING.fix)) from None

    def _files(self) -> Iterator[tuple[Records, Place]]:
        source = self._piece.source
        settings = self._piece.settings
        if isinstance(source, list):
            for extent in source:
                yield read_extent(extent, settings, self.notes), extent.place
            return
        rows: Iterator[Any]
        if source is None:
            rows = standard_library_prose()
            name = "builtin"
        else:
            rows = stream_rows(source.dataset, source.split, source.shard, **source.options)
            name = f"hf://{source.dataset.name}, {source.split} file {source.shard + 1}"
        records = documents_of(enumerate(rows, 1), settings, self.notes)
        yield records, lambda number, exact=True: f"{name}, row {number}"

    def _skip(self, fault: Corrupt, place: str) -> None:
        self.notes[noted.CORRUPT] += 1
        if len(self.skipped) < MOST_LISTED:
            self.skipped.append((place, fault.problem))
        if not self.first_fault:
            self.first_fault = str(fault.at(place))

    def _with_advice(self, fault: Corrupt, rest: Records, good: int) -> Corrupt:
        """Offer `skip_corrupt`, unless so much is corrupt that it would be refused too.

        `good` documents of the file came before this fault, and `rest` are those after it.
        """
        bad = 1
        with suppress(KilnlineError):
            for _, text in itertools.islice(rest, _LOOKED_AHEAD):
                if isinstance(text, Corrupt):
                    bad += 1
                else:
                    good += 1
        is_small_file_among_others = not self._piece.is_alone and good + bad <= _LOOKED_AHEAD
        if bad > good and not is_small_file_among_others:
            return fault
        offer = ", or set text.data.skip_corrupt to true to go on without such documents"
        return Corrupt(fault.problem, fault.fix + offer)
