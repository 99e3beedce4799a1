"""Which documents go to training, to validation or nowhere, judged by their hashes alone."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources import notes as noted
from kilnline.branches.text.sources.parts import INDEX, Part
from kilnline.core.processes import batches_by_size

DROPPED, TRAIN, VAL = range(3)
_SORTED_AT_ONCE = 2**20  # hashes
_PLACED = np.dtype([("hash", "<u8"), ("position", "<i8")])  # a document's, in the whole corpus


def choose(
    parts: Sequence[Part], others: Sequence[Part], settings: DataSettings, notes: Counter[str]
) -> Iterator[np.ndarray]:
    """Yield for each part an array with DROPPED, TRAIN or VAL for each of its documents.

    `others` are the parts of a mixture's other corpora, which validation must not repeat either.
    """
    if not parts:
        return
    leaked = _leaked_hashes(parts, others)
    indices = (part.read_index() for part in parts if part.is_held)
    candidates = (index[~np.isin(index["hash"], leaked)] for index in indices)
    largest = _largest_kept(candidates, settings.validation_megabytes * 1e6)
    duplicates = noted.DUPLICATES_DROPPED if settings.drop_duplicates else noted.DUPLICATES_KEPT
    for part, is_repeat in zip(parts, _repeats(parts), strict=True):
        hashes = part.read_index()["hash"]
        choice = np.full(len(hashes), TRAIN if part.is_trainable else DROPPED, np.uint8)
        if part.is_held:
            is_leaked = np.isin(hashes, leaked)
            is_validation = ~is_leaked
            if largest is not None:
                is_validation &= hashes <= largest
            choice[is_validation] = VAL
            notes[noted.LEAKED] += int(is_leaked.sum())
            notes[noted.SURPLUS] += int(((choice == DROPPED) & ~is_leaked).sum())
        is_repeat &= choice != DROPPED
        notes[duplicates] += int(is_repeat.sum())
        if settings.drop_duplicates:
            choice[is_repeat] = DROPPED
        elif largest is not None:  # or one much repeated text could undo the cap
            choice[is_repeat & (choice == VAL)] = DROPPED
        yield choice


def _leaked_hashes(parts: Sequence[Part], others: Sequence[Part]) -> np.ndarray:
    """Return the hashes of the candidates for validation that are also trained on.

    Within one corpus, a split by hash keeps equal documents together. So only validation text that
    was given, or another corpus of a mixture, can leak.
    """
    given = [part for part in parts if not part.is_trainable]
    trainable = [part for part in (*parts, *others) if part.is_trainable]
    held = [part for part in parts if part.is_held]
    trained_elsewhere = [part for part in others if not part.is_held]
    return np.union1d(_shared_hashes(given, trainable), _shared_hashes(held, trained_elsewhere))


def _shared_hashes(few: Sequence[Part], many: Sequence[Part]) -> np.ndarray:
    """Return the hashes that both hold. Only those of `few` are in memory all at once."""
    if not few or not many:
        return np.empty(0, np.uint64)
    wanted = np.unique(np.concatenate([part.read_index()["hash"] for part in few]))
    is_found = np.zeros(len(wanted), bool)
    for part in many:
        hashes = part.read_index()["hash"]
        places = wanted.searchsorted(hashes).clip(max=len(wanted) - 1)
        is_found[places[wanted[places] == hashes]] = True
    return wanted[is_found]


def _largest_kept(indices: Iterable[np.ndarray], most_bytes: float) -> np.uint64 | None:
    """Return the largest hash that fits into validation, or None if all documents do.

    The smallest hashes fill validation, so that more text moves nothing from training into it.
    """
    kept = np.empty(0, INDEX)
    total = 0
    largest = None
    for index in indices:
        total += int(index["bytes"].sum())
        if largest is not None:
            index = index[index["hash"] <= largest]
        kept = np.concatenate([kept, index])
        if total <= most_bytes:
            continue
        _, firsts = np.unique(kept["hash"], return_index=True)
        kept = kept[firsts]  # sorted by hash, and without repeats
        fitting = max(1, int((kept["bytes"].cumsum() <= most_bytes).sum()))
        if fitting < len(kept):
            kept = kept[:fitting]
            largest = kept["hash"][-1]
    return None if total <= most_bytes else kept["hash"][-1]


def _repeats(parts: Sequence[Part]) -> Iterator[np.ndarray]:
    """Yield for each part whether each of its documents repeats an earlier one of the corpus.

    A corpus's hashes may not fit in memory, so they are sorted on disk, a bucket at a time.
    """
    counts = [part.count_documents() for part in parts]
    shards_folder = parts[0].stem.parents[1]
    # The next run removes a folder with such a name, should this one be killed.
    with tempfile.TemporaryDirectory(dir=shards_folder, prefix=".", suffix=".partial") as name:
        scratch = Path(name)
        buckets = [scratch / str(number) for number in range(sum(counts) // _SORTED_AT_ONCE + 1)]
        _fill_buckets(parts, buckets)
        is_repeat = np.memmap(scratch / "repeats", bool, "w+", shape=sum(counts))
        for bucket in buckets:
            placed = np.fromfile(bucket, _PLACED)
            placed = placed[placed["hash"].argsort(kind="stable")]
            follows_its_equal = placed["hash"][1:] == placed["hash"][:-1]
            is_repeat[placed["position"][1:][follows_its_equal]] = True
        start = 0
        for count in counts:
            yield np.array(is_repeat[start : start + count])
            start += count


def _fill_buckets(parts: Sequence[Part], buckets: Sequence[Path]) -> None:
    """Append each document's hash and position to a file. Equal hashes meet in one, in order."""
    start = 0
    hashes = (part.read_index()["hash"] for part in parts)
    for batch in batches_by_size(hashes, len, _SORTED_AT_ONCE):
        placed = np.empty(sum(map(len, batch)), _PLACED)
        placed["hash"] = np.concatenate(batch)
        placed["position"] = start + np.arange(len(placed))
        start += len(placed)
        numbers = (placed["hash"] >> 32) % len(buckets)
        order = numbers.argsort(kind="stable")
        ends = numbers[order].searchsorted(np.arange(1, len(buckets), dtype=numbers.dtype))
        for bucket, rows in zip(buckets, np.split(placed[order], ends), strict=True):
            with bucket.open("ab") as file:
                file.write(rows.tobytes())
