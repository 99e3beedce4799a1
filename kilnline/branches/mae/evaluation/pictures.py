"""Sheets of small images in true colour, or in the colours of their classes."""

import colorsys
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from kilnline.branches.mae.data.bands import Bands
from kilnline.core.errors import KilnlineError

HIDDEN, UNUSABLE = (70, 70, 70), (190, 150, 215)
_PANEL_PIXELS, _GAP, _LEFT, _LINE = 160, 6, 150, 18
_PAPER = (255, 255, 255)
_GAMMA = 0.7


def true_colour(
    images: np.ndarray, truth: np.ndarray, usable: np.ndarray, bands: Bands, colours: Sequence[int]
) -> np.ndarray:
    """From standardised (..., bands, height, width), in the one stretch that suits `truth`."""
    images, truth = (
        np.moveaxis(bands.restore(one).take(np.subtract(colours, 1), -3), -3, -1)
        for one in (images, truth)
    )
    # The median of the dates' brightest keeps snow from setting it.
    highs = [np.percentile(one[ok], 99) for one, ok in zip(truth, usable, strict=True) if ok.any()]
    white = max(1.5 * float(np.median(highs or [1.0])), 1e-9)
    return 255 * np.clip(images / white, 0, 1) ** _GAMMA


def class_colour(rank: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that any first few differ well."""
    colour = colorsys.hsv_to_rgb((0.13 + 0.382 * rank) % 1, 0.65, (0.9, 0.65)[rank % 2])
    return tuple(round(255 * part) for part in colour)


def class_colours(codes: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """White where a code is none of the classes."""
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
    """Each column has a title, and an image (height, width, 3) for each row."""
    try:
        from PIL import Image, ImageDraw, ImageFont
    except ImportError:
        raise KilnlineError(
            "pictures need Pillow. Run `pip install pillow`, or set mae.evaluate.pictures to 0."
        ) from None
    height, width, _ = np.max([panels[0].shape for _, panels in columns], 0).tolist()
    zoom = max(1, round(_PANEL_PIXELS / max(height, width)))
    across, down = max(width * zoom, 80) + _GAP, max(height * zoom, 16) + _GAP
    top = _GAP + _LINE * max(title.count("\n") + 1 for title, _ in columns)
    sheet = Image.new("RGB", (_LEFT + across * len(columns), top + down * len(rows)), _PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, label in enumerate(rows):
        pen.text((_GAP, top + row * down + down // 2 - 10), label, "black", font)
    for column, (title, panels) in enumerate(columns):
        pen.text((_LEFT + column * across, 4), title, "black", font)
        for row, panel in enumerate(panels):
            large = panel.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
            sheet.paste(Image.fromarray(large), (_LEFT + column * across, top + row * down))
    sheet.save(file)
