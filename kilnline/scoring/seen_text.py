"""A record of training text, in which held-out text is found however either was cut up.

Comparing whole documents is not enough: one run may read a book as a file and the next as
paragraphs. So a record holds 64-bit hashes of two kinds, and neither counts white space:

- `pieces`: every document and every line.
- `passages`: 64 bytes from every `stride`-th position. Held-out text is looked up at all of its
  positions, so every shared stretch of `63 + stride` bytes is found, wherever it begins.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kilnline.core.processes import batches_by_size
from kilnline.scoring.lineage import Record

_PASSAGE = 64  # bytes: about 13 words, which unrelated texts seldom share
_DENSE_BYTES = 20_000  # above this size, a record grows with the square root of the corpus
_BATCH_CHARACTERS = 2**22
_LOOKUP_CHARACTERS = 2**19  # at once, as each position takes some 100 bytes
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_TELLING_LINE = 24  # bytes; a shorter line, such as a speaker's name, may recur by chance
_BOILERPLATE = 3  # held-out documents that share a passage, which is then part of their format
# A document counts as seen if this many of its bytes were, but no less or more than these shares.
_SEEN_BYTES = 160
_LEAST_SHARE = 0.1
_MOST_SHARE = 0.5
_GAIN_STRIDE = 8  # bytes between the passages that are looked up in a changed document
_RECUT_SHARE = 0.1  # of the documents, found only in part: the text was cut up differently


class Document(NamedTuple):
    text: str
    learned: str  # the part that has a loss, which for a conversation is its responses
    turns: Sequence[str] = ()  # of a conversation, without their roles


def record_text(
    training: Iterable[Document], size: int, held_out: Iterable[Document] = ()
) -> Record:
    """Hash a run's text for its lineage. `size` is roughly the training text's, in bytes."""
    stride = _stride(size)
    pieces = [np.empty(0, np.uint64)]
    passages = [np.empty(0, np.uint64)]
    for batch in batches_by_size(training, _characters, _BATCH_CHARACTERS):
        pieces.append(_piece_hashes(piece for document in batch for piece in _pieces(document)))
        learned = b"".join(_squeezed(document.learned) for document in batch)
        passages.append(_passage_hashes(learned, stride))
    return {
        "pieces": np.unique(np.concatenate(pieces)),
        "passages": np.unique(np.concatenate(passages)),
        "stride": np.array([stride]),
        "held_out": np.unique(_piece_hashes(_squeezed(document.text) for document in held_out)),
    }


def seen_documents(documents: Sequence[Document], records: Sequence[Record]) -> np.ndarray:
    """Whether any of the records' runs trained on each document, or on a large part of it."""
    if not (records and documents):
        return np.zeros(len(documents), bool)
    found = []
    for batch in batches_by_size(documents, _characters, _LOOKUP_CHARACTERS):
        lookup = _Lookup(batch)
        found.append(np.any([lookup.seen_in(record) for record in records], axis=0))
    return np.concatenate(found)


def passages_of(texts: Iterable[str]) -> np.ndarray:
    """Hash one part of a corpus for `repeated_documents`, in passages that leave no gap."""
    squeezed = b"".join(map(_squeezed, texts))
    return np.unique(_passage_hashes(squeezed, min(_stride(len(squeezed)), _PASSAGE // 2)))


def repeated_documents(documents: Sequence[Document], parts: Iterable[np.ndarray]) -> np.ndarray:
    """Whether a large part of each document lies in the passages of a corpus's parts.

    The parts are read one at a time, so that memory does not grow with the corpus.
    """
    learned = b"".join(_squeezed(document.learned) for document in documents)
    wanted = np.unique(_passage_hashes(learned, 1))
    shared = np.empty(0, np.uint64)
    for hashes in parts:
        shared = np.union1d(shared, hashes[_among(hashes, wanted)])
    batches = batches_by_size(documents, _characters, _LOOKUP_CHARACTERS)
    no_lines = np.empty(0, np.uint64)
    return np.concatenate([_Lookup(batch).lies_in(no_lines, shared, 1) for batch in batches])


def seen_whole(texts: Sequence[str], records: Sequence[Record]) -> np.ndarray:
    """Whether a run trained on every line of each text. For texts that are mostly boilerplate."""
    is_seen = np.zeros(len(texts), bool)
    if not records:
        return is_seen
    for number, text in enumerate(texts):
        lines = _piece_hashes(_lines(text))
        if len(lines):
            is_seen[number] = any(_among(lines, record["pieces"]).all() for record in records)
    return is_seen


class HeldOutText:
    """Finds held-out text that a change brings into a training document."""

    def __init__(self, texts: Iterable[str]) -> None:
        lines = [_lines(text) for text in texts]
        wholes = [b"".join(own) for own in lines]
        self._wholes = set(wholes)
        self._lines = {line for own in lines for line in own if len(line) >= _TELLING_LINE}
        passages = [_passage_hashes(whole, 1) for whole in wholes]
        self._passages = np.unique(np.concatenate([np.empty(0, np.uint64), *passages]))

    def is_gained(self, old: str, new: str) -> bool:
        """Whether `new` is a held-out document, or has a line or passage of one that `old` lacks.

        What `old` already shared with held-out text was judged when the splits were made.
        """
        before = _squeezed(old)
        after = _squeezed(new)
        if after == before:
            return False
        if after in self._wholes:
            return True
        if any(line in self._lines and line not in before for line in _lines(new)):
            return True
        shared = np.flatnonzero(_among(_passage_hashes(after, _GAIN_STRIDE), self._passages))
        starts = shared * _GAIN_STRIDE
        return any(after[start : start + _PASSAGE] not in before for start in starts)


class _Spans(NamedTuple):
    """Hashed stretches of the held-out documents, which lie end to end."""

    hashes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    owners: np.ndarray  # the number of each one's document

    def where(self, chosen: np.ndarray) -> "_Spans":
        return _Spans(*(column[chosen] for column in self))


class _Lookup:
    """A batch of held-out documents, hashed whole, by line and at every position."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self.wholes = _piece_hashes(_squeezed(document.text) for document in documents)
        lines = [_lines(document.learned) for document in documents]
        flat = [line for own in lines for line in own]
        self.sizes = np.array([sum(map(len, own)) for own in lines], int)
        self.ends = self.sizes.cumsum()

        lengths = np.array([len(line) for line in flat], int)
        owners = np.repeat(np.arange(len(lines)), [len(own) for own in lines])
        spans = _Spans(_piece_hashes(flat), lengths.cumsum() - lengths, lengths.cumsum(), owners)
        self.lines = spans.where(lengths >= _TELLING_LINE)

        hashes = _passage_hashes(b"".join(flat), 1)
        starts = np.arange(len(hashes))
        owners = self.ends.searchsorted(starts, "right")
        spans = _Spans(hashes, starts, starts + _PASSAGE, owners)
        self.passages = spans.where(spans.ends <= self.ends[owners])

    def seen_in(self, record: Record) -> np.ndarray:
        stride = int(record["stride"][0])
        is_whole = _among(self.wholes, record["pieces"])
        is_seen = is_whole | self.lies_in(record["pieces"], record["passages"], stride)

        # A fragment can fall between the passages. Among recut text, it is most likely seen too.
        is_fragment = self.sizes < _PASSAGE + stride - 1
        recut = np.count_nonzero(is_seen & ~is_whole)
        if recut >= max(1, _RECUT_SHARE * np.count_nonzero(~is_fragment)):
            is_seen |= is_fragment
        # What a run held out itself stays held out, so that it can be compared with the next.
        return is_seen & ~_among(self.wholes, record["held_out"])

    def lies_in(
        self, known_lines: np.ndarray, known_passages: np.ndarray, stride: int
    ) -> np.ndarray:
        """Whether a large part of each document is made of these lines and passages."""
        lines = self._found(self.lines, known_lines)
        passages = self._found(self.passages, known_passages)
        # A passage also stands for the gap up to the next one that was recorded.
        reach = np.minimum(passages.starts + max(_PASSAGE, stride), self.ends[passages.owners])
        seen_bytes = self._covered([lines.starts, passages.starts], [lines.ends, reach])
        needed = np.clip(_SEEN_BYTES, _LEAST_SHARE * self.sizes, _MOST_SHARE * self.sizes)
        return seen_bytes >= np.maximum(needed, 1)

    def _found(self, spans: _Spans, recorded: np.ndarray) -> _Spans:
        """Return the spans whose hashes were recorded, apart from boilerplate."""
        found = spans.where(_among(spans.hashes, recorded))
        # Repeats of one document count once.
        pairs = np.unique(np.stack([found.hashes, self.wholes[found.owners]], 1), axis=0)
        hashes, documents = np.unique(pairs[:, 0], return_counts=True)
        return found.where(_among(found.hashes, hashes[documents < _BOILERPLATE]))

    def _covered(self, starts: list[np.ndarray], ends: list[np.ndarray]) -> np.ndarray:
        """How many bytes of each document lie in at least one of these stretches."""
        length = int(self.sizes.sum()) + 1
        opened = np.bincount(np.concatenate(starts), minlength=length)
        closed = np.bincount(np.concatenate(ends), minlength=length)
        is_covered = (opened - closed).cumsum() > 0
        before = np.concatenate([[0], is_covered.cumsum()])
        return before[self.ends] - before[self.ends - self.sizes]


def _stride(size: int) -> int:
    return max(1, math.ceil(math.sqrt(size / _DENSE_BYTES)))


def _characters(document: Document) -> int:
    return len(document.text)


def _squeezed(text: str) -> bytes:
    return "".join(text.split()).encode()


def _lines(text: str) -> list[bytes]:
    return list(filter(None, map(_squeezed, text.splitlines())))


def _pieces(document: Document) -> set[bytes]:
    lines = [line for text in document.turns or [document.text] for line in _lines(text)]
    return {_squeezed(document.text), *lines}


def _piece_hashes(pieces: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(piece, digest_size=8).digest() for piece in pieces)
    return np.frombuffer(digests, "<u8")


def _passage_hashes(text: bytes, stride: int) -> np.ndarray:
    """Hash the passages that start at 0, `stride` and so on, all at once and 8 bytes a step."""
    count = max(0, (len(text) - _PASSAGE) // stride + 1)
    hashes = np.zeros(count, np.uint64)
    if not count:
        return hashes
    for offset in range(0, _PASSAGE, 8):
        hashes ^= np.ndarray(count, "<u8", text, offset, (stride,))
        hashes *= _MIXER
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin` for a sorted array, which it would sort again."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered[ordered.searchsorted(hashes).clip(max=len(ordered) - 1)] == hashes
