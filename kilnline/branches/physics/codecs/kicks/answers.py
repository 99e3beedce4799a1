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
    """Return (bodies, 6): the kick and then the push, each in the prompt's three axes."""
    return np.einsum("bij,bkj->bki", axes, np.stack([kick, push], axis=1)).reshape(-1, SPEEDS)


def write_answers(axes: np.ndarray, speeds: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """Return the true answers' words, given those speeds and the velocity after them."""
    is_free = np.abs(speeds).max(1) < STILL
    remaining = np.column_stack([np.einsum("bij,bj->bi", axes, velocity), speeds[:, 3:]])
    is_at_rest = np.abs(remaining).max(1) < STILL
    mode = np.select([is_free, is_at_rest], [FREE, REST], KICK)
    speed_words = np.where((mode == KICK)[:, None], SPEED.words(speeds), NO_WORD)
    return np.column_stack([mode, speed_words])


def apply_answers(
    axes: np.ndarray, mode: np.ndarray, speeds: np.ndarray, falling: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the new velocity and the push. `falling` is the velocity from gravity alone."""
    inverse = axes / (axes**2).sum(-1, keepdims=True)  # the rows are orthogonal
    answered = (speeds * (mode == KICK)[:, None]).reshape(-1, 2, 3)
    kick, push = np.einsum("bij,bki->kbj", inverse, answered)
    return (falling + kick) * (mode != REST)[:, None], push
