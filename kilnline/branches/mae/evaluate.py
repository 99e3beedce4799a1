"""The evaluate stage: hidden patches of held-out places, and then the other sections."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kilnline.branches.mae.data.bands import Bands, read_bands
from kilnline.branches.mae.data.chips import DATASET, Chip, Chips
from kilnline.branches.mae.data.places import inherited_lineage, unseen_places
from kilnline.branches.mae.evaluation.clouds import score_clouds
from kilnline.branches.mae.evaluation.land_cover import score_land_cover
from kilnline.branches.mae.evaluation.patches import (
    ANGLE,
    BASELINES,
    RAW_SQUARED,
    SQUARED,
    chip_errors,
    draw_place,
)
from kilnline.branches.mae.evaluation.section import (
    TINY,
    Section,
    interval_text,
    ratio_interval,
    ratio_text,
)
from kilnline.branches.mae.evaluation.variants import variant_names, variants
from kilnline.branches.mae.masking import fixed_batch, on_device, windows_at_once
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.settings import EvaluateSettings
from kilnline.branches.mae.windows import Windows
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import MANIFEST_FILE
from kilnline.core.locations import local_path
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.engine.objective import Batch
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Headline, Item, Picture, Table
from kilnline.scoring.finite import require_finite_scores
from kilnline.scoring.metrics import with_extra_metrics
from kilnline.scoring.rounding import decimals_for

MSE = "masked_patch_mse"
_MOST_SITES_LISTED = 30


def evaluate(
    model: PrithviMAE, data: Path, settings: EvaluateSettings, folder: Path
) -> tuple[Evaluation, dict[str, Any]]:
    """Score the model. `data` is laid out as data/mae; pictures and probes go to `folder`."""
    bands = read_bands(data / "tokenizer")
    windows = Windows(Chips(data / "tokens", "val"))
    label = " (synthetic data)" if _is_synthetic(data) else ""

    models = variants(model)
    patches, items, errors = _score_patches(models, data, windows, bands, settings, folder, label)
    sections = {
        "cloud_filling": score_clouds(models, data / "tokens", bands, settings, folder, label)
    }
    labels = local_path(settings.labels)
    if labels:
        sections["land_cover"] = score_land_cover(
            model, models["untrained"], data, bands, labels, settings, folder
        )

    metrics, verdict, tables, pictures = patches
    for key, section in sections.items():
        if section:
            metrics[key] = section.metrics
            verdict += f" {section.verdict}"
            tables += section.tables
            pictures += section.pictures
    series = {MSE: list(errors.values())}
    charts = [Chart(f"Error by method{label}", "method", "masked MSE", list(errors), series)]
    if (data / "model").is_dir():
        charts.append(_by_epoch(data, label))
    evaluation = Evaluation(
        headline=Headline(
            f"masked MSE{label}", metrics[MSE], lower_is_better=True, decimals=_decimals(metrics)
        ),
        verdict=verdict,
        tables=tables,
        charts=charts,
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


def _score_patches(
    models: dict[str, PrithviMAE],
    data: Path,
    windows: Windows,
    bands: Bands,
    settings: EvaluateSettings,
    folder: Path,
    label: str,
) -> tuple[Section, list[Item], dict[str, float]]:
    """Score the hidden patches. Returns that section, an item a place, and each method's MSE."""
    model = models["model"]
    names = variant_names(model, without_coordinates="the same, without time and location")
    names |= BASELINES
    sums, counts = chip_errors(models, windows, bands, settings.masks)
    scored = np.flatnonzero(counts)
    if not len(scored):
        raise KilnlineError(
            "no usable pixel of the validation chips is hidden. Raise mae.model.mask_ratio, or "
            "lower mae.data.frames or mae.data.image_size to what the images hold."
        )
    weights = counts[scored]
    scores = {}
    by_chip = {}
    for method, totals in sums.items():
        scores[method] = _scores(totals.sum(0) / counts.sum(), settings.peak)
        by_chip[method] = totals[scored, SQUARED] / weights
    require_finite_scores(scores)
    best = min(sorted(BASELINES), key=lambda method: scores[method][MSE])

    lineage = inherited_lineage(data)
    is_unseen = unseen_places(data / "dataset", lineage)
    dropped = int(np.count_nonzero(~is_unseen))
    low = high = None
    if len(weights) > 1:
        low, high = interval(resampled_means(by_chip["model"], weights))
    metrics = {
        **scores["model"],
        f"{MSE}_low": low,
        f"{MSE}_high": high,
        "synthetic": _is_synthetic(data),
        "best_baseline": best,
        **ratio_interval(by_chip["model"], by_chip[best], weights),
        **{key: scores[key] for key in names if key != "model"},
        **lineage.metrics(dropped),
    }
    if "without_refiner" in scores:
        metrics["without_refiner"] = scores["without_refiner"] | ratio_interval(
            by_chip["without_refiner"], by_chip[best], weights
        )
    sentences = [_verdict(metrics, model.config.norm_pix_loss)]
    sentences += lineage.sentences(dropped, len(is_unseen), "places")

    raw = list(itertools.compress(Chips(data / "dataset", "val"), is_unseen))
    items = _items(raw, scored, sums["model"], counts)
    summary = Table(
        f"Hidden pixels of {len(items)} held-out places{label}",
        ["method", "masked MSE", "PSNR (dB)", "spectral angle (degrees)"],
        [[name, *scores[key].values()] for key, name in names.items()],
    )
    tables = [
        summary,
        *_by_site(items, {name: by_chip[key] for key, name in names.items()}, weights),
    ]

    pictures: list[Picture] = []
    shown = {key: names[key] for key in ("model", "without_refiner", best) if key in names}
    for rank, index in _spread_over_ranks(by_chip["model"], settings.pictures):
        file = folder / f"place-{len(pictures) + 1}.png"
        colours = settings.true_colour
        draw_place(models, windows, scored[index], bands, shown=shown, colours=colours, file=file)
        title = (
            f"{items[index].group}, place {rank + 1} of {len(items)} from the best: masked MSE "
            f"{items[index].value:.3f}. Violet is cloud or nodata."
        )
        pictures.append(Picture(title, file.name))
    errors = {name: scores[key][MSE] for key, name in names.items()}
    return Section(metrics, " ".join(sentences), tables, pictures), items, errors


def _is_synthetic(data: Path) -> bool:
    return DATASET.read(data / "dataset" / MANIFEST_FILE)["synthetic"]


def _batches(model: PrithviMAE, windows: Windows) -> Iterator[Batch]:
    """Yield the validation windows under their fixed masks, as the model takes them."""
    numbers = range(len(windows))
    size = windows_at_once(model)
    for start in numbers[::size]:
        yield on_device(fixed_batch(model, windows, numbers[start : start + size]), model)


def _scores(means: np.ndarray, peak: float) -> dict[str, float]:
    return {
        MSE: float(means[SQUARED]),
        "psnr": 20 * math.log10(peak) - 10 * math.log10(max(means[RAW_SQUARED], TINY)),
        "spectral_angle": float(means[ANGLE]),
    }


def _by_epoch(data: Path, label: str) -> Chart:
    training = TRAINING.read(data / "model" / TRAINING_FILE)
    windows = Windows(Chips(data / "tokens", "train"))
    steps_an_epoch = len(windows) / training["params"]["train"]["batch_size"]
    epochs = [round(entry["step"] / steps_an_epoch, 2) for entry in training["validation"]]
    errors = {MSE: [entry[MSE] for entry in training["validation"]]}
    return Chart(f"Validation error by epoch{label}", "epoch", "masked MSE", epochs, errors)


def _decimals(metrics: dict[str, Any]) -> int:
    return decimals_for(metrics[MSE], metrics[f"{MSE}_low"], metrics[f"{MSE}_high"])


def _verdict(metrics: dict[str, Any], norm_pix_loss: bool) -> str:
    decimals = _decimals(metrics)
    bounds = interval_text(metrics[f"{MSE}_low"], metrics[f"{MSE}_high"], decimals)
    score = f"{metrics[MSE]:.{decimals}f}{bounds}"
    places = f"On held-out {'synthetic ' if metrics['synthetic'] else ''}places"
    best = BASELINES[metrics["best_baseline"]]
    alone = metrics.get("without_refiner")
    if alone:
        verdict = (
            f"{places} the masked MSE is {alone[MSE]:.{decimals}f} for the autoencoder alone, and "
            f"{score} with its refiner. That is {ratio_text(alone)} and {ratio_text(metrics)} "
            f"times the error of the best baseline, {best}."
        )
    else:
        standing = "better" if metrics["ratio_to_best_baseline"] < 1 else "worse"
        verdict = (
            f"{places} the model's masked MSE is {score}: {standing} than the best baseline, "
            f"{best}, at {ratio_text(metrics)} times its error."
        )
    verdict += f" Untrained, the same model has {metrics['untrained'][MSE]:.{decimals}f}."
    if norm_pix_loss:
        verdict += (
            " With norm_pix_loss it predicts no brightness, so that comes from the visible patches."
        )
    return verdict


def _conditions(model: PrithviMAE) -> dict[str, Cell]:
    """Return what decides how much of the ground around a hidden pixel is shown."""
    config = model.config
    return {
        "mask ratio": config.mask_ratio,
        "patch size": " x ".join(map(str, config.patch_size)),
        "window": " x ".join(map(str, (config.num_frames, *config.img_size))),
    }


def _items(
    raw: list[Chip], numbers: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> list[Item]:
    """Make an item of each chip in `numbers`, named by its content so that runs can be paired."""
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
        errors = [float(np.average(mse[own], weights=weights[own])) for mse in by_chip.values()]
        rows.append([site, int(own.sum()), *errors])
    return [Table("Masked MSE by site", ["site", "places", *by_chip], rows)]


def _spread_over_ranks(errors: np.ndarray, count: int) -> list[tuple[int, int]]:
    """Choose (rank, index) pairs, evenly from the best to the worst. One alone is the median."""
    order = errors.argsort(kind="stable")
    shares = np.linspace(0, 1, count) if count != 1 else [0.5]
    ranks = sorted({round(share * (len(errors) - 1)) for share in shares})
    return [(rank, int(order[rank])) for rank in ranks]
