"""Cloud filling as `reconstruct` does it: real masks are pasted on clear held-out dates."""

from collections import defaultdict
from pathlib import Path
from typing import Any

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
_CLEAR, _LEAST_CLOUD = 0.99, 0.1  # shares of a chip
_HAZY = 0.5  # band deviations by which a date's blue exceeds the chip's usual blue
_MOST_MASKS, _MOST_CHIPS, _DRAWN = 256, 2048, 6


def score_clouds(
    model: PrithviMAE,
    tokens: Path,
    bands: Bands,
    settings: EvaluateSettings,
    folder: Path,
    label: str,
) -> Section | None:
    """None if no held-out chip has a clear date beside another date."""
    chips, blue = Chips(tokens, "val"), settings.true_colour[2] - 1
    targets = [
        (number, date)
        for number in evenly(len(chips), _MOST_CHIPS)
        for date in _clear_dates(chips[number], blue)
    ]
    targets = [targets[at] for at in evenly(len(targets), settings.cloud_dates)]
    if not targets or model.config.norm_pix_loss:
        return None
    masks, rng = _cloud_masks([chips, Chips(tokens, "train")]), np.random.default_rng(0)
    sums: dict[str, dict[int, Any]] = {cover: defaultdict(float) for cover in _COVERS}
    drawn, examples = _examples(chips, targets), []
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
                errors = [_errors(one, truth, scored, bands, settings.peak) for one in fills]
                sums[cover][number] += np.array(errors)
        if (number, date) in drawn:
            examples.append((chip, date, cloud, fills))
    by_cover = {cover: np.array([*own.values()]) for cover, own in sums.items() if own}
    if not by_cover:
        return None
    metrics = {cover: _metrics(own) for cover, own in by_cover.items()}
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


def _hazy(chip: Chip, blue: int) -> np.ndarray:
    """The dates with cloud or haze that their masks miss."""
    levels = np.ma.median(np.ma.array(chip.pixels[:, blue], float, mask=~chip.usable), (1, 2))
    return np.ma.filled(levels > np.ma.median(levels) + _HAZY, False)


def _clear_dates(chip: Chip, blue: int) -> list[int]:
    is_clear = (chip.usable.mean((1, 2)) >= _CLEAR) & ~_hazy(chip, blue)
    return np.flatnonzero(is_clear).tolist() if len(chip.time) > 1 else []


def _cloud_masks(splits: list[Chips]) -> list[np.ndarray]:
    """Those of partly cloudy dates, mirrored out to a whole chip where theirs is smaller."""
    masks, size = [], splits[0].geometry.chip_size
    for chips in splits:
        for number in evenly(len(chips), _MOST_CHIPS):
            clouds = ~chips[number].usable
            edge = [(0, size - side) for side in clouds.shape[1:]]
            masks += [
                np.pad(one, edge, "symmetric") for one in clouds if _LEAST_CLOUD <= one.mean() < 1
            ]
            if len(masks) >= _MOST_MASKS:
                return masks
    return masks


def _fills(
    model: PrithviMAE, chip: Chip, date: int, cloud: np.ndarray, blue: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each method's image, and the pasted pixels that some other date shows."""
    usable, days = chip.usable.copy(), elapsed_days(chip.time)
    usable[date] &= ~cloud
    pixels = (chip.pixels * usable[:, None]).astype(np.float32)
    order = np.lexsort((np.abs(days - days[date]), np.arange(len(days)) != date))
    order = order[: candidate_dates(model)]
    ordered = chip._replace(pixels=pixels[order], usable=usable[order], time=chip.time[order])
    nearest, between = from_other_dates(pixels, usable, days, days[date])
    unhazy = usable & ~_hazy(chip._replace(usable=usable), blue)[:, None, None]
    screened = from_other_dates(pixels, unhazy, days, days[date])[1]
    screened = np.where(np.isnan(screened), between, screened)
    scored = cloud & chip.usable[date] & usable.any(0)
    guesses = (predicted_gaps(model, ordered)[0], nearest, between, screened)
    return [np.where(scored, one, chip.pixels[date]) for one in guesses], scored


def _errors(
    fill: np.ndarray, truth: np.ndarray, scored: np.ndarray, bands: Bands, peak: float
) -> list[float]:
    """Sums over the scored pixels, and their number."""
    raw_fill, raw_truth = bands.restore(fill), bands.restore(truth)
    maps = (np.square(fill - truth), np.abs(raw_fill - raw_truth), ssim(raw_fill, raw_truth, peak))
    return [*(float(one.mean(0)[scored].sum()) for one in maps), scored.sum()]


def ssim(first: np.ndarray, second: np.ndarray, peak: float) -> np.ndarray:
    """Structural similarity at each pixel, with the constants of Wang et al., 2004.

    Their 11-pixel Gaussian window is cut off at the image's edges.
    """

    def weights(side: int) -> np.ndarray:
        apart = np.abs(np.arange(side)[:, None] - np.arange(side))
        bell = np.exp(-0.5 * (apart / 1.5) ** 2) * (apart <= 5)
        return bell / bell.sum(1, keepdims=True)

    down, across = map(weights, first.shape[-2:])
    products = np.stack([first, second, first**2 + second**2, first * second])
    a, b, squares, both = down @ products @ across.T
    low, high = (0.01 * peak) ** 2, (0.03 * peak) ** 2
    brightness = (2 * a * b + low) / (a**2 + b**2 + low)
    return brightness * (2 * (both - a * b) + high) / (squares - a**2 - b**2 + high)


def _metrics(sums: np.ndarray) -> dict[str, Any]:
    """From (places, methods, the sums of `_errors`)."""
    means = sums.sum(0)[:, :-1] / sums[:, 0, -1].sum()
    best, counts = 1 + int(means[1:, 0].argmin()), sums[:, 0, -1]
    names = ("mse", "mean_absolute_error", "ssim")
    return {
        **{
            key: dict(zip(names, row, strict=True))
            for key, row in zip(_METHODS, means.tolist(), strict=True)
        },
        "best_baseline": [*_METHODS][best],
        **ratio_interval(sums[:, 0, 0] / counts, sums[:, best, 0] / counts, counts),
    }


def _verdict(metrics: dict[str, dict[str, Any]]) -> str:
    cover, own = next(iter(metrics.items()))
    others = max(own[key]["ssim"] for key in _METHODS if key != "model")
    return (
        f"Under {_COVERS[cover]} its fill has {own['ratio_to_best_baseline']:.2f} times the error "
        f"of the best fill from other dates{interval_text(own['ratio_low'], own['ratio_high'])}, "
        f"and an SSIM of {own['model']['ssim']:.3f} against {others:.3f}."
    )


def _examples(chips: Chips, targets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Evenly spread over each of the first sites, whatever their scores."""
    by_site = defaultdict(list)
    for target in targets:
        by_site[chips[target[0]].site].append(target)
    each = -(-_DRAWN // len(by_site))
    picked = [
        (turn, own[at])
        for own in by_site.values()
        for turn, at in enumerate(evenly(len(own), each))
    ]
    return [target for _, target in sorted(picked)[:_DRAWN]]


def _draw(examples: list[tuple], bands: Bands, settings: EvaluateSettings, folder: Path) -> Picture:
    columns = []
    for chip, date, cloud, fills in examples:
        images = np.stack([chip.pixels[date], *fills[:3]])
        truth, *filled = true_colour(
            images, images[:1], chip.usable[date][None], bands, settings.true_colour
        )
        title = f"{chip.site[-20:]}\n{date_text(*chip.time[date])}"
        columns.append((title, [truth, np.where(cloud[..., None], HIDDEN, truth), *filled]))
    rows = ["original", "with a cloud", *[*_METHODS.values()][:3]]
    save_sheet(rows, columns, folder / "clouds.png")
    return Picture("Clouds pasted on clear held-out dates, and each method's fill.", "clouds.png")
