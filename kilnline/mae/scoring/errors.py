"""Each validation chip's errors, for the model and the baselines, under the same fixed masks."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from kilnline.engine.objective import Batch
from kilnline.mae.data.windows import Windows
from kilnline.mae.encoding.bands import Bands
from kilnline.mae.model.masking import fixed_batch, predict, windows_at_once
from kilnline.mae.model.prithvi import PrithviMAE
from kilnline.mae.scoring.baselines import baselines

MODEL, WITHOUT_COORDINATES = "model", "model without time and location"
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
