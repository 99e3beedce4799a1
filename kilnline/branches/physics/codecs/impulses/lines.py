"""The lines along which bodies can act on each other, and the inertia that each line meets.

A touching point has three: HIT along its normal, RUB along its surface, and PUSH along its normal
again. A push moves bodies in the next frame only, as when overlapping shapes are eased apart. A pin
has one JOINT line and a pivot has two. Nothing here says how large any impulse is.

Motion is one flat array: the velocities of all shapes, then their pushes, three numbers each. An
impulse is measured by the change that it alone makes to the speed along its line.
"""

from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.codecs.impulses.words import (
    HIT,
    JOINT,
    PUSH,
    RUB,
    depth_level,
    fraction_level,
)
from kilnline.branches.physics.data.scene import VELOCITY, gyration
from kilnline.branches.physics.geometry.proximity import Touches, find_points, joined
from kilnline.branches.physics.geometry.vectors import (
    cross,
    dot,
    heading,
    left_of,
    length,
    rotated,
    unit,
)
from kilnline.branches.physics.geometry.world import World

# Overlaps and stretches are compared with speeds, at this many a pixel. It is only a unit: how fast
# a simulator undoes them is for the model to learn.
DEPTH_AS_SPEED = 10.0


class Lines(NamedTuple):
    """All HIT lines, then the RUB and the PUSH lines of the same points, then the joints'."""

    question: np.ndarray
    detail: np.ndarray  # the level of the elasticity, the friction or the overlap
    second: np.ndarray  # the question's second speed; for RUB, a factor on its HIT's impulse
    slots: np.ndarray  # (lines, 6): where the two shapes' motion is
    reading: np.ndarray  # (lines, 6): turns that motion into the speed at which they part
    effect: np.ndarray  # (lines, 6): what an impulse of 1 adds to it, equal and opposite
    mass: np.ndarray  # the inertia that the line meets
    name: np.ndarray  # the same in the next frame, if the shapes still touch there
    gap: np.ndarray
    points: int

    def parting(self, motion: np.ndarray) -> np.ndarray:
        return np.einsum("li,li->l", motion[self.slots], self.reading)


def motion_of(velocities: np.ndarray, pushes: np.ndarray | None = None) -> np.ndarray:
    pushes = np.zeros_like(velocities) if pushes is None else pushes
    return np.concatenate([velocities, pushes]).ravel()


def find_lines(world: World, reach: float) -> Lines:
    """`world.states` holds the velocities with which the bodies arrive."""
    shapes, count = world.shapes, len(world.shapes)
    mass = np.ascontiguousarray(shapes["mass"])
    points, point_names = _ordered(find_points(world, reach), mass > 0)
    links, link_names = _link_lines(world, mass > 0)
    size = len(point_names)
    touches = joined(points, points._replace(normal=left_of(points.normal)), points, links)
    question = np.repeat([HIT, RUB, PUSH, JOINT], [size, size, size, len(link_names)])

    pair = np.column_stack([touches.body, touches.other]) % count
    normal = np.stack([touches.normal, -touches.normal], axis=1)
    turn = cross(touches.ends - world.states[pair, :2], normal)
    reading = np.concatenate([normal, turn[..., None]], axis=-1).reshape(-1, 6)
    ease = np.divide(1, mass, out=np.zeros(count), where=mass > 0)
    ease = np.column_stack([ease, ease, ease / gyration(shapes) ** 2])
    effect = reading * ease[pair].reshape(-1, 6)
    met = 1 / np.einsum("li,li->l", reading, effect)
    effect *= met[:, None]
    slots = (3 * (pair + count * (question == PUSH)[:, None]))[..., None] + np.arange(3)
    slots = slots.reshape(-1, 6)

    arrival = world.states[:, VELOCITY].ravel()[slots[:size]]
    closing = -np.einsum("li,li->l", arrival, reading[:size])
    depths = -touches.gap[2 * size :] * DEPTH_AS_SPEED
    second = np.concatenate([closing, met[:size] / met[size : 2 * size], depths])
    elasticity, friction = (
        shapes[key][points.body] * shapes[key][points.other] for key in ("elasticity", "friction")
    )
    details = [*map(fraction_level, (elasticity, np.sqrt(friction))), depth_level(-points.gap)]
    detail = np.concatenate([*details, np.zeros(len(link_names), np.intp)])
    name = 4 * np.concatenate([np.tile(point_names, 3), link_names]) + question
    return Lines(question, detail, second, slots, reading, effect, met, name, touches.gap, size)


def _ordered(points: Touches, is_movable: np.ndarray) -> tuple[Touches, np.ndarray]:
    """In an order, and with names, that do not depend on how the pairs were found."""
    points = points.take(np.flatnonzero(is_movable[points.body] | is_movable[points.other]))
    flip = points.body > points.other
    body, other = np.minimum(points.body, points.other), np.maximum(points.body, points.other)
    normal = np.where(flip[:, None], -points.normal, points.normal)
    ends = np.where(flip[:, None, None], points.ends[:, ::-1], points.ends)
    pairs = body * len(is_movable) + other
    order = np.lexsort([dot(ends[:, 0], left_of(normal)), pairs])
    is_second = np.diff(pairs[order], prepend=-1) == 0
    return Touches(body, other, normal, points.gap, ends).take(order), 2 * pairs[order] + is_second


def _link_lines(world: World, is_movable: np.ndarray) -> tuple[Touches, np.ndarray]:
    numbers = np.flatnonzero(is_movable[world.links["bodies"]].any(1))
    numbers = numbers.repeat(1 + world.links["is_pivot"][numbers])
    links, is_second = world.links[numbers], np.diff(numbers, prepend=-1) == 0
    states = world.states[links["bodies"]]
    ends = states[..., :2] + rotated(links["anchors"], heading(states[..., 2]))
    span = ends[:, 0] - ends[:, 1]
    normal = np.where(links["is_pivot"][:, None], np.eye(2)[1 * is_second], unit(span))
    gap = np.where(links["is_pivot"], dot(span, normal), length(span) - links["length"])
    body, other = links["bodies"].T
    return Touches(body, other, normal, gap, ends), 2 * numbers + is_second
