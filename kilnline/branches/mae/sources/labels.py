"""Label rasters: SITE.tif, with a whole number for each class."""

import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np

from kilnline.branches.mae.sources.acquisitions import site_key
from kilnline.branches.mae.sources.grids import Area, Grid
from kilnline.branches.mae.sources.rasters import (
    TIFF_SUFFIXES,
    on_grid,
    one_band_grid,
    require_grid,
    valid_pixels,
)
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.files import list_files

NO_LABEL = -1
LARGEST_CLASS = 65_534


def label_files(folder: Path, sites: Collection[str]) -> dict[str, Path]:
    """Return each site's label raster, and name the files and sites that find no partner."""
    files = [file for file in list_files(folder) if file.suffix.lower() in TIFF_SUFFIXES]
    top = folder if folder.is_dir() else folder.parent
    by_key = {site_key(file.relative_to(top).with_suffix("").as_posix()): file for file in files}
    found = {site: by_key[site_key(site)] for site in sites if site_key(site) in by_key}
    missing = listed([f"{site}.tif" for site in sites if site not in found])
    if not found:
        raise KilnlineError(
            f"{folder} holds no labels of these images. Name each raster after its site: {missing}."
        )
    unused = [str(file) for file in files if file not in found.values()]
    if unused:
        print(f"these labels match no site: {listed(unused)}", file=sys.stderr)
    if missing:
        print(f"{folder} lacks {missing}; the probe leaves those sites out", file=sys.stderr)
    return found


def read_labels(file: Path, grid: Grid, areas: list[Area]) -> list[np.ndarray]:
    """Read each area's labels on the site's grid. The file's nodata, or else 0, is NO_LABEL."""
    own = one_band_grid(file, "label raster")
    if not own.crs:
        require_grid(file, own, "its site", grid, may_be_bare=True)
    by_area = []
    with on_grid(file, grid) as raster:
        for area in areas:
            window = {"window": area.ranges()}
            values = raster.read(1, **window)
            known = np.isfinite(values) & (values != (raster.nodata or 0))
            known &= valid_pixels(raster, [1], window)
            codes = values[known].astype(float)
            wrong = codes[(codes % 1 != 0) | (codes < 0) | (codes > LARGEST_CLASS)]
            if wrong.size:
                raise KilnlineError(
                    f"{file} holds {wrong[0]:g}. Give each class a whole number from 0 to "
                    f"{LARGEST_CLASS:,}, and declare the value for no label as nodata."
                )
            labels = np.full(values.shape, NO_LABEL, np.int32)
            labels[known] = codes
            by_area.append(labels)
    return by_area
