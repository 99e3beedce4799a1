"""Each band's mean and spread, and standardised chips."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from kilnline.branches.mae.data.chips import DATASET, SPLITS, Chip, Chips, write_chips
from kilnline.branches.mae.data.published import Published, hub_commit, model_path, read_published
from kilnline.branches.mae.data.settings import TokenizerSettings
from kilnline.branches.mae.data.units import PRITHVI_BANDS, chip_summaries, require_model_units
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import EXPORT_FILE, MANIFEST_FILE, Format
from kilnline.scoring.lineage import inherit_lineage

BANDS = Format("kilnline-band-statistics", 2)
BANDS_FILE = "band_statistics.json"
_PUBLISHED_BANDS = (
    ["B02", "B03", "B04", "B05", "B06", "B07"],
    ["BLUE", "GREEN", "RED", "NIR_NARROW", "SWIR_1", "SWIR_2"],
)
_STORED = np.dtype(np.float16)


@dataclass(frozen=True)
class Bands:
    mean: list[float]
    std: list[float]
    training_mean: list[float]  # differs from `mean` when params give that
    names: list[str] = field(default_factory=list)  # if the training images named their bands
    chosen: list[int | str] = field(default_factory=list)  # mae.data.bands
    applies_tags: bool = False  # whether the images' scale and offset were applied

    def standardise(self, pixels: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """For (..., bands, height, width). What is not usable becomes 0, the band's mean."""
        mean, std = (np.array(one, np.float32)[:, None, None] for one in (self.mean, self.std))
        return (np.where(usable[..., None, :, :], pixels, mean).astype(np.float32) - mean) / std

    def restore(self, pixels: np.ndarray) -> np.ndarray:
        return pixels * np.array(self.std)[:, None, None] + np.array(self.mean)[:, None, None]

    def write(self, folder: Path) -> None:
        BANDS.write(folder / BANDS_FILE, asdict(self))


def read_bands(folder: Path) -> Bands:
    stored = BANDS.read(folder / BANDS_FILE)
    known = fields(Bands)[: 3 if stored["format_version"] == 1 else None]
    return Bands(*(stored[one.name] for one in known))


def published_bands(published: Published) -> Bands:
    """Its config lists Landsat's numbers for the bands, which on Sentinel-2 are other bands."""
    mean, std = ([*values] for values in published.statistics())
    names = [*PRITHVI_BANDS] if published.config.get("bands") in _PUBLISHED_BANDS else []
    return Bands(mean, std, mean, names, applies_tags=True)


def write_bands(
    dataset: Path, settings: TokenizerSettings, folder: Path, start: str | None = None
) -> dict[str, object]:
    """Store the training chips' band statistics, and return them for the reports.

    `start` is the checkpoint. A published one's statistics are kept, unless params give others.
    Its lineage is stored beside them, which is how the later stages get it.
    """
    chips = Chips(dataset, "train")
    published = None
    if start:
        path = model_path(start, weights=False)
        published = read_published(path)
        inherit_lineage(_export_of(path), hub_commit(start, path), folder)
    if published:
        theirs, count = published_bands(published), chips.geometry.channels
        if len(theirs.mean) != count:
            raise KilnlineError(
                f"mae.model.checkpoint: {start} takes {len(theirs.mean)} bands, but the chips have "
                f"{count}. Set mae.data.channels and mae.data.bands to match."
            )
        settings = TokenizerSettings(
            settings.mean or (*theirs.mean,), settings.std or (*theirs.std,)
        )
    manifest = DATASET.read(dataset / MANIFEST_FILE)
    bands = replace(
        fit_bands(chips, settings),
        names=manifest.get("band_names", []),
        chosen=manifest["params"].get("bands", []),
        applies_tags=manifest["format_version"] > 1,
    )
    if published:
        fix = "Or give mae.tokenizer.mean and mae.tokenizer.std in the images' units."
        require_model_units(chip_summaries(chips), bands.mean, bands.std, fix, each=False)
    bands.write(folder)
    usable = sum(int(chip.usable.sum()) for chip in chips) / int(chips.shapes.prod(1).sum())
    statistics: dict[str, object] = {"n_train_chips": len(chips), "usable_share": round(usable, 4)}
    statistics |= {
        f"band_{number}": {"mean": mean, "std": std}
        for number, (mean, std) in enumerate(zip(bands.mean, bands.std, strict=True), 1)
    }
    return statistics


def _export_of(checkpoint: Path) -> Path:
    """An export's weights may be named by their file."""
    is_exported = (
        checkpoint.name == "model.safetensors" and checkpoint.with_name(EXPORT_FILE).exists()
    )
    return checkpoint.parent if is_exported else checkpoint


def fit_bands(chips: Chips, settings: TokenizerSettings) -> Bands:
    """Over usable pixels only, one chip in memory at a time."""
    count, (mean, squares) = 0, np.zeros((2, chips.geometry.channels))
    for chip in chips:
        values = chip.pixels.swapaxes(0, 1)[:, chip.usable].astype(np.float64)
        added, shift = values.shape[1], values.mean(1) - mean
        squares += added * (values.var(1) + shift**2 * count / (count + added))
        count += added
        mean += shift * added / count
    std = np.sqrt(squares / count)
    if not settings.std and not std.all():
        raise KilnlineError(
            f"band {std.argmin() + 1} has one value in all training chips. Remove it from the "
            "images, or give mae.tokenizer.std."
        )
    return Bands([*settings.mean] or mean.tolist(), [*settings.std] or std.tolist(), mean.tolist())


def write_standardised(
    dataset: Path, bands: Bands, folder: Path, is_held_out: Iterable[bool] | None = None
) -> None:
    """`is_held_out` says of each validation chip whether it is kept. Without it, all are."""

    def standardised(chip: Chip) -> Chip:
        pixels = bands.standardise(chip.pixels, chip.usable)
        if not (largest := np.abs(pixels).max()) <= float(np.finfo(_STORED).max):
            raise KilnlineError(
                f"{chip.site}: a pixel lies {largest:.3g} standard deviations from its band's "
                "mean. Check mae.data.nodata, mae.tokenizer.mean and mae.tokenizer.std."
            )
        return chip._replace(pixels=pixels)

    splits: dict[str, Iterable[Chip]] = {split: Chips(dataset, split) for split in SPLITS}
    if is_held_out is not None:
        splits["val"] = itertools.compress(splits["val"], is_held_out)
    chips = ((split, standardised(chip)) for split in splits for chip in splits[split])
    write_chips(folder, chips, Chips(dataset, "train").geometry, _STORED)
