"""Copies of GeoTIFFs whose cloudy and missing pixels are filled in."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

import numpy as np

from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_file
from kilnline.mae.data.chips import Chip
from kilnline.mae.encoding.bands import Bands
from kilnline.mae.inference.fill import predicted_gaps
from kilnline.mae.inference.inputs import OTHER_BANDS
from kilnline.mae.model.prithvi import PrithviMAE
from kilnline.mae.sources.dates import year_and_day
from kilnline.mae.sources.rasters import Area, Grid, common_grid, opened, read_area
from kilnline.mae.sources.scenes import TIFF_SUFFIXES, Scene

_BLOCK_PIXELS = 512
_CANDIDATES_A_FRAME = 4  # dates read for each one that the model can take


def reconstruct(
    model: PrithviMAE, bands: Bands, scenes: Sequence[Scene], out: Path, nodata: float | None
) -> Iterator[tuple[Path, Counter[str]]]:
    """Yield each file written, with its counts of `filled` and `unfilled` pixels."""
    if model.config.norm_pix_loss:
        raise KilnlineError(
            "this model was trained with norm_pix_loss, so it predicts no brightness. "
            "Train one with mae.model.norm_pix_loss set to false."
        )
    sites = defaultdict(list)
    for scene in dict.fromkeys(scenes):
        sites[scene.site].append(scene)
    channels = model.config.in_chans
    grids = {site: common_grid(own, channels, OTHER_BANDS)[0] for site, own in sites.items()}
    for target, file in _outputs(scenes, out).items():
        others = [scene for scene in sites[target.site] if scene.file != target.file]
        others.sort(key=lambda scene: abs((scene.day or date.min) - (target.day or date.min)))
        yield file, _write(model, bands, [target, *others], grids[target.site], file, nodata)


def _outputs(scenes: Sequence[Scene], out: Path) -> dict[Scene, Path]:
    """A GeoTIFF name takes the first image. A folder takes all, under their own names."""
    if out.suffix.lower() in TIFF_SUFFIXES:
        outputs = {scenes[0]: out}
    else:
        files = {scene: Path(os.path.abspath(scene.file)) for scene in scenes}
        root = os.path.commonpath([file.parent for file in files.values()])
        outputs = {scene: out / file.relative_to(root) for scene, file in files.items()}
    inputs = {file.resolve() for scene in scenes for file in (scene.file, scene.mask) if file}
    for file in outputs.values():
        if file.resolve() in inputs:
            raise KilnlineError(f"--out would overwrite the input {file}. Choose another place.")
    return outputs


def _write(
    model: PrithviMAE,
    bands: Bands,
    scenes: list[Scene],
    grid: Grid,
    file: Path,
    nodata: float | None,
) -> Counter[str]:
    """Fill the first scene, one block at a time. Its mask band marks what is left unfilled."""
    size = model.config.img_size[0]
    side = math.ceil(_BLOCK_PIXELS / size) * size
    counts: Counter[str] = Counter()
    with opened(scenes[0].file) as source:
        # Lossless whatever the source used, so that clear pixels keep their values.
        profile = source.meta | {"compress": "deflate", "tiled": True, "bigtiff": "if_safer"}
        kept = {name: getattr(source, name) for name in ("descriptions", "scales", "offsets")}
        tags, missing = source.tags(), source.nodata if source.nodata is not None else nodata
    with atomic_file(file) as scratch:
        with opened(scratch, "w", **profile) as output:
            output.update_tags(**tags)
            for name, value in kept.items():
                setattr(output, name, value)
            for block in grid.area.tiles(side):
                area = _with_margin(block, size // 2, grid.area)
                pixels, usable = read_area(scenes[0], area, nodata)
                inside = (Ellipsis, *block.slices(area))
                if gaps := int((~usable[inside]).sum()):
                    chip = _context(model, bands, scenes, grid, area, nodata)
                    predicted, filled = predicted_gaps(model, chip)
                    values = _as_type(bands.restore(predicted), pixels.dtype, missing)
                    pixels = np.where(filled, values, pixels)
                    usable |= filled
                    done = int(filled[inside].sum())
                    counts.update(filled=done, unfilled=gaps - done)
                output.write(pixels[inside], window=block.ranges())
                output.write_mask(usable[inside], window=block.ranges())
        _read_back(scratch, grid.area.tiles(side))
    return counts


def _read_back(file: Path, blocks: list[Area]) -> None:
    """GDAL writes its last blocks as it closes a file, and only logs a failure then."""
    with opened(file) as raster:
        for block in blocks:
            raster.read(window=block.ranges(), masked=True)


def _with_margin(block: Area, margin: int, whole: Area) -> Area:
    top, left = max(block.top - margin, 0), max(block.left - margin, 0)
    bottom = min(block.top + block.height + margin, whole.height)
    right = min(block.left + block.width + margin, whole.width)
    return Area(top, left, bottom - top, right - left)


def _context(
    model: PrithviMAE,
    bands: Bands,
    scenes: list[Scene],
    grid: Grid,
    area: Area,
    nodata: float | None,
) -> Chip:
    """The first scene, then the next ones that show any ground here."""
    frames: list[tuple] = []
    for scene in scenes:
        pixels, usable = read_area(scene, area, nodata)
        if usable.any() or not frames:
            frames.append((bands.standardise(pixels, usable), usable, year_and_day(scene.day)))
        if len(frames) == _CANDIDATES_A_FRAME * model.config.num_frames:
            break
    pixels, usable, time = map(np.array, zip(*frames, strict=True))
    return Chip(scenes[0].site, pixels, usable, time, grid.degrees([area])[0].astype(np.float32))


def _as_type(values: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    if dtype.kind == "f":
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    values = values.round().clip(limits.min, limits.max)
    # A filled pixel must not read as missing.
    return (values + (values == nodata) * (-1 if nodata == limits.max else 1)).astype(dtype)
