"""Telling from their values whether images are in a model's units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kilnline.branches.mae.data.chips import Chips
from kilnline.core.errors import KilnlineError

PRITHVI_BANDS = ("blue", "green", "red", "nir_narrow", "swir1", "swir2")
UNITS_PER_REFLECTANCE = 10_000  # as Prithvi and HLS have it
LARGEST_FACTOR = 60  # snow and dark water lie closer than this, and usual units farther apart
_MOST_DEVIATIONS, _CHIPS_CHECKED = 5, 100
_LEAST_RELATIVE_SPREAD = 0.2  # a model of very uniform ground still takes other ground


class Summary(NamedTuple):
    name: str
    level: float  # the size of its larger values
    medians: np.ndarray  # by band


def summary(name: str, pixels: np.ndarray, usable: np.ndarray) -> Summary | None:
    """Of (..., bands, height, width). None where nothing is usable."""
    values = np.moveaxis(pixels, -3, 0)[:, usable].astype(float)
    if not values.size:
        return None
    return Summary(name, float(np.percentile(np.abs(values), 95)), np.median(values, 1))


def chip_summaries(chips: Chips) -> list[Summary | None]:
    some = (chips[at] for at in range(0, len(chips), -(-len(chips) // _CHIPS_CHECKED)))
    return [summary(f"a chip of {chip.site}", chip.pixels, chip.usable) for chip in some]


def require_model_units(
    summaries: Sequence[Summary | None],
    mean: Sequence[float],
    std: Sequence[float],
    fix: str = "",
    each: bool = True,
) -> None:
    """One image may be hazy or snowy, so it takes most of them to be far from the model's bands.

    With `each`, a single one whose values are of quite another size is refused too.
    """
    found, centre = [one for one in summaries if one], np.array(mean)
    spread = np.maximum(std, _LEAST_RELATIVE_SPREAD * np.abs(centre))
    level = float((np.abs(centre) + spread).max())
    unlike = [one for one in found if not 1 / LARGEST_FACTOR < one.level / level < LARGEST_FACTOR]
    far = [
        one for one in found if np.abs((one.medians - centre) / spread).mean() > _MOST_DEVIATIONS
    ]
    if (each and unlike) or 2 * max(len(unlike), len(far)) > len(found):
        name, _, medians = (unlike or far)[0]
        ours, theirs = (", ".join(f"{value:.4g}" for value in row) for row in (centre, medians))
        raise KilnlineError(
            f"{name} seems to be in other units than the model: its bands lie near {theirs}, and "
            f"the model's near {ours}. Convert it to the model's units, or tag it with the scale "
            f"and offset that give reflectance. {fix}".strip()
        )
