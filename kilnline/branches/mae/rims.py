"""The rim of cloud and shadow that a mask misses.

Real masks stop where a cloud is still bright, and by no fixed distance. A fill is matched to the
pixels around it, so such a rim would turn it white. Each gap therefore grows over the adjoining
pixels that are hazier or darker than on the dates before and after. No model is involved.

Haze is read from a pixel's darkest band (He et al., 2009). That needs no order of the bands, and
snow hardly moves it, since snow is dark in the short-wave infrared.
"""

import numpy as np
from scipy.ndimage import binary_dilation

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.timelines import elapsed_days

# The first two were chosen on training chips, with exact and tight masks pasted on them.
_HAZE = 0.1  # the darkest band's rise, as a share of the brightest band's mean in training
_SHADE = 0.4  # the brightest band's fall, likewise
_THICK = 0.3  # the rise of the mean of all bands, likewise
_GROWTH = 30  # pixels
_FRINGE = 2  # pixels beyond what is found, where a cloud is too faint to tell from the ground
REACH = _GROWTH + _FRINGE
_AROUND = np.ones((3, 3), bool)


def without_missed_clouds(chip: Chip, bands: Bands, target: int) -> Chip:
    """Return a standardised chip whose gaps include their rims, ready to fill the `target` date.

    The other dates are only copied from. So they also lose thick cloud that touches no gap.
    """
    pixels = bands.restore(chip.pixels) / np.abs(bands.training_mean).max()
    haze = pixels.min(1)
    shade = -pixels.max(1)
    brightness = pixels.mean(1)
    days = elapsed_days(chip.time)
    usable = chip.usable.copy()
    for date, clear in enumerate(chip.usable):
        if date != target:
            usable[date] &= _excess(brightness, chip.usable, days, date, unseen=np.inf) <= _THICK
        if clear.any() and not clear.all():
            is_hazy = _stands_out(haze, chip.usable, days, date, _HAZE)
            is_shaded = _stands_out(shade, chip.usable, days, date, _SHADE)
            grown = binary_dilation(~clear, _AROUND, _GROWTH, mask=is_hazy | is_shaded)
            usable[date] &= ~binary_dilation(grown & clear, _AROUND, _FRINGE)
    return chip._replace(pixels=chip.pixels * usable[:, None], usable=usable)


def _stands_out(
    values: np.ndarray, usable: np.ndarray, days: np.ndarray, date: int, margin: float
) -> np.ndarray:
    """Where a side in time shows nothing, the rest of the date's own image stands in for it."""
    # A lone image has no other check, so there the bar is higher.
    own = np.quantile(values[date][usable[date]], 0.5 if len(days) > 1 else 0.9)
    return _excess(values, usable, days, date, unseen=own) > margin


def _excess(
    values: np.ndarray, usable: np.ndarray, days: np.ndarray, date: int, unseen: float
) -> np.ndarray:
    """Return by how much one date of `values` (dates, height, width) exceeds both sides in time.

    A lasting change, such as a harvest, exceeds only one side. A side's level is the lower of its
    two nearest clear dates, since one of them may hold a missed cloud too, or else `unseen`.
    """
    nearest_first = np.argsort(np.abs(days - days[date]), kind="stable")
    others = nearest_first[nearest_first != date]
    is_earlier = days[others] < days[date]
    levels = []
    for side in (others[is_earlier], others[~is_earlier]):
        is_near = usable[side] & (usable[side].cumsum(0, np.int32) <= 2)
        level = values[side].min(0, where=is_near, initial=np.inf)
        levels.append(np.where(is_near.any(0), level, unseen))
    return values[date] - np.maximum(*levels)
