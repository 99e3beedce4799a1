"""Copies of images whose cloudy and missing pixels are filled in."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import minimum_filter

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.filling import candidate_dates, predicted_gaps
from kilnline.branches.mae.inference.inputs import require_no_inputs
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.rims import REACH, without_missed_clouds
from kilnline.branches.mae.sources.acquisitions import FILLED_FOLDER
from kilnline.branches.mae.sources.dates import year_and_day
from kilnline.branches.mae.sources.grids import Area
from kilnline.branches.mae.sources.images import Image, by_site, read_area, read_stored
from kilnline.branches.mae.sources.rasters import TIFF_SUFFIXES, created, opened
from kilnline.core.errors import KilnlineError

_BLOCK_PIXELS = 512  # the side of what is filled at once
_WIDEST = 256
_OBSERVED, _FILLED, _UNFILLED = range(3)


def reconstruct(
    model: PrithviMAE, bands: Bands, images: Sequence[Image], out: Path, widen: int | None = None
) -> Iterator[tuple[Path, Counter[str]]]:
    """Yield each file written, with its counts of `filled`, `unfilled` and `rim` pixels.

    Every date's gaps first grow over their rims, or else by exactly `widen` pixels.
    """
    if widen is not None and not 0 <= widen <= _WIDEST:
        raise KilnlineError(f"--widen: give 0 to {_WIDEST} pixels.")
    if model.config.norm_pix_loss:
        raise KilnlineError(
            "this model was trained with norm_pix_loss, so it predicts no brightness. "
            "Train one with mae.model.norm_pix_loss set to false."
        )
    sites = by_site(images)
    outputs = _outputs(images, out)
    require_no_inputs([*outputs, *map(marks_file, outputs)], images)
    for file, target in outputs.items():
        others = [image for image in sites[target.site] if image.name != target.name]
        others.sort(key=lambda image: abs((image.day or date.min) - (target.day or date.min)))
        yield file, _write(model, bands, [target, *others], file, widen)


def marks_file(output: Path) -> Path:
    """Return the raster that says which of an output's pixels are estimates."""
    return output.parent / FILLED_FOLDER / output.name


def _outputs(images: Sequence[Image], out: Path) -> dict[Path, Image]:
    """Return each output's image. A GeoTIFF takes the first; a folder takes all, by their names."""
    if out.suffix.lower() in TIFF_SUFFIXES:
        return {out: images[0]}
    files = [Path(os.path.abspath(image.file)) for image in images]
    root = os.path.commonpath([file.parent for file in files])
    outputs = {}
    for image, file in zip(images, files, strict=True):
        own = file.with_stem(f"{file.stem}_{image.part}") if image.part else file
        outputs[out / own.relative_to(root)] = image
    return outputs


def _write(
    model: PrithviMAE, bands: Bands, images: list[Image], file: Path, widen: int | None
) -> Counter[str]:
    """Fill the first image, one block at a time. Its mask band marks what is left unfilled."""
    target = images[0]
    size = model.config.img_size[0]
    grid = target.grid
    declared = target.channels[0].nodata
    profile = {"count": len(target.channels), "dtype": target.stored_type, "nodata": declared}
    counts: Counter[str] = Counter()
    with (
        created(file, grid, **profile, photometric="minisblack") as output,
        created(marks_file(file), grid, count=1, dtype="uint8") as marks,
    ):
        _describe(output, target)
        marks.descriptions = ("0: observed, 1: filled by the model, 2: left unfilled",)
        for block in grid.area.tiles(math.ceil(_BLOCK_PIXELS / size) * size):
            pixels, state, is_rim = _fill_block(model, bands, images, block, widen)
            counts["rim"] += int((is_rim & (state == _FILLED)).sum())
            counts["filled"] += int((state == _FILLED).sum())
            counts["unfilled"] += int((state == _UNFILLED).sum())
            output.write(pixels, window=block.ranges())
            output.write_mask(state != _UNFILLED, window=block.ranges())
            marks.write(state, 1, window=block.ranges())
    return counts


def _fill_block(
    model: PrithviMAE, bands: Bands, images: list[Image], block: Area, widen: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a block of the first image in its stored units, and what became of each pixel.

    The third array marks the pixels by which the gaps grew.
    """
    target = images[0]
    # The block's edge needs its context, and a rim may belong to a gap beyond even that.
    area = block.with_margin(model.config.img_size[0] // 2, target.grid.area)
    wider = area.with_margin(REACH if widen is None else widen, target.grid.area)
    pixels, was_usable = read_stored(target, wider)
    state = np.full(wider.shape, _OBSERVED, np.uint8)
    if not was_usable.all():
        chip = _grown(_context(model, bands, images, wider), bands, widen)
        state[~chip.usable[0]] = _UNFILLED
        inside = (..., *area.slices(wider))
        chip = chip._replace(pixels=chip.pixels[inside], usable=chip.usable[inside])
        predicted, filled = predicted_gaps(model, chip)
        stored = _as_stored(bands.restore(predicted), target)
        pixels[inside] = np.where(filled, stored, pixels[inside])
        state[inside][filled] = _FILLED
    is_rim = was_usable & (state != _OBSERVED)
    own = (..., *block.slices(wider))
    return pixels[own], state[own], is_rim[own]


def _describe(output: Any, image: Image) -> None:
    """Copy the source's tags. A product's bands get their common names, scale and offset."""
    channels = image.channels
    with opened(channels[0].file) as source:
        output.update_tags(**source.tags())
    if image.acquisition.scene:
        output.descriptions = [channel.name or None for channel in channels]
    else:
        output.descriptions = [channel.label or None for channel in channels]
    output.scales = [channel.scale for channel in channels]
    output.offsets = [channel.offset for channel in channels]
    output.units = [channel.unit for channel in channels]


def _context(model: PrithviMAE, bands: Bands, images: list[Image], area: Area) -> Chip:
    """Read the first image, and then the next ones that show any ground in the area."""
    frames: list[tuple] = []
    for image in images:
        pixels, usable = read_area(image, area)
        if usable.any() or not frames:
            frames.append((bands.standardise(pixels, usable), usable, year_and_day(image.day)))
        if len(frames) == candidate_dates(model):
            break
    pixels, usable, time = map(np.array, zip(*frames, strict=True))
    return Chip(images[0].site, pixels, usable, time, images[0].grid.degrees([area])[0])


def _grown(chip: Chip, bands: Bands, widen: int | None) -> Chip:
    """Grow every date's gaps. The image's edge is no gap."""
    if widen is None:
        return without_missed_clouds(chip, bands, target=0)
    side = 2 * widen + 1
    usable = minimum_filter(chip.usable, (1, side, side), mode="nearest")
    return chip._replace(pixels=chip.pixels * usable[:, None], usable=usable)


def _as_stored(values: np.ndarray, image: Image) -> np.ndarray:
    """Convert values from our units to the numbers and the type that the image stores."""
    if image.conversion is not None:
        gain, shift = image.conversion
        values = (values - shift) / gain
    dtype = image.stored_type
    if dtype.kind == "f":
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    values = values.round().clip(limits.min, limits.max)

    # A filled pixel must not read as missing.
    nodata = image.channels[0].nodata
    if nodata is None:
        nodata = image.reading.nodata
    step = -1 if nodata == limits.max else 1
    return np.where(values == nodata, values + step, values).astype(dtype)
