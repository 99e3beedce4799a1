"""The 253 words of the kicks codec."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kilnline.branches.physics.codecs.words.vocabulary import Vocabulary

VOCABULARY = Vocabulary()
Curve = Callable[[np.ndarray], np.ndarray]
_marker = VOCABULARY.add_marker

DISC, BOX, ASK = map(_marker, "obq")
MODES = FREE, REST, KICK = tuple(map(_marker, "frk"))
# What a neighbour is. A "backed" body has something behind it, along the normal.
WALL, LOOSE, BACKED_BY_BODY, BACKED_BY_WALL, PIN_TO_WALL, PIN_TO_BODY, PIVOT = map(
    _marker, "wlmnpjv"
)


@dataclass(frozen=True)
class Scale:
    """Consecutive words for the levels 0, 1, 2... of one quantity."""

    first: int
    size: int
    to_level: Curve
    is_circular: bool = False

    def words(self, values: np.ndarray) -> np.ndarray:
        levels = np.rint(self.to_level(values)).astype(np.int64)
        if self.is_circular:
            return self.first + levels % self.size
        return self.first + levels.clip(0, self.size - 1)


def _scale(capitals: str, size: int, to_level: Curve, is_circular: bool = False) -> Scale:
    run = VOCABULARY.add_run(capitals, size, is_circular)
    return Scale(run.first, size, to_level, is_circular)


# Speeds are logarithmic beyond a few pixels a second. Axes are chosen so that the speeds that
# matter most are positive, and that side gets the finer steps.
_KNEE = 3.0
_ZERO_LEVEL = 39
_STEP_UP = 0.09
_STEP_DOWN = 0.2


def _speed_level(speed: np.ndarray) -> np.ndarray:
    return _ZERO_LEVEL + np.arcsinh(speed / _KNEE) / np.where(speed > 0, _STEP_UP, _STEP_DOWN)


def speed_at(level: np.ndarray) -> np.ndarray:
    steps = level - _ZERO_LEVEL
    return _KNEE * np.sinh(steps * np.where(steps > 0, _STEP_UP, _STEP_DOWN))


SPEED = _scale("STUVW", 129, _speed_level)
DIRECTION = _scale("CD", 32, lambda angle: angle * 16 / np.pi, is_circular=True)
ELASTICITY = _scale("E", 24, lambda product: product * 23)
FRICTION = _scale("F", 11, lambda product: np.sqrt(product) * 10)
MASS_SHARE = _scale("M", 25, lambda share: share * 24)
LEVER = _scale("L", 19, lambda lever: 9 + lever * 5)
FASTEST = float(-speed_at(np.array(-0.5)))  # pixels a second that both signs can reach
