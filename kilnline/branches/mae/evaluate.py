"""The evaluate stage: hidden patches of held-out places, and then the other sections."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.mae.data.bands import read_bands
from kilnline.branches.mae.data.chips import DATASET, Chip, Chips
from kilnline.branches.mae.data.places import inherited_lineage, unseen_places
from kilnline.branches.mae.evaluation.clouds import score_clouds
from kilnline.branches.mae.evaluation.land_cover import score_land_cover
from kilnline.branches.mae.evaluation.patches import (
    ANGLE,
    MODEL,
    RAW_SQUARED,
    SQUARED,
    UNREFINED,
    WITHOUT_COORDINATES,
    chip_errors,
    draw_place,
)
from kilnline.branches.mae.evaluation.section import TINY, interval_text, ratio_interval
from kilnline.branches.mae.masking import fixed_batch, windows_at_once
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.settings import EvaluateSettings
from kilnline.branches.mae.windows import Windows
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import MANIFEST_FILE
from kilnline.core.locations import local_path
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.engine.objective import Batch
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Headline, Item, Picture, Table
from kilnline.scoring.finite import require_finite_scores
from kilnline.scoring.metrics import with_extra_metrics

MSE = "masked_patch_mse"
_BASELINE_KEYS = {
    "band mean": "band_mean",
    "visible dates' mean": "temporal_mean",
    "spatial interpolation": "spatial_interpolation",
}
_METRIC_KEYS = {
    WITHOUT_COORDINATES: "without_coordinates",
    UNREFINED: "without_refiner",
    **_BASELINE_KEYS,
}
_MOST_SITES_LISTED = 30


def evaluate(
    model: PrithviMAE, data: Path, settings: EvaluateSettings, folder: Path
) -> tuple[Evaluation, dict[str, Any]]:
    """`data` is laid out as data/mae. Pictures and probes are written to `folder`."""
    bands, windows = read_bands(data / "tokenizer"), Windows(Chips(data / "tokens", "val"))
    sums, counts = chip_errors(model, windows, bands, settings.masks)
    scored = np.flatnonzero(counts)
    if not len(scored):
        raise KilnlineError(
            "no usable pixel of the validation chips is hidden. Raise mae.model.mask_ratio, or "
            "lower mae.data.frames or mae.data.image_size to what the images hold."
        )
    scores = {name: _scores(one.sum(0) / counts.sum(), settings.peak) for name, one in sums.items()}
    require_finite_scores(scores)
    best = min(sorted(_BASELINE_KEYS), key=lambda name: scores[name][MSE])
    weights = counts[scored]
    by_chip = {name: one[scored, SQUARED] / weights for name, one in sums.items()}
    metrics = {
        **scores[MODEL],
        "synthetic": DATASET.read(data / "dataset" / MANIFEST_FILE)["synthetic"],
        "best_baseline": _METRIC_KEYS[best],
        **ratio_interval(by_chip[MODEL], by_chip[best], weights),
        **{key: scores[name] for name, key in _METRIC_KEYS.items() if name in scores},
    }
    label = " (synthetic data)" if metrics["synthetic"] else ""
    lineage = inherited_lineage(data)
    is_unseen = unseen_places(data / "dataset", lineage)
    dropped = int(np.count_nonzero(~is_unseen))
    metrics |= lineage.metrics(dropped)
    raw = list(itertools.compress(Chips(data / "dataset", "val"), is_unseen))
    items = _items(raw, scored, sums[MODEL], counts)
    pictures: list[Picture] = []
    for rank, at in _spread_over_ranks(by_chip[MODEL], settings.pictures):
        file = folder / f"place-{len(pictures) + 1}.png"
        colours = settings.true_colour
        draw_place(model, windows, scored[at], bands, baseline=best, colours=colours, file=file)
        title = (
            f"{items[at].group}, place {rank + 1} of {len(items)} from the best: masked MSE "
            f"{items[at].value:.3f}. Violet is cloud or nodata."
        )
        pictures.append(Picture(title, file.name))
    summary = Table(
        f"Hidden pixels of {len(items)} held-out places{label}",
        ["method", "masked MSE", "PSNR (dB)", "spectral angle (degrees)"],
        [[name, *values.values()] for name, values in scores.items()],
    )
    sections = {
        "cloud_filling": score_clouds(model, data / "tokens", bands, settings, folder, label)
    }
    if labels := local_path(settings.labels):
        sections["land_cover"] = score_land_cover(model, data, bands, labels, settings, folder)
    verdict, tables = (
        _verdict(metrics, best, model.config.norm_pix_loss),
        [summary, *_by_site(items, by_chip, weights)],
    )
    verdict = " ".join([verdict, *lineage.sentences(dropped, len(is_unseen), "places")])
    for key, section in sections.items():
        if section:
            metrics[key] = section.metrics
            verdict += f" {section.verdict}"
            tables += section.tables
            pictures += section.pictures
    errors = [values[MSE] for values in scores.values()]
    evaluation = Evaluation(
        headline=Headline(f"masked MSE{label}", metrics[MSE], lower_is_better=True),
        verdict=verdict,
        tables=tables,
        charts=[
            Chart(f"Error by method{label}", "method", "masked MSE", [*scores], {MSE: errors}),
            *([_by_epoch(data, label)] if (data / "model").is_dir() else []),
        ],
        item_metric="masked MSE",
        items=items,
        pictures=pictures,
        conditions=_conditions(model),
        scale=bands.std,
    )
    return with_extra_metrics(
        evaluation,
        metrics,
        settings.metrics,
        model=lambda: model,
        batches=lambda: _batches(model, windows),
    )


def _batches(model: PrithviMAE, windows: Windows) -> Iterator[Batch]:
    """The validation windows under their fixed masks, as the model takes them."""
    numbers, size = range(len(windows)), windows_at_once(model)
    for start in numbers[::size]:
        batch = fixed_batch(model, windows, numbers[start : start + size])
        yield {name: value.to(model.encoder.cls_token.device) for name, value in batch.items()}


def _scores(means: np.ndarray, peak: float) -> dict[str, float]:
    return {
        MSE: float(means[SQUARED]),
        "psnr": 20 * math.log10(peak) - 10 * math.log10(max(means[RAW_SQUARED], TINY)),
        "spectral_angle": float(means[ANGLE]),
    }


def _by_epoch(data: Path, label: str) -> Chart:
    training = TRAINING.read(data / "model" / TRAINING_FILE)
    steps = (
        len(Windows(Chips(data / "tokens", "train"))) / training["params"]["train"]["batch_size"]
    )
    epochs = [round(entry["step"] / steps, 2) for entry in training["validation"]]
    errors = {MSE: [entry[MSE] for entry in training["validation"]]}
    return Chart(f"Validation error by epoch{label}", "epoch", "masked MSE", epochs, errors)


def _verdict(metrics: dict[str, Any], best: str, norm_pix_loss: bool) -> str:
    ratio = metrics["ratio_to_best_baseline"]
    verdict = (
        f"On held-out {'synthetic ' if metrics['synthetic'] else ''}places the model's masked MSE "
        f"is {metrics[MSE]:.4f}: {'better' if ratio < 1 else 'worse'} than the best baseline, "
        f"{best}, at {ratio:.2f} times its error"
        f"{interval_text(metrics['ratio_low'], metrics['ratio_high'])}. Without time and location "
        f"it is {metrics['without_coordinates'][MSE]:.4f}."
    )
    if alone := metrics.get("without_refiner"):
        verdict += f" The autoencoder alone, without its refiner, has {alone[MSE]:.4f}."
    note = " With norm_pix_loss it predicts no brightness, so that comes from the visible patches."
    return verdict + note * norm_pix_loss


def _conditions(model: PrithviMAE) -> dict[str, Cell]:
    """What decides how much of the ground around a hidden pixel is shown."""
    config = model.config
    return {
        "mask ratio": config.mask_ratio,
        "patch size": " x ".join(map(str, config.patch_size)),
        "window": " x ".join(map(str, (config.num_frames, *config.img_size))),
    }


def _items(
    raw: list[Chip], numbers: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> list[Item]:
    """Of the chips in `numbers`. `sums` and `counts` have a row for every chip."""
    items = []
    for number in numbers:
        chip = raw[number]
        name = hashlib.sha256(chip.pixels.tobytes() + chip.location.tobytes()).hexdigest()[:16]
        errors = (sums[number] / counts[number]).tolist()
        weight = float(counts[number])
        items.append(Item(name, chip.site, errors[SQUARED], weight, errors[RAW_SQUARED]))
    return items


def _by_site(items: list[Item], by_chip: dict[str, np.ndarray], weights: np.ndarray) -> list[Table]:
    groups = np.array([item.group for item in items])
    sites = sorted(set(groups.tolist()))
    if not 1 < len(sites) <= _MOST_SITES_LISTED:
        return []
    rows: list[list[Any]] = []
    for site in sites:
        own = groups == site
        errors = [float(np.average(one[own], weights=weights[own])) for one in by_chip.values()]
        rows.append([site, int(own.sum()), *errors])
    return [Table("Masked MSE by site", ["site", "places", *by_chip], rows)]


def _spread_over_ranks(errors: np.ndarray, count: int) -> list[tuple[int, int]]:
    """(rank, index) pairs, evenly from the best to the worst. One alone is the median."""
    order = errors.argsort(kind="stable")
    shares = np.linspace(0, 1, count) if count != 1 else [0.5]
    ranks = sorted({round(share * (len(errors) - 1)) for share in shares})
    return [(rank, int(order[rank])) for rank in ranks]
