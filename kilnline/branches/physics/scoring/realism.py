"""Whether a rollout still looks like physics, once it has parted from the true one."""

import numpy as np

from kilnline.branches.physics.data.scene import Scene, gyration
from kilnline.branches.physics.geometry.proximity import Crowded, find_touches
from kilnline.branches.physics.geometry.vectors import dot, length
from kilnline.branches.physics.geometry.world import build_world

MEASURES = ("overlap", "joint_stretch", "energy_change")
_EVERY = 5  # frames between looks at overlaps and joints
_USUAL_GRAVITY = 981.0


def measure(given: Scene, links: np.ndarray, states: np.ndarray) -> tuple[float, float, float]:
    """Return the MEASURES of (frames, bodies, 6) states, in pixels, or NaN where none applies.

    Overlap is the summed depth of all overlaps over the number of bodies. Stretch is a joint's
    distance from its length. The change in energy from the last given frame to the last predicted
    one is given as the height by which it would lift all bodies against the usual gravity.
    """
    sampled = states[::-_EVERY]
    world = build_world([(given, links, sampled)])
    try:
        overlap = -find_touches(world).gap.clip(max=0).sum() / world.bodies
    except Crowded:
        overlap = np.nan
    ends = world.ends_of(world.links)
    stretch = np.abs(length(ends[:, 0] - ends[:, 1]) - world.links["length"])
    weight = max(given.bodies["mass"].sum(), 1e-12) * _USUAL_GRAVITY
    gained = _energy(given, states[-1]) - _energy(given, given.states[-1])
    return overlap, stretch.mean() if len(links) else np.nan, gained / weight


def _energy(scene: Scene, frame: np.ndarray) -> float:
    squared_speed = dot(frame[:, 3:5], frame[:, 3:5]) + (frame[:, 5] * gyration(scene.bodies)) ** 2
    return float(scene.bodies["mass"] @ (squared_speed / 2 - frame[:, :2] @ scene.gravity))
