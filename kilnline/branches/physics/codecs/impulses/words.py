"""The 253 words of the impulses codec, and how a question is put in four of them.

A question is about two speeds. Only their proportion is written, and the answer is a multiple of
one of them, so the same few words serve a creeping box and a cannon ball alike.
"""

import numpy as np

from kilnline.branches.physics.codecs.words.vocabulary import Vocabulary

VOCABULARY = Vocabulary()
QUESTIONS = HIT, RUB, PUSH, JOINT = tuple(map(VOCABULARY.add_marker, "hrpj"))
# Which of the two speeds is the larger, and its sign: first +, first -, second +, second -.
LEADS = tuple(map(VOCABULARY.add_marker, "abcd"))
NUMBER = VOCABULARY.add_run("ABCDEFGHIJ", 245)
LEVELS_IN_ONE = 240  # of an elasticity, or of the square root of a friction
_MIDDLE = NUMBER.size // 2
_LARGEST_ANSWER = 2.0
_LOG_STEP = 0.04
_DEPTH_STRIDE = 6
_TINY = 1e-12


def fraction_level(value: np.ndarray) -> np.ndarray:
    """Return the level of a value from 0 to 1."""
    return _level(value * LEVELS_IN_ONE)


def depth_level(pixels: np.ndarray) -> np.ndarray:
    """Return an overlap's level. Only every few are used, as each means more questions to ask."""
    levels = _MIDDLE + np.log(pixels.clip(_TINY)) / _LOG_STEP
    return _level(_DEPTH_STRIDE * np.rint(levels / _DEPTH_STRIDE))


def logarithmic_at(level: np.ndarray) -> np.ndarray:
    return np.exp((level - _MIDDLE) * _LOG_STEP)


def _level(value: np.ndarray) -> np.ndarray:
    return np.rint(value).clip(0, NUMBER.size - 1).astype(np.intp)


def proportion(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lead, the level of the smaller speed over the larger, and the answer's unit."""
    is_second = np.abs(second) > np.abs(first)
    larger = np.where(is_second, second, first)
    unit = np.abs(larger)
    level = (first + second - larger) * _MIDDLE / (unit + _TINY) + (_MIDDLE + 0.5)
    return 2 * is_second + (larger < 0), level.astype(np.intp), unit


def rub_proportion(
    sliding: np.ndarray, pressing: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Do as `proportion` for friction, mirrored so that the body slides forwards.

    The two speeds often differ a hundredfold, so their ratio is written on a logarithmic scale,
    and the unit is the smaller one.
    """
    size = np.abs(sliding) + _TINY
    pressing = np.abs(pressing) + _TINY
    level = _level(_MIDDLE + np.log(pressing / size) / _LOG_STEP)
    return np.zeros_like(level), level, np.copysign(np.minimum(size, pressing), sliding)


def answer_level(multiple: np.ndarray) -> np.ndarray:
    """Return the level of a multiple of the unit, not yet rounded. `multiple_at` undoes it."""
    return _MIDDLE * (1 + multiple / _LARGEST_ANSWER)


def multiple_at(level: np.ndarray) -> np.ndarray:
    return (level / _MIDDLE - 1) * _LARGEST_ANSWER


def prompt_words(
    question: np.ndarray, detail: np.ndarray, lead: np.ndarray, level: np.ndarray
) -> np.ndarray:
    return np.column_stack([question, NUMBER.first + detail, LEADS[0] + lead, NUMBER.first + level])
