"""Where joints are anchored and how long they are, which scene files leave out.

A pin pulls only along itself. So while nothing presses on a jointed assembly, the momentum that it
gains beyond gravity points along its pin, and those lines cross at the anchor. Where they do not,
the pin's end may still have drawn an arc around it, and its first move was square to the pin.
"""

from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.data.scene import STATIC, Scene, at_rest
from kilnline.branches.physics.geometry.proximity import Touches, find_touches
from kilnline.branches.physics.geometry.vectors import (
    cross,
    dot,
    heading,
    left_of,
    length,
    middle,
    rotated,
    sign,
    unit,
    velocity_at,
)
from kilnline.branches.physics.geometry.world import LINK, World, build_world

UNSEEN_LENGTH = 150.0  # pixels; for a pin that has not swung
_AGREEMENT = 0.5  # pixels; how near most lines must pass to the anchor
MOST_FRAMES = 64
_PARTING = 0.5  # pixels a second; shapes that part faster than this do not press on each other
_SQUARE = 0.1  # the largest cosine between a pin and its end's first move
_LEAST_BULGE = 2.0  # pixels; of an arc, as a standard deviation across its chord
_TOUCHING = 0.01  # pixels
_UNMOVED = 1e-4  # pixels; files round positions to this
_LEAST_PULL = 0.05  # mass times pixels a second; a weaker pull has no clear direction
_LEAST_TURN = 2e-4  # radians; files round velocities, which blurs directions by about 1e-5


class Pulls(NamedTuple):
    """What the frames show of one pin."""

    path: np.ndarray  # (frames, 2): where its moving end was
    # (pulls, 2) each: that end and the pull's direction, in the frames where only the pin acted
    points: np.ndarray
    directions: np.ndarray

    def crossing(self) -> np.ndarray | None:
        """Return the point that most of the pulls aim at, unless they are all parallel."""
        points = self.points
        directions = self.directions
        count = len(points)
        if count < 2:
            return None
        # Each line is crossed with one from a distant frame, which has turned the most.
        partner = (np.arange(count) + count // 2) % count
        turn = cross(directions, directions[partner])
        is_clear = np.abs(turn) > _LEAST_TURN
        if not is_clear.any():
            return None
        along = cross(points[partner] - points, directions[partner])[is_clear] / turn[is_clear]
        candidates = points[is_clear] + along[:, None] * directions[is_clear]
        misses = np.median(np.abs(cross(candidates[:, None] - points, directions)), axis=1)
        good = candidates[misses < _AGREEMENT]
        return np.median(good, axis=0) if len(good) else None


def locate_joints(scene: Scene) -> np.ndarray:
    """Return the scene's joints as LINK records, from the frames that it holds and nothing else."""
    return _located(scene)[0]


def guessed_pins(scene: Scene) -> list[int]:
    """Return the indices of the pins whose static anchor neither header nor frames show."""
    return _located(scene)[1]


def _located(scene: Scene) -> tuple[np.ndarray, list[int]]:
    links, pins = start_links(scene)
    unswung = _place_pins(scene.first(MOST_FRAMES), links, pins) if pins else {}
    measure_lengths(scene, links)
    guess_anchors(links, unswung, UNSEEN_LENGTH)
    return links, list(unswung)


def start_links(scene: Scene) -> tuple[np.ndarray, list[int]]:
    """Return the joints as links with any static end first, and the pins that lack an anchor.

    A static anchor that is not given starts at the joint's other end, which is right for a pivot.
    """
    bodies = scene.joints["bodies"]
    anchors = scene.joints["anchors"]
    flip = (bodies[:, 1] == STATIC)[:, None]
    links = np.zeros(len(scene.joints), LINK)
    links["is_pivot"] = scene.joints["is_pivot"]
    links["bodies"] = np.where(flip, bodies[:, ::-1], bodies)
    links["anchors"] = np.where(flip[..., None], anchors[:, ::-1], anchors)
    is_unknown = (links["bodies"][:, 0] == STATIC) & ~links["anchors"][:, 0].any(-1)
    links["anchors"][is_unknown, 0] = _start(scene, links, 1)[is_unknown]
    return links, np.flatnonzero(is_unknown & ~links["is_pivot"]).tolist()


def move_anchor(links: np.ndarray, pin: int, anchor: np.ndarray) -> None:
    """Set a pin's static anchor, unless that is the pin's own end, so that it has no length."""
    if length(anchor - links["anchors"][pin, 0]) > _AGREEMENT:
        links["anchors"][pin, 0] = anchor


def measure_lengths(scene: Scene, links: np.ndarray) -> None:
    """Give each pin the distance between its ends before frame 1. A pivot has no length."""
    span = _start(scene, links, 1) - _start(scene, links, 0)
    links["length"] = np.where(links["is_pivot"], 0, length(span))


def guess_anchors(links: np.ndarray, directions: dict[int, np.ndarray], pin_length: float) -> None:
    """Hang each of these pins from a point `pin_length` away in its direction."""
    for pin, direction in directions.items():
        links["length"][pin] = pin_length
        links["anchors"][pin, 0] += direction * pin_length


def _start(scene: Scene, links: np.ndarray, end: int) -> np.ndarray:
    """Return where one end of each link was before frame 1."""
    body = links["bodies"][:, end]
    offset = links["anchors"][:, end]
    # A later frame's angle says nothing of the start.
    angle = scene.states[0, body, 2] if scene.first_frame <= 1 else np.zeros(len(links))
    on_body = scene.bodies["position"][body] + rotated(offset, heading(angle))
    return np.where((body == STATIC)[:, None], offset, on_body)


def _place_pins(scene: Scene, links: np.ndarray, pins: list[int]) -> dict[int, np.ndarray]:
    """Fill in the anchors that the frames show. Return the likely direction of each other pin."""
    states = scene.states
    is_unmoved = (np.abs(states[0, :, :2] - scene.bodies["position"]) < _UNMOVED).all()
    began_at_rest = scene.first_frame == 1 and is_unmoved
    if began_at_rest:  # then the first frame shows a pull too
        states = np.concatenate([at_rest(states[:1]), states])
    is_pressed = _pressed(scene, states)
    unswung = {}
    for pin in pins:
        pulls = pulls_of(pin, links, scene, states, is_pressed)
        first_move = np.zeros(2)
        if began_at_rest:
            body = links["bodies"][pin, 1]
            first_move = velocity_at(scene.states[0, [body]], pulls.path[:1])[0]
        anchor = pulls.crossing()
        if anchor is None:
            anchor = _centre(pulls.path, first_move)
        if anchor is not None:
            move_anchor(links, pin, anchor)
        elif len(pulls.directions):
            unswung[pin] = pulls.directions[0]
        else:
            unswung[pin] = unit(_upwards(scene, first_move))
    return unswung


def pulls_of(
    pin: int, links: np.ndarray, scene: Scene, states: np.ndarray, is_pressed: np.ndarray
) -> Pulls:
    """Measure a pin's pulls as the momentum that all that hangs from it gains beyond gravity.

    `is_pressed` is (frames after the first, bodies), and marks the frames that a touch spoils.
    """
    body = links["bodies"][pin, 1]
    offset = links["anchors"][pin, 1]
    assembly = _assembly(links, body)
    gained = np.diff(states[:, :, 3:5], axis=0) - np.multiply(scene.gravity, scene.timestep)
    momentum = gained * scene.bodies["mass"][:, None]
    pulls = momentum[:, assembly].sum(1)
    is_usable = (length(pulls) > _LEAST_PULL) & ~is_pressed[:, assembly].any(1)
    path = states[1:, body, :2] + rotated(offset, heading(states[1:, body, 2]))
    return Pulls(path, path[is_usable], unit(pulls[is_usable]))


def touches_in(scene: Scene, states: np.ndarray) -> tuple[World, Touches]:
    """Return these frames as one world, and the pairs of shapes that touch in them."""
    world = build_world([(scene, np.zeros(0, LINK), states)])
    near = find_touches(world)
    return world, near.take(np.flatnonzero(near.gap < _TOUCHING))


def bodies_in(touches: Touches, states: np.ndarray) -> np.ndarray:
    """Return (frames after the first, bodies): whether the body has one of these touches."""
    frames, bodies = states.shape[:2]
    has_touch = np.isin(np.arange(frames * bodies), [touches.body, touches.other])
    return has_touch.reshape(frames, bodies)[1:]


def _pressed(scene: Scene, states: np.ndarray) -> np.ndarray:
    """Return (frames after the first, bodies): whether a touch may have changed the velocity."""
    world, touches = touches_in(scene, states)
    bodies = len(scene.bodies)
    arriving = world.states.copy()  # with the velocities of the frame before
    arriving[bodies : world.bodies, 3:] = world.states[: world.bodies - bodies, 3:]
    stay_together = _parting(world.states, touches) < _PARTING
    were_closing = _parting(arriving, touches) < 0
    return bodies_in(touches.take(np.flatnonzero(stay_together | were_closing)), states)


def _parting(states: np.ndarray, touches: Touches) -> np.ndarray:
    """Return the speed at which each pair of touching shapes moves apart."""
    point = middle(touches.ends)
    relative = velocity_at(states[touches.body], point) - velocity_at(states[touches.other], point)
    return dot(relative, touches.normal)


def _upwards(scene: Scene, move: np.ndarray) -> np.ndarray:
    """Guess a pin's direction: against gravity, and square to the first move if there was one."""
    up = -np.array(scene.gravity)
    across = left_of(move)
    return across * sign(dot(across, up)) if length(move) > _PARTING else up


def _centre(points: np.ndarray, move: np.ndarray) -> np.ndarray | None:
    """Fit a circle to the points (Kasa, 1976), and return its centre if the fit is clear.

    It must suit the first move too, since a jammed body stretches its pin and draws another arc.
    """
    if len(points) < 4:
        return None
    offsets = points - points.mean(0)
    bulge = np.linalg.svd(offsets, compute_uv=False)[-1]
    if bulge < _LEAST_BULGE * len(points) ** 0.5:
        return None
    centre = np.linalg.lstsq(2 * offsets, dot(offsets, offsets))[0]
    is_oblique = abs(dot(unit(centre - offsets[0]), unit(move))) > _SQUARE
    if length(move) > _PARTING and is_oblique:
        return None
    is_circle = length(offsets - centre).std() < _LEAST_BULGE / 2
    return points.mean(0) + centre if is_circle else None


def _assembly(links: np.ndarray, body: int) -> np.ndarray:
    """Return the body, and all that are joined to it directly or through other bodies."""
    pairs = links["bodies"][links["bodies"][:, 0] != STATIC]
    members = np.array([body])
    while True:
        grown = np.union1d(members, pairs[np.isin(pairs, members).any(1)])
        if len(grown) == len(members):
            return members
        members = grown
