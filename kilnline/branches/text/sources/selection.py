"""Which documents go to training, to validation or nowhere, judged by their hashes alone."""

import gzip
import hashlib
import itertools
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.branches.text.data.corpus import ENDING, create_part
from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources.reading import INDEX, INDEX_ENDING, PASSAGES_ENDING
from kilnline.core.processes import batches_by_size
from kilnline.shards.cache import Job

DROPPED, TRAIN, VAL = range(3)
SPLIT_OF = {TRAIN: "train", VAL: "val"}
_SORTED_AT_ONCE = 2**20
_PLACED = np.dtype([("hash", "<u8"), ("position", "<i8")])


class Part(NamedTuple):
    """Some documents, as reading stored them."""

    stem: Path
    hash: str
    is_held: bool  # a candidate for validation
    is_trainable: bool  # it comes from the training source

    @property
    def file(self) -> Path:
        return self.stem.with_suffix(ENDING)

    def read_index(self) -> np.ndarray:
        return np.fromfile(self.stem.with_suffix(INDEX_ENDING), INDEX)

    def read_passages(self) -> np.ndarray:
        return np.fromfile(self.stem.with_suffix(PASSAGES_ENDING), "<u8")


def choose(
    parts: Sequence[Part], others: Sequence[Part], settings: DataSettings, notes: Counter[str]
) -> Iterator[np.ndarray]:
    """For each part, DROPPED, TRAIN or VAL for each of its documents. Training parts come first.

    `others` are the parts of a mixture's other corpora, which validation must not repeat either.
    """
    with tempfile.TemporaryDirectory(
        dir=parts[0].stem.parents[1], suffix=".partial", prefix="."
    ) as scratch:
        repeats = _repeats(parts, Path(scratch))
        given = [part.read_index()["hash"] for part in parts if not part.is_trainable]
        leaked = _found_in((one for one in (*parts, *others) if one.is_trainable), given)
        if others:
            drawn = [part.read_index()["hash"] for part in parts if part.is_held]
            leaked = np.union1d(
                leaked, _found_in((one for one in others if not one.is_held), drawn)
            )
        candidates = (part.read_index() for part in parts if part.is_held)
        largest = _largest_kept(
            (one[~np.isin(one["hash"], leaked)] for one in candidates),
            settings.validation_megabytes * 1e6,
        )
        start = 0
        for part in parts:
            hashes = part.read_index()["hash"]
            is_repeat = np.array(repeats[start : start + len(hashes)])
            start += len(hashes)
            choice = np.full(len(hashes), TRAIN if part.is_trainable else DROPPED, np.uint8)
            if part.is_held:
                is_leaked = np.isin(hashes, leaked)
                choice[(hashes <= largest if largest is not None else True) & ~is_leaked] = VAL
                notes["leaked"] += int(is_leaked.sum())
                notes["surplus"] += int(((choice == DROPPED) & ~is_leaked).sum())
            is_repeat &= choice != DROPPED
            notes["duplicate"] += int(is_repeat.sum())
            if settings.drop_duplicates:
                choice[is_repeat] = DROPPED
            elif largest is not None:  # or one much repeated text could undo the cap
                choice[is_repeat & (choice == VAL)] = DROPPED
            yield choice


def sorting_job(part: Part, choice: np.ndarray) -> Job:
    key = [part.hash, hashlib.sha256(choice.tobytes()).hexdigest()]
    return Job((part.file, zlib.compress(choice.tobytes(), 1)), key, 1)


def sort_part(order: tuple[Path, bytes], folder: Path) -> None:
    """Write a part's documents again, as one file for each split."""
    with gzip.open(order[0]) as file:
        lines = file.readlines()
    choice = np.frombuffer(zlib.decompress(order[1]), np.uint8)
    for value, split in SPLIT_OF.items():
        with create_part(folder / f"{split}{ENDING}") as written:
            written.write(b"".join(itertools.compress(lines, choice == value)))


def _found_in(parts: Iterable[Part], wanted: list[np.ndarray]) -> np.ndarray:
    """Those of the wanted hashes that the parts hold."""
    if not wanted:
        return np.empty(0, np.uint64)
    ordered = np.unique(np.concatenate(wanted))
    is_found = np.zeros(len(ordered), bool)
    for part in parts:
        hashes = part.read_index()["hash"]
        places = ordered.searchsorted(hashes).clip(max=len(ordered) - 1)
        is_found[places[ordered[places] == hashes]] = True
    return ordered[is_found]


def _largest_kept(indices: Iterable[np.ndarray], most_bytes: float) -> np.uint64 | None:
    """The smallest hashes fill validation, so more text moves nothing from training into it.

    None if all fit.
    """
    kept, total, largest = np.empty(0, INDEX), 0, None
    for index in indices:
        total += int(index["bytes"].sum())
        kept = np.concatenate([kept, index if largest is None else index[index["hash"] <= largest]])
        if total > most_bytes:
            kept = kept[np.unique(kept["hash"], return_index=True)[1]]
            if (fitting := max(1, int((kept["bytes"].cumsum() <= most_bytes).sum()))) < len(kept):
                kept = kept[:fitting]
                largest = kept["hash"][-1]
    return None if total <= most_bytes else kept["hash"][-1]


def _repeats(parts: Sequence[Part], scratch: Path) -> np.ndarray:
    """Whether each document repeats an earlier one. Hashes are sorted on disk, in buckets."""
    total = (
        sum(part.stem.with_suffix(INDEX_ENDING).stat().st_size for part in parts) // INDEX.itemsize
    )
    buckets, start = total // _SORTED_AT_ONCE + 1, 0
    for batch in batches_by_size(
        (part.read_index()["hash"] for part in parts), len, _SORTED_AT_ONCE
    ):
        placed = np.empty(sum(map(len, batch)), _PLACED)
        placed["hash"], placed["position"] = np.concatenate(batch), start + np.arange(len(placed))
        start += len(placed)
        bucket = (placed["hash"] >> 32) % buckets
        order = bucket.argsort(kind="stable")
        ends = bucket[order].searchsorted(np.arange(1, buckets, dtype=bucket.dtype))
        for number, rows in enumerate(np.split(placed[order], ends)):
            with (scratch / str(number)).open("ab") as file:
                file.write(rows.tobytes())
    repeats = np.memmap(scratch / "repeats", bool, "w+", shape=total)
    for number in range(buckets):
        placed = np.fromfile(scratch / str(number), _PLACED)
        later = placed[placed["hash"].argsort(kind="stable")]
        repeats[later["position"][1:][later["hash"][1:] == later["hash"][:-1]]] = True
    return repeats
