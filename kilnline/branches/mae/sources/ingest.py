"""From any source to stored chips with a training and a validation split."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import DATASET, Chip, Geometry, write_chips
from kilnline.branches.mae.data.settings import DataSettings
from kilnline.branches.mae.sources import synthetic
from kilnline.branches.mae.sources.acquisitions import Acquisition, find_acquisitions
from kilnline.branches.mae.sources.channels import PARAMS, Reading
from kilnline.branches.mae.sources.geotiff import GeotiffChips
from kilnline.branches.mae.sources.manifests import listed_urls, manifest_in
from kilnline.branches.mae.sources.npz import NpzChips, is_npz, npz_inside
from kilnline.branches.mae.sources.reach import ENDINGS, further_folders
from kilnline.branches.mae.sources.remote import hub_files
from kilnline.branches.mae.sources.split import (
    METRES_A_DEGREE,
    OVERLAPPING,
    split_places,
    without_overlaps,
)
from kilnline.core.errors import KilnlineError
from kilnline.core.files import is_clutter, list_files
from kilnline.core.formats import write_manifest
from kilnline.core.hub import ask_hub, pin
from kilnline.core.locations import BUILTIN, HubDataset, hub_dataset, local_path

SplitChips = Iterable[tuple[str, Chip]]


class _Source(NamedTuple):
    """A source that has been checked. Its pixels are read as `chips` is iterated."""

    chips: SplitChips
    chip_size: int
    dtype: np.dtype
    description: str
    layout: dict[str, Any]  # for the manifest: the bands' names and the sites' grids
    left_out: Counter[str]  # by reason; it grows while the chips are read


def ingest(
    source: str, settings: DataSettings, folder: Path, reading: Reading | None = None
) -> dict[str, Any]:
    """Store a source's chips in `folder`. Return their counts by split, and what was left out.

    `reading` says how a trained model's images are read. Without it, `settings` does.
    """
    reading = reading or Reading(
        settings.channels,
        bands=settings.bands,
        bands_per_date=settings.bands_per_date,
        nodata=settings.nodata,
        sentinel_offset=settings.sentinel_offset,
    )
    opened = _open_source(source, settings, reading)
    geometry = Geometry(settings.channels, settings.frames, settings.image_size, opened.chip_size)
    counts = write_chips(folder, _kept(opened.chips, opened.left_out), geometry, opened.dtype)
    totals = {split: sum(by_site.values()) for split, by_site in counts.items()}
    left_out = {reason: count for reason, count in opened.left_out.items() if count}
    if not all(totals.values()):
        raise KilnlineError(
            f"mae.source: {source} gave {totals['train']} training and {totals['val']} validation "
            f"chips of {opened.chip_size} pixels (left out: {left_out or 'nothing'}). Give more "
            "places, lower mae.data.image_size or chip_windows, or check that masks are 0 where "
            "the ground is clear."
        )
    details = {"synthetic": source == BUILTIN, "left_out": left_out}
    write_manifest(
        folder,
        DATASET,
        source=source,
        description=opened.description,
        params=asdict(settings),
        counts=counts,
        **details,
        **opened.layout,
    )
    return totals | details


def _open_source(source: str, settings: DataSettings, reading: Reading) -> _Source:
    path = local_path(source)
    origin = source
    dataset = hub_dataset(source)
    if dataset:
        dataset, path = _download(dataset)
        origin = f"the Hub data set {dataset.name} at commit {dataset.revision}"
    if path is None:
        return _builtin(settings)
    if is_npz(path):
        return _npz(npz_inside(path), settings, reading, origin)

    manifest = local_path(settings.manifest)
    if dataset and not manifest:
        _refuse_urls(manifest_in(path), source)
    acquisitions = find_acquisitions(path, manifest)
    if reading.prefix == PARAMS:
        _require_fingerprinted(acquisitions, path, further_folders(source, settings.manifest))
    return _geotiffs(acquisitions, settings, reading, origin)


def _builtin(settings: DataSettings) -> _Source:
    size = settings.image_size * settings.chip_windows
    sites = [synthetic.SITE] * settings.places
    splits = split_places(sites, settings.validation_share, settings.seed)
    chips = (
        (split, synthetic.landscape(settings.seed, number, 2 * settings.frames, size))
        for number, split in enumerate(splits)
    )
    layout: dict[str, Any] = {"band_names": [], "grids": {}}
    return _Source(chips, size, synthetic.DTYPE, synthetic.DESCRIPTION, layout, Counter())


def _npz(path: Path, settings: DataSettings, reading: Reading, origin: str) -> _Source:
    file = NpzChips(path, reading.nodata, reading.option("nodata"))
    version = file.version()
    if version != settings.format_version:
        fix = "If its layout is the same, set mae.data.format_version to that, in quotes."
        raise file.mismatch("format_version", repr(settings.format_version), repr(version), fix)
    size = settings.image_size
    expected = (file.shape[0], settings.channels, settings.frames, size, size)
    if file.shape != expected:
        fix = "Set channels, frames and image_size in mae.data to match."
        raise file.mismatch("pixels", f"the shape {expected}", file.shape, fix)
    chips = zip(_npz_splits(file, settings), file, strict=True)
    layout: dict[str, Any] = {"band_names": [], "grids": {}}
    return _Source(chips, size, file.dtype, f"Chips read from {origin}.", layout, Counter())


def _npz_splits(file: NpzChips, settings: DataSettings) -> np.ndarray:
    """Return each chip's split. Chips with the same centre are one place, and stay together."""
    centres, place_of_chip = np.unique(file.location.astype(float), axis=0, return_inverse=True)
    splits = split_places([""] * len(centres), settings.validation_share, settings.seed)
    reach = settings.image_size * settings.pixel_metres / 2 / METRES_A_DEGREE
    longitude_scale = np.cos(np.radians(centres[:, 0]))
    reaches = reach / np.stack([np.ones_like(longitude_scale), longitude_scale], 1)
    splits = without_overlaps(splits, centres, reaches, np.arange(len(centres)))
    if "train" not in splits:
        raise file.mismatch(
            "location_coords",
            "places far enough apart to hold some out",
            f"{len(centres)}, all on the same ground",
            "Give each chip's own centre, and check mae.data.pixel_metres.",
        )
    return splits[place_of_chip.ravel()]


def _geotiffs(
    acquisitions: list[Acquisition], settings: DataSettings, reading: Reading, origin: str
) -> _Source:
    chips = GeotiffChips(acquisitions, settings, reading)
    masks = sum(acquisition.mask is not None for acquisition in acquisitions)
    kind = "scenes" if any(acquisition.scene for acquisition in acquisitions) else "GeoTIFFs"
    description = f"{len(acquisitions)} {kind}, {masks} with a cloud mask, read from {origin}."
    layout = {
        "band_names": chips.band_names,
        "grids": {site: grid.stored() for site, grid in chips.grids.items()},
        "pixel_degrees": {site: grid.pixel_degrees() for site, grid in chips.grids.items()},
    }
    size = settings.image_size * settings.chip_windows
    return _Source(chips, size, chips.dtype, description, layout, chips.left_out)


def _refuse_urls(manifest: Path | None, source: str) -> None:
    """A Hub data set's commit says nothing of other servers, and its owner must not choose them."""
    if manifest and listed_urls(manifest):
        raise KilnlineError(
            f"{source}: its {manifest.name} lists URLs, which only a local manifest may do. "
            "Download that table, and give it as mae.source."
        )


def _require_fingerprinted(
    acquisitions: list[Acquisition], source: Path, further: list[str]
) -> None:
    """Refuse a file that is read although the stage's fingerprint does not cover it."""
    in_source = {os.path.realpath(file) for file in list_files(source)}
    folders = {os.path.realpath(local_path(folder) or "") for folder in further}
    for acquisition in acquisitions:
        for file in acquisition.local_files():
            if os.path.realpath(file) not in in_source and not _lies_near(file, folders):
                raise KilnlineError(
                    f"{file} is hidden or lies outside mae.source, so DVC would miss changes to "
                    "it. Set mae.source to a folder that holds every image and mask, and "
                    "mae.data.manifest to the table."
                )


def _lies_near(file: Path, folders: set[str]) -> bool:
    """Whether the fingerprint finds the file in one of the folders, or one level below."""
    if not file.name.lower().endswith(ENDINGS):
        return False
    return any(
        os.path.realpath(folder) in folders and not is_clutter(file.relative_to(folder))
        for folder in file.parents[:2]
    )


def _kept(chips: SplitChips, left_out: Counter[str]) -> Iterator[tuple[str, Chip]]:
    for split, chip in chips:
        if split == OVERLAPPING:
            left_out["chips that overlap a validation chip"] += 1
        elif not chip.usable.any():
            left_out["chips with no usable pixel"] += 1
        else:
            yield split, chip


def _download(dataset: HubDataset) -> tuple[HubDataset, Path]:
    """Download the data set at one commit. Return it pinned, with its folder in the Hub's cache."""
    from huggingface_hub import hf_hub_download

    pinned = pin(dataset)
    for name in hub_files(pinned):
        download = partial(
            hf_hub_download, pinned.name, name, repo_type="dataset", revision=pinned.revision
        )
        file = Path(ask_hub(download, f"hf://{pinned.name} ({name})"))
        folder = file.parents[name.count("/")]
    return pinned, folder
