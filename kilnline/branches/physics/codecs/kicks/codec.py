"""Scenes to documents: one prompt and answer for each chosen body and frame."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from kilnline.branches.physics.codecs.kicks.answers import measure_speeds, write_answers
from kilnline.branches.physics.codecs.kicks.contacts import NONE, Contacts, find_contacts
from kilnline.branches.physics.codecs.kicks.prompts import write_prompts
from kilnline.branches.physics.codecs.kicks.version_1 import locate_joints_v1
from kilnline.branches.physics.codecs.kicks.words import FASTEST, VOCABULARY
from kilnline.branches.physics.codecs.words.steps import Steps, choose_steps
from kilnline.branches.physics.codecs.words.vocabulary import Documents, Vocabulary
from kilnline.branches.physics.data.scene import POSE, VELOCITY, Scene
from kilnline.branches.physics.data.settings import CODEC_FILE, KICKS, TokenizerSettings
from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.geometry.vectors import length
from kilnline.branches.physics.geometry.world import World, build_world
from kilnline.config.schema import build
from kilnline.core.formats import Format

# The version covers the meaning of every word: change a scale or a slot, and it must go up.
# Version 2 has the words of version 1, and locates anchors in a better way.
KICK_CODEC = Format("kilnline-codec", 2)
_MOST_BODY_FRAMES = 50_000  # looked at in one scene
_STORED = ("neighbours", "steps_per_scene")


@dataclass(frozen=True)
class KickCodec:
    neighbours: int
    steps_per_scene: int
    format_version: int = KICK_CODEC.version
    vocabulary: ClassVar[Vocabulary] = VOCABULARY

    @classmethod
    def of(cls, settings: TokenizerSettings) -> "KickCodec":
        return cls(settings.neighbours, settings.steps_per_scene)

    def save(self, folder: Path) -> None:
        KICK_CODEC.write(folder / CODEC_FILE, {key: getattr(self, key) for key in _STORED})

    @classmethod
    def load(cls, folder: Path) -> "KickCodec":
        stored = KICK_CODEC.read(folder / CODEC_FILE)
        values = {key: stored[key] for key in _STORED} | {"codec": KICKS}
        checked = cls.of(build(TokenizerSettings, values, str(folder / CODEC_FILE)))
        return replace(checked, format_version=stored["format_version"])

    def links(self, scene: Scene) -> np.ndarray:
        return locate_joints_v1(scene) if self.format_version == 1 else locate_joints(scene)

    def documents(self, *scenes: Scene) -> Documents:
        """Return a sample of each scene's steps, which depends on that scene alone."""
        parts = [choose_steps(scene, _MOST_BODY_FRAMES) for scene in scenes]
        world = build_world(
            [(part.scene, self.links(part.scene), part.arrived()) for part in parts]
        )
        contacts = find_contacts(world, self.neighbours)
        starts = np.cumsum([0, *(part.size for part in parts[:-1])])
        interests = np.split(_interest(world, contacts), starts[1:])
        chosen = [
            _sample(interest, self.steps_per_scene, part.rng)
            for part, interest in zip(parts, interests, strict=True)
        ]
        bodies = np.concatenate([*map(np.add, chosen, starts)])
        prompts = write_prompts(world, contacts, bodies)

        before, now, after = np.concatenate([*map(Steps.around, parts, chosen)], axis=1)
        kick = now[:, VELOCITY] - before[:, VELOCITY] - world.fall[bodies]
        push = (after[:, POSE] - now[:, POSE]) / world.timesteps[bodies] - now[:, VELOCITY]
        speeds = measure_speeds(prompts.axes, kick, push)
        fastest = np.maximum(np.abs(speeds).max(1), length(before[:, 3:5]))
        answers = write_answers(prompts.axes, speeds, now[:, VELOCITY])
        return Documents(prompts.words, answers, int((fastest > FASTEST).sum()))


def _interest(world: World, contacts: Contacts) -> np.ndarray:
    """Score how much each step deserves training: more for hard hits, least for free flight.

    It ignores the answer, so it biases no prediction.
    """
    action = np.append(np.abs(contacts.closing) + np.abs(contacts.depth) / 2, 0)
    most_action = functools.reduce(np.maximum, action[contacts.ranked.T])
    speed = length(world.states[: world.bodies, 3:5])
    interest = 0.02 + ((most_action + speed / 10) / 80).clip(max=1)
    is_movable = world.shapes["mass"][: world.bodies] > 0
    return np.where(contacts.ranked[:, 0] == NONE, 0.002, interest) * is_movable


def _sample(interest: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Draw about `most` steps, or fewer from a quiet scene, in proportion to their interest."""
    chance = interest * min(1.5, most / max(interest.sum(), 1e-9))
    return np.flatnonzero(rng.random(len(interest)) < chance)
