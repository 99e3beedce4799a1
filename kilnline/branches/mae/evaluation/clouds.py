"""Cloud filling as `reconstruct` does it: real masks are pasted on clear held-out dates."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip, Chips
from kilnline.branches.mae.evaluation.pictures import HIDDEN, date_text, save_sheet, true_colour
from kilnline.branches.mae.evaluation.section import Section, evenly, interval_text, ratio_interval
from kilnline.branches.mae.filling import candidate_dates, predicted_gaps
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.settings import EvaluateSettings
from kilnline.branches.mae.timelines import elapsed_days, from_other_dates
from kilnline.scoring.evaluation import Picture, Table

_METHODS = {
    "model": "model",
    "nearest_date": "nearest clear date",
    "time_interpolation": "interpolation in time",
    "time_interpolation_without_haze": "the same, without haze",
}
_COVERS = {"masks": "the images' own cloud masks", "whole": "cloud over the whole chip"}
_CLEAR = 0.99  # a date with this usable share counts as clear
_LEAST_CLOUD = 0.1  # share of a chip, for its mask to be pasted on others
_HAZY = 0.5  # band deviations by which a date's blue exceeds the chip's usual blue
_MOST_MASKS = 256
_MOST_CHIPS = 2048
_DRAWN = 6


class _Example(NamedTuple):
    chip: Chip
    date: int
    cloud: np.ndarray
    fills: list[np.ndarray]  # by method


def score_clouds(
    model: PrithviMAE,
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
    if not targets or model.config.norm_pix_loss:
        return None
    masks = _cloud_masks([chips, Chips(tokens, "train")])
    rng = np.random.default_rng(0)
    sums: dict[str, dict[int, Any]] = {cover: defaultdict(float) for cover in _COVERS}
    drawn = _targets_to_draw(chips, targets)
    examples = []
    for number, date in targets:
        chip = chips[number]
        height, width = chip.usable.shape[1:]
        clouds = {"whole": np.ones((height, width), bool)}
        if masks:
            clouds["masks"] = masks[rng.integers(len(masks))][:height, :width]
        for cover, cloud in clouds.items():
            fills, scored = _fills(model, chip, date, cloud, blue)
            if scored.any():
                truth = chip.pixels[date].astype(np.float32)
                errors = [_errors(fill, truth, scored, bands, settings.peak) for fill in fills]
                sums[cover][number] += np.array(errors)
        if (number, date) in drawn:  # with the last cover, which is a real mask if there is any
            examples.append(_Example(chip, date, cloud, fills))

    metrics = {
        cover: _metrics(np.array(list(by_chip.values())))
        for cover, by_chip in sums.items()
        if by_chip
    }
    if not metrics:
        return None
    rows = [
        [_COVERS[cover], name, *own[key].values()]
        for cover, own in metrics.items()
        for key, name in _METHODS.items()
    ]
    places = len({number for number, _ in targets})
    table = Table(
        f"Clouds pasted on {len(targets)} clear dates of {places} held-out places{label}",
        ["pasted", "method", "MSE", "mean absolute error", "SSIM"],
        rows,
    )
    pictures = [_draw(examples, bands, settings, folder)] if settings.pictures else []
    return Section({"dates": len(targets), **metrics}, _verdict(metrics), [table], pictures)


def _targets(chips: Chips, blue: int, most: int) -> list[tuple[int, int]]:
    """Choose the (chip, date) pairs to paste clouds on, evenly among all clear dates."""
    candidates = [
        (number, date)
        for number in evenly(len(chips), _MOST_CHIPS)
        for date in _clear_dates(chips[number], blue)
    ]
    return [candidates[index] for index in evenly(len(candidates), most)]


def _hazy(chip: Chip, blue: int) -> np.ndarray:
    """For each date, whether it has cloud or haze that its mask misses."""
    levels = np.ma.median(np.ma.array(chip.pixels[:, blue], float, mask=~chip.usable), (1, 2))
    return np.ma.filled(levels > np.ma.median(levels) + _HAZY, False)


def _clear_dates(chip: Chip, blue: int) -> list[int]:
    is_clear = (chip.usable.mean((1, 2)) >= _CLEAR) & ~_hazy(chip, blue)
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


def _fills(
    model: PrithviMAE, chip: Chip, date: int, cloud: np.ndarray, blue: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Paste the cloud on a date. Return each method's fill, and the pixels to score.

    Those are the pasted pixels that some other date shows.
    """
    usable = chip.usable.copy()
    usable[date] &= ~cloud
    pixels = (chip.pixels * usable[:, None]).astype(np.float32)
    days = elapsed_days(chip.time)

    # The model takes the date to fill first, and then the others from the nearest.
    order = np.lexsort((np.abs(days - days[date]), np.arange(len(days)) != date))
    order = order[: candidate_dates(model)]
    ordered = chip._replace(pixels=pixels[order], usable=usable[order], time=chip.time[order])
    predicted, _ = predicted_gaps(model, ordered)

    nearest, between = from_other_dates(pixels, usable, days, days[date])
    is_hazy = _hazy(chip._replace(usable=usable), blue)
    _, without_haze = from_other_dates(pixels, usable & ~is_hazy[:, None, None], days, days[date])
    without_haze = np.where(np.isnan(without_haze), between, without_haze)

    scored = cloud & chip.usable[date] & usable.any(0)
    guesses = (predicted, nearest, between, without_haze)
    return [np.where(scored, guess, chip.pixels[date]) for guess in guesses], scored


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


def _metrics(sums: np.ndarray) -> dict[str, Any]:
    """Turn (places, methods, the four numbers of `_errors`) into means. Method 0 is the model."""
    counts = sums[:, 0, -1]
    means = sums.sum(0)[:, :-1] / counts.sum()
    metrics: dict[str, Any] = {}
    for key, (mse, absolute, similarity) in zip(_METHODS, means.tolist(), strict=True):
        metrics[key] = {"mse": mse, "mean_absolute_error": absolute, "ssim": similarity}
    best = 1 + int(means[1:, 0].argmin())
    metrics["best_baseline"] = list(_METHODS)[best]
    return metrics | ratio_interval(sums[:, 0, 0] / counts, sums[:, best, 0] / counts, counts)


def _verdict(metrics: dict[str, dict[str, Any]]) -> str:
    cover, own = next(iter(metrics.items()))
    others = max(own[key]["ssim"] for key in _METHODS if key != "model")
    return (
        f"Under {_COVERS[cover]} its fill has {own['ratio_to_best_baseline']:.2f} times the error "
        f"of the best fill from other dates{interval_text(own['ratio_low'], own['ratio_high'])}, "
        f"and an SSIM of {own['model']['ssim']:.3f} against {others:.3f}."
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
    examples: list[_Example], bands: Bands, settings: EvaluateSettings, folder: Path
) -> Picture:
    columns = []
    for chip, date, cloud, fills in examples:
        images = np.stack([chip.pixels[date], *fills[:3]])
        truth, *filled = true_colour(
            images, images[:1], chip.usable[date][None], bands, settings.true_colour
        )
        title = f"{chip.site[-20:]}\n{date_text(*chip.time[date])}"
        columns.append((title, [truth, np.where(cloud[..., None], HIDDEN, truth), *filled]))
    rows = ["original", "with a cloud", *list(_METHODS.values())[:3]]
    save_sheet(rows, columns, folder / "clouds.png")
    return Picture("Clouds pasted on clear held-out dates, and each method's fill.", "clouds.png")
