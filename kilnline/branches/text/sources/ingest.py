"""From any source to a stored corpus with a training and a validation split."""

import platform
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.text.data.corpus import CORPUS, ENDING, SPLITS, CorpusFile
from kilnline.branches.text.data.settings import DataSettings, WeightedSource
from kilnline.branches.text.sources import standard_library
from kilnline.branches.text.sources.documents import Extent
from kilnline.branches.text.sources.listing import piece_bytes, pieces, source_files, split_of
from kilnline.branches.text.sources.overlap import find_repeats, keep_only
from kilnline.branches.text.sources.reading import (
    MOST_LISTED,
    USUAL_SEPARATOR,
    HubPiece,
    Piece,
    store_piece,
)
from kilnline.branches.text.sources.selection import SPLIT_OF, Part, choose, sort_part, sorting_job
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import write_manifest
from kilnline.core.hashes import file_hashes
from kilnline.core.hub import count_files, pin
from kilnline.core.locations import HubDataset, hub_dataset, local_path
from kilnline.core.splits import MOST_UNREAD
from kilnline.shards.cache import Job, Shard, Shards, link_or_copy

_LIGHT_MEGABYTES = 8
_SHORTEST_CUT = 128  # characters
_PIECES_FOR_VALIDATION = 40
_ONE_IN = (20, 11, 7, 3, 2)  # documents is held out: the first of these that leaves no side empty
# What reading depends on. A change to another key finds its shards done.
_READING_KEYS = (
    "document",
    "field",
    "hub_config",
    "encoding",
    "separator",
    "max_characters",
    "skip_corrupt",
    "chat",
    "prompt_field",
    "response_field",
)
_NOTES = {
    "conversation": "conversations, of which only the responses are trained on",
    "blank": "blank documents dropped",
    "null": "rows with a null text dropped",
    "corrupt": "corrupt documents skipped",
    "leaked": "validation documents dropped, since they repeat training text",
    "repetitive": "validation documents kept for want of others, though they repeat training text",
    "surplus": "validation documents left out, beyond validation_megabytes",
    "duplicate": "documents that repeat an earlier one",
    "separator": f"documents that hold {USUAL_SEPARATOR} as ordinary text",
}


class _Input(NamedTuple):
    source: list[Extent] | HubPiece | None
    key: Any
    megabytes: int


@dataclass
class _Corpus:
    """One source, once it is read."""

    source: str
    settings: DataSettings
    description: str = ""
    is_trained: bool = True  # not so the validation text of a whole mixture
    has_validation: bool = False  # of its own
    parts: list[Part] = field(default_factory=list)
    listed: Counter[str] = field(default_factory=Counter)  # notes, by their wording
    notes: Counter[str] = field(default_factory=Counter)  # by the keys of _NOTES
    skipped: list[str] = field(default_factory=list)


def ingest(
    source: str | Sequence[WeightedSource], settings: DataSettings, shards: Shards, folder: Path
) -> dict[str, int]:
    """Return the number of documents in each split. A mixture's weights play no part here."""
    is_mixture = not isinstance(source, str)
    if isinstance(source, str):
        corpora = [_read_source(source, settings, shards)]
    else:
        corpora = [_read_source(one.path, one.settings(settings), shards) for one in source]
        if settings.validation:
            corpora.append(_read_validation(settings.validation, settings, shards))
    files: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}
    said: dict[str, int] = {}
    for number, corpus in enumerate(corpora):
        others = [part for one in corpora if one is not corpus for part in one.parts]
        own = _write_splits(corpus, others, shards, folder, f"{number}-" * is_mixture)
        said |= _tell(corpus, f"{corpus.source}: " * is_mixture)
        _require_both(corpus, _counts(own))
        for split, listed in own.items():
            files[split] += [
                one | {"source": corpus.source} if is_mixture else one for one in listed
            ]
    counts = _counts(files)
    write_manifest(
        folder,
        CORPUS,
        source=" + ".join(one.source for one in corpora if one.is_trained),
        description=" ".join(one.description for one in corpora),
        params=asdict(settings),
        counts={split: {"documents": count} for split, count in counts.items()},
        blank_documents_dropped=sum(one.notes["blank"] for one in corpora),
        conversations=sum(one.notes["conversation"] for one in corpora),
        repetitive_documents=sum(one.notes["repetitive"] for one in corpora),
        notes=said,
        skipped=[line for one in corpora for line in one.skipped[:MOST_LISTED]],
        files=files,
    )
    return counts


def _read_source(source: str, settings: DataSettings, shards: Shards) -> _Corpus:
    listed = Counter[str]()
    train, val, description = _inputs(source, settings, listed)
    cut, (one_in, *larger_shares) = settings, _ONE_IN
    while True:
        corpus = _Corpus(source, settings, description, has_validation=bool(val), listed=listed)
        corpus.parts = _read(train, "train" if val else "both", cut, shards, corpus, one_in)
        corpus.parts += _read(val, "val", cut, shards, corpus)
        if val or len({part.is_held for part in corpus.parts}) != 1:
            break
        # A few documents may all fall on one side. Pieces of them, or a larger share, will not.
        if cut.max_characters > _SHORTEST_CUT and not corpus.notes["conversation"]:
            size = sum(int(part.read_index()["bytes"].sum()) for part in corpus.parts)
            size = min(size // _PIECES_FOR_VALIDATION, cut.max_characters // 2)
            cut = replace(cut, max_characters=max(_SHORTEST_CUT, size))
        elif larger_shares:
            one_in = larger_shares.pop(0)
        else:
            break
    if cut != settings:
        note = "characters that documents were cut to, so that some are held out"
        listed[note] = cut.max_characters
    return corpus


def _read_validation(location: str, settings: DataSettings, shards: Shards) -> _Corpus:
    corpus = _Corpus(location, settings, f"Scored on {location}.", False, has_validation=True)
    files = source_files(location, "text.data.validation", settings, corpus.listed, [])
    corpus.parts = _read(_file_inputs(files, settings), "val", settings, shards, corpus)
    return corpus


def _counts(files: dict[str, list[dict[str, Any]]]) -> dict[str, int]:
    return {split: sum(one["documents"] for one in files[split]) for split in SPLITS}


def _tell(corpus: _Corpus, prefix: str) -> dict[str, int]:
    """Print what was left out or changed, and return it."""
    notes = corpus.notes
    worded = {_worded(name, corpus.settings): notes[name] for name in _NOTES if notes[name]}
    said = {f"{prefix}{note}": count for note, count in (corpus.listed | Counter(worded)).items()}
    lines = [f"skipped {one}" for one in corpus.skipped[:MOST_LISTED]]
    lines += [f"{note}: {count:,}" for note, count in said.items()]
    if notes["separator"]:
        lines.append(
            f"warning: if that ends a document, set text.data.separator to {USUAL_SEPARATOR}"
        )
    print(*lines, sep="\n", end="\n" * bool(lines), file=sys.stderr)
    return said


def _worded(name: str, settings: DataSettings) -> str:
    if name != "duplicate":
        return _NOTES[name]
    outcome = "dropped" if settings.drop_duplicates else "kept; see text.data.drop_duplicates"
    return f"{_NOTES[name]} ({outcome})"


def _inputs(
    source: str, settings: DataSettings, notes: Counter[str]
) -> tuple[list[_Input], list[_Input], str]:
    """For training and for validation, and a sentence on where they come from."""
    given: list[Extent] = []
    if settings.validation:
        given = source_files(settings.validation, "text.data.validation", settings, notes, [])
    val = _file_inputs(given, settings)
    if dataset := hub_dataset(source):
        dataset = pin(dataset)
        train = _hub_inputs(dataset, "train", "text.source", settings)
        if not val and settings.hub_validation_split:
            key = "text.data.hub_validation_split"
            val = _hub_inputs(dataset, settings.hub_validation_split, key, settings)
        return train, val, f"The Hub data set {dataset.name} at commit {dataset.revision}."
    if local_path(source) is None:
        return [_Input(None, platform.python_version(), 2)], val, standard_library.DESCRIPTION
    by_split: dict[str, list[Extent]] = {"train": [], "val": [], "test": []}
    for extent in source_files(source, "text.source", settings, notes, given):
        by_split[split_of(extent, source) if settings.split_names else "train"].append(extent)
    if not by_split["train"]:
        raise KilnlineError(
            f"text.source: every file in {source} is named as validation or test data. To train on "
            "them all the same, set text.data.split_names to false."
        )
    if unused := by_split["test"] + by_split["val"] * bool(val):
        notes[f"files named as held-out data and not read (such as {unused[0].name})"] = len(unused)
    if by_split["val"] and not val:
        notes[f"files named as validation data (such as {by_split['val'][0].name})"] = len(
            by_split["val"]
        )
        val = _file_inputs(by_split["val"], settings)
    return _file_inputs(by_split["train"], settings), val, f"Documents read from {source}."


def _file_inputs(files: list[Extent], settings: DataSettings) -> list[_Input]:
    paths = [extent.path for extent in files]
    hashes = dict(zip(paths, file_hashes(paths), strict=True))
    return [
        _Input(
            piece, [[hashes[one.path], *one[1:]] for one in piece], -(-piece_bytes(piece) // 10**6)
        )
        for piece in pieces(files, settings)
    ]


def _hub_inputs(dataset: HubDataset, split: str, key: str, settings: DataSettings) -> list[_Input]:
    count = count_files(dataset, split, settings.hub_config, ("text.data.hub_config", key))
    found = (HubPiece(dataset, split, shard) for shard in range(count))
    return [_Input(piece, piece, 1) for piece in found]


def _read(
    inputs: Sequence[_Input],
    role: str,
    settings: DataSettings,
    shards: Shards,
    corpus: _Corpus,
    one_in: int = _ONE_IN[0],
) -> list[Part]:
    left = None if role == "val" else settings.max_documents
    is_alone = len(inputs) == 1 and not (
        isinstance(inputs[0].source, list) and inputs[0].source[1:]
    )
    good, bad, suspect = 0, 0, None

    def stored(some: Sequence[_Input], limit: int | None) -> Any:
        how = [[getattr(settings, key) for key in _READING_KEYS], role, one_in, limit]
        jobs = [
            Job(
                Piece(one.source, settings, role, one_in, limit, is_alone),
                [one.key, how],
                one.megabytes,
            )
            for one in some
        ]
        is_hub = any(isinstance(one.source, HubPiece) for one in some)
        light = not is_hub and sum(one.megabytes for one in some) <= _LIGHT_MEGABYTES
        label = "read validation" if role == "val" else "read"
        return shards.map(store_piece, jobs, label, "file" if is_hub else "MB", light=light)

    parts: list[Part] = []
    with closing(stored(inputs, left)) as results:
        for one, shard in zip(inputs, results, strict=False):
            if left is not None:
                if shard.result["read"] > left:
                    (shard,) = stored([one], left)
                left -= shard.result["read"]
            corpus.notes.update(shard.result["notes"])
            good, bad = good + shard.result["read"], bad + shard.result["notes"].get("corrupt", 0)
            suspect = suspect or shard.result["suspect"]
            corpus.skipped += shard.result["skipped"]
            parts += _parts_of(shard, role)
            if left == 0:
                break
    # Where most of a file is corrupt a setting is wrong, and skipping would leave another corpus.
    if suspect and bad > MOST_UNREAD * (good + bad):
        raise KilnlineError(f"{suspect} {bad:,} of {good + bad:,} documents are too many to skip.")
    return parts


def _parts_of(shard: Shard, role: str) -> Iterator[Part]:
    for name in shard.result["parts"]:
        yield Part(
            shard.folder / name, shard.hashes[name + ENDING], name.startswith("held"), role != "val"
        )


def _write_splits(
    corpus: _Corpus, others: Sequence[Part], shards: Shards, folder: Path, prefix: str
) -> dict[str, list[dict[str, Any]]]:
    """Most parts go whole to training, and are only linked. Validation is gathered in one file."""
    plans, jobs = [], []
    choices = choose(corpus.parts, others, corpus.settings, corpus.notes) if corpus.parts else ()
    for part, choice in zip(corpus.parts, choices, strict=True):
        sizes = part.read_index()["bytes"]
        shares = {
            split: {"documents": int(chosen.sum()), "bytes": int(sizes[chosen].sum())}
            for value, split in SPLIT_OF.items()
            if (chosen := choice == value).any()
        }
        is_mixed = bool(np.ptp(choice))
        plans.append((part, shares, is_mixed))
        jobs += [sorting_job(part, choice)] if is_mixed else []
    rewritten = sum(part.file.stat().st_size for part, _, is_mixed in plans if is_mixed)
    light = rewritten <= _LIGHT_MEGABYTES * 10**6
    sorted_parts = iter(list(shards.map(sort_part, jobs, "sort", "shard", light=light)))
    train: list[dict[str, Any]] = []
    val = Counter[str]()
    with (folder / f"{prefix}val{ENDING}").open(
        "wb"
    ) as gathered:  # gzip files can simply be joined
        for part, shares, is_mixed in plans:
            own = next(sorted_parts).folder if is_mixed else None
            for split, share in shares.items():
                file = own / f"{split}{ENDING}" if own else part.file
                if split == "train":
                    train.append({"name": f"{prefix}train-{len(train):05d}{ENDING}", **share})
                    link_or_copy(file, folder / train[-1]["name"])
                else:
                    val.update(share)
                    gathered.write(file.read_bytes())
    held = CorpusFile(folder / f"{prefix}val{ENDING}", val["documents"], val["bytes"])
    held = _without_repeats(held, corpus, others) if held.documents else held
    listed = {"name": held.path.name, "documents": held.documents, "bytes": held.size}
    return {"train": train, "val": [listed] if held.documents else []}


def _without_repeats(held: CorpusFile, corpus: _Corpus, others: Sequence[Part]) -> CorpusFile:
    is_repeat = find_repeats(held, [*corpus.parts, *others])
    if is_repeat.all() and not corpus.has_validation:
        # The source repeats itself throughout, so no split of it is better. The scores say so.
        corpus.notes["repetitive"] += held.documents
        return held
    corpus.notes["leaked"] += int(is_repeat.sum())
    return keep_only(held, ~is_repeat)


def _require_both(corpus: _Corpus, counts: dict[str, int]) -> None:
    if counts["val"] and (counts["train"] or not corpus.is_trained):
        return
    fix, notes = "Give more text.", corpus.notes
    if (counts["train"] or not corpus.is_trained) and notes["leaked"]:
        fix = "All validation documents repeat training text. Give text that the source lacks."
    elif notes["null"] or notes["blank"]:
        fix = "Give more text, or set text.data.field to the one that holds it."
    elif counts["train"] and not corpus.has_validation:
        fix = "Give more text, or name another file in text.data.validation."
    raise KilnlineError(
        f"text.source: {corpus.source} gave {counts['train']} training and {counts['val']} "
        f"validation documents. {fix}"
    )
