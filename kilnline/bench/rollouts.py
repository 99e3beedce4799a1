"""Rollout speed, beside `generate` on the same model and codec, and one codec beside another."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kilnline.bench.inputs import QUIET, SCENE_BLOCK, Inputs
from kilnline.bench.rows import Row, rate_row
from kilnline.bench.timing import Burst, alternate, burst
from kilnline.branches.physics.codecs.kicks.answers import SPEEDS
from kilnline.branches.physics.codecs.kicks.codec import KickCodec
from kilnline.branches.physics.codecs.kicks.prompts import Prompts, right_aligned
from kilnline.branches.physics.codecs.kicks.rollout import roll_out
from kilnline.branches.physics.codecs.kicks.words import SPEED, VOCABULARY, speed_at
from kilnline.branches.physics.codecs.words.vocabulary import NO_WORD
from kilnline.branches.physics.data.settings import CONTEXTS, HORIZON, IMPULSES, KICKS
from kilnline.branches.physics.data.store import SceneStore
from kilnline.branches.physics.model.initial import initial_model
from kilnline.branches.physics.model.predictor import Predictor, load_trained
from kilnline.engine.loop import train
from kilnline.lm.models import save_model
from kilnline.lm.objective import LanguageObjective
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.tokens.bpe import load_tokenizer

_FRAMES = 8  # beside `generate`, which is slow
_ROWS_AT_ONCE = 128  # on a CPU, as for our own decoder


def body_frames_per_second(inputs: Inputs) -> Iterator[Row]:
    """Ours gains by asking a repeated prompt once, and by not decoding bodies that get no kick."""
    stored = SceneStore(inputs.scenes(), "val").read()
    scenes = [scene.first(context) for scene in stored for context in CONTEXTS]
    bodies = sum(len(scene.bodies) for scene in scenes)
    folder = inputs.scene_tokens(KICKS)
    tokens = VOCABULARY.tokens(load_tokenizer(folder))
    codec = KickCodec.load(folder)
    generate = partial(_generate_all, _predictor(inputs, KICKS).model, tokens)

    def ours(name: str, frames: int) -> Burst:
        def run() -> float:
            predictor = _predictor(inputs, name)  # anew, or it would know the last round's answers
            predict = partial(predictor.predict, scenes, frames)
            return burst(predict, frames * bodies, inputs.device)()

        return run

    peer = burst(
        lambda: roll_out(scenes, _FRAMES, codec, generate), _FRAMES * bodies, inputs.device
    )
    rates = alternate({"ours": ours(KICKS, _FRAMES), "peer": peer}, rounds=2)
    note = f"{len(scenes)} scenes with the kicks codec; both sides batch the bodies of all scenes"
    yield rate_row("rollout", "body-frames/s", rates["ours"], rates["peer"], note)
    rates = alternate({name: ours(name, HORIZON) for name in (IMPULSES, KICKS)}, rounds=2)
    note = f"the same scenes for {HORIZON} frames; the peer is our rollout with the kicks codec"
    yield rate_row("rollout:impulses", "body-frames/s", rates[IMPULSES], rates[KICKS], note)


def _predictor(inputs: Inputs, codec: str) -> Predictor:
    tokens = inputs.scene_tokens(codec)
    return load_trained(inputs.made(f"scene-model-{codec}", partial(_train, tokens)), tokens)


def _train(tokens: Path, folder: Path) -> None:
    """Train briefly, so that answers have their real lengths and bodies stay apart."""
    settings = LmTrainSettings(steps=300, batch_size=32, validations=1)
    model = initial_model(LmSettings(), load_tokenizer(tokens), SCENE_BLOCK, 0, tokens)
    train(LanguageObjective(model, tokens, settings), settings, QUIET, folder / "checkpoints/run")
    save_model(model, folder)


def _generate_all(
    model: Any, tokens: np.ndarray, prompts: Prompts
) -> tuple[np.ndarray, np.ndarray]:
    """Answer the prompts in batches of like length, so that the peer wastes little on padding."""
    rows = right_aligned(prompts.words)
    order = (rows != NO_WORD).sum(1).argsort(kind="stable")
    size = _ROWS_AT_ONCE if model.device.type == "cpu" else len(rows)
    batches = [rows[order[at : at + size]] for at in range(0, len(rows), size)]
    in_order = np.concatenate([_generate(model, tokens, batch) for batch in batches])
    answers = in_order[order.argsort()]
    levels = answers[:, 1:] - SPEED.first
    return answers[:, 0], np.where((levels >= 0) & (levels < SPEED.size), speed_at(levels), 0.0)


def _generate(model: Any, tokens: np.ndarray, rows: np.ndarray) -> np.ndarray:
    rows = rows[:, (rows != NO_WORD).any(0)]
    ids = torch.from_numpy(tokens[rows]).to(model.device)
    mask = torch.from_numpy(rows != NO_WORD).to(model.device)
    written = model.generate(
        ids, attention_mask=mask.long(), max_new_tokens=1 + SPEEDS, do_sample=False
    )
    word_of = np.full(model.config.vocab_size, NO_WORD)
    word_of[tokens] = np.arange(len(tokens))
    answers = np.full((len(rows), 1 + SPEEDS), NO_WORD)
    new_tokens = written[:, ids.shape[1] :].cpu().numpy()
    answers[:, : new_tokens.shape[1]] = word_of[new_tokens]
    return answers
