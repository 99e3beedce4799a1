"""Choosing the quickest decoder for a model, which every built-in codec's rollout needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kilnline.lm.decoding import decoder_for
from kilnline.lm.llama_decoding import FoldedLlama, LlamaDecoder, can_fold


def decoder_factory(model: Any) -> Callable[[torch.Tensor, torch.Tensor, int], Any]:
    """Return what starts a decoder on left-padded tokens, their mask and the most tokens to add."""
    if can_fold(model):
        return partial(LlamaDecoder, FoldedLlama(model))
    start = decoder_for(model)
    return lambda tokens, mask, _: start(tokens, mask)
