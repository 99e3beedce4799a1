"""An interval for a share, such as an accuracy."""

import numpy as np

_Z = 1.96  # standard deviations that hold 95% of a normal distribution


def wilson(values: np.ndarray) -> tuple[float, float]:
    """Return Wilson's (1927) 95% interval for the share of ones among zeros and ones.

    A bootstrap would claim certainty when all the values agree.
    """
    count = len(values)
    share = float(values.mean())
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * float(np.sqrt(share * (1 - share) * count + _Z**2 / 4)) / (count + _Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)
