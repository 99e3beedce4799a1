"""A rollout's tracks side by side, as a GIF."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops, ImageColor, ImageDraw, ImageFont

from kilnline.core.files import atomic_file
from kilnline.report.rollouts import Rollout, View, view_of

# Sizes in pixels.
_PANELS_WIDTH = 960
_WIDEST_PANEL = 640
_HEADER = 30
_FOOTER = 26
_GAP = 8

_OVERSAMPLE = 2  # Pillow draws without antialiasing
_FRAME_MILLISECONDS = 50  # a third of real speed at 60 frames a second
_PAUSE_MILLISECONDS = 900  # on the last frame
_PAGE = "#f7f5f1"
_PANEL = "#ffffff"
_INK = "#211f1c"
_WALL = "#8a847a"
_TRACK_COLOURS = {"truth": "#1f9474", "model": "#d2541f"}
_BASELINE_COLOUR = "#2a72b8"
_WALL_RADIUS = 2
_SHADES = 12  # of each colour, for smooth edges

Point = tuple[float, float]
Pose = list[float]


def write_gif(path: Path, rollout: Rollout) -> None:
    """Draw a panel for each track. A track named truth is outlined in the others."""
    count = max(len(track["poses"]) for track in rollout["tracks"])
    view = view_of(rollout)
    palette = _palette()
    # `Image.save` would keep every frame until the last is drawn.
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        shown = None
        for at in range(count):
            image = _frame(rollout, view, at, count)
            changed = shown and ImageChops.difference(image, shown).getbbox()
            box = changed or (0, 0, *image.size)
            part = image.crop(box).quantize(palette=palette, dither=Image.Dither.NONE)
            if shown is None:
                file.writelines(GifImagePlugin.getheader(part, info={"loop": 0})[0])
            duration = _FRAME_MILLISECONDS if at < count - 1 else _PAUSE_MILLISECONDS
            chunks = GifImagePlugin.getdata(part, box[:2], duration=duration)
            file.writelines(chunks)
            chunks.clear()  # only the garbage collector would free them
            shown = image
        file.write(b";")  # the format's end marker


def _palette() -> Image.Image:
    """One palette for all frames, so that nothing flickers: each colour blended into the page's."""
    colours = [_INK, _WALL, _BASELINE_COLOUR, *_TRACK_COLOURS.values()]
    entries = [*ImageColor.getrgb(_PAGE)]
    for colour in colours:
        for step in range(_SHADES):
            pairs = zip(ImageColor.getrgb(colour), ImageColor.getrgb(_PANEL), strict=True)
            entries += [round(ink + (ground - ink) * step / (_SHADES - 1)) for ink, ground in pairs]
    palette = Image.new("P", (1, 1))
    palette.putpalette(entries)
    return palette


def _frame(rollout: Rollout, view: View, at: int, count: int) -> Image.Image:
    tracks = rollout["tracks"]
    width = min(_PANELS_WIDTH // len(tracks), _WIDEST_PANEL)
    size = (len(tracks) * (width + _GAP) + _GAP, _HEADER + width * 3 // 4 + _FOOTER)
    image = Image.new("RGB", size, _PAGE)
    draw = ImageDraw.Draw(image)
    large = ImageFont.load_default(15)
    small = ImageFont.load_default(12)
    truth = next((track for track in tracks if track["name"] == "truth"), None)
    for index, track in enumerate(tracks):
        left = _GAP + index * (width + _GAP)
        colour = _TRACK_COLOURS.get(track["name"], _BASELINE_COLOUR)
        panel = _Panel(rollout, view, width)
        if truth is not None and truth is not track:
            panel.bodies(_poses(truth, at), None, _TRACK_COLOURS["truth"])
        panel.joints(_poses(track, at))
        panel.bodies(_poses(track, at), colour, _PANEL)
        image.paste(panel.image.reduce(_OVERSAMPLE), (left, _HEADER))
        draw.text((left, _HEADER - 9), _one_line(track["name"]), colour, large, anchor="ls")
        if track["error"] is not None:
            error = f"error {track['error']:,.1f} px"
            draw.text((left + width - 4, _HEADER - 9), error, _INK, small, anchor="rs")
    baseline = size[1] - 9
    draw.text((_GAP, baseline), _one_line(rollout["type"]), _INK, small, anchor="ls")
    draw.text((size[0] - _GAP, baseline), f"frame +{at} of {count - 1}", _INK, small, anchor="rs")
    return image


def _one_line(text: str) -> str:
    return " ".join(text.split())[:32]


def _poses(track: dict[str, Any], at: int) -> list[Pose]:
    """Return the bodies' poses in a frame. A track that has ended stays at its last."""
    return np.asarray(track["poses"][min(at, len(track["poses"]) - 1)]).tolist()


class _Panel:
    """One track's picture, which starts with the walls and pegs."""

    def __init__(self, rollout: Rollout, view: View, width: int) -> None:
        self.image = Image.new("RGB", (width * _OVERSAMPLE, width * 3 // 4 * _OVERSAMPLE), _PANEL)
        self._draw = ImageDraw.Draw(self.image)
        self._rollout = rollout
        self._view = view
        self._scale = self.image.width / self._view.width
        radii = rollout.get("segment_radii", [_WALL_RADIUS] * len(rollout["segments"]))
        for (x1, y1, x2, y2), radius in zip(rollout["segments"], radii, strict=True):
            self._line((x1, y1), (x2, y2), _WALL, round(2 * radius * self._scale))
        for x, y, radius in rollout["pegs"]:
            self._draw.circle(self._pixel(x, y), radius * self._scale, _WALL)

    def joints(self, poses: list[Pose]) -> None:
        for joint in self._rollout["joints"]:
            x, y = poses[joint["body"]][:2]
            other_x, other_y = poses[joint["other"]][:2] if "other" in joint else joint["anchor"]
            self._line((x, y), (other_x, other_y), _INK, _OVERSAMPLE)
            if "anchor" in joint:
                self._draw.circle(self._pixel(other_x, other_y), 2 * _OVERSAMPLE, _INK)

    def bodies(self, poses: list[Pose], fill: str | None, outline: str) -> None:
        for body, (x, y, angle) in zip(self._rollout["bodies"], poses, strict=True):
            if "radius" in body:
                self._draw.circle(self._pixel(x, y), body["radius"] * self._scale, fill, outline)
                continue
            cos = math.cos(angle)
            sin = math.sin(angle)
            half_x = body["width"] / 2
            half_y = body["height"] / 2
            corners = [(-half_x, -half_y), (half_x, -half_y), (half_x, half_y), (-half_x, half_y)]
            turned = [self._pixel(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in corners]
            self._draw.polygon(turned, fill, outline)

    def _line(self, start: Point, end: Point, colour: str, width: int) -> None:
        self._draw.line([self._pixel(*start), self._pixel(*end)], colour, max(width, 1))

    def _pixel(self, x: float, y: float) -> Point:
        """Return a point's pixel, clamped since Pillow overflows on a body that flew very far."""
        across = (x - self._view.left) * self._scale
        down = self.image.height - (y - self._view.bottom) * self._scale
        return min(max(across, -1e4), 1e4), min(max(down, -1e4), 1e4)
