"""A scene as lines of text, and lines of text as states."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from kilnline.branches.physics.codecs.text.codec import Line, Passage, Window, Write, random_windows
from kilnline.branches.physics.data.scene import (
    SEGMENT_RADIUS,
    STATIC,
    Scene,
    is_round,
    segment_ends,
)
from kilnline.branches.physics.data.settings import CODEC_FILE, TokenizerSettings
from kilnline.core.formats import Format

# The version covers the wording of every line.
FRAMES_CODEC = Format("kilnline-frames-codec", 1)
# In pixels a second, of a frame's fastest body.
_MOVING = 20.0
_STILL = 1.0
_NUMBER = r"(-?[0-9]{1,9}\.[0-9]{1,4})"
ACTIVITY = " (in motion|settling|at rest)"
STATE = (
    rf" pos=\({_NUMBER}, {_NUMBER}\), vel=\({_NUMBER}, {_NUMBER}\)(?:, a={_NUMBER}, av={_NUMBER})?"
)


@dataclass(frozen=True)
class FramesCodec:
    windows_per_scene: int
    whole_numbers = False

    @classmethod
    def of(cls, settings: TokenizerSettings) -> "FramesCodec":
        return cls(settings.windows_per_scene)

    def save(self, folder: Path) -> None:
        FRAMES_CODEC.write(folder / CODEC_FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "FramesCodec":
        return cls(FRAMES_CODEC.read(folder / CODEC_FILE)["windows_per_scene"])

    def document(self, scene: Scene) -> str:
        return "".join([*header_lines(scene), *frame_lines(scene)])

    def windows(self, scene: Scene, block_size: int, rng: np.random.Generator) -> list[Window]:
        header = "".join(header_lines(scene))
        return random_windows(
            header, [*frame_lines(scene)], self.windows_per_scene, block_size, rng
        )

    def predict(self, write: Write, scenes: Sequence[Scene], frames: int) -> list[np.ndarray]:
        """The codec numbers the frames and the bodies, and the model writes all the rest."""
        predicted = []
        for answers in write([_passage(scene, frames) for scene in scenes]):
            lines = np.array(answers, object).reshape(frames, -1)[:, 1:]  # without frames' headings
            predicted.append(np.array([[*map(read_state, frame)] for frame in lines]))
        return predicted


def _passage(scene: Scene, frames: int) -> Passage:
    first = scene.first_frame + len(scene.states)
    bodies = [Line(f"obj_{body}:", STATE) for body in range(len(scene.bodies))]
    lines = []
    for number in range(first, first + frames):
        lines += [Line(f"Frame {number}:", ACTIVITY), *bodies]
    return Passage("".join(header_lines(scene)), "".join(frame_lines(scene)), tuple(lines))


def header_lines(scene: Scene) -> list[str]:
    lines = [
        f"Type: {' '.join(scene.type.split())}",
        f"Gravity: ({scene.gravity[0]:g}, {scene.gravity[1]:g})",
        f"Timestep: {scene.timestep:.5f}",
    ]
    for joint in scene.joints:
        first, second = ("static" if at == STATIC else f"obj_{at}" for at in joint["bodies"])
        lines.append(f"Joint: {'pivot' if joint['is_pivot'] else 'pin'} {first} {second}")
    for shape, is_peg in zip(scene.statics, is_round(scene.statics), strict=True):
        if is_peg:
            lines.append(f"Static: circle {_point(shape['position'])} r={shape['radius']:.0f}")
        else:
            line = f"Static: segment {' '.join(map(_point, segment_ends(shape)))}"
            if round(shape["radius"]) != SEGMENT_RADIUS:
                line += f" r={shape['radius']:.0f}"
            lines.append(line)
    return [f"{line}\n" for line in lines]


def frame_lines(scene: Scene) -> Iterator[str]:
    for number, frame in enumerate(scene.states, scene.first_frame):
        yield f"Frame {number}: {_activity(frame)}\n"
        rounded = frame.round(4) + 0.0  # adding zero turns -0.0 into 0.0
        for at, (x, y, angle, vx, vy, spin) in enumerate(rounded.tolist()):
            turning = f", a={angle:.4f}, av={spin:.4f}" if angle or spin else ""
            yield f"obj_{at}: pos=({x:.4f}, {y:.4f}), vel=({vx:.4f}, {vy:.4f}){turning}\n"


def _activity(frame: np.ndarray) -> str:
    fastest = np.hypot(frame[:, 3], frame[:, 4]).max()
    if fastest > _MOVING:
        return "in motion"
    return "settling" if fastest > _STILL else "at rest"


def read_state(answer: str) -> list[float]:
    """Parse the model's end of a body's line. The state is NaN if the line was never finished."""
    match = re.match(STATE, answer)
    if not match:
        return [np.nan] * 6
    x, y, vx, vy, angle, spin = map(float, match.groups("0"))
    return [x, y, angle, vx, vy, spin]


def _point(pair: np.ndarray) -> str:
    return f"({pair[0]:.0f}, {pair[1]:.0f})"
