"""Each body's contacts and joints, measured and ranked. Nothing here changes a velocity."""

from dataclasses import dataclass

import numpy as np

from kilnline.branches.physics.codecs.kicks import words
from kilnline.branches.physics.geometry.proximity import (
    Touches,
    find_touches,
    joined,
    places_in_runs,
)
from kilnline.branches.physics.geometry.vectors import (
    cross,
    dot,
    length,
    middle,
    unit,
    velocity_at,
)
from kilnline.branches.physics.geometry.world import World

NONE = -1
_DEPTH_AS_SPEED = 6.0  # overlaps are written on the speed scale, at this many units a pixel


@dataclass(frozen=True)
class Contacts:
    touches: Touches
    is_joint: np.ndarray
    is_pivot: np.ndarray
    is_fixed: np.ndarray  # the other shape cannot move
    depth: np.ndarray
    closing: np.ndarray  # relative speed of the touching points along the normal
    sliding: np.ndarray  # and to its left
    ranked: np.ndarray  # (bodies, neighbours): indices, the most pressing first, then NONE

    def kinds(self, chosen: np.ndarray) -> np.ndarray:
        """Return the marker word of each chosen contact. The first that applies is taken."""
        is_joint = self.is_joint[chosen]
        is_fixed = self.is_fixed[chosen]
        normals = self.touches.normal
        # The other body is backed if one of its own contacts presses on it from the far side.
        behind = self.ranked[np.where(is_fixed, 0, self.touches.other[chosen])]
        is_pressed = (behind != NONE) & (self.is_joint[behind] | (self.depth[behind] > 0))
        backs = is_pressed & (dot(normals[behind], normals[chosen, None]) > 0.5)
        markers = {
            words.PIVOT: self.is_pivot[chosen],
            words.PIN_TO_WALL: is_joint & is_fixed,
            words.PIN_TO_BODY: is_joint,
            words.WALL: is_fixed,
            words.BACKED_BY_WALL: (backs & self.is_fixed[behind]).any(1),
            words.BACKED_BY_BODY: backs.any(1),
        }
        return np.select([*markers.values()], [*markers], words.LOOSE)


def find_contacts(world: World, neighbours: int) -> Contacts:
    """List every touch and joint from the side of each movable body, and rank them by body."""
    shapes = find_touches(world)
    first_ends, second_ends = _link_touches(world)
    touches = joined(shapes, shapes.reversed(), first_ends, second_ends)
    shape_sides = 2 * len(shapes.gap)
    is_joint = np.arange(len(touches.gap)) >= shape_sides
    is_pivot = np.concatenate([np.zeros(shape_sides, bool), np.tile(world.links["is_pivot"], 2)])

    # A touch's two sides see opposite relative velocities, so each is worked out once.
    point = middle(shapes.ends)
    meeting = _velocity_at(world, shapes.body, point) - _velocity_at(world, shapes.other, point)
    near = _velocity_at(world, first_ends.body, first_ends.ends[:, 0])
    far = _velocity_at(world, second_ends.body, second_ends.ends[:, 0])
    velocity = np.concatenate([meeting, -meeting, near - far, far - near])

    is_movable = world.shapes["mass"] > 0
    kept = np.flatnonzero(is_movable[touches.body])
    touches = touches.take(kept)
    velocity = velocity.take(kept, 0)
    is_joint = is_joint[kept]
    is_pivot = is_pivot[kept]

    closing = -dot(velocity, touches.normal)
    sliding = cross(touches.normal, velocity)
    depth = -touches.gap * _DEPTH_AS_SPEED
    bearing = -dot(world.fall.take(touches.body, 0), touches.normal)
    # A joint resists both ways, and a contact only one. Shapes that do not touch come last.
    load = np.where(is_joint, np.abs(closing) + np.abs(bearing), closing.clip(0) + bearing.clip(0))
    urgency = np.where(is_joint | (depth > 0), load + np.abs(depth), depth)
    ranked = _ranked(touches.body, urgency, world, neighbours)
    is_fixed = ~is_movable[touches.other]
    return Contacts(touches, is_joint, is_pivot, is_fixed, depth, closing, sliding, ranked)


def _link_touches(world: World) -> tuple[Touches, Touches]:
    """Return each joint as seen from each end: it pulls to the other, and stretch is overlap."""
    bodies = world.links["bodies"]
    points = world.ends_of(world.links)
    span = points[:, 1] - points[:, 0]
    gap = world.links["length"] - length(span)
    normal = unit(span)
    return (
        Touches(bodies[:, 0], bodies[:, 1], normal, gap, points[:, [0, 0]]),
        Touches(bodies[:, 1], bodies[:, 0], -normal, gap, points[:, [1, 1]]),
    )


def _velocity_at(world: World, shapes: np.ndarray, points: np.ndarray) -> np.ndarray:
    return velocity_at(world.states.take(shapes, 0), points)


def _ranked(body: np.ndarray, urgency: np.ndarray, world: World, neighbours: int) -> np.ndarray:
    """Return (bodies, neighbours): each body's most urgent contacts, padded with NONE."""
    order = body.argsort(kind="stable")
    # Complex numbers sort by their real part first. Nearly sorted already, this pass is quick.
    order = order[(body - 1j * urgency)[order].argsort(kind="stable")]
    place = places_in_runs(np.bincount(body, minlength=world.bodies))
    ranked = np.full((world.bodies, neighbours), NONE)
    kept = order[place < neighbours]
    ranked[body[kept], place[place < neighbours]] = kept
    return ranked
