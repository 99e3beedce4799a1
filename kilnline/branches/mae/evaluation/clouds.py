"""Cloud filling as `reconstruct` does it: real masks are pasted on clear held-out dates."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip, Chips
from kilnline.branches.mae.evaluation.fills import (
    BASELINES,
    Fills,
    exact_cloud,
    fill_cloud,
    hazy_dates,
    spilling_cloud,
)
from kilnline.branches.mae.evaluation.pictures import HIDDEN, date_text, save_sheet, true_colour
from kilnline.branches.mae.evaluation.section import Section, evenly, ratio_interval, ratio_text
from kilnline.branches.mae.evaluation.variants import variant_names
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.settings import EvaluateSettings
from kilnline.scoring.evaluation import Cell, Picture, Table

_COVERS = {  # the most realistic first
    "tight_masks": "clouds that are wider than their masks",
    "masks": "clouds with exact masks",
    "whole": "cloud over the whole chip",
}
_SCORES = ("mse", "mean_absolute_error", "ssim")
_FADES = (1.0, 5.0)  # the least and the most, in pixels
_CLEAR = 0.99  # a date with this usable share counts as clear
_LEAST_CLOUD = 0.1  # share of a chip, for its mask to be pasted on others
_MOST_MASKS = 256
_MOST_CHIPS = 2048
_DRAWN = 6


class _Example(NamedTuple):
    chip: Chip
    date: int
    mask: np.ndarray
    fills: Fills


def score_clouds(
    models: dict[str, PrithviMAE],
    tokens: Path,
    bands: Bands,
    settings: EvaluateSettings,
    folder: Path,
    label: str,
) -> Section | None:
    """Score each method's fills. Returns None if no held-out chip has a clear date to paste on."""
    chips = Chips(tokens, "val")
    blue = settings.true_colour[2] - 1
    targets = _targets(chips, blue, settings.cloud_dates)
    if not targets or models["model"].config.norm_pix_loss:
        return None
    names = variant_names(models["model"], as_masked="the same, with --widen 0") | BASELINES
    masks = _cloud_masks([chips, Chips(tokens, "train")])
    mask_rng = np.random.default_rng(0)
    fades = np.random.default_rng(1).uniform(*_FADES, len(targets))
    sums: dict[str, dict[int, Any]] = {cover: defaultdict(float) for cover in _COVERS}
    replaced = []  # of the clear pixels beside each exact mask
    drawn = _targets_to_draw(chips, targets)
    examples = []
    for (number, date), fade in zip(targets, fades, strict=True):
        chip = chips[number]
        height, width = chip.usable.shape[1:]
        truth = chip.pixels[date].astype(np.float32)
        clouds = {"whole": exact_cloud(np.ones((height, width), bool))}
        mask = masks[mask_rng.integers(len(masks))][:height, :width] if masks else None
        if mask is not None and mask.any():
            clouds["masks"] = exact_cloud(mask)
            clouds["tight_masks"] = spilling_cloud(mask, fade)
        for cover, cloud in clouds.items():
            fills = fill_cloud(models, chip, date, cloud, bands, blue)
            if fills.scored.any():
                sums[cover][number] += np.array(
                    [
                        _errors(fills.images[key], truth, fills.scored, bands, settings.peak)
                        for key in names
                    ]
                )
            if cover == "masks":
                replaced += [fills.gap[chip.usable[date] & ~cloud.mask]]
        if (number, date) in drawn:  # with the last cover, which is a real mask if there is any
            examples.append(_Example(chip, date, cloud.mask, fills))

    metrics = {
        cover: _metrics(np.array(list(by_chip.values())), list(names))
        for cover, by_chip in sums.items()
        if by_chip
    }
    if not metrics:
        return None
    if "masks" in metrics:
        is_replaced = np.concatenate(replaced)
        metrics["masks"]["clear_share_replaced"] = int(is_replaced.sum()) / max(len(is_replaced), 1)
    places = len({number for number, _ in targets})
    where = f"{len(targets)} clear dates of {places} held-out places{label}"
    tables = [_table(cover, own, names, where) for cover, own in metrics.items()]
    best = next(iter(metrics.values()))["best_baseline"]
    shown = {key: names[key] for key in ("model", "without_refiner", best) if key in names}
    pictures = [_draw(examples, shown, bands, settings, folder)] if settings.pictures else []
    return Section({"dates": len(targets), **metrics}, _verdict(metrics), tables, pictures)


def _targets(chips: Chips, blue: int, most: int) -> list[tuple[int, int]]:
    """Choose the (chip, date) pairs to paste clouds on, evenly among all clear dates."""
    candidates = [
        (number, date)
        for number in evenly(len(chips), _MOST_CHIPS)
        for date in _clear_dates(chips[number], blue)
    ]
    return [candidates[index] for index in evenly(len(candidates), most)]


def _clear_dates(chip: Chip, blue: int) -> list[int]:
    is_clear = (chip.usable.mean((1, 2)) >= _CLEAR) & ~hazy_dates(chip, blue)
    return np.flatnonzero(is_clear).tolist() if len(chip.time) > 1 else []


def _cloud_masks(splits: list[Chips]) -> list[np.ndarray]:
    """Collect the masks of partly cloudy dates, mirrored out to a whole chip where smaller."""
    masks = []
    size = splits[0].geometry.chip_size
    for chips in splits:
        for number in evenly(len(chips), _MOST_CHIPS):
            for cloud in ~chips[number].usable:
                if _LEAST_CLOUD <= cloud.mean() < 1:
                    edges = [(0, size - side) for side in cloud.shape]
                    masks.append(np.pad(cloud, edges, "symmetric"))
            if len(masks) >= _MOST_MASKS:
                return masks
    return masks


def _errors(
    fill: np.ndarray, truth: np.ndarray, scored: np.ndarray, bands: Bands, peak: float
) -> list[float]:
    """Sum the squared error, the absolute error and SSIM over the scored pixels, and count them."""
    raw_fill = bands.restore(fill)
    raw_truth = bands.restore(truth)
    maps = (np.square(fill - truth), np.abs(raw_fill - raw_truth), ssim(raw_fill, raw_truth, peak))
    sums = [float(by_band.mean(0)[scored].sum()) for by_band in maps]
    return [*sums, scored.sum()]


def ssim(first: np.ndarray, second: np.ndarray, peak: float) -> np.ndarray:
    """Return the structural similarity at each pixel, with the constants of Wang et al., 2004.

    Their 11-pixel Gaussian window is cut off at the image's edges.
    """

    def weights(side: int) -> np.ndarray:
        apart = np.abs(np.arange(side)[:, None] - np.arange(side))
        bell = np.exp(-0.5 * (apart / 1.5) ** 2) * (apart <= 5)
        return bell / bell.sum(1, keepdims=True)

    down, across = map(weights, first.shape[-2:])
    products = np.stack([first, second, first**2 + second**2, first * second])
    # These are the local means of the four images above.
    a, b, squares, both = down @ products @ across.T
    c1 = (0.01 * peak) ** 2
    c2 = (0.03 * peak) ** 2
    brightness = (2 * a * b + c1) / (a**2 + b**2 + c1)
    return brightness * (2 * (both - a * b) + c2) / (squares - a**2 - b**2 + c2)


def _metrics(sums: np.ndarray, methods: list[str]) -> dict[str, Any]:
    """Turn (places, methods, the four numbers of `_errors`) into means, and ratios of errors."""
    counts = sums[:, 0, -1]
    means = sums.sum(0)[:, :-1] / counts.sum()
    metrics: dict[str, Any] = {}
    for key, scores in zip(methods, means.tolist(), strict=True):
        metrics[key] = dict(zip(_SCORES, scores, strict=True))
    best = min(BASELINES, key=lambda key: metrics[key]["mse"])
    by_place = dict(zip(methods, sums[..., 0].T / counts, strict=True))
    if "without_refiner" in methods:
        alone = by_place["without_refiner"]
        metrics["without_refiner"] |= ratio_interval(alone, by_place[best], counts)
    metrics["best_baseline"] = best
    return metrics | ratio_interval(by_place["model"], by_place[best], counts)


def _table(cover: str, metrics: dict[str, Any], names: dict[str, str], where: str) -> Table:
    title = f"{_COVERS[cover].capitalize()}, pasted on {where}"
    if "clear_share_replaced" in metrics:
        title += f". Of the clear pixels, {metrics['clear_share_replaced']:.0%} are taken for a rim"
    rows: list[list[Cell]] = [
        [name, *(metrics[key][score] for score in _SCORES)] for key, name in names.items()
    ]
    return Table(title, ["method", "MSE", "mean absolute error", "SSIM"], rows)


def _verdict(metrics: dict[str, dict[str, Any]]) -> str:
    cover, own = next(iter(metrics.items()))
    alone = own.get("without_refiner")
    if alone:
        return (
            f"Under {_COVERS[cover]}, the autoencoder alone has {ratio_text(alone)} times the "
            f"best baseline's error, and with its refiner {ratio_text(own)}."
        )
    return (
        f"Under {_COVERS[cover]}, its fill has {ratio_text(own)} times the best baseline's error."
    )


def _targets_to_draw(chips: Chips, targets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Choose a few targets from the sites in turn, whatever their scores."""
    by_site = defaultdict(list)
    for target in targets:
        by_site[chips[target[0]].site].append(target)
    each = math.ceil(_DRAWN / len(by_site))
    picked = [
        (turn, own[index])
        for own in by_site.values()
        for turn, index in enumerate(evenly(len(own), each))
    ]
    return [target for _, target in sorted(picked)[:_DRAWN]]


def _draw(
    examples: list[_Example],
    shown: dict[str, str],
    bands: Bands,
    settings: EvaluateSettings,
    folder: Path,
) -> Picture:
    columns = []
    for chip, date, mask, fills in examples:
        images = [chip.pixels[date], fills.cloudy, fills.images["as_masked"]]
        stack = np.stack(images + [fills.images[key] for key in shown])
        truth, cloudy, *filled = true_colour(
            stack, stack[:1], chip.usable[date][None], bands, settings.true_colour
        )
        with_mask = np.where(mask[..., None], HIDDEN, cloudy)
        with_rim = np.where(fills.gap[..., None], HIDDEN, cloudy)
        title = f"{chip.site[-20:]}\n{date_text(*chip.time[date])}"
        columns.append((title, [truth, with_mask, filled[0], with_rim, *filled[1:]]))
    rows = ["original", "a cloud and its mask", "filled with --widen 0", "the mask and its rim"]
    save_sheet([*rows, *shown.values()], columns, folder / "clouds.png")
    title = "Clouds pasted on clear held-out dates. The rim is found by a rule, for every method."
    return Picture(title, "clouds.png")
