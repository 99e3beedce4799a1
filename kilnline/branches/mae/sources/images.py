"""Images on their site's grid, read by window. GDAL resamples the bands of a delivered scene."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import present
from kilnline.branches.mae.sources.acquisitions import Acquisition
from kilnline.branches.mae.sources.channels import Channel, Reading, dated_channels
from kilnline.branches.mae.sources.dates import without_date
from kilnline.branches.mae.sources.fills import refuse_undeclared_fill
from kilnline.branches.mae.sources.grids import Area, Grid, in_shared_crs
from kilnline.branches.mae.sources.products import QUALITY_LAYER, obscured
from kilnline.branches.mae.sources.rasters import (
    on_grid,
    one_band_grid,
    require_grid,
    sample,
    valid_pixels,
)


class Image(NamedTuple):
    """One date of one site."""

    site: str
    acquisition: Acquisition
    part: int  # from 1 if the file stacks several dates, and otherwise 0
    day: date | None
    channels: tuple[Channel, ...]
    grid: Grid  # the site's
    quality_layer: str | None  # which product's flags the mask holds; None: 0 is clear
    reading: Reading

    @property
    def file(self) -> Path:
        return self.acquisition.file

    @property
    def name(self) -> str:
        name = str(self.acquisition.url or self.file)
        return f"{name}[{self.part - 1}]" if self.part else name

    @property
    def conversion(self) -> np.ndarray | None:
        """The gains and the shifts that turn stored numbers into our units, or None for no change.

        The shape is (2, bands, 1, 1).
        """
        if not self.reading.applies_tags and not self.acquisition.scene:
            return None
        pairs = [channel.conversion for channel in self.channels]
        if set(pairs) == {(1, 0)}:
            return None
        return np.array(pairs, np.float32).T[..., None, None]

    @property
    def stored_type(self) -> np.dtype:
        return np.result_type(*(channel.dtype for channel in self.channels))

    @property
    def dtype(self) -> np.dtype:
        """The type of the pixels that `read_area` gives."""
        return self.stored_type if self.conversion is None else np.dtype(np.float32)


def open_images(acquisitions: Sequence[Acquisition], reading: Reading) -> list[Image]:
    """Read the files' headers, and put each image on the grid of its site. The order is kept.

    A folder that holds several places becomes a site for each.
    """
    images = [image for acquisition in acquisitions for image in _images(acquisition, reading)]
    placed: dict[tuple[str, str], Image] = {}
    for site, own in by_site(images).items():
        places = _group_by_place(own)
        names = [site] if len(places) == 1 else _place_names(places)
        for name, place in zip(names, places, strict=True):
            grid = _common_grid(place)
            for image in place:
                placed[site, image.name] = image._replace(site=name, grid=grid)
    _report_assumptions(acquisitions, images)
    return [placed[image.site, image.name] for image in images]


def by_site(images: Sequence[Image]) -> dict[str, list[Image]]:
    """Return each site's images once, in order of time."""
    sites: dict[str, dict[str, Image]] = {}
    for image in sorted(images, key=lambda image: image.day or image.acquisition.day or date.min):
        sites.setdefault(image.site, {}).setdefault(image.name, image)
    return {site: list(sites[site].values()) for site in sorted(sites)}


def read_area(
    image: Image, area: Area, shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return pixels (bands, height, width) in our units, and where all are present and clear.

    With `shape`, only so many evenly spread pixels are read.
    """
    pixels, usable = read_stored(image, area, shape)
    conversion = image.conversion
    if conversion is not None:
        gain, shift = conversion
        pixels = np.where(usable, pixels, 0).astype(np.float32) * gain + shift
    return pixels, usable


def read_stored(
    image: Image, area: Area, shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Do as `read_area`, but return the numbers as the files store them."""
    window = {"window": area.ranges(), "out_shape": shape}
    usable = np.ones(shape or area.shape, bool)
    bands: list[np.ndarray] = []
    for file, channels in itertools.groupby(image.channels, lambda channel: channel.file):
        numbers = [channel.number for channel in channels]
        with on_grid(file, image.grid) as raster:
            bands.extend(raster.read(numbers, **window))
            usable &= valid_pixels(raster, numbers, window)
    for band, channel in zip(bands, image.channels, strict=True):
        usable &= present(band[None], channel.nodata)
    pixels = np.stack(bands)
    usable &= present(pixels, image.reading.nodata)

    if image.acquisition.mask:
        with on_grid(image.acquisition.mask, image.grid) as raster:
            flags = raster.read(1, **window)
        if image.quality_layer:
            usable &= ~obscured(image.quality_layer, flags)
        else:
            usable &= flags == 0

    is_declared = image.reading.nodata is not None or image.channels[0].nodata is not None
    refuse_undeclared_fill(pixels, usable, is_declared, image.name, image.reading.option("nodata"))
    return pixels, usable


def _images(acquisition: Acquisition, reading: Reading) -> Iterator[Image]:
    """Yield the acquisition's dates, each still on the grid of its own finest band."""
    dates = dated_channels(acquisition, reading)
    layer = _quality_layer(acquisition)
    first_part = 1 if len(dates) > 1 else 0
    for part, (day, channels) in enumerate(dates, first_part):
        grid = _finest([channel.grid for channel in channels])
        yield Image(acquisition.site, acquisition, part, day, channels, grid, layer, reading)


def _finest(grids: list[Grid]) -> Grid:
    return min(grids, key=lambda grid: grid.pixel_area)


def _quality_layer(acquisition: Acquisition) -> str | None:
    """Return fmask, scl or qa_pixel if the mask holds such flags, and otherwise None."""
    mask = acquisition.mask
    if mask is None:
        return None
    named = QUALITY_LAYER.search(mask.stem)
    if named is None:
        return None
    is_delivered = acquisition.scene is not None and mask == acquisition.scene.quality
    # A user's file may keep such a name after its flags were turned into 0 and 1.
    if is_delivered or sample(mask).max() > 1:
        return named[1].lower()
    return None


def _group_by_place(images: list[Image]) -> list[list[Image]]:
    """Group the images that mostly cover the same ground, unless they are of different tiles."""
    grids = in_shared_crs([image.grid for image in images])
    places: list[list[Image]] = []
    boxes = np.zeros((len(images), 2, 2))  # the bounds of each place's first image
    for image, grid in zip(images, grids, strict=True):
        image = image._replace(grid=grid)
        box = grid.bounds()
        for index in np.flatnonzero(_mostly_overlap(boxes[: len(places)], box)):
            if _is_same_place(places[index][0], image):
                places[index].append(image)
                break
        else:
            boxes[len(places)] = box
            places.append([image])
    return places


def _mostly_overlap(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """For each of `boxes`, whether it and `box` share more than half of the smaller one."""
    shared_sides = np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])
    shared = shared_sides.clip(0).prod(1)
    smaller = np.minimum(np.ptp(boxes, axis=1).prod(1), np.ptp(box, axis=0).prod())
    return shared > smaller / 2


def _is_same_place(first: Image, other: Image) -> bool:
    """Whether two images whose coordinates overlap belong together.

    The very same coordinates in another CRS are a mistake, so they are grouped to be refused.
    """
    scenes = (first.acquisition.scene, other.acquisition.scene)
    tiles = {scene.tile for scene in scenes if scene}
    is_alike = first.grid.crs == other.grid.crs or first.grid.transform == other.grid.transform
    return is_alike and len(tiles) < 2


def _place_names(places: list[list[Image]]) -> list[str]:
    """Name the places of one folder after their tiles or their first files, with no name twice."""
    taken = set()
    names = []
    for image, *_ in places:
        scene = image.acquisition.scene
        words = re.findall(r"[^_. -]+", without_date(image.file.stem))
        base = (scene and scene.tile) or "_".join(words) or "place"
        label = base
        number = 1
        while label in taken:
            number += 1
            label = f"{base}_{number}"
        taken.add(label)
        names.append(label if image.site == label else f"{image.site}/{label}")
    return names


def _common_grid(images: list[Image]) -> Grid:
    """Return the grid of one place, and refuse images and masks that do not fit it.

    Delivered scenes are framed anew on each date, so theirs is one that covers them all.
    """
    first = images[0]
    grid = first.grid
    may_be_warped = [
        bool(image.acquisition.scene) and image.grid.crs == grid.crs for image in images
    ]
    if all(may_be_warped):
        grids = [image.grid for image in images]
        grid = _finest(grids).covering(grids)
    for image, is_warped in zip(images, may_be_warped, strict=True):
        if not is_warped:
            require_grid(image.acquisition.url or image.file, image.grid, first.name, grid)
        mask = image.acquisition.mask
        if mask is None:
            continue
        own = one_band_grid(mask, "mask")
        # A quality layer may be coarser than the bands.
        is_resampled = image.quality_layer and own.crs and own.northing_shift(grid.crs) is not None
        if not is_resampled:
            require_grid(mask, own, first.name, grid, may_be_bare=True)
    return grid


def _report_assumptions(acquisitions: Sequence[Acquisition], images: list[Image]) -> None:
    undated = [image for image in images if image.part == 2 and image.day is None]
    if undated:
        print(
            f"{len(undated)} files, such as {undated[0].file}, are read as stacks of dates. "
            "Their bands' descriptions give no dates, so a date in a name counts as the first.",
            file=sys.stderr,
        )
    unmasked = [found for found in acquisitions if found.scene and not found.mask]
    if unmasked:
        print(
            f"{len(unmasked)} scenes, such as {unmasked[0].file.stem}, have no Fmask, SCL or "
            "QA_PIXEL file, so their clouds count as ground",
            file=sys.stderr,
        )
