"""The public scene format: a header line, then one line a frame."""

import gzip
import itertools
import json
import math
import struct
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.physics.data import scene as shapes
from kilnline.branches.physics.data.scene import JOINT, SHAPE, STATIC, Scene, SceneWarning
from kilnline.branches.physics.sources.schema import (
    Body,
    Frame,
    Header,
    Launch,
    LaunchHeader,
    Peg,
    Segment,
    State,
    decode,
)
from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_file
from kilnline.core.text_files import read_lines
from kilnline.core.unread import shortened, unread_note

MAX_BODY_FRAMES = 10_000_000
_UNREAD_FIX = "scene files have no such key there; correct its name, or remove it"


class SceneFile(NamedTuple):
    header: str  # the first line, kept whole for writing predictions
    scene: Scene


def read_scene(path: str | Path, frames: int | None = None) -> SceneFile:
    """Read a .jsonl or .jsonl.gz file. With `frames`, no line after so many frames is looked at.

    The frames may start at any number, as a prediction's do. With `frames=0`, or a file without
    frames, the scene holds the header's own state as frame 0. A key that the format does not have
    gives a `SceneWarning`.
    """
    notes = Counter[str]()
    file = read_given(Path(path), frames, notes)
    for note in shortened(notes):
        warnings.warn(f"{path}: {note}", SceneWarning, stacklevel=2)
    return file


def read_given(path: Path, frames: int | None, notes: Counter[str]) -> SceneFile:
    """Do as `read_scene`, but count unread keys in `notes`, for a command to name each once."""
    return parse_scene(read_lines(path), str(path), notes, frames, is_whole=False)


def has_frames(path: Path) -> bool:
    return len(list(itertools.islice(_filled(read_lines(path)), 2))) == 2


def _filled(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in lines if line and not line.isspace())


def parse_scene(
    lines: Iterable[tuple[int, str]],
    place: str,
    notes: Counter[str],
    frames: int | None = None,
    is_whole: bool = True,
    fewest: int | None = None,
) -> SceneFile:
    """Read a header and `frames` frames, or all, from numbered lines. Note each unread key.

    A scene that `is_whole` must have frames, counted from 1. With `fewest`, it may end before
    `frames` if it has so many.
    """
    filled = _filled(lines)
    number, first = next(filled, (0, ""))
    if not number:
        raise KilnlineError(f"{place}, line 1: the file is empty. It needs a header and frames.")
    where = f"{place}, line {number}"
    unread: set[str] = set()
    header = decode(Header, first, where, unread)
    bodies = np.array([_body(body, where, unread) for body in header.objects], SHAPE)
    statics = np.array([_static(shape) for shape in header.static_geometry], SHAPE)
    joints = _joints(header, where)

    ids = [body.id for body in header.objects]
    start, states = _states(itertools.islice(filled, frames), ids, place, is_whole, unread)
    needed = fewest or frames or int(is_whole)
    if len(states) < needed:
        raise KilnlineError(
            f"{place}, line {number + len(states) + 1}: the scene ends after {len(states)} frames "
            f"but {needed} are needed. Give the whole file, or ask for fewer frames."
        )
    if not len(states):
        launches = decode(LaunchHeader, first, where, unread).objects
        start = 0
        states = np.array(_values(launches), float).reshape(1, -1, 6)

    notes.update(unread_note(key, _UNREAD_FIX, "scenes with the key") for key in sorted(unread))
    gravity = header.gravity.pair
    scene = Scene(
        header.scenario_type, gravity, header.timestep, bodies, statics, joints, states, start
    )
    return SceneFile(first.strip(), scene)


def _joints(header: Header, place: str) -> np.ndarray:
    index: dict[int | str, int] = {body.id: at for at, body in enumerate(header.objects)}
    if len(index) < len(header.objects):
        raise KilnlineError(f"{place}: two objects share an id. Give each its own.")
    index["static"] = STATIC
    joints = []
    for joint in header.constraints:
        if joint.body_a == joint.body_b or not {joint.body_a, joint.body_b} <= index.keys():
            raise KilnlineError(
                f"{place}: a joint names {joint.body_a!r} and {joint.body_b!r}. "
                'Name two ids from objects, or one and "static".'
            )
        ends = (index[joint.body_a], index[joint.body_b])
        joints.append((joint.type == "PivotJoint", ends, (joint.anchor_a, joint.anchor_b)))
    return np.array(joints, JOINT)


def _static(shape: Segment | Peg) -> tuple:
    surface = (shape.friction, shape.elasticity)
    if isinstance(shape, Segment):
        return shapes.segment(shape.p1.pair, shape.p2.pair, *surface, shape.radius)
    return shapes.disc(shape.center.pair, shape.radius, (0, *surface))


def _body(body: Body, place: str, unread: set[str]) -> tuple:
    """Return the body as a SHAPE. A size that belongs to the other type is an unread key."""
    material = (body.material.mass, body.material.friction, body.material.elasticity)
    if body.type == "circle" and body.radius:
        unread.update(f"objects.{key}" for key in ("width", "height") if getattr(body, key))
        return shapes.disc(body.position.pair, body.radius, material)
    if body.type == "rectangle" and body.width and body.height:
        if body.radius:
            unread.add("objects.radius")
        return shapes.box(body.position.pair, body.width, body.height, material)
    raise KilnlineError(f"{place}: object {body.id} has no size. Add radius, or width and height.")


def _states(
    lines: Iterable[tuple[int, str]], ids: list[int], place: str, is_whole: bool, unread: set[str]
) -> tuple[int, np.ndarray]:
    """Return the first frame's number, and the (frames, bodies, 6) states."""
    packed = bytearray()
    pack = struct.Struct(f"{6 * len(ids)}d").pack
    start = 1
    for count, (number, line) in enumerate(lines):
        where = f"{place}, line {number}"
        frame = decode(Frame, line, where, unread)
        if not count and not is_whole:
            start = max(frame.frame, 1)
        if frame.frame != start + count:
            raise KilnlineError(
                f"{where}: expected frame {start + count} but found {frame.frame}. "
                f"Frames must count up from {start}."
            )
        if (count + 1) * len(ids) > MAX_BODY_FRAMES:
            raise KilnlineError(f"{where}: over {MAX_BODY_FRAMES:,} body-frames. Split the scene.")
        objects = frame.objects
        if [state.id for state in objects] != ids:
            objects = _in_header_order(objects, ids, where)
        packed += pack(*_values(objects))
    return start, np.frombuffer(packed).reshape(-1, len(ids), 6)


def _values(objects: Iterable[State | Launch]) -> list[float]:
    values: list[float] = []
    for body in objects:
        at = body.position
        velocity = body.velocity
        values += (at.x, at.y, body.angle, velocity.x, velocity.y, body.angular_velocity)
    return values


def _in_header_order(objects: list[State], ids: list[int], place: str) -> list[State]:
    by_id = {state.id: state for state in objects}
    unmatched = sorted(by_id.keys() ^ set(ids))
    if unmatched:
        fault = "is not in the header" if unmatched[0] in by_id else "is missing"
        raise KilnlineError(
            f"{place}: object {unmatched[0]} {fault}. List every object in every frame."
        )
    if len(objects) > len(ids):
        raise KilnlineError(f"{place}: an object appears twice. List each once.")
    return [by_id[number] for number in ids]


def write_frames(
    path: str | Path, header: str, states: np.ndarray, first_frame: int, decimals: int = 4
) -> None:
    """Write the header line as it was, then `states` as frames counted from `first_frame`."""
    is_gzip = str(path).lower().endswith(".gz")
    with (
        atomic_file(Path(path)) as scratch,
        scratch.open("wb") as file,
        gzip.GzipFile("", "wb", fileobj=file, mtime=0) if is_gzip else nullcontext(file) as stream,
    ):
        for line in scene_lines(header, states, first_frame, decimals):
            stream.write(line.encode())


def scene_lines(
    header: str, states: np.ndarray, first_frame: int, decimals: int = 4
) -> Iterator[str]:
    bodies = json.loads(header)["objects"]
    yield f"{header}\n"
    for number, frame in enumerate(map(np.ndarray.tolist, states), first_frame):
        moving = sum(math.hypot(state[3], state[4]) > 10 ** (4 - decimals) for state in frame)
        description = f"Frame {number}: {moving} of {len(bodies)} objects are moving."
        objects = [_frame_object(*pair, decimals) for pair in zip(bodies, frame, strict=True)]
        yield json.dumps({"frame": number, "description": description, "objects": objects}) + "\n"


def _frame_object(body: dict[str, Any], state: list[float], decimals: int) -> dict[str, Any]:
    x, y, angle, vx, vy, spin = state
    return {
        "id": body["id"],
        "type": body["type"],
        "position": {"x": round(x, decimals), "y": round(y, decimals)},
        "velocity": {"x": round(vx, decimals), "y": round(vy, decimals)},
        "angle": round(angle, 6),
        "angular_velocity": round(spin, 6),
        "material": body["material"],
    }
