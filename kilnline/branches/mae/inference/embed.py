"""One vector for each image: the mean of the encoder's features over its usable patches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.data.units import summary
from kilnline.branches.mae.inference.inputs import Options, given_images, require_no_inputs
from kilnline.branches.mae.masking import on_device, stacked, usable_share, windows_at_once
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.sources.dates import year_and_day
from kilnline.branches.mae.sources.grids import Area
from kilnline.branches.mae.sources.images import Image, read_area
from kilnline.branches.mae.sources.manifests import MANIFEST_SUFFIXES
from kilnline.branches.mae.sources.npz import NpzChips, is_npz, npz_inside
from kilnline.branches.mae.windows import Window, cut
from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_file
from kilnline.core.formats import Format

EMBEDDINGS = Format("kilnline-embeddings", 1)
_BLOCK_PIXELS = 1024  # the side of what is read at once
_CHIPS_CHECKED = 32
_LEAST_WEIGHT = 1e-9  # an image with no usable pixel gets the embedding of a blank one


class Embedding(NamedTuple):
    """The fields are the arrays of the output file."""

    embeddings: np.ndarray
    names: str
    temporal_coords: np.ndarray  # of the first date
    location_coords: np.ndarray
    usable_share: float


def embed_to_file(
    model: PrithviMAE, bands: Bands, paths: Sequence[Path], out: Path, options: Options
) -> list[Embedding]:
    """Write a row for each GeoTIFF and for each chip of an npz, in the order of `paths`."""
    paths = [npz_inside(path) for path in paths]
    is_input = out.resolve() in {path.resolve() for path in paths}
    if is_input or out.is_dir() or out.suffix.lower() in MANIFEST_SUFFIXES:
        raise KilnlineError(f"--out {out}: name an npz or a .tif that is none of the inputs.")
    rows: list[Embedding] = []
    for are_npz, group in itertools.groupby(paths, is_npz):
        if are_npz:
            rows += [row for file in group for row in _npz_rows(model, bands, file, options)]
        else:
            images = given_images(list(group), bands, options)
            require_no_inputs([out], images)
            rows += [_image_row(model, bands, image) for image in images]
    columns = {name: [getattr(row, name) for row in rows] for name in Embedding._fields}
    arrays = EMBEDDINGS.stamp(columns)
    with atomic_file(out) as scratch, scratch.open("wb") as stream:
        np.savez(stream, **arrays)
    return rows


def _npz_rows(model: PrithviMAE, bands: Bands, file: Path, options: Options) -> Iterator[Embedding]:
    chips = NpzChips(file, options.nodata, "--nodata")
    if chips.shape[1] != model.config.in_chans:
        fix = "Give images with the bands that the model was trained on."
        raise chips.mismatch("pixels", f"{model.config.in_chans} bands", chips.shape[1], fix)
    first = itertools.islice(chips, _CHIPS_CHECKED)
    summaries = [summary(str(file), chip.pixels, chip.usable) for chip in first]
    options.require_units(summaries, bands, each=False)
    size = model.config.img_size[0]
    for number, chip in enumerate(chips):
        whole = Area(0, 0, *chip.usable.shape[1:])
        vector, usable = _pooled(model, bands, (_part(chip, area) for area in whole.tiles(size)))
        yield Embedding(vector, f"{file}[{number}]", chip.time[0], chip.location, usable)


def _image_row(model: PrithviMAE, bands: Bands, image: Image) -> Embedding:
    grid = image.grid
    time = np.array([year_and_day(image.day)], np.float32)
    size = model.config.img_size[0]

    def parts() -> Iterator[Chip]:
        for block in grid.area.tiles(max(1, _BLOCK_PIXELS // size) * size):
            pixels, usable = read_area(image, block)
            areas = block.tiles(size)
            for area, centre in zip(areas, grid.degrees(areas), strict=True):
                yield _part(Chip("", pixels[None], usable[None], time, centre), area, block)

    vector, share = _pooled(model, bands, parts())
    centre = grid.degrees([grid.area])[0].astype(np.float32)
    return Embedding(vector, image.name, time[0], centre, share)


def _part(chip: Chip, area: Area, within: Area | None = None) -> Chip:
    inside = (Ellipsis, *area.slices(within))
    return chip._replace(pixels=chip.pixels[inside], usable=chip.usable[inside])


@torch.no_grad()
def _pooled(model: PrithviMAE, bands: Bands, parts: Iterable[Chip]) -> tuple[np.ndarray, float]:
    """Return the mean feature of parts no larger than a window, and their usable share."""
    total = torch.zeros(model.config.embed_dim, dtype=torch.float64)
    weight = 0.0
    usable_pixels = 0
    all_pixels = 0
    for group in _in_groups(parts, windows_at_once(model)):
        usable_pixels += sum(int(part.usable.sum()) for part in group)
        all_pixels += sum(part.usable.size for part in group)
        batch = stacked([_window(model, bands, part) for part in group])
        inputs = on_device(batch, model)
        encoded = model.encoder(inputs["pixels"], inputs["time"], inputs["location"])
        features = encoded[:, 1:].cpu().double()
        shares = usable_share(model, batch["usable"]).double() + _LEAST_WEIGHT
        total += (features * shares[..., None]).sum((0, 1))
        weight += shares.sum().item()
    return (total / weight).float().numpy(), usable_pixels / all_pixels


def _in_groups(parts: Iterable[Chip], size: int) -> Iterator[list[Chip]]:
    group = []
    for part in parts:
        group.append(part)
        if len(group) == size:
            yield group
            group = []
    if group:
        yield group


def _window(model: PrithviMAE, bands: Bands, part: Chip) -> Window:
    """Standardise a part, and pad it to the model's size and to whole patches in time."""
    standardised = part._replace(pixels=bands.standardise(part.pixels, part.usable))
    dates = len(part.time)
    depth = model.config.patch_size[0]
    frames = math.ceil(dates / depth) * depth
    return cut(standardised, range(dates), 0, 0, frames, model.config.img_size[0])
