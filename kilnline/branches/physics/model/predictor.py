"""Predicting motion with a language model, through the codec that it was trained with."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.impulses.answers import Answers
from kilnline.branches.physics.codecs.impulses.codec import ImpulseCodec
from kilnline.branches.physics.codecs.impulses.rollout import roll_out
from kilnline.branches.physics.codecs.kicks.codec import KickCodec
from kilnline.branches.physics.codecs.kicks.rollout import KickPredictor
from kilnline.branches.physics.codecs.plugins.classes import ClassCodec
from kilnline.branches.physics.codecs.registry import (
    load_codec,
)
from kilnline.branches.physics.codecs.text.writer import Writer
from kilnline.branches.physics.data.scene import Scene, SceneWarning, scaled_states
from kilnline.branches.physics.model.initial import smooth
from kilnline.branches.physics.model.ranges import Ranges, outside
from kilnline.core.errors import KilnlineError
from kilnline.core.plugins import is_plugin
from kilnline.engine.devices import pick_device
from kilnline.lm.decoding import complete, decoder_for
from kilnline.lm.models import build_model, load_with_tokenizer
from kilnline.lm.training import trained_with
from kilnline.tokens.bpe import FOREIGN, options_of

MODEL = "model"
_USUAL_CONTEXT = 1024  # tokens, for a model that has no limit or that was not made for scenes


class Predictor:
    def __init__(self, model: Any, tokenizer: Tokenizer, codec_folder: Path) -> None:
        self.model = model.eval()
        self.ranges: Ranges | None = None  # known for an export
        self._predict = _rollouts(model, tokenizer, codec_folder)

    def predict(self, scenes: Sequence[Scene], frames: int, scale: float = 1.0) -> list[np.ndarray]:
        """Return for each scene the (frames, bodies, 6) states that follow its last frame.

        `scale` is the number of pixels in the scenes' unit of length. The states are in that unit.
        """
        if frames < 1:
            raise KilnlineError(f"frames is {frames}. Ask for 1 or more.")
        require_scale(scale, "scale")
        scenes = [scene.scaled(scale) for scene in scenes]
        if self.ranges:
            for number, scene in enumerate(scenes):
                for sentence in outside(scene, self.ranges, scale):
                    warnings.warn(f"scene {number}: {sentence}", SceneWarning, stacklevel=2)
        predictions = self._predict(scenes, frames) if scenes else []
        return [scaled_states(states, 1 / scale) for states in predictions]


def _rollouts(
    model: Any, tokenizer: Tokenizer, folder: Path
) -> Callable[[Sequence[Scene], int], list[np.ndarray]]:
    """Join the model to the folder's codec, as a function of scenes and a number of frames."""
    codec = load_codec(folder)
    if isinstance(codec, ImpulseCodec):
        return partial(roll_out, codec=codec, answer=Answers(model, tokenizer))
    if isinstance(codec, KickCodec):
        return KickPredictor(model, tokenizer, codec).predict
    limit = getattr(model.config, "max_position_embeddings", _USUAL_CONTEXT)
    if options_of(tokenizer).get(FOREIGN):
        limit = min(limit, _USUAL_CONTEXT)
    if isinstance(codec, ClassCodec):
        ask = partial(complete, model, tokenizer, decoder_for(model), limit)
        return partial(codec.predict, ask)
    return partial(codec.predict, Writer(model, tokenizer, limit, codec.whole_numbers))


def require_scale(scale: float, key: str) -> None:
    if not 1e-6 <= scale <= 1e9:
        raise KilnlineError(
            f"{key} is {scale:g}. Give the pixels in one unit of length, from 1e-6 to 1e9."
        )


def load_trained(
    model_folder: Path,
    tokenizer_folder: Path,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Predictor:
    model, tokenizer = load_with_tokenizer(
        model_folder, tokenizer_folder, trust_remote_code=trust_remote_code
    )
    return Predictor(model.to(pick_device(device)), tokenizer, tokenizer_folder)


def trained_and_untrained(
    model_folder: Path,
    tokenizer_folder: Path,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Predictor]:
    """Return the model's predictor, and one on initial weights that shows the codec's share."""
    trained, tokenizer = load_with_tokenizer(
        model_folder, tokenizer_folder, trust_remote_code=trust_remote_code
    )
    shape, training = trained_with(model_folder)
    if shape.checkpoint or is_plugin(shape.architecture):  # only its config tells its shape
        torch.manual_seed(training["seed"])
        initial = type(trained)(copy.deepcopy(trained.config))
    else:
        block_size = getattr(trained.config, "max_position_embeddings", 0)
        initial = build_model(shape, tokenizer, block_size, training["seed"])
    smooth(initial, tokenizer, tokenizer_folder)
    return {
        name: Predictor(model.to(pick_device(device)), tokenizer, tokenizer_folder)
        for name, model in ((MODEL, trained), ("untrained", initial))
    }
