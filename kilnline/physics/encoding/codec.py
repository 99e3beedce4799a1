"""Scenes to documents: one prompt and answer for each chosen body and frame."""

import functools
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format
from kilnline.core.schema import build
from kilnline.physics.data.scene import POSE, VELOCITY, Scene
from kilnline.physics.encoding.anchors import locate_joints
from kilnline.physics.encoding.answers import measure_speeds, write_answers
from kilnline.physics.encoding.contacts import NONE, Contacts, find_contacts
from kilnline.physics.encoding.prompts import write_prompts
from kilnline.physics.encoding.vectors import length
from kilnline.physics.encoding.words import FASTEST, WORDS
from kilnline.physics.encoding.world import World, build_world
from kilnline.physics.settings import TokenizerSettings

# The version covers the meaning of every word: change a scale or a slot, and it must go up.
CODEC = Format("kilnline-codec", 1)
CODEC_FILE = "codec.json"
_MOST_BODY_FRAMES = 50_000  # looked at in one scene


class Documents(NamedTuple):
    prompts: np.ndarray
    answers: np.ndarray
    too_fast: int  # documents with a speed beyond the scale, spelt as its last word


@dataclass(frozen=True)
class Codec:
    neighbours: int
    steps_per_scene: int

    def save(self, folder: Path) -> None:
        CODEC.write(folder / CODEC_FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Codec":
        stored = CODEC.read(folder / CODEC_FILE)
        values = {field.name: stored[field.name] for field in fields(cls)}
        checked = build(TokenizerSettings, values, str(folder / CODEC_FILE))
        return cls(checked.neighbours, checked.steps_per_scene)

    def documents(self, scene: Scene) -> Documents:
        """A sample of the scene's steps, which depends on the scene alone."""
        rng = np.random.default_rng(int(scene.motion_id(), 16))
        frames = np.arange(1, len(scene.states) - 1)
        frames = np.sort(rng.permutation(frames)[: max(1, _MOST_BODY_FRAMES // len(scene.bodies))])
        # A body first moves at its old velocity; what it then touches changes that velocity.
        arrived = scene.states[frames]
        arrived[..., VELOCITY] = scene.states[frames - 1, :, VELOCITY]
        world = build_world([(scene, locate_joints(scene), arrived)])
        contacts = find_contacts(world, self.neighbours)
        bodies = _sample(_interest(world, contacts), self.steps_per_scene, rng)
        prompts = write_prompts(world, contacts, bodies)

        frame, body = np.divmod(bodies, len(scene.bodies))
        before, now, after = (scene.states[frames[frame] + shift, body] for shift in (-1, 0, 1))
        kick = now[:, VELOCITY] - before[:, VELOCITY] - world.fall[bodies]
        push = (after[:, POSE] - now[:, POSE]) / scene.timestep - now[:, VELOCITY]
        speeds = measure_speeds(prompts.axes, kick, push)
        fastest = np.maximum(np.abs(speeds).max(1), length(before[:, 3:5]))
        answers = write_answers(prompts.axes, speeds, now[:, VELOCITY])
        return Documents(prompts.words, answers, int((fastest > FASTEST).sum()))


def _interest(world: World, contacts: Contacts) -> np.ndarray:
    """How much each step deserves training. It ignores the answer, so it biases no prediction."""
    action = np.append(np.abs(contacts.closing) + np.abs(contacts.depth) / 2, 0)
    most_action = functools.reduce(np.maximum, action[contacts.ranked.T])
    speed = length(world.states[: world.bodies, 3:5])
    interest = 0.02 + ((most_action + speed / 10) / 80).clip(max=1)
    is_movable = world.shapes["mass"][: world.bodies] > 0
    return np.where(contacts.ranked[:, 0] == NONE, 0.002, interest) * is_movable


def _sample(interest: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    chance = interest * min(1.5, most / max(interest.sum(), 1e-9))
    return np.flatnonzero(rng.random(len(interest)) < chance)


def word_tokens(tokenizer: Tokenizer) -> np.ndarray:
    """Each word's token. Looking words up here gives what encoding their text would."""
    encodings = tokenizer.encode_batch(WORDS, add_special_tokens=False)
    if any(len(encoding.ids) != 1 for encoding in encodings):
        raise KilnlineError(
            "tokenizer.json splits a word of the scene text. Use the one from the physics branch."
        )
    return np.array([encoding.ids[0] for encoding in encodings])
