"""Batches of masked windows, and the model's prediction for them as images."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kilnline.branches.mae.prithvi import PrithviMAE, patchify, unpatchify
from kilnline.branches.mae.refined import by_pixel
from kilnline.branches.mae.windows import Window, Windows
from kilnline.engine.objective import Batch

_FIXED_SEED = 1  # validation masks do not follow train.seed, so that runs can be compared
_PATCHES_AT_ONCE = 8192


def windows_at_once(model: PrithviMAE) -> int:
    """Return a batch size for work without gradients."""
    return max(1, _PATCHES_AT_ONCE // math.prod(model.config.grid()))


def stacked(windows: Sequence[Window]) -> Batch:
    columns = zip(Window._fields, zip(*windows, strict=True), strict=True)
    return {name: torch.from_numpy(np.stack(values)) for name, values in columns}


def on_device(batch: Batch, model: PrithviMAE) -> Batch:
    device = model.encoder.cls_token.device
    return {name: value.to(device) for name, value in batch.items()}


def usable_share(model: PrithviMAE, usable: Tensor) -> Tensor:
    """Return the usable share of each patch's pixels, as (batch, patches)."""
    return patchify(usable[:, None], model.config.patch_size).float().mean(-1)


def shown_patches(model: PrithviMAE, usable: Tensor, noise: Tensor) -> Tensor:
    """Choose the visible patches: clear ones first, since a cloud tells the model nothing."""
    share = usable_share(model, usable)
    return model.visible_patches(noise + (share < 1) + (share == 0))


def fixed_batch(model: PrithviMAE, windows: Windows, numbers: range, draw: int = 0) -> Batch:
    """Return the numbered windows under masks that are the same in every run."""
    batch = stacked([windows.fixed(number) for number in numbers])
    patches = math.prod(model.config.grid())
    noise = [
        np.random.default_rng([_FIXED_SEED, draw, number]).random(patches) for number in numbers
    ]
    visible = shown_patches(model, batch["usable"], torch.from_numpy(np.stack(noise)))
    return batch | {"pixels": batch["pixels"].float(), "visible": visible}


@torch.no_grad()
def predict(model: PrithviMAE, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the predicted standardised pixels and which of them were hidden, on the CPU.

    The shapes are (batch, bands, frames, height, width) and (batch, frames, height, width).
    """
    config = model.config
    output = model(**on_device(batch, model))
    patches = output.patches.cpu()
    hidden = output.hidden.cpu()
    if config.norm_pix_loss:
        # Such a model predicts no brightness or contrast, and the hidden patch's own would leak
        # the answer. The visible patches' stand in.
        shown = ((1 - hidden) * usable_share(model, batch["usable"]))[..., None]
        shown = shown / shown.sum(1, keepdim=True).clamp_min(1e-6)
        truth = patchify(batch["pixels"], config.patch_size)
        spread, mean = torch.std_mean(truth, -1, correction=0, keepdim=True)
        patches = patches * (spread * shown).sum(1, True) + (mean * shown).sum(1, True)
    image = unpatchify(patches, config.patch_size, config.grid(batch["pixels"].shape))
    return image, by_pixel(config, hidden, image)
