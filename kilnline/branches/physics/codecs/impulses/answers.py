"""A model's answers to the impulses codec's questions. Each is asked once, and then kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.impulses.words import (
    LEADS,
    NUMBER,
    QUESTIONS,
    VOCABULARY,
    multiple_at,
    prompt_words,
)
from kilnline.lm.decoding import decoder_for
from kilnline.lm.llama_decoding import FoldedLlama, LlamaDecoder, can_fold

_NEAR = 3  # levels on each side of the median that the answer is averaged over
_STARTS_AT_ONCE = 4


class Answers:
    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        self._start: Callable[..., Any]
        if can_fold(model):
            self._start = partial(LlamaDecoder, FoldedLlama(model), advances=1)
        else:
            self._start = decoder_for(model)
        self._tokens = torch.from_numpy(VOCABULARY.tokens(tokenizer)).to(model.device)
        self._known = np.full((len(QUESTIONS), NUMBER.size, len(LEADS), NUMBER.size), np.nan)

    def __call__(self, *levels: np.ndarray) -> np.ndarray:
        """From questions, details, leads and levels to multiples of the questions' units."""
        answers = self._known[levels]
        if np.isnan(answers.sum()):
            starts = np.unique(np.column_stack(levels[:3])[np.isnan(answers)], axis=0)
            for at in range(0, len(starts), _STARTS_AT_ONCE):
                self._ask(*starts[at : at + _STARTS_AT_ONCE].T)
            answers = self._known[levels]
        return answers

    @torch.inference_mode()
    def _ask(self, question: np.ndarray, detail: np.ndarray, lead: np.ndarray) -> None:
        """With every last word: those questions share their start, and many are soon asked too."""
        words = prompt_words(question, detail, lead, 0 * lead)[:, :-1]
        starts = self._tokens[torch.from_numpy(words).to(self._tokens.device)]
        numbers = self._tokens[NUMBER.first :]
        decoder = self._start(starts, torch.ones_like(starts, dtype=torch.bool))
        decoder.keep(torch.arange(len(starts), device=starts.device).repeat_interleave(NUMBER.size))
        decoder.advance(numbers.repeat(len(starts)))
        # Only numbers are considered, so every answer parses.
        levels = _central_mean(decoder.logits[:, numbers].softmax(-1)).cpu().numpy()
        answers = np.nan_to_num(multiple_at(levels))
        self._known[question, detail, lead] = answers.reshape(len(starts), -1)


def _central_mean(chances: torch.Tensor) -> torch.Tensor:
    """Finer than one level, and unmoved by a small chance of a far one."""
    levels = torch.arange(chances.shape[1], device=chances.device)
    median = (chances.cumsum(-1) < 0.5).sum(-1, keepdim=True)
    near = chances * ((levels - median).abs() <= _NEAR)
    return (near * levels).sum(-1) / near.sum(-1)
