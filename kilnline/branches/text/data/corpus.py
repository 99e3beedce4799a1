"""The stored corpus: gzipped files with one document a line, listed in its manifest.

A document is a JSON string. A conversation is a list of [role, content], or, if it holds more than
that, an object with its `turns` and with the `variables` of its chat template.
"""

import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.formats import MANIFEST_FILE, Format
from kilnline.tokens.turns import Call, Turn, Variables, trained_text, turn_text, variables_text

# Version 1 had one plain file for each split, version 2 no conversations or mixtures, and version 3
# no conversations as objects.
CORPUS = Format("kilnline-corpus", 4)
SPLITS = ("train", "val")
ENDING = ".jsonl.gz"
_LINE_ENDINGS = (b'"\n', b"]\n", b"}\n")
_SERIALISE = json.JSONEncoder(ensure_ascii=False).encode


class Conversation(str):
    """Its text has a line for each turn, so it is hashed and sampled like any document."""

    turns: list[Turn]
    variables: Variables

    def __new__(cls, turns: list[Turn], variables: Variables | None = None) -> "Conversation":
        lines = [f"{turn.role}: {turn_text(turn)}" for turn in turns]
        given = variables_text(variables) if variables else ""
        conversation = super().__new__(cls, "\n".join([given, *lines] if given else lines))
        conversation.turns = turns
        conversation.variables = variables or {}
        return conversation


def scored_text(document: str) -> str:
    """Return the part of a document that a model is trained and scored on."""
    if isinstance(document, Conversation):
        return "\n".join(trained_text(turn) for turn in document.turns if turn.is_trained)
    return document


def stored_line(document: str) -> str:
    """Serialise a document as a line of a corpus file."""
    if not isinstance(document, Conversation):
        return f"{_SERIALISE(document)}\n"
    turns = [_stored_turn(turn) for turn in document.turns]
    if document.variables or any(len(turn) > 2 for turn in turns):
        return f"{_SERIALISE({'turns': turns, 'variables': document.variables})}\n"
    return f"{_SERIALISE([[turn.role, turn.content] for turn in document.turns])}\n"


def _stored_turn(turn: Turn) -> dict[str, Any]:
    fields = turn._asdict() | {"calls": [call._asdict() for call in turn.calls]}
    return {name: value for name, value in fields.items() if value or name == "content"}


def _document(stored: Any) -> str:
    if isinstance(stored, str):
        return stored
    if isinstance(stored, list):
        return Conversation([Turn(role, content) for role, content in stored])
    turns = []
    for fields in stored["turns"]:
        calls = tuple(Call(**call) for call in fields.get("calls", ()))
        masked = tuple((start, end) for start, end in fields.get("masked", ()))
        turns.append(Turn(**fields | {"calls": calls, "masked": masked}))
    return Conversation(turns, stored["variables"])


class CorpusFile(NamedTuple):
    path: Path
    documents: int
    size: int  # in bytes, unpacked
    source: str = ""  # its path, in a mixture

    def lines(self) -> Iterator[bytes]:
        """Yield each document's line. A file with a broken line or a wrong count is damaged."""
        count = 0
        opener = gzip.open if self.path.name.endswith(ENDING) else open
        try:
            with opener(self.path, "rb") as lines:
                for line in lines:
                    if not line.endswith(_LINE_ENDINGS):
                        raise self._damage()
                    yield line
                    count += 1
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise self._damage() from None
        if count != self.documents:
            raise self._damage()

    def read(self, chosen: Iterable[bool] | None = None) -> Iterator[str]:
        lines = self.lines() if chosen is None else itertools.compress(self.lines(), chosen)
        try:
            for line in lines:
                yield _document(json.loads(line))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self._damage() from None

    def _damage(self) -> KilnlineError:
        return KilnlineError(f"{self.path} is damaged. {RESTORE}")


@contextmanager
def create_part(path: Path) -> Iterator[gzip.GzipFile]:
    """Open a file to write. It holds no name or time, so that equal documents give equal bytes."""
    with path.open("wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        yield packed


def corpus_files(folder: Path, split: str) -> list[CorpusFile]:
    manifest = CORPUS.read(folder / MANIFEST_FILE)
    if manifest["format_version"] == 1:
        path = folder / f"{split}.jsonl"
        return [CorpusFile(path, manifest["counts"][split]["documents"], path.stat().st_size)]
    return [
        CorpusFile(folder / file["name"], file["documents"], file["bytes"], file.get("source", ""))
        for file in manifest["files"][split]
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
