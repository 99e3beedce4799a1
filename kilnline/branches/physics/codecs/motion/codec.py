"""Whole scenes as motion text, the lines to train on, and rollouts of many scenes at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.branches.physics.codecs.motion.continue_scene import (
    LENGTH,
    MOST_PAIRS,
    PIN,
    SPEED,
    TOUCHING,
    Joint,
    Near,
    Rollout,
    World,
    coast,
    find_near,
    per_frame,
    phrase,
    to_amount,
    to_number,
    vector,
    write_prompts,
)
from kilnline.branches.physics.codecs.text.codec import Line, Passage, Window, Write
from kilnline.branches.physics.data.scene import SHAPE, Scene
from kilnline.branches.physics.data.settings import CODEC_FILE, TokenizerSettings
from kilnline.branches.physics.geometry.proximity import crowded
from kilnline.config.schema import build
from kilnline.core.formats import Format

# The version covers the meaning of every word and number: change a unit, and it must go up.
MOTION_CODEC = Format("kilnline-motion-codec", 1)
ANSWER = r" (free|rest|push( -?[0-9]{1,2}){5})"


@dataclass(frozen=True)
class MotionCodec:
    neighbours: int
    steps_per_scene: int
    whole_numbers = True

    @classmethod
    def of(cls, settings: TokenizerSettings) -> "MotionCodec":
        return cls(settings.neighbours, settings.steps_per_scene)

    def save(self, folder: Path) -> None:
        MOTION_CODEC.write(folder / CODEC_FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "MotionCodec":
        stored = MOTION_CODEC.read(folder / CODEC_FILE)
        values = {key: stored[key] for key in ("neighbours", "steps_per_scene")}
        return cls.of(build(TokenizerSettings, values, str(folder / CODEC_FILE)))

    def document(self, scene: Scene) -> str:
        """Write where each body starts, and then a line for each body in each later frame."""
        starts = np.rint(scene.states[0, :, :2]).astype(int).tolist()
        text = [phrase("start", place) + "\n" for place in starts]
        for steps in self._steps(scene):
            for line, window in enumerate(steps.windows(steps.lines)):
                if line % len(steps.world.movable) == 0:
                    text.append("frame\n")
                text.append(window.prompt + window.answer)
        return "".join(text)

    def windows(self, scene: Scene, block_size: int, rng: np.random.Generator) -> list[Window]:
        """Return single lines to train on, drawn mostly from where something may happen."""
        drawn: list[tuple[float, Window]] = []
        for steps in self._steps(scene):
            # A line is kept if its draw is below 1, and a busy scene keeps its lowest draws.
            draws = rng.random(len(steps.lines)) / _keep_probabilities(steps)
            kept = draws.argsort()[: self.steps_per_scene]
            kept = kept[: max(1, np.count_nonzero(draws < 1))]
            drawn += zip(draws[kept].tolist(), steps.windows(steps.lines[kept]), strict=True)
        return [window for _, window in sorted(drawn)[: self.steps_per_scene]]

    def _steps(self, scene: Scene) -> Iterator["_Steps"]:
        """Yield all of the scene's steps, some frames at a time to bound the memory."""
        with _refusing_crowds(0):
            world, states = world_of(scene)
        pairs = len(scene.bodies) * (len(scene.bodies) + len(scene.statics))
        size = max(1, MOST_PAIRS // pairs)
        for first in range(0, len(states) - 1, size):
            last = min(first + size, len(states) - 1)
            coasted = coast(states[first:last])
            with _refusing_crowds(0):
                near = find_near(world, coasted, self.neighbours) if self.neighbours else None
            yield _Steps(world, coasted, near, states[first + 1 : last + 1])

    def predict(self, write: Write, scenes: Sequence[Scene], frames: int) -> list[np.ndarray]:
        rollouts = []
        for number, scene in enumerate(scenes):
            with _refusing_crowds(number):
                world, states = world_of(scene)
            rollouts.append(Rollout(world, states[-1], self.neighbours))
        predicted = [np.empty((frames, len(scene.bodies), 6)) for scene in scenes]
        for frame in range(frames):
            prompts = []
            for number, rollout in enumerate(rollouts):
                with _refusing_crowds(number):
                    prompts.append(rollout.prompts())
            lines = [Line(prompt, ANSWER) for asked in prompts for prompt in asked]
            written = write([Passage("", "", (line,)) for line in lines])
            answers = (answer for (answer,) in written)
            for rollout, asked, states in zip(rollouts, prompts, predicted, strict=True):
                states[frame] = rollout.advance(list(islice(answers, len(asked))))
        return [
            states / per_frame(scene.timestep)
            for states, scene in zip(predicted, scenes, strict=True)
        ]


class _Steps(NamedTuple):
    """Consecutive frames, each as its bodies coasted into it and as it truly was."""

    world: World
    coasted: np.ndarray
    near: Near | None
    true: np.ndarray

    @property
    def lines(self) -> np.ndarray:
        """The index of each movable body in each frame, as frame * bodies + body."""
        frames = np.arange(len(self.coasted))[:, None]
        return (frames * self.world.bodies + self.world.movable).flatten()

    def windows(self, lines: np.ndarray) -> list[Window]:
        prompts = write_prompts(self.world, self.coasted, self.near, lines)
        answers = true_answers(self.world, self.coasted, self.true, lines)
        return [Window("", *pair) for pair in zip(prompts, answers, strict=True)]


def world_of(scene: Scene) -> tuple[World, np.ndarray]:
    """Convert a scene to `continue_scene`'s world, and its states to changes a frame."""
    states = scene.states * per_frame(scene.timestep)
    shapes = np.concatenate([scene.bodies, scene.statics]).astype(SHAPE).view("<f8").reshape(-1, 9)
    joints = [
        Joint(joint["is_pivot"], tuple(joint["bodies"].tolist()), tuple(vector(joint["anchors"])))
        for joint in scene.joints
    ]
    fall = complex(*scene.gravity) * scene.timestep**2
    return World(shapes, joints, fall, states), states


def true_answers(
    world: World, coasted: np.ndarray, true: np.ndarray, lines: np.ndarray
) -> list[str]:
    """Return the answer that takes each of these bodies from where it coasted to its true state."""
    body = lines % world.bodies
    true = true.reshape(-1, 6)[lines]
    change = true - coasted.reshape(-1, 6)[lines]
    as_speeds = np.column_stack([np.ones((len(lines), 2)), world.arm[body]])
    kick = change[:, 3:] * as_speeds
    gravity = (world.fall.real, world.fall.imag, 0)
    shift = to_number(change[:, :2], LENGTH)
    stays = ~shift.any(1)
    is_free = stays & ~to_number(kick - gravity, SPEED).any(1)
    is_at_rest = stays & ~to_number(true[:, 3:] * as_speeds, SPEED).any(1)
    kinds = np.select([is_free, is_at_rest], ["free", "rest"], "push").tolist()
    pushes = np.column_stack([to_number(kick, SPEED), shift]).tolist()
    return [
        f" {phrase(kind, push if kind == 'push' else [])}\n"
        for kind, push in zip(kinds, pushes, strict=True)
    ]


def _keep_probabilities(steps: _Steps) -> np.ndarray:
    """Return how likely each line is to be trained on. Most bodies just fall or lie still.

    This never looks at an answer, or the model would learn to expect more hits than there are.
    """
    near = steps.near
    if near is None:
        return np.ones(len(steps.lines))
    speed = abs(vector(to_amount(near.numbers[:, -2:], SPEED)))
    # In pixels a frame: closing counts most, then overlap, sliding and hanging from a joint.
    closing = near.closing * np.where(near.gap < TOUCHING, 1, 0.3)
    activity = closing - 0.05 * near.gap.clip(max=0) + 0.02 * speed
    activity += np.where(near.numbers[:, 0] >= PIN, 0.3, 0)
    probabilities = np.full(steps.coasted[..., 0].size, 0.01)
    np.maximum.at(probabilities, near.line, 0.008 + activity / 8)
    return probabilities[steps.lines]


@contextmanager
def _refusing_crowds(scene_number: int) -> Iterator[None]:
    try:
        yield
    except OverflowError:
        raise crowded(MOST_PAIRS, scene_number) from None
