"""From any source to stored chips with a training and a validation split."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.mae.data.chips import DATASET, Chip, Geometry, write_chips
from kilnline.branches.mae.data.settings import DataSettings
from kilnline.branches.mae.sources import synthetic
from kilnline.branches.mae.sources.acquisitions import Acquisition, find_acquisitions
from kilnline.branches.mae.sources.channels import PARAMS, Reading
from kilnline.branches.mae.sources.geotiff import GeotiffChips
from kilnline.branches.mae.sources.npz import NpzChips, npz_inside
from kilnline.branches.mae.sources.remote import hub_files
from kilnline.branches.mae.sources.split import (
    METRES_A_DEGREE,
    OVERLAPPING,
    split_places,
    without_overlaps,
)
from kilnline.core.errors import KilnlineError
from kilnline.core.files import list_files
from kilnline.core.formats import write_manifest
from kilnline.core.hub import ask_hub, pin
from kilnline.core.locations import HubDataset, hub_dataset, local_path

Labelled = Iterable[tuple[str, Chip]]


def ingest(
    source: str, settings: DataSettings, folder: Path, reading: Reading | None = None
) -> dict[str, Any]:
    """Returns the chip counts by split, and what was left out. `reading` is a trained model's."""
    reading = reading or Reading(
        settings.channels, settings.bands, settings.bands_per_date, settings.nodata
    )
    path, origin = local_path(source), source
    if dataset := hub_dataset(source):
        dataset, path = _download(dataset)
        origin = f"the Hub data set {dataset.name} at commit {dataset.revision}"
    chip_size, left_out = settings.image_size * settings.chip_windows, Counter[str]()
    chips: Labelled
    layout: dict[str, Any] = {"band_names": [], "grids": {}}
    if path is None:
        description, dtype = synthetic.DESCRIPTION, synthetic.DTYPE
        chips = _builtin(settings, chip_size)
    elif npz_inside(path).suffix.lower() == ".npz":
        file = NpzChips(npz_inside(path), reading.nodata, reading.option("nodata"))
        description, dtype = f"Chips read from {origin}.", file.dtype
        chips, chip_size = _from_npz(file, settings), settings.image_size
    else:
        acquisitions = find_acquisitions(path, local_path(settings.manifest))
        if reading.prefix == PARAMS:
            _require_tracked(acquisitions, path)
        chips = GeotiffChips(acquisitions, settings, reading)
        dtype, left_out = chips.dtype, chips.left_out
        masks = sum(acquisition.mask is not None for acquisition in acquisitions)
        kind = "scenes" if any(acquisition.scene for acquisition in acquisitions) else "GeoTIFFs"
        description = f"{len(acquisitions)} {kind}, {masks} with a cloud mask, read from {origin}."
        grids = {site: grid.stored() for site, grid in chips.grids.items()}
        pixels = {site: grid.pixel_degrees() for site, grid in chips.grids.items()}
        layout = {"band_names": chips.band_names, "grids": grids, "pixel_degrees": pixels}
    geometry = Geometry(settings.channels, settings.frames, settings.image_size, chip_size)
    counts = write_chips(folder, _kept(chips, left_out), geometry, dtype)
    totals = {split: sum(by_site.values()) for split, by_site in counts.items()}
    if not all(totals.values()):
        raise KilnlineError(
            f"mae.source: {source} gave {totals['train']} training and {totals['val']} validation "
            f"chips of {chip_size} pixels (left out: {dict(+left_out) or 'nothing'}). Give more "
            "places, lower mae.data.image_size or chip_windows, or check that masks are 0 where "
            "the ground is clear."
        )
    details = {"synthetic": path is None, "left_out": dict(+left_out)}
    write_manifest(
        folder,
        DATASET,
        source=source,
        description=description,
        params=asdict(settings),
        counts=counts,
        **details,
        **layout,
    )
    return totals | details


def _require_tracked(acquisitions: list[Acquisition], source: Path) -> None:
    tracked = {os.path.realpath(file) for file in list_files(source)}
    for file in (file for acquisition in acquisitions for file in acquisition.files()):
        if os.path.realpath(file) not in tracked:
            raise KilnlineError(
                f"{file} is hidden or lies outside mae.source, so DVC would miss changes to it. "
                "Set mae.source to a folder that holds every image and mask, and "
                "mae.data.manifest to the table."
            )


def _kept(chips: Labelled, left_out: Counter[str]) -> Iterator[tuple[str, Chip]]:
    for split, chip in chips:
        if split == OVERLAPPING:
            left_out["chips that overlap a validation chip"] += 1
        elif not chip.usable.any():
            left_out["chips with no usable pixel"] += 1
        else:
            yield split, chip


def _builtin(settings: DataSettings, size: int) -> Labelled:
    sites = [synthetic.SITE] * settings.places
    for number, split in enumerate(split_places(sites, settings.validation_share, settings.seed)):
        yield split, synthetic.landscape(settings.seed, number, 2 * settings.frames, size)


def _from_npz(file: NpzChips, settings: DataSettings) -> Labelled:
    if (version := file.version()) != settings.format_version:
        fix = "If its layout is the same, set mae.data.format_version to that, in quotes."
        raise file.mismatch("format_version", repr(settings.format_version), repr(version), fix)
    size = settings.image_size
    expected = (file.shape[0], settings.channels, settings.frames, size, size)
    if file.shape != expected:
        fix = "Set channels, frames and image_size in mae.data to match."
        raise file.mismatch("pixels", f"the shape {expected}", file.shape, fix)
    centres, place = np.unique(file.location.astype(float), axis=0, return_inverse=True)
    splits = split_places([""] * len(centres), settings.validation_share, settings.seed)
    reach = size * settings.pixel_metres / 2 / METRES_A_DEGREE
    squeeze = np.cos(np.radians(centres[:, 0]))  # of a degree of longitude
    reaches = reach / np.stack([np.ones_like(squeeze), squeeze], 1)
    splits = without_overlaps(splits, centres, reaches, np.arange(len(centres)))
    if "train" not in splits:
        raise file.mismatch(
            "location_coords",
            "places far enough apart to hold some out",
            f"{len(centres)}, all on the same ground",
            "Give each chip's own centre, and check mae.data.pixel_metres.",
        )
    return zip(splits[place.ravel()], file, strict=True)


def _download(dataset: HubDataset) -> tuple[HubDataset, Path]:
    """The data set at one commit, and its folder in the Hub's cache."""
    pinned = pin(dataset)
    from huggingface_hub import hf_hub_download

    for name in hub_files(pinned):
        local = ask_hub(
            partial(
                hf_hub_download, pinned.name, name, repo_type="dataset", revision=pinned.revision
            ),
            f"hf://{pinned.name} ({name})",
        )
    return pinned, Path(local).parents[name.count("/")]
