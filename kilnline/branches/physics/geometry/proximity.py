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
from kilnline.core.errors import KilnlineError, Wording

REACH = 0.5  # pixels; shapes further apart are not described
_FLAT = 0.15  # pixels; a second corner this near a face counts as touching it
MAX_PAIRS = 1_000_000  # near one another in one frame of one scene
MAX_PAIRS_OF_POINTS = 200_000  # where every pair is then asked about, many times
_PAIRS_AT_ONCE = 1_000_000


class Crowded(KilnlineError):
    group = 0  # of the world; in a rollout, which scene it is


def crowded(most: int, group: int) -> Crowded:
    error = Crowded(
        Wording(
            f"more than {most:,} pairs of shapes overlap or nearly touch in one frame. "
            "Move the bodies apart, or use fewer. If lengths are not in pixels, give a scale."
        )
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
    """Shapes as boxes with rounded edges. `axis` is the unit vector along a box's width."""

    centre: np.ndarray
    axis: np.ndarray
    half: np.ndarray
    radius: np.ndarray

    def take(self, chosen: np.ndarray) -> "_Boxes":
        return _Boxes(*(column.take(chosen, 0) for column in self))

    def extent(self, direction: np.ndarray) -> np.ndarray:
        """Return how far each box, without its rounding, reaches from its centre that way."""
        along = dot(self.axis, direction)
        across = cross(self.axis, direction)
        return self.half[:, 0] * np.abs(along) + self.half[:, 1] * np.abs(across)


class _Pairs(NamedTuple):
    """Pairs of shapes whose bounds overlap: their indices in the world, and their outlines."""

    body: np.ndarray
    other: np.ndarray
    body_boxes: _Boxes
    other_boxes: _Boxes


class _EdgeOnFace(NamedTuple):
    """How two boxes meet: an edge of one, clipped to the width of the other's nearest face."""

    normal: np.ndarray
    gap: np.ndarray
    ends: np.ndarray  # (2 ends, pairs, 2), of the edge
    end_gaps: np.ndarray  # (2 ends, pairs)
    is_bodys_edge: np.ndarray


def find_touches(world: World) -> Touches:
    """Return each pair of shapes within REACH of each other, once."""
    discs, boxes = _near_pairs(world, MAX_PAIRS)
    normal, gap, point = _disc_and_box(discs.body_boxes, discs.other_boxes)
    of_discs = Touches(discs.body, discs.other, normal, gap, np.stack([point, point], axis=1))

    edge = _box_and_box(boxes.body_boxes, boxes.other_boxes)
    second_is_nearer = edge.end_gaps[1] < edge.end_gaps[0]
    nearer = np.where(second_is_nearer[:, None], edge.ends[1], edge.ends[0])
    # Unless the edge lies flat on the face, only its nearer corner touches.
    ends = np.where((edge.end_gaps > _FLAT)[..., None], nearer, edge.ends)
    of_boxes = Touches(boxes.body, boxes.other, edge.normal, edge.gap, ends.swapaxes(0, 1))

    touches = joined(of_discs, of_boxes)
    return touches.take(np.flatnonzero(touches.gap < REACH))


def find_points(world: World, reach: float) -> Touches:
    """Return each point at which two shapes are within `reach`: two where an edge lies on a face.

    Here `ends` holds the point on the body's outline, then that on the other's.
    """
    discs, boxes = _near_pairs(world, MAX_PAIRS_OF_POINTS)
    normal, gap, point = _disc_and_box(discs.body_boxes, discs.other_boxes)
    parts = [_at_point(discs, normal, gap, point)]
    edge = _box_and_box(boxes.body_boxes, boxes.other_boxes)
    for end, gap in zip(edge.ends, np.maximum(edge.end_gaps, edge.gap), strict=True):
        to_outline = np.where(
            edge.is_bodys_edge, boxes.body_boxes.radius, -boxes.other_boxes.radius - gap
        )
        point = end - edge.normal * to_outline[:, None]
        parts.append(_at_point(boxes, edge.normal, gap, point))
    points = joined(*parts)
    return points.take(np.flatnonzero(points.gap < reach))


def _at_point(pairs: _Pairs, normal: np.ndarray, gap: np.ndarray, point: np.ndarray) -> Touches:
    across = point - normal * gap[:, None]
    return Touches(pairs.body, pairs.other, normal, gap, np.stack([point, across], axis=1))


def _near_pairs(world: World, most: int) -> tuple[_Pairs, _Pairs]:
    """Return the near pairs that have a disc, with the disc first, and then those of two boxes."""
    shapes = world.shapes
    columns = (world.states[:, :2], heading(world.states[:, 2]), shapes["half"], shapes["radius"])
    boxes = _Boxes(*map(np.ascontiguousarray, columns))
    first, second = _overlapping_bounds(boxes, world.groups, world.bodies, most)
    is_disc = is_round(shapes)
    first, second = np.where(is_disc[second], (second, first), (first, second))

    def pairs(chosen: np.ndarray) -> _Pairs:
        body = first[chosen]
        other = second[chosen]
        return _Pairs(body, other, boxes.take(body), boxes.take(other))

    return pairs(is_disc[first]), pairs(~is_disc[first])


def _overlapping_bounds(
    boxes: _Boxes, groups: np.ndarray, bodies: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of one group, at least one of them a body, whose bounding boxes overlap.

    It sweeps along x, so that the work grows with the near pairs rather than with all pairs.
    """
    extents = pair(*map(boxes.extent, np.eye(2)))
    extents += (boxes.radius + REACH / 2)[:, None]
    low = boxes.centre - extents
    high = boxes.centre + extents

    # Complex numbers sort by their real part first, which keeps the groups apart exactly.
    starts = groups + 1j * low[:, 0]
    order = starts.argsort(kind="stable")
    stops = starts[order].searchsorted((groups + 1j * high[:, 0])[order])
    # In that order, a shape overlaps along x with so many of those that follow it.
    followers = np.maximum(stops - np.arange(len(order)) - 1, 0)
    bottom = low[order, 1]
    top = high[order, 1]

    chunk_ends = np.arange(_PAIRS_AT_ONCE, followers.sum(), _PAIRS_AT_ONCE)
    chunks = np.split(np.arange(len(order)), followers.cumsum().searchsorted(chunk_ends))
    firsts = []
    seconds = []
    pairs_in_group = np.zeros(groups.max() + 1, int)
    for chunk in chunks:
        earlier = chunk.repeat(followers[chunk])
        later = earlier + 1 + places_in_runs(followers[chunk])
        near = np.flatnonzero((bottom[earlier] < top[later]) & (bottom[later] < top[earlier]))
        first = order[earlier[near]]
        second = order[later[near]]
        has_body = np.minimum(first, second) < bodies
        firsts.append(first[has_body])
        seconds.append(second[has_body])
        pairs_in_group += np.bincount(groups[firsts[-1]], minlength=len(pairs_in_group))
        if pairs_in_group.max() > most:
            raise crowded(most, int(pairs_in_group.argmax()))
    return np.concatenate(firsts), np.concatenate(seconds)


def places_in_runs(lengths: np.ndarray) -> np.ndarray:
    """Count from 0 within consecutive runs of these lengths: [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) - starts.repeat(lengths)


def _larger_axis(a: np.ndarray) -> np.ndarray:
    """Return (1, 0) where x is at least y, and (0, 1) elsewhere."""
    is_y = a[:, 1] > a[:, 0]
    return pair(~is_y, is_y)


def _disc_and_box(disc: _Boxes, box: _Boxes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the normal towards the disc, the gap, and the disc's point nearest to the box."""
    offset = disc.centre - box.centre
    local = pair(dot(offset, box.axis), cross(box.axis, offset))
    beyond = np.abs(local) - box.half  # how far the centre lies outside each pair of faces
    is_inside = larger(beyond) < 0
    nearest_face = _larger_axis(beyond)
    outward = np.where(is_inside[:, None], nearest_face, unit(beyond.clip(0))) * sign(local)
    distance = np.where(is_inside, larger(beyond), length(beyond.clip(0)))
    normal = rotated(outward, box.axis)
    point = disc.centre - normal * disc.radius[:, None]
    return normal, distance - disc.radius - box.radius, point


def _box_and_box(a: _Boxes, b: _Boxes) -> _EdgeOnFace:
    """Find the face of greatest separation, and clip the other box's nearest edge to it."""
    # The separating axis test, over the normals of both boxes' faces.
    offset = a.centre - b.centre
    axes = np.stack([a.axis, left_of(a.axis), b.axis, left_of(b.axis)])
    separations = np.abs(dot(offset, axes)) - a.extent(axes) - b.extent(axes)
    best = separations.argmax(0)
    rows = np.arange(len(offset))
    normal = axes[best, rows] * sign(dot(axes[best, rows], offset))[:, None]
    gap = separations[best, rows] - a.radius - b.radius

    # One box of each pair gives the face, and the other the edge.
    b_has_face = best >= 2
    both = _Boxes(*map(np.concatenate, zip(a, b, strict=True)))
    face = both.take(np.where(b_has_face, rows + len(rows), rows))
    edge = both.take(np.where(b_has_face, rows, rows + len(rows)))
    outward = normal * np.where(b_has_face, 1, -1)[:, None]
    along = left_of(outward)

    # The edge that looks most directly at the face runs from middle - reach to middle + reach.
    facing = pair(dot(edge.axis, outward), cross(edge.axis, outward))
    side = _larger_axis(np.abs(facing))
    middle = edge.centre - rotated(side * sign(facing) * edge.half, edge.axis)
    reach = rotated((1 - side) * edge.half, edge.axis)

    # Where it passes the face's two corners, as multiples of `reach`.
    corners = np.array([[-1.0], [1.0]]) * face.extent(along)
    place = dot(middle - face.centre, along)
    spread = dot(reach, along)
    limits = (corners - place) / (sign(spread) * np.abs(spread).clip(1e-9))
    ends = middle + limits.clip(-1, 1)[..., None] * reach
    end_gaps = dot(ends - face.centre, outward) - face.extent(outward) - a.radius - b.radius
    return _EdgeOnFace(normal, gap, ends, end_gaps, is_bodys_edge=b_has_face)
