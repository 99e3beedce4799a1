"""The evaluate stage's scores, for any model on any images, without training."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kilnline.branches.mae.data.bands import (
    Bands,
    fit_bands,
    published_bands,
    read_bands,
)
from kilnline.branches.mae.data.chips import DATASET, Chips, Geometry
from kilnline.branches.mae.data.places import lineage_of_model
from kilnline.branches.mae.data.published import model_path, read_published
from kilnline.branches.mae.data.settings import DataSettings, TokenizerSettings
from kilnline.branches.mae.data.units import chip_summaries, require_model_units
from kilnline.branches.mae.evaluate import evaluate
from kilnline.branches.mae.inference.inputs import Options
from kilnline.branches.mae.prithvi import Config, PrithviMAE
from kilnline.branches.mae.settings import EvaluateSettings
from kilnline.branches.mae.sources.acquisitions import find_acquisitions
from kilnline.branches.mae.sources.ingest import ingest
from kilnline.branches.mae.sources.npz import NpzChips, is_npz, npz_inside
from kilnline.branches.mae.sources.rasters import opened
from kilnline.branches.mae.tokenize import write_tokens
from kilnline.branches.mae.weights import load_model, load_published, published_config
from kilnline.config.schema import build
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import MANIFEST_FILE
from kilnline.core.locations import check_location, local_path, outputs_around
from kilnline.export.folder import read_export
from kilnline.scoring.evaluation import Evaluation
from kilnline.scoring.lineage import Lineage

_SPLIT_KEYS = ("chip_windows", "validation_share", "seed", "min_usable", "places")
# The pipeline's messages name its params.
_FLAGS = {"mae.data.": "--data ", "mae.source": "the source", "mae.evaluate.labels": "--labels"}


def score_images(
    name: str, source: str, given: dict[str, Any], labels: str | None, device: torch.device
) -> tuple[Evaluation, dict[str, Any]]:
    """Score a model on a source's held-out places. `given` holds keys of mae.data.

    An export holds out the places that its pipeline would, less those that it was trained on.
    """
    folder = model_path(name)
    check_location(source, "source")
    try:
        model, bands, settings = _model_and_settings(folder, source, given)
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch)
            _prepare(source, settings, bands, lineage_of_model(folder, name), data)
            colours = tuple(min(band, settings.channels) for band in EvaluateSettings.true_colour)
            scoring = EvaluateSettings(pictures=0, true_colour=colours, labels=labels)
            return evaluate(model.to(device), data, scoring, data)
    except KilnlineError as error:
        message = str(error)
        for key, flag in _FLAGS.items():
            message = message.replace(key, flag)
        raise KilnlineError(message) from None


def _model_and_settings(
    folder: Path, source: str, given: dict[str, Any]
) -> tuple[PrithviMAE, Bands, DataSettings]:
    published = read_published(folder)
    if published:
        config = published_config(published)
        window = {} if "image_size" in given else _fitting_window(source, config)
        data = _data_settings(config, window, given, fixed=("channels",))
        model = load_published(published, Geometry(data.channels, data.frames, data.image_size, 0))
        return model, published_bands(published), data
    outputs = outputs_around(folder, DATASET)
    if outputs:  # a model that has not been exported
        trained = DATASET.read(outputs / "dataset" / MANIFEST_FILE)["params"]
    else:
        trained = read_export(folder, "mae")["params"]["data"]
    model = load_model(folder)
    split = {key: trained[key] for key in _SPLIT_KEYS if key in trained}
    data = _data_settings(model.config, split, given, fixed=("channels", "frames", "image_size"))
    return model, read_bands(folder), data


def _data_settings(
    config: Config, defaults: dict[str, Any], given: dict[str, Any], fixed: tuple[str, ...]
) -> DataSettings:
    """Merge the model's window, `defaults` and the user's keys. The `fixed` must be the model's."""
    window = {
        "channels": config.in_chans,
        "frames": config.num_frames,
        "image_size": config.img_size[0],
    }
    for key in fixed:
        if given.get(key, window[key]) != window[key]:
            raise KilnlineError(f"--data {key}: this model has {window[key]}. Leave it out.")
    return build(DataSettings, window | defaults | given, "--data")


def _fitting_window(source: str, config: Config) -> dict[str, int]:
    """Return settings for a window that the source's images fill.

    One that is mostly padding would show the model all of its ground, and hide none.
    """
    path = local_path(source)
    if path is None:
        return {}
    if is_npz(path):
        shape = NpzChips(npz_inside(path)).shape
        return {"frames": shape[2], "image_size": shape[3]}
    size = config.img_size[0]
    patch = config.patch_size[1]
    file_by_site = {found.site: found.rasters()[0] for found in find_acquisitions(path)}
    for file in file_by_site.values():
        with opened(file) as raster:
            size = min(size, max(min(raster.shape) // patch, 1) * patch)
    if size < config.img_size[0]:
        print(f"scoring windows of {size} pixels, to fit the smallest images", file=sys.stderr)
    return {"image_size": size}


def _prepare(
    source: str, settings: DataSettings, bands: Bands, lineage: Lineage, data: Path
) -> None:
    """Store what the stages before training would, but with the model's band statistics."""
    for name in ("dataset", "tokenizer", "tokens"):
        (data / name).mkdir()
    options = Options(
        settings.bands,
        settings.bands_per_date,
        settings.nodata,
        sentinel_offset=settings.sentinel_offset,
    )
    reading = options.reading(bands)
    ingest(source, settings, data / "dataset", replace(reading, prefix="--data "))
    chips = Chips(data / "dataset", "train")
    require_model_units(chip_summaries(chips), bands.training_mean, bands.std, each=False)
    own = fit_bands(chips, TokenizerSettings(tuple(bands.mean), tuple(bands.std)))
    own.write(data / "tokenizer")
    lineage.write(data / "tokenizer")
    write_tokens(data / "dataset", data / "tokenizer", data / "tokens")
