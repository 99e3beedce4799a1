"""One feature vector for each patch of ground, from all of its dates together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.masking import on_device, stacked, usable_share, windows_at_once
from kilnline.branches.mae.prithvi import Config, PrithviMAE, patchify
from kilnline.branches.mae.windows import ENOUGH_CLEAR, cut, overlapping_starts

_CLOUDY_WEIGHT = 1e-3  # so that a mostly cloudy date counts only where no other does


class _Job(NamedTuple):
    """A window to encode. Its corner is in cells, each of which is one patch of ground."""

    dates: list[int]
    top: int
    left: int
    weight: float


def window_starts(config: Config, cells: int) -> Sequence[int]:
    """Return where windows start along a side of so many cells.

    They overlap, or a cell's place in its window would show in its features.
    """
    return overlapping_starts(cells, config.grid()[1])


def chip_features(model: PrithviMAE, chip: Chip) -> Tensor:
    """Return (width, rows, columns) for a standardised chip. NaN where no date shows the ground."""
    side = model.config.patch_size[1]
    _, height, width = chip.usable.shape
    tops = window_starts(model.config, math.ceil(height / side))
    lefts = window_starts(model.config, math.ceil(width / side))
    total, weight = feature_sums(model, chip, tops, lefts)
    return total / weight


@torch.no_grad()
def feature_sums(
    model: PrithviMAE, chip: Chip, tops: Sequence[int], lefts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Sum the encoder's features over windows and dates, each weighted by its usable share.

    Returns the sums (width, rows, columns), and the sums of the weights (1, rows, columns).
    """
    config = model.config
    side = config.patch_size[1]
    chip = _in_whole_patches(chip, side)
    rows = chip.usable.shape[1] // side
    columns = chip.usable.shape[2] // side
    total = torch.zeros(rows, columns, config.embed_dim)
    weight = torch.zeros(rows, columns, 1)
    step = windows_at_once(model)
    for length, jobs in _jobs_by_length(config, chip, tops, lefts).items():
        for start in range(0, len(jobs), step):
            batch = jobs[start : start + step]
            features, shares = _encode(model, chip, batch, length)
            _, _, high, wide, _ = features.shape
            for job, own, share in zip(batch, features, shares, strict=True):
                cells = (slice(job.top, job.top + high), slice(job.left, job.left + wide))
                total[cells] += job.weight * (own * share).sum(0)
                weight[cells] += job.weight * share.sum(0)
    return total.movedim(-1, 0), weight.movedim(-1, 0)


def _jobs_by_length(
    config: Config, chip: Chip, tops: Sequence[int], lefts: Sequence[int]
) -> dict[int, list[_Job]]:
    """List the windows by their number of patches along time, which a batch must share."""
    depth, side, _ = config.patch_size
    size = config.img_size[0]
    by_length = defaultdict(list)
    for top in tops:
        for left in lefts:
            usable = chip.usable[
                :, top * side : top * side + size, left * side : left * side + size
            ]
            for dates, weight in _date_groups(usable.mean((1, 2)), config.num_frames):
                by_length[math.ceil(len(dates) / depth)].append(_Job(dates, top, left, weight))
    return by_length


def _encode(model: PrithviMAE, chip: Chip, jobs: list[_Job], length: int) -> tuple[Tensor, Tensor]:
    """Return features (jobs, length, rows, columns, width), and usable shares with width 1."""
    config = model.config
    depth, side, _ = config.patch_size
    windows = [
        cut(chip, job.dates, job.top * side, job.left * side, length * depth, config.img_size[0])
        for job in jobs
    ]
    batch = stacked(windows)

    # Where the chip is smaller than a window, the padding is not shown to the encoder.
    across = config.grid()[1]
    grid = (length, across, across)
    rows = min(chip.usable.shape[1] // side, across)
    columns = min(chip.usable.shape[2] // side, across)
    inside = torch.arange(math.prod(grid)).view(grid)[:, :rows, :columns].flatten()

    inputs = on_device(batch | {"visible": inside.expand(len(jobs), -1)}, model)
    patches = patchify(inputs["pixels"].float(), config.patch_size)
    encoded = model.encoder.encode(
        patches, grid, inputs["visible"], inputs["time"], inputs["location"]
    )
    features = encoded[:, 1:].cpu().unflatten(1, (length, rows, columns))
    shares = usable_share(model, batch["usable"])[:, inside]
    return features, shares.view(len(jobs), length, rows, columns, 1)


def _in_whole_patches(chip: Chip, side: int) -> Chip:
    """Repeat the last pixels, since a half-empty patch would look like other ground."""
    edges = [(0, -length % side) for length in chip.usable.shape[1:]]
    pixels = np.pad(chip.pixels, [(0, 0), (0, 0), *edges], "edge")
    usable = np.pad(chip.usable, [(0, 0), *edges], "edge")
    return chip._replace(pixels=pixels, usable=usable)


def _date_groups(clear: np.ndarray, frames: int) -> Iterator[tuple[list[int], float]]:
    """Yield runs of a window's clear dates, each with its weight. The last run is full too."""
    dates = np.flatnonzero(clear >= ENOUGH_CLEAR).tolist()
    weight = 1.0
    if not dates:
        dates = np.flatnonzero(clear).tolist()
        weight = _CLOUDY_WEIGHT
    for start in range(0, len(dates), frames):
        yield dates[: start + frames][-frames:], weight


def at_pixels(cells: Tensor, side: int) -> Tensor:
    """Enlarge (values, rows, columns) by interpolating between cells. NaN cells stay NaN."""
    seen = ~cells[:1].isnan()
    both = torch.cat([cells.nan_to_num(), seen])[None]
    large = F.interpolate(both, scale_factor=side, mode="bilinear")[0]
    is_seen = seen.repeat_interleave(side, 1).repeat_interleave(side, 2)
    return torch.where(is_seen, large[:-1] / large[-1:], torch.nan)
