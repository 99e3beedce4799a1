"""What a codec that writes plain text must provide."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from kilnline.branches.physics.data.scene import Scene


class Window(NamedTuple):
    """A stretch of a scene's document to train on. Only `answer` has a loss."""

    header: str  # lines from the document's start, of which a row keeps as many as it can spare
    prompt: str
    answer: str


class Line(NamedTuple):
    """A line that the codec begins and the model ends."""

    prompt: str
    grammar: str | None  # a regular expression for the rest, without the newline; None: any text


class Passage(NamedTuple):
    """Lines for the model to write in turn, after the text so far."""

    header: str
    text: str
    lines: tuple[Line, ...]


# For each passage, what the model wrote on each of its lines, with the newline.
Write = Callable[[Sequence[Passage]], list[list[str]]]


class TextCodec(Protocol):
    @property
    def whole_numbers(self) -> bool:
        """Whether the text's numbers are short integers, each meant to be one token.

        Their embeddings then start in order, and decoding takes the median of the model's guesses.
        """

    def save(self, folder: Path) -> None: ...

    def document(self, scene: Scene) -> str:
        """Return the whole scene as text, from which the BPE is learnt."""

    def windows(self, scene: Scene, block_size: int, rng: np.random.Generator) -> Iterable[Window]:
        """Return the stretches of the document to train on, for rows of `block_size` tokens."""

    def predict(self, write: Write, scenes: Sequence[Scene], frames: int) -> list[np.ndarray]:
        """Return each scene's next (frames, bodies, 6) states, with NaN for unusable ones."""


_LONGEST_TOKEN = 12  # characters; only so that a long scene is not tokenized for one short window


def random_windows(
    header: str, lines: Sequence[str], count: int, block_size: int, rng: np.random.Generator
) -> list[Window]:
    """Cut windows from a document that is predicted whole: its header, then lines from anywhere."""
    windows = []
    for first in rng.integers(len(lines), size=count):
        text = "".join(lines[first : first + block_size])
        windows.append(Window(header, "", text[: _LONGEST_TOKEN * block_size]))
    return windows
