"""Asking for the impulse on every line, in several passes a frame, and integrating the answers.

Each question is about one line alone, given what the other lines have done so far. Its answer
replaces that line's last one, and goes to both bodies. This is the order of work of sequential
impulses (Catto, 2005), with the model in the place of every law of contact. Iterating a learned
answer follows Rubanova et al. (2022), and one impulse a contact Sharma and Fink (2025).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.codecs.impulses.codec import ImpulseCodec
from kilnline.branches.physics.codecs.impulses.lines import Lines, find_lines, motion_of
from kilnline.branches.physics.codecs.impulses.words import PUSH, RUB, proportion, rub_proportion
from kilnline.branches.physics.data.scene import POSE, VELOCITY, Scene
from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.geometry.world import World, build_world

_REHEARSED = 8  # given frames that are asked about, for the impulses that they leave pending
_TOUCHING = 1e-9  # pixels
_FASTEST = 1e6  # pixels a second; a bad model's answers can grow without end
# From questions, details, leads and levels to the answers, as multiples of their units.
Answerer = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class _Memory(NamedTuple):
    """The last frame's impulses, from which this frame's passes start."""

    names: np.ndarray  # sorted, and ending with one that no line has
    impulses: np.ndarray
    bodies: np.ndarray

    @classmethod
    def of(cls, names: np.ndarray, impulses: np.ndarray, bodies: np.ndarray) -> "_Memory":
        order = names.argsort()
        last = np.iinfo(np.int64).max
        return cls(np.append(names[order], last), np.append(impulses[order], 0), bodies[order])

    def recall(self, names: np.ndarray) -> np.ndarray:
        """Return the impulse that each of these lines had, or 0 for a new line."""
        at = self.names.searchsorted(names)
        return self.impulses[at] * (self.names[at] == names)


def roll_out(
    scenes: Sequence[Scene], frames: int, codec: ImpulseCodec, answer: Answerer
) -> list[np.ndarray]:
    """Return the next `frames` states of each scene. All bodies of all scenes step together."""
    world = build_world([(scene, locate_joints(scene), scene.states[-1:]) for scene in scenes])
    states = world.states[: world.bodies]
    sizes = [len(scene.bodies) for scene in scenes]
    none = np.zeros(0, np.int64)
    memory = _Memory.of(none, none, none)

    def given(back: int) -> np.ndarray:
        """Return the states `back` frames from the end, or a shorter scene's first."""
        return np.concatenate([scene.states[-back:][0] for scene in scenes])

    for back in range(_REHEARSED, 0, -1):
        states[:, POSE] = given(back)[:, POSE]
        states[:, VELOCITY] = given(back + 1)[:, VELOCITY]
        _, push, memory = _step(world, memory, codec, answer)
    states[:] = given(1)
    # A scene that starts from its header has nothing pending.
    has_past = np.repeat([scene.first_frame > 0 for scene in scenes], sizes)
    push *= has_past[:, None]
    memory.impulses[:-1] *= has_past[memory.bodies]
    history = np.empty((frames, *states.shape))
    for frame in range(frames):
        states[:, POSE] += (states[:, VELOCITY] + push) * world.timesteps
        states[:, VELOCITY], push, memory = _step(world, memory, codec, answer)
        history[frame] = states
    return np.split(history, np.cumsum(sizes)[:-1], axis=1)


def _step(
    world: World, memory: _Memory, codec: ImpulseCodec, answer: Answerer
) -> tuple[np.ndarray, np.ndarray, _Memory]:
    """Return the new velocities, the pushes, and the impulses that gave them."""
    lines = find_lines(world, _TOUCHING)
    velocities = world.states[:, VELOCITY].copy()
    velocities[: world.bodies] += world.fall
    motion = motion_of(velocities)
    impulses = np.zeros(len(lines.name))
    if codec.remember:
        impulses = np.where(lines.question == PUSH, 0, memory.recall(lines.name) / lines.mass)
    np.add.at(motion, lines.slots, lines.effect * impulses[:, None])

    # Each wave's columns are gathered once, for all the passes.
    columns = (lines.question, lines.detail, lines.second, lines.slots, lines.reading, lines.effect)
    waves = []
    for wave in _waves(lines, world.shapes["mass"]):
        waves.append((wave, *(column[wave] for column in columns)))
    for _ in range(codec.passes):
        for wave, question, detail, second, slots, reading, effect in waves:
            moving = motion[slots]
            before = impulses[wave]
            closing = before - np.einsum("li,li->l", moving, reading)  # without its own impulse
            if question[0] == RUB:
                pressing = second * impulses[wave - lines.points]
                lead, level, unit = rub_proportion(closing, pressing)
            else:
                lead, level, unit = proportion(closing, second)
            after = answer(question, detail, lead, level) * unit
            impulses[wave] = after
            motion[slots] = moving + effect * (after - before)[:, None]
        motion.clip(-_FASTEST, _FASTEST, out=motion)
        impulses.clip(-_FASTEST, _FASTEST, out=impulses)

    velocity, push = motion.reshape(2, -1, 3)[:, : world.bodies]
    memory = _Memory.of(lines.name, impulses * lines.mass, lines.bodies(len(world.shapes)))
    return velocity, push, memory


def _waves(lines: Lines, masses: np.ndarray) -> list[np.ndarray]:
    """Split the lines into sets that share no movable body, and so can be asked about at once."""
    size = lines.points
    pairs = lines.pairs(len(masses))
    pairs = np.where(masses[pairs] > 0, pairs, -1)
    points = _colours(pairs[:size], len(masses))
    joints = _colours(pairs[3 * size :], len(masses))
    # A point's HIT and PUSH go together, its RUB follows them, and the joints come last.
    waves = np.concatenate([2 * points, 2 * points + 1, 2 * points, 2 * size + joints])
    order = waves.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(waves[order])) + 1) if len(order) else []


def _colours(pairs: np.ndarray, shapes: int) -> np.ndarray:
    """Give each pair the lowest number that neither body has yet. -1 is an immovable shape."""
    taken = [0] * (shapes + 1)  # each shape's colours, as bits
    colours = []
    for first, second in pairs.tolist():
        used = taken[first] | taken[second]
        free = ~used & (used + 1)  # the lowest bit that is not set
        taken[first] |= free
        taken[second] |= free
        taken[-1] = 0
        colours.append(free.bit_length() - 1)
    return np.array(colours, np.intp)
