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
from kilnline.branches.physics.geometry.world import build_world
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
        return cls.of(
            build(TokenizerSettings, values | {"codec": IMPULSES}, str(folder / CODEC_FILE))
        )

    def documents(self, *scenes: Scene) -> Documents:
        """A sample of each scene's questions, which depends on that scene alone."""
        parts = [choose_steps(scene, _MOST_BODY_FRAMES) for scene in scenes]
        owners, questions, multiples = _questions(parts)
        prompts, answers = [], []
        for at, part in enumerate(parts):
            own = np.flatnonzero(owners == at)
            chosen = own[_varied(questions[own], self.steps_per_scene, part.rng)]
            prompts.append(words.prompt_words(*questions[chosen].T))
            # Rounded up or down by chance, so that the mean answer is finer than the words are.
            levels = words.answer_level(multiples[chosen]) + part.rng.random(len(chosen))
            answers.append(NUMBER.first + levels.clip(0, NUMBER.size - 1).astype(np.intp))
        return Documents(np.concatenate(prompts), np.concatenate(answers)[:, None], 0)


def _questions(parts: list[Steps]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of every line whose impulse the frames show: its scene, its four levels and its answer."""
    world = build_world([(one.scene, locate_joints(one.scene), one.arrived()) for one in parts])
    lines, count = find_lines(world, _UNSURE), world.bodies
    before, now, after = np.concatenate([one.around(np.arange(one.size)) for one in parts], axis=1)
    velocity, push, kick = np.zeros((3, len(world.shapes), 3))
    velocity[:count] = now[:, VELOCITY]
    push[:count] = (after[:, POSE] - now[:, POSE]) / world.timesteps - now[:, VELOCITY]
    kick[:count] = now[:, VELOCITY] - before[:, VELOCITY] - world.fall
    impulses = measure_impulses(world, lines, motion_of(kick, push))

    first, second = impulses - lines.parting(motion_of(velocity, push)), lines.second.copy()
    second[lines.question == RUB] *= impulses[: lines.points]
    is_sure = (lines.question == JOINT) | (lines.gap < -_UNSURE)
    is_sure &= crowding(world, lines) <= _MOST_CROWDED
    known = np.flatnonzero(np.isfinite(first + second) & is_sure)
    question, first, second = lines.question[known], first[known], second[known]
    # A joint's line has no preferred sense, and most joints pull. So half are seen in a mirror.
    sense = np.where((question == JOINT) & (np.floor(first * 100) % 2 == 0), -1, 1)
    lead, level, unit = (
        np.where(question == RUB, *pair)
        for pair in zip(
            words.rub_proportion(first, second),
            words.proportion(sense * first, sense * second),
            strict=True,
        )
    )
    body = lines.slots[known, ::3].min(1) // 3 % len(world.shapes)
    owners = np.cumsum([one.size for one in parts]).searchsorted(body, side="right")
    questions = np.column_stack([question, lines.detail[known], lead, level])
    kept = np.abs(unit) > _SLOWEST
    return owners[kept], questions[kept], (sense * impulses[known])[kept] / unit[kept]


def _varied(questions: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """One of each set of like questions, or resting bodies would fill the text. The choice never
    looks at the answer, so it biases no prediction."""
    order = rng.permutation(len(questions))
    coarse = questions[order] // (1, _LEVELS_ALIKE, 1, _LEVELS_ALIKE)
    _, firsts = np.unique(coarse @ NUMBER.size ** np.arange(4), return_index=True)
    return order[rng.permutation(firsts)[:most]]
