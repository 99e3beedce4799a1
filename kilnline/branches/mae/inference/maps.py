"""Georeferenced maps of one site, from all of its dates: features, and land cover."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.evaluation.pictures import class_colour
from kilnline.branches.mae.features import at_pixels, feature_sums, window_starts
from kilnline.branches.mae.prithvi import Config, PrithviMAE
from kilnline.branches.mae.probe import Probe
from kilnline.branches.mae.sources.acquisitions import site_key
from kilnline.branches.mae.sources.dates import year_and_day
from kilnline.branches.mae.sources.grids import Area, Grid
from kilnline.branches.mae.sources.images import Image, read_area
from kilnline.branches.mae.sources.rasters import created
from kilnline.core.errors import KilnlineError, listed

_BLOCK_CELLS = 64  # also the side of the file's tiles, so that each is written once
_WINDOWS_OF_DATES = 4  # read at once


def write_feature_map(
    model: PrithviMAE, bands: Bands, images: Sequence[Image], out: Path
) -> tuple[Grid, int]:
    """Write a band for each feature and a cell for each patch.

    Returns the grid of the map, and how many of its cells are blank.
    """
    grid = images[0].grid.coarser(model.config.patch_size[1])
    blank = 0
    profile = {"count": model.config.embed_dim, "dtype": "float32", "nodata": np.nan}
    tiles = {"blockxsize": _BLOCK_CELLS, "blockysize": _BLOCK_CELLS}
    with created(out, grid, **profile, **tiles) as raster:
        for block in grid.area.tiles(_BLOCK_CELLS):
            features = _features(model, bands, images, block)
            blank += int(features[0].isnan().sum())
            raster.write(features.numpy(), window=block.ranges())
    return grid, blank


def write_land_cover(
    model: PrithviMAE, bands: Bands, probe: Probe, images: Sequence[Image], out: Path
) -> Counter[int | None]:
    """Write a class for each pixel. Returns their counts by class, with the blank under None."""
    grid = images[0].grid
    side = model.config.patch_size[1]
    all_cells = grid.coarser(side).area
    classes = probe.classes.tolist()
    dtype = np.min_scalar_type(max(classes) + 1)
    nodata = np.iinfo(dtype).max if 0 in classes else 0
    counts: Counter[int | None] = Counter()
    with created(out, grid, count=1, dtype=dtype, nodata=nodata) as raster:
        raster.write_colormap(1, {code: class_colour(rank) for rank, code in enumerate(classes)})
        for block in grid.area.tiles(_BLOCK_CELLS * side):
            cells = Area(*(math.ceil(pixels / side) for pixels in block))
            cells = cells.with_margin(1, all_cells)  # to interpolate across the block's edges
            # The probe is linear, so this equals interpolating the features, as its scoring does.
            logits = at_pixels(probe.logits(_features(model, bands, images, cells)), side)
            logits = logits[:, *block.slices(cells.scaled(side))]
            codes = torch.where(logits[0].isnan(), nodata, probe.classes[logits.argmax(0)]).numpy()
            raster.write(codes.astype(dtype), 1, window=block.ranges())
            for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
                counts[None if code == nodata else int(code)] += int(count)
    return counts


def _features(model: PrithviMAE, bands: Bands, images: Sequence[Image], block: Area) -> Tensor:
    """Return the features of a block of cells, from the windows that the whole site has there."""
    config = model.config
    grid = images[0].grid
    side = config.patch_size[1]
    across = config.grid()[1]
    all_cells = grid.coarser(side).area
    tops = _starts_touching(config, all_cells.height, block.top, block.height)
    lefts = _starts_touching(config, all_cells.width, block.left, block.width)
    cells = Area(tops[0], lefts[0], tops[-1] - tops[0] + across, lefts[-1] - lefts[0] + across)
    area = cells.scaled(side).with_margin(0, grid.area)
    tops = [top - cells.top for top in tops]
    lefts = [left - cells.left for left in lefts]

    total = torch.zeros(())
    weight = torch.zeros(())
    groups = math.ceil(len(images) / (_WINDOWS_OF_DATES * config.num_frames))
    for dates in np.array_split(np.arange(len(images)), groups):
        chip = _read_chip([images[date] for date in dates], bands, area)
        features, shares = feature_sums(model, chip, tops, lefts)
        total = total + features
        weight = weight + shares
    return (total / weight)[:, *block.slices(cells)]


def _starts_touching(config: Config, cells: int, first: int, count: int) -> list[int]:
    """Return the starts of those windows along a side that cover any of `count` cells."""
    across = config.grid()[1]
    starts = window_starts(config, cells)
    return [start for start in starts if first - across < start < first + count]


def _read_chip(images: list[Image], bands: Bands, area: Area) -> Chip:
    """Read an area as a standardised chip, in float16 as the probe's training chips were."""
    pixels = []
    usable = []
    for image in images:
        values, clear = read_area(image, area)
        pixels.append(bands.standardise(values, clear).astype(np.float16))
        usable.append(clear)
    time = np.array([year_and_day(image.day) for image in images])
    centre = images[0].grid.degrees([area])[0]
    return Chip(images[0].site, np.array(pixels), np.array(usable), time, centre)


def choose_probe(probes: dict[str, Probe], name: str | None, images: Sequence[Image]) -> str:
    """Choose the named probe, or the only one, or that of the site which the folders name."""
    if name is None and len(probes) == 1:
        return next(iter(probes))
    if name is None:
        site = images[0].site.rpartition(": ")[2]
        candidates = [site, *(folder.name for folder in images[0].file.absolute().parents)]
        problem = "a probe for each site's legend, and none is named as these images' folder"
    else:
        candidates = [name]
        problem = f"no probe {name!r}"
    by_key = {site_key(site): site for site in probes}
    for candidate in candidates:
        if site_key(candidate) in by_key:
            return by_key[site_key(candidate)]
    raise KilnlineError(
        f"the model has {problem}. Choose one with --probe: {listed([*probes], 30)}."
    )
