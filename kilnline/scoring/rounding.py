"""How many decimals of a score its interval supports."""

import math

_FIGURES_WITHOUT_INTERVAL = 3
_MOST_DECIMALS = 4
_TWO_FIGURES_BELOW = 3.55  # so a margin of 0.34 keeps two significant figures, and 0.36 keeps one


def decimals_for(value: float, low: float | None = None, high: float | None = None) -> int:
    """Return the decimals to write a score with, given its 95% interval if it has one.

    So 2.4224, between 2.246 and 2.543, is written as 2.42: further digits would be noise.
    """
    if low is not None and high is not None and low < high and not math.isclose(low, high):
        margin = (high - low) / 2
        decimals = -_first_digit(margin / _TWO_FIGURES_BELOW)
    else:
        decimals = _FIGURES_WITHOUT_INTERVAL - 1 - _first_digit(value)
    return min(max(decimals, 0), _MOST_DECIMALS)


def _first_digit(value: float) -> int:
    """Return the power of ten of a number's first digit."""
    return math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
