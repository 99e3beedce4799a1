"""Scenes to documents: one question and its answer for each chosen line and frame."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import ClassVar

import numpy as np

from kilnline.branches.physics.codecs.impulses import words
from kilnline.branches.physics.codecs.impulses.labels import crowding, measure_impulses
from kilnline.branches.physics.codecs.impulses.lines import find_lines, motion_of
from kilnline.branches.physics.codecs.impulses.words import JOINT, NUMBER, RUB
from kilnline.branches.physics.codecs.words.steps import Steps, choose_steps
from kilnline.branches.physics.codecs.words.vocabulary import Documents, Vocabulary
from kilnline.branches.physics.data.scene import POSE, VELOCITY, Scene
from kilnline.branches.physics.data.settings import CODEC_FILE, IMPULSES, TokenizerSettings
from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.geometry.world import World, build_world
from kilnline.config.schema import build
from kilnline.core.formats import Format

# The version covers the meaning of every word: change a scale or a slot, and it must go up.
IMPULSE_CODEC = Format("kilnline-impulse-codec", 1)
_MOST_BODY_FRAMES = 1500  # looked at in one scene
_UNSURE = 1e-3  # pixels; files round positions, so shapes this near may or may not have touched
_SLOWEST = 0.2  # pixels a second; the rounding in files would blur a slower question
_LEVELS_ALIKE = 6
# A simulator stops iterating before a long chain or a heap has settled, so those show no law.
_MOST_CROWDED = 4


@dataclass(frozen=True)
class ImpulseCodec:
    steps_per_scene: int
    passes: int
    remember: bool
    vocabulary: ClassVar[Vocabulary] = words.VOCABULARY

    @classmethod
    def of(cls, settings: TokenizerSettings) -> "ImpulseCodec":
        return cls(settings.steps_per_scene, settings.passes, settings.remember)

    def save(self, folder: Path) -> None:
        IMPULSE_CODEC.write(folder / CODEC_FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "ImpulseCodec":
        stored = IMPULSE_CODEC.read(folder / CODEC_FILE)
        values = {field.name: stored[field.name] for field in fields(cls)}
        values["codec"] = IMPULSES
        return cls.of(build(TokenizerSettings, values, str(folder / CODEC_FILE)))

    def documents(self, *scenes: Scene) -> Documents:
        """Return a sample of each scene's questions, which depends on that scene alone."""
        parts = [choose_steps(scene, _MOST_BODY_FRAMES) for scene in scenes]
        owners, questions, multiples = _questions(parts)
        prompts = []
        answers = []
        for at, part in enumerate(parts):
            own = np.flatnonzero(owners == at)
            chosen = own[_varied(questions[own], self.steps_per_scene, part.rng)]
            prompts.append(words.prompt_words(*questions[chosen].T))
            # Rounded up or down by chance, so that the mean answer is finer than the words are.
            levels = words.answer_level(multiples[chosen]) + part.rng.random(len(chosen))
            answers.append(NUMBER.first + levels.clip(0, NUMBER.size - 1).astype(np.intp))
        return Documents(np.concatenate(prompts), np.concatenate(answers)[:, None], 0)


def _questions(parts: list[Steps]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the lines whose impulses the frames show.

    Return the index of each one's part, its four levels, and its answer as a multiple of its unit.
    """
    world = build_world([(part.scene, locate_joints(part.scene), part.arrived()) for part in parts])
    lines = find_lines(world, _UNSURE)
    motion, change = _recorded_motion(world, parts)
    impulses = measure_impulses(world, lines, change)

    # A question's first speed is how fast its line would close without its own impulse.
    first = impulses - lines.parting(motion)
    second = lines.second.copy()
    second[lines.question == RUB] *= impulses[: lines.points]
    is_sure = (lines.question == JOINT) | (lines.gap < -_UNSURE)
    is_sure &= crowding(world, lines) <= _MOST_CROWDED
    known = np.flatnonzero(np.isfinite(first + second) & is_sure)
    question = lines.question[known]
    first = first[known]
    second = second[known]

    # A joint's line has no preferred sense, and most joints pull. So half are seen in a mirror.
    is_mirrored = (question == JOINT) & (np.floor(first * 100) % 2 == 0)
    sense = np.where(is_mirrored, -1, 1)
    as_rub = words.rub_proportion(first, second)
    as_other = words.proportion(sense * first, sense * second)
    is_rub = question == RUB
    lead, level, unit = (np.where(is_rub, *pair) for pair in zip(as_rub, as_other, strict=True))

    body = lines.bodies(len(world.shapes))[known]
    owners = np.cumsum([part.size for part in parts]).searchsorted(body, side="right")
    questions = np.column_stack([question, lines.detail[known], lead, level])
    kept = np.abs(unit) > _SLOWEST
    return owners[kept], questions[kept], (sense * impulses[known])[kept] / unit[kept]


def _recorded_motion(world: World, parts: list[Steps]) -> tuple[np.ndarray, np.ndarray]:
    """Return the motion with which bodies leave these frames, and the part that impulses gave."""
    states = [part.around(np.arange(part.size)) for part in parts]
    before, now, after = np.concatenate(states, axis=1)
    velocity, push, kick = np.zeros((3, len(world.shapes), 3))
    count = world.bodies
    velocity[:count] = now[:, VELOCITY]
    push[:count] = (after[:, POSE] - now[:, POSE]) / world.timesteps - now[:, VELOCITY]
    kick[:count] = now[:, VELOCITY] - before[:, VELOCITY] - world.fall
    return motion_of(velocity, push), motion_of(kick, push)


def _varied(questions: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Choose one of each set of like questions, or resting bodies would fill the text.

    The choice never looks at the answer, so it biases no prediction.
    """
    order = rng.permutation(len(questions))
    coarse = questions[order] // (1, _LEVELS_ALIKE, 1, _LEVELS_ALIKE)
    _, firsts = np.unique(coarse @ NUMBER.size ** np.arange(4), return_index=True)
    return order[rng.permutation(firsts)[:most]]
