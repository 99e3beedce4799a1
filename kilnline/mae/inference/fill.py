"""Predicting the unusable pixels of one date from its clear pixels and from nearby dates."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from kilnline.mae.data.chips import Chip
from kilnline.mae.data.windows import Window, cut
from kilnline.mae.model.masking import predict, stacked, usable_share, windows_at_once
from kilnline.mae.model.prithvi import PrithviMAE

_ENOUGH_CLEAR = 0.5  # of a window, for its date to be chosen before cloudier but nearer ones


def predicted_gaps(model: PrithviMAE, chip: Chip) -> tuple[np.ndarray, np.ndarray]:
    """The prediction for the chip's first date, and where it fills a gap.

    The chip is standardised, and its other dates are ordered from the nearest in time.
    """
    size, frames = model.config.img_size[0], model.config.num_frames
    _, bands, height, width = chip.pixels.shape
    # Windows overlap by half and fade towards their edges, so that no seam shows.
    ramp = np.minimum(np.arange(size), np.arange(size)[::-1]) + 1.0
    fade = np.outer(ramp, ramp)
    total, weight = (
        np.zeros((bands, height + size, width + size)),
        np.zeros((height + size, width + size)),
    )
    # Windows in one batch must show equally many patches.
    by_count: dict[int, list[tuple[Window, torch.Tensor, int, int, int]]] = defaultdict(list)
    for top in _starts(height, size):
        for left in _starts(width, size):
            clear = chip.usable[:, top : top + size, left : left + size].mean((1, 2))
            if clear[0] == 1:
                continue
            dates = _dates(clear, chip.time, frames)
            window = cut(chip, dates, top, left, frames, size)
            share = usable_share(model, torch.from_numpy(window.usable)[None])[0]
            if len(visible := (share == 1).nonzero()[:, 0]):
                by_count[len(visible)].append((window, visible, dates.index(0), top, left))
    step = windows_at_once(model)
    for jobs in by_count.values():
        for start in range(0, len(jobs), step):
            windows, shown, *places = zip(*jobs[start : start + step], strict=True)
            predicted, _ = predict(model, stacked(windows) | {"visible": torch.stack(shown)})
            for pixels, frame, top, left in zip(predicted.numpy(), *places, strict=True):
                total[:, top : top + size, left : left + size] += pixels[:, frame] * fade
                weight[top : top + size, left : left + size] += fade
    total, weight = total[:, :height, :width], weight[:height, :width]
    return total / np.maximum(weight, 1), (weight > 0) & ~chip.usable[0]


def _starts(length: int, size: int) -> Sequence[int]:
    last = max(length - size, 0)
    return [*range(0, last, size // 2), last]


def _dates(clear: np.ndarray, time: np.ndarray, frames: int) -> list[int]:
    """The first date and its best companions, in order of time as in training."""
    others = sorted(np.flatnonzero(clear[1:]) + 1, key=lambda at: clear[at] < _ENOUGH_CLEAR)
    chosen = [0, *map(int, others[: frames - 1])]
    return sorted(chosen, key=lambda at: tuple(np.nan_to_num(time[at])))
