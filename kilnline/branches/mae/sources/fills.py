"""Values that stand for missing pixels in files that do not say so."""

from pathlib import Path

import numpy as np

from kilnline.core.errors import KilnlineError

_FILLS = (-9999, -28672, -32767, -32768, -99999, -(2**31))  # that no instrument measures
_HUGE = 1e19  # netCDF's 9.97e36, 1e20, and the ends of float32 and float64
_LIKELY_FILLS = (0, 32767, 65535)  # these may also be a black or a saturated pixel
_LIKELY_SHARE = 0.01  # so they count only in more than this share of the pixels,
_LIKELY_BANDS = 3  # and in all of at least this many bands at once


def refuse_undeclared_fill(
    pixels: np.ndarray, usable: np.ndarray, is_declared: bool, place: Path | str, key: str
) -> None:
    """Refuse pixels (..., bands, height, width) that hold a usual fill value among the usable.

    `is_declared` says whether the file or a setting gives some nodata, and `key` is that setting.
    """
    values = np.moveaxis(pixels, -3, 0)[:, usable]  # (bands, pixels)
    fills = values[np.isin(values, _FILLS) | (np.abs(values) > np.float64(_HUGE))]
    if not fills.size and not is_declared and len(values) >= _LIKELY_BANDS:
        same_in_all_bands = values[0, (values == values[0]).all(0)]
        likely = same_in_all_bands[np.isin(same_in_all_bands, _LIKELY_FILLS)]
        if likely.size > _LIKELY_SHARE * usable.size:
            fills = likely
    if not fills.size:
        return
    value = str(fills[0]).removesuffix(".0")
    setting = f"{key}={value}" if key.startswith("--") else f"{key}: {value}"
    message = (
        f"{place} holds {value}, a usual mark of missing pixels, but does not declare it as "
        f"nodata. Set {setting}, or declare it in the file."
    )
    if fills[0] in _LIKELY_FILLS:
        message += " If it is a real value, give one that never occurs."
    raise KilnlineError(message)
