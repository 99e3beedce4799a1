"""Which shapes touch or nearly touch, where, and along what normal. No motion is involved."""

from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.data.scene import is_round
from kilnline.branches.physics.geometry.vectors import (
    cross,
    dot,
    heading,
    larger,
    left_of,
    length,
    pair,
    rotated,
    sign,
    unit,
)
from kilnline.branches.physics.geometry.world import World
from kilnline.core.errors import KilnlineError

REACH = 0.5  # pixels; shapes further apart are not described
_FLAT = 0.15  # pixels; a second corner this near a face counts as touching it
MAX_PAIRS = 1_000_000  # near one another in one frame of one scene
MAX_PAIRS_OF_POINTS = 200_000  # where every pair is then asked about, many times
_PAIRS_AT_ONCE = 1_000_000


class Crowded(KilnlineError):
    group = 0  # of the world; in a rollout, which scene it is


def crowded(most: int, group: int) -> Crowded:
    error = Crowded(
        f"more than {most:,} pairs of shapes overlap or nearly touch in one frame. "
        "Move the bodies apart, or use fewer. If lengths are not in pixels, give a scale."
    )
    error.group = group
    return error


class Touches(NamedTuple):
    body: np.ndarray
    other: np.ndarray
    normal: np.ndarray  # from the other towards the body
    gap: np.ndarray  # negative where they overlap
    ends: np.ndarray  # (touches, 2, 2): the ends of the touching edge; equal for a point

    def take(self, chosen: np.ndarray) -> "Touches":
        return Touches(*(column.take(chosen, 0) for column in self))

    def reversed(self) -> "Touches":
        return Touches(self.other, self.body, -self.normal, self.gap, self.ends)


def joined(*parts: Touches) -> Touches:
    return Touches(*map(np.concatenate, zip(*parts, strict=True)))


class _Boxes(NamedTuple):
    centre: np.ndarray
    axis: np.ndarray
    half: np.ndarray
    radius: np.ndarray

    def take(self, chosen: np.ndarray) -> "_Boxes":
        return _Boxes(*(column.take(chosen, 0) for column in self))

    def extent(self, direction: np.ndarray) -> np.ndarray:
        along, across = dot(self.axis, direction), cross(self.axis, direction)
        return self.half[:, 0] * np.abs(along) + self.half[:, 1] * np.abs(across)


def find_touches(world: World) -> Touches:
    """Each pair once."""
    discs, boxes = _near_pairs(world, MAX_PAIRS)
    normal, gap, point = _disc_and_box(*discs[2:])
    first = Touches(*discs[:2], normal, gap, np.stack([point, point], axis=1))
    normal, gap, ends, gaps, _ = _box_and_box(*boxes[2:])
    nearer = np.where((gaps[1] < gaps[0])[:, None], *ends[::-1])
    ends = np.where((gaps > _FLAT)[..., None], nearer, ends)
    touches = joined(first, Touches(*boxes[:2], normal, gap, ends.swapaxes(0, 1)))
    return touches.take(np.flatnonzero(touches.gap < REACH))


def find_points(world: World, reach: float) -> Touches:
    """Each point at which two shapes are within `reach`: two where edges lie along each other.

    Here `ends` holds the point on the body's outline, then that on the other's.
    """
    discs, boxes = _near_pairs(world, MAX_PAIRS_OF_POINTS)
    normal, gap, point = _disc_and_box(*discs[2:])
    across = point - normal * gap[:, None]
    parts = [Touches(*discs[:2], normal, gap, np.stack([point, across], axis=1))]
    normal, least, ends, gaps, is_own_edge = _box_and_box(*boxes[2:])
    for end, gap in zip(ends, np.maximum(gaps, least), strict=True):
        inwards = np.where(is_own_edge, boxes[2].radius, -boxes[3].radius - gap)
        point = end - normal * inwards[:, None]
        across = point - normal * gap[:, None]
        parts.append(Touches(*boxes[:2], normal, gap, np.stack([point, across], axis=1)))
    points = joined(*parts)
    return points.take(np.flatnonzero(points.gap < reach))


def _near_pairs(world: World, most: int) -> list[tuple[np.ndarray, np.ndarray, _Boxes, _Boxes]]:
    """Indices and shapes of the pairs whose first is a disc, then of the pairs of boxes."""
    shapes = world.shapes
    columns = (world.states[:, :2], heading(world.states[:, 2]), shapes["half"], shapes["radius"])
    boxes = _Boxes(*map(np.ascontiguousarray, columns))
    first, second = _overlapping_bounds(boxes, world.groups, world.bodies, most)
    rounds = is_round(shapes)
    first, second = np.where(rounds[second], (second, first), (first, second))
    pairs = [(first[chosen], second[chosen]) for chosen in (rounds[first], ~rounds[first])]
    return [(body, other, boxes.take(body), boxes.take(other)) for body, other in pairs]


def _overlapping_bounds(
    boxes: _Boxes, groups: np.ndarray, bodies: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sweep along x, so that the work grows with the near pairs rather than with all pairs."""
    extents = pair(*map(boxes.extent, np.eye(2)))
    extents += (boxes.radius + REACH / 2)[:, None]
    low, high = boxes.centre - extents, boxes.centre + extents
    # Complex numbers sort by their real part first, which keeps the groups apart exactly.
    starts = groups + 1j * low[:, 0]
    order = starts.argsort(kind="stable")
    stops = starts[order].searchsorted((groups + 1j * high[:, 0])[order])
    counts = np.maximum(stops - np.arange(len(order)) - 1, 0)
    bottom, top = low[order, 1], high[order, 1]
    cuts = counts.cumsum().searchsorted(np.arange(_PAIRS_AT_ONCE, counts.sum(), _PAIRS_AT_ONCE))
    firsts, seconds, found = [], [], np.zeros(groups.max() + 1, int)
    for chosen in np.split(np.arange(len(order)), cuts):
        some = counts[chosen]
        earlier = chosen.repeat(some)
        later = earlier + 1 + np.arange(len(earlier)) - (some.cumsum() - some).repeat(some)
        near = np.flatnonzero((bottom[earlier] < top[later]) & (bottom[later] < top[earlier]))
        a, b = order[earlier[near]], order[later[near]]
        has_body = np.minimum(a, b) < bodies
        firsts.append(a[has_body])
        seconds.append(b[has_body])
        found += np.bincount(groups[firsts[-1]], minlength=len(found))
        if found.max() > most:
            raise crowded(most, int(found.argmax()))
    return np.concatenate(firsts), np.concatenate(seconds)


def _larger_axis(a: np.ndarray) -> np.ndarray:
    is_y = a[:, 1] > a[:, 0]
    return pair(~is_y, is_y)


def _disc_and_box(disc: _Boxes, box: _Boxes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    offset = disc.centre - box.centre
    local = pair(dot(offset, box.axis), cross(box.axis, offset))
    beyond = np.abs(local) - box.half
    is_inside = larger(beyond) < 0
    nearest_face = _larger_axis(beyond)
    outward = np.where(is_inside[:, None], nearest_face, unit(beyond.clip(0))) * sign(local)
    distance = np.where(is_inside, larger(beyond), length(beyond.clip(0)))
    normal = rotated(outward, box.axis)
    point = disc.centre - normal * disc.radius[:, None]
    return normal, distance - disc.radius - box.radius, point


def _box_and_box(a: _Boxes, b: _Boxes) -> tuple[np.ndarray, ...]:
    """The face of greatest separation, and the other box's nearest edge clipped to that face.

    Returns the normal, the gap, that edge's two ends and their gaps, and whether it is `a`'s.
    """
    offset = a.centre - b.centre
    axes = np.stack([a.axis, left_of(a.axis), b.axis, left_of(b.axis)])
    separations = np.abs(dot(offset, axes)) - a.extent(axes) - b.extent(axes)
    best, rows = separations.argmax(0), np.arange(len(offset))
    normal = axes[best, rows] * sign(dot(axes[best, rows], offset))[:, None]
    both = _Boxes(*map(np.concatenate, zip(a, b, strict=True)))
    face, edge = (both.take(rows + len(rows) * side) for side in (best >= 2, best < 2))
    outward = normal * np.where(best >= 2, 1, -1)[:, None]
    along = left_of(outward)

    facing = pair(dot(edge.axis, outward), cross(edge.axis, outward))
    which = _larger_axis(np.abs(facing))
    middle = edge.centre - rotated(which * sign(facing) * edge.half, edge.axis)
    reach = rotated((1 - which) * edge.half, edge.axis)
    place, spread = dot(middle - face.centre, along), dot(reach, along)
    width = face.extent(along)
    limits = (np.array([[-1.0], [1.0]]) * width - place) / (
        sign(spread) * np.abs(spread).clip(1e-9)
    )
    ends = middle + limits.clip(-1, 1)[..., None] * reach
    gaps = dot(ends - face.centre, outward) - face.extent(outward) - a.radius - b.radius
    return normal, separations[best, rows] - a.radius - b.radius, ends, gaps, best >= 2
