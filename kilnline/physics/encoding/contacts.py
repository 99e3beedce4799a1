"""Each body's contacts and joints, measured and ranked. Nothing here changes a velocity."""

from dataclasses import dataclass

import numpy as np

from kilnline.physics.encoding import words
from kilnline.physics.encoding.proximity import Touches, find_touches, joined
from kilnline.physics.encoding.vectors import dot, heading, left_of, length, rotated, unit
from kilnline.physics.encoding.world import World

NONE = -1
_DEPTH_AS_SPEED = 6.0  # overlaps are spelt on the speed scale, at this many units a pixel


@dataclass(frozen=True)
class Contacts:
    touches: Touches
    kind: np.ndarray  # a marker word
    is_joint: np.ndarray
    depth: np.ndarray
    closing: np.ndarray  # relative speed of the touching points along the normal
    sliding: np.ndarray  # and to its left
    ranked: np.ndarray  # (bodies, neighbours): indices, the most pressing first, then NONE


def find_contacts(world: World, neighbours: int) -> Contacts:
    shapes, links = find_touches(world), _link_touches(world)
    touches = joined(shapes, shapes.reversed(), *links)
    is_joint = np.arange(len(touches.gap)) >= 2 * len(shapes.gap)
    is_pivot = np.concatenate([np.zeros(2 * len(shapes.gap), bool), *[world.links["is_pivot"]] * 2])
    own = np.flatnonzero((touches.body >= 0) & (world.shapes["mass"][touches.body] > 0))
    velocity = _velocity_at(world, touches.body, touches.ends.mean(1))
    # A contact's two sides share a point; a joint's far end is the near end of its mirror entry.
    velocity -= _velocity_at(world, touches.other, _far_points(touches, len(world.links)))
    touches, is_joint, is_pivot, velocity = (
        touches.where(own),
        is_joint[own],
        is_pivot[own],
        velocity[own],
    )

    closing, depth = -dot(velocity, touches.normal), -touches.gap * _DEPTH_AS_SPEED
    is_pressed = is_joint | (depth > 0)
    bearing = -dot(world.fall[touches.body, :2], touches.normal)
    urgency = np.where(
        is_joint, np.abs(closing) + np.abs(bearing), closing.clip(0) + bearing.clip(0)
    )
    ranked = _ranked(
        touches.body, np.where(is_pressed, urgency + np.abs(depth), depth), world, neighbours
    )

    is_fixed = world.shapes["mass"][touches.other] == 0
    behind = ranked[np.where(is_fixed, 0, touches.other)]
    backs = (
        (behind != NONE)
        & is_pressed[behind]
        & (dot(touches.normal[behind], touches.normal[:, None]) > 0.5)
    )
    kind = np.select(
        [
            is_pivot,
            is_joint & is_fixed,
            is_joint,
            is_fixed,
            (backs & is_fixed[behind]).any(1),
            backs.any(1),
        ],
        [
            words.PIVOT,
            words.PIN_TO_WALL,
            words.PIN_TO_BODY,
            words.WALL,
            words.BACKED_BY_WALL,
            words.BACKED_BY_BODY,
        ],
        words.LOOSE,
    )
    sliding = dot(velocity, left_of(touches.normal))
    return Contacts(touches, kind, is_joint, depth, closing, sliding, ranked)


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


def _far_points(touches: Touches, links: int) -> np.ndarray:
    points = touches.ends.mean(1)
    first = len(points) - 2 * links
    points[first:] = np.roll(points[first:], links, axis=0)
    return points


def _velocity_at(world: World, shapes: np.ndarray, points: np.ndarray) -> np.ndarray:
    states = world.states[shapes]
    return states[:, 3:5] + states[:, 5:] * left_of(points - states[:, :2])


def _ranked(body: np.ndarray, urgency: np.ndarray, world: World, neighbours: int) -> np.ndarray:
    order = np.lexsort((-urgency, body))
    place = np.arange(len(order)) - body[order].searchsorted(body[order])
    ranked = np.full((world.bodies, neighbours), NONE)
    kept = order[place < neighbours]
    ranked[body[kept], place[place < neighbours]] = kept
    return ranked
