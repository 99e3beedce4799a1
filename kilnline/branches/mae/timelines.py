"""Guesses for a pixel from its own other dates, which need no model."""

import numpy as np


def elapsed_days(time: np.ndarray) -> np.ndarray:
    """From (year, day of the year) pairs in order. If any is unknown, they are a day apart."""
    if np.isnan(time).any():
        return np.arange(len(time), dtype=float)
    new_years = (time[:, 0].astype(int) - 1970).astype("datetime64[Y]").astype("datetime64[D]")
    return new_years.astype(float) + time[:, 1]


def from_other_dates(
    pixels: np.ndarray, usable: np.ndarray, days: np.ndarray, day: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel on its nearest clear date, and interpolated between the two around `day`.

    `pixels` is (dates, bands, height, width). Without a clear date on both sides the second is the
    first, and without any, both are NaN.
    """
    values, gaps = [], []
    for ahead in (day - days, days - day):
        distance = np.where(usable & (ahead >= 0)[:, None, None], ahead[:, None, None], np.inf)
        values.append(np.take_along_axis(pixels, distance.argmin(0)[None, None], 0)[0])
        gaps.append(distance.min(0))
    (before, after), (since, until) = np.array(values, np.float32), gaps
    nearest = np.where(usable.any(0), np.where(since <= until, before, after), np.nan)
    is_between = np.isfinite(since + until) & (since > 0)
    share = np.divide(since, since + until, out=np.zeros_like(since), where=is_between)
    between = before + (after - before) * share.astype(np.float32)
    return nearest, np.where(is_between, between, nearest)
