"""A corpus in a model's lineage: what it adds, and which held-out documents are still unseen."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kilnline.branches.text.data.corpus import (
    Conversation,
    CorpusFile,
    corpus_files,
    documents_in,
    read_documents,
    scored_text,
)
from kilnline.scoring.lineage import Lineage, Record
from kilnline.scoring.seen_text import Document, record_text, seen_documents
from kilnline.tokens.turns import turn_text


def as_document(text: str) -> Document:
    turns = [*map(turn_text, text.turns)] if isinstance(text, Conversation) else []
    return Document(text, scored_text(text), turns)


def record_corpus(corpus: Path, weights: Mapping[str, float]) -> Record:
    """Record the whole training split, however short the run was. `weights` are a mixture's."""
    files = [file for file in corpus_files(corpus, "train") if weights.get(file.source) != 0]
    training = map(as_document, documents_in(files))
    held_out = map(as_document, read_documents(corpus, "val"))
    return record_text(training, sum(file.size for file in files), held_out)


def unseen_in(file: CorpusFile, lineage: Lineage) -> np.ndarray:
    """Return for each document of a validation file whether no earlier run trained on it."""
    return ~seen_documents([as_document(text) for text in file.read()], lineage.records)
