"""The scene store: for each split, compressed columnar records and an index that orders them."""

import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.data.scene import JOINT, SHAPE, Scene
from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.formats import MANIFEST_FILE, Format

SCENES = Format("kilnline-scenes", 1)
SPLITS = ("train", "val")
# Gravity and timestep, then the numbers of name bytes, bodies, statics, joints and frames.
_HEAD = struct.Struct("<3d5I")
_INDEX_ENTRY_BYTES = 16  # a record's offset and size


class PackedScene(NamedTuple):
    type: str
    motion_id: str
    content: bytes


def pack_scene(scene: Scene) -> PackedScene:
    name = scene.type.encode()
    sizes = map(len, (name, scene.bodies, scene.statics, scene.joints, scene.states))
    # Each quantity of each body is a float32 column over time. Differencing the bits and grouping
    # the bytes by significance loses nothing, and leaves long runs for zlib.
    columns = np.ascontiguousarray(scene.states.T, "<f4").view("<u4")
    changes = np.diff(columns, prepend=np.uint32(0)).view(np.uint8).reshape(-1, 4).T
    tables = (table.tobytes() for table in (scene.bodies, scene.statics, scene.joints, changes))
    content = b"".join([_HEAD.pack(*scene.gravity, scene.timestep, *sizes), name, *tables])
    return PackedScene(scene.type, scene.motion_id(), zlib.compress(content, 1))


def unpack_scene(content: bytes) -> Scene:
    raw = zlib.decompress(content)
    gx, gy, timestep, name_size, bodies, statics, joints, frames = _HEAD.unpack_from(raw)
    offset = _HEAD.size + name_size
    name = raw[_HEAD.size : offset].decode()
    tables = []
    for dtype, count in ((SHAPE, bodies), (SHAPE, statics), (JOINT, joints)):
        tables.append(np.frombuffer(raw, dtype, count, offset))
        offset += dtype.itemsize * count
    changes = np.frombuffer(raw, np.uint8, offset=offset).reshape(4, -1).T.copy().view("<u4")
    columns = changes.reshape(6, bodies, frames).cumsum(-1, dtype="<u4").view("<f4")
    states = np.ascontiguousarray(columns.T, np.float64)
    return Scene(name, (gx, gy), timestep, tables[0], tables[1], tables[2], states)


class SplitWriter:
    def __init__(self, folder: Path, split: str) -> None:
        self._path = folder / f"{split}.scenes"
        self._path.touch()
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def add(self, record: PackedScene) -> None:
        with self._path.open("ab") as file:
            self._spans[record.type].append((file.tell(), len(record.content)))
            file.write(record.content)

    def counts(self) -> dict[str, int]:
        return {name: len(spans) for name, spans in sorted(self._spans.items())}

    def write_index(self, seed: int) -> None:
        """Spread each type evenly over the order, so that any stretch is a fair sample."""
        rng = np.random.default_rng(seed)
        spans = [np.empty((0, 2), "<i8")]
        places = [np.empty(0)]
        for name, count in self.counts().items():
            spans.append(np.array(self._spans[name], "<i8"))
            places.append((rng.permutation(count) + rng.random()) / count)
        order = np.concatenate(places).argsort(kind="stable")
        self._path.with_suffix(".index").write_bytes(np.concatenate(spans)[order].tobytes())


class SceneStore:
    def __init__(self, folder: Path, split: str) -> None:
        manifest = SCENES.read(folder / MANIFEST_FILE)
        self.counts: dict[str, int] = manifest["counts"][split]
        self._path = folder.absolute() / f"{split}.scenes"

    def __len__(self) -> int:
        return sum(self.counts.values())

    def first(self, most: int | None) -> range:
        """Return the span of the first `most` scenes, or of all. It is a fair sample of types."""
        return range(len(self))[:most]

    def read(self, span: range | None = None) -> Iterator[Scene]:
        span = range(len(self)) if span is None else span
        index = np.fromfile(
            self._path.with_suffix(".index"),
            "<i8",
            count=2 * len(span),
            offset=_INDEX_ENTRY_BYTES * span.start,
        )
        damaged = KilnlineError(f"{self._path} is damaged. {RESTORE}")
        if len(index) != 2 * len(span):
            raise damaged
        with self._path.open("rb") as file:
            for offset, size in index.reshape(-1, 2):
                file.seek(offset)
                try:
                    yield unpack_scene(file.read(size))
                except zlib.error:
                    raise damaged from None
