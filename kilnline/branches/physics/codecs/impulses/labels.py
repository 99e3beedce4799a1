"""The impulses in recorded frames, worked out from how the bodies' motion changed.

Scene files hold no impulses. But a body with at most three unknown ones reveals them, and each
that is known leaves one fewer for the body at its other end. Only inertia is assumed.
"""

import numpy as np

from kilnline.branches.physics.codecs.impulses.lines import Lines
from kilnline.branches.physics.codecs.impulses.words import HIT, JOINT
from kilnline.branches.physics.data.scene import gyration
from kilnline.branches.physics.geometry.world import World

_ROUNDS = 8
_LEAST_SPREAD = 0.05  # of a body's lines, as a determinant; nearly parallel ones tell nothing apart
# If more of a body's change than this is left over, something unseen acts on it.
_UNEXPLAINED_SPEED = 0.02
_UNEXPLAINED_SHARE = 0.003


def measure_impulses(world: World, lines: Lines, change: np.ndarray) -> np.ndarray:
    """Return each line's impulse, or NaN where the frames do not tell.

    `change` is the motion that gravity does not explain.
    """
    ones = np.ones(len(world.shapes))
    as_speeds = np.tile(np.column_stack([ones, ones, gyration(world.shapes)]), (2, 1))
    unexplained = change.reshape(-1, 3) * as_speeds
    # An end is one line at one movable body. A body's velocity and its push count as two bodies.
    bodies = lines.slots[:, ::3].ravel() // 3
    effects = lines.effect.reshape(-1, 3) * as_speeds[bodies]
    sizes = np.linalg.norm(effects, axis=1)
    ends = np.flatnonzero(sizes > 0)
    ends = ends[bodies[ends].argsort(kind="stable")]
    impulses = np.full(len(lines.question), np.nan)
    has_changed = np.ones(len(unexplained), bool)
    for _ in range(_ROUNDS):
        # Solve for the bodies with at most three unknown ends, unless that was already tried.
        counts = np.bincount(bodies[ends], minlength=len(unexplained))
        simple = ends[((counts <= 3) & has_changed)[bodies[ends]]]
        owners, starts, row = np.unique(bodies[simple], return_index=True, return_inverse=True)
        column = np.arange(len(simple)) - starts[row]
        directions = np.zeros((len(owners), 3, 3))
        directions[row, column] = effects[simple] / sizes[simple, None]
        found = _shares(directions, unexplained[owners])[row, column] / sizes[simple]
        is_found = np.isfinite(found)
        impulses[simple[is_found] // 2] = found[is_found]

        # Take what is now known out of the change, at both ends of its line.
        is_known = np.isfinite(impulses[ends // 2])
        known = ends[is_known]
        ends = ends[~is_known]
        np.subtract.at(unexplained, bodies[known], effects[known] * impulses[known // 2, None])
        has_changed[:] = False
        has_changed[bodies[known]] = True
    return impulses


def crowding(world: World, lines: Lines) -> np.ndarray:
    """Count the contacts and joints of a line's body and of its neighbours, at the busier end."""
    count = len(world.shapes)
    pairs = lines.pairs(count)
    is_movable = world.shapes["mass"] > 0
    once = pairs[np.isin(lines.question, (HIT, JOINT))]
    own = np.bincount(once.ravel(), minlength=count) * is_movable
    around = own + np.bincount(once.ravel(), own[once[:, ::-1]].ravel(), count) * is_movable
    return around[pairs].max(1)


def _shares(directions: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return how much of each of (bodies, 3, 3) unit directions makes up the (bodies, 3) change.

    A direction may be zero. The result is NaN where least squares gives no clear answer.
    """
    gram = directions @ directions.mT
    gram[:, range(3), range(3)] = 1
    is_clear = np.linalg.det(gram) > _LEAST_SPREAD
    gram[~is_clear] = np.eye(3)
    shares = np.linalg.solve(gram, directions @ change[..., None])
    unexplained = np.linalg.norm(change - (directions.mT @ shares)[..., 0], axis=1)
    allowed = _UNEXPLAINED_SPEED + _UNEXPLAINED_SHARE * np.linalg.norm(change, axis=1)
    return np.where((is_clear & (unexplained < allowed))[:, None], shares[..., 0], np.nan)
