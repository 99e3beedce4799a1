"""A fixed list of words, each of which stands for one whole value.

A word is a space, a capital that names its scale and at most one small letter; a marker is a
space and a small letter. Every capital is also a word alone, so a byte-level BPE needs exactly one
merge a word, and 256 bytes, 3 special tokens and 253 merges make a vocabulary of 512.
"""

import string
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError

NO_WORD = -1


class Run(NamedTuple):
    """Consecutive words for the levels 0, 1, 2... of a number."""

    first: int
    size: int
    is_circular: bool = False


class Documents(NamedTuple):
    """Rows of words, with NO_WORD in unused slots."""

    prompts: np.ndarray
    answers: np.ndarray
    too_fast: int  # documents with a speed beyond the scale, written as its last word


@dataclass
class Vocabulary:
    words: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    def add_marker(self, letter: str) -> int:
        """Add a word that is no number, and return its index."""
        self.words.append(f" {letter}")
        return len(self.words) - 1

    def add_run(self, capitals: str, size: int, is_circular: bool = False) -> Run:
        """Add `size` words for the levels of a number: " A", " Aa", " Ab" and so on."""
        run = Run(len(self.words), size, is_circular)
        endings = ("", *string.ascii_lowercase)
        words = [f" {capital}{ending}" for capital in capitals for ending in endings]
        self.runs.append(run)
        self.words.extend(words[:size])
        return run

    def text(self, words: np.ndarray) -> str:
        """Join the words with these indices, skipping NO_WORD."""
        return "".join([self.words[word] for word in words[words != NO_WORD].tolist()])

    def tokens(self, tokenizer: Tokenizer) -> np.ndarray:
        """Return each word's token, so that a lookup can stand in for encoding a text."""
        encodings = tokenizer.encode_batch(self.words, add_special_tokens=False)
        if any(len(encoding.ids) != 1 for encoding in encodings):
            raise KilnlineError(
                "tokenizer.json splits a word of the scene text. Use the one from the physics "
                "branch."
            )
        return np.array([encoding.ids[0] for encoding in encodings])
