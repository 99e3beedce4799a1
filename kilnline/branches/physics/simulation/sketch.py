"""A scene being laid out, and its simulation with pymunk."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pymunk
import pymunk.batch

from kilnline.branches.physics.data import scene as shapes
from kilnline.branches.physics.data.scene import JOINT, SHAPE, STATIC, Material, Point, Scene

TIMESTEP = 1 / 60
FLOOR = 50
_FIELDS = pymunk.batch.BodyFields
_MOTION = (_FIELDS.POSITION, _FIELDS.ANGLE, _FIELDS.VELOCITY, _FIELDS.ANGULAR_VELOCITY)
_BUFFER = pymunk.batch.Buffer()  # one for all scenes: pymunk never frees a buffer's arrays


def polar(length: float, degrees: float, origin: Point = (0, 0)) -> Point:
    """Return the point at this distance and angle from `origin`."""
    angle = math.radians(degrees)
    return origin[0] + length * math.cos(angle), origin[1] + length * math.sin(angle)


class Sketch:
    """Bodies, static shapes and joints. Adding a body returns its index, for joints to name."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.difficulty = int(rng.integers(1, 6))
        self.gravity: Point = (0.0, -981.0)
        self._bodies: list[tuple] = []
        self._motions: list[tuple[Point, float, float]] = []
        self._statics: list[tuple] = []
        self._joints: list[tuple[bool, int, int, Point]] = []

    def between(self, low: float, high: float) -> float:
        return float(self.rng.uniform(low, high))

    def around(self, centre: float, spread: float) -> float:
        return self.between(centre - spread, centre + spread)

    def mixed(self, lightest: float, heaviest: float) -> Material:
        """Draw a material with any surface, and a mass in this range."""
        return self.between(lightest, heaviest), self.between(0.1, 1), self.between(0.1, 0.95)

    def disc(
        self,
        at: Point,
        radius: float,
        material: Material,
        velocity: Point = (0, 0),
        spin: float = 0,
    ) -> int:
        return self._add(shapes.disc(at, radius, material), velocity, 0, spin)

    def box(
        self,
        at: Point,
        size: Point,
        material: Material,
        velocity: Point = (0, 0),
        spin: float = 0,
        angle: float = 0,
    ) -> int:
        return self._add(shapes.box(at, *size, material), velocity, angle, spin)

    def _add(self, shape: tuple, velocity: Point, angle: float, spin: float) -> int:
        self._bodies.append(shape)
        self._motions.append((velocity, angle, spin))
        return len(self._bodies) - 1

    def path(self, *points: Point, surface: Point = (0.5, 0.3)) -> None:
        """Add static segments through the points. `surface` is friction and elasticity."""
        for start, end in itertools.pairwise(points):
            self._statics.append(shapes.segment(start, end, *surface))

    def peg(self, at: Point, radius: float, surface: Point) -> None:
        self._statics.append(shapes.disc(at, radius, (0, *surface)))

    def floor(self, surface: Point = (0.8, 0.5)) -> None:
        self.path((10, FLOOR), (790, FLOOR), surface=surface)

    def tub(self, surface: Point | None = None) -> None:
        """Add the floor and both side walls."""
        self.floor(surface or (0.8, 0.5))
        for x in (10, 790):
            self.path((x, FLOOR), (x, 590), surface=surface or (0.5, 0.3))

    def lid(self, surface: Point) -> None:
        self.path((10, 590), (790, 590), surface=surface)

    def hang(self, body: int, anchor: Point, *, pivot: bool = False) -> None:
        """Join a body to a fixed point: by a rod, or with `pivot` by an axle."""
        self._joints.append((pivot, STATIC, body, anchor))

    def link(self, first: int, second: int) -> None:
        """Join two bodies' centres by a rod."""
        self._joints.append((False, first, second, (0, 0)))

    def simulate(self, name: str, frames: int) -> Scene:
        bodies = np.array(self._bodies, SHAPE)
        statics = np.array(self._statics, SHAPE)
        space = new_space(self.gravity, statics)
        moving = [add_body(space, shape) for shape in bodies]
        for body, motion in zip(moving, self._motions, strict=True):
            body.velocity, body.angle, body.angular_velocity = motion
        for is_pivot, first, second, anchor in self._joints:
            kind = pymunk.PivotJoint if is_pivot else pymunk.PinJoint
            holder = space.static_body if first == STATIC else moving[first]
            space.add(kind(holder, moving[second], anchor, (0, 0)))
        # As in the public data set, the place of a static anchor is not recorded.
        joints = np.array([(joint[0], joint[1:3], 0) for joint in self._joints], JOINT)
        states = record(space, moving, frames, TIMESTEP)
        return Scene(name, self.gravity, TIMESTEP, bodies, statics, joints, states)


def new_space(gravity: Point, statics: np.ndarray) -> pymunk.Space:
    space = pymunk.Space()
    space.gravity = gravity
    for shape in statics:
        space.add(_collider(space.static_body, shape))
    return space


def add_body(space: pymunk.Space, shape: np.void) -> pymunk.Body:
    mass = float(shape["mass"])
    moment = mass * float(shapes.gyration(np.asarray(shape))) ** 2
    body = pymunk.Body(mass, moment, pymunk.Body.DYNAMIC if mass else pymunk.Body.KINEMATIC)
    body.position = tuple(shape["position"])
    space.add(body, _collider(body, shape))
    return body


def _collider(body: pymunk.Body, shape: np.void) -> pymunk.Shape:
    collider: pymunk.Shape
    is_static = body.body_type == pymunk.Body.STATIC
    if shape["half"][0] == 0:
        centre = tuple(shape["position"]) if is_static else (0, 0)
        collider = pymunk.Circle(body, shape["radius"], centre)
    elif is_static:
        start, end = shapes.segment_ends(shape)
        collider = pymunk.Segment(body, tuple(start), tuple(end), shape["radius"])
    else:
        collider = pymunk.Poly.create_box(body, tuple(2 * shape["half"]))
    collider.friction = shape["friction"]
    collider.elasticity = shape["elasticity"]
    return collider


def record(
    space: pymunk.Space, bodies: Sequence[pymunk.Body], frames: int, timestep: float
) -> np.ndarray:
    """Step the space, and return the bodies' (frames, bodies, 6) states.

    They are read through pymunk's batch interface: asking each body costs more than simulating.
    """
    fields = _FIELDS.BODY_ID
    for field in _MOTION:
        fields |= field
    buffer = _BUFFER
    buffer.clear()
    for _ in range(frames):
        space.step(timestep)
        pymunk.batch.get_space_bodies(space, fields, buffer)
    layout = pymunk.batch.get_body_layout(fields)
    columns = [layout[field][0] + at for field in _MOTION for at in range(layout[field][1])]
    ids = np.frombuffer(buffer.int_buf(), np.uintp).reshape(frames, -1)[0].tolist()
    values = np.frombuffer(buffer.float_buf(), np.float64).reshape(frames, len(ids), -1)
    return values[:, [ids.index(body.id) for body in bodies]][:, :, columns]
