"""Asking a model for kicks, and integrating its answers into motion."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.decoding import decoder_factory
from kilnline.branches.physics.codecs.kicks.answers import SPEEDS, apply_answers
from kilnline.branches.physics.codecs.kicks.codec import KickCodec
from kilnline.branches.physics.codecs.kicks.contacts import find_contacts
from kilnline.branches.physics.codecs.kicks.prompts import Prompts, right_aligned, write_prompts
from kilnline.branches.physics.codecs.kicks.words import KICK, MODES, SPEED, VOCABULARY, speed_at
from kilnline.branches.physics.codecs.words.vocabulary import NO_WORD
from kilnline.branches.physics.data.scene import POSE, VELOCITY, Scene
from kilnline.branches.physics.geometry.world import World, build_world
from kilnline.engine.devices import map_on_cores
from kilnline.engine.memory import device_room, in_batches
from kilnline.lm.cost import decoding_bytes, dimensions_of

_ROWS_ON_A_CPU = 128  # in one forward pass; a CPU is fastest on what fits its cache
_MOST_ROWS = 8192
_MOST_REMEMBERED = 500_000
# From the prompts of a frame's movable bodies to their modes and speeds.
Answerer = Callable[[Prompts], tuple[np.ndarray, np.ndarray]]


class KickPredictor:
    """Asks the model about every body in every frame."""

    def __init__(self, model: Any, tokenizer: Tokenizer, codec: KickCodec) -> None:
        self.model = model.eval()
        self._codec = codec
        self._start = decoder_factory(model)
        tokens = torch.from_numpy(VOCABULARY.tokens(tokenizer)).to(model.device)
        self._tokens = tokens
        self._mode_tokens = tokens[list(MODES)]
        self._speed_tokens = tokens[SPEED.first : SPEED.first + SPEED.size]

    def predict(self, scenes: Sequence[Scene], frames: int) -> list[np.ndarray]:
        with map_on_cores(self.model.device) as spread:
            answer = partial(self._answer, {}, spread)
            return roll_out(scenes, frames, self._codec, answer)

    def _answer(
        self, known: dict[bytes, np.ndarray], spread: Callable[..., Any], prompts: Prompts
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each prompt's mode and speeds, and keep them in `known`.

        Bodies in free fall or at rest repeat their prompts very often, so each is asked once.
        """
        if len(known) > _MOST_REMEMBERED:
            known.clear()
        aligned = right_aligned(prompts.words)
        keys = [row.tobytes() for row in (aligned - NO_WORD).astype(np.uint8)]
        row_of = {key: row for row, key in enumerate(keys) if key not in known}
        new = sorted(row_of, reverse=True)  # longest first, so a batch holds rows of like length
        size = self._rows_at_once(aligned.shape[1] + SPEEDS)
        batches = [new[at : at + size] for at in range(0, len(new), size)]
        asked = [aligned[[row_of[key] for key in batch]] for batch in batches]
        for batch, answers in zip(batches, spread(self._decode_all, asked), strict=True):
            known.update(zip(batch, answers, strict=True))
        table = np.array([known[key] for key in keys])
        return table[:, 0].astype(int), table[:, 1:]

    def _rows_at_once(self, tokens: int) -> int:
        if self.model.device.type == "cpu":
            return _ROWS_ON_A_CPU
        row_bytes = decoding_bytes(dimensions_of(self.model.config.to_dict()), tokens)
        return max(1, min(_MOST_ROWS, int(device_room(self.model.device) // row_bytes)))

    def _decode_all(self, words: np.ndarray) -> np.ndarray:
        decoded = in_batches(self._decode, words, len(words))
        return np.concatenate([np.column_stack(answers) for answers in decoded])

    @torch.inference_mode()
    def _decode(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Only words that the grammar allows are considered, so every answer parses."""
        rows = torch.from_numpy(words[:, (words != NO_WORD).any(0)]).to(self.model.device)
        decoder = self._start(self._tokens[rows], rows != NO_WORD, SPEEDS)
        choice = decoder.logits[:, self._mode_tokens].argmax(-1)
        modes = np.array(MODES)[choice.cpu().numpy()]
        speeds = np.zeros((len(words), SPEEDS))
        kicked = torch.nonzero(choice == MODES.index(KICK))[:, 0]
        if len(kicked):
            decoder.keep(kicked)
            last_tokens = self._mode_tokens[choice[kicked]]
            levels = []
            for _ in range(SPEEDS):
                decoder.advance(last_tokens)
                word, level = _median(decoder.logits[:, self._speed_tokens].softmax(-1))
                last_tokens = self._speed_tokens[word]
                levels.append(level)
            speeds[modes == KICK] = speed_at(torch.stack(levels, 1).cpu().double().numpy())
        return modes, speeds


def roll_out(
    scenes: Sequence[Scene], frames: int, codec: KickCodec, answer: Answerer
) -> list[np.ndarray]:
    """Return the next `frames` states of each scene. All bodies of all scenes step together."""
    world = build_world([(scene, codec.links(scene), scene.states[-1:]) for scene in scenes])
    states = world.states[: world.bodies]
    given = states[:, VELOCITY].copy()
    # Files don't show the push that the last given frame has pending, so that is asked for too.
    states[:, VELOCITY] = np.concatenate([scene.states[-2:][0, :, VELOCITY] for scene in scenes])
    _, push = _step(world, codec.neighbours, answer)
    states[:, VELOCITY] = given
    sizes = [len(scene.bodies) for scene in scenes]
    push[np.repeat([scene.first_frame == 0 for scene in scenes], sizes)] = 0  # nothing came before
    history = []
    for _ in range(frames):
        states[:, POSE] += (states[:, VELOCITY] + push) * world.timesteps
        states[:, VELOCITY], push = _step(world, codec.neighbours, answer)
        history.append(states.copy())
    return np.split(np.stack(history), np.cumsum(sizes)[:-1], axis=1)


def _step(world: World, neighbours: int, answer: Answerer) -> tuple[np.ndarray, np.ndarray]:
    """Return every body's new velocity, and the push that it takes into the next frame."""
    movable = np.flatnonzero(world.shapes["mass"][: world.bodies] > 0)
    velocity = world.states[: world.bodies, VELOCITY] + world.fall
    push = np.zeros_like(velocity)
    if len(movable):
        prompts = write_prompts(world, find_contacts(world, neighbours), movable)
        modes, speeds = answer(prompts)
        velocity[movable], push[movable] = apply_answers(
            prompts.axes, modes, speeds, velocity[movable]
        )
    return velocity, push


def _median(probabilities: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the level that holds each row's median, and the median interpolated within it."""
    below = probabilities.cumsum(-1)
    word = (below < 0.5).sum(-1, keepdim=True)
    within = (below.gather(1, word) - 0.5) / probabilities.gather(1, word)
    return word[:, 0], (word + 0.5 - within)[:, 0]
