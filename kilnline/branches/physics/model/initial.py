"""A random model in which neighbouring values start with similar vectors."""

import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn

from kilnline.branches.physics.codecs.registry import (
    WORD_CODECS,
    load_codec,
    stored_codec,
)
from kilnline.branches.physics.codecs.text.encoding import number_tokens, token_texts
from kilnline.branches.physics.codecs.words.vocabulary import Run, Vocabulary
from kilnline.branches.physics.data.settings import MOTION
from kilnline.lm.models import build_model
from kilnline.lm.settings import LmSettings

_FASTEST_WAVES = (0.3, 0.6)  # radians from one number to the next, in the embedding and the head


def initial_model(
    settings: LmSettings, tokenizer: Tokenizer, block_size: int, seed: int, codec_folder: Path
) -> Any:
    model = build_model(settings, tokenizer, block_size, seed)
    smooth(model, tokenizer, codec_folder)
    return model


def smooth(model: Any, tokenizer: Tokenizer, codec_folder: Path) -> None:
    """Redraw the vectors of number tokens along smooth curves, where the codec has such tokens.

    The vectors are still random and hold no physics. They only save learning to count.
    """
    codec = stored_codec(codec_folder)
    if codec in WORD_CODECS:
        smooth_words(model, tokenizer, load_codec(codec_folder).vocabulary)
    elif codec == MOTION:
        smooth_numbers(model, tokenizer)


@torch.no_grad()
def smooth_numbers(model: Any, tokenizer: Tokenizer) -> None:
    numbers = number_tokens(token_texts(tokenizer))
    values = torch.tensor([*numbers.values()])[:, None]
    for table, fastest in zip(_word_tables(model), _FASTEST_WAVES, strict=False):
        frequencies = torch.logspace(-2, math.log10(fastest), 16)
        table[[*numbers]] = table.std() * _mixed_waves(values, frequencies, table.shape[1])


@torch.no_grad()
def smooth_words(model: Any, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
    tokens = torch.from_numpy(vocabulary.tokens(tokenizer))
    for table in _word_tables(model):
        deviation = table.std()
        for scale in vocabulary.runs:
            rows = tokens[scale.first : scale.first + scale.size]
            table[rows] = deviation * _random_curve(scale, table.shape[1])


def _word_tables(model: Any) -> list[torch.Tensor]:
    """Return the embedding's weights and then the head's, whatever a plug-in calls them."""
    tables = [
        layer.weight
        for layer in model.modules()
        if isinstance(layer, nn.Embedding | nn.Linear)
        and len(layer.weight) == model.config.vocab_size
    ]
    return [tables[0], tables[-1]] if len(tables) > 1 else tables


def _random_curve(scale: Run, width: int) -> torch.Tensor:
    """Return a (levels, width) random curve, whose waves range from very long to a few levels."""
    levels = torch.arange(scale.size)[:, None]
    if scale.is_circular:
        frequencies = torch.tensor([0, 1, 1, 1, 2, 2, 4, 8]) * 2 * torch.pi / scale.size
    else:
        frequencies = torch.logspace(0, 1, 16, base=scale.size * 1.2) / scale.size
    return _mixed_waves(levels, frequencies, width)


def _mixed_waves(levels: torch.Tensor, frequencies: torch.Tensor, width: int) -> torch.Tensor:
    """Return (levels, width) values of unit variance: in each column, a random mix of waves."""
    waves = torch.cat([torch.cos(levels * frequencies), torch.sin(levels * frequencies)], dim=1)
    return waves @ torch.randn(waves.shape[1], width) / len(frequencies) ** 0.5
