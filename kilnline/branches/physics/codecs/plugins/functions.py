"""A user's codec as two functions: one writes a scene as text, and `read` finds states in text."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kilnline.branches.physics.codecs.plugins.code import CODEC_KEY, needed_by, warn_if_changed
from kilnline.branches.physics.codecs.text.codec import Line, Passage, Window, Write, random_windows
from kilnline.branches.physics.codecs.text.encoding import split_lines
from kilnline.branches.physics.data.scene import Scene
from kilnline.branches.physics.data.settings import CODEC_FILE, TokenizerSettings
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format
from kilnline.core.plugins import load_plugin

FUNCTION_CODEC = Format("kilnline-function-codec", 1)


class FunctionCodec:
    """`name` is the writing function. Its module also defines `read`, and may define `LINE`."""

    whole_numbers = False

    def __init__(self, name: str, windows_per_scene: int, key: str = CODEC_KEY) -> None:
        self._windows_per_scene = windows_per_scene
        self._write = load_plugin(name, key)
        module = inspect.getmodule(self._write.target)
        if not hasattr(module, "read"):
            raise self._write.error("has no `read` beside it. Define read(text, scene) there too.")
        self._read = load_plugin(f"{self._write.target.__module__}:read", key)
        line = getattr(module, "LINE", None)
        self._grammar = getattr(line, "pattern", line)  # it may have been compiled
        if not isinstance(self._grammar, str | None):
            raise self._write.error("has a LINE that is no text. Set it to a regular expression.")

    @classmethod
    def of(cls, settings: TokenizerSettings) -> "FunctionCodec":
        return cls(settings.codec, settings.windows_per_scene)

    def save(self, folder: Path) -> None:
        fields = {"name": self._write.name, "windows_per_scene": self._windows_per_scene}
        FUNCTION_CODEC.write(folder / CODEC_FILE, fields)

    @classmethod
    def load(cls, folder: Path) -> "FunctionCodec":
        stored = FUNCTION_CODEC.read(folder / CODEC_FILE)
        codec = cls(stored["name"], stored["windows_per_scene"], needed_by(folder))
        warn_if_changed(stored, folder)
        return codec

    def document(self, scene: Scene) -> str:
        """Return the scene's text, after checking that it reads back and keeps to the grammar."""
        lines = self._lines(scene)
        found = self._states("".join(lines), scene)
        if len(found) != len(scene.states):
            raise self._read.error(
                f"found {len(found)} frames in the text of a scene of {len(scene.states)}. "
                "Return every frame."
            )
        if self._grammar:
            self._require_grammar(lines[self._header_size(scene) :])
        return "".join(lines)

    def _require_grammar(self, lines: list[str]) -> None:
        for line in lines:
            if not re.fullmatch(f"(?:{self._grammar})\n?", line):
                raise self._write.error(
                    f"wrote the line {line!r:.80}, which LINE does not match. Correct one of them."
                )

    def windows(self, scene: Scene, block_size: int, rng: np.random.Generator) -> list[Window]:
        lines = self._lines(scene)
        size = self._header_size(scene)
        header = "".join(lines[:size])
        return random_windows(header, lines[size:], self._windows_per_scene, block_size, rng)

    def predict(self, write: Write, scenes: Sequence[Scene], frames: int) -> list[np.ndarray]:
        """The model writes as many lines as the codec would for so many more frames."""
        passages = []
        for scene in scenes:
            lines = self._lines(scene)
            size = self._header_size(scene)
            longer = _with_frames(scene, len(scene.states) + frames)
            count = len(self._lines(longer)) - len(lines)
            asked = (Line("", self._grammar),) * count
            passages.append(Passage("".join(lines[:size]), "".join(lines[size:]), asked))
        return [
            self._read_on(scene, passage.header + passage.text, answers, frames)
            for scene, passage, answers in zip(scenes, passages, write(passages), strict=True)
        ]

    def _read_on(self, scene: Scene, given: str, answers: list[str], frames: int) -> np.ndarray:
        """Return the states in the model's lines as far as `read` can follow them, then NaN."""
        predicted = np.full((frames, len(scene.bodies), 6), np.nan)
        for count in range(frames, 0, -1):
            text = given + "".join(answers[: len(answers) * count // frames])
            try:
                found = self._states(text, scene)[len(scene.states) :][:frames]
            except KilnlineError:  # a model may write anything, and `read` need not expect it
                continue
            predicted[: len(found)] = found
            return predicted
        self._states(given, scene)  # if this fails too, the fault is not the model's
        return predicted

    def _lines(self, scene: Scene) -> list[str]:
        text = self._write(scene)
        if not isinstance(text, str):
            raise self._write.error(f"returned {type(text).__name__}. Return the scene as text.")
        return split_lines(text.removesuffix("\n") + "\n")

    def _header_size(self, scene: Scene) -> int:
        """Count the lines before the first frame's, from the texts of one frame and of two."""
        short = len(self._lines(_with_frames(scene, 1)))
        in_a_frame = len(self._lines(_with_frames(scene, 2))) - short
        if in_a_frame < 1:
            raise self._write.error(
                "adds no line for a second frame. End each frame with a newline."
            )
        return max(0, short - in_a_frame)

    def _states(self, text: str, scene: Scene) -> np.ndarray:
        found = self._read(text, scene)
        try:
            return np.asarray(found, float).reshape(len(found), len(scene.bodies), 6)
        except (TypeError, ValueError):
            raise self._read.error(
                f"returned {found!r:.60}. Return an array of the shape (frames, bodies, 6)."
            ) from None


def _with_frames(scene: Scene, frames: int) -> Scene:
    """Return the scene cut short, or lengthened by repeating its last frame."""
    return replace(scene, states=scene.states.take(np.arange(frames), axis=0, mode="clip"))
