"""The public scene format: a header line, then one line a frame."""

import gzip
import itertools
import json
import math
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from kilnline.branches.physics.data import scene as shapes
from kilnline.branches.physics.data.scene import JOINT, SHAPE, STATIC, Scene
from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_file
from kilnline.core.text_files import read_lines

MAX_BODIES = 5_000
MAX_STATICS = 20_000
MAX_BODY_FRAMES = 10_000_000
_LARGEST = 1e9
T = TypeVar("T")
Number = Annotated[float, msgspec.Meta(ge=-_LARGEST, le=_LARGEST)]
Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=_LARGEST)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST)]
_INFINITE_MASS = re.compile(r'("mass"\s*:\s*)Infinity')
_UNKNOWN_TYPE = re.compile(r"Invalid (?:enum )?value (.*) - at `\$\.((\w+)\[\d+\])\.type`")
_SUPPORTED = {
    "objects": "circle and rectangle",
    "static_geometry": "segment and circle",
    "constraints": "PinJoint and PivotJoint",
}


class Point(msgspec.Struct, gc=False):
    x: Number
    y: Number

    @property
    def pair(self) -> tuple[float, float]:
        return self.x, self.y


class Material(msgspec.Struct):
    mass: Amount
    friction: Amount
    elasticity: Amount


class Body(msgspec.Struct):
    id: int
    type: Literal["circle", "rectangle"]
    position: Point
    material: Material
    radius: Positive | None = None
    width: Positive | None = None
    height: Positive | None = None


class Segment(msgspec.Struct, tag="segment"):
    p1: Point
    p2: Point
    friction: Amount
    elasticity: Amount
    radius: Amount | None = None


class Peg(msgspec.Struct, tag="circle"):
    center: Point
    radius: Positive
    friction: Amount
    elasticity: Amount


class Joint(msgspec.Struct):
    type: Literal["PinJoint", "PivotJoint"]
    body_a: int | Literal["static"]
    body_b: int | Literal["static"]
    anchor_a: tuple[Number, Number] = (0, 0)
    anchor_b: tuple[Number, Number] = (0, 0)


class Header(msgspec.Struct):
    gravity: Point
    timestep: Positive
    objects: Annotated[list[Body], msgspec.Meta(min_length=1, max_length=MAX_BODIES)]
    scenario_type: Annotated[str, msgspec.Meta(max_length=200)] = "unnamed"
    static_geometry: Annotated[list[Segment | Peg], msgspec.Meta(max_length=MAX_STATICS)] = []
    constraints: Annotated[list[Joint], msgspec.Meta(max_length=MAX_STATICS)] = []


class State(msgspec.Struct, gc=False):
    id: int
    position: Point
    velocity: Point
    angle: Number = 0.0
    angular_velocity: Number = 0.0


class Frame(msgspec.Struct, gc=False):
    frame: int
    objects: list[State]


class Launch(msgspec.Struct):
    """What a header may add about a body, for a prediction that has no frame to start from."""

    position: Point
    velocity: Point = msgspec.field(default_factory=lambda: Point(0, 0))
    angle: Number = 0.0
    angular_velocity: Number = 0.0


class Launches(msgspec.Struct):
    objects: list[Launch]


_LAUNCHES = msgspec.json.Decoder(Launches)
_HEADER = msgspec.json.Decoder(Header)
_FRAME = msgspec.json.Decoder(Frame)


class SceneFile(NamedTuple):
    header: str  # the first line, kept whole for writing predictions
    scene: Scene


def read_scene(path: str | Path, frames: int | None = None) -> SceneFile:
    """Read a .jsonl or .jsonl.gz file. With `frames`, no line after so many frames is looked at.

    The frames may start at any number, as a prediction's do. With `frames=0`, or a file without
    frames, the scene holds the header's own state as frame 0.
    """
    return parse_scene(read_lines(Path(path)), str(path), frames, is_whole=False)


def has_frames(path: Path) -> bool:
    return len(list(itertools.islice(_filled(read_lines(path)), 2))) == 2


def _filled(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in lines if line and not line.isspace())


def parse_scene(
    lines: Iterable[tuple[int, str]],
    place: str,
    frames: int | None = None,
    is_whole: bool = True,
    fewest: int | None = None,
) -> SceneFile:
    """A scene that `is_whole` must have frames, counted from 1. `fewest` lets it end early."""
    filled = _filled(lines)
    number, first = next(filled, (0, ""))
    if not number:
        raise KilnlineError(f"{place}, line 1: the file is empty. It needs a header and frames.")
    where = f"{place}, line {number}"
    header = _decode(_HEADER, first, where, "scene header")
    layout = _layout(header, where)
    ids = [body.id for body in header.objects]
    start, states = _states(itertools.islice(filled, frames), ids, place, is_whole)
    if len(states) < (needed := fewest or frames or int(is_whole)):
        raise KilnlineError(
            f"{place}, line {number + len(states) + 1}: the scene ends after {len(states)} frames "
            f"but {needed} are needed. Give the whole file, or ask for fewer frames."
        )
    if not len(states):
        launches = _decode(_LAUNCHES, first, where, "scene header").objects
        start = 0
        states = np.array(_values(launches), float).reshape(1, -1, 6)
    gravity = header.gravity.pair
    scene = Scene(header.scenario_type, gravity, header.timestep, *layout, states, start)
    return SceneFile(first.strip(), scene)


def _decode(decoder: msgspec.json.Decoder[T], line: str, place: str, kind: str) -> T:
    try:
        return decoder.decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        if _INFINITE_MASS.search(line):  # how Python writes the mass of an immovable body
            return _decode(decoder, _INFINITE_MASS.sub(r"\g<1>0", line), place, kind)
        if unknown := _UNKNOWN_TYPE.fullmatch(str(error)):
            raise KilnlineError(
                f"{place}: {unknown[2]} has the type {unknown[1]:.60}, which is not supported. "
                f"The supported types there are {_SUPPORTED[unknown[3]]}."
            ) from None
        reason = "NaN or Infinity is no number" if re.search("NaN|Infinity", line) else error
        raise KilnlineError(
            f"{place}: not a {kind} ({reason}). Correct the line, or copy the file again."
        ) from None


def _layout(header: Header, place: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
    statics = [
        shapes.segment(shape.p1.pair, shape.p2.pair, shape.friction, shape.elasticity, shape.radius)
        if isinstance(shape, Segment)
        else shapes.disc(shape.center.pair, shape.radius, (0, shape.friction, shape.elasticity))
        for shape in header.static_geometry
    ]
    bodies = [_shape(body, place) for body in header.objects]
    return np.array(bodies, SHAPE), np.array(statics, SHAPE), np.array(joints, JOINT)


def _shape(body: Body, place: str) -> tuple:
    material = (body.material.mass, body.material.friction, body.material.elasticity)
    if body.type == "circle" and body.radius:
        return shapes.disc(body.position.pair, body.radius, material)
    if body.type == "rectangle" and body.width and body.height:
        return shapes.box(body.position.pair, body.width, body.height, material)
    raise KilnlineError(f"{place}: object {body.id} has no size. Add radius, or width and height.")


def _states(
    lines: Iterable[tuple[int, str]], ids: list[int], place: str, is_whole: bool
) -> tuple[int, np.ndarray]:
    """The first frame's number, and the states."""
    packed = bytearray()
    pack = struct.Struct(f"{6 * len(ids)}d").pack
    start = 1
    for count, (number, line) in enumerate(lines):
        where = f"{place}, line {number}"
        frame = _decode(_FRAME, line, where, "frame")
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
