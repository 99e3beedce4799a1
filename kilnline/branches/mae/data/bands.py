"""Each band's mean and spread, and standardised chips."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from kilnline.branches.mae.data.chips import DATASET, SPLITS, Chip, Chips, write_chips
from kilnline.branches.mae.data.places import lineage_of_model
from kilnline.branches.mae.data.published import Published, hub_commit, model_path, read_published
from kilnline.branches.mae.data.settings import TokenizerSettings
from kilnline.branches.mae.data.units import PRITHVI_BANDS, chip_summaries, require_model_units
from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.formats import EXPORT_FILE, MANIFEST_FILE, Format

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
        """Standardise (..., bands, height, width). What is not usable becomes 0, the mean."""
        mean = np.array(self.mean, np.float32)[:, None, None]
        std = np.array(self.std, np.float32)[:, None, None]
        filled = np.where(usable[..., None, :, :], pixels, mean).astype(np.float32)
        return (filled - mean) / std

    def restore(self, pixels: np.ndarray) -> np.ndarray:
        return pixels * np.array(self.std)[:, None, None] + np.array(self.mean)[:, None, None]

    def write(self, folder: Path) -> None:
        BANDS.write(folder / BANDS_FILE, asdict(self))


def read_bands(folder: Path) -> Bands:
    stored = BANDS.read(folder / BANDS_FILE)
    if stored["format_version"] == 1:  # it has no names, and its model learnt the stored numbers
        return Bands(stored["mean"], stored["std"], stored["training_mean"])
    return Bands(**{entry.name: stored[entry.name] for entry in fields(Bands)})


def published_bands(published: Published) -> Bands:
    """Return a published model's statistics, with common names for its bands.

    Its config lists Landsat's numbers for them, which on Sentinel-2 are other bands.
    """
    mean, std = map(list, published.statistics())
    names = list(PRITHVI_BANDS) if published.config.get("bands") in _PUBLISHED_BANDS else []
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
        if hub_commit(start, path) is None:  # a model from the Hub has no lineage
            lineage = lineage_of_model(_export_of(path), start)
            if lineage.records:
                lineage.write(folder)
    if published:
        mean, std = published.statistics()
        if len(mean) != chips.geometry.channels:
            raise KilnlineError(
                f"mae.model.checkpoint: {start} takes {len(mean)} bands, but the chips have "
                f"{chips.geometry.channels}. Set mae.data.channels and mae.data.bands to match."
            )
        settings = TokenizerSettings(settings.mean or mean, settings.std or std)
    manifest = DATASET.read(dataset / MANIFEST_FILE)
    bands = replace(
        fit_bands(chips, settings),
        names=manifest.get("band_names", []),
        chosen=manifest["params"].get("bands", []),
        applies_tags=manifest["format_version"] > 1,
    )
    if published:
        fix = Wording("Or give mae.tokenizer.mean and mae.tokenizer.std in the images' units.")
        require_model_units(chip_summaries(chips), bands.mean, bands.std, fix, each=False)
    bands.write(folder)
    return _statistics(chips, bands)


def _statistics(chips: Chips, bands: Bands) -> dict[str, object]:
    usable = sum(int(chip.usable.sum()) for chip in chips)
    share = usable / int(chips.shapes.prod(1).sum())
    statistics: dict[str, object] = {"n_train_chips": len(chips), "usable_share": round(share, 4)}
    for number, (mean, std) in enumerate(zip(bands.mean, bands.std, strict=True), 1):
        statistics[f"band_{number}"] = {"mean": mean, "std": std}
    return statistics


def _export_of(checkpoint: Path) -> Path:
    """Return the export's folder where the checkpoint names the file of weights in it."""
    is_exported = (
        checkpoint.name == "model.safetensors" and checkpoint.with_name(EXPORT_FILE).exists()
    )
    return checkpoint.parent if is_exported else checkpoint


def fit_bands(chips: Chips, settings: TokenizerSettings) -> Bands:
    """Measure the bands over usable pixels, unless `settings` gives their statistics.

    Each chip is merged into running sums (Chan et al., 1979), so only one is in memory at a time.
    """
    count = 0
    mean = np.zeros(chips.geometry.channels)
    squares = np.zeros(chips.geometry.channels)  # of the differences from the mean
    for chip in chips:
        values = chip.pixels.swapaxes(0, 1)[:, chip.usable].astype(np.float64)
        added = values.shape[1]
        shift = values.mean(1) - mean
        squares += added * (values.var(1) + shift**2 * count / (count + added))
        count += added
        mean += shift * added / count
    std = np.sqrt(squares / count)
    if not settings.std and not std.all():
        raise KilnlineError(
            f"band {std.argmin() + 1} has one value in all training chips. Remove it from the "
            "images, or give mae.tokenizer.std."
        )
    return Bands(
        mean=list(settings.mean) or mean.tolist(),
        std=list(settings.std) or std.tolist(),
        training_mean=mean.tolist(),
    )


def write_standardised(
    dataset: Path, bands: Bands, folder: Path, is_held_out: Iterable[bool] | None = None
) -> None:
    """Store the chips as standardised float16.

    `is_held_out` says of each validation chip whether it is kept. Without it, all are.
    """

    def standardised(chip: Chip) -> Chip:
        pixels = bands.standardise(chip.pixels, chip.usable)
        largest = np.abs(pixels).max()
        if not largest <= float(np.finfo(_STORED).max):  # NaN fails this too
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
