"""The shards of each source, and what a worker does with one."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kilnline.branches.physics.data.scene import HELD_OUT
from kilnline.branches.physics.data.settings import DataSettings
from kilnline.branches.physics.data.store import SPLITS, PackedScene, pack_scene
from kilnline.branches.physics.simulation.recipes import RECIPES
from kilnline.branches.physics.simulation.simulator import RANDOM, TANGLED, Order, simulate
from kilnline.branches.physics.sources.files import (
    Raw,
    is_archive,
    read_file,
    read_hub_archive,
    require_little_unread,
    scene_files,
)
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import read_json
from kilnline.core.hashes import file_hashes
from kilnline.core.locations import HubDataset
from kilnline.core.splits import named_split
from kilnline.core.text_files import naming_damage, open_unpacked
from kilnline.shards.cache import Job, Shard, stable_batches

LEFT_OUT = "scenes beyond train_per_type and val_per_type were left out"
_STOPPED = "archives had enough scenes before their end; verify_archives would read on"
_SCENES_IN_A_SHARD = 32  # where they are simulated, or in loose files
_TYPE = re.compile(rb'"scenario_type"\s*:\s*"([^"]*)"')
_SCENES_FILE = "scenes"
_ENTRIES_FILE = "entries.json"


class Fault(NamedTuple):
    """A scene, or the rest of a file, that could not be read."""

    place: str  # this alone is kept in the data set, so that rewording an error changes no result
    message: str


class LocalFile(NamedTuple):
    path: Path
    place: str


class HubArchive(NamedTuple):
    dataset: HubDataset
    name: str


class SceneBatch(NamedTuple):
    split: str | None  # None: the source has no splits
    items: list[Order] | list[LocalFile] | list[HubArchive]
    frames: int
    limit: int = 0  # for an archive: the most scenes of one type
    verify: bool = False
    scale: float = 1.0


def limit_of(settings: DataSettings, split: str | None) -> int:
    limits = {"train": settings.train_per_type, "val": settings.val_per_type}
    return limits[split] if split else sum(limits.values())


def builtin_jobs(settings: DataSettings) -> Iterator[Job]:
    simulator = metadata.version("pymunk")
    for split in SPLITS:
        names = [name for name in RECIPES if split == "val" or name not in HELD_OUT]
        counts = dict.fromkeys(names, limit_of(settings, split))
        if split == "train":
            counts |= {RANDOM: settings.random_scenes, TANGLED: settings.tangled_scenes}
        for name, count in counts.items():
            for start in range(0, count, _SCENES_IN_A_SHARD):
                numbers = range(count)[start : start + _SCENES_IN_A_SHARD]
                orders = [Order(split, name, at, settings.seed, settings.frames) for at in numbers]
                yield Job(
                    SceneBatch(split, orders, settings.frames), [simulator, orders], len(orders)
                )


def file_jobs(
    root: Path, source: str, settings: DataSettings, notes: Counter[str]
) -> Iterator[Job]:
    """Yield a job for each archive and for each batch of loose files.

    Training files come first, so that validation can be checked against them.
    """
    chosen = _chosen_files(root, source, settings, notes)
    paths = [file.path for _, file in chosen]
    hashes = dict(zip(paths, file_hashes(paths), strict=True))
    runs = itertools.groupby(chosen, lambda entry: (entry[0], is_archive(entry[1].path)))
    for (split, are_archives), run in runs:
        files = (file for _, file in run)
        size = 1 if are_archives else _SCENES_IN_A_SHARD
        for items in stable_batches(files, lambda file: file.place, size):
            batch = SceneBatch(split, items, settings.frames, scale=settings.scale)
            if are_archives:
                limit = limit_of(settings, split)
                batch = batch._replace(limit=limit, verify=settings.verify_archives)
            contents: Any = [[hashes[file.path], file.place] for file in items]
            yield Job(batch, batch._replace(items=contents), len(items))


def _chosen_files(
    root: Path, source: str, settings: DataSettings, notes: Counter[str]
) -> list[tuple[str | None, LocalFile]]:
    """Return the files to read, with their splits. Loose ones are capped before any is parsed."""
    parts = {path: path.relative_to(root).parts for path in scene_files(root)}
    chosen = []
    loose = Counter[tuple[str | None, str]]()
    for path, split in _with_splits(parts, source, notes):
        if not is_archive(path):
            scene_type = _type_in_header(path)
            loose[split, scene_type] += 1
            if loose[split, scene_type] > limit_of(settings, split):
                notes[LEFT_OUT] += 1
                continue
        chosen.append((split, LocalFile(path, str(PurePosixPath(source, *parts[path])))))
    return chosen


def _with_splits(
    files: dict[Path, tuple[str, ...]], source: str, notes: Counter[str]
) -> list[tuple[Path, str | None]]:
    """Give each file the split that its path names, or None if no file is named as validation."""
    named: dict[str | None, list[Path]] = {"train": [], "val": [], "test": [], None: []}
    for path, parts in files.items():
        named[named_split(parts)].append(path)
    if named["test"]:
        notes["files named as test data were not read"] = len(named["test"])
    train = named["train"]
    val = named["val"]
    unnamed = named[None]
    if not train and not unnamed:
        raise KilnlineError(
            f"physics.source: every file in {source} is named as validation or test data. To train "
            "on some of them, move those to a folder train/ in it."
        )
    if not val:
        return [(path, None) for path in sorted(train + unnamed)]
    if train and unnamed:
        require_little_unread(unnamed, train + val, Wording("Move them into train/ or val/"))
        for path in unnamed:
            notes[f"files outside train/ and val/ were not read: {files[path][0]}"] += 1
    return [*((path, "train") for path in train or unnamed), *((path, "val") for path in val)]


def hub_jobs(dataset: HubDataset, archives: Iterable[str], settings: DataSettings) -> Iterator[Job]:
    for name in sorted(archives):
        split = name.partition("/")[0]
        items = [HubArchive(dataset, name)]
        limit = limit_of(settings, split)
        batch = SceneBatch(split, items, settings.frames, limit, scale=settings.scale)
        yield Job(batch, batch, 1)


def store_batch(batch: SceneBatch, folder: Path) -> Counter[str]:
    """Write a shard: the packed scenes in one file, and an entry for each. Return the notes.

    An entry's `counted_as` is the type whose cap it counts towards, or None if it has no cap.
    """
    entries = []
    notes = Counter[str]()
    with (folder / _SCENES_FILE).open("wb") as file:
        for item in batch.items:
            for counted_as, result in _results(item, batch, notes):
                entry: dict[str, Any] = {"counted_as": counted_as}
                if isinstance(result, Fault):
                    entry["fault"] = result
                else:
                    file.write(result.content)
                    entry["scene"] = [result.type, result.motion_id, len(result.content)]
                entries.append(entry)
    (folder / _ENTRIES_FILE).write_text(json.dumps(entries))
    return notes


def stored_scenes(shard: Shard) -> Iterator[tuple[str | None, PackedScene | Fault]]:
    """Read back what `store_batch` wrote, each result with the type that it counts as."""
    with (shard.folder / _SCENES_FILE).open("rb") as file:
        for entry in read_json(shard.folder / _ENTRIES_FILE):
            if "fault" in entry:
                yield entry["counted_as"], Fault(*entry["fault"])
            else:
                scene_type, motion_id, size = entry["scene"]
                content = file.read(size)
                yield entry["counted_as"], PackedScene(scene_type, motion_id, content)


def _results(
    item: Order | LocalFile | HubArchive, batch: SceneBatch, notes: Counter[str]
) -> Iterator[tuple[str | None, PackedScene | Fault]]:
    if isinstance(item, Order):
        yield None, pack_scene(simulate(item))
    elif isinstance(item, HubArchive):  # a network fault is never skipped as a corrupt scene
        for raw in itertools.islice(read_hub_archive(*item), batch.limit):
            yield None, _parsed(raw, batch, notes)
    else:
        try:
            yield from _file_results(item, batch, notes)
        except KilnlineError as error:
            yield None, Fault(item.place, str(error))


def _file_results(
    file: LocalFile, batch: SceneBatch, notes: Counter[str]
) -> Iterator[tuple[str, PackedScene | Fault]]:
    taken = Counter[str]()
    for raw in read_file(*file):
        scene_type = _type_in(raw.content)
        taken[scene_type] += 1
        if not batch.limit or taken[scene_type] <= batch.limit:
            yield scene_type, _parsed(raw, batch, notes)
        elif len(taken) == 1 and not batch.verify and _is_named_for(file.path, scene_type):
            notes[_STOPPED] += 1
            return
        else:
            notes[LEFT_OUT] += 1


def _parsed(raw: Raw, batch: SceneBatch, notes: Counter[str]) -> PackedScene | Fault:
    try:
        scene = raw.parse(notes=notes)
    except KilnlineError as error:
        return Fault(raw.place, str(error))
    frames = len(scene.states)
    if frames < batch.frames:
        message = Wording(
            f"{raw.place}, line {frames + 2}: the scene ends after {frames} of {batch.frames} "
            "frames. If it is meant to, lower physics.data.frames."
        )
        return Fault(raw.place, message)
    return pack_scene(scene.scaled(batch.scale))


def _is_named_for(archive: Path, scene_type: str) -> bool:
    """Whether the archive or its folder has the type's name. Any other may hold several types."""
    pattern = rf"{re.escape(scene_type)}([-_. ]*\d+)*(\.tar(\.\w+)?|\.tgz)?"
    names = (archive.name, archive.parent.name)
    return any(re.fullmatch(pattern, name, re.IGNORECASE) for name in names)


def _type_in(content: bytes) -> str:
    """Find a scene's type without parsing it. Dropping zero bytes finds it in UTF-16 too."""
    named = _TYPE.search(content) or _TYPE.search(content.replace(b"\0", b""))
    return named[1].decode(errors="replace") if named else ""


def _type_in_header(path: Path) -> str:
    with suppress(KilnlineError), naming_damage(path), open_unpacked(path) as stream:
        start = stream.read(2**16)
        return _type_in(start) or _type_in(start + stream.read(2**24))
    return ""  # reading it says what is wrong
