"""Laying documents end to end in rows, without parting a response from its prompt."""

from collections.abc import Iterator

import numpy as np

from kilnline.tokens.packed import START, TARGET, Span, padding


def document_lengths(flags: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(flags & START), append=len(flags))


class Packer:
    """Plain text runs on from row to row. A conversation that would do so starts a new row."""

    def __init__(self, block_size: int, pad_id: int) -> None:
        self._block_size = block_size
        self._pad_id = pad_id
        self._length = 0  # of all that was placed, with its padding
        self.tokens = 0  # without padding
        self.too_long: list[int] = []  # the lengths of conversations that no row holds

    @property
    def rows(self) -> int:
        return self._length // self._block_size

    def add(self, span: Span) -> Iterator[Span]:
        """Yield what to write for some whole documents: those, and any padding between them."""
        if not _has_conversation(span):
            yield self._placed(span)
            return
        starts = np.flatnonzero(span.flags & START)[1:]
        for document in map(Span, np.split(span.tokens, starts), np.split(span.flags, starts)):
            room = self._block_size - self._length % self._block_size
            if len(document.tokens) > room and _has_conversation(document):
                yield self.end_row()
                document = self._shortened(document)
            yield self._placed(document)

    def end_row(self) -> Span:
        """Return the padding that fills the current row."""
        size = -self._length % self._block_size
        self._length += size
        return padding(size, self._pad_id)

    def _placed(self, span: Span) -> Span:
        self._length += len(span.tokens)
        self.tokens += len(span.tokens)
        return span

    def _shortened(self, conversation: Span) -> Span:
        """A long prompt loses its beginning, down to half a row. No response loses anything."""
        length = len(conversation.tokens)
        if length <= self._block_size:
            return conversation
        self.too_long.append(length)
        prompt_length = int(np.argmax(conversation.flags & TARGET))
        excess = length - self._block_size
        spare = prompt_length - self._block_size // 2
        lost = slice(1, 1 + max(0, min(excess, spare)))  # the start token stays
        return Span(np.delete(conversation.tokens, lost), np.delete(conversation.flags, lost))


def _has_conversation(span: Span) -> bool:
    """In plain text, every token starts a document or is scored. A prompt's do neither."""
    return not span.flags.all()
