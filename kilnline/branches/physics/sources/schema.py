"""The keys of a scene file's lines, and decoding one line into them.

Every struct refuses unknown keys, so that a sound line takes one quick pass and no key can pass
unnoticed. `decode` then names such keys, and reads the line without them.
"""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec.inspect import ListType, StructType, UnionType, type_info

from kilnline.core.errors import KilnlineError
from kilnline.core.unread import is_metadata

MAX_BODIES = 5_000
MAX_STATICS = 20_000
_LARGEST = 1e9
T = TypeVar("T")
Number = Annotated[float, msgspec.Meta(ge=-_LARGEST, le=_LARGEST)]
Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=_LARGEST)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST)]
Skipped = msgspec.Raw  # a documented key that says nothing new, and is not parsed
_ABSENT = msgspec.Raw()
_INFINITE_MASS = re.compile(r'("mass"\s*:\s*)Infinity')
_UNKNOWN_KEY = "Object contains unknown field"
_UNKNOWN_TYPE = re.compile(r"Invalid (?:enum )?value (.*) - at `\$\.((\w+)\[\d+\])\.type`")
_SUPPORTED = {
    "objects": "circle and rectangle",
    "static_geometry": "segment and circle",
    "constraints": "PinJoint and PivotJoint",
}


class _Strict(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class Point(_Strict):
    x: Number
    y: Number

    @property
    def pair(self) -> tuple[float, float]:
        return self.x, self.y


class Material(_Strict):
    mass: Amount
    friction: Amount
    elasticity: Amount


class _Shape(_Strict):
    id: int
    type: Literal["circle", "rectangle"]
    position: Point
    material: Material
    radius: Positive | None = None
    width: Positive | None = None
    height: Positive | None = None


class Body(_Shape):
    """A body in the header of a scene whose frames give its motion."""

    velocity: Skipped = _ABSENT
    angle: Skipped = _ABSENT
    angular_velocity: Skipped = _ABSENT


class Launch(_Shape):
    """A body in the header, for a prediction that has no frame to start from."""

    velocity: Point = msgspec.field(default_factory=lambda: Point(0, 0))
    angle: Number = 0.0
    angular_velocity: Number = 0.0


class Segment(_Strict, tag="segment"):
    p1: Point
    p2: Point
    friction: Amount
    elasticity: Amount
    radius: Amount | None = None


class Peg(_Strict, tag="circle"):
    center: Point
    radius: Positive
    friction: Amount
    elasticity: Amount


class Joint(_Strict):
    type: Literal["PinJoint", "PivotJoint"]
    body_a: int | Literal["static"]
    body_b: int | Literal["static"]
    anchor_a: tuple[Number, Number] = (0, 0)
    anchor_b: tuple[Number, Number] = (0, 0)


class Header(_Strict):
    gravity: Point
    timestep: Positive
    objects: Annotated[list[Body], msgspec.Meta(min_length=1, max_length=MAX_BODIES)]
    scenario_type: Annotated[str, msgspec.Meta(max_length=200)] = "unnamed"
    static_geometry: Annotated[list[Segment | Peg], msgspec.Meta(max_length=MAX_STATICS)] = []
    constraints: Annotated[list[Joint], msgspec.Meta(max_length=MAX_STATICS)] = []
    type: Skipped = _ABSENT
    seed: Skipped = _ABSENT
    description: Skipped = _ABSENT
    object_count: Skipped = _ABSENT
    scenario_category: Skipped = _ABSENT
    difficulty: Skipped = _ABSENT


class LaunchHeader(Header):
    objects: list[Launch]  # type: ignore[assignment]


class State(_Strict):
    id: int
    position: Point
    velocity: Point
    angle: Number = 0.0
    angular_velocity: Number = 0.0
    type: Skipped = _ABSENT
    material: Skipped = _ABSENT


class Frame(_Strict):
    frame: int
    objects: list[State]
    description: Skipped = _ABSENT


_SCHEMAS: dict[type, Any] = {kind: type_info(kind) for kind in (Header, LaunchHeader, Frame)}


def decode(kind: type[T], line: str, place: str, unread: set[str]) -> T:
    """Read a line as a header or a frame, and add the paths of any other keys to `unread`."""
    try:
        return _decode(kind, line, unread)
    except (msgspec.DecodeError, RecursionError) as error:
        if _INFINITE_MASS.search(line):  # how Python writes the mass of an immovable body
            return decode(kind, _INFINITE_MASS.sub(r"\g<1>0", line), place, unread)
        if unknown := _UNKNOWN_TYPE.fullmatch(str(error)):
            raise KilnlineError(
                f"{place}: {unknown[2]} has the type {unknown[1]:.60}, which is not supported. "
                f"The supported types there are {_SUPPORTED[unknown[3]]}."
            ) from None
        name = "frame" if kind is Frame else "scene header"
        reason = "NaN or Infinity is no number" if re.search("NaN|Infinity", line) else error
        raise KilnlineError(
            f"{place}: not a {name} ({reason}). Correct the line, or copy the file again."
        ) from None


def _decode(kind: type[T], line: str, unread: set[str]) -> T:
    try:
        return msgspec.json.decode(line, type=kind)
    except msgspec.ValidationError as error:
        if not str(error).startswith(_UNKNOWN_KEY):
            raise
    fields = msgspec.json.decode(line)
    _drop_unknown(fields, _SCHEMAS[kind], "", unread)
    return msgspec.json.decode(msgspec.json.encode(fields), type=kind)


def _drop_unknown(value: Any, schema: Any, prefix: str, unread: set[str]) -> None:
    """Delete the keys that the schema lacks, at any depth, and name those that hold something.

    Numbers count as much as text does, since `damping: 0.5` would change the motion.
    """
    if isinstance(schema, ListType) and isinstance(value, list):
        for item in value:
            _drop_unknown(item, schema.item_type, prefix, unread)
    elif isinstance(schema, UnionType) and isinstance(value, dict):
        for option in schema.types:
            if isinstance(option, StructType) and option.tag == value.get("type"):
                _drop_unknown(value, option, prefix, unread)
    elif isinstance(schema, StructType) and isinstance(value, dict):
        known = {field.name: field.type for field in schema.fields}
        for key in list(value):
            if key in known:
                _drop_unknown(value[key], known[key], f"{prefix}{key}.", unread)
            elif key != schema.tag_field:
                dropped = value.pop(key)
                if dropped not in (None, "", [], {}) and not is_metadata(key.lower()):
                    unread.add(prefix + key)
