"""Images on their site's grid, read by window. GDAL resamples the bands of a delivered scene."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import present
from kilnline.branches.mae.sources.acquisitions import Acquisition
from kilnline.branches.mae.sources.channels import Channel, Reading, dated_channels
from kilnline.branches.mae.sources.dates import without_date
from kilnline.branches.mae.sources.fills import refuse_undeclared_fill
from kilnline.branches.mae.sources.products import QUALITY_LAYER, obscured
from kilnline.branches.mae.sources.rasters import Area, Grid, opened, sample
from kilnline.core.errors import KilnlineError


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
        return f"{self.file}[{self.part - 1}]" if self.part else str(self.file)

    @property
    def conversion(self) -> np.ndarray | None:
        """The gains and the shifts that turn stored numbers into our units, if they change any."""
        pairs = [channel.conversion for channel in self.channels]
        if set(pairs) == {(1, 0)} or not (self.reading.applies_tags or self.acquisition.scene):
            return None
        return np.array(pairs, np.float32).T[..., None, None]

    @property
    def stored_type(self) -> np.dtype:
        return np.result_type(*(channel.dtype for channel in self.channels))

    @property
    def dtype(self) -> np.dtype:
        """Of the pixels that `read_area` gives."""
        return self.stored_type if self.conversion is None else np.dtype(np.float32)


def open_images(acquisitions: Sequence[Acquisition], reading: Reading) -> list[Image]:
    """In the same order. A folder that holds several places becomes a site for each."""
    images = [image for acquisition in acquisitions for image in _images(acquisition, reading)]
    placed: dict[tuple[str, str], Image] = {}
    for site, own in by_site(images).items():
        places, taken = _places(own), set[str]()
        for place in places:
            name = site if len(places) == 1 else _place_name(place[0], taken)
            grid = _common_grid(place)
            placed |= {(site, one.name): one._replace(site=name, grid=grid) for one in place}
    if undated := [image for image in images if image.part == 2 and image.day is None]:
        print(
            f"{len(undated)} files, such as {undated[0].file}, are read as stacks of dates. "
            "Their bands' descriptions give no dates, so a date in a name counts as the first.",
            file=sys.stderr,
        )
    if bare := [one for one in acquisitions if one.scene and not one.mask]:
        print(
            f"{len(bare)} scenes, such as {bare[0].file.stem}, have no Fmask, SCL or QA_PIXEL "
            "file, so their clouds count as ground",
            file=sys.stderr,
        )
    return [placed[image.site, image.name] for image in images]


def by_site(images: Sequence[Image]) -> dict[str, list[Image]]:
    """Each site's images once, in order of time."""
    sites: dict[str, dict[str, Image]] = {}
    for image in sorted(images, key=lambda one: one.day or one.acquisition.day or date.min):
        sites.setdefault(image.site, {}).setdefault(image.name, image)
    return {site: list(sites[site].values()) for site in sorted(sites)}


def _images(acquisition: Acquisition, reading: Reading) -> Iterator[Image]:
    parts, layer = dated_channels(acquisition, reading), _quality_layer(acquisition)
    for part, (day, channels) in enumerate(parts, len(parts) > 1):
        grid = min((channel.grid for channel in channels), key=_pixel_area)
        yield Image(acquisition.site, acquisition, part, day, channels, grid, layer, reading)


def _pixel_area(grid: Grid) -> float:
    return abs(grid.transform.determinant)


def _quality_layer(acquisition: Acquisition) -> str | None:
    mask, scene = acquisition.mask, acquisition.scene
    if mask is None or not (named := QUALITY_LAYER.search(mask.stem)):
        return None
    # A user's file may keep such a name after its flags were turned into 0 and 1.
    is_delivered = scene is not None and mask == scene.quality
    return named[1].lower() if is_delivered or sample(mask, 1).max() > 1 else None


def _places(images: list[Image]) -> list[list[Image]]:
    """Images are of one place if they are of one tile, or mostly cover the same ground."""
    places: list[list[Image]] = []
    boxes = np.zeros((len(images), 2, 2))  # of each place's first image
    for image in images:
        box = image.grid.bounds()
        known = boxes[: len(places)]
        shared = (np.minimum(known[:, 1], box[1]) - np.maximum(known[:, 0], box[0])).clip(0).prod(1)
        least = np.minimum(np.ptp(known, axis=1).prod(1), np.ptp(box, axis=0).prod())
        near = (places[at] for at in np.flatnonzero(shared > least / 2))
        if place := next((one for one in near if _is_same_place(one[0], image)), None):
            place.append(image)
        else:
            boxes[len(places)] = box
            places.append([image])
    return places


def _is_same_place(first: Image, other: Image) -> bool:
    """For images whose coordinates overlap. The very same ones in another CRS are a mistake."""
    tiles = {one.acquisition.scene.tile for one in (first, other) if one.acquisition.scene}
    is_alike = first.grid.crs == other.grid.crs or first.grid.transform == other.grid.transform
    return is_alike and len(tiles) < 2


def _place_name(image: Image, taken: set[str]) -> str:
    scene = image.acquisition.scene
    words = filter(None, re.split(r"[_. -]", without_date(image.file.stem)))
    label = (scene and scene.tile) or "_".join(words) or "place"
    labels = itertools.chain([label], (f"{label}_{number}" for number in itertools.count(2)))
    taken.add(label := next(one for one in labels if one not in taken))
    return label if image.site == label else f"{image.site}/{label}"


def _common_grid(images: list[Image]) -> Grid:
    """Delivered scenes are framed anew on each date, so theirs is one that covers them all."""
    first = images[0]
    grid = first.grid
    if all(image.acquisition.scene and image.grid.crs == grid.crs for image in images):
        grid = min((image.grid for image in images), key=_pixel_area)
        grid = grid.covering([image.grid for image in images])
    for image in images:
        if not (image.acquisition.scene and image.grid.crs == grid.crs):
            require_grid(image.file, image.grid, first.file, grid)
        if mask := image.acquisition.mask:
            own = one_band_grid(mask, "mask")
            if not (image.quality_layer and own.crs and own.crs == grid.crs):
                require_grid(mask, own, first.file, grid, may_be_bare=True)
    return grid


def one_band_grid(file: Path, what: str) -> Grid:
    with opened(file) as raster:
        if raster.count != 1:
            raise KilnlineError(
                f"{file}: expected 1 band but found {raster.count}. Give a {what} of one band."
            )
        return Grid.of(raster)


def require_grid(
    file: Path, grid: Grid, other: object, expected: Grid, may_be_bare: bool = False
) -> None:
    # A mask is often saved without georeferencing; then only its size can be checked.
    if not expected.matches(grid) and not (may_be_bare and grid.is_bare(expected.area)):
        raise KilnlineError(
            f"{file} is {grid}, but {other} is {expected}. Warp it to that grid, or, if it "
            "shows another site, give it its own folder or site in the manifest."
        )


def read_area(
    image: Image, area: Area, shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Pixels (bands, height, width) in our units, and where all are present and clear."""
    pixels, usable = read_stored(image, area, shape)
    if (conversion := image.conversion) is not None:
        pixels = np.where(usable, pixels, 0).astype(np.float32) * conversion[0] + conversion[1]
    return pixels, usable


def read_stored(
    image: Image, area: Area, shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The same with the numbers as stored. With `shape`, only so many evenly spread pixels."""
    window = {"window": area.ranges(), "out_shape": shape}
    usable, bands = np.ones(shape or area[2:], bool), []
    for file, group in itertools.groupby(image.channels, lambda channel: channel.file):
        channels = list(group)
        numbers = [channel.number for channel in channels]
        with on_grid(file, image.grid) as raster:
            bands += [*raster.read(numbers, **window)]
            usable &= valid_pixels(raster, numbers, window)
    for band, channel in zip(bands, image.channels, strict=True):
        usable &= present(band[None], channel.nodata)
    pixels = np.stack(bands)
    usable &= present(pixels, image.reading.nodata)
    if mask := image.acquisition.mask:
        with on_grid(mask, image.grid) as raster:
            flags = raster.read(1, **window)
            usable &= ~obscured(image.quality_layer, flags) if image.quality_layer else flags == 0
    is_declared = image.reading.nodata is not None or image.channels[0].nodata is not None
    refuse_undeclared_fill(pixels, usable, is_declared, image.name, image.reading.option("nodata"))
    return pixels, usable


@contextmanager
def on_grid(file: Path, grid: Grid) -> Iterator[Any]:
    """Resampled to the nearest pixel, which keeps values and flags as they are."""
    from rasterio.vrt import WarpedVRT

    with opened(file) as raster:
        if grid.matches(own := Grid.of(raster)) or own.is_bare(grid.area):
            yield raster
        else:
            with WarpedVRT(raster, **grid.profile(), add_alpha=True) as warped:
                yield warped


def valid_pixels(raster: Any, numbers: list[int], window: dict[str, Any]) -> np.ndarray | bool:
    """By the file's mask band, or its alpha band unless that is read as a channel."""
    if raster.colorinterp[-1].name == "alpha" and raster.count not in numbers:
        return raster.read(raster.count, **window) != 0
    if [flag.name for flag in raster.mask_flag_enums[0]] == ["per_dataset"]:
        return raster.read_masks(1, **window) != 0
    return True
