"""Validation documents that repeat training text without being equal to a training document.

Such are near-duplicates, and paragraphs of a book that another file holds whole.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from kilnline.branches.text.data.corpus import CorpusFile, create_part
from kilnline.branches.text.data.unseen import as_document
from kilnline.branches.text.sources.selection import Part
from kilnline.scoring.seen_text import repeated_documents


def find_repeats(validation: CorpusFile, parts: Sequence[Part]) -> np.ndarray:
    """For each document, whether it shares long passages with the parts that go to training."""
    passages = (part.read_passages() for part in parts if not part.is_held)
    return repeated_documents([as_document(text) for text in validation.read()], passages)


def keep_only(file: CorpusFile, is_kept: np.ndarray) -> CorpusFile:
    if is_kept.all():
        return file
    lines = list(itertools.compress(file.lines(), is_kept))
    with create_part(file.path) as written:
        written.write(b"".join(lines))
    return file._replace(documents=len(lines), size=sum(map(len, lines)))
