"""Scenes written out in the public data set's format and packing."""

import gzip
import io
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.physics.data.scene import SEGMENT_RADIUS, STATIC, Scene, segment_ends
from kilnline.branches.physics.data.store import SPLITS, SceneStore
from kilnline.branches.physics.sources.jsonl import scene_lines

_SCENES_IN_A_FOLDER = 1000


def pack_store(dataset: Path, folder: Path) -> dict[str, int]:
    """Write SPLIT/TYPE.tar.gz below `folder`, and return each split's number of scenes."""
    counts: dict[str, int] = {}
    for split in SPLITS:
        store = SceneStore(dataset, split)
        places_by_name = defaultdict(list)
        for at, scene in enumerate(store.read()):
            # `datasets` ends a member's key at a dot, and some disks ignore capitals.
            name = re.sub(r"[^a-z0-9_-]", "_", scene.type.lower()) or "unnamed"
            places_by_name[name].append(at)
        for name, places in places_by_name.items():
            members = _members(store, name, places, first=sum(counts.values()))
            write_archive(folder / split / f"{name}.tar.gz", members)
        counts[split] = len(store)
    return counts


def _members(
    store: SceneStore, name: str, places: list[int], first: int
) -> Iterator[tuple[str, str]]:
    """Yield the path and text of the scenes at these places, which are numbered from `first`."""
    for at in places:
        (scene,) = store.read(range(at, at + 1))
        number = first + at
        path = f"{name}/{number // _SCENES_IN_A_FOLDER:07d}/scene_{number:08d}.jsonl"
        yield path, scene_text(scene)


def write_archive(path: Path, members: Iterable[tuple[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        gzip.GzipFile(path, "wb", compresslevel=6, mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for name, text in members:
            member = tarfile.TarInfo(name)
            content = text.encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def scene_text(scene: Scene) -> str:
    header = {
        "type": "scene_header",
        "description": f"A {scene.type} scene with {len(scene.bodies)} objects.",
        "object_count": len(scene.bodies),
        "gravity": _point(scene.gravity),
        "timestep": scene.timestep,
        "objects": [_body(*pair) for pair in enumerate(scene.bodies)],
        "scenario_type": scene.type,
        "static_geometry": [*map(_static, scene.statics)],
        "constraints": [*map(_joint, scene.joints)],
    }
    present = {key: value for key, value in header.items() if value != []}
    return "".join(scene_lines(json.dumps(present), scene.states, 1))


def _point(pair: Any) -> dict[str, float]:
    return {"x": float(pair[0]), "y": float(pair[1])}


def _body(number: int, shape: np.void) -> dict[str, Any]:
    material = {key: float(shape[key]) for key in ("mass", "friction", "elasticity")}
    body = {"id": number, "position": _point(shape["position"]), "material": material}
    if shape["radius"]:
        return body | {"type": "circle", "radius": float(shape["radius"])}
    width, height = (2 * shape["half"]).tolist()
    return body | {"type": "rectangle", "width": width, "height": height}


def _static(shape: np.void) -> dict[str, Any]:
    surface = {key: float(shape[key]) for key in ("friction", "elasticity")}
    if shape["half"][0]:
        start, end = segment_ends(shape)
        if shape["radius"] != SEGMENT_RADIUS:
            surface["radius"] = float(shape["radius"])
        return {"type": "segment", "p1": _point(start), "p2": _point(end), **surface}
    centre = _point(shape["position"])
    return {"type": "circle", "center": centre, "radius": float(shape["radius"]), **surface}


def _joint(joint: np.void) -> dict[str, Any]:
    first, second = ("static" if end == STATIC else end for end in joint["bodies"].tolist())
    kind = "PivotJoint" if joint["is_pivot"] else "PinJoint"
    anchors = dict(zip(("anchor_a", "anchor_b"), joint["anchors"].tolist(), strict=True))
    return {"type": kind, "body_a": first, "body_b": second, **anchors}
