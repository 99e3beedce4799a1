"""The model's estimate of one date's cloudy and missing pixels."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.masking import (
    predict,
    shown_patches,
    stacked,
    usable_share,
    windows_at_once,
)
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.refined import RefinedMAE
from kilnline.branches.mae.windows import ENOUGH_CLEAR, Window, cut, overlapping_starts
from kilnline.engine.objective import Batch

_CANDIDATES_A_FRAME = 4


def candidate_dates(model: PrithviMAE) -> int:
    """How many dates are worth reading, to find the few that each window takes."""
    return _CANDIDATES_A_FRAME * model.config.num_frames


def predicted_gaps(model: PrithviMAE, chip: Chip) -> tuple[np.ndarray, np.ndarray]:
    """The prediction for the chip's first date, and where it fills a gap.

    The chip is standardised, and its other dates are ordered from the nearest in time.
    """
    size, frames = model.config.img_size[0], model.config.num_frames
    _, bands, height, width = chip.pixels.shape
    is_refined = isinstance(model, RefinedMAE)
    # Windows overlap by half and fade towards their edges, so that no seam shows.
    ramp = np.minimum(np.arange(size), np.arange(size)[::-1]) + 1.0
    fade = np.outer(ramp, ramp)
    total, weight = (
        np.zeros((bands, height + size, width + size)),
        np.zeros((height + size, width + size)),
    )
    # Windows in one batch must show equally many patches.
    by_count: dict[int, list[tuple[Window, Tensor, int, int, int]]] = defaultdict(list)
    for top in overlapping_starts(height, size):
        for left in overlapping_starts(width, size):
            usable = chip.usable[:, top : top + size, left : left + size]
            if usable[0].all():
                continue
            dates = _dates(usable, chip.time, frames, is_refined)
            window = cut(chip, dates, top, left, frames, size)
            if len(visible := _visible(model, window)):
                by_count[len(visible)].append((window, visible, dates.index(0), top, left))
    step = windows_at_once(model)
    for jobs in by_count.values():
        for start in range(0, len(jobs), step):
            windows, shown, *places = zip(*jobs[start : start + step], strict=True)
            batch: Batch = stacked(windows) | {"visible": torch.stack(shown)}
            predicted, _ = predict(
                model, batch | {"known": batch["usable"]} if is_refined else batch
            )
            for pixels, frame, top, left in zip(predicted.numpy(), *places, strict=True):
                total[:, top : top + size, left : left + size] += pixels[:, frame] * fade
                weight[top : top + size, left : left + size] += fade
    total, weight = total[:, :height, :width], weight[:height, :width]
    return total / np.maximum(weight, 1), (weight > 0) & ~chip.usable[0]


def _visible(model: PrithviMAE, window: Window) -> Tensor:
    """Every clear patch. A refiner reads all pixels itself, so its encoder sees as many as in
    training, and only the refiner is asked to make use of the rest."""
    usable = torch.from_numpy(window.usable)[None]
    share = usable_share(model, usable)
    if not isinstance(model, RefinedMAE) or not usable.any():
        return (share[0] == 1).nonzero()[:, 0]
    noise = np.random.default_rng(0).random(share.shape, np.float32)
    return shown_patches(model, usable, torch.from_numpy(noise))[0]


def _dates(usable: np.ndarray, time: np.ndarray, frames: int, is_refined: bool) -> list[int]:
    """The first date and its best companions, in order of time as in training."""
    when = [tuple(pair) for pair in np.nan_to_num(time)]
    clear = usable.mean((1, 2))
    others = np.flatnonzero(clear[1:]) + 1
    if is_refined:  # it copies from under the gap, and is surest between two dates
        clear = usable[:, ~usable[0]].mean(1)
        good = [at for at in others if clear[at] >= ENOUGH_CLEAR]
        around = {when[at] < when[0]: at for at in reversed(good)}.values()
        others = np.array(sorted(others, key=lambda at: at not in around), int)
    ranked = sorted(others.tolist(), key=lambda at: clear[at] < ENOUGH_CLEAR)
    return sorted([0, *ranked[: frames - 1]], key=when.__getitem__)
