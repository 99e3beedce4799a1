"""One feature vector for each patch of ground, from all of its dates together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.masking import stacked, usable_share, windows_at_once
from kilnline.branches.mae.prithvi import Config, PrithviMAE, patchify
from kilnline.branches.mae.windows import ENOUGH_CLEAR, cut, overlapping_starts

_CLOUDY_WEIGHT = 1e-3  # so that a mostly cloudy date counts only where no other does


def window_starts(config: Config, cells: int) -> Sequence[int]:
    """Along one side, in cells. Windows overlap, or a cell's place in its window would show."""
    return overlapping_starts(cells, config.grid()[1])


def chip_features(model: PrithviMAE, chip: Chip) -> Tensor:
    """(width, rows, columns) for a standardised chip. NaN where no date shows the ground."""
    side = model.config.patch_size[1]
    tops, lefts = (window_starts(model.config, -(-one // side)) for one in chip.usable.shape[1:])
    total, weight = feature_sums(model, chip, tops, lefts)
    return total / weight


@torch.no_grad()
def feature_sums(
    model: PrithviMAE, chip: Chip, tops: Sequence[int], lefts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The encoder's features, summed over windows and dates by usable share; and those shares."""
    config, device = model.config, model.encoder.cls_token.device
    (depth, side, _), size, across = config.patch_size, config.img_size[0], config.grid()[1]
    chip = _in_whole_patches(chip, side)
    rows, columns = (one // side for one in chip.usable.shape[1:])
    high, wide = min(rows, across), min(columns, across)  # padding is not shown to the encoder
    total, weight = torch.zeros(rows, columns, config.embed_dim), torch.zeros(rows, columns, 1)
    by_length = defaultdict(list)
    for top in tops:
        for left in lefts:
            clear = chip.usable[:, top * side :, left * side :][:, :size, :size].mean((1, 2))
            for dates, trust in _date_groups(clear, config.num_frames):
                by_length[-(-len(dates) // depth)].append((dates, top, left, trust))
    step = windows_at_once(model)
    for length, jobs in by_length.items():
        grid = (length, across, across)
        inside = torch.arange(length * across**2).view(grid)[:, :high, :wide].flatten()
        for some in (jobs[start : start + step] for start in range(0, len(jobs), step)):
            batch = stacked(
                [
                    cut(chip, dates, y * side, x * side, length * depth, size)
                    for dates, y, x, _ in some
                ]
            )
            patches = patchify(batch["pixels"].to(device).float(), config.patch_size)
            given = (inside.expand(len(some), -1), batch["time"], batch["location"])
            encoded = model.encoder.encode(patches, grid, *(one.to(device) for one in given))
            features = encoded[:, 1:].cpu().unflatten(1, (length, high, wide))
            shares = usable_share(model, batch["usable"])[:, inside].view(*features.shape[:-1], 1)
            for own, share, (_, top, left, trust) in zip(features, shares, some, strict=True):
                total[top : top + high, left : left + wide] += trust * (own * share).sum(0)
                weight[top : top + high, left : left + wide] += trust * share.sum(0)
    return total.movedim(-1, 0), weight.movedim(-1, 0)


def _in_whole_patches(chip: Chip, side: int) -> Chip:
    """The last pixels are repeated, since a half-empty patch would look like other ground."""
    edge = [(0, -one % side) for one in chip.usable.shape[1:]]
    pixels, usable = (
        np.pad(one, [(0, 0)] * (one.ndim - 2) + edge, "edge") for one in (chip.pixels, chip.usable)
    )
    return chip._replace(pixels=pixels, usable=usable)


def _date_groups(clear: np.ndarray, frames: int) -> Iterator[tuple[list[int], float]]:
    """Runs of a window's clear dates, each with its weight. The last steps back to be full."""
    dates, trust = np.flatnonzero(clear >= ENOUGH_CLEAR).tolist(), 1.0
    if not dates:
        dates, trust = np.flatnonzero(clear).tolist(), _CLOUDY_WEIGHT
    for start in range(0, len(dates), frames):
        yield dates[: start + frames][-frames:], trust


def at_pixels(cells: Tensor, side: int) -> Tensor:
    """Interpolate (values, rows, columns) from the cells that are not NaN. Those stay NaN."""
    seen = ~cells[:1].isnan()
    both = torch.cat([cells.nan_to_num(), seen])[None]
    large = F.interpolate(both, scale_factor=side, mode="bilinear")[0]
    is_seen = seen.repeat_interleave(side, 1).repeat_interleave(side, 2)
    return torch.where(is_seen, large[:-1] / large[-1:], torch.nan)
