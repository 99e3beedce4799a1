"""Sheets of small images in true colour, or in the colours of their classes."""

import colorsys
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from kilnline.branches.mae.data.bands import Bands
from kilnline.core.errors import KilnlineError

HIDDEN = (70, 70, 70)
UNUSABLE = (190, 150, 215)
# A sheet's layout, in pixels.
_PANEL_SIDE = 160
_GAP = 6
_LABEL_WIDTH = 180
_LINE_HEIGHT = 18
_PAPER = (255, 255, 255)
_GAMMA = 0.7


def true_colour(
    images: np.ndarray, truth: np.ndarray, usable: np.ndarray, bands: Bands, colours: Sequence[int]
) -> np.ndarray:
    """Turn standardised (..., bands, height, width) into RGB, stretched to suit `truth`."""

    def rgb(pixels: np.ndarray) -> np.ndarray:
        chosen = bands.restore(pixels).take(np.subtract(colours, 1), -3)
        return np.moveaxis(chosen, -3, -1)

    # The median of the dates' brightest keeps snow from setting the stretch.
    dates = zip(rgb(truth), usable, strict=True)
    highs = [np.percentile(image[clear], 99) for image, clear in dates if clear.any()]
    white = max(1.5 * float(np.median(highs or [1.0])), 1e-9)
    return 255 * np.clip(rgb(images) / white, 0, 1) ** _GAMMA


def class_colour(rank: int) -> tuple[int, ...]:
    """Return the colour of a class. Hues lie a golden angle apart, so the first few differ well."""
    hue = (0.13 + 0.382 * rank) % 1
    brightness = 0.65 if rank % 2 else 0.9
    colour = colorsys.hsv_to_rgb(hue, 0.65, brightness)
    return tuple(round(255 * part) for part in colour)


def class_colours(codes: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """Paint a map of codes. It is white where a code is none of the classes."""
    image = np.full((*codes.shape, 3), _PAPER)
    for rank, code in enumerate(classes):
        image[codes == code] = class_colour(rank)
    return image


def date_text(year: float, day: float) -> str:
    if np.isnan(day):
        return "no date"
    if not 1 < year < 9999:
        return f"day {day:g}"
    return (date(int(year), 1, 1) + timedelta(int(day) - 1)).isoformat()


def save_sheet(
    rows: Sequence[str], columns: Sequence[tuple[str, Sequence[np.ndarray]]], file: Path
) -> None:
    """Save a table. Each column has a title, and an image (height, width, 3) for each row."""
    try:
        from PIL import Image, ImageDraw, ImageFont
    except ImportError:
        raise KilnlineError(
            "pictures need Pillow. Run `pip install pillow`, or set mae.evaluate.pictures to 0."
        ) from None
    height, width, _ = np.max([panels[0].shape for _, panels in columns], 0).tolist()
    zoom = max(1, round(_PANEL_SIDE / max(height, width)))
    across = max(width * zoom, 80) + _GAP
    down = max(height * zoom, 16) + _GAP
    top = _GAP + _LINE_HEIGHT * max(title.count("\n") + 1 for title, _ in columns)
    sheet = Image.new("RGB", (_LABEL_WIDTH + across * len(columns), top + down * len(rows)), _PAPER)
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(14)
    for row, label in enumerate(rows):
        pen.text((_GAP, top + row * down + down // 2 - 10), label, "black", font)
    for column, (title, panels) in enumerate(columns):
        pen.text((_LABEL_WIDTH + column * across, 4), title, "black", font)
        for row, panel in enumerate(panels):
            large = panel.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
            sheet.paste(Image.fromarray(large), (_LABEL_WIDTH + column * across, top + row * down))
    sheet.save(file)
