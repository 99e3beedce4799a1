"""A model's answers to the impulses codec's questions. Each is asked once, and then kept."""

from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from kilnline.branches.physics.codecs.decoding import decoder_factory
from kilnline.branches.physics.codecs.impulses.words import (
    LEADS,
    NUMBER,
    QUESTIONS,
    VOCABULARY,
    multiple_at,
    prompt_words,
)

_NEAR = 3  # levels on each side of the median that the answer is averaged over
_STARTS_AT_ONCE = 4


class Answers:
    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        self._start = decoder_factory(model)
        self._tokens = torch.from_numpy(VOCABULARY.tokens(tokenizer)).to(model.device)
        self._known = np.full((len(QUESTIONS), NUMBER.size, len(LEADS), NUMBER.size), np.nan)

    def __call__(self, *levels: np.ndarray) -> np.ndarray:
        """Answer arrays of questions, details, leads and levels, in multiples of their units."""
        answers = self._known[levels]
        if np.isnan(answers.sum()):
            starts = np.unique(np.column_stack(levels[:3])[np.isnan(answers)], axis=0)
            for at in range(0, len(starts), _STARTS_AT_ONCE):
                self._ask(*starts[at : at + _STARTS_AT_ONCE].T)
            answers = self._known[levels]
        return answers

    @torch.inference_mode()
    def _ask(self, question: np.ndarray, detail: np.ndarray, lead: np.ndarray) -> None:
        """Ask the questions that begin with these three words, with every possible last word.

        They share their start, and many of them would soon be asked anyway.
        """
        words = prompt_words(question, detail, lead, np.zeros_like(lead))[:, :-1]
        starts = self._tokens[torch.from_numpy(words).to(self._tokens.device)]
        numbers = self._tokens[NUMBER.first :]
        decoder = self._start(starts, torch.ones_like(starts, dtype=torch.bool), 1)
        decoder.keep(torch.arange(len(starts), device=starts.device).repeat_interleave(NUMBER.size))
        decoder.advance(numbers.repeat(len(starts)))
        # Only numbers are considered, so every answer parses.
        levels = _central_mean(decoder.logits[:, numbers].softmax(-1)).cpu().numpy()
        answers = np.nan_to_num(multiple_at(levels))
        self._known[question, detail, lead] = answers.reshape(len(starts), -1)


def _central_mean(probabilities: torch.Tensor) -> torch.Tensor:
    """Average the levels near each row's median.

    That is finer than one level, and unmoved by a small probability of a far one.
    """
    levels = torch.arange(probabilities.shape[1], device=probabilities.device)
    median = (probabilities.cumsum(-1) < 0.5).sum(-1, keepdim=True)
    near = probabilities * ((levels - median).abs() <= _NEAR)
    return (near * levels).sum(-1) / near.sum(-1)
