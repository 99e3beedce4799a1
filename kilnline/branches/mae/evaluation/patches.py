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
from kilnline.branches.mae.refiner import blend
from kilnline.branches.mae.windows import Windows
from kilnline.engine.objective import Batch

BASELINES = {  # by key in metrics.json
    "band_mean": "band mean",
    "temporal_mean": "visible dates' mean",
    "spatial_interpolation": "spatial interpolation",
    "blending": "the refiner's blending",
}
SQUARED, RAW_SQUARED, ANGLE = range(3)  # the last axis of `pixel_errors`
_DISTANCE_POWER = 6  # the best of 2, 3, 4 and 6 on training chips
_LEAST_WEIGHT = 1e-11  # below this, rounding in the Fourier transform would show


def chip_errors(
    models: dict[str, PrithviMAE], windows: Windows, bands: Bands, masks: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Sum each method's errors over the scored pixels of each chip, under so many `masks`.

    Returns the sums (chips, 3) by method, and each chip's number of scored pixels.
    """
    model = models["model"]
    chips = len(windows.chips)
    size = windows_at_once(model)
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((chips, 3)))
    counts = np.zeros(chips)
    for draw in range(masks):
        for start in range(0, len(windows), size):
            numbers = range(start, min(start + size, len(windows)))
            owners = np.searchsorted(windows.starts, numbers, "right") - 1
            batch = fixed_batch(model, windows, numbers, draw)
            guessed, hidden = guesses(models, batch, bands)
            scored = hidden & batch["usable"]
            np.add.at(counts, owners, scored.sum((1, 2, 3)).numpy())
            for method, guess in guessed.items():
                errors = pixel_errors(guess, batch["pixels"], bands) * scored[..., None]
                np.add.at(sums[method], owners, errors.sum((1, 2, 3)).numpy())
    return dict(sums), counts


def guesses(
    models: dict[str, PrithviMAE], batch: Batch, bands: Bands
) -> tuple[dict[str, Tensor], Tensor]:
    """Return every method's standardised pixels by key, and which pixels were hidden."""
    guessed = {key: predict(model, batch)[0] for key, model in models.items()}
    unplaced = {name: value for name, value in batch.items() if name not in ("time", "location")}
    guessed["without_coordinates"], hidden = predict(models["model"], unplaced)
    # The training chips' mean is not 0 where the statistics come from params or a published model.
    shift = torch.tensor(bands.training_mean) - torch.tensor(bands.mean)
    band_mean = shift / torch.tensor(bands.std)
    known = batch["usable"] & ~hidden
    guessed |= baselines(batch["pixels"], known, band_mean)
    guessed["blending"] = blend(batch["pixels"], known, batch["time"])
    return guessed, hidden


def pixel_errors(guess: Tensor, truth: Tensor, bands: Bands) -> Tensor:
    """Return three errors of each pixel, as (batch, frames, height, width, 3).

    They are the squared error in standard and in raw units, and the spectral angle in degrees.
    """
    mean = torch.tensor(bands.mean, dtype=torch.float64)
    std = torch.tensor(bands.std, dtype=torch.float64)
    guess = guess.movedim(1, -1).double()
    truth = truth.movedim(1, -1).double()
    cosine = torch.cosine_similarity(guess * std + mean, truth * std + mean, dim=-1)
    squares = (guess - truth).square()
    angle = cosine.clamp(-1, 1).acos().rad2deg()
    return torch.stack([squares.mean(-1), (squares * std**2).mean(-1), angle], -1)


def baselines(pixels: Tensor, known: Tensor, band_mean: Tensor) -> dict[str, Tensor]:
    """Guess the hidden pixels in three ways that need no model.

    `pixels` is (batch, bands, frames, height, width). `known` is (batch, frames, height, width) and
    marks what the model was shown; nothing else of `pixels` is read. Where a guess has nothing to
    go on, it takes the other's, and only then the band mean.
    """
    weights = known[:, None].double()
    values = pixels * weights
    mean = band_mean[:, None, None, None].expand_as(pixels)
    spread = _spread(values)
    reach = _spread(weights)
    date_sums = values.sum(2, keepdim=True)
    date_counts = weights.sum(2, keepdim=True)
    nearby = _ratio(spread.sum(2, keepdim=True), reach.sum(2, keepdim=True), mean)
    spatial = _ratio(spread, reach, _ratio(date_sums, date_counts, nearby))
    return {
        "band_mean": mean,
        "temporal_mean": _ratio(date_sums, date_counts, spatial).float(),
        "spatial_interpolation": spatial.float(),
    }


def _ratio(total: Tensor, weight: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(weight > _LEAST_WEIGHT, total / weight, otherwise)


def _spread(values: Tensor) -> Tensor:
    """Return each pixel's sum over its frame, weighted by inverse distance."""
    height, width = values.shape[-2:]
    size = (2 * height, 2 * width)  # padded, so that nothing wraps around
    rows, columns = (torch.fft.fftfreq(side, 1 / side, dtype=values.dtype) for side in size)
    kernel = torch.hypot(rows[:, None], columns).clamp_min(1) ** -_DISTANCE_POWER
    spectrum = torch.fft.rfft2(values, size) * torch.fft.rfft2(kernel)
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def draw_place(
    models: dict[str, PrithviMAE],
    windows: Windows,
    chip: int,
    bands: Bands,
    *,
    shown: dict[str, str],
    colours: Sequence[int],
    file: Path,
) -> None:
    """Draw the chip's middle period under the masks that were scored, by the `shown` methods."""
    periods, rows, columns = map(int, windows.grids[chip])
    first = int(windows.starts[chip]) + periods // 2 * rows * columns
    batch = fixed_batch(models["model"], windows, range(first, first + rows * columns))
    guessed, hidden = guesses(models, batch, bands)
    _, height, width = windows.chips.shapes[chip]

    def joined(parts: Tensor) -> np.ndarray:
        """Lay (windows, ..., size, size) side by side, as (..., height, width)."""
        strips = [torch.cat(tuple(strip), -1) for strip in parts.split(columns)]
        return torch.cat(strips, -2)[..., :height, :width].numpy()

    usable = joined(batch["usable"])
    covered = joined(hidden)[..., None]
    methods = (batch["pixels"], *(guessed[key] for key in shown))
    images = np.stack([joined(pixels).swapaxes(0, 1) for pixels in methods])
    truth, *filled = true_colour(images, images[0], usable, bands, colours)
    original = np.where(usable[..., None], truth, UNUSABLE)
    variants = [np.where(covered, fill, original) for fill in (HIDDEN, *filled)]
    panels = np.stack([original, *variants], 1)
    time = batch["time"][0, : len(windows.chips[chip].time)]
    dates = [date_text(year, day) for year, day in time.tolist()]
    labels = ["original", "masked", *shown.values()]
    save_sheet(labels, [*zip(dates, panels, strict=False)], file)
