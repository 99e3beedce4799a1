"""The stored corpus: gzipped files with one document a line, listed in its manifest.

A document is a JSON string, or for a conversation a list of [role, content].
"""

import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.formats import MANIFEST_FILE, Format
from kilnline.tokens.chat import ASSISTANT, Turn

# Version 1 had one plain file for each split, and version 2 no conversations or mixtures.
CORPUS = Format("kilnline-corpus", 3)
SPLITS = ("train", "val")
ENDING = ".jsonl.gz"


class Conversation(str):
    """Its text has a line for each turn, so it is hashed and sampled like any document."""

    turns: list[Turn]

    def __new__(cls, turns: list[Turn]) -> "Conversation":
        text = super().__new__(cls, "\n".join(f"{role}: {content}" for role, content in turns))
        text.turns = turns
        return text


def scored_text(document: str) -> str:
    """The part that a model is trained and scored on."""
    if isinstance(document, Conversation):
        return "\n".join(content for role, content in document.turns if role == ASSISTANT)
    return document


class CorpusFile(NamedTuple):
    path: Path
    documents: int
    size: int  # in bytes, unpacked
    source: str = ""  # its path, in a mixture

    def lines(self) -> Iterator[bytes]:
        left = self.documents
        opener = gzip.open if self.path.name.endswith(ENDING) else open
        with opener(self.path, "rb") as lines, suppress(EOFError, gzip.BadGzipFile, zlib.error):
            for line in lines:
                if not line.endswith((b'"\n', b"]\n")):
                    break
                yield line
                left -= 1
            else:
                if not left:
                    return
        raise KilnlineError(f"{self.path} is damaged. {RESTORE}")

    def read(self, chosen: Iterable[bool] | None = None) -> Iterator[str]:
        lines = self.lines() if chosen is None else itertools.compress(self.lines(), chosen)
        try:
            for one in map(json.loads, lines):
                yield one if isinstance(one, str) else Conversation([Turn(*turn) for turn in one])
        except (ValueError, TypeError):
            raise KilnlineError(f"{self.path} is damaged. {RESTORE}") from None


@contextmanager
def create_part(path: Path) -> Iterator[gzip.GzipFile]:
    """Without a name or a time inside, so that equal documents give equal bytes."""
    with path.open("wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        yield packed


def corpus_files(folder: Path, split: str) -> list[CorpusFile]:
    manifest = CORPUS.read(folder / MANIFEST_FILE)
    if manifest["format_version"] == 1:
        path = folder / f"{split}.jsonl"
        return [CorpusFile(path, manifest["counts"][split]["documents"], path.stat().st_size)]
    listed = manifest["files"][split]
    return [
        CorpusFile(folder / one["name"], one["documents"], one["bytes"], one.get("source", ""))
        for one in listed
    ]


def by_source(files: Iterable[CorpusFile]) -> dict[str, list[CorpusFile]]:
    return {name: [*own] for name, own in itertools.groupby(files, lambda file: file.source)}


def has_conversations(folder: Path) -> bool:
    return bool(CORPUS.read(folder / MANIFEST_FILE).get("conversations"))


def documents_in(files: Iterable[CorpusFile]) -> Iterator[str]:
    for file in files:
        yield from file.read()


def read_documents(folder: Path, split: str) -> Iterator[str]:
    return documents_in(corpus_files(folder, split))
