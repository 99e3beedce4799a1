"""Values that stand for missing pixels in files that do not say so."""

from pathlib import Path

import numpy as np

from kilnline.core.errors import KilnlineError

_FILLS = (-9999, -28672, -32767, -32768, -99999, -(2**31))  # that no instrument measures
_HUGE = 1e19  # netCDF's 9.97e36, 1e20, and the ends of float32 and float64
_LIKELY_FILLS = (0, 32767, 65535)  # these may also be a black or a saturated pixel
_LIKELY_SHARE, _LIKELY_BANDS = 0.01, 3


def refuse_undeclared_fill(
    pixels: np.ndarray, usable: np.ndarray, is_declared: bool, place: Path | str, key: str
) -> None:
    """For (..., bands, height, width). `is_declared`: a file or a setting gives some nodata."""
    values = np.moveaxis(pixels, -3, 0)[:, usable]
    found = values[np.isin(values, _FILLS) | (np.abs(values) > np.float64(_HUGE))]
    if not found.size and not is_declared and len(values) >= _LIKELY_BANDS:
        flat = values[0, (values == values[0]).all(0)]
        flat = flat[np.isin(flat, _LIKELY_FILLS)]
        found = flat if flat.size > _LIKELY_SHARE * usable.size else found
    if found.size:
        value = str(found[0]).removesuffix(".0")
        setting = f"{key}={value}" if key.startswith("--") else f"{key}: {value}"
        doubt = " If it is a real value, give one that never occurs." * (found[0] in _LIKELY_FILLS)
        raise KilnlineError(
            f"{place} holds {value}, a usual mark of missing pixels, but does not declare it as "
            f"nodata. Set {setting}, or declare it in the file.{doubt}"
        )
