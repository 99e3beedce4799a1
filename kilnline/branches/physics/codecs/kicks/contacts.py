"""Each body's contacts and joints, measured and ranked. Nothing here changes a velocity."""

from dataclasses import dataclass

import numpy as np

from kilnline.branches.physics.codecs.kicks import words
from kilnline.branches.physics.geometry.proximity import Touches, find_touches, joined
from kilnline.branches.physics.geometry.vectors import (
    cross,
    dot,
    heading,
    length,
    middle,
    rotated,
    unit,
    velocity_at,
)
from kilnline.branches.physics.geometry.world import World

NONE = -1
_DEPTH_AS_SPEED = 6.0  # overlaps are spelt on the speed scale, at this many units a pixel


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
        """The marker word of each chosen contact."""
        is_joint, is_fixed = self.is_joint[chosen], self.is_fixed[chosen]
        normals = self.touches.normal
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
    shapes, links = find_touches(world), _link_touches(world)
    touches = joined(shapes, shapes.reversed(), *links)
    is_joint = np.arange(len(touches.gap)) >= 2 * len(shapes.gap)
    is_pivot = np.concatenate([np.zeros(2 * len(shapes.gap), bool), *[world.links["is_pivot"]] * 2])
    is_movable = world.shapes["mass"] > 0
    own = np.flatnonzero(is_movable[touches.body])
    # A touch's two sides see opposite relative velocities, so each is worked out once.
    point = middle(shapes.ends)
    meeting = _velocity_at(world, shapes.body, point) - _velocity_at(world, shapes.other, point)
    near, far = (_velocity_at(world, end.body, end.ends[:, 0]) for end in links)
    velocity = np.concatenate([meeting, -meeting, near - far, far - near]).take(own, 0)
    touches, is_joint, is_pivot = touches.take(own), is_joint[own], is_pivot[own]

    closing, depth = -dot(velocity, touches.normal), -touches.gap * _DEPTH_AS_SPEED
    is_pressed = is_joint | (depth > 0)
    bearing = -dot(world.fall.take(touches.body, 0), touches.normal)
    urgency = np.where(
        is_joint, np.abs(closing) + np.abs(bearing), closing.clip(0) + bearing.clip(0)
    )
    ranked = _ranked(
        touches.body, np.where(is_pressed, urgency + np.abs(depth), depth), world, neighbours
    )

    is_fixed, sliding = ~is_movable[touches.other], cross(touches.normal, velocity)
    return Contacts(touches, is_joint, is_pivot, is_fixed, depth, closing, sliding, ranked)


def _link_touches(world: World) -> tuple[Touches, Touches]:
    """A joint seen from each end. It pulls towards the other end, and stretch counts as overlap."""
    bodies = world.links["bodies"]
    states = world.states[bodies]
    points = states[..., :2] + rotated(world.links["anchors"], heading(states[..., 2]))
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
    order = body.argsort(kind="stable")
    # Complex numbers sort by their real part first. Nearly sorted already, this pass is quick.
    order = order[(body - 1j * urgency)[order].argsort(kind="stable")]
    counts = np.bincount(body, minlength=world.bodies)
    place = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    ranked = np.full((world.bodies, neighbours), NONE)
    kept = order[place < neighbours]
    ranked[body[kept], place[place < neighbours]] = kept
    return ranked
