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
    left_of,
    length,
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
        """Return the speed at which each line's two shapes move apart along it."""
        return np.einsum("li,li->l", motion[self.slots], self.reading)

    def pairs(self, shapes: int) -> np.ndarray:
        """Return (lines, 2): the shapes that each line joins, in a world of so many shapes."""
        return self.slots[:, ::3] // 3 % shapes

    def bodies(self, shapes: int) -> np.ndarray:
        """Return a body of each line. Bodies come before statics, so it is the lower index."""
        return self.pairs(shapes).min(1)


def motion_of(velocities: np.ndarray, pushes: np.ndarray | None = None) -> np.ndarray:
    pushes = np.zeros_like(velocities) if pushes is None else pushes
    return np.concatenate([velocities, pushes]).ravel()


def find_lines(world: World, reach: float) -> Lines:
    """Return the lines of all joints, and of all points within `reach` of touching.

    `world.states` holds the velocities with which the bodies arrive.
    """
    shapes = world.shapes
    count = len(shapes)
    is_movable = shapes["mass"] > 0
    points, point_names = _ordered(find_points(world, reach), is_movable)
    links, link_names = _link_lines(world, is_movable)
    size = len(point_names)
    tangents = points._replace(normal=left_of(points.normal))
    touches = joined(points, tangents, points, links)
    question = np.repeat([HIT, RUB, PUSH, JOINT], [size, size, size, len(link_names)])
    name = 4 * np.concatenate([np.tile(point_names, 3), link_names]) + question

    pair = np.column_stack([touches.body, touches.other]) % count
    reading, effect, mass = _inertia(world, touches, pair)
    rows = pair + count * (question == PUSH)[:, None]  # the pushes follow all the velocities
    slots = (3 * rows[..., None] + np.arange(3)).reshape(-1, 6)

    arrival = world.states[:, VELOCITY].ravel()[slots[:size]]
    closing = -np.einsum("li,li->l", arrival, reading[:size])
    hit_to_rub = mass[:size] / mass[size : 2 * size]
    depths = -touches.gap[2 * size :] * DEPTH_AS_SPEED
    second = np.concatenate([closing, hit_to_rub, depths])

    elasticity = shapes["elasticity"][points.body] * shapes["elasticity"][points.other]
    friction = shapes["friction"][points.body] * shapes["friction"][points.other]
    detail = np.concatenate(
        [
            fraction_level(elasticity),
            fraction_level(np.sqrt(friction)),
            depth_level(-points.gap),
            np.zeros(len(link_names), np.intp),
        ]
    )
    return Lines(question, detail, second, slots, reading, effect, mass, name, touches.gap, size)


def _inertia(
    world: World, touches: Touches, pair: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `reading`, `effect` and `mass` of `Lines`: a Jacobian and an effective mass."""
    normal = np.stack([touches.normal, -touches.normal], axis=1)
    turn = cross(touches.ends - world.states[pair, :2], normal)
    reading = np.concatenate([normal, turn[..., None]], axis=-1).reshape(-1, 6)
    mass = np.ascontiguousarray(world.shapes["mass"])
    inverse_mass = np.divide(1, mass, out=np.zeros(len(mass)), where=mass > 0)
    inverse_moment = inverse_mass / gyration(world.shapes) ** 2
    inverse = np.column_stack([inverse_mass, inverse_mass, inverse_moment])
    effect = reading * inverse[pair].reshape(-1, 6)
    effective_mass = 1 / np.einsum("li,li->l", reading, effect)
    return reading, effect * effective_mass[:, None], effective_mass


def _ordered(points: Touches, is_movable: np.ndarray) -> tuple[Touches, np.ndarray]:
    """Sort and name the points that have a movable body, whichever way their pairs were found."""
    points = points.take(np.flatnonzero(is_movable[points.body] | is_movable[points.other]))
    flip = points.body > points.other
    body = np.minimum(points.body, points.other)
    other = np.maximum(points.body, points.other)
    normal = np.where(flip[:, None], -points.normal, points.normal)
    ends = np.where(flip[:, None, None], points.ends[:, ::-1], points.ends)
    pairs = body * len(is_movable) + other
    order = np.lexsort([dot(ends[:, 0], left_of(normal)), pairs])
    is_second = np.diff(pairs[order], prepend=-1) == 0
    return Touches(body, other, normal, points.gap, ends).take(order), 2 * pairs[order] + is_second


def _link_lines(world: World, is_movable: np.ndarray) -> tuple[Touches, np.ndarray]:
    """Return the joints' lines and their names: along a pin, and along x and y for a pivot."""
    numbers = np.flatnonzero(is_movable[world.links["bodies"]].any(1))
    numbers = numbers.repeat(1 + world.links["is_pivot"][numbers])
    links = world.links[numbers]
    is_second = np.diff(numbers, prepend=-1) == 0
    ends = world.ends_of(links)
    span = ends[:, 0] - ends[:, 1]
    normal = np.where(links["is_pivot"][:, None], np.eye(2)[is_second.astype(int)], unit(span))
    gap = np.where(links["is_pivot"], dot(span, normal), length(span) - links["length"])
    body, other = links["bodies"].T
    return Touches(body, other, normal, gap, ends), 2 * numbers + is_second
