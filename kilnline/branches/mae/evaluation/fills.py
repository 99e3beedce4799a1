"""One cloud pasted on a clear date, and how each method fills it."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.filling import blended_gaps, candidate_dates, predicted_gaps
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.refiner import spread
from kilnline.branches.mae.rims import without_missed_clouds
from kilnline.branches.mae.timelines import elapsed_days, from_other_dates

BASELINES = {
    "nearest_date": "nearest clear date",
    "time_interpolation": "interpolation in time",
    "time_interpolation_without_haze": "the same, without hazy dates",
    "shifted_time_interpolation": "other dates, shifted to fit",
    "blending": "the refiner's blending",
}
_HAZY = 0.5  # band deviations by which a date's blue exceeds the chip's usual blue
_SHIFT_POWER = 1.0  # the best of 1, 2 and 3 on training chips
# Beside real Sentinel-2 masks, blue is raised by about 0.14 in reflectance at the first pixel.
_WHITE = 2.0  # a cloud's brightness, in means of the brightest band
_RIM_OPACITY = 0.25
_LEAST_OPACITY = 0.01


class Cloud(NamedTuple):
    mask: np.ndarray  # (height, width): what the methods are told
    opacity: np.ndarray  # from 0 to 1: what really hides the ground


class Fills(NamedTuple):
    cloudy: np.ndarray  # the date with its cloud: (bands, height, width)
    gap: np.ndarray  # the mask, and the rim that was found around it
    scored: np.ndarray
    images: dict[str, np.ndarray]  # by method


def exact_cloud(mask: np.ndarray) -> Cloud:
    return Cloud(mask, mask.astype(np.float32))


def spilling_cloud(mask: np.ndarray, fade: float) -> Cloud:
    """Make a cloud that is wider than its mask. Its rim thins by a factor e every `fade` pixels."""
    distance = distance_transform_edt(~mask)
    rim = _RIM_OPACITY * np.exp((1 - distance) / fade)
    rim[rim < _LEAST_OPACITY] = 0
    return Cloud(mask, np.where(mask, 1, rim).astype(np.float32))


def hazy_dates(chip: Chip, blue: int) -> np.ndarray:
    """For each date, whether it has cloud or haze that its mask misses."""
    levels = np.ma.median(np.ma.array(chip.pixels[:, blue], float, mask=~chip.usable), (1, 2))
    return np.ma.filled(levels > np.ma.median(levels) + _HAZY, False)


def fill_cloud(
    models: dict[str, PrithviMAE], chip: Chip, date: int, cloud: Cloud, bands: Bands, blue: int
) -> Fills:
    """Paste the cloud on a date, and fill it by each model and baseline.

    Finding the rim is no model's merit, so every method gets the same gap. Clear ground that is
    taken for a rim is scored too, and so is a rim that is missed.
    """
    masked = _pasted(chip, date, cloud, bands)
    rimless = without_missed_clouds(masked, bands, date)
    model = models["model"]
    context = _nearest_first(rimless, date, candidate_dates(model))
    guesses = {key: predicted_gaps(variant, context)[0] for key, variant in models.items()}
    blended, _ = blended_gaps(model.config, context)
    for key, guess in _from_other_dates(rimless, date, blue).items():
        guesses[key] = np.where(np.isnan(guess), blended, guess)
    guesses["blending"] = blended

    gap = ~rimless.usable[date]
    cloudy = _clouded(chip.pixels[date], cloud, bands)
    images = {key: np.where(gap, guess, cloudy) for key, guess in guesses.items()}
    # For comparison the model also fills the mask alone, as with `--widen 0`.
    as_masked, _ = predicted_gaps(model, _nearest_first(masked, date, candidate_dates(model)))
    images["as_masked"] = np.where(masked.usable[date], cloudy, as_masked)

    is_shown_elsewhere = np.delete(chip.usable, date, 0).any(0)
    scored = (gap | (cloud.opacity > 0)) & chip.usable[date] & is_shown_elsewhere
    images = {key: np.where(scored, image, chip.pixels[date]) for key, image in images.items()}
    return Fills(cloudy, gap, scored, images)


def _clouded(image: np.ndarray, cloud: Cloud, bands: Bands) -> np.ndarray:
    white = np.full(image.shape, _WHITE * np.abs(bands.training_mean).max())
    standardised = bands.standardise(white, np.ones_like(cloud.mask))
    return (1 - cloud.opacity) * image + cloud.opacity * standardised


def _pasted(chip: Chip, date: int, cloud: Cloud, bands: Bands) -> Chip:
    usable = chip.usable.copy()
    usable[date] &= ~cloud.mask
    pixels = chip.pixels.astype(np.float32)
    pixels[date] = _clouded(pixels[date], cloud, bands)
    return chip._replace(pixels=pixels * usable[:, None], usable=usable)


def _nearest_first(chip: Chip, date: int, most: int) -> Chip:
    """Order the dates as a model takes them: the one to fill, and the others from the nearest."""
    days = elapsed_days(chip.time)
    order = np.lexsort((np.abs(days - days[date]), np.arange(len(days)) != date))[:most]
    return chip._replace(
        pixels=chip.pixels[order], usable=chip.usable[order], time=chip.time[order]
    )


def _from_other_dates(chip: Chip, date: int, blue: int) -> dict[str, np.ndarray]:
    """Return the baselines that copy other dates. They are NaN where none shows the ground."""
    days = elapsed_days(chip.time)
    others = chip.usable.copy()
    others[date] = False
    nearest, between = from_other_dates(chip.pixels, others, days, days[date])
    others[hazy_dates(chip, blue)] = False
    _, without_haze = from_other_dates(chip.pixels, others, days, days[date])
    without_haze = np.where(np.isnan(without_haze), between, without_haze)

    # A refiner is built to shift other dates to the clear pixels nearby, so a baseline does too.
    misfit = torch.from_numpy(chip.pixels[date] - without_haze)
    known = torch.from_numpy(chip.usable[date]) & misfit[:1].isfinite()
    shift, _ = spread(misfit.nan_to_num(), known.float(), _SHIFT_POWER)
    return {
        "nearest_date": nearest,
        "time_interpolation": between,
        "time_interpolation_without_haze": without_haze,
        "shifted_time_interpolation": without_haze + shift.numpy(),
    }
