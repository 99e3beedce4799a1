"""Where joints are anchored and how long they are, which scene files leave out.

A pin pulls only along itself. So while nothing presses on a jointed assembly, the momentum that it
gains beyond gravity points along its pin, and those lines cross at the anchor. Where they do not,
the pin's end may still have drawn an arc around it, and its first move was square to the pin.
"""

import numpy as np

from kilnline.branches.physics.data.scene import STATIC, Scene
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
from kilnline.branches.physics.geometry.world import LINK, build_world

_UNSEEN_LENGTH = 150.0  # pixels; for a pin that has not swung
_AGREEMENT = 0.5  # pixels; how near most lines must pass to the anchor
_MOST_FRAMES = 64
_PARTING = 0.5  # pixels a second; shapes that part faster than this do not press on each other
_SQUARE = 0.1  # the largest cosine between a pin and its end's first move
_LEAST_BULGE = 2.0  # pixels; of an arc, as a standard deviation across its chord


def locate_joints(scene: Scene, as_at_first: bool = False) -> np.ndarray:
    """The scene's joints as links, from the frames that it holds and nothing else.

    `as_at_first` follows release 0.1, for its models. There any touch spoils a frame, arcs are not
    used, and a pin that has not swung takes the median length of the others.
    """
    return _located(scene, as_at_first and scene.first_frame == 1)[0]


def guessed_pins(scene: Scene) -> list[int]:
    """The joints whose static anchor neither the header nor the frames show."""
    return _located(scene, False)[1]


def _located(scene: Scene, as_at_first: bool) -> tuple[np.ndarray, list[int]]:
    links = np.zeros(len(scene.joints), LINK)
    if not len(links):
        return links, []
    links["is_pivot"] = scene.joints["is_pivot"]
    flip = (scene.joints["bodies"][:, 1] == STATIC)[:, None]  # put the static end first
    links["bodies"] = np.where(flip, scene.joints["bodies"][:, ::-1], scene.joints["bodies"])
    anchors = scene.joints["anchors"]
    links["anchors"] = np.where(flip[..., None], anchors[:, ::-1], anchors)
    unknown = np.flatnonzero((links["bodies"][:, 0] == STATIC) & ~links["anchors"][:, 0].any(-1))
    early = scene.first(_MOST_FRAMES)
    unswung = _place_static_anchors(early, links, unknown, as_at_first) if len(unknown) else {}
    links["length"] = length(_start(scene, links, 1) - _start(scene, links, 0)) * ~links["is_pivot"]
    measured = [
        links["length"][at] for at in unknown if at not in unswung and links["length"][at] > 1
    ]
    for at, direction in unswung.items():
        links["length"][at] = np.median(measured) if measured and as_at_first else _UNSEEN_LENGTH
        links["anchors"][at, 0] += direction * links["length"][at]
    return links, list(unswung)


def _start(scene: Scene, links: np.ndarray, end: int) -> np.ndarray:
    """Where one end of each link was before frame 1."""
    body, offset = links["bodies"][:, end], links["anchors"][:, end]
    angle = scene.states[0, body, 2] * (scene.first_frame <= 1)  # a later one says nothing of it
    on_body = scene.bodies["position"][body] + rotated(offset, heading(angle))
    return np.where((body == STATIC)[:, None], offset, on_body)


def _place_static_anchors(
    scene: Scene, links: np.ndarray, unknown: np.ndarray, as_at_first: bool
) -> dict[int, np.ndarray]:
    """Fill in anchors. Returns the direction of each pin whose anchor the frames don't show."""
    links["anchors"][unknown, 0] = _start(scene, links, 1)[unknown]
    states = scene.states
    is_unmoved = (np.abs(states[0, :, :2] - scene.bodies["position"]) < 1e-4).all()
    began_at_rest = scene.first_frame == 1 and is_unmoved and not as_at_first
    if began_at_rest:
        states = np.concatenate([states[:1] * (1, 1, 1, 0, 0, 0), states])
    is_pressed = _pressed(scene, states, as_at_first)
    gained = np.diff(states[:, :, 3:5], axis=0) - np.multiply(scene.gravity, scene.timestep)
    momentum = gained * scene.bodies["mass"][:, None]
    unswung = {}
    for at in unknown[~links["is_pivot"][unknown]]:
        body, offset = links["bodies"][at, 1], links["anchors"][at, 1]
        assembly = _assembly(links, body)
        pulls = momentum[:, assembly].sum(1)
        usable = (length(pulls) > 0.05) & ~is_pressed[:, assembly].any(1)
        points = states[1:, body, :2] + rotated(offset, heading(states[1:, body, 2]))
        anchor = _crossing(points[usable], unit(pulls[usable]))
        move = velocity_at(scene.states[0, [body]], points[:1])[0] if began_at_rest else np.zeros(2)
        if anchor is None and not as_at_first:
            anchor = _centre(points, move)
        if anchor is None:
            unswung[int(at)] = unit(pulls[usable][0] if usable.any() else _upwards(scene, move))
        elif length(anchor - links["anchors"][at, 0]) > _AGREEMENT:
            links["anchors"][at, 0] = anchor
    return unswung


def _pressed(scene: Scene, states: np.ndarray, by_any_touch: bool) -> np.ndarray:
    """(frames after the first, bodies): whether a touch may have changed the body's velocity."""
    frames, count = states.shape[:2]
    world = build_world([(scene, np.zeros(0, LINK), states)])
    touches = find_touches(world)
    presses = touches.gap < 0.01
    if not by_any_touch:
        earlier = world.states.copy()
        earlier[count : world.bodies, 3:] = world.states[: world.bodies - count, 3:]
        now, before = (_parting(one, touches) for one in (world.states, earlier))
        presses &= (now < _PARTING) | (before < 0)
    shapes = [touches.body[presses], touches.other[presses]]
    return np.isin(np.arange(frames * count), shapes).reshape(frames, -1)[1:]


def _parting(states: np.ndarray, touches: Touches) -> np.ndarray:
    near, far = (
        velocity_at(states[one], middle(touches.ends)) for one in (touches.body, touches.other)
    )
    return dot(near - far, touches.normal)


def _upwards(scene: Scene, move: np.ndarray) -> np.ndarray:
    """Against gravity, and square to the first move if there was one."""
    up, across = -np.array(scene.gravity), left_of(move)
    return across * sign(dot(across, up)) if length(move) > _PARTING else up


def _centre(points: np.ndarray, move: np.ndarray) -> np.ndarray | None:
    """Of the circle through the points (Kasa, 1976), if they clearly lie on one that suits the
    first move. A jammed body stretches its pin, and can then draw some other arc."""
    if len(points) < 4:
        return None
    offsets = points - points.mean(0)
    if np.linalg.svd(offsets, compute_uv=False)[-1] < _LEAST_BULGE * len(points) ** 0.5:
        return None
    centre = np.linalg.lstsq(2 * offsets, dot(offsets, offsets))[0]
    if length(move) > _PARTING and abs(dot(unit(centre - offsets[0]), unit(move))) > _SQUARE:
        return None
    return points.mean(0) + centre if length(offsets - centre).std() < _LEAST_BULGE / 2 else None


def _assembly(links: np.ndarray, body: int) -> np.ndarray:
    pairs = links["bodies"][links["bodies"][:, 0] != STATIC]
    members = np.array([body])
    while len(grown := np.union1d(members, pairs[np.isin(pairs, members).any(1)])) > len(members):
        members = grown
    return members


def _crossing(points: np.ndarray, directions: np.ndarray) -> np.ndarray | None:
    """The point that most of the lines pass through, if they are not all parallel."""
    if len(points) < 2:
        return None
    other = (np.arange(len(points)) + len(points) // 2) % len(points)
    turn = cross(directions, directions[other])
    clear = np.abs(turn) > 2e-4  # files round velocities, which blurs directions by about 1e-5
    if not clear.any():
        return None
    along = cross(points[other] - points, directions[other])[clear] / turn[clear]
    candidates = points[clear] + along[:, None] * directions[clear]
    misses = np.median(np.abs(cross(candidates[:, None] - points, directions)), axis=1)
    good = candidates[misses < _AGREEMENT]
    return np.median(good, axis=0) if len(good) else None
