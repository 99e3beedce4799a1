"""Telling from their values whether images are in a model's units."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import Chips
from kilnline.core.errors import KilnlineError

PRITHVI_BANDS = ("blue", "green", "red", "nir_narrow", "swir1", "swir2")
UNITS_PER_REFLECTANCE = 10_000  # as Prithvi and HLS have it
LARGEST_FACTOR = 60  # snow and dark water lie closer than this, and usual units farther apart
_MOST_DEVIATIONS = 5  # between an image's medians and the model's means
_CHIPS_CHECKED = 100
_LEAST_RELATIVE_SPREAD = 0.2  # a model of very uniform ground still takes other ground


class Summary(NamedTuple):
    name: str
    level: float  # the size of its larger values
    medians: np.ndarray  # by band


def summary(name: str, pixels: np.ndarray, usable: np.ndarray) -> Summary | None:
    """Summarise the usable pixels of (..., bands, height, width), or return None if none is."""
    values = np.moveaxis(pixels, -3, 0)[:, usable].astype(float)
    if not values.size:
        return None
    return Summary(name, float(np.percentile(np.abs(values), 95)), np.median(values, 1))


def chip_summaries(chips: Chips) -> list[Summary | None]:
    """Summarise about a hundred chips, spread over the split."""
    step = math.ceil(len(chips) / _CHIPS_CHECKED)
    some = (chips[number] for number in range(0, len(chips), step))
    return [summary(f"a chip of {chip.site}", chip.pixels, chip.usable) for chip in some]


def require_model_units(
    summaries: Sequence[Summary | None],
    mean: Sequence[float],
    std: Sequence[float],
    fix: str = "",
    each: bool = True,
) -> None:
    """Refuse images that seem to be in other units than a model's band statistics.

    One image may be hazy or snowy, so it takes most of them to be far from the model's bands. With
    `each`, a single one whose values are of quite another size is refused too.
    """
    images = [image for image in summaries if image]
    centre = np.array(mean)
    spread = np.maximum(std, _LEAST_RELATIVE_SPREAD * np.abs(centre))
    level = float((np.abs(centre) + spread).max())
    other_size = []
    far = []
    for image in images:
        if not 1 / LARGEST_FACTOR < image.level / level < LARGEST_FACTOR:
            other_size.append(image)
        if np.abs((image.medians - centre) / spread).mean() > _MOST_DEVIATIONS:
            far.append(image)
    most_differ = 2 * max(len(other_size), len(far)) > len(images)
    if most_differ or (each and other_size):
        example = (other_size or far)[0]
        raise KilnlineError(
            f"{example.name} seems to be in other units than the model: its bands lie near "
            f"{_numbers(example.medians)}, and the model's near {_numbers(centre)}. Convert it to "
            "the model's units, or tag it with the scale and offset that give reflectance. "
            f"{fix}".strip()
        )


def _numbers(values: np.ndarray) -> str:
    return ", ".join(f"{value:.4g}" for value in values)
