"""What the model writes: how a body's motion departs from inertia and gravity.

FREE: it does not. REST: the body stops. KICK: six speeds follow. The first three are added to the
velocity; the others are a push, which moves the body in the next frame only, as when overlapping
shapes are eased apart.
"""

import numpy as np

from kilnline.branches.physics.codecs.kicks.words import FREE, KICK, REST, SPEED
from kilnline.branches.physics.codecs.words.vocabulary import NO_WORD

SPEEDS = 6
STILL = 0.3  # pixels a second; a smaller change is no change


def measure_speeds(axes: np.ndarray, kick: np.ndarray, push: np.ndarray) -> np.ndarray:
    return np.einsum("bij,bkj->bki", axes, np.stack([kick, push], axis=1)).reshape(-1, SPEEDS)


def write_answers(axes: np.ndarray, speeds: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """The true answers, given the speeds of the kick and push, and the velocity after them."""
    is_free = np.abs(speeds).max(1) < STILL
    remaining = np.column_stack([np.einsum("bij,bj->bi", axes, velocity), speeds[:, 3:]])
    mode = np.select([is_free, np.abs(remaining).max(1) < STILL], [FREE, REST], KICK)
    return np.column_stack([mode, np.where((mode == KICK)[:, None], SPEED.words(speeds), NO_WORD)])


def apply_answers(
    axes: np.ndarray, mode: np.ndarray, speeds: np.ndarray, falling: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The new velocity and the push. `falling` is the velocity that gravity alone would give."""
    inverse = axes / (axes**2).sum(-1, keepdims=True)  # the rows are orthogonal
    spoken = (speeds * (mode == KICK)[:, None]).reshape(-1, 2, 3)
    kick, push = np.einsum("bij,bki->kbj", inverse, spoken)
    return (falling + kick) * (mode != REST)[:, None], push
