"""The model and the images that a command was given."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from kilnline.branches.mae.data.bands import Bands, published_bands, read_bands
from kilnline.branches.mae.data.published import read_published
from kilnline.branches.mae.data.units import Summary, require_model_units
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.sources.acquisitions import (
    Acquisition,
    acquisitions_of,
    find_acquisitions,
)
from kilnline.branches.mae.sources.agreement import check_offsets, common_names, sampled
from kilnline.branches.mae.sources.channels import Reading
from kilnline.branches.mae.sources.dates import date_in_name
from kilnline.branches.mae.sources.images import Image, by_site, open_images
from kilnline.branches.mae.sources.npz import is_npz
from kilnline.branches.mae.sources.rasters import TIFF_SUFFIXES
from kilnline.branches.mae.weights import load_model, load_published
from kilnline.core.errors import KilnlineError, listed
from kilnline.engine.devices import pick_device
from kilnline.export.folder import read_export


class Options(NamedTuple):
    """A command's flags that say how to read images."""

    bands: Sequence[int | str] = ()
    bands_per_date: int | None = None
    nodata: float | None = None
    trust_units: bool = False
    sentinel_offset: int | None = None

    def reading(self, bands: Bands) -> Reading:
        count = len(bands.mean)
        if len(self.bands) not in (0, count):
            raise KilnlineError(f"--bands: the model takes {count} bands. Name that many.")
        if self.bands_per_date is not None and self.bands_per_date < count:
            raise KilnlineError(
                f"--bands-per-date: the model takes {count} bands. Give at least that."
            )
        return Reading(
            count,
            bands=self.bands,
            bands_per_date=self.bands_per_date,
            nodata=self.nodata,
            sentinel_offset=self.sentinel_offset,
            applies_tags=bands.applies_tags,
            trained_names=bands.names,
            trained_choice=bands.chosen,
            prefix="--",
        )

    def require_units(
        self, summaries: Sequence[Summary | None], bands: Bands, each: bool = True
    ) -> None:
        if not self.trust_units:
            fix = "If the units are right and only the ground is unusual, add --trust-units."
            require_model_units(summaries, bands.training_mean, bands.std, fix, each)


def load_export(folder: Path, device: torch.device | None = None) -> tuple[PrithviMAE, Bands]:
    """Load an export or a published model. The source code in its folder is never run."""
    published = read_published(folder)
    if published:
        bands = published_bands(published)
        model = load_published(published)
    else:
        read_export(folder, "mae")
        bands = read_bands(folder)
        model = load_model(folder)
    return model.to(device or pick_device()), bands


def given_images(
    paths: Sequence[Path], bands: Bands, options: Options, mask: Path | None = None
) -> list[Image]:
    """Open and check GeoTIFFs, folders and manifests, in order. `mask` is the first image's."""
    acquisitions = _acquisitions(paths)
    if mask:
        first = acquisitions[0]
        others = [found for found in acquisitions if found != first]
        acquisitions = [first._replace(mask=mask), *others]
    images = open_images(acquisitions, options.reading(bands))
    common_names(images, bands.names)
    check_offsets(images)
    unplaced = []
    for own in by_site(images).values():
        options.require_units([sampled(image) for image in own], bands)
        grid = own[0].grid
        if np.isnan(grid.degrees([grid.area])).any():
            unplaced += own
    _report_lack("a date in the name", [image for image in images if image.day is None])
    _report_lack("a CRS that places them", unplaced)
    return images


def _report_lack(what: str, images: list[Image]) -> None:
    if images:
        print(
            f"{len(images)} images, such as {images[0].name}, lack {what}; the model works "
            "without it",
            file=sys.stderr,
        )


def _acquisitions(paths: Sequence[Path]) -> list[Acquisition]:
    """Find the images of the paths in order. An image that is named twice keeps one site."""
    for path in paths:
        if not path.exists():
            raise KilnlineError(f"{path} does not exist. Check the path.")
    singles = acquisitions_of([path for path in paths if path.is_file()])
    groups = {}  # of the folders and the manifests
    for path in paths:
        if path not in singles:
            own = find_acquisitions(path)
            groups[path] = [found._replace(site=f"{path}: {found.site}") for found in own]
    grouped = {found.file.resolve(): found for own in groups.values() for found in own}
    site_by_folder = {file.parent: found.site for file, found in grouped.items()}

    acquisitions = []
    for path in paths:
        if path in groups:
            acquisitions += [grouped[found.file.resolve()] for found in groups[path]]
            continue
        # A file given by itself belongs to the site of the other images in its folder.
        single = singles[path]
        file = single.file.resolve()
        site = site_by_folder.get(file.parent) or _site_of(single)
        found = grouped.get(file, single._replace(site=site))
        is_another_band = found.scene and found in acquisitions
        if not is_another_band:
            acquisitions.append(found)
    return acquisitions


def _site_of(single: Acquisition) -> str:
    """Name a lone image's site after its tile, or after its nearest folder that is not its date."""
    if single.scene and single.scene.tile:
        return single.scene.tile
    folder = single.file.resolve().parent
    is_dated = single.day and date_in_name(folder.name) == single.day
    return str(folder.parent if is_dated else folder)


def site_to_map(paths: Sequence[Path], bands: Bands, options: Options, out: Path) -> list[Image]:
    """Return the images of the one site that a map will show, in order of time."""
    if out.suffix.lower() not in TIFF_SUFFIXES or out.is_dir():
        raise KilnlineError(f"--out {out}: name a .tif file.")
    for path in paths:
        if is_npz(path):
            raise KilnlineError(f"{path} has no grid to draw a map on. Give GeoTIFFs.")
    images = given_images(paths, bands, options)
    require_no_inputs([out], images)
    sites = by_site(images)
    first, *others = sites.values()
    if others:
        raise KilnlineError(
            f"a map shows one site, but these images are of {len(sites)}: {listed([*sites])}. "
            "Give one site's folder, or its files."
        )
    return first


def require_no_inputs(outputs: Iterable[Path], images: Sequence[Image]) -> None:
    inputs = {file.resolve() for image in images for file in image.acquisition.local_files()}
    for file in outputs:
        if file.resolve() in inputs:
            raise KilnlineError(f"--out would overwrite the input {file}. Choose another place.")
