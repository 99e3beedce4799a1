"""The model's estimate of one date's cloudy and missing pixels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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
from kilnline.branches.mae.prithvi import Config, PrithviMAE
from kilnline.branches.mae.refined import RefinedMAE
from kilnline.branches.mae.refiner import blend
from kilnline.branches.mae.windows import ENOUGH_CLEAR, Window, cut, overlapping_starts
from kilnline.engine.objective import Batch

_CANDIDATES_A_FRAME = 4


class _Job(NamedTuple):
    """A window with a gap to fill."""

    window: Window
    frame: int  # which of its dates has the gap
    top: int
    left: int


def candidate_dates(model: PrithviMAE) -> int:
    """Return how many dates are worth reading, to find the few that each window takes."""
    return _CANDIDATES_A_FRAME * model.config.num_frames


def predicted_gaps(model: PrithviMAE, chip: Chip) -> tuple[np.ndarray, np.ndarray]:
    """Return the prediction for the chip's first date, and where it fills a gap.

    The chip is standardised, and its other dates are ordered from the nearest in time.
    """
    # The windows of one batch must show equally many patches.
    by_count = defaultdict(list)
    for job in _jobs(model.config, chip, isinstance(model, RefinedMAE)):
        visible = _visible(model, job.window)
        if len(visible):
            by_count[len(visible)].append((job, visible))

    def predictions() -> Iterator[tuple[_Job, Tensor]]:
        step = windows_at_once(model)
        for alike in by_count.values():
            for start in range(0, len(alike), step):
                jobs, visible = zip(*alike[start : start + step], strict=True)
                predicted, _ = predict(model, _inputs(model, jobs, visible))
                yield from zip(jobs, predicted, strict=True)

    return _stitched(chip, model.config.img_size[0], predictions())


def blended_gaps(config: Config, chip: Chip) -> tuple[np.ndarray, np.ndarray]:
    """Do as `predicted_gaps`, by the blending that is built into a refiner and with no weights."""

    def blends() -> Iterator[tuple[_Job, Tensor]]:
        for job in _jobs(config, chip, is_refined=True):
            batch = stacked([job.window])
            yield job, blend(batch["pixels"], batch["usable"], batch["time"])[0]

    return _stitched(chip, config.img_size[0], blends())


def _jobs(config: Config, chip: Chip, is_refined: bool) -> Iterator[_Job]:
    """Cut the windows that have a gap, and show some ground on some date."""
    size = config.img_size[0]
    _, height, width = chip.usable.shape
    for top in overlapping_starts(height, size):
        for left in overlapping_starts(width, size):
            usable = chip.usable[:, top : top + size, left : left + size]
            if usable[0].all():
                continue
            dates = _dates(usable, chip.time, config.num_frames, is_refined)
            window = cut(chip, dates, top, left, config.num_frames, size)
            if window.usable.any():
                yield _Job(window, dates.index(0), top, left)


def _inputs(model: PrithviMAE, jobs: Sequence[_Job], visible: Sequence[Tensor]) -> Batch:
    """Stack the windows, without their dates for the autoencoder.

    It learns which dates were cloudy from what their masks missed, and would paint that cloud back.
    A refiner reads only the days between dates, so it keeps them.
    """
    batch = stacked([job.window for job in jobs])
    batch["visible"] = torch.stack(list(visible))
    time = batch.pop("time")
    if isinstance(model, RefinedMAE):
        batch["known"] = batch["usable"]
        batch["refiner_time"] = time
    return batch


def _stitched(
    chip: Chip, size: int, filled: Iterable[tuple[_Job, Tensor]]
) -> tuple[np.ndarray, np.ndarray]:
    """Join windows. They overlap by half and fade towards their edges, so that no seam shows."""
    _, bands, height, width = chip.pixels.shape
    ramp = np.minimum(np.arange(size), np.arange(size)[::-1]) + 1.0
    fade = np.outer(ramp, ramp)
    total = np.zeros((bands, height + size, width + size))
    weight = np.zeros((height + size, width + size))
    for job, pixels in filled:
        rows = slice(job.top, job.top + size)
        columns = slice(job.left, job.left + size)
        total[:, rows, columns] += pixels[:, job.frame].numpy() * fade
        weight[rows, columns] += fade
    total = total[:, :height, :width]
    weight = weight[:height, :width]
    return total / np.maximum(weight, 1), (weight > 0) & ~chip.usable[0]


def _visible(model: PrithviMAE, window: Window) -> Tensor:
    """Return the numbers of the patches to show: all that are clear.

    A refiner reads every pixel itself, so its encoder is shown only as many as in training.
    """
    usable = torch.from_numpy(window.usable)[None]
    share = usable_share(model, usable)
    if not isinstance(model, RefinedMAE):
        return (share[0] == 1).nonzero()[:, 0]
    noise = np.random.default_rng(0).random(share.shape, np.float32)
    return shown_patches(model, usable, torch.from_numpy(noise))[0]


def _dates(usable: np.ndarray, time: np.ndarray, frames: int, is_refined: bool) -> list[int]:
    """Return the first date and its best companions, in order of time as in training."""
    when = [tuple(pair) for pair in np.nan_to_num(time)]
    clear = usable.mean((1, 2))
    others = [date for date in range(1, len(clear)) if clear[date]]
    if is_refined:
        # It copies from under the gap, and is surest with the nearest clear date on each side.
        clear = usable[:, ~usable[0]].mean(1)
        good = [date for date in others if clear[date] >= ENOUGH_CLEAR]
        earlier = [date for date in good if when[date] < when[0]]
        later = [date for date in good if when[date] >= when[0]]
        neighbours = earlier[:1] + later[:1]
        others.sort(key=lambda date: date not in neighbours)
    others.sort(key=lambda date: clear[date] < ENOUGH_CLEAR)
    return sorted([0, *others[: frames - 1]], key=lambda date: when[date])
