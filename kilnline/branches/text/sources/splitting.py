"""Carrying out the choice of splits: a corpus's training files, and one file of validation text."""

import gzip
import hashlib
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.branches.text.data.corpus import ENDING, CorpusFile, create_part
from kilnline.branches.text.data.unseen import as_document
from kilnline.branches.text.sources import notes as noted
from kilnline.branches.text.sources.corpora import LIGHT_MEGABYTES, Corpus
from kilnline.branches.text.sources.parts import Part
from kilnline.branches.text.sources.selection import TRAIN, VAL, choose
from kilnline.scoring.seen_text import repeated_documents
from kilnline.shards.cache import Job, Shards

_FILE_NAMES = {TRAIN: f"train{ENDING}", VAL: f"val{ENDING}"}  # in a shard that sorted a part


class ShardFile(NamedTuple):
    """A file of documents that still lies in its shard."""

    file: CorpusFile
    hash: str


class Splits(NamedTuple):
    train: list[ShardFile]
    val: CorpusFile


class _Plan(NamedTuple):
    part: Part
    shares: dict[int, tuple[int, int]]  # for TRAIN and VAL, the documents and their bytes
    sorting: Job | None  # None if all of the part goes one way


def split_corpus(corpus: Corpus, others: Sequence[Part], shards: Shards, val_path: Path) -> Splits:
    """Write the validation text to `val_path`. `others` are the rest of a mixture's parts."""
    choices = choose(corpus.parts, others, corpus.settings, corpus.notes)
    plans = [_plan(part, choice) for part, choice in zip(corpus.parts, choices, strict=True)]
    files = _sorted_files(plans, shards)
    held = _joined([file for file, _ in files[VAL]], val_path)
    if held.documents:
        held = _without_repeats(held, corpus, others)
    return Splits(files[TRAIN], held)


def sort_part(order: tuple[Path, bytes], folder: Path) -> None:
    """Write a part's documents again, as one file for each split."""
    path, packed_choice = order
    with gzip.open(path) as file:
        lines = file.readlines()
    choice = np.frombuffer(zlib.decompress(packed_choice), np.uint8)
    for split, name in _FILE_NAMES.items():
        with create_part(folder / name) as written:
            written.write(b"".join(itertools.compress(lines, choice == split)))


def _plan(part: Part, choice: np.ndarray) -> _Plan:
    sizes = part.read_index()["bytes"]
    shares = {}
    for split in (TRAIN, VAL):
        is_chosen = choice == split
        if is_chosen.any():
            shares[split] = (int(is_chosen.sum()), int(sizes[is_chosen].sum()))
    if choice.min() == choice.max():
        return _Plan(part, shares, None)
    key = [part.hash, hashlib.sha256(choice.tobytes()).hexdigest()]
    packed_choice = zlib.compress(choice.tobytes(), 1)
    return _Plan(part, shares, Job((part.file, packed_choice), key, 1))


def _sorted_files(plans: Sequence[_Plan], shards: Shards) -> dict[int, list[ShardFile]]:
    """Return the files of TRAIN and VAL. Most parts go whole to training, and stay as they are."""
    jobs = [plan.sorting for plan in plans if plan.sorting]
    rewritten = sum(plan.part.file.stat().st_size for plan in plans if plan.sorting)
    light = rewritten <= LIGHT_MEGABYTES * 1e6
    sorted_parts = iter(list(shards.map(sort_part, jobs, "sort", "shard", light=light)))
    files: dict[int, list[ShardFile]] = {TRAIN: [], VAL: []}
    for part, shares, sorting in plans:
        shard = next(sorted_parts) if sorting else None
        for split, (documents, size) in shares.items():
            path = shard.folder / _FILE_NAMES[split] if shard else part.file
            digest = shard.hashes[path.name] if shard else part.hash
            files[split].append(ShardFile(CorpusFile(path, documents, size), digest))
    return files


def _joined(files: Sequence[CorpusFile], path: Path) -> CorpusFile:
    with path.open("wb") as joined:
        for file in files:
            joined.write(file.path.read_bytes())  # gzip files can simply follow one another
    documents = sum(file.documents for file in files)
    return CorpusFile(path, documents, sum(file.size for file in files))


def _without_repeats(held: CorpusFile, corpus: Corpus, others: Sequence[Part]) -> CorpusFile:
    """Drop the documents that share long passages with training text.

    Hashes of whole documents miss near-duplicates, and paragraphs of a book that is trained on.
    """
    passages = (part.read_passages() for part in (*corpus.parts, *others) if not part.is_held)
    is_repeat = repeated_documents([as_document(text) for text in held.read()], passages)
    if not is_repeat.any():
        return held
    if is_repeat.all() and not corpus.has_validation:
        # The source repeats itself throughout, so no split of it is better. The scores say so.
        corpus.notes[noted.REPETITIVE] += held.documents
        return held
    corpus.notes[noted.LEAKED] += int(is_repeat.sum())
    lines = list(itertools.compress(held.lines(), ~is_repeat))
    with create_part(held.path) as written:
        written.write(b"".join(lines))
    return held._replace(documents=len(lines), size=sum(map(len, lines)))
