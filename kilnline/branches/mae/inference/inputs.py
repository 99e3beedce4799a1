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
from kilnline.branches.mae.sources.agreement import common_names, sampled
from kilnline.branches.mae.sources.channels import Reading
from kilnline.branches.mae.sources.dates import date_in_name
from kilnline.branches.mae.sources.images import Image, by_site, open_images
from kilnline.branches.mae.sources.npz import npz_inside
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

    def reading(self, bands: Bands) -> Reading:
        count = len(bands.mean)
        if len(self.bands) not in (0, count):
            raise KilnlineError(f"--bands: the model takes {count} bands. Name that many.")
        if self.bands_per_date is not None and self.bands_per_date < count:
            raise KilnlineError(
                f"--bands-per-date: the model takes {count} bands. Give at least that."
            )
        trained = (bands.applies_tags, bands.names, bands.chosen)
        return Reading(count, self.bands, self.bands_per_date, self.nodata, *trained, prefix="--")

    def require_units(
        self, summaries: Sequence[Summary | None], bands: Bands, each: bool = True
    ) -> None:
        if not self.trust_units:
            fix = "If the units are right and only the ground is unusual, add --trust-units."
            require_model_units(summaries, bands.training_mean, bands.std, fix, each)


def load_export(folder: Path, device: torch.device | None = None) -> tuple[PrithviMAE, Bands]:
    """Or a published model. With this package's own network: the folder's source is never run."""
    if published := read_published(folder):
        bands, model = published_bands(published), load_published(published)
    else:
        read_export(folder, "mae")
        bands, model = read_bands(folder), load_model(folder)
    return model.to(device or pick_device()), bands


def given_images(
    paths: Sequence[Path], bands: Bands, options: Options, mask: Path | None = None
) -> list[Image]:
    """Of GeoTIFFs, folders and manifests, in order. `mask` replaces the first image's."""
    acquisitions = _acquisitions(paths)
    if mask:
        first = acquisitions[0]
        acquisitions = [first._replace(mask=mask), *(one for one in acquisitions if one != first)]
    images = open_images(acquisitions, options.reading(bands))
    common_names(images, bands.names)
    unplaced = []
    for own in by_site(images).values():
        options.require_units([*map(sampled, own)], bands)
        unplaced += own * bool(np.isnan(own[0].grid.degrees([own[0].grid.area])).any())
    undated = [image for image in images if image.day is None]
    for what, lacking in (("a date in the name", undated), ("a CRS that places them", unplaced)):
        if lacking:
            print(
                f"{len(lacking)} images, such as {lacking[0].name}, lack {what}; the model works "
                "without it",
                file=sys.stderr,
            )
    return images


def _acquisitions(paths: Sequence[Path]) -> list[Acquisition]:
    for path in paths:
        if not path.exists():
            raise KilnlineError(f"{path} does not exist. Check the path.")
    singles = acquisitions_of([path for path in paths if path.is_file()])
    groups = {
        path: [one._replace(site=f"{path}: {one.site}") for one in find_acquisitions(path)]
        for path in paths
        if path not in singles
    }
    grouped = {one.file.resolve(): one for own in groups.values() for one in own}
    sites = {file.parent: one.site for file, one in grouped.items()}
    acquisitions = []
    for path in paths:
        if single := singles.get(path):
            # A file given by itself belongs to the site of the other images in its folder.
            file = single.file.resolve()
            alone = single._replace(site=sites.get(file.parent) or _site_of(single))
            found = grouped.get(file, alone)
            acquisitions += [] if found.scene and found in acquisitions else [found]
        else:
            acquisitions += [grouped[one.file.resolve()] for one in groups[path]]
    return acquisitions


def _site_of(single: Acquisition) -> str:
    """Its tile or its folder; or the folder above, if its own is named after its date."""
    folder = single.file.resolve().parent
    is_dated = single.day and date_in_name(folder.name) == single.day
    return (single.scene and single.scene.tile) or str(folder.parent if is_dated else folder)


def site_to_map(paths: Sequence[Path], bands: Bands, options: Options, out: Path) -> list[Image]:
    """The images of the one site, in order of time."""
    if out.suffix.lower() not in TIFF_SUFFIXES or out.is_dir():
        raise KilnlineError(f"--out {out}: name a .tif file.")
    if chips := [path for path in paths if npz_inside(path).suffix.lower() == ".npz"]:
        raise KilnlineError(f"{chips[0]} has no grid to draw a map on. Give GeoTIFFs.")
    images = given_images(paths, bands, options)
    require_no_inputs([out], images)
    first, *others = (sites := by_site(images)).values()
    if others:
        raise KilnlineError(
            f"a map shows one site, but these images are of {len(sites)}: {listed([*sites])}. "
            "Give one site's folder, or its files."
        )
    return first


def require_no_inputs(outputs: Iterable[Path], images: Sequence[Image]) -> None:
    inputs = {file.resolve() for image in images for file in image.acquisition.files()}
    for file in outputs:
        if file.resolve() in inputs:
            raise KilnlineError(f"--out would overwrite the input {file}. Choose another place.")
