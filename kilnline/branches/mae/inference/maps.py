"""Georeferenced maps of one site, from all of its dates: features, and land cover."""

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
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.probe import Probe
from kilnline.branches.mae.sources.acquisitions import site_key
from kilnline.branches.mae.sources.dates import year_and_day
from kilnline.branches.mae.sources.images import Image, read_area
from kilnline.branches.mae.sources.rasters import Area, Grid, created
from kilnline.core.errors import KilnlineError, listed

_BLOCK_CELLS = 64  # also the side of the file's tiles, so that each is written once
_WINDOWS_OF_DATES = 4  # read at once


def write_feature_map(
    model: PrithviMAE, bands: Bands, images: Sequence[Image], out: Path
) -> tuple[Grid, int]:
    """A band for each feature and a cell for each patch. Returns its grid, and its blank cells."""
    grid, blank = images[0].grid.coarser(model.config.patch_size[1]), 0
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
    """On the images' own grid. Returns the pixels of each class, and under None the blank ones."""
    grid, side = images[0].grid, model.config.patch_size[1]
    cells, classes = grid.coarser(side).area, probe.classes.tolist()
    dtype = np.min_scalar_type(max(classes) + 1)
    nodata, counts = np.iinfo(dtype).max if 0 in classes else 0, Counter[int | None]()
    with created(out, grid, count=1, dtype=dtype, nodata=nodata) as raster:
        raster.write_colormap(1, {code: class_colour(rank) for rank, code in enumerate(classes)})
        for block in grid.area.tiles(_BLOCK_CELLS * side):
            own = Area(
                block.top // side, block.left // side, *(-(-one // side) for one in block[2:])
            )
            around = own.with_margin(1, cells)  # to interpolate across the block's edges
            # The probe is linear, so this equals interpolating the features, as its scoring does.
            logits = at_pixels(probe.logits(_features(model, bands, images, around)), side)
            logits = logits[:, *block.slices(Area(*(one * side for one in around)))]
            codes = torch.where(logits[0].isnan(), nodata, probe.classes[logits.argmax(0)]).numpy()
            raster.write(codes.astype(dtype), 1, window=block.ranges())
            for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
                counts[None if code == nodata else int(code)] += int(count)
    return counts


def _features(model: PrithviMAE, bands: Bands, images: Sequence[Image], block: Area) -> Tensor:
    """For a block of cells, from the windows that the whole site would have there."""
    config, grid = model.config, images[0].grid
    side, across = config.patch_size[1], config.grid()[1]
    tops, lefts = (
        np.array([at for at in window_starts(config, cells) if first - across < at < first + count])
        for cells, first, count in zip(
            grid.coarser(side).area[2:], block[:2], block[2:], strict=True
        )
    )
    cells = Area(*map(int, (tops[0], lefts[0], np.ptp(tops) + across, np.ptp(lefts) + across)))
    area = Area(*(one * side for one in cells)).with_margin(0, grid.area)
    centre, step = grid.degrees([area])[0], _WINDOWS_OF_DATES * config.num_frames
    sums: list[Tensor] = []
    for dates in np.array_split(np.arange(len(images)), -(-len(images) // step)):
        frames = []
        for image in (images[at] for at in dates):
            pixels, usable = read_area(image, area)
            frames.append(
                (
                    bands.standardise(pixels, usable).astype(np.float16),
                    usable,
                    year_and_day(image.day),
                )
            )
        pixels, usable, time = map(np.array, zip(*frames, strict=True))
        chip = Chip(images[0].site, pixels, usable, time, centre)
        own = feature_sums(model, chip, (tops - tops[0]).tolist(), (lefts - lefts[0]).tolist())
        sums = [old + new for old, new in zip(sums, own, strict=True)] if sums else [*own]
    return (sums[0] / sums[1])[:, *block.slices(cells)]


def choose_probe(probes: dict[str, Probe], name: str | None, images: Sequence[Image]) -> str:
    """The one named, or the only one, or that of the site which the images' folders name."""
    by_key = {site_key(site): site for site in probes}
    if name is not None:
        found = by_key.get(site_key(name))
    elif len(probes) == 1:
        found = next(iter(probes))
    else:
        site, file = images[0].site, images[0].file.absolute()
        names = (site.rpartition(": ")[2], *(folder.name for folder in file.parents))
        found = next(filter(None, (by_key.get(site_key(one)) for one in names)), None)
    if found is None:
        problem = (
            f"no probe {name!r}"
            if name
            else "a probe for each site's legend, and none is named as these images' folder"
        )
        raise KilnlineError(
            f"the model has {problem}. Choose one with --probe: {listed([*probes], 30)}."
        )
    return found
