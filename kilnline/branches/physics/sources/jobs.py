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
    ARCHIVE_ENDINGS,
    Raw,
    read_file,
    read_hub_archive,
    require_little_unread,
    scene_files,
)
from kilnline.core.errors import KilnlineError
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
_SCENES_FILE, _ENTRIES_FILE = "scenes", "entries.json"


class Fault(NamedTuple):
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
    """Training files come first, so that validation can be checked against them."""
    files = {path: path.relative_to(root).parts for path in scene_files(root)}
    chosen, loose = [], Counter[tuple[str | None, str]]()
    for path, split in _with_splits(files, source, notes):
        is_archive = _is_archive(path)
        if not is_archive:  # counted before parsing, which is what takes the time
            loose[key := (split, _type_in_header(path))] += 1
            if loose[key] > limit_of(settings, split):
                notes[LEFT_OUT] += 1
                continue
        chosen.append(
            (split, is_archive, LocalFile(path, str(PurePosixPath(source, *files[path]))))
        )
    paths = [file.path for *_, file in chosen]
    hashes = dict(zip(paths, file_hashes(paths), strict=True))
    for (split, is_archive), group in itertools.groupby(chosen, lambda one: one[:2]):
        own = (file for *_, file in group)
        for items in stable_batches(
            own, lambda one: one.place, 1 if is_archive else _SCENES_IN_A_SHARD
        ):
            batch = SceneBatch(split, items, settings.frames, scale=settings.scale)
            if is_archive:
                batch = batch._replace(
                    limit=limit_of(settings, split), verify=settings.verify_archives
                )
            key_of_files = [[hashes[one.path], one.place] for one in items]
            yield Job(batch, batch._replace(items=key_of_files), len(items))  # type: ignore[arg-type]


def _with_splits(
    files: dict[Path, tuple[str, ...]], source: str, notes: Counter[str]
) -> list[tuple[Path, str | None]]:
    named: dict[str | None, list[Path]] = {"train": [], "val": [], "test": [], None: []}
    for path, parts in files.items():
        named[named_split(parts)].append(path)
    if named["test"]:
        notes["files named as test data were not read"] = len(named["test"])
    train, val, unnamed = named["train"], named["val"], named[None]
    if not train and not unnamed:
        raise KilnlineError(
            f"physics.source: every file in {source} is named as validation or test data. To train "
            "on some of them, move those to a folder train/ in it."
        )
    if not val:
        return [(path, None) for path in sorted(train + unnamed)]
    if train and unnamed:
        require_little_unread(unnamed, train + val, "Move them into train/ or val/")
        for path in unnamed:
            notes[f"files outside train/ and val/ were not read: {files[path][0]}"] += 1
    return [*((path, "train") for path in train or unnamed), *((path, "val") for path in val)]


def hub_jobs(dataset: HubDataset, archives: Iterable[str], settings: DataSettings) -> Iterator[Job]:
    for name in sorted(archives):
        split = name.partition("/")[0]
        items, limit = [HubArchive(dataset, name)], limit_of(settings, split)
        batch = SceneBatch(split, items, settings.frames, limit, scale=settings.scale)
        yield Job(batch, batch, 1)


def store_batch(batch: SceneBatch, folder: Path) -> Counter[str]:
    """Pack the scenes into one file. Each entry has the type that a cap counts it under."""
    entries, notes = list[Any](), Counter[str]()
    with (folder / _SCENES_FILE).open("wb") as file:
        for item in batch.items:
            for counted_as, result in _results(item, batch, notes):
                if isinstance(result, Fault):
                    entries.append([counted_as, result.message])
                else:
                    entries.append(
                        [counted_as, result.type, result.motion_id, file.write(result.content)]
                    )
    (folder / _ENTRIES_FILE).write_text(json.dumps(entries))
    return notes


def stored_scenes(shard: Shard) -> Iterator[tuple[str | None, PackedScene | Fault]]:
    with (shard.folder / _SCENES_FILE).open("rb") as file:
        for counted_as, *rest in read_json(shard.folder / _ENTRIES_FILE):
            is_fault = len(rest) == 1
            yield (
                counted_as,
                Fault(*rest) if is_fault else PackedScene(rest[0], rest[1], file.read(rest[2])),
            )


def _results(
    item: Order | LocalFile | HubArchive, batch: SceneBatch, notes: Counter[str]
) -> Iterator[tuple[str | None, PackedScene | Fault]]:
    if isinstance(item, Order):
        yield None, pack_scene(simulate(item))
    elif isinstance(item, HubArchive):  # a network fault is never skipped as a corrupt scene
        for raw in itertools.islice(read_hub_archive(*item), batch.limit):
            yield None, _parsed(raw, batch.frames, batch.scale)
    else:
        taken = Counter[str]()
        try:
            for raw in read_file(*item):
                taken[name := _type_in(raw.content)] += 1
                if not batch.limit or taken[name] <= batch.limit:
                    yield name, _parsed(raw, batch.frames, batch.scale)
                elif len(taken) == 1 and not batch.verify and _is_named_for(item.path, name):
                    notes[_STOPPED] += 1
                    return
                else:
                    notes[LEFT_OUT] += 1
        except KilnlineError as error:
            yield None, Fault(str(error))


def _parsed(raw: Raw, frames: int, scale: float) -> PackedScene | Fault:
    try:
        scene = raw.parse()
    except KilnlineError as error:
        return Fault(str(error))
    if len(scene.states) < frames:
        return Fault(
            f"{raw.place}, line {len(scene.states) + 2}: the scene ends after {len(scene.states)} "
            f"of {frames} frames. If it is meant to, lower physics.data.frames."
        )
    return pack_scene(scene.scaled(scale))


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_ENDINGS)


def _is_named_for(archive: Path, scene_type: str) -> bool:
    """Any other archive may hold another type further on."""
    pattern = rf"{re.escape(scene_type)}([-_. ]*\d+)*(\.tar(\.\w+)?|\.tgz)?"
    return any(re.fullmatch(pattern, one.name, re.IGNORECASE) for one in (archive, archive.parent))


def _type_in(content: bytes) -> str:
    named = _TYPE.search(content) or _TYPE.search(content.replace(b"\0", b""))
    return named[1].decode(errors="replace") if named else ""


def _type_in_header(path: Path) -> str:
    with suppress(KilnlineError), naming_damage(path), open_unpacked(path) as stream:
        start = stream.read(2**16)
        return _type_in(start) or _type_in(start + stream.read(2**24))
    return ""  # reading it says what is wrong
