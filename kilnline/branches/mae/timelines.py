"""Guesses for a pixel from its own other dates, which need no model."""

import numpy as np


def elapsed_days(time: np.ndarray) -> np.ndarray:
    """Turn (year, day of the year) pairs into days. If any is unknown, all are a day apart."""
    if np.isnan(time).any():
        return np.arange(len(time), dtype=float)
    new_years = (time[:, 0].astype(int) - 1970).astype("datetime64[Y]").astype("datetime64[D]")
    return new_years.astype(float) + time[:, 1]


def from_other_dates(
    pixels: np.ndarray, usable: np.ndarray, days: np.ndarray, day: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel on its nearest clear date, and interpolated between the two around `day`.

    `pixels` is (dates, bands, height, width). Without a clear date on both sides the second is the
    first, and without any, both are NaN.
    """
    before, since = _nearest_clear(pixels, usable, day - days)
    after, until = _nearest_clear(pixels, usable, days - day)
    nearest = np.where(usable.any(0), np.where(since <= until, before, after), np.nan)
    is_between = np.isfinite(since + until) & (since > 0)
    share = np.divide(since, since + until, out=np.zeros_like(since), where=is_between)
    between = before + (after - before) * share.astype(np.float32)
    return nearest, np.where(is_between, between, nearest)


def _nearest_clear(
    pixels: np.ndarray, usable: np.ndarray, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's values on its nearest clear date, and that date's distance.

    Dates at a negative distance are passed over. Where none is left, the distance is infinite.
    """
    distances = distances[:, None, None]
    by_pixel = np.where(usable & (distances >= 0), distances, np.inf)
    values = np.take_along_axis(pixels, by_pixel.argmin(0)[None, None], 0)[0]
    return values.astype(np.float32), by_pixel.min(0)
