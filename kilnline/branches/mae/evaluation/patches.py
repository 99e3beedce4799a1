"""Hidden patches: the model's and the baselines' errors on held-out chips, under fixed masks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.evaluation.pictures import (
    HIDDEN,
    UNUSABLE,
    date_text,
    save_sheet,
    true_colour,
)
from kilnline.branches.mae.masking import fixed_batch, predict, windows_at_once
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.refined import RefinedMAE
from kilnline.branches.mae.windows import Windows
from kilnline.engine.objective import Batch

MODEL, WITHOUT_COORDINATES = "model", "model without time and location"
UNREFINED = "model without its refiner"
SQUARED, RAW_SQUARED, ANGLE = range(3)


def chip_errors(
    model: PrithviMAE, windows: Windows, bands: Bands, masks: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """By method, (chips, 3) sums over the scored pixels; and each chip's number of such pixels."""
    chips, size = len(windows.chips), windows_at_once(model)
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((chips, 3)))
    counts = np.zeros(chips)
    for draw in range(masks):
        for start in range(0, len(windows), size):
            numbers = range(start, min(start + size, len(windows)))
            owners = np.searchsorted(windows.starts, numbers, "right") - 1
            batch = fixed_batch(model, windows, numbers, draw)
            guessed, hidden = guesses(model, batch, bands)
            scored = hidden & batch["usable"]
            np.add.at(counts, owners, scored.sum((1, 2, 3)).numpy())
            for method, guess in guessed.items():
                errors = pixel_errors(guess, batch["pixels"], bands) * scored[..., None]
                np.add.at(sums[method], owners, errors.sum((1, 2, 3)).numpy())
    return dict(sums), counts


def guesses(model: PrithviMAE, batch: Batch, bands: Bands) -> tuple[dict[str, Tensor], Tensor]:
    """Every method's standardised pixels, and which pixels were hidden."""
    predicted, hidden = predict(model, batch)
    unplaced = {name: value for name, value in batch.items() if name not in ("time", "location")}
    band_mean = (torch.tensor(bands.training_mean) - torch.tensor(bands.mean)) / torch.tensor(
        bands.std
    )
    return {
        MODEL: predicted,
        WITHOUT_COORDINATES: predict(model, unplaced)[0],
        **({UNREFINED: predict(model, batch, False)[0]} if isinstance(model, RefinedMAE) else {}),
        **baselines(batch["pixels"], batch["usable"] & ~hidden, band_mean),
    }, hidden


def pixel_errors(guess: Tensor, truth: Tensor, bands: Bands) -> Tensor:
    """Squared error in standard and in raw units, and the angle between spectra in degrees."""
    mean, std = (torch.tensor(one, dtype=torch.float64) for one in (bands.mean, bands.std))
    guess, truth = (pixels.movedim(1, -1).double() for pixels in (guess, truth))
    cosine = torch.cosine_similarity(guess * std + mean, truth * std + mean, dim=-1)
    squares = (guess - truth).square()
    angle = cosine.clamp(-1, 1).acos().rad2deg()
    return torch.stack([squares.mean(-1), (squares * std**2).mean(-1), angle], -1)


_DISTANCE_POWER = 6  # the best of 2, 3, 4 and 6 on training chips
_LEAST_WEIGHT = 1e-11  # below this, rounding in the Fourier transform would show


def baselines(pixels: Tensor, known: Tensor, band_mean: Tensor) -> dict[str, Tensor]:
    """Guesses for hidden pixels that need no model.

    `pixels` is (batch, bands, frames, height, width). `known` is (batch, frames, height, width) and
    marks what the model was shown; nothing else of `pixels` is read. Where a guess has nothing to
    go on, it takes the other's, and only then the band mean.
    """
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


def draw_place(
    model: PrithviMAE,
    windows: Windows,
    chip: int,
    bands: Bands,
    *,
    baseline: str,
    colours: Sequence[int],
    file: Path,
) -> None:
    """The windows of the chip's middle period side by side, under the masks that were scored."""
    periods, rows, columns = map(int, windows.grids[chip])
    first = int(windows.starts[chip]) + periods // 2 * rows * columns
    batch = fixed_batch(model, windows, range(first, first + rows * columns))
    guessed, hidden = guesses(model, batch, bands)
    _, height, width = windows.chips.shapes[chip]

    def joined(parts: Tensor) -> np.ndarray:
        """(windows, ..., size, size) to (..., height, width)."""
        strips = [torch.cat(tuple(strip), -1) for strip in parts.split(columns)]
        return torch.cat(strips, -2)[..., :height, :width].numpy()

    usable, covered = joined(batch["usable"]), joined(hidden)[..., None]
    methods = (batch["pixels"], guessed[MODEL], guessed[baseline])
    images = np.stack([joined(one).swapaxes(0, 1) for one in methods])
    truth, *filled = true_colour(images, images[0], usable, bands, colours)
    original = np.where(usable[..., None], truth, UNUSABLE)
    panels = np.stack(
        [original, *(np.where(covered, one, original) for one in (HIDDEN, *filled))], 1
    )
    dates = [
        date_text(*pair) for pair in batch["time"][0, : len(windows.chips[chip].time)].tolist()
    ]
    labels = ["original", "masked", "reconstructed", baseline]
    save_sheet(labels, [*zip(dates, panels, strict=False)], file)
