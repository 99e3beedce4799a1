"""Opening and writing rasters, which GDAL does through rasterio."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.mae.sources.grids import Grid
from kilnline.branches.mae.sources.urls import RasterFile, Url
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.files import atomic_file
from kilnline.core.packages import install_advice

TIFF_SUFFIXES = (".tif", ".tiff")
JPEG_2000 = ".jp2"
_GDAL_OPTIONS = {"PROJ_NETWORK": "OFF", "GDAL_TIFF_INTERNAL_MASK": True}
_HTTP_OPTIONS = {
    # Only the listed URL has its ETag checked, so GDAL must not look for side files.
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_MAX_RETRY": 3,
    "GDAL_HTTP_RETRY_DELAY": 1,
    "GDAL_HTTP_CONNECTTIMEOUT": 30,
    # A transfer that stalls for a minute fails.
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
    "GDAL_HTTP_LOW_SPEED_TIME": 60,
}


@contextmanager
def opened(file: RasterFile, mode: str = "r", **profile: Any) -> Iterator[Any]:
    """Open a raster. GDAL's errors, also those inside the block, become ones that name it."""
    try:
        import rasterio
    except ImportError:
        raise KilnlineError(f"GeoTIFFs need rasterio. {install_advice('geo')}") from None
    # Only these two drivers are allowed, since a file of another format can name remote files.
    driver = "JP2OpenJPEG" if file.suffix.lower() == JPEG_2000 else "GTiff"
    if isinstance(file, Url):
        name = f"/vsicurl/{file.signed}"
        options = _GDAL_OPTIONS | _HTTP_OPTIONS
    else:
        name = str(file.absolute())
        options = _GDAL_OPTIONS
    with warnings.catch_warnings(), rasterio.Env(**options):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        try:
            with rasterio.open(name, mode, driver=driver, **profile) as raster:
                yield raster
        except rasterio.errors.RasterioError as error:
            raise KilnlineError(_failure(file, mode, str(error.__cause__ or error))) from None


def _failure(file: RasterFile, mode: str, reason: str) -> Wording:
    if isinstance(file, Url):
        return (
            f"{file} cannot be read ({file.redact(reason)}). Check the network, that it is a "
            "GeoTIFF on a server that takes range requests, and that its signature has not expired."
        )
    if mode == "r":
        return f"{file} is damaged or is no GeoTIFF ({reason}). Copy it again."
    return f"{file} could not be written ({reason}). Check the free space."


@contextmanager
def created(file: Path, grid: Grid, **profile: Any) -> Iterator[Any]:
    """Write a tiled, lossless GeoTIFF that appears only when it is whole."""
    profile |= grid.profile() | {"compress": "deflate", "tiled": True, "bigtiff": "if_safer"}
    with atomic_file(file) as scratch:
        with opened(scratch, "w", **profile) as raster:
            yield raster
        # GDAL writes its last blocks as it closes a file, and only logs a failure then.
        with opened(scratch) as raster:
            for _, window in raster.block_windows():
                raster.read(window=window, masked=True)


@contextmanager
def on_grid(file: RasterFile, grid: Grid) -> Iterator[Any]:
    """Open a raster as if it lay on `grid`. Taking the nearest pixel keeps values and flags."""
    from rasterio.vrt import WarpedVRT

    with opened(file) as raster:
        own = Grid.of(raster)
        if grid.matches(own) or own.is_bare(grid.area):
            yield raster
        else:
            with WarpedVRT(raster, **grid.profile(), add_alpha=True) as warped:
                yield warped


def valid_pixels(raster: Any, numbers: list[int], window: dict[str, Any]) -> np.ndarray | bool:
    """Return what the file's mask band shows, or its alpha band unless `numbers` reads that."""
    if raster.colorinterp[-1].name == "alpha" and raster.count not in numbers:
        return raster.read(raster.count, **window) != 0
    if [flag.name for flag in raster.mask_flag_enums[0]] == ["per_dataset"]:
        return raster.read_masks(1, **window) != 0
    return True


def sample(file: RasterFile) -> np.ndarray:
    """Read a few thousand pixels from all over the first band."""
    with opened(file) as raster:
        return raster.read(1, out_shape=Grid.of(raster).area.sample_shape())


def has_one_band(file: RasterFile) -> bool:
    with opened(file) as raster:
        return raster.count == 1


def one_band_grid(file: RasterFile, what: str) -> Grid:
    """Return the grid of a mask or a label raster, as `what` calls it."""
    with opened(file) as raster:
        if raster.count != 1:
            raise KilnlineError(
                f"{file}: expected 1 band but found {raster.count}. Give a {what} of one band."
            )
        return Grid.of(raster)


def require_grid(
    file: RasterFile, grid: Grid, other: object, expected: Grid, may_be_bare: bool = False
) -> None:
    """Refuse a file whose `grid` is not the one that `other` has."""
    # A mask is often saved without georeferencing; then only its size can be checked.
    if may_be_bare and grid.is_bare(expected.area):
        return
    if not expected.matches(grid):
        raise KilnlineError(
            f"{file} is {grid}, but {other} is {expected}. Warp it to that grid, or, if it "
            "shows another site, give it its own folder or site in the manifest."
        )
