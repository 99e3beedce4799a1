"""What a source gives to read for training and for validation: on disk, on the Hub or built in."""

import math
import platform
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kilnline.branches.text.data.settings import DataSettings
from kilnline.branches.text.sources import standard_library
from kilnline.branches.text.sources.documents import KINDS, Extent
from kilnline.branches.text.sources.listing import readable_files, source_files
from kilnline.branches.text.sources.pieces import piece_bytes, pieces
from kilnline.branches.text.sources.remote import CONFIG_KEY, hub_splits
from kilnline.core.errors import KilnlineError
from kilnline.core.hashes import file_hashes
from kilnline.core.hub import pin
from kilnline.core.hub_datasets import count_shards, find_split, paths_in_no_split, read_layout
from kilnline.core.locations import HubDataset, hub_dataset, local_path
from kilnline.core.splits import named_split
from kilnline.core.text_files import file_kind

_BUILTIN_MEGABYTES = 2
_HUB_SHARD_MEGABYTES = 100  # a guess, for the progress bar


class HubRows(NamedTuple):
    """A shard of a Hub data set that only `datasets` can read."""

    dataset: HubDataset
    split: str
    shard: int
    options: dict[str, Any]  # for `datasets.load_dataset`


class Input(NamedTuple):
    """What one shard reads."""

    source: list[Extent] | HubRows | None  # None: the builtin corpus
    key: Any  # JSON values that stand for its content
    megabytes: int


class Inputs(NamedTuple):
    train: list[Input]
    val: list[Input]  # empty if some of `train` is to be held out
    description: str  # a sentence on where they come from


def find_inputs(source: str, settings: DataSettings, notes: Counter[str]) -> Inputs:
    given = validation_files(settings, notes)
    dataset = hub_dataset(source)
    if dataset:
        inputs = _hub_inputs(pin(dataset), settings, notes)
    elif local_path(source):
        inputs = _local_inputs(source, settings, notes, given)
    else:
        builtin = Input(None, platform.python_version(), _BUILTIN_MEGABYTES)
        inputs = Inputs([builtin], [], standard_library.DESCRIPTION)
    return inputs._replace(val=file_inputs(given, settings)) if given else inputs


def validation_files(settings: DataSettings, notes: Counter[str]) -> list[Extent]:
    if not settings.validation:
        return []
    return source_files(settings.validation, "text.data.validation", settings, notes, [])


def file_inputs(files: list[Extent], settings: DataSettings) -> list[Input]:
    """A file on disk is known by its hash, and one on the Hub by its URL, which has the commit."""
    on_disk = [extent.path for extent in files if isinstance(extent.path, Path)]
    hashes = dict(zip(on_disk, file_hashes(on_disk), strict=True))

    def key_of(extent: Extent) -> list[Any]:
        content = hashes[extent.path] if isinstance(extent.path, Path) else extent.path.url
        return [content, extent.name, extent.start, extent.end]

    return [
        Input(piece, [key_of(extent) for extent in piece], math.ceil(piece_bytes(piece) / 1e6))
        for piece in pieces(files, settings)
    ]


def _local_inputs(
    source: str, settings: DataSettings, notes: Counter[str], given: list[Extent]
) -> Inputs:
    """`given` are the files of text.data.validation, which replace any that are named as such."""
    by_split: dict[str, list[Extent]] = {"train": [], "val": [], "test": []}
    for extent in source_files(source, "text.source", settings, notes, given):
        parts = PurePosixPath(extent.name).relative_to(source).parts
        split = named_split(parts) if settings.split_names else None
        by_split[split or "train"].append(extent)
    if not by_split["train"]:
        raise KilnlineError(
            f"text.source: every file in {source} is named as validation or test data. To train on "
            "them all the same, set text.data.split_names to false."
        )
    val = [] if given else by_split["val"]
    unused = by_split["test"] + by_split["val"] if given else by_split["test"]
    if unused:
        notes[f"files named as held-out data and not read (such as {unused[0].name})"] = len(unused)
    if val:
        notes[f"files named as validation data (such as {val[0].name})"] = len(val)
    train = file_inputs(by_split["train"], settings)
    return Inputs(train, file_inputs(val, settings), f"Documents read from {source}.")


def _hub_inputs(dataset: HubDataset, settings: DataSettings, notes: Counter[str]) -> Inputs:
    splits = hub_splits(dataset, settings)
    train, *val = (
        _split_inputs(dataset, split, key, settings, notes) for key, split in splits.items()
    )
    layout = read_layout(dataset, settings.hub_config, CONFIG_KEY)
    stray = [path for path in paths_in_no_split(dataset, layout) if file_kind(Path(path)) in KINDS]
    if stray:
        notes[f"files that the Hub puts in no split, not read (such as {stray[0]})"] = len(stray)
    unused = [split for split in layout.patterns if split not in splits.values()]
    if unused:
        notes[f"splits that are not read (such as {unused[0]})"] = len(unused)
    if val and not settings.hub_validation_split:
        notes["splits named as validation data"] = 1
    description = f"The Hub data set {dataset.name} at commit {dataset.revision}."
    return Inputs(train, val[0] if val else [], description)


def _split_inputs(
    dataset: HubDataset, name: str, key: str, settings: DataSettings, notes: Counter[str]
) -> list[Input]:
    """`key` is the param that chose the split."""
    split = find_split(dataset, name, settings.hub_config, (CONFIG_KEY, key))
    if split.is_plain_files:
        found = {path: Extent(file, file.place) for path, file in split.files().items()}
        files = readable_files(found, f"{key}: hf://{dataset.name}", settings, notes)
        return file_inputs(files, settings)
    options = {"name": settings.hub_config}
    if all(".txt" in url[-8:] for url in split.urls) and "sample_by" not in split.options:
        # Otherwise each line would be a document.
        options["sample_by"] = "document" if settings.document == "file" else settings.document
    count = count_shards(dataset, name, **options)
    shards = [HubRows(dataset, name, shard, options) for shard in range(count)]
    return [Input(shard, shard, _HUB_SHARD_MEGABYTES) for shard in shards]
