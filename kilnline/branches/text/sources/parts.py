"""Documents as reading stores them: in parts, each with the hashes that choosing a split needs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.branches.text.data.corpus import ENDING, create_part, scored_text, stored_line
from kilnline.scoring.seen_text import passages_of

INDEX = np.dtype([("hash", "<u8"), ("bytes", "<u4")])  # a row for each document of a part
PART_BYTES = 2**24
_INDEX_ENDING = ".index"
_PASSAGES_ENDING = ".passages"


class Part(NamedTuple):
    stem: Path  # of its three files
    hash: str  # of the file with the documents
    is_held: bool  # its documents are candidates for validation
    is_trainable: bool  # it comes from the training source

    @property
    def file(self) -> Path:
        return self.stem.with_suffix(ENDING)

    def count_documents(self) -> int:
        return self.stem.with_suffix(_INDEX_ENDING).stat().st_size // INDEX.itemsize

    def read_index(self) -> np.ndarray:
        return np.fromfile(self.stem.with_suffix(_INDEX_ENDING), INDEX)

    def read_passages(self) -> np.ndarray:
        """Return the hashes by which held-out text that repeats this part is found."""
        return np.fromfile(self.stem.with_suffix(_PASSAGES_ENDING), "<u8")


class PartWriter:
    """Writes documents as the parts NAME-0, NAME-1 and so on, of about PART_BYTES each."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._written: list[str] = []
        self._begin_part()

    def add(self, document: str, digest: int) -> None:
        line = stored_line(document).encode()
        self._lines.append(line)
        self._scored_texts.append(scored_text(document))
        self._index.append((digest, len(line)))
        self._bytes += len(line)
        if self._bytes >= PART_BYTES:
            self._write_part()

    def close(self) -> list[str]:
        """Write what is left, and return the names of all parts."""
        if self._lines:
            self._write_part()
        return self._written

    def _begin_part(self) -> None:
        self._lines: list[bytes] = []
        self._scored_texts: list[str] = []
        self._index: list[tuple[int, int]] = []
        self._bytes = 0

    def _write_part(self) -> None:
        stem = self._folder / f"{self._name}-{len(self._written)}"
        with create_part(stem.with_suffix(ENDING)) as file:
            file.write(b"".join(self._lines))
        index = np.array(self._index, INDEX)
        stem.with_suffix(_INDEX_ENDING).write_bytes(index.tobytes())
        passages = passages_of(self._scored_texts).astype("<u8")
        stem.with_suffix(_PASSAGES_ENDING).write_bytes(passages.tobytes())
        self._written.append(stem.name)
        self._begin_part()
