"""Rectangles of pixels, and the grids that place them on the ground."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import signed_longitudes

_GRID_TOLERANCE = 0.01  # pixels
_SAMPLE_SIDE = 64
# HLS and Landsat give southern ground negative northings in the northern UTM zone. The southern
# zone is the same projection with this many metres added.
_FALSE_NORTHING = 10_000_000


class Area(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def slices(self, within: "Area | None" = None) -> tuple[slice, slice]:
        """Return the rows and columns of this area in an array that holds `within`, or the grid."""
        top = self.top
        left = self.left
        if within:
            top -= within.top
            left -= within.left
        return slice(top, top + self.height), slice(left, left + self.width)

    def ranges(self) -> tuple[tuple[int, int], ...]:
        """Return the area as rasterio takes a window."""
        return tuple((part.start, part.stop) for part in self.slices())

    def tiles(self, size: int) -> list["Area"]:
        """Cover this area with squares, which are cut off at its edges."""
        bottom = self.top + self.height
        right = self.left + self.width
        return [
            Area(top, left, min(size, bottom - top), min(size, right - left))
            for top in range(self.top, bottom, size)
            for left in range(self.left, right, size)
        ]

    def sample_shape(self) -> tuple[int, int]:
        """Return a shape with enough pixels to judge the area's values by."""
        return min(self.height, _SAMPLE_SIDE), min(self.width, _SAMPLE_SIDE)

    def with_margin(self, margin: int, whole: "Area") -> "Area":
        """Grow the area on every side, but not beyond `whole`."""
        top = max(self.top - margin, 0)
        left = max(self.left - margin, 0)
        bottom = min(self.top + self.height + margin, whole.height)
        right = min(self.left + self.width + margin, whole.width)
        return Area(top, left, bottom - top, right - left)

    def scaled(self, factor: int) -> "Area":
        """Return the same ground on a grid whose pixels are `factor` times as fine."""
        return Area(*(number * factor for number in self))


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
        """Return the grid as plain values for JSON, which `restored` reads."""
        return self.profile() | {"crs": self.crs.to_string(), "transform": self.transform[:6]}

    def profile(self) -> dict[str, Any]:
        """Return the grid as keyword arguments of rasterio."""
        size = {"height": self.area.height, "width": self.area.width}
        return {"crs": self.crs, "transform": self.transform, **size}

    @property
    def pixel_area(self) -> float:
        return abs(self.transform.determinant)

    def coarser(self, factor: int) -> "Grid":
        """Return a grid from the same corner, whose larger cells cover all of this one."""
        height = math.ceil(self.area.height / factor)
        width = math.ceil(self.area.width / factor)
        return self._moved(0, 0, factor, Area(0, 0, height, width))

    def covering(self, others: Sequence["Grid"]) -> "Grid":
        """Extend this grid's pixels over all the ground of some others in the same CRS."""
        corners = np.hstack([other._corners for other in others])
        in_pixels = np.linalg.solve(self._matrix, corners)[:2]
        left, top = np.floor(in_pixels.min(1) + _GRID_TOLERANCE).astype(int).tolist()
        right, bottom = np.ceil(in_pixels.max(1) - _GRID_TOLERANCE).astype(int).tolist()
        return self._moved(top, left, 1, Area(0, 0, bottom - top, right - left))

    def bounds(self) -> np.ndarray:
        """Return [[least x, least y], [greatest x, greatest y]]."""
        corners = self._corners[:2]
        return np.stack([corners.min(1), corners.max(1)])

    def is_bare(self, area: Area) -> bool:
        """Whether the grid has that size and no georeferencing."""
        return self.transform.is_identity and not self.crs and self.area == area

    def degrees(self, areas: Sequence[Area], down: float = 0.5, across: float = 0.5) -> np.ndarray:
        """Return (latitude, longitude) of a point in each area, by default of its centre.

        The shape is (areas, 2). A point that the CRS cannot place on the Earth is NaN.
        """
        top, left, height, width = np.array(areas).T
        x, y, _ = self._matrix @ [left + across * width, top + down * height, np.ones_like(top)]
        points = _transformed(self.crs, "EPSG:4326", x, y)[::-1].T
        is_on_earth = np.isfinite(points).all(1) & (np.abs(points[:, 0]) <= 90)
        points[~is_on_earth] = np.nan
        return signed_longitudes(points)

    def pixel_degrees(self) -> list[float]:
        """Return the central pixel's height in degrees of latitude, and its width in longitude."""
        pixel = [Area(self.area.height // 2, self.area.width // 2, 1, 1)]
        latitude = self.degrees(pixel)[0, 0]
        longitude_scale = np.cos(np.radians(latitude))
        down = self.degrees(pixel, down=1) - self.degrees(pixel, down=0)
        across = self.degrees(pixel, across=1) - self.degrees(pixel, across=0)
        sides = (np.concatenate([down, across]) + 180) % 360 - 180
        height, width = np.hypot(sides[:, 0], sides[:, 1] * longitude_scale)
        return [float(height), float(width / longitude_scale)]

    def northing_shift(self, crs: Any) -> int | None:
        """Return what `crs` adds to this grid's y, or None if it is another projection.

        Two CRSs are compared by where they put the grid's corners, since one projection has many
        definitions: HLS granules from before May 2022 have UTM with a datum that has no name.
        """
        if self.crs == crs:
            return 0
        x, y, _ = self._corners
        moved = _transformed(self.crs, crs, x, y) - [x, y]
        tolerance = _GRID_TOLERANCE * math.sqrt(self.pixel_area)
        for shift in (0, _FALSE_NORTHING, -_FALSE_NORTHING):
            if np.abs(moved - [[0], [shift]]).max() < tolerance:
                return shift
        return None

    def relabelled(self, crs: Any, northing_shift: int) -> "Grid":
        """Return the same pixels in a CRS for which `northing_shift` gave that number."""
        a, b, x, d, e, y = self.transform[:6]
        return Grid(crs, type(self.transform)(a, b, x, d, e, y + northing_shift), self.area)

    def matches(self, other: "Grid") -> bool:
        """Whether both grids have the same pixels on the same ground."""
        if self.area != other.area:
            return False
        shift = other.northing_shift(self.crs)
        if shift is None:
            return False
        apart = other.relabelled(self.crs, shift)._corners - self._corners
        in_pixels = np.linalg.solve(self._matrix, apart)
        return bool(np.abs(in_pixels).max() < _GRID_TOLERANCE)

    def __str__(self) -> str:
        a, _, x, _, e, y = self.transform[:6]
        size = f"{self.area.width} x {self.area.height} pixels of {a:g} x {-e:g}"
        return f"{size} from ({x:.10g}, {y:.10g}) in {self.crs or 'no CRS'}"

    def _moved(self, top: int, left: int, factor: int, area: Area) -> "Grid":
        matrix = self._matrix @ [[factor, 0, left], [0, factor, top], [0, 0, 1]]
        return Grid(self.crs, type(self.transform)(*matrix[:2].ravel().tolist()), area)

    @property
    def _corners(self) -> np.ndarray:
        """The four corners, as the columns (x, y, 1)."""
        height, width = self.area.shape
        return self._matrix @ np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])

    @property
    def _matrix(self) -> np.ndarray:
        """The matrix that takes (column, row, 1) to (x, y, 1)."""
        return np.reshape(tuple(self.transform), (3, 3))


def in_shared_crs(grids: Sequence[Grid]) -> list[Grid]:
    """Give the grids that are in one projection one CRS, so that their coordinates compare."""
    examples = {grid.crs: grid for grid in grids if grid.crs}
    if len(examples) < 2:
        return list(grids)
    # Other programs know a CRS best by its EPSG code, so one that has a code is kept.
    preferred = sorted(examples, key=lambda crs: crs.to_epsg(confidence_threshold=100) is None)
    changes = {}
    for own, example in examples.items():
        for crs in preferred:
            shift = example.northing_shift(crs)
            if shift is not None:
                changes[own] = (crs, shift)
                break
    return [grid.relabelled(*changes[grid.crs]) if grid.crs else grid for grid in grids]


def _transformed(source: Any, target: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the points in another CRS, with the shape (2, points). They are NaN if that fails."""
    from rasterio.warp import transform

    unknown = np.full((2, len(x)), np.nan)
    if not (source and target and (source.is_projected or source.is_geographic)):
        return unknown
    try:
        return np.array(transform(source, target, x, y))
    except Exception:  # GDAL's error classes, as for a point off the Earth, are private
        return unknown
