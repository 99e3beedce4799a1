"""Guesses for hidden pixels that need no model.

`pixels` is (batch, bands, frames, height, width). `known` is (batch, frames, height, width) and
marks what the model was shown. Nothing else of `pixels` is read.
"""

import torch
from torch import Tensor

_DISTANCE_POWER = 6  # the best of 2, 3, 4 and 6 on training chips
_LEAST_WEIGHT = 1e-11  # below this, rounding in the Fourier transform would show


def baselines(pixels: Tensor, known: Tensor, band_mean: Tensor) -> dict[str, Tensor]:
    """Where a guess has nothing to go on, it takes the other's, and only then the band mean."""
    weights = known[:, None].double()
    values = pixels * weights
    mean = band_mean[:, None, None, None].expand_as(pixels)
    spread, reach = _spread(values), _spread(weights)
    over_dates = values.sum(2, keepdim=True), weights.sum(2, keepdim=True)
    nearby = _ratio(spread.sum(2, keepdim=True), reach.sum(2, keepdim=True), mean)
    spatial = _ratio(spread, reach, _ratio(*over_dates, nearby))
    return {
        "band mean": mean,
        "visible dates' mean": _ratio(*over_dates, spatial).float(),
        "spatial interpolation": spatial.float(),
    }


def _ratio(total: Tensor, weight: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(weight > _LEAST_WEIGHT, total / weight, otherwise)


def _spread(values: Tensor) -> Tensor:
    """Each pixel's sum over its frame, weighted by inverse distance."""
    height, width = values.shape[-2:]
    size = (2 * height, 2 * width)  # padded, so that nothing wraps around
    rows, columns = (torch.fft.fftfreq(side, 1 / side, dtype=values.dtype) for side in size)
    kernel = torch.hypot(rows[:, None], columns).clamp_min(1) ** -_DISTANCE_POWER
    spectrum = torch.fft.rfft2(values, size) * torch.fft.rfft2(kernel)
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]
