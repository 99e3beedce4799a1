"""Cutting dated GeoTIFFs into chips."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.data.settings import DataSettings
from kilnline.branches.mae.sources.acquisitions import Acquisition
from kilnline.branches.mae.sources.agreement import check_offsets, common_names, require_same_units
from kilnline.branches.mae.sources.channels import Reading
from kilnline.branches.mae.sources.dates import year_and_day
from kilnline.branches.mae.sources.grids import Area, Grid
from kilnline.branches.mae.sources.images import Image, by_site, open_images, read_area
from kilnline.branches.mae.sources.split import split_places, without_overlaps
from kilnline.core.errors import KilnlineError

_BLOCK_BYTES = 2**28  # read at once, over all dates
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))  # shares of an area, down and across


class _Site(NamedTuple):
    name: str
    images: list[Image]
    grid: Grid
    dtype: np.dtype
    areas: list[Area]  # of its chips


class GeotiffChips:
    """Checks every file and plans the split first; iterating then reads the pixels."""

    def __init__(
        self, acquisitions: list[Acquisition], settings: DataSettings, reading: Reading
    ) -> None:
        self._settings = settings
        self._size = settings.image_size * settings.chip_windows
        self.images = open_images(acquisitions, reading)
        self._sites = [self._site(name, own) for name, own in by_site(self.images).items()]
        self.band_names = common_names(self.images, reading.trained_names)
        require_same_units(self.images)
        check_offsets(self.images)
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
        grid = images[0].grid
        corners = [grid.degrees([grid.area], *corner) for corner in _CORNERS]
        if not np.isfinite(corners).all():
            raise KilnlineError(
                f"{images[0].name} has no CRS that gives latitude and longitude: it is {grid}. "
                "Georeference it, or correct its CRS."
            )
        # A sliver at the edge would be mostly padding.
        least_height = min(self._settings.image_size // 2, grid.area.height)
        least_width = min(self._settings.image_size // 2, grid.area.width)
        tiles = grid.area.tiles(self._size)
        areas = [
            area for area in tiles if area.height >= least_height and area.width >= least_width
        ]
        dtype = np.result_type(*{image.dtype for image in images})
        return _Site(name, images, grid, dtype, areas)

    def __iter__(self) -> Iterator[tuple[str, Chip]]:
        names = [site.name for site in self._sites for _ in site.areas]
        centres = np.concatenate([site.grid.degrees(site.areas) for site in self._sites])
        reaches = np.concatenate([_reaches(site) for site in self._sites])
        splits = split_places(names, self._settings.validation_share, self._settings.seed)
        splits = without_overlaps(splits, centres, reaches, np.array(names))
        start = 0
        for site in self._sites:
            plans = {
                area: (splits[number], centres[number])
                for number, area in enumerate(site.areas, start)
            }
            yield from self._read(site, plans)
            start += len(site.areas)

    def _read(
        self, site: _Site, plans: dict[Area, tuple[str, np.ndarray]]
    ) -> Iterator[tuple[str, Chip]]:
        """Yield a site's chips. `plans` holds the split and the centre of each.

        Files are read in blocks of many chips, since each read opens and decompresses them anew.
        """
        time = np.array([year_and_day(image.day) for image in site.images])
        pixel_bytes = len(site.images) * self._settings.channels * site.dtype.itemsize
        chips_a_side = max(1, math.isqrt(_BLOCK_BYTES // pixel_bytes) // self._size)
        for block in site.grid.area.tiles(chips_a_side * self._size):
            dates = [read_area(image, block) for image in site.images]
            block_pixels, block_usable = zip(*dates, strict=True)
            for area in block.tiles(self._size):
                if area not in plans:
                    self.left_out["slivers at an edge"] += 1
                    continue
                rows, columns = area.slices(block)
                usable = np.stack([clear[rows, columns] for clear in block_usable])
                kept = np.flatnonzero(usable.mean((1, 2)) >= self._settings.min_usable)
                self.left_out["cloudy or empty dates of a chip"] += len(usable) - len(kept)
                if not len(kept):
                    continue
                pixels = np.stack([block_pixels[date][:, rows, columns] for date in kept])
                split, centre = plans[area]
                corner = (area.top, area.left)
                yield split, Chip(site.name, pixels, usable[kept], time[kept], centre, corner)


def _reaches(site: _Site) -> np.ndarray:
    """Return how far each chip's corners lie from its centre, in latitude and in longitude."""
    corners = [site.grid.degrees(site.areas, *corner) for corner in _CORNERS]
    apart = (np.array(corners) - site.grid.degrees(site.areas) + 180) % 360 - 180
    return np.abs(apart).max(0)
