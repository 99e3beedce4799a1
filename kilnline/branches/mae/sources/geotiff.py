"""Cutting dated GeoTIFFs into chips."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.data.settings import DataSettings
from kilnline.branches.mae.sources.acquisitions import Acquisition
from kilnline.branches.mae.sources.agreement import common_names, require_same_units
from kilnline.branches.mae.sources.channels import Reading
from kilnline.branches.mae.sources.dates import year_and_day
from kilnline.branches.mae.sources.images import Image, by_site, open_images, read_area
from kilnline.branches.mae.sources.rasters import Area, Grid
from kilnline.branches.mae.sources.split import split_places, without_overlaps
from kilnline.core.errors import KilnlineError

_BLOCK_BYTES = 2**28  # read at once, over all dates


class _Site(NamedTuple):
    name: str
    images: list[Image]
    grid: Grid
    dtype: np.dtype
    areas: list[Area]


class GeotiffChips:
    """Checks every file and plans the split first; iterating then reads the pixels."""

    def __init__(
        self, acquisitions: list[Acquisition], settings: DataSettings, reading: Reading
    ) -> None:
        self._settings, self._size = settings, settings.image_size * settings.chip_windows
        self.images = open_images(acquisitions, reading)
        self._sites = [self._site(name, own) for name, own in by_site(self.images).items()]
        self.band_names = common_names(self.images, reading.trained_names)
        require_same_units(self.images)
        self.grids = {site.name: site.grid for site in self._sites}
        self.dtype = np.result_type(*(site.dtype for site in self._sites))
        self.left_out: Counter[str] = Counter()

    def _site(self, name: str, images: list[Image]) -> _Site:
        for image in images:
            if image.day is None and not image.part:
                raise KilnlineError(
                    f"{image.file} has no date in its name or its folder's. Add one, as in "
                    "2018-08-04, or list the images in a CSV with the columns path and date."
                )
        grid, dtype = images[0].grid, np.result_type(*{image.dtype for image in images})
        corners = itertools.product((0, 1), repeat=2)
        if not all(np.isfinite(grid.degrees([grid.area], *at)).all() for at in corners):
            raise KilnlineError(
                f"{images[0].file} has no CRS that gives latitude and longitude: it is {grid}. "
                "Georeference it, or correct its CRS."
            )
        # A sliver at the edge would be mostly padding.
        least = [min(self._settings.image_size // 2, side) for side in grid.area[2:]]
        tiles = grid.area.tiles(self._size)
        areas = [area for area in tiles if area.height >= least[0] and area.width >= least[1]]
        return _Site(name, images, grid, dtype, areas)

    def __iter__(self) -> Iterator[tuple[str, Chip]]:
        sites, settings = self._sites, self._settings
        names = [site.name for site in sites for _ in site.areas]
        centres = np.concatenate([site.grid.degrees(site.areas) for site in sites])
        reaches = np.concatenate([_reaches(site) for site in sites])
        splits = split_places(names, settings.validation_share, settings.seed)
        splits = without_overlaps(splits, centres, reaches, np.array(names))
        plans = zip(splits, centres, strict=True)
        for site in sites:
            yield from self._read(site, dict(zip(site.areas, plans, strict=False)))

    def _read(
        self, site: _Site, plans: dict[Area, tuple[str, np.ndarray]]
    ) -> Iterator[tuple[str, Chip]]:
        settings = self._settings
        time = np.array([year_and_day(image.day) for image in site.images])
        pixel_bytes = len(site.images) * settings.channels * site.dtype.itemsize
        chips_a_side = max(1, math.isqrt(_BLOCK_BYTES // pixel_bytes) // self._size)
        for block in site.grid.area.tiles(chips_a_side * self._size):
            read = [read_area(image, block) for image in site.images]
            for area in block.tiles(self._size):
                if area not in plans:
                    self.left_out["slivers at an edge"] += 1
                    continue
                (split, centre), inside = plans[area], (Ellipsis, *area.slices(block))
                usable = np.stack([clear[inside] for _, clear in read])
                kept = np.flatnonzero(usable.mean((1, 2)) >= settings.min_usable)
                self.left_out["cloudy or empty dates of a chip"] += len(usable) - len(kept)
                if len(kept):
                    pixels = np.stack([read[at][0][inside] for at in kept])
                    yield split, Chip(site.name, pixels, usable[kept], time[kept], centre, area[:2])


def _reaches(site: _Site) -> np.ndarray:
    """How far each chip's corners lie from its centre, in latitude and in longitude."""
    corners = [site.grid.degrees(site.areas, *at) for at in itertools.product((0, 1), repeat=2)]
    apart = (np.array(corners) - site.grid.degrees(site.areas) + 180) % 360 - 180
    return np.abs(apart).max(0)
