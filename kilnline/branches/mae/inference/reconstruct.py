"""Copies of images whose cloudy and missing pixels are filled in."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.filling import candidate_dates, predicted_gaps
from kilnline.branches.mae.inference.inputs import require_no_inputs
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.sources.acquisitions import FILLED_FOLDER
from kilnline.branches.mae.sources.dates import year_and_day
from kilnline.branches.mae.sources.images import Image, by_site, read_area, read_stored
from kilnline.branches.mae.sources.rasters import TIFF_SUFFIXES, Area, created, opened
from kilnline.core.errors import KilnlineError

_BLOCK_PIXELS, _WIDEST = 512, 256
_OBSERVED, _FILLED, _UNFILLED = range(3)


def reconstruct(
    model: PrithviMAE, bands: Bands, images: Sequence[Image], out: Path, widen: int = 0
) -> Iterator[tuple[Path, Counter[str]]]:
    """Yield each file written, with its counts of `filled` and `unfilled` pixels.

    Every date's gaps grow by `widen` pixels first.
    """
    if not 0 <= widen <= _WIDEST:
        raise KilnlineError(f"--widen: give 0 to {_WIDEST} pixels.")
    if model.config.norm_pix_loss:
        raise KilnlineError(
            "this model was trained with norm_pix_loss, so it predicts no brightness. "
            "Train one with mae.model.norm_pix_loss set to false."
        )
    sites, outputs = by_site(images), _outputs(images, out)
    require_no_inputs([*outputs, *map(marks_file, outputs)], images)
    for file, target in outputs.items():
        others = [image for image in sites[target.site] if image.name != target.name]
        others.sort(key=lambda image: abs((image.day or date.min) - (target.day or date.min)))
        yield file, _write(model, bands, [target, *others], file, widen)


def marks_file(output: Path) -> Path:
    """The raster that says which of an output's pixels are estimates."""
    return output.parent / FILLED_FOLDER / output.name


def _outputs(images: Sequence[Image], out: Path) -> dict[Path, Image]:
    """A GeoTIFF name takes the first image. A folder takes all, under their own names."""
    if out.suffix.lower() in TIFF_SUFFIXES:
        return {out: images[0]}
    files = [Path(os.path.abspath(image.file)) for image in images]
    root, outputs = os.path.commonpath([file.parent for file in files]), {}
    for image, file in zip(images, files, strict=True):
        own = file.with_stem(f"{file.stem}_{image.part}") if image.part else file
        outputs[out / own.relative_to(root)] = image
    return outputs


def _write(
    model: PrithviMAE, bands: Bands, images: list[Image], file: Path, widen: int
) -> Counter[str]:
    """Fill the first image, one block at a time. Its mask band marks what is left unfilled."""
    target, size = images[0], model.config.img_size[0]
    grid, declared = target.grid, target.channels[0].nodata
    missing = target.reading.nodata if declared is None else declared
    profile = {"count": len(target.channels), "dtype": target.stored_type, "nodata": declared}
    counts: Counter[str] = Counter()
    with (
        created(file, grid, **profile, photometric="minisblack") as output,
        created(marks_file(file), grid, count=1, dtype="uint8") as marks,
    ):
        _describe(output, target)
        marks.descriptions = ("0: observed, 1: filled by the model, 2: left unfilled",)
        for block in grid.area.tiles(math.ceil(_BLOCK_PIXELS / size) * size):
            area = block.with_margin(size // 2 + widen, grid.area)
            pixels, usable = read_stored(target, area)
            usable = _shrunk(usable, widen)
            inside, state = (Ellipsis, *block.slices(area)), np.where(usable, _OBSERVED, _UNFILLED)
            if not usable[inside].all():
                predicted, filled = predicted_gaps(
                    model, _context(model, bands, images, area, widen)
                )
                values = bands.restore(predicted)
                if (conversion := target.conversion) is not None:
                    values = (values - conversion[1]) / conversion[0]
                pixels = np.where(filled, _as_type(values, pixels.dtype, missing), pixels)
                state[filled] = _FILLED
            state = state[inside].astype(np.uint8)
            counts.update(
                filled=int((state == _FILLED).sum()), unfilled=int((state == _UNFILLED).sum())
            )
            output.write(pixels[inside], window=block.ranges())
            output.write_mask(state != _UNFILLED, window=block.ranges())
            marks.write(state, 1, window=block.ranges())
    return counts


def _describe(output: Any, image: Image) -> None:
    """As the source is. A product's bands get their common names, scale and offset."""
    channels, is_scene = image.channels, image.acquisition.scene is not None
    with opened(channels[0].file) as source:
        output.update_tags(**source.tags())
    output.descriptions = [(one.name if is_scene else one.label) or None for one in channels]
    output.scales, output.offsets = zip(*((one.scale, one.offset) for one in channels), strict=True)
    output.units = [one.unit for one in channels]


def _context(model: PrithviMAE, bands: Bands, images: list[Image], area: Area, widen: int) -> Chip:
    """The first image, then the next ones that show any ground here."""
    frames: list[tuple] = []
    for image in images:
        pixels, usable = read_area(image, area)
        usable = _shrunk(usable, widen)
        if usable.any() or not frames:
            frames.append((bands.standardise(pixels, usable), usable, year_and_day(image.day)))
        if len(frames) == candidate_dates(model):
            break
    pixels, usable, time = map(np.array, zip(*frames, strict=True))
    return Chip(images[0].site, pixels, usable, time, images[0].grid.degrees([area])[0])


def _shrunk(usable: np.ndarray, pixels: int) -> np.ndarray:
    """Without what lies within so many pixels of a gap. The image's edge is no gap."""
    for _ in range(2):  # across, and then down
        padded = np.pad(usable, [(0, 0), (pixels, pixels)], "edge")
        around = np.lib.stride_tricks.sliding_window_view(padded, 2 * pixels + 1, 1)
        usable = np.transpose(around.all(-1))
    return usable


def _as_type(values: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    if dtype.kind == "f":
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    values = values.round().clip(limits.min, limits.max)
    # A filled pixel must not read as missing.
    return (values + (values == nodata) * (-1 if nodata == limits.max else 1)).astype(dtype)
