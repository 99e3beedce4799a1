"""Grids and areas of rasters, and opening and writing them through rasterio."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import signed_longitudes
from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_file
from kilnline.core.packages import install_advice

TIFF_SUFFIXES = (".tif", ".tiff")
JPEG_2000 = ".jp2"
_GRID_TOLERANCE = 0.01  # pixels
_SAMPLE_SIDE = 64


class Area(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def slices(self, within: "Area | None" = None) -> tuple[slice, slice]:
        top, left = self.top, self.left
        if within:
            top, left = top - within.top, left - within.left
        return slice(top, top + self.height), slice(left, left + self.width)

    def ranges(self) -> tuple[tuple[int, int], ...]:
        """As rasterio takes a window."""
        return tuple((part.start, part.stop) for part in self.slices())

    def tiles(self, size: int) -> list["Area"]:
        """Squares that cover this area, cut off at its edges."""
        bottom, right = self.top + self.height, self.left + self.width
        return [
            Area(top, left, min(size, bottom - top), min(size, right - left))
            for top in range(self.top, bottom, size)
            for left in range(self.left, right, size)
        ]

    def sample_shape(self) -> tuple[int, int]:
        """Enough pixels to judge its values by."""
        return min(self.height, _SAMPLE_SIDE), min(self.width, _SAMPLE_SIDE)

    def with_margin(self, margin: int, whole: "Area") -> "Area":
        top, left = max(self.top - margin, 0), max(self.left - margin, 0)
        bottom = min(self.top + self.height + margin, whole.height)
        right = min(self.left + self.width + margin, whole.width)
        return Area(top, left, bottom - top, right - left)


class Grid(NamedTuple):
    crs: Any
    transform: Any
    area: Area

    @classmethod
    def of(cls, raster: Any) -> "Grid":
        return cls(raster.crs, raster.transform, Area(0, 0, *raster.shape))

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Grid":
        from rasterio import CRS, Affine

        area = Area(0, 0, stored["height"], stored["width"])
        return cls(CRS.from_user_input(stored["crs"]), Affine(*stored["transform"]), area)

    def stored(self) -> dict[str, Any]:
        """For JSON."""
        return self.profile() | {"crs": self.crs.to_string(), "transform": self.transform[:6]}

    def profile(self) -> dict[str, Any]:
        """As rasterio names a grid's parts."""
        size = {"height": self.area.height, "width": self.area.width}
        return {"crs": self.crs, "transform": self.transform, **size}

    def coarser(self, factor: int) -> "Grid":
        """From the same corner, with cells that cover all of this grid."""
        height, width = (-(-side // factor) for side in self.area[2:])
        return self._moved(0, 0, factor, Area(0, 0, height, width))

    def _moved(self, top: int, left: int, factor: int, area: Area) -> "Grid":
        matrix = self._matrix @ [[factor, 0, left], [0, factor, top], [0, 0, 1]]
        return Grid(self.crs, type(self.transform)(*matrix[:2].ravel().tolist()), area)

    def bounds(self) -> np.ndarray:
        """The least and the greatest (x, y)."""
        return np.sort(self._corners[:2])[:, [0, -1]].T

    def covering(self, others: Sequence["Grid"]) -> "Grid":
        """This grid's pixels, over all the ground of some others in the same CRS."""
        corners = np.linalg.solve(self._matrix, np.hstack([one._corners for one in others]))[:2]
        left, top = np.floor(corners.min(1) + _GRID_TOLERANCE).astype(int).tolist()
        right, bottom = np.ceil(corners.max(1) - _GRID_TOLERANCE).astype(int).tolist()
        return self._moved(top, left, 1, Area(0, 0, bottom - top, right - left))

    def is_bare(self, area: Area) -> bool:
        """Whether it has that size and no georeferencing."""
        return self.transform.is_identity and not self.crs and self.area == area

    @property
    def _corners(self) -> np.ndarray:
        """(x, y, 1) of each."""
        height, width = self.area[2:]
        return self._matrix @ np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])

    @property
    def _matrix(self) -> np.ndarray:
        """From (column, row, 1) to (x, y, 1)."""
        return np.reshape(tuple(self.transform), (3, 3))

    def degrees(self, areas: Sequence[Area], down: float = 0.5, across: float = 0.5) -> np.ndarray:
        """(latitude, longitude) of a point in each area, by default its centre; NaN if unknown."""
        from rasterio.warp import transform

        points = np.full((len(areas), 2), np.nan)
        if self.crs and (self.crs.is_projected or self.crs.is_geographic):
            top, left, height, width = np.array(areas).T
            x, y, _ = self._matrix @ [left + across * width, top + down * height, np.ones_like(top)]
            with suppress(Exception):  # GDAL's errors, as for a point off the Earth, are private
                points = np.stack(transform(self.crs, "EPSG:4326", x, y)[::-1], 1)
        points[~(np.isfinite(points).all(1) & (np.abs(points[:, 0]) <= 90))] = np.nan
        return signed_longitudes(points)

    def pixel_degrees(self) -> list[float]:
        """The central pixel's height in degrees of latitude, and its width in longitude."""
        pixel = [Area(self.area.height // 2, self.area.width // 2, 1, 1)]
        squeeze = np.cos(np.radians(self.degrees(pixel)[0, 0]))  # of a degree of longitude
        down = self.degrees(pixel, down=1) - self.degrees(pixel, down=0)
        across = self.degrees(pixel, across=1) - self.degrees(pixel, across=0)
        sides = (np.concatenate([down, across]) + 180) % 360 - 180
        height, width = np.hypot(sides[:, 0], sides[:, 1] * squeeze)
        return [float(height), float(width / squeeze)]

    def matches(self, other: "Grid") -> bool:
        if self.area != other.area or self.crs != other.crs:
            return False
        moved = np.linalg.solve(self._matrix, other._corners - self._corners)
        return bool(np.abs(moved).max() < _GRID_TOLERANCE)

    def __str__(self) -> str:
        a, _, x, _, e, y = self.transform[:6]
        size = f"{self.area.width} x {self.area.height} pixels of {a:g} x {-e:g}"
        return f"{size} from ({x:.10g}, {y:.10g}) in {self.crs or 'no CRS'}"


@contextmanager
def opened(file: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
    try:
        import rasterio
    except ImportError:
        raise KilnlineError(f"GeoTIFFs need rasterio. {install_advice('geo')}") from None
    # No grid downloads; and these drivers only, since others can name remote files.
    driver = "JP2OpenJPEG" if file.suffix.lower() == JPEG_2000 else "GTiff"
    with warnings.catch_warnings(), rasterio.Env(PROJ_NETWORK="OFF", GDAL_TIFF_INTERNAL_MASK=True):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        try:
            with rasterio.open(file.absolute(), mode, **profile | {"driver": driver}) as raster:
                yield raster
        except rasterio.errors.RasterioError as error:
            problem = "is damaged or is no GeoTIFF" if mode == "r" else "could not be written"
            fix = "Copy it again." if mode == "r" else "Check the free space."
            raise KilnlineError(f"{file} {problem} ({error.__cause__ or error}). {fix}") from None


@contextmanager
def created(file: Path, grid: Grid, **profile: Any) -> Iterator[Any]:
    """A tiled, lossless GeoTIFF that appears only when it is whole."""
    profile |= grid.profile() | {"compress": "deflate", "tiled": True, "bigtiff": "if_safer"}
    with atomic_file(file) as scratch:
        with opened(scratch, "w", **profile) as raster:
            yield raster
        # GDAL writes its last blocks as it closes a file, and only logs a failure then.
        with opened(scratch) as raster:
            for _, window in raster.block_windows():
                raster.read(window=window, masked=True)


def sample(file: Path, number: int) -> np.ndarray:
    """Some pixels from all over a band."""
    with opened(file) as raster:
        return raster.read(number, out_shape=Grid.of(raster).area.sample_shape())
